//! The share of a matmul's rate that today's attention kernels reach.

use std::path::Path;

use anyhow::Result;
use serde::Deserialize;
use shardwright_comm::{Cluster, Kernel, TrainingRates};
use shardwright_ir::DType;

use crate::constants::loss;
use crate::minimize::minimize;
use crate::rows::{read, system};
use crate::score::percentile;

/// In a shorter prefill, attention is a small part of a layer, and much of its measured time is that of filling the cache.
const FEWEST_TOKENS: f64 = 3072.0;

#[derive(Deserialize)]
struct Record {
    gpu: String,
    phase: String,
    compute_dtype: String,
    heads: f64,
    kv_heads: f64,
    qk_dim: f64,
    v_dim: f64,
    batch: f64,
    q_len: f64,
    time_us: f64,
}

/// What was fitted for one kind of GPU.
pub(super) struct Fitted {
    pub(super) efficiency: f64,
    pub(super) rows: usize,
    /// In percent, on the rows that it was fitted to.
    pub(super) median_error: f64,
}

impl Record {
    fn kernel(&self) -> Kernel {
        let tokens = self.batch * self.q_len;
        let widths = self.qk_dim + self.v_dim;
        let flops = tokens * (self.q_len + 1.0) * self.heads * widths;
        let mut kernel = Kernel::new(DType::Bf16, flops, 2.0 * tokens * (self.heads + self.kv_heads) * widths);
        kernel.matrix_units = true;
        kernel
    }
}

/// Fits the causal prefills in bf16 on the GPUs whose presets start with one of these names. Decoding waits for memory.
pub(super) fn fit(folder: &Path, presets: &[&str]) -> Result<Fitted> {
    let mut rows: Vec<(Cluster, Kernel, f64)> = Vec::new();
    for record in read::<Record, _>(&folder.join("attention.csv"), Ok)? {
        let preset = system(&record.gpu)?.preset;
        if record.phase == "prefill"
            && record.compute_dtype == "bf16"
            && record.q_len >= FEWEST_TOKENS
            && presets.iter().any(|name| preset.starts_with(name))
        {
            rows.push((Cluster::preset(preset)?, record.kernel(), record.time_us / 1e6));
        }
    }
    let pairs = |attention_efficiency: f64| {
        let rates =
            TrainingRates { attention_efficiency, training_matmul: 1.0, training_attention: 1.0, training_memory: 1.0 };
        rows.iter().map(move |(cluster, kernel, seconds)| {
            (cluster.with_training_rates(rates).kernel_seconds(kernel), *seconds)
        })
    };
    // A long call counts for more, since that is where attention decides a step.
    let total = |values: &[f64]| Ok(pairs(values[0]).map(|(ours, theirs)| theirs * loss(ours, theirs)).sum());
    let efficiency = (minimize(vec![0.7], &[(0.1, 1.0)], total)?[0] * 1e3).round() / 1e3;
    let mut errors: Vec<f64> = pairs(efficiency).map(|(ours, theirs)| 100.0 * (ours / theirs - 1.0).abs()).collect();
    Ok(Fitted { efficiency, rows: rows.len(), median_error: percentile(&mut errors, 50) })
}
