//! Runs the solver on a problem file, or compares it with HiGHS.
#![allow(clippy::print_stdout, clippy::print_stderr)]

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Output, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use shardwright_search::{Problem, Solution, SolveSettings, Unsolved};

const USAGE: &str = "usage: solve FILE [--budget N]
       solve --check FILE... --python PATH --highs solve_highs.py [--budgets N] [--highs-seconds N]";

/// How far above HiGHS's optimum a cost may be.
const COST_TOLERANCE: f64 = 1e-3;
/// How far from the true optimum HiGHS's own tolerances may leave it.
const HIGHS_TOLERANCE: f64 = 1e-6;
const HIGHS_SECONDS: u64 = 30;
const MEAN_SPEEDUP: f64 = 200.0;
const LEAST_SPEEDUP: f64 = 30.0;
/// The solver takes about a millisecond, which one interruption would double, so its time is a median.
const REPEATS: usize = 5;

#[derive(Default)]
struct Arguments {
    files: Vec<PathBuf>,
    budget: Option<u64>,
    check: bool,
    python: Option<PathBuf>,
    highs: Option<PathBuf>,
    budgets: u64,
    highs_seconds: Option<u64>,
}

fn main() -> ExitCode {
    let outcome =
        parse_arguments().and_then(|arguments| if arguments.check { check(&arguments) } else { solve(&arguments) });
    match outcome {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::from(1),
        Err(error) => {
            println!("{}", json!({ "error": format!("{error:#}") }));
            eprintln!("error: {error:#}");
            ExitCode::from(2)
        }
    }
}

fn parse_arguments() -> Result<Arguments> {
    let mut arguments = Arguments::default();
    let mut words = std::env::args_os().skip(1);
    while let Some(word) = words.next() {
        let flag = word.to_string_lossy();
        let mut value = || words.next().with_context(|| format!("{flag} needs a value"));
        let number = |value: std::ffi::OsString| {
            let text = value.to_string_lossy();
            text.parse::<u64>().with_context(|| format!("{flag} takes a whole number, not `{text}`"))
        };
        match &*flag {
            "--check" => arguments.check = true,
            "--budget" => arguments.budget = Some(number(value()?)?),
            "--budgets" => arguments.budgets = number(value()?)?,
            "--highs-seconds" => arguments.highs_seconds = Some(number(value()?)?),
            "--python" => arguments.python = Some(value()?.into()),
            "--highs" => arguments.highs = Some(value()?.into()),
            _ if flag.starts_with('-') => bail!("unknown flag {flag}\n{USAGE}"),
            _ => arguments.files.push(word.into()),
        }
    }
    Ok(arguments)
}

fn read(path: &Path) -> Result<(Problem, u64)> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Problem::from_json(&text).with_context(|| path.display().to_string())
}

fn timed(problem: &Problem, budget: u64) -> (Result<Solution, Unsolved>, f64) {
    let start = Instant::now();
    let result = problem.solve([budget, u64::MAX], &SolveSettings::default());
    (result, start.elapsed().as_secs_f64())
}

/// Prints the solution of one file, and says whether there was one.
fn solve(arguments: &Arguments) -> Result<bool> {
    let [file] = &arguments.files[..] else { bail!("expected one problem file\n{USAGE}") };
    let compares = arguments.python.is_some() || arguments.highs.is_some() || arguments.budgets > 0;
    ensure!(!compares, "--python, --highs and --budgets need --check\n{USAGE}");
    let (problem, budget) = read(file)?;
    let (result, seconds) = timed(&problem, arguments.budget.unwrap_or(budget));
    let report = match &result {
        Ok(Solution { cost, lower_bound, memory, choices, .. }) => json!({
            "cost": cost, "lower_bound": lower_bound, "memory": memory[0], "seconds": seconds, "choices": choices,
        }),
        Err(error @ Unsolved::OverBudget { smallest, .. }) => {
            json!({ "error": format!("{error}: the smallest needs {}", smallest[0]), "smallest_memory": smallest[0] })
        }
        Err(error) => json!({ "error": error.to_string() }),
    };
    println!("{report}");
    Ok(result.is_ok())
}

/// Prints a table of the solver against HiGHS, and says whether every answer was good enough.
fn check(arguments: &Arguments) -> Result<bool> {
    let (Some(python), Some(script)) = (&arguments.python, &arguments.highs) else {
        bail!("--check needs --python and --highs\n{USAGE}")
    };
    ensure!(!arguments.files.is_empty(), "--check needs a problem file\n{USAGE}");
    ensure!(arguments.budget.is_none(), "--check takes --budgets, not --budget\n{USAGE}");
    let highs = Highs { python, script, limit: Duration::from_secs(arguments.highs_seconds.unwrap_or(HIGHS_SECONDS)) };
    println!(
        "{:<28} {:>14} {:>13} {:>9} {:>8} {:>9} {:>9} {:>8}",
        "problem", "budget", "cost", "excess", "gap", "ours ms", "HiGHS ms", "ratio"
    );
    let (mut ratios, mut verdicts) = (Vec::new(), Vec::new());
    for file in &arguments.files {
        let (problem, budget) = read(file)?;
        let name = file.file_stem().unwrap_or_default().to_string_lossy();
        let (verdict, ratio) = compare(&name, &problem, budget, &highs)?;
        ratios.push(ratio);
        verdicts.push(verdict);
        for budget in sweep(&problem, arguments.budgets) {
            verdicts.push(compare("", &problem, budget, &highs)?.0);
        }
    }

    let verdict = |is_met: bool| if is_met { "met" } else { "MISSED" };
    let mean = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
    let least = ratios.iter().copied().fold(f64::INFINITY, f64::min);
    println!("speed at the files' own budgets:");
    println!("  geometric mean {mean:.0}x (target {MEAN_SPEEDUP}x: {})", verdict(mean >= MEAN_SPEEDUP));
    println!("  least {least:.0}x (target {LEAST_SPEEDUP}x: {})", verdict(least >= LEAST_SPEEDUP));
    let [good, missed, unchecked] = [Verdict::Good, Verdict::Missed, Verdict::Unchecked]
        .map(|wanted| verdicts.iter().filter(|&&verdict| verdict == wanted).count());
    let passes = missed == 0 && good > 0;
    println!("within {}% of HiGHS, with no bound above it: {}", 100.0 * COST_TOLERANCE, verdict(passes));
    println!("  {good} good, {missed} missed, {unchecked} unchecked after {:?} of HiGHS", highs.limit);
    Ok(passes)
}

/// `count` budgets, from the smallest that fits to the one that no longer binds, closer together at the tight end.
fn sweep(problem: &Problem, count: u64) -> Vec<u64> {
    let Ok(unconstrained) = timed(problem, u64::MAX).0 else { return Vec::new() };
    let smallest = match timed(problem, 0).0 {
        Err(Unsolved::OverBudget { smallest, .. }) => smallest[0],
        _ => 0,
    };
    let range = unconstrained.memory[0].saturating_sub(smallest);
    let share = |step: u64| (step as f64 / (count - 1).max(1) as f64).powf(1.5);
    let mut budgets: Vec<u64> =
        (0..count).map(|step| smallest + range.min((range as f64 * share(step)) as u64)).collect();
    budgets.dedup();
    budgets
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Good,
    Missed,
    /// HiGHS ran out of time.
    Unchecked,
}

/// Prints one row. Returns how good the answer is, and how many times faster than HiGHS it came, at least.
fn compare(name: &str, problem: &Problem, budget: u64, highs: &Highs) -> Result<(Verdict, f64)> {
    let mut runs: Vec<_> = (0..REPEATS).map(|_| timed(problem, budget)).collect();
    runs.sort_by(|a, b| a.1.total_cmp(&b.1));
    let (result, seconds) = runs.swap_remove(REPEATS / 2);
    let (answer, highs_seconds) = highs.solve(problem, budget, result.as_ref().map_or(0.0, |found| found.cost))?;

    let good_if = |holds: bool| if holds { Verdict::Good } else { Verdict::Missed };
    let verdict = match (&result, answer) {
        (_, Answer::TimedOut) => Verdict::Unchecked,
        (Ok(Solution { cost, lower_bound, memory, .. }), Answer::Optimum(optimum)) => good_if(
            memory[0] <= budget
                && (cost - optimum).abs() <= optimum * COST_TOLERANCE
                && *lower_bound <= optimum * (1.0 + HIGHS_TOLERANCE),
        ),
        (Err(Unsolved::OverBudget { .. } | Unsolved::Forbidden), Answer::Infeasible) => Verdict::Good,
        _ => Verdict::Missed,
    };

    let percent = |over: f64, base: f64| format!("{:.4}%", if over == 0.0 { 0.0 } else { 100.0 * over / base });
    let (cost, gap) = result.as_ref().map_or(("none".into(), "-".into()), |found| {
        (format!("{:.6e}", found.cost), percent(found.cost - found.lower_bound, found.cost))
    });
    let excess = match (&result, answer) {
        (Ok(found), Answer::Optimum(optimum)) => percent(found.cost - optimum, optimum),
        _ => "-".into(),
    };
    let note = match verdict {
        Verdict::Good => String::new(),
        Verdict::Missed => format!("  MISSED: HiGHS says {answer:?}"),
        Verdict::Unchecked => "  HiGHS timed out".into(),
    };
    let budget = if budget == u64::MAX { "none".into() } else { budget.to_string() };
    let (ours, theirs, ratio) = (1e3 * seconds, 1e3 * highs_seconds, highs_seconds / seconds);
    println!("{name:<28} {budget:>14} {cost:>13} {excess:>9} {gap:>8} {ours:>9.3} {theirs:>9.1} {ratio:>7.0}x{note}");
    Ok((verdict, ratio))
}

#[derive(Clone, Copy, Debug)]
enum Answer {
    Optimum(f64),
    Infeasible,
    TimedOut,
}

struct Highs<'a> {
    python: &'a Path,
    script: &'a Path,
    limit: Duration,
}

impl Highs<'_> {
    /// What HiGHS says, and its own time. `rough_cost` is only used to choose a unit.
    fn solve(&self, problem: &Problem, budget: u64, rough_cost: f64) -> Result<(Answer, f64)> {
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
