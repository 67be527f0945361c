//! The rates of this machine's cores.

use shardwright_comm::{Cluster, CpuMeasurements};
use shardwright_ir::{DType, Unary};

use super::Probe;
use crate::{Error, machine};

/// The side of a probe's weight matrices.
const WIDTH: usize = 1024;
/// Bytes of weights across all ranks: well beyond any cache.
const STREAMED: usize = 512 << 20;
/// The elements of an activation that fits the second-level cache with its copy.
const ACTIVATION: usize = 1 << 16;

pub(super) fn measure(ranks: Option<usize>) -> Result<Cluster, Error> {
    let ranks = ranks.unwrap_or_else(machine::cores);
    let mut measured = CpuMeasurements::default();
    (measured.ranks, measured.memory_per_rank) = (ranks, machine::cluster(ranks)?.memory());

    let pointwise = |function, elements, links, reduced| {
        Probe { cluster: machine::cluster(ranks)?, dtype: DType::F32, shape: vec![1, elements], links, reduced }
            .seconds(|b, x, _| b.unary(function, x))
    };
    let projection = |ranks: usize, rows, bytes: usize| {
        let links = (bytes / (2 * WIDTH * WIDTH)).max(2);
        Probe { cluster: machine::cluster(ranks)?, dtype: DType::F32, shape: vec![rows, WIDTH], links, reduced: false }
            .seconds(|b, x, link| {
                let weight = b.parameter(&link.to_string(), DType::Bf16, [WIDTH, WIDTH])?;
                b.linear(x, weight, None)
            })
    };
    let (weight_bytes, activation_bytes) = ((2 * WIDTH * WIDTH) as f64, (4 * ACTIVATION) as f64);
    let (launch, copy) = (pointwise(Unary::Neg, 16, 2000, false)?, pointwise(Unary::Neg, ACTIVATION, 200, false)?);
    measured.launch_seconds = launch;
    measured.cache_bandwidth = 2.0 * activation_bytes / copy;
    // The cost model counts twelve operations for a sigmoid.
    measured.other_flops = 12.0 * ACTIVATION as f64 / pointwise(Unary::Sigmoid, ACTIVATION, 100, false)?;
    measured.matmul_flops = 128.0 * weight_bytes / projection(ranks, 128, STREAMED / 8 / ranks)?;
    measured.memory_bandwidth = weight_bytes / projection(1, 1, STREAMED)?;
    measured.total_memory_bandwidth = ranks as f64 * weight_bytes / projection(ranks, 1, STREAMED / ranks)?;
    if ranks > 1 {
        // A link of these chains is the op, a copy that defers its result, and the all-reduce.
        let small = (pointwise(Unary::Neg, 16, 500, true)? - 2.0 * launch).max(launch);
        let large = (pointwise(Unary::Neg, ACTIVATION, 100, true)? - 2.0 * copy - small).max(copy);
        measured.collective_seconds = small;
        measured.link_bandwidth = 2.0 * (ranks - 1) as f64 / ranks as f64 * activation_bytes / large;
    }
    Ok(Cluster::measured_cpu(&measured)?)
}
