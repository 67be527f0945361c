//! The constants by which FP8 matmuls and the experts' grouped ones differ from a plain matmul.
//!
//! Each row becomes the op that a plan would have, with its weights stored and split as in the row.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, bail};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use serde::Deserialize;
use shardwright_comm::{Cluster, Kernel, KernelKinds};
use shardwright_ir::{Builder, DType, Experts, Gating, Layout, Mesh, Precision, Quantization, ValueId};
use shardwright_passes::kernel_on;

use crate::Outcome;
use crate::constants::{HEADER, loss};
use crate::minimize::minimize;
use crate::rows::{a_third, read, system};
use crate::score::percentile;

const FILE: &str = "comm/src/cost/fitted-kinds.toml";
/// Where each of [`KernelKinds::KEYS`] starts, and its least and greatest values. The last is [`ROUNDING_LAUNCHES`].
const RANGES: [(f64, (f64, f64)); 5] =
    [(1.5, (1.0, 2.0)), (0.8, (0.2, 1.0)), (0.8, (0.2, 1.0)), (5.0, (0.0, 20.0)), (1.0, (0.0, 8.0))];
/// A measured FP8 kernel first scales and rounds its input. Engines fuse that into the op before, so plans do not pay for it.
const ROUNDING_LAUNCHES: usize = 4;
/// The files, and the most that the median error of each may be, in percent.
const TARGETS: [(&str, f64); 2] = [("gemm_fp8.csv", 15.0), ("moe.csv", 20.0)];

struct Row {
    cluster: Cluster,
    dtype: String,
    kernel: Kernel,
    seconds: f64,
    is_held_out: bool,
}

#[derive(Deserialize)]
struct MatmulRecord {
    gpu: String,
    dtype: String,
    m: usize,
    n: usize,
    k: usize,
    time_us: f64,
}

#[derive(Deserialize)]
struct ExpertsRecord {
    gpu: String,
    dtype: String,
    hidden: usize,
    expert_ffn: usize,
    experts: usize,
    top_k: usize,
    expert_tp: usize,
    ep: usize,
    routing: String,
    tokens: usize,
    time_us: f64,
}

fn weight(b: &mut Builder, name: &str, shape: &[usize], dtype: &str) -> Result<ValueId> {
    let fp8 = Quantization { multiplies_in_fp8: true, ..Quantization::plain(Precision::Fp8) };
    let stored = match dtype {
        "bf16" => None,
        "fp8" => Some(fp8),
        "fp8_block" => Some(Quantization { block: [128, 128], scale_bits: 32, ..fp8 }),
        "nvfp4" => Some(Quantization { block: [1, 16], scale_bits: 8, ..Quantization::plain(Precision::Nvfp4) }),
        _ => bail!("the type `{dtype}` is not known; add it to the fit's kinds.rs"),
    };
    let weight = b.parameter(name, DType::Bf16, shape.to_vec())?;
    b.quantize(weight, stored);
    Ok(weight)
}

/// The kernel of the op that gives `result`. `layouts` are those of its operands, and then its own.
fn kernel(mut b: Builder, result: ValueId, mesh: &Mesh, layouts: &[&str]) -> Result<Kernel> {
    b.output("result", result)?;
    let graph = b.finish()?;
    let node = graph.node(result);
    let mut tensors = Vec::new();
    for (&value, layout) in node.operands().iter().chain([&result]).zip(layouts) {
        tensors.push((graph.ty(value).clone(), Layout::parse(layout, graph.ty(value), mesh)?));
    }
    Ok(kernel_on(node.op(), &tensors))
}

fn row(gpu: &str, dtype: String, kernel: Kernel, time_us: f64) -> Result<Row> {
    let cluster = Cluster::preset(system(gpu)?.preset)?;
    Ok(Row { cluster, dtype, kernel, seconds: time_us / 1e6, is_held_out: false })
}

fn matmul_row(MatmulRecord { gpu, dtype, m, n, k, time_us }: MatmulRecord) -> Result<Row> {
    let mut b = Builder::new();
    let x = b.input("x", DType::Bf16, [m, k])?;
    let weight = weight(&mut b, "weight", &[n, k], &dtype)?;
    let y = b.linear(x, weight, None)?;
    row(&gpu, dtype, kernel(b, y, &"tp=1".parse()?, &["R"; 3])?, time_us)
}

/// The expected load of the fullest rank over the mean, where each expert's is drawn from about 1/x between 1 and the tokens.
fn power_law_imbalance(record: &ExpertsRecord) -> f32 {
    let [tokens, experts, ranks] = [record.tokens, record.experts, record.ep].map(|count| count as f64);
    let variance_of_an_expert = (tokens.ln() / 2.0 - 1.0).max(0.0);
    let deviation_of_a_rank = (variance_of_an_expert * (ranks - 1.0) / experts).sqrt();
    // The largest of so many normal draws, by Blom's position and Tukey's lambda distribution.
    let position = (ranks - 0.375) / (ranks + 0.25);
    let deviations = 4.91 * (position.powf(0.14) - (1.0 - position).powf(0.14));
    // Rounding makes it the same with any machine's logarithm.
    ((1.0 + deviations * deviation_of_a_rank) * 100.0).round() as f32 / 100.0
}

fn experts_row(record: ExpertsRecord) -> Result<Row> {
    let ExpertsRecord { hidden, experts, tokens, .. } = record;
    let inner = record.expert_ffn.div_ceil(record.expert_tp);
    let mut b = Builder::new();
    let operands = [
        b.input("x", DType::Bf16, [tokens, hidden])?,
        b.input("gates", DType::F32, [tokens, experts])?,
        weight(&mut b, "gate_up", &[experts, 2 * inner, hidden], &record.dtype)?,
        weight(&mut b, "down", &[experts, hidden, inner], &record.dtype)?,
    ];
    let imbalance = if record.routing == "balanced" { 1.0 } else { power_law_imbalance(&record) };
    let how = Experts { top: record.top_k, gating: Gating::Silu, is_interleaved: false, imbalance: imbalance.into() };
    let y = b.experts(operands, None, how)?;
    let layouts = if record.ep > 1 { ["R", "S1", "S0", "S0", "P"] } else { ["R"; 5] };
    let kernel = kernel(b, y, &format!("ep={}", record.ep).parse()?, &layouts)?;
    row(&record.gpu, record.dtype, kernel, record.time_us)
}

impl Row {
    fn predicted(&self, values: &[f64]) -> f64 {
        let kinds = KernelKinds::new(std::array::from_fn(|index| values[index]));
        let launch = self.cluster.kernel_seconds_under(&Kernel::new(DType::Bf16, 0.0, 0.0), &kinds);
        let rounding = if self.kernel.fp8.is_some() { values[ROUNDING_LAUNCHES] * launch } else { 0.0 };
        self.cluster.kernel_seconds_under(&self.kernel, &kinds) + rounding
    }
}

/// Fits the constants to two thirds of each file, and scores them on the rest.
pub(crate) fn run(folder: &Path, seed: u64) -> Result<Outcome> {
    let mut files = [read(&folder.join(TARGETS[0].0), matmul_row)?, read(&folder.join(TARGETS[1].0), experts_row)?];
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    for rows in &mut files {
        a_third(rows.iter_mut(), &mut random).for_each(|row| row.is_held_out = true);
    }
    let best = minimize(RANGES.map(|range| range.0).to_vec(), &RANGES.map(|range| range.1), |values| {
        let seen = files.iter().flatten().filter(|row| !row.is_held_out);
        Ok(seen.map(|row| loss(row.predicted(values), row.seconds)).sum())
    })?;
    let rounded: Vec<f64> = best.iter().map(|value| (value * 1e3).round() / 1e3).collect();
    let lines: String =
        KernelKinds::KEYS.iter().zip(&rounded).map(|(key, value)| format!("{key} = {value:?}\n")).collect();

    let mut table =
        String::from("| Held-out rows | Count | Median error | 90th percentile | Target |\n|---|---|---|---|---|\n");
    let mut is_met = true;
    for (rows, (file, target)) in files.iter().zip(TARGETS) {
        let mut score = |dtype: Option<&str>| {
            let scored = rows.iter().filter(|row| row.is_held_out && dtype.is_none_or(|dtype| row.dtype == dtype));
            let ratios = scored.map(|row| row.predicted(&rounded) / row.seconds);
            let mut errors: Vec<f64> = ratios.map(|ratio| 100.0 * (ratio - 1.0).abs()).collect();
            let [median, ninetieth] = [50, 90].map(|percent| percentile(&mut errors, percent));
            let (name, count) = (dtype.unwrap_or("all"), errors.len());
            let goal = if dtype.is_none() { format!("{target}%") } else { String::new() };
            table += &format!("| {file}, {name} | {count} | {median:.1}% | {ninetieth:.1}% | {goal} |\n");
            median
        };
        is_met &= score(None) <= target;
        for dtype in rows.iter().map(|row| row.dtype.as_str()).collect::<BTreeSet<_>>() {
            score(Some(dtype));
        }
    }
    table += &format!("a measured FP8 kernel takes {} launches to round its input\n", rounded[ROUNDING_LAUNCHES]);
    Ok(Outcome { files: vec![(FILE, format!("{HEADER}{lines}"))], table, is_met })
}
