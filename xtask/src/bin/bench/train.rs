//! A training step of SmolLM2 on two ranks at ZeRO 3, against PyTorch's `fully_shard` on gloo.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::json;
use shardwright::ir::Recompute;
use shardwright::{Model, Options, Progress, Recipe, TrainEvent, TrainOptions, TrainSettings, ZeroStage, format_bytes};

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

/// One contender's round.
#[derive(Deserialize)]
struct Round {
    losses: Vec<f64>,
    seconds: Vec<f64>,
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
    println!("{MODEL}: AdamW in f32 on {BATCH} x {TOKENS} tokens, {RANKS} data-parallel ranks of one thread at ZeRO 3");

    // The machine's speed drifts, so the contenders take turns.
    let (mut best, mut memory, mut loss_error) = ([f64::INFINITY; 2], None, 0.0f64);
    for _ in 0..ROUNDS {
        let (ours, bytes) = measure(&model, data.path())?;
        (best[0], memory) = (best[0].min(ours.step_seconds()), memory.or(bytes));
        let Some(python) = &python else { continue };
        let mut driver = Command::new(python);
        driver.arg(root().join("xtask/src/bin/bench/train_torch.py")).arg(MODEL).arg(data.path());
        driver.args([format!("--ranks={RANKS}"), format!("--steps={STEPS}"), format!("--lr={LEARNING_RATE}")]);
        let theirs: Round = serde_json::from_value(json(&mut driver)?).context("PyTorch's driver gave no result")?;
        ensure!(theirs.losses.len() == STEPS && theirs.seconds.len() == STEPS, "PyTorch's driver missed steps");
        best[1] = best[1].min(theirs.step_seconds());
        loss_error = ours.losses.iter().zip(&theirs.losses).fold(loss_error, |worst, (a, b)| worst.max((a - b).abs()));
    }

    println!("{:36} {:>8} {:>9}", format!("best of {ROUNDS} rounds' medians"), "ms", "tokens/s");
    for (name, seconds) in ["Shardwright", "PyTorch, fully_shard"].into_iter().zip(best).filter(|row| row.1.is_finite())
    {
        println!("{name:36} {:8.0} {:9.0}", 1e3 * seconds, (BATCH * (TOKENS - 1)) as f64 / seconds);
    }
    if let Some([predicted, grown]) = memory {
        let [shown, real] = [predicted, grown].map(|bytes| format_bytes(bytes as u64));
        println!("{RANKS} x peak_bytes is {shown}, and the process grew by {real}");
        targets.at_most(
            "training: peak_bytes against the process's growth: error",
            (predicted / grown - 1.0).abs(),
            0.05,
        );
    }
    if python.is_some() {
        println!("the losses differ from PyTorch's by at most {loss_error:.1e}");
        ensure!(loss_error <= 1e-3, "PyTorch's losses are not ours, so the two did different work");
        targets.at_least("training step: times faster than fully_shard", best[1] / best[0], 1.5);
    }
    Ok(())
}

/// Also all ranks' predicted bytes and the most that the process grew by, where the system says.
fn measure(model: &Model, data: &Path) -> Result<(Round, Option<[f64; 2]>)> {
    let mut train = TrainOptions::default();
    (train.zero, train.recompute, train.accumulate) = (Some(ZeroStage::new(3)), Some(Recompute::None), Some(1));
    let mut options = Options::default();
    (options.mesh, options.recipe) = (Some(format!("dp={RANKS}").parse()?), Some(Recipe::Ddp));
    (options.batch, options.train) = (Some(BATCH), Some(train));
    let mut settings = TrainSettings::new(STEPS as u64);
    (settings.data, settings.learning_rate) = (Some(data.to_owned()), Some(LEARNING_RATE));

    // From when the plan is made, and no rank has started, to the end of the last step.
    let mut resident = Vec::new();
    let trained = shardwright::train(model, &options, &settings, |event| {
        if matches!(event, TrainEvent::Planned(_) | TrainEvent::Step(_)) {
            resident.extend(status_bytes("self", "VmRSS:"));
        }
    })?;
    let grown = resident.first().map(|before| resident.iter().fold(0.0, |most, now| (now - before).max(most)));
    let (losses, seconds) = trained.steps.iter().map(|step| (f64::from(step.loss), step.seconds)).unzip();
    Ok((Round { losses, seconds }, grown.map(|grown| [RANKS as f64 * trained.plan.peak_bytes as f64, grown])))
}
