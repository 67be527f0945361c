//! The buffers of a backward pass, with what it computes again.

use shardwright_ir::{DType, Recompute, ValueId};
use shardwright_passes::Flow;
use smallvec::SmallVec;

use super::{AllocationId, Trace};
use crate::buffers::MemberSize;
use crate::fold::BlockId;
use crate::timeline::BackwardMoments;
use crate::{Moment, Size};

impl Trace<'_, '_> {
    pub(super) fn regather_weights(&mut self, flow: &Flow<'_>) {
        let space = self.space;
        for member in space.blocks[self.block].members.iter().filter(|member| member.gathers > 1) {
            let weight = space.variables[member.variable].value;
            debug_assert!(flow.is_under_zero(weight));
            let later = &space.timeline.slots[self.block + 1];
            let copy =
                self.gather(member.variable, Some(later.backward.start..later.reduce.end), MemberSize::Regathering);
            self.replacements.extend(self.imports.get(&(self.block, weight)).map(|&first| (first, copy)));
        }
    }

    pub(super) fn recompute(&mut self, flow: &Flow<'_>, mode: Recompute) {
        for op in self.ops() {
            let moments = self.space.timeline.rerun(self.graph, op);
            if flow.reruns(op, mode) {
                self.compute(op, moments);
                continue;
            }
            for port in (0..self.graph.node(op).operands().len()).filter(|&port| flow.rereads(op, port, mode)) {
                self.nodes[op.index()].tensors[port] = self.read(op, port, moments.conversion(port));
            }
        }
    }

    pub(super) fn differentiate(&mut self, flow: &Flow<'_>, op: ValueId, moments: BackwardMoments) {
        if flow.wanted(op).next().is_none() {
            return;
        }
        let variable = self.producer(op);
        let mut incoming = self.sum(op).unwrap_or_else(|| self.uncounted());
        self.sums[op.index()] = None;
        if let Some(holder) = self.space.holders[op.index()].filter(|&holder| holder != variable) {
            incoming = self.convert(incoming, holder, 0, true, moments.incoming());
        }
        if let Some(kept) = self.nodes[op.index()].kept {
            self.touch(kept, moments.kernel(0));
        }
        let operands = self.graph.node(op).operands();
        let mut tensors = self.nodes[op.index()].tensors.clone();
        for port in (0..operands.len()).filter(|&port| flow.converts_again(op, port)) {
            tensors[port] = self.read(op, port, moments.saved_conversion(port));
        }
        let mut gradients: SmallVec<[(usize, AllocationId); 3]> = SmallVec::new();
        for port in flow.wanted(op) {
            gradients.push((port, self.gradient(flow, op, port, incoming, &tensors, moments)));
        }
        for (port, gradient) in gradients {
            self.add_gradient(op, port, gradient, moments);
        }
    }

    /// What the block's weights' gradients are computed from, where those have kernels of their own. A value that several
    /// ops read counts once.
    pub(super) fn put_off(&self, flow: &Flow<'_>) -> Vec<Size> {
        let mut sizes = Vec::new();
        let mut counted = Vec::new();
        for op in self.ops() {
            let node = self.graph.node(op);
            let operands = node.operands();
            let is_for_a_weight = |port: &usize| self.is_trained(operands[*port]) && !flow.passes_on(op, *port);
            let Some(port) = flow.wanted(op).find(is_for_a_weight).filter(|_| !node.op().has_joint_backward()) else {
                continue;
            };
            sizes.push(self.size(self.producer(op), MemberSize::Gradient(operands.len())));
            for tensor in node.op().saved(port, operands.len()) {
                let value = operands.get(tensor).copied().unwrap_or(op);
                if !self.graph.node(value).op().is_source() && !counted.contains(&value) {
                    counted.push(value);
                    sizes.push(self.size(self.producer(op), MemberSize::Tensor(tensor)));
                }
            }
        }
        sizes
    }

    /// Runs the kernel that gives one operand's gradient, if it needs one.
    fn gradient(
        &mut self,
        flow: &Flow<'_>,
        op: ValueId,
        port: usize,
        incoming: AllocationId,
        tensors: &[AllocationId],
        moments: BackwardMoments,
    ) -> AllocationId {
        let node = self.graph.node(op);
        let operand = node.operands()[port];
        let variable = self.producer(op);
        if flow.passes_on(op, port) {
            let is_copied = self.is_trained(operand) || self.graph.ty(operand).dtype() != node.ty().dtype();
            if !is_copied {
                return incoming;
            }
            self.touch(incoming, moments.kernel(0));
            return self.new_gradient(op, port, moments.kernel(0));
        }
        let computed = flow.wanted(op).filter(|&other| !flow.passes_on(op, other));
        let first = computed.min().unwrap_or(port);
        let is_joint = node.op().has_joint_backward();
        let moment = moments.kernel(if is_joint { first } else { port });
        let is_narrow = |value: ValueId| matches!(self.graph.ty(value).dtype(), DType::Bf16 | DType::F16);
        let is_widened = |value: ValueId| self.space.pricer.cluster().is_cpu() && is_narrow(value);
        if !is_joint || port == first {
            self.make_working_room(variable, true, moment);
            for tensor in node.op().saved(port, node.operands().len()).into_iter().map(Some).chain([None]) {
                let position = tensor.unwrap_or(node.operands().len());
                let value = node.operands().get(position).copied().unwrap_or(op);
                let allocation = tensor.map_or(incoming, |tensor| tensors[tensor]);
                let allocation = self.replacements.get(&allocation).copied().unwrap_or(allocation);
                if is_widened(value) && !tensor.is_some_and(|tensor| node.op().streams_in_backward(tensor)) {
                    self.touch(allocation, moments.incoming());
                    self.write(self.size(variable, MemberSize::Widened(position)), moment);
                } else {
                    self.touch(allocation, moment);
                }
            }
        }
        if is_widened(operand) {
            self.write(self.size(variable, MemberSize::Widened(port)), moment);
            return self.new_gradient(op, port, moments.conversion(0));
        }
        self.new_gradient(op, port, moment)
    }

    /// A weight's first gradient may be written right into persistent memory, so the weight counts that one.
    fn new_gradient(&mut self, op: ValueId, port: usize, moment: Moment) -> AllocationId {
        let operand = self.graph.node(op).operands()[port];
        let is_first = self.flow.is_some_and(|flow| !flow.adds(op, port));
        match self.space.holders[operand.index()] {
            Some(weight) if self.is_trained(operand) && is_first && self.graph.users(operand).count() == 1 => {
                self.write(self.size(weight, MemberSize::WeightGradient), moment)
            }
            _ if self.is_trained(operand) && is_first => self.uncounted(),
            _ => self.write(self.size(self.producer(op), MemberSize::Gradient(port)), moment),
        }
    }

    fn add_gradient(&mut self, op: ValueId, port: usize, gradient: AllocationId, moments: BackwardMoments) {
        let operand = self.graph.node(op).operands()[port];
        let holder = self.space.holders[operand.index()].expect("an input has no gradient");
        let is_weight = self.is_trained(operand);
        let sum = if is_weight { self.sums[operand.index()] } else { self.sum(operand) };
        let moment = moments.addition(port);
        if is_weight && sum.is_none() {
            let is_direct = self.graph.users(operand).count() == 1;
            let size = self.size(holder, MemberSize::WeightGradient);
            self.sums[operand.index()] = Some(if is_direct { gradient } else { self.write(size, moment) });
            return;
        }
        let term = self.convert(gradient, self.producer(op), port, true, moments.conversion(port));
        let Some(sum) = sum else {
            self.sums[operand.index()] = Some(term);
            return;
        };
        self.touch(term, moment);
        self.touch(sum, moment);
        if !is_weight {
            let size = self.size(holder, MemberSize::Gradient(self.space.domain(holder).result_port()));
            self.sums[operand.index()] = Some(self.write(size, moment));
        }
    }

    /// The sum of an activation's gradients so far, as this block finds it.
    fn sum(&mut self, value: ValueId) -> Option<AllocationId> {
        let sum = self.sums[value.index()]?;
        if self.allocations[sum].block != self.block {
            self.sums[value.index()] = Some(self.uncounted());
        }
        self.sums[value.index()]
    }

    /// Sends off the gradients of the block's weights, and hands those of activations to the block before.
    pub(super) fn hand_gradients_on(&mut self) {
        let space = self.space;
        let last = space.timeline.slots[self.block].reduce.start;
        let earlier = self.block.index().checked_sub(1).map(BlockId::new);
        let waited_for = earlier.map_or(last, |earlier| space.timeline.slots[earlier].backward.end - 1);
        let mut activations = Vec::new();
        for value in self.graph.values() {
            let Some((sum, holder)) = self.sums[value.index()].zip(space.holders[value.index()]) else { continue };
            if !self.is_trained(value) {
                activations.push((value, holder));
                if self.allocations[sum].block == self.block {
                    self.touch(sum, last);
                }
            } else if space.variables[holder].block == self.block {
                let reducing = self.allocate(Some(self.size(holder, MemberSize::Reducing)), last);
                self.touch(reducing, waited_for);
                self.touch(sum, waited_for);
                self.sums[value.index()] = None;
            }
        }
        // Two gradients may be one buffer, so they are counted only where there is just one.
        if let ([(value, holder)], Some(earlier)) = (&activations[..], earlier)
            && space.variables[*holder].block == earlier
        {
            self.block = earlier;
            let size = self.size(*holder, MemberSize::Gradient(space.domain(*holder).result_port()));
            self.sums[value.index()] = Some(self.allocate(Some(size), space.timeline.slots[earlier].backward.start));
        }
    }
}
