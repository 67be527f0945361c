//! A training step of SmolLM2 on two ranks, against PyTorch on gloo: at ZeRO 3, and in two pipeline stages.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::json;
use shardwright::ir::{Recompute, Schedule};
use shardwright::{
    Device, Model, Options, PipelineDegree, Progress, Recipe, Report, TrainEvent, TrainOptions, TrainSettings,
    ZeroStage, format_bytes,
};

use crate::run::json;
use crate::shell::{python, root};
use crate::targets::{Targets, median, status_bytes};

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const RANKS: usize = 2;
const BATCH: usize = 4;
/// Tokens in a line, as in the reference run that the tests match.
const TOKENS: usize = 32;
const LEARNING_RATE: f32 = 1e-4;
/// Steps in a round. The first warms up.
const STEPS: usize = 4;
const ROUNDS: usize = 3;

#[derive(Clone, Copy, PartialEq)]
enum Split {
    Zero3,
    /// 1F1B, with a micro-batch for each line.
    Stages,
}

/// One contender's round.
#[derive(Deserialize)]
struct Round {
    losses: Vec<f64>,
    seconds: Vec<f64>,
}

struct Measured {
    round: Round,
    plan: Report,
    /// The most that the process grew by, where the system says.
    grown: Option<f64>,
}

impl Round {
    fn step_seconds(&self) -> f64 {
        median(self.seconds[1..].to_vec())
    }
}

pub(crate) fn bench(targets: &mut Targets, peers: bool) -> Result<()> {
    let model = Model::open(MODEL, Progress::default())?;
    let python = peers.then(|| python(&["torch", "transformers", "numpy"])).transpose()?;
    let line = |row| json!({ "input_ids": Vec::from_iter((0..TOKENS).map(|at| (37 * (row * TOKENS + at) + 11) % 1000 + 100)) });
    let data = tempfile::Builder::new().suffix(".jsonl").tempfile()?;
    std::fs::write(&data, (0..BATCH).map(|row| format!("{}\n", line(row))).collect::<String>())?;
    [Split::Zero3, Split::Stages]
        .into_iter()
        .try_for_each(|split| compare(targets, split, &model, data.path(), python.as_deref()))
}

fn compare(targets: &mut Targets, split: Split, model: &Model, data: &Path, python: Option<&Path>) -> Result<()> {
    let (name, peer) = match split {
        Split::Zero3 => ("ZeRO 3", "fully_shard"),
        Split::Stages => ("two stages", "distributed.pipelining"),
    };
    println!("\n{MODEL}: AdamW in f32 on {BATCH} x {TOKENS} tokens, {RANKS} ranks of one thread, {name}");

    // The machine's speed drifts, so the contenders take turns.
    let mut best = [f64::INFINITY; 2];
    let mut predicted = f64::INFINITY;
    let mut memory = None;
    let mut loss_error = 0.0f64;
    for _ in 0..ROUNDS {
        let Measured { round: ours, plan, grown } = measure(model, data, split)?;
        best[0] = best[0].min(ours.step_seconds());
        predicted = predicted.min(plan.step_seconds);
        let planned: u64 = plan.stages.iter().map(|stage| stage.peak_bytes * (RANKS / plan.stages.len()) as u64).sum();
        memory = memory.or(grown.map(|grown| [planned as f64, grown]));
        let Some(python) = python else { continue };
        let mut driver = Command::new(python);
        driver.arg(root().join("xtask/src/bin/bench/train_torch.py")).arg(MODEL).arg(data);
        driver.args([format!("--ranks={RANKS}"), format!("--steps={STEPS}"), format!("--lr={LEARNING_RATE}")]);
        driver.args((split == Split::Stages).then(|| format!("--first-stage-layers={}", plan.stages[0].layers)));
        let theirs: Round = serde_json::from_value(json(&mut driver)?).context("PyTorch's driver gave no result")?;
        ensure!(theirs.losses.len() == STEPS && theirs.seconds.len() == STEPS, "PyTorch's driver missed steps");
        best[1] = best[1].min(theirs.step_seconds());
        loss_error = ours.losses.iter().zip(&theirs.losses).fold(loss_error, |worst, (a, b)| worst.max((a - b).abs()));
    }

    println!("{:36} {:>8} {:>9}", format!("best of {ROUNDS} rounds' medians"), "ms", "tokens/s");
    for (row, seconds) in
        ["Shardwright", &format!("PyTorch, {peer}")].into_iter().zip(best).filter(|row| row.1.is_finite())
    {
        println!("{row:36} {:8.0} {:9.0}", 1e3 * seconds, (BATCH * (TOKENS - 1)) as f64 / seconds);
    }
    if split == Split::Stages {
        println!("the calibrated prediction is {:.0} ms", 1e3 * predicted);
        targets.at_most(&format!("{name}: error of the prediction"), (predicted / best[0] - 1.0).abs(), 0.25);
    }
    if let Some([planned, grown]) = memory {
        let [shown, real] = [planned, grown].map(|bytes| format_bytes(bytes as u64));
        println!("the ranks' peak_bytes add up to {shown}, and the process grew by {real}");
        targets.at_most(
            &format!("{name}: peak_bytes against the process's growth: error"),
            (planned / grown - 1.0).abs(),
            0.05,
        );
    }
    if python.is_some() {
        println!("the losses differ from PyTorch's by at most {loss_error:.1e}");
        ensure!(loss_error <= 1e-3, "PyTorch's losses are not ours, so the two did different work");
        targets.at_least(&format!("{name}: times faster than {peer}"), best[1] / best[0], 1.5);
    }
    Ok(())
}

fn options(split: Split) -> Result<Options> {
    let mut train = TrainOptions::default();
    train.recompute = Some(Recompute::None);
    let mut options = Options::default();
    options.batch = Some(BATCH);
    match split {
        Split::Zero3 => {
            train.zero = Some(ZeroStage::new(3));
            train.accumulate = Some(1);
            options.mesh = Some(format!("dp={RANKS}").parse()?);
            options.recipe = Some(Recipe::Ddp);
        }
        Split::Stages => {
            train.accumulate = Some(BATCH);
            options.cluster = Some(shardwright::calibrate(Some(RANKS), Device::Cpu)?);
            options.pp = Some(PipelineDegree::Exactly(RANKS));
            options.schedule = Some(Schedule::OneForwardOneBackward);
        }
    }
    options.train = Some(train);
    Ok(options)
}

fn measure(model: &Model, data: &Path, split: Split) -> Result<Measured> {
    let mut settings = TrainSettings::new(STEPS as u64);
    (settings.data, settings.learning_rate) = (Some(data.to_owned()), Some(LEARNING_RATE));

    // From when the plan is made, and no rank has started, to the end of the last step.
    let mut resident = Vec::new();
    let trained = shardwright::train(model, &options(split)?, &settings, |event| {
        if matches!(event, TrainEvent::Planned(_) | TrainEvent::Step(_)) {
            resident.extend(status_bytes("self", "VmRSS:"));
        }
    })?;
    let grown = resident.first().map(|before| resident.iter().fold(0.0, |most, now| (now - before).max(most)));
    let (losses, seconds) = trained.steps.iter().map(|step| (f64::from(step.loss), step.seconds)).unzip();
    Ok(Measured { round: Round { losses, seconds }, plan: trained.plan, grown })
}
