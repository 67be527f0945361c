//! Decoding on one GPU: as a CUDA graph, and with the likeliest token chosen there.

use anyhow::{Result, ensure};
use shardwright::ir::DType;
use shardwright::{Device, Generator, Model, Options, SeededWeights};
use shardwright_cuda::Gpu;

use crate::checks::compare;
use crate::llama;

const STEPS: usize = 6;

/// Two sequences of a small Llama, after their prompts.
fn prefilled(model: &Model, device: Device) -> Result<Generator> {
    let mut options = Options::default();
    (options.device, options.ranks, options.dtype) = (Some(device), Some(1), Some(DType::F32));
    (options.batch, options.seq, options.max_new_tokens) = (Some(2), Some(5), Some(STEPS + 1));
    let planned = shardwright::plan(model, &options)?;
    let mut generator = Generator::new(&planned, &SeededWeights::new(planned.graph(), 0))?;
    generator.prefill(&[vec![3, 1, 4, 1, 5], vec![9, 2]])?;
    Ok(generator)
}

pub(crate) fn check() -> Result<String> {
    let mut config = llama::config(true);
    // The GPU cuts a row of so many logits into parts.
    config["vocab_size"] = 3100.into();
    let (model, _folder) = llama::open(&config)?;
    let [mut gpu, mut greedy, mut cpu] =
        [prefilled(&model, Device::Cuda)?, prefilled(&model, Device::Cuda)?, prefilled(&model, Device::Cpu)?];
    let replays_before = Gpu::all()?[0].replays();
    let mut worst = 0.0f32;
    for step in 0..STEPS as u32 {
        let tokens = [7 * step, 100 + step];
        let logits = gpu.decode(&tokens)?;
        worst = worst.max(compare(logits, cpu.decode(&tokens)?, 1e-4)?);
        for (found, row) in greedy.decode_greedily(&tokens)?.iter().zip(logits.chunks(logits.len() / 2)) {
            let largest = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            ensure!(row.get(found.token as usize) == Some(&largest), "the token {} is not the likeliest", found.token);
        }
    }
    let replays = Gpu::all()?[0].replays() - replays_before;
    ensure!(replays > 0, "the logits are right, but no step was launched as a graph");
    Ok(format!("f32 {worst:.0e}, with {replays} of {} steps as graphs", 2 * STEPS))
}
