//! The `calibrate` workflow: measures this machine with the very kernels and collectives that a plan runs.
//!
//! Each probe is a chain of one op that every rank runs in full, so that the devices are as busy as in a real step.
//! `reported` corrects a cluster by what its user has measured elsewhere.

mod cpu;
mod gpu;
mod nccl_tests;
mod reported;

use std::sync::Arc;
use std::time::{Duration, Instant};

use shardwright_comm::Cluster;
use shardwright_ir::{
    self as ir, Builder, Collective, DType, Layout, Mesh, Move, NodePlan, Plan, Reduction, Route, Step, Tensor, ValueId,
};
use shardwright_passes::Program;

pub use self::reported::{Corrected, correct_by_nccl_tests, correct_by_step};
use crate::job::start;
use crate::{Device, Error, SeededWeights};

/// How long each probe is repeated for.
const PATIENCE: Duration = Duration::from_millis(400);

/// Measures this machine as a cluster of so many ranks, by default one a core or GPU. It takes some seconds.
pub fn calibrate(ranks: Option<usize>, device: Device) -> Result<Cluster, Error> {
    crate::job::check_alone("`calibrate`")?;
    match device {
        Device::Cpu => cpu::measure(ranks),
        Device::Cuda => gpu::measure(ranks),
    }
}

struct Probe {
    cluster: Cluster,
    /// The type and the shape of the input.
    dtype: DType,
    shape: Vec<usize>,
    links: usize,
    /// Whether each link ends with an all-reduce.
    reduced: bool,
}

impl Probe {
    /// The median seconds of one link.
    fn seconds(&self, link: impl Fn(&mut Builder, ValueId, usize) -> Result<ValueId, ir::Error>) -> Result<f64, Error> {
        let mut b = Builder::new();
        // Copies to and from a GPU would take longer than the chain, so there it starts from a weight and ends in a sliver.
        let (is_cpu, shape) = (self.cluster.is_cpu(), self.shape.clone());
        let input = if is_cpu { b.input("x", self.dtype, shape)? } else { b.parameter("x", self.dtype, shape)? };
        let last = (0..self.links).try_fold(input, |x, index| link(&mut b, x, index))?;
        let last = if is_cpu { last } else { b.slice(last, self.shape.len() - 1, 0..1)? };
        b.output("y", last)?;
        let graph = b.finish()?;

        let mesh = Mesh::new([("tp", self.cluster.devices())])?;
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
        let program = Program::new(&graph, &plan, &self.cluster)?;
        let mut session = start(&program, &SeededWeights::new(&graph, 0))?;

        let x = is_cpu.then(|| Tensor::from_f32(&self.shape, &vec![0.5; self.shape.iter().product()])).transpose()?;
        let inputs = Vec::from_iter(x.iter().map(|x| ("x", x)));
        let (begun, mut runs) = (Instant::now(), Vec::new());
        while runs.len() < 5 || begun.elapsed() < PATIENCE {
            let start = Instant::now();
            session.run(&inputs)?;
            runs.push(start.elapsed());
        }
        runs.sort_unstable();
        Ok(runs[runs.len() / 2].as_secs_f64() / self.links as f64)
    }
}
