//! What the pieces of a training step cost. Each is emitted into a scratch program by the code that emits the real one,
//! so what is priced is what runs.

use shardwright_comm::Pricer;
use shardwright_ir::{DType, GradientPlan, Layout, Training, ValueId};
use smallvec::SmallVec;

use super::Flow;
use super::weight::{Weight, finish};
use crate::time::workspace_bytes;
use crate::{Action, Buffer, FABRICS, Instruction, OpCost, Program, Source, When, fabric_of, padded};

/// What one way to keep a weight costs. Seconds are totals over the micro-batches of a step.
#[derive(Clone, Copy, Debug, Default)]
pub struct WeightCost {
    /// At ZeRO stages 1 and 2, the seconds to gather it on the first micro-batch.
    pub refresh: f64,
    /// At stage 3, the seconds to gather it for one block's forward or backward.
    pub gather: f64,
    /// The seconds to accumulate and reduce its gradient on every micro-batch.
    pub reduce: f64,
    /// The seconds to reduce its gradient on the last micro-batch.
    pub last_reduce: f64,
    /// The seconds of the optimizer.
    pub update: f64,
    /// The seconds to gather it beside the optimizer, if it has no master to be refreshed from.
    pub update_gather: f64,
    /// For each fabric, the seconds of `gather` that are collectives over it.
    pub gather_traffic: [f64; FABRICS],
    /// The same for the rest of its seconds.
    pub other_traffic: [f64; FABRICS],
    /// Its persistent bytes, padded: the weight, its gradient and the optimizer's state.
    pub persistent_bytes: u64,
    /// The bytes of the weight alone.
    pub stored_bytes: u64,
    /// At stage 3, the bytes of a gathered copy.
    pub gathered_bytes: u64,
    /// The bytes that a gather or a refresh needs while it is under way, beside its result.
    pub gathering_bytes: u64,
    /// The bytes of one micro-batch's gradient, unless those are persistent.
    pub gradient_bytes: u64,
    /// The bytes that the reduction needs while it is under way, beside the gradient.
    pub reducing_bytes: u64,
}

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

    /// How many times larger than a weight's collective is the call that it goes out in. A GPU issues those of a block
    /// as one grouped call, and a CPU one by one.
    pub fn dilution(&self, weight: ValueId) -> f64 {
        if self.pricer.cluster().is_cpu() { 1.0 } else { self.flow.dilution(weight) }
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

    /// A weight under this plan for its gradient. Its collectives go out in calls of `dilution` times their bytes.
    pub fn weight(&mut self, value: ValueId, plan: &GradientPlan, dilution: f64) -> WeightCost {
        let mut weight = self.declare(value, plan);
        let mut cost = WeightCost::default();
        let stored = &self.scratch.buffers[weight.stored];
        cost.stored_bytes = stored.layout.local_bytes(&stored.ty, &[]);
        self.price_gather(&mut weight, dilution, &mut cost);
        if !weight.is_frozen {
            let gradient = self.price_reduction(&weight, dilution, &mut cost);
            self.price_update(&weight, gradient, dilution, &mut cost);
        }
        cost.persistent_bytes = self.scratch.buffers.iter().filter(|buffer| buffer.source.is_some()).map(room).sum();
        self.scratch.buffers.clear();
        cost
    }

    /// The seconds of that weight's reduction alone.
    pub fn reduction(&mut self, value: ValueId, plan: &GradientPlan, dilution: f64) -> f64 {
        let weight = self.declare(value, plan);
        let mut cost = WeightCost::default();
        self.price_reduction(&weight, dilution, &mut cost);
        self.scratch.buffers.clear();
        if weight.is_reduced_once() { cost.last_reduce } else { cost.reduce }
    }

    fn declare(&mut self, value: ValueId, plan: &GradientPlan) -> Weight {
        let ty = self.flow.graph().ty(value);
        let stage = plan.zero.as_ref().map_or(0, |zero| zero.stage);
        let is_frozen = self.flow.graph().node(value).is_frozen();
        let read = plan.result.from.resolved();
        let stored = if stage == 3 { plan.result.to() } else { &read };
        Weight {
            value,
            name: String::new(),
            stored: self.scratch.buffer(ty, stored, Some(Source::Parameter(String::new()))),
            local: self.scratch.buffer(ty, &plan.result.from, None),
            reduce: plan.result.clone(),
            is_frozen,
            master: ty.dtype() != DType::F32 && !is_frozen,
            source: None,
            stage,
            gather: plan.zero.as_ref().map(|zero| zero.gather.steps.clone()).unwrap_or_default(),
        }
    }

    fn price_gather(&mut self, weight: &mut Weight, dilution: f64, cost: &mut WeightCost) {
        let first_buffer = self.scratch.buffers.len();
        if weight.stage == 3 {
            let copy = self.scratch.gather(weight, weight.stored, None);
            cost.gathered_bytes = room(&self.scratch.buffers[copy]);
            let priced = self.priced(dilution);
            cost.gather = priced.seconds(|_| true);
            priced.add_traffic(&mut cost.gather_traffic);
        } else {
            self.scratch.refresh(weight);
            let priced = self.priced(dilution);
            cost.refresh = priced.seconds(|_| true);
            priced.add_traffic(&mut cost.other_traffic);
        }
        cost.gathering_bytes = self.arena_bytes_from(first_buffer) - cost.gathered_bytes;
        self.scratch.instructions.clear();
    }

    /// Returns the buffer that the update reads.
    fn price_reduction(&mut self, weight: &Weight, dilution: f64, cost: &mut WeightCost) -> usize {
        let first_buffer = self.scratch.buffers.len();
        let terms = self.scratch.terms(weight, self.training);
        let bucket = weight.bucket_step(&self.scratch);
        let gradient = if let Some(step) = &bucket {
            // A bucket goes out at another time than its members' blocks, so its bytes and its traffic are not counted.
            self.scratch.reduce_bucket(&[(weight, terms)], &step.axes, self.training)[0]
        } else {
            let gradient = self.scratch.reduce(weight, terms, None, self.training);
            cost.reducing_bytes = self.arena_bytes_from(first_buffer);
            gradient
        };
        let priced = self.priced(dilution);
        if bucket.is_none() {
            priced.add_traffic(&mut cost.other_traffic);
        }
        let local = &self.scratch.buffers[weight.local];
        cost.gradient_bytes = if local.source.is_none() { room(local) } else { 0 };
        cost.reduce = priced.seconds(|instruction| instruction.when == When::Always);
        cost.last_reduce = priced.seconds(|instruction| instruction.when == When::Last);
        self.scratch.instructions.clear();
        gradient
    }

    fn price_update(&mut self, weight: &Weight, gradient: usize, dilution: f64, cost: &mut WeightCost) {
        let program = &mut self.scratch;
        let squares = program.buffer(&self.squares.ty, &self.squares.layout, None);
        program.emit(weight.value, Action::Square { restart: false, is_counted: true }, &[gradient], squares);
        if let (_, Some(shard)) = program.update(weight, gradient, squares, self.training) {
            program.gather(weight, shard, Some(weight.stored));
        }
        program.mark_update(0);
        let priced = self.priced(dilution);
        cost.update = priced.seconds(|instruction| !instruction.background);
        cost.update_gather = priced.seconds(|instruction| instruction.background);
        priced.add_traffic(&mut cost.other_traffic);
        self.scratch.instructions.clear();
    }

    fn arena_bytes_from(&self, first_buffer: usize) -> u64 {
        let buffers = self.scratch.buffers.iter().enumerate().skip(first_buffer);
        let owners = buffers.filter(|(index, buffer)| buffer.source.is_none() && buffer.owner == *index);
        owners.map(|(_, buffer)| room(buffer)).sum()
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

fn room(buffer: &Buffer) -> u64 {
    padded(buffer.layout.local_bytes(&buffer.ty, &[]))
}
