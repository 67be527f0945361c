//! What a weight costs at each ZeRO stage: to gather it, to reduce its gradient, and to update it.

use std::ops::RangeInclusive;

use shardwright_ir::{DType, GradientPlan, Route, ValueId, Zero};
use smallvec::SmallVec;

use super::StepPricer;
use crate::train::weight::Weight;
use crate::{Action, Buffer, FABRICS, Source, When, padded};

/// The routes of a weight, which are the same at each ZeRO stage from 1 to 3.
#[derive(Debug)]
pub struct WeightRoutes {
    /// From the layout that its gradient arrives in to that of the optimizer's state.
    pub reduce: Route,
    /// From there to the layout that it is read in. There is none at stage 0.
    pub gather: Option<Route>,
}

impl WeightRoutes {
    /// The stages that take these routes.
    pub fn stages(&self) -> RangeInclusive<u8> {
        if self.gather.is_some() { 1..=3 } else { 0..=0 }
    }

    /// The plan at one of those.
    pub fn plan(&self, stage: u8) -> GradientPlan {
        let mut plan = GradientPlan::new(Vec::new(), self.reduce.clone());
        plan.zero = self.gather.clone().map(|gather| Zero::new(stage, gather));
        plan
    }
}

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

/// What it costs to bring a weight's shards to the layout that ops read.
#[derive(Default)]
struct Gathering {
    /// Whether each block gathers a copy. Otherwise the weight is refreshed once a step.
    is_for_each_block: bool,
    seconds: f64,
    traffic: [f64; FABRICS],
    copy_bytes: u64,
    working_bytes: u64,
    persistent_bytes: u64,
}

/// What it costs to bring a weight's gradient to the optimizer.
#[derive(Default)]
struct Reduction {
    /// The buffer that the update reads.
    gradient: usize,
    /// The seconds on every micro-batch, and on the last alone.
    on_each: f64,
    on_the_last: f64,
    traffic: [f64; FABRICS],
    /// The bytes of one micro-batch's gradient, unless those are persistent.
    local_bytes: u64,
    working_bytes: u64,
    persistent_bytes: u64,
}

impl WeightCost {
    fn before_the_update(gathering: &Gathering, reduction: &Reduction) -> Self {
        let mut cost = Self {
            reduce: reduction.on_each,
            last_reduce: reduction.on_the_last,
            other_traffic: reduction.traffic,
            persistent_bytes: gathering.persistent_bytes + reduction.persistent_bytes,
            gathered_bytes: gathering.copy_bytes,
            gathering_bytes: gathering.working_bytes,
            gradient_bytes: reduction.local_bytes,
            reducing_bytes: reduction.working_bytes,
            ..Self::default()
        };
        if gathering.is_for_each_block {
            cost.gather = gathering.seconds;
            cost.gather_traffic = gathering.traffic;
        } else {
            cost.refresh = gathering.seconds;
            for (total, seconds) in cost.other_traffic.iter_mut().zip(gathering.traffic) {
                *total += seconds;
            }
        }
        cost
    }
}

impl StepPricer<'_> {
    /// How many times larger than a weight's collective is the call that it goes out in. A GPU issues those of a block
    /// as one grouped call, and a CPU one by one.
    pub fn dilution(&self, weight: ValueId) -> f64 {
        if self.pricer.cluster().is_cpu() { 1.0 } else { self.flow.dilution(weight) }
    }

    /// A weight at each of its routes' stages. Its collectives go out in calls of `dilution` times their bytes.
    pub fn weight(&mut self, value: ValueId, routes: &WeightRoutes, dilution: f64) -> SmallVec<[WeightCost; 3]> {
        let mut weight = self.declare(value, routes);
        let read = routes.reduce.from.resolved();
        let mut costs = SmallVec::new();
        let mut gathering = Gathering::default();
        let mut reduction = Reduction::default();
        for stage in routes.stages() {
            weight.stage = stage;
            let layout = if stage == 3 { routes.reduce.to() } else { &read };
            let ty = self.flow.graph().ty(value);
            weight.stored = self.scratch.buffer(ty, layout, Some(Source::Parameter(String::new())));
            // Stage 2 gathers as stage 1 does, and stage 3 reduces as stage 2 does.
            if stage != 2 {
                gathering = self.price_gather(&mut weight, dilution);
            }
            if stage != 3 && !weight.is_frozen {
                reduction = self.price_reduction(&mut weight, dilution);
            }
            let mut cost = WeightCost::before_the_update(&gathering, &reduction);
            cost.stored_bytes = layout.local_bytes(ty, &[]);
            cost.persistent_bytes += padded(cost.stored_bytes);
            if !weight.is_frozen {
                self.price_update(&weight, reduction.gradient, dilution, &mut cost);
            }
            costs.push(cost);
        }
        self.scratch.buffers.clear();
        costs
    }

    /// The seconds of that weight's reduction alone, at one stage.
    pub fn reduction(&mut self, value: ValueId, routes: &WeightRoutes, stage: u8, dilution: f64) -> f64 {
        let mut weight = Weight { stage, ..self.declare(value, routes) };
        let reduction = self.price_reduction(&mut weight, dilution);
        self.scratch.buffers.clear();
        if weight.is_reduced_once() { reduction.on_the_last } else { reduction.on_each }
    }

    /// The weight has no buffers yet.
    fn declare(&self, value: ValueId, routes: &WeightRoutes) -> Weight {
        let node = self.flow.graph().node(value);
        Weight {
            value,
            name: String::new(),
            stored: 0,
            local: 0,
            reduce: routes.reduce.clone(),
            is_frozen: node.is_frozen(),
            master: node.ty().dtype() != DType::F32 && !node.is_frozen(),
            source: None,
            stage: 0,
            gather: routes.gather.as_ref().map(|gather| gather.steps.clone()).unwrap_or_default(),
        }
    }

    fn price_gather(&mut self, weight: &mut Weight, dilution: f64) -> Gathering {
        let first_buffer = self.scratch.buffers.len();
        let mut gathering = Gathering { is_for_each_block: weight.stage == 3, ..Gathering::default() };
        weight.source = None;
        if gathering.is_for_each_block {
            let copy = self.scratch.gather(weight, weight.stored, None);
            gathering.copy_bytes = room(&self.scratch.buffers[copy]);
        } else {
            self.scratch.refresh(weight);
        }
        let priced = self.priced(dilution);
        gathering.seconds = priced.seconds(|_| true);
        priced.add_traffic(&mut gathering.traffic);
        gathering.working_bytes = self.arena_bytes_from(first_buffer) - gathering.copy_bytes;
        gathering.persistent_bytes = self.persistent_bytes_from(first_buffer);
        self.scratch.instructions.clear();
        gathering
    }

    fn price_reduction(&mut self, weight: &mut Weight, dilution: f64) -> Reduction {
        weight.local = self.scratch.buffer(self.flow.graph().ty(weight.value), &weight.reduce.from, None);
        let mut reduction = Reduction::default();
        let terms = self.scratch.terms(weight, self.training);
        let bucket = weight.bucket_step(&self.scratch);
        if let Some(step) = &bucket {
            // A bucket goes out at another time than its members' blocks, so its bytes and its traffic are not counted.
            reduction.gradient = self.scratch.reduce_bucket(&[(weight, terms)], &step.axes, self.training)[0];
        } else {
            reduction.gradient = self.scratch.reduce(weight, terms, None, self.training);
            reduction.working_bytes = self.arena_bytes_from(weight.local + 1);
        }
        let priced = self.priced(dilution);
        if bucket.is_none() {
            priced.add_traffic(&mut reduction.traffic);
        }
        reduction.on_each = priced.seconds(|instruction| instruction.when == When::Always);
        reduction.on_the_last = priced.seconds(|instruction| instruction.when == When::Last);
        let local = &self.scratch.buffers[weight.local];
        reduction.local_bytes = if local.source.is_none() { room(local) } else { 0 };
        reduction.persistent_bytes = self.persistent_bytes_from(weight.local);
        self.scratch.instructions.clear();
        reduction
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
        cost.persistent_bytes += self.persistent_bytes_from(squares);
        self.scratch.instructions.clear();
    }

    fn persistent_bytes_from(&self, first_buffer: usize) -> u64 {
        self.scratch.buffers[first_buffer..].iter().filter(|buffer| buffer.source.is_some()).map(room).sum()
    }

    fn arena_bytes_from(&self, first_buffer: usize) -> u64 {
        let buffers = self.scratch.buffers.iter().enumerate().skip(first_buffer);
        let owners = buffers.filter(|(index, buffer)| buffer.source.is_none() && buffer.owner == *index);
        owners.map(|(_, buffer)| room(buffer)).sum()
    }
}

fn room(buffer: &Buffer) -> u64 {
    padded(buffer.layout.local_bytes(&buffer.ty, &[]))
}
