//! Times a seeded Llama on one GPU, and on all.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::json;
use shardwright::{Device, Generator, Model, Options, SeededWeights, TrainOptions};

use super::{REPEATS, Timed, median, middle, pytorch, table};
use crate::checks::Checks;
use crate::machine::narrow_type;
use crate::{Scale, llama};

fn inference(model: &Model, mut options: Options, tokens: usize, steps: usize) -> Result<[Timed; 2]> {
    options.max_new_tokens = Some(1 + steps);
    let planned = shardwright::plan(model, &options)?;
    let prompt = [Vec::from_iter((0..tokens as u32).map(|at| at % 199))];
    let mut generator = Generator::new(&planned, &SeededWeights::new(planned.graph(), 0))?;
    let prefill = median(REPEATS, || generator.prefill(&prompt).map(drop))?;
    let decode = median(steps, || generator.decode_greedily(&[1]).map(drop))?;
    let phases = planned.report()?.phases;
    Ok([
        Timed { name: "prefill", seconds: prefill, predicted: phases[0].seconds },
        Timed { name: "decode", seconds: decode, predicted: phases[1].seconds },
    ])
}

/// Each rank has a sequence.
fn training(model: &Model, mut options: Options) -> Result<Timed> {
    options.train = Some(TrainOptions::default());
    options.batch = options.ranks;
    let planned = shardwright::plan(model, &options)?;
    let (mut losses, mut ends) = (Vec::new(), Vec::new());
    llama::train(&planned, 1 + REPEATS, |loss| {
        losses.push(loss);
        ends.push(Instant::now());
    })?;
    ensure!(losses.iter().all(|loss| loss.is_finite()) && losses[0] != losses[REPEATS], "the losses are {losses:?}");
    let seconds = middle(ends.windows(2).map(|step| (step[1] - step[0]).as_secs_f64()).collect());
    Ok(Timed { name: "training step", seconds, predicted: planned.report()?.step_seconds })
}

pub(crate) fn run(gpus: usize, scale: Scale, python: &str, checks: &mut Checks) -> Result<()> {
    let dtype = narrow_type()?;
    let mut config = llama::config(scale == Scale::Tiny);
    if scale == Scale::Small {
        config["num_hidden_layers"] = json!(2);
    }
    let [tokens, steps] = if scale == Scale::Tiny { [16, 4] } else { [2048, 64] };
    let (model, _folder) = llama::open(&config)?;
    let on = |ranks: usize, tokens: usize| {
        let mut options = Options::default();
        options.device = Some(Device::Cuda);
        options.ranks = Some(ranks);
        options.dtype = Some(dtype);
        options.seq = Some(tokens);
        options
    };
    let mut split = on(gpus.max(2), tokens.min(256));
    split.recipe = Some("tp".parse()?);
    checks.run("the logits of the Llama that is timed", || llama::verify(&model, Ok(split)));

    println!(
        "Medians in {dtype}. The Llama prefills {tokens} tokens, decodes {steps}, and trains by AdamW on {tokens} a GPU."
    );
    let theirs = pytorch(python, dtype, &json!({ "llama": config, "tokens": tokens, "steps": steps }));
    for ranks in if gpus > 1 { vec![1, gpus] } else { vec![1] } {
        checks.run(&format!("the Llama is timed on {ranks} x GPU"), || {
            let [prefill, decode] = inference(&model, on(ranks, tokens), tokens, steps)?;
            Ok(table(&[prefill, decode, training(&model, on(ranks, tokens))?], &theirs))
        });
    }
    Ok(())
}
