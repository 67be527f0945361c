//! What the pieces of a training step add to the objective. Each is emitted into a scratch program by the code that
//! emits the real one, so what is priced is what runs.

use shardwright_comm::{Cluster, Pricer};
use shardwright_ir::{Collective, DType, GradientPlan, Layout, Training, ValueId};
use smallvec::SmallVec;

use super::Flow;
use super::weight::{Weight, finish};
use crate::time::unsplit_seconds;
use crate::{Action, Program, Source, padded};

/// The share of its time that background work costs even with ample compute to hide behind: the first gather and the
/// last reduction have none, and a slow one makes its block wait.
const LEAST_NON_OVERLAPPED: f64 = 0.1;

/// The share of its time that the objective charges for background work.
///
/// It is the share of plain FSDP's collectives that one micro-batch's compute could not hide. So it depends on the
/// model, the micro-batch and the cluster, and on no budget or layout. A CPU has one stream, and hides nothing.
pub(super) fn non_overlapped_share(flow: &Flow<'_>, cluster: &Cluster, ranks: usize) -> f64 {
    let graph = flow.graph();
    if cluster.is_cpu() || ranks == 1 {
        return 1.0;
    }
    let heavy = graph.values().filter(|&value| graph.node(value).op().is_heavy());
    let compute = heavy.map(|value| unsplit_seconds(cluster, graph, value)).sum::<f64>() / ranks as f64;
    let width = graph.parameters().map(|weight| graph.ty(weight).dtype().bytes()).min().unwrap_or(0);
    let span = cluster.span(0..ranks);
    let gather = |elements: usize| cluster.collective_seconds(Collective::AllGather, (elements * width) as u64, span);
    // Both sides are a third of a step's. Where they are equal, about a quarter shows, as blocks differ.
    let overlapped = 0.75 * compute / flow.block_weights().filter(|&elements| elements > 0).map(gather).sum::<f64>();
    (1.0 - overlapped).max(LEAST_NON_OVERLAPPED)
}

/// A GPU issues a block's collectives as one grouped call. A CPU's have little latency to share.
pub(super) fn dilution(flow: &Flow<'_>, cluster: &Cluster, weight: ValueId) -> f64 {
    if cluster.is_cpu() { 1.0 } else { flow.dilution(weight) }
}

/// What one way to keep a weight costs.
#[derive(Clone, Copy, Debug)]
pub struct WeightCost {
    /// Its gathers, its gradient's reduction and its update, over a step.
    pub seconds: f64,
    /// Its persistent bytes, padded: the weight, its gradient and the optimizer's state.
    pub state: u64,
    /// The bytes of the weight alone.
    pub stored: u64,
    /// The bytes of the arena that its copies and its gradient take while its block's backward runs.
    pub transient: u64,
}

/// Prices the pieces of one graph's training step on one mesh.
#[derive(Debug)]
pub struct StepPricer<'a> {
    flow: &'a Flow<'a>,
    pricer: &'a Pricer<'a>,
    training: Training,
    non_overlapped_share: f64,
    scratch: Program,
}

impl<'a> StepPricer<'a> {
    /// The pricer's phases must repeat once for each micro-batch.
    pub fn new(flow: &'a Flow<'a>, pricer: &'a Pricer<'a>, training: Training) -> Self {
        let (cluster, mesh) = (pricer.cluster(), pricer.mesh());
        let (non_overlapped_share, scratch) =
            (non_overlapped_share(flow, cluster, mesh.ranks()), Program::empty(mesh, cluster.is_cpu()));
        Self { flow, pricer, training, non_overlapped_share, scratch }
    }

    /// How many times larger than a weight's collective is the call that it goes out in.
    pub fn dilution(&self, weight: ValueId) -> f64 {
        dilution(self.flow, self.pricer.cluster(), weight)
    }

    /// An op's backward, with its operands and its result in these layouts.
    pub fn backward(&mut self, value: ValueId, layouts: &[&Layout]) -> f64 {
        let (graph, program) = (self.flow.graph(), &mut self.scratch);
        let tensor = |(&tensor, layout): (&ValueId, &&Layout)| {
            let buffer = program.buffer(graph.ty(tensor), layout, None);
            program.buffers[buffer].cold = graph.is_persistent(tensor);
            buffer
        };
        let tensors: SmallVec<[usize; 5]> =
            graph.node(value).operands().iter().chain([&value]).zip(layouts).map(tensor).collect();
        let incoming = program.buffer(graph.ty(value), &layouts[layouts.len() - 1].resolved(), None);
        program.backward(self.flow, value, layouts, &tensors, incoming);
        self.settle()
    }

    /// Adding one more user's gradient to those of a value, in this layout.
    pub fn addition(&mut self, value: ValueId, layout: &Layout) -> f64 {
        let [sum, term] = [(); 2].map(|()| self.scratch.buffer(self.flow.graph().ty(value), layout, None));
        self.scratch.add_gradient(self.flow, value, sum, term);
        self.settle()
    }

    /// What every plan pays: the loss's own gradient, and the all-reduce of the gradients' norm.
    pub fn overhead(&mut self) -> f64 {
        let (flow, program) = (self.flow, &mut self.scratch);
        program.seed(flow);
        let squares = program.squares(flow.graph().ty(flow.loss()));
        program.convert(flow.loss(), squares, &finish(&program.buffers[squares].layout), None);
        program.mark_update(1);
        self.settle()
    }

    /// A weight under this plan for its gradient.
    pub fn weight(&mut self, value: ValueId, plan: &GradientPlan) -> WeightCost {
        let dilution = self.dilution(value);
        let (flow, program, training) = (self.flow, &mut self.scratch, self.training);
        let (ty, read) = (flow.graph().ty(value), plan.result.from.resolved());
        let (stage, gather) =
            plan.zero.as_ref().map_or((0, Vec::new()), |zero| (zero.stage, zero.gather.steps.clone()));
        let layout = if stage == 3 { plan.result.to() } else { &read };
        let stored = program.buffer(ty, layout, Some(Source::Parameter(String::new())));
        let (local, master) = (program.buffer(ty, &plan.result.from, None), ty.dtype() != DType::F32);
        let (name, reduce) = (String::new(), plan.result.clone());
        let mut weight = Weight { value, name, stored, local, reduce, master, source: None, stage, gather, dilution };
        program.refresh(&mut weight);

        let terms = program.terms(&weight, training);
        let gradient = match weight.bucket_step(program) {
            Some(step) => program.reduce_bucket(&[(&weight, terms)], &step.axes, training)[0],
            None => program.reduce(&weight, terms, None, training),
        };
        let size = |buffer: &crate::Buffer| padded(buffer.layout.local_bytes(&buffer.ty, &[]));
        let in_arena =
            program.buffers.iter().enumerate().filter(|(index, one)| one.source.is_none() && one.owner == *index);
        // One block's gradients are being reduced while the next one's are computed, from weights that were prefetched.
        let mut transient: u64 = in_arena.map(|(_, buffer)| size(buffer)).sum();
        transient += if stage >= 2 { size(&program.buffers[local]) } else { 0 };
        if stage == 3 {
            transient += 2 * size(&program.buffers[local]);
            for _ in 0..flow.gathers(value).iter().map(|&(_, again)| 1 + usize::from(again)).sum() {
                program.gather(&weight, stored, None);
            }
        }
        let (update, squares) = (program.instructions.len(), program.squares(flow.graph().ty(flow.loss())));
        program.emit(value, Action::Square { restart: false }, &[gradient], squares);
        if let (_, Some(shard)) = program.update(&weight, gradient, squares, training) {
            program.gather(&weight, shard, Some(stored));
        }
        program.mark_update(update);
        let state = program.buffers.iter().filter(|buffer| buffer.source.is_some()).map(size).sum();
        WeightCost { state, transient, stored: layout.local_bytes(ty, &[]), seconds: self.settle() }
    }

    /// The charge for all that has been emitted, which is then forgotten.
    fn settle(&mut self) -> f64 {
        let seconds = self.scratch.charge(self.pricer, self.non_overlapped_share);
        self.scratch.instructions.clear();
        self.scratch.buffers.clear();
        seconds
    }
}
