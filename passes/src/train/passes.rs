//! The passes after partition: AMP, recompute, ZeRO and gradient merge.

use hashbrown::HashMap;
use shardwright_ir::{DType, Error, Recompute, ValueId};

use super::{Pipeline, slots_of};
use crate::{Instruction, Part, Source};

/// The most micro-batches in a step.
const MAX_ACCUMULATION: usize = 1 << 24;

impl Pipeline<'_> {
    pub(super) fn amp(&mut self) -> Result<(), Error> {
        let graph = self.flow.graph();
        let first = |dtype| graph.values().find(|&value| self.flow.flows(value) && graph.ty(value).dtype() == dtype);
        if let (Some(half), Some(brain)) = (first(DType::F16), first(DType::Bf16)) {
            let cause =
                format!("{} is f16, which conflicts with {} in bf16", graph.describe(half), graph.describe(brain));
            return Err(Error::new(cause).with_help("train in one 16-bit type"));
        }
        self.scales_loss = first(DType::F16).is_some();
        for weight in self.weights.iter_mut().filter(|weight| !weight.is_frozen) {
            weight.master = graph.ty(weight.value).dtype() != DType::F32;
        }
        Ok(())
    }

    /// Emits a layer's ops again in front of its backward, which then reads the new buffers. The old ones die young.
    pub(super) fn recompute(&mut self) -> Result<(), Error> {
        let (flow, stage, graph) = (&self.flow, self.lowering.stage, self.flow.graph());
        for block in self.blocks.clone() {
            let mut ops = flow.block(block).iter().copied().filter(|&value| !graph.node(value).op().is_source());
            let mode_of = |value: ValueId| stage.nodes[value.index()].recompute;
            let Some(first) = ops.clone().next() else { continue };
            let mode = mode_of(first);
            if let Some(other) = ops.clone().find(|&other| mode_of(other) != mode) {
                let (one, two) = (graph.describe(first), graph.describe(other));
                let cause = format!("{mode} at {one} conflicts with {} at {two}", mode_of(other));
                return Err(Error::new(cause).with_help("give all ops of a layer one mode"));
            }
            if mode == Recompute::None {
                continue;
            }
            if !flow.is_in_layer(first) {
                let cause = format!("{} lies in no layer, so it cannot be computed again", graph.describe(first));
                return Err(
                    Error::new(cause).with_help("a layer is a module with a number in its path, such as `layers.3`")
                );
            }
            let mut fresh = HashMap::new();
            for value in &mut ops {
                let old = self.lowering.nodes[value.index()].clone();
                if flow.reruns(value, mode) {
                    self.lowering.node(value);
                    fresh.extend(old.buffers().zip(self.lowering.nodes[value.index()].buffers()));
                    continue;
                }
                let reads = graph.node(value).operands().iter().zip(&stage.nodes[value.index()].operands).enumerate();
                for (index, (&operand, route)) in reads.filter(|read| flow.rereads(value, read.0, mode)) {
                    fresh.insert(old.tensors[index], self.lowering.read(operand, route));
                }
            }
            let [_, backward] = slots_of(block, &self.blocks);
            let backward = &mut self.slots[backward].work;
            redirect(backward, &fresh);
            backward.splice(0..0, self.lowering.program.take(Part::Recompute));
        }
        Ok(())
    }

    pub(super) fn zero(&mut self) -> Result<(), Error> {
        let (flow, program) = (&self.flow, &mut self.lowering.program);
        let mut copies = vec![HashMap::new(); self.slots.len()];
        for weight in &mut self.weights {
            let gradient = self.lowering.stage.nodes[weight.value.index()].gradient.as_ref();
            let Some((gradient, zero)) = gradient.and_then(|gradient| Some((gradient, gradient.zero.as_ref()?))) else {
                continue;
            };
            let (ty, name) = (flow.graph().ty(weight.value), &weight.name);
            if !(1..=3).contains(&zero.stage) || zero.gather.from == *zero.gather.to() {
                let cause = format!("stage {} of `{name}` must be 1, 2 or 3, and split it further", zero.stage);
                return Err(Error::new(cause).with_help("leave ZeRO out for a weight that it does not split"));
            }
            if ty.dtype() != DType::F32 && !weight.master && !weight.is_frozen {
                let cause = format!("`{name}` is {}, and has no f32 master to split", ty.dtype());
                return Err(Error::new(cause).with_help("run the amp pass first"));
            }
            (weight.stage, weight.reduce, weight.gather) =
                (zero.stage, gradient.result.clone(), zero.gather.steps.clone());
            if zero.stage < 3 {
                program.refresh(weight);
                let [first, _] = slots_of(flow.first_block_among(weight.value, &self.blocks), &self.blocks);
                self.slots[first].gathers.extend(program.take(Part::Forward));
                continue;
            }
            // The weight's own buffer moves into the arena as its first copy, so that views of it stay right.
            let read = weight.stored;
            program.buffers[read].source = None;
            weight.stored = program.buffer(ty, &zero.gather.from, Some(Source::Parameter(name.clone())));
            let visits = flow.gathers(weight.value).into_iter().filter(|(block, _)| self.blocks.contains(block));
            for (visit, (block, again)) in visits.enumerate() {
                let [forward, backward] = slots_of(block, &self.blocks);
                let mut copy = program.gather(weight, weight.stored, (visit == 0).then_some(read));
                self.slots[forward].gathers.extend(program.take(Part::Forward));
                copies[forward].insert(read, copy);
                if again {
                    copy = program.gather(weight, weight.stored, None);
                    self.slots[backward].gathers.extend(program.take(Part::Backward));
                }
                copies[backward].insert(read, copy);
            }
        }
        self.slots.iter_mut().zip(&copies).for_each(|(slot, copies)| redirect(&mut slot.work, copies));
        Ok(())
    }

    pub(super) fn merge(&mut self) -> Result<(), Error> {
        if !(1..=MAX_ACCUMULATION).contains(&self.accumulation) {
            return Err(Error::new(format!(
                "a step needs 1 to {MAX_ACCUMULATION} micro-batches, not {}",
                self.accumulation
            )));
        }
        self.training.accumulation = self.accumulation;
        Ok(())
    }
}

fn redirect(instructions: &mut [Instruction], to: &HashMap<usize, usize>) {
    for input in instructions.iter_mut().flat_map(|instruction| &mut instruction.inputs).filter(|_| !to.is_empty()) {
        *input = to.get(input).copied().unwrap_or(*input);
    }
}
