//! Times causal attention alone on one GPU.

use anyhow::Result;
use serde_json::json;
use shardwright::ir::{Builder, DType, Mask, Optimizer, Recompute};
use shardwright::{Device, Hyperparameters, Options, SeededWeights, TrainOptions};

use super::{REPEATS, Timed, median, pytorch, table};
use crate::Scale;
use crate::checks::Checks;
use crate::machine::narrow_type;

const WIDTHS: [usize; 2] = [128, 64];

#[derive(Clone, Copy)]
struct Sizes {
    tokens: usize,
    heads: usize,
    kv_heads: usize,
    width: usize,
}

/// The operands are weights, so that none is uploaded. With gradients the time is that of a whole step of SGD on them.
fn ours(Sizes { tokens, heads, kv_heads, width }: Sizes, dtype: DType, trains: bool) -> Result<Timed> {
    let mut b = Builder::new();
    let [q, k, v] = [("q", heads), ("k", kv_heads), ("v", kv_heads)]
        .map(|(name, heads)| b.parameter(name, dtype, [1, tokens, heads, width]));
    let mixed = b.attention([q?, k?, v?], None, Mask::Causal, (width as f32).sqrt().recip())?;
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
        Ok(Timed { name: "with gradients", seconds, predicted })
    } else {
        let mut session = planned.session(&weights)?;
        Ok(Timed { name: "forward", seconds: median(REPEATS, || session.run(&[]).map(drop))?, predicted })
    }
}

pub(crate) fn run(scale: Scale, python: &str, checks: &mut Checks) -> Result<()> {
    let dtype = narrow_type()?;
    let [tokens, heads, kv_heads] = if scale == Scale::Tiny { [16, 2, 1] } else { [8192, 32, 8] };
    println!("Medians in {dtype}. Attention has {tokens} tokens, {heads} heads and {kv_heads} KV heads.");
    let work = json!({ "attention": [tokens, heads, kv_heads], "widths": WIDTHS });
    let theirs = pytorch(python, dtype, &work);
    for width in WIDTHS {
        let sizes = Sizes { tokens, heads, kv_heads, width };
        checks.run(&format!("attention is timed, {width} wide"), || {
            Ok(table(&[ours(sizes, dtype, false)?, ours(sizes, dtype, true)?], &theirs[width.to_string()]))
        });
    }
    Ok(())
}
