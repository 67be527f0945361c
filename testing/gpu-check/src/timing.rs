//! Times a seeded Llama on one GPU and on all, beside the same network in eager PyTorch on one.

use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use shardwright::ir::DType;
use shardwright::{Device, Generator, Model, Options, SeededWeights, TrainOptions, format_seconds};
use shardwright_cuda::Gpu;

use crate::llama;
use crate::tally::Tally;

const ROWS: [&str; 3] = ["prefill", "decode", "train"];
/// After one to warm up.
const REPEATS: usize = 5;

#[derive(Clone, Copy)]
struct Sizes {
    tokens: usize,
    steps: usize,
    dtype: DType,
}

fn median(mut seconds: Vec<f64>) -> f64 {
    seconds.remove(0);
    seconds.sort_by(f64::total_cmp);
    seconds[seconds.len() / 2]
}

fn timed<T>(work: impl FnOnce() -> Result<T, shardwright::Error>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64())
}

/// The measured and the predicted seconds of each row. Training has a sequence for each rank.
fn ours(model: &Model, ranks: usize, Sizes { tokens, steps, dtype }: Sizes) -> Result<[[f64; 2]; 3]> {
    let mut options = Options::default();
    (options.device, options.ranks, options.dtype, options.seq) =
        (Some(Device::Cuda), Some(ranks), Some(dtype), Some(tokens));
    let mut training = options.clone();
    options.max_new_tokens = Some(steps);
    let (planned, prompt) =
        (shardwright::plan(model, &options)?, [Vec::from_iter((0..tokens as u32).map(|at| at % 199))]);
    let mut generator = Generator::new(&planned, &SeededWeights::new(planned.graph(), 0))?;
    let prefill = (0..=REPEATS).map(|_| timed(|| generator.prefill(&prompt).map(drop))).collect::<Result<_>>()?;
    let decode = (0..steps).map(|_| timed(|| generator.decode(&[1]).map(drop))).collect::<Result<_>>()?;
    drop(generator);
    let phases = planned.report()?.phases;

    (training.train, training.batch) = (Some(TrainOptions::default()), Some(ranks));
    let (planned, mut last, mut train) = (shardwright::plan(model, &training)?, Instant::now(), Vec::new());
    let mut losses = Vec::new();
    llama::train(&planned, 1 + REPEATS, |loss| {
        losses.push(loss);
        train.push(std::mem::replace(&mut last, Instant::now()).elapsed().as_secs_f64())
    })?;
    ensure!(losses.iter().all(|loss| loss.is_finite()) && losses[0] != losses[REPEATS], "the losses are {losses:?}");
    Ok([
        [median(prefill), phases[0].seconds],
        [median(decode), phases[1].seconds],
        [median(train), planned.report()?.step_seconds],
    ])
}

fn pytorch(python: &str, config: &Value, Sizes { tokens, steps, dtype }: Sizes) -> Result<Value> {
    let task =
        json!({ "config": config, "tokens": tokens, "steps": steps, "repeats": REPEATS, "dtype": dtype.to_string() });
    let output = Command::new(python).args(["-c", include_str!("llama_torch.py"), &task.to_string()]).output();
    let output = output.with_context(|| format!("`{python}` did not start"))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).lines().last().unwrap_or_default());
    Ok(serde_json::from_slice(&output.stdout)?)
}

pub(crate) fn run(gpus: usize, is_small: bool, python: &str, tally: &mut Tally) -> Result<()> {
    let (config, dtype) =
        (llama::config(is_small), if Gpu::all()?[0].architecture() < 80 { DType::F16 } else { DType::Bf16 });
    let sizes = if is_small { Sizes { tokens: 16, steps: 4, dtype } } else { Sizes { tokens: 2048, steps: 64, dtype } };
    let ((model, _folder), Sizes { tokens, steps, .. }) = (llama::open(&config)?, sizes);
    let mut options = Options::default();
    (options.device, options.ranks, options.recipe) = (Some(Device::Cuda), Some(gpus.max(2)), Some("tp".parse()?));
    (options.dtype, options.seq) = (Some(dtype), Some(tokens.min(256)));
    tally.add("the logits of the Llama that is timed", llama::verify(&model, Ok(options)));
    println!(
        "\nMedians in {dtype}: a prefill of {tokens} tokens, one of {steps} decode steps, and a step of AdamW on {tokens} tokens a GPU."
    );
    let row =
        |name: &str, cells: [String; 3]| println!("{name:28}{}", cells.map(|cell| format!("{cell:>14}")).concat());
    row("", ROWS.map(String::from));
    for ranks in if gpus > 1 { vec![1, gpus] } else { vec![1] } {
        let times =
            ours(&model, ranks, sizes).context("the Llama was not timed; a GPU of under 32 GiB needs --small")?;
        row(&format!("Shardwright, {ranks} x GPU"), times.map(|time| format_seconds(time[0])));
        row("  predicted", times.map(|time| format_seconds(time[1])));
    }
    match pytorch(python, &config, sizes) {
        Ok(times) => {
            let name = format!(
                "PyTorch {}, {}",
                times["version"].as_str().unwrap_or("?"),
                times["device"].as_str().unwrap_or("?")
            );
            row(&name, ROWS.map(|key| format_seconds(times[key].as_f64().unwrap_or(f64::NAN))));
        }
        Err(error) => println!("PyTorch was not timed: {error:#}"),
    }
    Ok(())
}
