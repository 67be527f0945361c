//! The buffers of a forward pass.

use std::ops::Range;

use shardwright_ir::{Op, ValueId};
use smallvec::SmallVec;

use super::{AllocationId, Lowered, Saved, Trace};
use crate::buffers::{LinkSize, MemberSize};
use crate::fold::BlockId;
use crate::timeline::ForwardMoments;
use crate::{Moment, Size, VariableId};

impl Trace<'_, '_> {
    pub(super) fn producer(&self, op: ValueId) -> VariableId {
        self.space.producers[op.index()].expect("every op has a variable")
    }

    fn is_widened(&self, op: ValueId, port: Option<usize>) -> bool {
        let node = self.graph.node(op);
        let tensor = port.map_or(op, |port| node.operands()[port]);
        self.space.pricer.cluster().is_cpu() && node.op().is_widened_on_cpu(port, self.graph.ty(tensor).dtype())
    }

    pub(super) fn compute(&mut self, op: ValueId, moments: ForwardMoments) {
        let node = self.graph.node(op);
        let variable = self.producer(op);
        let result = node.operands().len();
        let is_view = node.op().reuses_operand() && !node.op().updates_in_place();
        let mut tensors: SmallVec<[AllocationId; 5]> = SmallVec::new();
        for port in 0..result {
            let is_needed = !is_view || self.is_ever_read(op);
            let tensor = if is_needed { self.read(op, port, moments.conversion(port)) } else { self.uncounted() };
            if self.is_widened(op, Some(port)) {
                self.write(self.size(variable, MemberSize::Widened(port)), moments.run());
            } else if !is_view {
                self.touch(tensor, moments.run());
            }
            tensors.push(tensor);
        }
        self.make_working_room(variable, false, moments.run());
        let size = self.size(variable, MemberSize::Tensor(result));
        let produced = if node.op().reuses_operand() {
            tensors[0]
        } else if self.is_widened(op, None) {
            self.write(self.size(variable, MemberSize::Widened(result)), moments.run());
            self.write(size, moments.hold())
        } else {
            self.write(size, moments.run())
        };
        tensors.push(produced);
        let held = match self.space.holders[op.index()].filter(|&holder| holder != variable) {
            Some(holder) if !is_view || self.is_ever_read(op) => self.hold(produced, holder, moments.hold()),
            _ => produced,
        };
        let may_keep = self.needs[variable].kept_bytes;
        let kept = may_keep.then(|| self.write(self.size(variable, MemberSize::Kept), moments.run()));
        self.nodes[op.index()] = Lowered { tensors, held: Some(held), kept };
    }

    pub(super) fn make_working_room(&mut self, variable: VariableId, is_backward: bool, moment: Moment) {
        if self.needs[variable].working_room {
            self.write(self.size(variable, MemberSize::Working { is_backward }), moment);
        }
    }

    fn hold(&mut self, produced: AllocationId, holder: VariableId, moment: Moment) -> AllocationId {
        let held = self.convert(produced, holder, 0, false, moment);
        if self.needs[holder].regathering && moment < self.space.timeline.turn {
            let size = Size::Link(self.links[&(holder, 0)], LinkSize::Saved);
            self.allocations[held].saved = Some(Saved { size, moments: moment + 1..self.space.timeline.end });
        }
        held
    }

    /// Whether anything but a view reads a value's bytes.
    fn is_ever_read(&self, value: ValueId) -> bool {
        let reads = |(user, _): (ValueId, usize)| {
            let op = self.graph.node(user).op();
            !op.reuses_operand() || op.updates_in_place() || self.is_ever_read(user)
        };
        self.graph.users(value).any(reads) || self.is_output(value)
    }

    fn is_output(&self, value: ValueId) -> bool {
        self.graph.outputs().iter().any(|output| output.value == value)
    }

    /// An operand, in the layout that the op reads it in.
    pub(super) fn read(&mut self, op: ValueId, port: usize, moment: Moment) -> AllocationId {
        let operand = self.graph.node(op).operands()[port];
        if self.space.holders[operand.index()].is_none() {
            return self.slice(op, port);
        }
        let held = self.held(operand, moment);
        let held = self.replacements.get(&held).copied().unwrap_or(held);
        self.convert(held, self.producer(op), port, false, moment)
    }

    /// An input is there from the start. Ops may share a slice, so only that of the last reader counts.
    fn slice(&mut self, op: ValueId, port: usize) -> AllocationId {
        if let Some(&earlier) = self.nodes[op.index()].tensors.get(port) {
            return earlier;
        }
        let input = self.graph.node(op).operands()[port];
        // The layers that a folded one stands for may all read the same input.
        if self.graph.users(input).next() != Some((op, port)) || self.space.folded.blocks[self.block].is_folded {
            return self.uncounted();
        }
        self.allocate(Some(self.size(self.producer(op), MemberSize::Tensor(port))), Moment::new(0))
    }

    /// A value as this block finds it, which reads it at this moment.
    fn held(&mut self, value: ValueId, moment: Moment) -> AllocationId {
        let holder = self.space.holders[value.index()].expect("a sliced input is never held");
        let owner = self.space.variables[holder].block;
        let produced = self.nodes[value.index()].held;
        if let Some(held) = produced.filter(|_| owner == self.block) {
            return held;
        }
        let is_handed_over = produced.is_some() && self.is_handed_over(value, owner);
        // Whether a layer runs again is not known to the block that it reads from.
        let is_rerun = moment > self.space.timeline.turn && !self.is_in_backward(moment);
        match produced {
            Some(produced) if is_handed_over => self.touch(produced, self.space.timeline.slots[owner].forward.end - 1),
            Some(produced) if !is_rerun => self.touch(produced, moment),
            _ => {}
        }
        if let Some(&import) = self.imports.get(&(self.block, value)) {
            return import;
        }
        let import = if is_handed_over {
            let size = self.size(holder, MemberSize::Tensor(self.space.domain(holder).result_port()));
            self.allocate(Some(size), self.space.timeline.slots[self.block].forward.start)
        } else if self.flow.is_some_and(|flow| flow.is_under_zero(value)) && moment < self.space.timeline.turn {
            let previous = self.block.index().checked_sub(1).map(BlockId::new);
            let staging = if owner == self.block { MemberSize::Gathering } else { MemberSize::Regathering };
            self.gather(holder, previous.map(|previous| self.space.timeline.slots[previous].forward.clone()), staging)
        } else {
            self.uncounted()
        };
        self.imports.insert((self.block, value), import);
        import
    }

    fn is_in_backward(&self, moment: Moment) -> bool {
        let last_op = self.ops().pop();
        self.flow.is_none()
            || last_op.is_none_or(|op| moment >= self.space.timeline.backward(self.graph, op).incoming())
    }

    pub(super) fn is_trained(&self, value: ValueId) -> bool {
        *self.graph.node(value).op() == Op::Parameter && self.flow.is_some_and(|flow| flow.flows(value))
    }

    /// Whether only the next block needs a value's bytes once its own has run. That block then counts them.
    fn is_handed_over(&self, value: ValueId, owner: BlockId) -> bool {
        let block_of = |op: ValueId| self.space.variables[self.producer(op)].block;
        let is_harmless = |(user, _): (ValueId, usize)| {
            block_of(user) == owner + 1
                || (block_of(user) == owner && self.flow.is_none() && !self.graph.node(user).op().reuses_operand())
        };
        let mut alias = value;
        loop {
            let node = self.graph.node(alias);
            let saves_itself = self.flow.is_some_and(|flow| flow.saved(alias).contains(&node.operands().len()));
            if node.op().is_source() || block_of(alias) != owner || saves_itself || self.is_output(alias) {
                return false;
            }
            if !node.op().reuses_operand() {
                return self.graph.users(value).all(is_harmless);
            }
            alias = node.operands()[0];
            if self.graph.users(alias).count() > 1 {
                return false;
            }
        }
    }

    /// A weight's copy at ZeRO stage 3, which is gathered during these moments.
    pub(super) fn gather(
        &mut self,
        weight: VariableId,
        during: Option<Range<Moment>>,
        staging: MemberSize,
    ) -> AllocationId {
        let born = during.as_ref().map_or(Moment::new(0), |moments| moments.start);
        if let Some(moments) = during {
            let staging = self.allocate(Some(self.size(weight, staging)), born);
            self.touch(staging, moments.end - 1);
        }
        let copy = self.allocate(Some(self.size(weight, MemberSize::Gathered)), born);
        self.allocations[copy].is_opaque = true;
        copy
    }

    pub(super) fn return_outputs(&mut self) {
        let timeline = &self.space.timeline;
        for (position, output) in self.graph.outputs().iter().enumerate() {
            let Some(variable) = self.space.outputs[position] else { continue };
            self.block = self.space.variables[variable].block;
            if self.space.folded.blocks[self.block].is_folded {
                // The layers take turns to convert their outputs, so only the start and the end of that are certain.
                let held = self.held(output.value, timeline.turn);
                self.touch(held, timeline.turn);
                let is_first = self.graph.outputs()[..position]
                    .iter()
                    .all(|other| self.graph.storage(other.value) != self.graph.storage(output.value));
                if is_first && !self.graph.is_persistent(output.value) {
                    self.write(self.size(variable, MemberSize::Tensor(0)), timeline.end);
                }
                continue;
            }
            let moment = timeline.output_conversion(position);
            let held = self.held(output.value, moment);
            let returned = self.convert(held, variable, 0, false, moment);
            self.touch(returned, timeline.end);
        }
    }
}
