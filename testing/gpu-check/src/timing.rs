//! Times attention on one GPU, and a seeded Llama on one and on all, beside the same work in eager PyTorch on one.

use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use shardwright::ir::{Builder, DType, Mask, Optimizer, Recompute};
use shardwright::{Device, Generator, Hyperparameters, Model, Options, SeededWeights, TrainOptions, format_seconds};

use crate::llama;
use crate::machine::narrow_type;

use crate::Scale;
use crate::checks::Checks;

const COLUMNS: [&str; 5] = ["attention", "with_gradients", "prefill", "decode", "train"];
/// After one to warm up.
const REPEATS: usize = 5;

#[derive(Clone, Copy)]
struct Sizes {
    tokens: usize,
    steps: usize,
    /// The tokens, heads and KV heads of the attention that is timed alone. A head is 128 wide.
    attention: [usize; 3],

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

/// The measured and the predicted seconds of causal attention. Its operands are weights, so that none is uploaded. With
/// gradients the time is that of a whole step of SGD on them.
fn attention(Sizes { attention: [tokens, heads, kv_heads], dtype, .. }: Sizes, trains: bool) -> Result<[f64; 2]> {
    let mut b = Builder::new();
    let [q, k, v] = [("q", heads), ("k", kv_heads), ("v", kv_heads)]
        .map(|(name, heads)| b.parameter(name, dtype, [1, tokens, heads, 128]));
    let mixed = b.attention([q?, k?, v?], None, Mask::Causal, 128f32.sqrt().recip())?;
    let mean = b.mean(mixed, &[0, 1, 2, 3], false)?;
    let loss = b.cast(mean, DType::F32)?;
    b.output("loss", loss)?;

    let (mut options, mut train) = (Options::default(), TrainOptions::default());
    (train.optimizer, train.recompute) = (Optimizer::Sgd, Some(Recompute::None));
    (options.device, options.ranks, options.train) = (Some(Device::Cuda), Some(1), trains.then_some(train));
    let planned = shardwright::plan_graph(b.finish()?, &[], &[], &options)?;
    let weights = SeededWeights::new(planned.graph(), 0);
    let seconds: Result<Vec<f64>> = if trains {
        let (mut trainer, settings) = (planned.trainer(&weights)?, Hyperparameters::new(Optimizer::Sgd));
        (0..=REPEATS).map(|_| timed(|| Ok(trainer.step(&[&[]], 1.0, &settings)?))).collect()
    } else {
        let mut session = planned.session(&weights)?;
        (0..=REPEATS).map(|_| timed(|| Ok(session.run(&[]).map(drop)?))).collect()
    };
    Ok([median(seconds?), planned.report()?.step_seconds])
}

/// The measured and the predicted seconds of a prefill, a decode step and a training step. Training has a sequence for each rank.
fn ours(model: &Model, ranks: usize, Sizes { tokens, steps, dtype, .. }: Sizes) -> Result<[[f64; 2]; 3]> {
    let mut options = Options::default();
    (options.device, options.ranks, options.dtype, options.seq) =
        (Some(Device::Cuda), Some(ranks), Some(dtype), Some(tokens));
    let mut training = options.clone();
    options.max_new_tokens = Some(steps);
    let (planned, prompt) =
        (shardwright::plan(model, &options)?, [Vec::from_iter((0..tokens as u32).map(|at| at % 199))]);
    let mut generator = Generator::new(&planned, &SeededWeights::new(planned.graph(), 0))?;
    let prefill = (0..=REPEATS).map(|_| timed(|| generator.prefill(&prompt).map(drop))).collect::<Result<_>>()?;
    let decode = (0..steps).map(|_| timed(|| generator.decode_greedily(&[1]).map(drop))).collect::<Result<_>>()?;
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

fn pytorch(python: &str, config: &Value, Sizes { tokens, steps, attention, dtype }: Sizes) -> Result<Value> {
    let task = json!({ "config": config, "tokens": tokens, "steps": steps, "attention": attention, "repeats": REPEATS, "dtype": dtype.to_string() });
    let output = Command::new(python).args(["-c", include_str!("llama_torch.py"), &task.to_string()]).output();
    let output = output.with_context(|| format!("`{python}` did not start"))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).lines().last().unwrap_or_default());
    Ok(serde_json::from_slice(&output.stdout)?)
}

fn beside_predictions(names: &[&str], times: &[[f64; 2]]) -> String {
    let cell = |(name, times): (&&str, &[f64; 2])| {
        let [measured, predicted] = times.map(format_seconds);
        format!("{} {measured} (predicted {predicted})", name.replace('_', " "))
    };
    Vec::from_iter(names.iter().zip(times).map(cell)).join(", ")
}

pub(crate) fn run(gpus: usize, scale: Scale, python: &str, checks: &mut Checks) -> Result<()> {
    let (mut config, dtype) = (llama::config(scale == Scale::Tiny), narrow_type()?);
    if scale == Scale::Small {
        config["num_hidden_layers"] = json!(2);
    }
    let sizes = if scale == Scale::Tiny {
        Sizes { tokens: 16, steps: 4, attention: [16, 2, 1], dtype }
    } else {
        Sizes { tokens: 2048, steps: 64, attention: [8192, 32, 8], dtype }
    };
    let Sizes { tokens, steps, attention: [length, heads, kv_heads], .. } = sizes;
    let (model, _folder) = llama::open(&config)?;
    let mut options = Options::default();
    (options.device, options.ranks, options.recipe) = (Some(Device::Cuda), Some(gpus.max(2)), Some("tp".parse()?));
    (options.dtype, options.seq) = (Some(dtype), Some(tokens.min(256)));
    checks.run("the logits of the Llama that is timed", || llama::verify(&model, Ok(options)));

    println!("Medians in {dtype}. Attention has {length} tokens, {heads} heads and {kv_heads} KV heads.");
    println!("The Llama prefills {tokens} tokens, decodes {steps}, and takes steps of AdamW on {tokens} tokens a GPU.");
    checks.run("attention is timed", || {
        Ok(beside_predictions(&COLUMNS[..2], &[attention(sizes, false)?, attention(sizes, true)?]))
    });
    for ranks in if gpus > 1 { vec![1, gpus] } else { vec![1] } {
        checks.run(&format!("the Llama is timed on {ranks} x GPU"), || {
            let times = ours(&model, ranks, sizes)?;
            Ok(beside_predictions(&COLUMNS[2..], &times))
        });
    }
    match pytorch(python, &config, sizes) {
        Ok(times) => {
            let [version, device] = ["version", "device"].map(|key| times[key].as_str().unwrap_or("?"));
            let cell = |key: &str| {
                format!("{} {}", key.replace('_', " "), format_seconds(times[key].as_f64().unwrap_or(f64::NAN)))
            };
            println!("PyTorch {version} on {device}: {}", COLUMNS.map(cell).join(", "));
        }
        Err(error) => println!("PyTorch was not timed: {error:#}"),
    }
    Ok(())
}
