//! The search beside the layouts that others have published for the same Llama, cluster and batch.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::search::plan_json;
use crate::targets::Targets;

/// A row of `parallel_runs.csv`.
#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
struct Run {
    model: String,
    gpu: String,
    gpus: usize,
    seq_len: usize,
    global_batch: Option<usize>,
    micro_batch: Option<usize>,
    tp: Option<usize>,
    pp: Option<usize>,
    cp: Option<usize>,
    virtual_stages: Option<usize>,
}

impl Run {
    /// The model's preset, and the flags of the workload. There are none if we lack its model or its GPU.
    fn workload(&self) -> Option<(String, String)> {
        let size = self.model.strip_prefix("llama3-").filter(|size| !size.contains('-'))?;
        let gpu = self.gpu.strip_suffix("-SXM")?.to_lowercase();
        let flags =
            format!("--train --cluster {gpu}:{} --batch {} --seq {}", self.gpus, self.global_batch?, self.seq_len);
        Some((format!("llama-3.1-{size}"), flags))
    }

    fn layout(&self) -> String {
        let degrees = [
            ("micro-batch", self.micro_batch),
            ("tp", self.tp),
            ("pp", self.pp),
            ("cp", self.cp),
            ("virtual-stages", self.virtual_stages),
        ];
        let flags: Vec<String> =
            degrees.iter().filter_map(|(flag, value)| Some(format!("--{flag} {}", (*value)?))).collect();
        flags.join(" ")
    }
}

pub(crate) fn bench(targets: &mut Targets, shared: &Path) -> Result<()> {
    println!("\nThe predicted step of `--pp auto` over that of a published layout");
    let mut table = csv::Reader::from_path(shared.join("measured/parallel_runs.csv"))?;
    let runs: BTreeSet<Run> = table.deserialize().collect::<Result<_, _>>()?;
    let mut worst: f64 = 0.0;
    for run in runs {
        let Some((model, workload)) = run.workload() else { continue };
        let seconds = |layout: &str| -> Result<Option<f64>> {
            Ok(plan_json(&model, &format!("{workload} {layout}"))?["step_seconds"].as_f64())
        };
        let Some(published) = seconds(&run.layout())? else { continue };
        let ratio = seconds("--pp auto")?.context("a published layout fits, and the search found nothing")? / published;
        println!("{ratio:7.3}  {model} {workload} {}", run.layout());
        worst = worst.max(ratio);
    }
    targets.at_most("the search over a published layout, at worst", worst, 1.01);
    Ok(())
}
