//! Times attention alone on one GPU.

use anyhow::Result;
use serde_json::json;
use shardwright::ir::{Builder, DType, Mask, Optimizer, Recompute};
use shardwright::{Device, Hyperparameters, Options, SeededWeights, TrainOptions};

use super::{REPEATS, Timed, median, pytorch, table};
use crate::Scale;
use crate::checks::Checks;
use crate::machine::narrow_type;

/// The sequences that decode a token each.
const DECODING: usize = 16;
const WIDTHS: [usize; 2] = [128, 64];

#[derive(Clone, Copy)]
struct Sizes {
    batch: usize,
    queries: usize,
    tokens: usize,
    heads: usize,
    kv_heads: usize,
    width: usize,
}

/// The operands are weights, so that none is uploaded. With gradients the time is that of a whole step of SGD on them.
fn ours(name: &'static str, sizes: Sizes, dtype: DType, trains: bool) -> Result<Timed> {
    let Sizes { batch, queries, tokens, heads, kv_heads, width } = sizes;
    let mut b = Builder::new();
    let q = b.parameter("q", dtype, [batch, queries, heads, width])?;
    let [k, v] = ["k", "v"].map(|name| b.parameter(name, dtype, [batch, tokens, kv_heads, width]));
    let mask = if queries == tokens { Mask::Causal } else { Mask::None };
    let mixed = b.attention([q, k?, v?], None, mask, (width as f32).sqrt().recip())?;
    let mean = b.mean(mixed, &[0, 1, 2, 3], false)?;
    let loss = b.cast(mean, DType::F32)?;
    b.output("loss", loss)?;

    let mut train = TrainOptions::default();
    train.optimizer = Optimizer::Sgd;
    train.recompute = Some(Recompute::None);
    let mut options = Options::default();
    options.device = Some(Device::Cuda);
    options.ranks = Some(1);
    options.train = trains.then_some(train);
    let planned = shardwright::plan_graph(b.finish()?, &[], &[], &options)?;
    let weights = SeededWeights::new(planned.graph(), 0);
    let predicted = planned.report()?.step_seconds;
    if trains {
        let mut trainer = planned.trainer(&weights)?;
        let settings = Hyperparameters::new(Optimizer::Sgd);
        let seconds = median(REPEATS, || trainer.step(&[&[]], 1.0, &settings))?;
        Ok(Timed { name, seconds, predicted })
    } else {
        let mut session = planned.session(&weights)?;
        Ok(Timed { name, seconds: median(REPEATS, || session.run(&[]).map(drop))?, predicted })
    }
}

pub(crate) fn run(scale: Scale, python: &str, checks: &mut Checks) -> Result<()> {
    let dtype = narrow_type()?;
    let [tokens, heads, kv_heads] = if scale == Scale::Tiny { [16, 2, 1] } else { [8192, 32, 8] };
    println!("Medians in {dtype}. Attention has {tokens} tokens, {heads} heads and {kv_heads} KV heads.");
    println!("It is causal on one sequence, or decodes a token of each of {DECODING}.");
    let work = json!({ "attention": [tokens, heads, kv_heads], "widths": WIDTHS, "decoding": DECODING });
    let theirs = pytorch(python, dtype, &work);
    for width in WIDTHS {
        let sizes = Sizes { batch: 1, queries: tokens, tokens, heads, kv_heads, width };
        checks.run(&format!("attention is timed, {width} wide"), || {
            let times = [
                ours("forward", sizes, dtype, false)?,
                ours("with gradients", sizes, dtype, true)?,
                ours("decoding", Sizes { batch: DECODING, queries: 1, ..sizes }, dtype, false)?,
            ];
            Ok(table(&times, &theirs[width.to_string()]))
        });
    }
    Ok(())
}
