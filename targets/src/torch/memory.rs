//! The live tensors of one rank in a training step under PyTorch: eager, with `fully_shard` and a `foreach` optimizer.
//!
//! The peak is at the loss, at an op's backward, where a unit's gradients go out, or in the optimizer. This goes through all of
//! those. The allocator's slack comes off the budget, and is not counted here.

use std::collections::HashSet;

use shardwright_ir::{GradientPlan, Layout, Op, Plan, Recompute, Route, ValueId};
use shardwright_passes::{Flow, Memory};
use shardwright_search::ExtraBytes;

use super::saved::WIDE;
use super::units::{Unit, Units};
use super::{Axes, Sites};

/// What a rank holds at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    /// Its shards of the weights: in f32, unless they are frozen.
    pub weights: u64,
    /// Their gradients.
    pub gradients: u64,
    /// The optimizer's moments.
    pub optimizer: u64,
    /// What is saved for the backward pass.
    pub saved: u64,
    /// Gathered weights, and the buffers of their collectives.
    pub copies: u64,
    /// Gradients in flight, and an op's or the optimizer's temporaries.
    pub working: u64,
}

/// The bytes of one weight.
#[derive(Clone, Copy, Default)]
pub(super) struct State {
    shard: u64,
    moments: u64,
    /// Its gradient once that is reduced, and as it waits for the next micro-batch.
    reduced: u64,
    accumulated: u64,
    /// Its gathered copy, if that stays.
    kept_copy: u64,
}

/// What one op has in hand.
#[derive(Clone, Copy, Default)]
struct OpBytes {
    /// What it is the first to save.
    saved: u64,
    /// What it needs beside all that is saved up to it, in each pass.
    forward: u64,
    backward: u64,
    /// The gradients of the weights that it reads.
    weight_gradients: u64,
    /// Whether it is in a module with weights, whose backward starts the next gather.
    prefetches: bool,
}

impl Footprint {
    fn total(&self) -> u64 {
        [self.weights, self.gradients, self.optimizer, self.saved, self.copies, self.working]
            .into_iter()
            .fold(0, u64::saturating_add)
    }

    /// The same in the terms of a program's memory.
    pub fn memory(&self) -> Memory {
        let mut memory = Memory::default();
        memory.parameters = self.weights;
        memory.gradients = self.gradients;
        memory.optimizer = self.optimizer;
        memory.arena = self.saved + self.copies + self.working;
        memory.live = memory.arena;
        memory.peak = self.total();
        memory
    }
}

impl State {
    pub(super) fn lasting(&self) -> u64 {
        self.shard + self.moments + self.accumulated + self.kept_copy
    }
}

impl Sites<'_> {
    pub(super) fn state(&self, weight: ValueId, plan: &GradientPlan, micro_batches: usize) -> State {
        let ty = self.graph.ty(weight);
        let elements = |layout: &Layout| layout.local_shape(ty, &[]).iter().product::<usize>() as u64;
        let read = elements(&plan.result.from);
        let shard = elements(plan.result.to());
        let narrow = ty.dtype().bytes() as u64;
        let stage = plan.zero.as_ref().map_or(0, |zero| zero.stage);
        let kept_copy = if matches!(stage, 1 | 2) { narrow * read } else { 0 };
        if self.graph.node(weight).is_frozen() {
            return State { shard: narrow * shard, kept_copy, ..State::default() };
        }
        let accumulated = match stage {
            _ if micro_batches == 1 => 0,
            0 | 1 => WIDE * read,
            _ => WIDE * shard,
        };
        State {
            shard: WIDE * shard,
            moments: self.moments * WIDE * shard,
            reduced: WIDE * shard,
            accumulated,
            kept_copy,
        }
    }

    /// The fullest moment of a plan that trains.
    pub fn footprint(&self, plan: &Plan) -> Option<Footprint> {
        let flow = self.flow.as_ref()?;
        let micro_batches = plan.training?.accumulation;
        let units = Units::new(self, plan).ok()?;
        let state_of = |unit: &Unit<'_>, part: fn(&State) -> u64| -> u64 {
            let of_weight =
                |&weight: &ValueId| Some(self.state(weight, plan.node(weight).gradient.as_ref()?, micro_batches));
            unit.weights.iter().filter_map(of_weight).map(|state| part(&state)).sum()
        };
        let of_all = |part: fn(&State) -> u64| units.list.iter().map(|unit| state_of(unit, part)).sum::<u64>();
        let mut now = Footprint {
            weights: of_all(|state| state.shard),
            gradients: of_all(|state| state.reduced),
            optimizer: of_all(|state| state.moments),
            ..Footprint::default()
        };
        // AdamW takes the root of all second moments at once.
        let mut fullest = Footprint { working: now.gradients * self.moments.min(1), ..now };
        let mut consider =
            |moment: Footprint| fullest = if moment.total() > fullest.total() { moment } else { fullest };

        let ops = self.op_bytes(flow, plan);
        let kept: Vec<u64> = (0..flow.blocks()).map(|block| self.kept_bytes(flow, plan, block, &ops)).collect();
        let mut of_block: Vec<Vec<&Unit<'_>>> = vec![Vec::new(); flow.blocks()];
        for unit in &units.list {
            let is_root = unit.path.is_empty();
            of_block[if is_root { 0 } else { flow.first_block(unit.weights[0]) }].push(unit);
        }
        let gathers = units.stage > 0 && Axes::of(plan.mesh()).shard().is_some();
        let sums_in_f32 = micro_batches > 1 && units.stage < 2;
        let narrow = units.list.first().map_or(WIDE, |unit| self.graph.ty(unit.weights[0]).dtype().bytes() as u64);
        let resharded =
            |block: usize| of_block[block].iter().filter(|unit| unit.reshards).map(|unit| unit.bytes).sum::<u64>();

        now.gradients = of_all(|state| state.accumulated);
        let mut gathered: u64 = units.list.iter().filter(|unit| !unit.reshards).map(|unit| unit.bytes).sum();
        let mut earlier: u64 = kept.iter().sum();
        // The input of the latest reduction lives until the next one starts.
        let mut reducing = 0;
        let mut weight_gradients = 0;
        for block in (0..flow.blocks()).rev() {
            earlier -= kept[block];
            gathered += resharded(block);
            let prefetched = block.checked_sub(1).filter(|_| gathers).map_or(0, resharded);
            now.copies = gathered + reducing;
            now.saved = earlier + flow.block(block).iter().map(|op| ops[op.index()].saved).sum::<u64>();
            for op in flow.block(block).iter().rev().map(|op| ops[op.index()]) {
                if op.prefetches {
                    now.copies = gathered + prefetched + reducing;
                }
                weight_gradients += op.weight_gradients;
                consider(Footprint { working: weight_gradients + op.forward.max(op.backward), ..now });
                now.saved -= op.saved;
            }
            for unit in &of_block[block] {
                let stays_gathered = micro_batches > 1 && matches!(units.stage, 1 | 2);
                gathered -= if stays_gathered { 0 } else { unit.bytes };
                if unit.trained_bytes == 0 {
                    continue;
                }
                reducing = if sums_in_f32 { unit.trained_bytes / narrow * WIDE } else { unit.trained_bytes };
                now.copies = gathered + prefetched + reducing;
                consider(Footprint { working: weight_gradients, ..now });
                weight_gradients = weight_gradients.saturating_sub(unit.trained_bytes);
                let reduced = state_of(unit, |state| state.reduced);
                now.gradients += if micro_batches == 1 { reduced } else { 0 };
                let arriving =
                    if sums_in_f32 { 0 } else { reduced / WIDE * narrow + if micro_batches > 1 { reduced } else { 0 } };
                consider(Footprint { working: weight_gradients + arriving, ..now });
            }
        }
        Some(fullest)
    }

    /// For each value of the graph.
    fn op_bytes(&self, flow: &Flow<'_>, plan: &Plan) -> Vec<OpBytes> {
        let graph = self.graph;
        let mut counted = HashSet::new();
        let mut all = vec![OpBytes::default(); graph.values().len()];
        for value in graph.values().filter(|&value| flow.flows(value) && !graph.node(value).op().is_source()) {
            let own = plan.node(value);
            let layouts: Vec<&Layout> = own.operands.iter().map(Route::to).chain([&own.result.from]).collect();
            let tensors: Vec<ValueId> = graph.node(value).operands().iter().copied().chain([value]).collect();
            let bytes = |port: usize| layouts[port].local_bytes(graph.ty(tensors[port]), &[]);
            let is_weight = |&port: &usize| *graph.node(tensors[port]).op() == Op::Parameter;
            let ExtraBytes { saved, forward, backward } = self.eager_bytes(value, &layouts);
            // Ops share a saved tensor only if they read it in one layout.
            let first_saved = flow.saved(value).iter().filter(|&&port| {
                flow.is_activation(tensors[port]) && counted.insert((graph.storage(tensors[port]), bytes(port)))
            });
            let given: u64 = flow.wanted(value).filter(|port| !is_weight(port)).map(bytes).sum();
            // The residual stream's gradient waits beside the op's own.
            let stream = self.exit(flow, flow.block_of(value)).filter(|_| flow.is_in_layer(value));
            let stream = stream.map_or(0, |exit| self.held_bytes(plan, exit));
            all[value.index()] = OpBytes {
                saved: saved + first_saved.map(|&port| bytes(port)).sum::<u64>(),
                forward,
                backward: backward + bytes(tensors.len() - 1) + given + stream,
                weight_gradients: flow.wanted(value).filter(is_weight).map(bytes).sum(),
                prefetches: flow.is_in_layer(value) || (0..tensors.len()).any(|port| is_weight(&port)),
            };
        }
        all
    }

    /// What a block leaves for its backward pass. A checkpoint leaves only its input, which is as large as its output.
    fn kept_bytes(&self, flow: &Flow<'_>, plan: &Plan, block: usize, ops: &[OpBytes]) -> u64 {
        match self.exit(flow, block) {
            Some(exit) if plan.node(exit).recompute == Recompute::Full => self.held_bytes(plan, exit),
            _ => flow.block(block).iter().map(|op| ops[op.index()].saved).sum(),
        }
    }

    /// A block's last op. The next block's first weight may follow it.
    fn exit(&self, flow: &Flow<'_>, block: usize) -> Option<ValueId> {
        flow.block(block).iter().rev().copied().find(|&value| !self.graph.node(value).op().is_source())
    }

    fn held_bytes(&self, plan: &Plan, value: ValueId) -> u64 {
        plan.node(value).result.to().local_bytes(self.graph.ty(value), &[])
    }
}
