//! What the pieces of a training step cost. Each is emitted into a scratch program by the code that emits the real one,
//! so what is priced is what runs.

mod weights;

use shardwright_comm::Pricer;
use shardwright_ir::{Layout, Training, ValueId};
use smallvec::SmallVec;

pub use self::weights::{WeightCost, WeightRoutes};
use super::Flow;
use super::weight::finish;
use crate::time::workspace_bytes;
use crate::{Buffer, FABRICS, Instruction, OpCost, Program, fabric_of};

/// Prices the pieces of one graph's training step on one mesh.
#[derive(Debug)]
pub struct StepPricer<'a> {
    flow: &'a Flow<'a>,
    pricer: &'a Pricer<'a>,
    training: Training,
    scratch: Program,
    /// The scalar that the gradients' squares are added to.
    squares: Buffer,
}

impl<'a> StepPricer<'a> {
    /// The pricer must have one phase, which is a micro-batch.
    pub fn new(flow: &'a Flow<'a>, pricer: &'a Pricer<'a>, training: Training) -> Self {
        let mut scratch = Program::empty(pricer.mesh(), pricer.cluster().is_cpu());
        let squares = scratch.squares(flow.graph().ty(flow.loss()));
        let squares = scratch.buffers.remove(squares);
        Self { flow, pricer, training, scratch, squares }
    }

    /// An op's backward, with its operands and its result in these layouts.
    pub fn backward(&mut self, value: ValueId, layouts: &[&Layout]) -> OpCost {
        let graph = self.flow.graph();
        let program = &mut self.scratch;
        let tensor = |(&tensor, layout): (&ValueId, &&Layout)| {
            let buffer = program.buffer(graph.ty(tensor), layout, None);
            program.buffers[buffer].cold = graph.is_persistent(tensor);
            buffer
        };
        let mut tensors: SmallVec<[usize; 5]> =
            graph.node(value).operands().iter().chain([&value]).zip(layouts).map(tensor).collect();
        let incoming = program.buffer(graph.ty(value), &layouts[layouts.len() - 1].resolved(), None);
        if graph.node(value).op().ring_axis(layouts.iter().copied()).is_none() {
            program.backward(self.flow, value, layouts, &tensors, incoming);
            let workspace = workspace_bytes(graph, value, |operand| layouts[operand], program.for_cpu);
            return OpCost::beside(self.settle(), workspace);
        }
        let mut counted = [&tensors[..], &[incoming]].concat();
        tensors.push(program.log_sum_exp_buffer(incoming));
        let gradients = program.backward(self.flow, value, layouts, &tensors, incoming);
        counted.extend(gradients.into_iter().map(|(_, buffer)| buffer));
        let cost = program.ring_cost(self.pricer, &counted);
        program.instructions.clear();
        program.buffers.clear();
        cost
    }

    /// The seconds to add one more user's gradient to those of a value, in this layout.
    pub fn addition(&mut self, value: ValueId, layout: &Layout) -> f64 {
        let [sum, term] = [(); 2].map(|()| self.scratch.buffer(self.flow.graph().ty(value), layout, None));
        self.scratch.add_gradient(self.flow, value, sum, term);
        self.settle()
    }

    /// The seconds to write the loss's own gradient.
    pub fn seed(&mut self) -> f64 {
        self.scratch.seed(self.flow);
        self.settle()
    }

    /// The seconds to all-reduce the gradients' norm.
    pub fn norm(&mut self) -> f64 {
        let loss = self.flow.loss();
        let program = &mut self.scratch;
        let squares = program.squares(self.flow.graph().ty(loss));
        program.convert(loss, squares, &finish(&program.buffers[squares].layout), None);
        program.mark_update(0);
        self.settle()
    }

    fn priced(&self, dilution: f64) -> Priced<'_> {
        let sizes = &self.pricer.phases()[0].sizes;
        let over_a_step = |instruction: &Instruction| {
            let runs = instruction.when.times(self.training.accumulation);
            runs as f64 * self.scratch.price(self.pricer, instruction, sizes, dilution)
        };
        let seconds = self.scratch.instructions.iter().map(over_a_step).collect();
        Priced { program: &self.scratch, pricer: self.pricer, seconds }
    }

    /// The seconds of all that has been emitted, which is then forgotten.
    fn settle(&mut self) -> f64 {
        let seconds = self.priced(1.0).seconds(|_| true);
        self.scratch.instructions.clear();
        self.scratch.buffers.clear();
        seconds
    }
}

/// The instructions so far, each with its seconds over a step.
struct Priced<'p> {
    program: &'p Program,
    pricer: &'p Pricer<'p>,
    seconds: SmallVec<[f64; 8]>,
}

impl Priced<'_> {
    fn seconds(&self, is_counted: impl Fn(&Instruction) -> bool) -> f64 {
        let all = self.program.instructions.iter().zip(&self.seconds);
        all.filter(|(instruction, _)| is_counted(instruction)).map(|(_, seconds)| seconds).sum()
    }

    fn add_traffic(&self, traffic: &mut [f64; FABRICS]) {
        for (instruction, seconds) in self.program.instructions.iter().zip(&self.seconds) {
            if let Some(fabric) = self.program.hop(instruction).and_then(|hop| fabric_of(self.pricer, &hop)) {
                traffic[fabric] += seconds;
            }
        }
    }
}
