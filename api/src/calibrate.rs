//! The `calibrate` workflow: measures this machine with the very kernels and collectives that a plan runs.
//!
//! Each probe is a chain of one op that every rank runs in full, so that the cores are as busy as in a real step.

use std::sync::Arc;
use std::time::{Duration, Instant};

use shardwright_comm::{Cluster, CpuMeasurements};
use shardwright_ir::{
    self as ir, Builder, Collective, DType, Layout, Mesh, Move, NodePlan, Plan, Reduction, Route, Step, Tensor, Unary,
    ValueId,
};
use shardwright_passes::Program;

use crate::planned::start;
use crate::{Error, SeededWeights, machine};

/// How long each probe is repeated for.
const PATIENCE: Duration = Duration::from_millis(400);
/// The side of a probe's weight matrices.
const WIDTH: usize = 1024;
/// Bytes of weights across all ranks: well beyond any cache.
const STREAMED: usize = 512 << 20;
/// The elements of an activation that fits the second-level cache with its copy.
const ACTIVATION: usize = 1 << 16;

/// Measures this machine as a cluster of so many CPU ranks, by default one a core. It takes a few seconds.
pub fn calibrate(ranks: Option<usize>) -> Result<Cluster, Error> {
    crate::job::check_alone("`calibrate`")?;
    let ranks = ranks.unwrap_or_else(machine::cores);
    let mut measured = CpuMeasurements::default();
    (measured.ranks, measured.memory_per_rank) = (ranks, machine::cluster(ranks)?.memory());

    let pointwise = |function, elements, links, reduced| {
        Probe { ranks, shape: [1, elements], links, reduced }.seconds(|b, x, _| b.unary(function, x))
    };
    let projection = |ranks: usize, rows, bytes: usize| {
        let links = (bytes / (2 * WIDTH * WIDTH)).max(2);
        Probe { ranks, shape: [rows, WIDTH], links, reduced: false }.seconds(|b, x, link| {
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

struct Probe {
    ranks: usize,
    shape: [usize; 2],
    links: usize,
    /// Whether each link ends with an all-reduce.
    reduced: bool,
}

impl Probe {
    /// The median seconds of one link.
    fn seconds(&self, link: impl Fn(&mut Builder, ValueId, usize) -> Result<ValueId, ir::Error>) -> Result<f64, Error> {
        let mut b = Builder::new();
        let input = b.input("x", DType::F32, self.shape)?;
        let last = (0..self.links).try_fold(input, |x, index| link(&mut b, x, index))?;
        b.output("y", last)?;
        let graph = b.finish()?;

        let mesh = Mesh::new([("tp", self.ranks)])?;
        let whole = Route::new(Layout::replicated(), Vec::new());
        let defer =
            Step::new(Move::Defer, mesh.axes().collect(), whole.from.with_pending(Reduction::Sum, mesh.axes())?);
        let reduce = Step::new(Move::Collective(Collective::AllReduce), mesh.axes().collect(), Layout::replicated());
        let node = |value| {
            let node = graph.node(value);
            let reduced = self.reduced && !node.op().is_source();
            let steps = if reduced { vec![defer.clone(), reduce.clone()] } else { Vec::new() };
            Arc::new(NodePlan::new(vec![whole.clone(); node.operands().len()], Route::new(Layout::replicated(), steps)))
        };
        let plan = Plan::new(mesh.clone(), graph.values().map(node).collect(), vec![whole.clone()]);
        let program = Program::new(&graph, &plan, &machine::cluster(self.ranks)?)?;
        let mut session = start(&program, &SeededWeights::new(&graph, 0))?;

        let x = Tensor::from_f32(&self.shape, &vec![0.5; self.shape.iter().product()])?;
        let (begun, mut runs) = (Instant::now(), Vec::new());
        while runs.len() < 5 || begun.elapsed() < PATIENCE {
            let start = Instant::now();
            session.run(&[("x", &x)])?;
            runs.push(start.elapsed());
        }
        runs.sort_unstable();
        Ok(runs[runs.len() / 2].as_secs_f64() / self.links as f64)
    }
}
