//! Has HiGHS solve a problem, through a script.

use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shardwright_search::Problem;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Answer {
    Optimum(f64),
    Infeasible,
    TimedOut,
}

pub(crate) struct Highs<'a> {
    pub(crate) python: &'a Path,
    pub(crate) script: &'a Path,
    pub(crate) limit: Duration,
}

impl Highs<'_> {
    /// What HiGHS says, and its own time. `rough_cost` is only used to choose a unit.
    pub(crate) fn solve(&self, problem: &Problem, budget: u64, rough_cost: f64) -> Result<(Answer, f64)> {
        let mut file: Value = serde_json::from_str(&problem.to_json(budget))?;
        // The script expects bytes and rounds its answer to a whole number, which would wipe out costs in seconds.
        // A power of two rescales them exactly.
        let scale = if rough_cost > 0.0 && rough_cost < 1e6 { (30.0 - rough_cost.log2()).ceil().exp2() } else { 1.0 };
        for list in ["nodes", "edges"] {
            file[list].as_array_mut().into_iter().flatten().for_each(|item| multiply(&mut item["cost"], scale));
        }
        forbid_through_edges(&mut file);

        let path = std::env::temp_dir().join(format!("shardwright-problem-{}.json", std::process::id()));
        std::fs::write(&path, file.to_string()).with_context(|| format!("cannot write {}", path.display()))?;
        let output = self.run(&path);
        std::fs::remove_file(&path)?;
        let Some(output) = output? else { return Ok((Answer::TimedOut, self.limit.as_secs_f64())) };
        ensure!(output.status.success(), "HiGHS failed: {}", String::from_utf8_lossy(&output.stderr));
        let report: Value = serde_json::from_slice(&output.stdout).context("HiGHS printed no JSON")?;
        let seconds = report["seconds"].as_f64().context("HiGHS printed no `seconds`")?;
        Ok((report["cost"].as_f64().map_or(Answer::Infeasible, |cost| Answer::Optimum(cost / scale)), seconds))
    }

    /// Nothing if the script runs past the limit. Equal layers can keep it branching for a very long time.
    fn run(&self, problem: &Path) -> Result<Option<Output>> {
        let mut command = Command::new(self.python);
        command.arg(self.script).arg(problem).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().with_context(|| format!("cannot run {}", self.python.display()))?;
        let start = Instant::now();
        while child.try_wait()?.is_none() {
            if start.elapsed() > self.limit {
                child.kill()?;
                child.wait()?;
                return Ok(None);
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(Some(child.wait_with_output()?))
    }
}

fn multiply(costs: &mut Value, scale: f64) {
    match costs {
        Value::Array(items) => items.iter_mut().for_each(|item| multiply(item, scale)),
        _ => *costs = json!(costs.as_f64().map(|cost| cost * scale)),
    }
}

/// The script takes `null` only on edges, so a node's forbidden options move to an edge with a new, free node.
fn forbid_through_edges(file: &mut Value) {
    let mut edges = Vec::new();
    let Some(nodes) = file["nodes"].as_array_mut() else { return };
    let anchor = nodes.len();
    for (index, node) in nodes.iter_mut().enumerate() {
        let Some(costs) = node["cost"].as_array_mut().filter(|costs| costs.contains(&Value::Null)) else { continue };
        let row: Vec<_> = costs.iter().map(|cost| (!cost.is_null()).then_some(0)).collect();
        costs.iter_mut().filter(|cost| cost.is_null()).for_each(|cost| *cost = json!(0));
        edges.push(json!({ "from": anchor, "to": index, "cost": [row] }));
    }
    if !edges.is_empty() {
        nodes.push(json!({ "cost": [0], "memory": [0] }));
    }
    if let Some(all) = file["edges"].as_array_mut() {
        all.append(&mut edges);
    }
}
