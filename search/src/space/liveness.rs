//! Finds each block's buffers, by going through a run as lowering does, but for all plans at once.
//!
//! Where a link has no conversion, its two ends are one buffer. So allocations form families, in which each may share the
//! bytes of its parent. At any moment, the oldest of a family that is alive counts in full, and each of the others only if
//! its link converts.
//!
//! Invariant: at no moment do the buffers have more bytes than the plan's program has alive. For plans that convert a
//! value at most once between two ops that compute, they have nearly all.

use std::ops::Range;

use hashbrown::HashMap;
use index_vec::IndexVec;
use shardwright_ir::{DType, Graph, Op, Recompute, ValueId};
use shardwright_passes::Flow;
use smallvec::SmallVec;

use super::buffers::{LinkSize, MemberSize};
use super::timeline::{BackwardMoments, ForwardMoments};
use super::{Buffer, LinkId, Local, Moment, Size, Space, VariableId};
use crate::fold::BlockId;
use crate::index::index_type;

index_type!(AllocationId);

struct Allocation {
    block: BlockId,
    /// The oldest of its family.
    root: AllocationId,
    /// Its size, if it is the oldest that is alive. Without one, its bytes are not this block's to count.
    whole: Option<Size>,
    /// Its size otherwise.
    copy: Option<Size>,
    life: Range<Moment>,
    /// Whether its descendants count only as copies, even after its life.
    is_opaque: bool,
    /// Its size while it waits for the backward pass, with the last moment at which the forward reads it.
    saved: Option<Saved>,
}

struct Saved {
    size: Size,
    moments: Range<Moment>,
}

struct Conversion {
    block: BlockId,
    link: LinkId,
    moment: Moment,
    source: AllocationId,
    is_gradient: bool,
}

/// What an op has in hand.
#[derive(Clone, Default)]
struct Lowered {
    /// Its operands as it reads them, and then its result as it produces it.
    tensors: SmallVec<[AllocationId; 5]>,
    held: Option<AllocationId>,
}

/// One run, with every layer in one mode.
struct Trace<'t, 'a> {
    space: &'t Space<'a>,
    graph: &'t Graph,
    flow: Option<&'t Flow<'t>>,
    allocations: IndexVec<AllocationId, Allocation>,
    conversions: Vec<Conversion>,
    nodes: Vec<Lowered>,
    /// The block that runs, its numbers for the variables, and its links by the port that they end in.
    block: BlockId,
    locals: &'t IndexVec<BlockId, HashMap<VariableId, Local>>,
    links: &'t HashMap<(VariableId, usize), LinkId>,
    /// For each block, what stands there for a value that it does not compute.
    imports: HashMap<(BlockId, ValueId), AllocationId>,
    /// What the backward reads in place of a forward allocation.
    replacements: HashMap<AllocationId, AllocationId>,
    /// For each value, the sum of its users' gradients so far.
    sums: Vec<Option<AllocationId>>,
}

pub(super) fn add(space: &mut Space<'_>, flow: Option<&Flow<'_>>) {
    let numbers = |block: &super::BlockSpace| {
        block.members.iter_enumerated().map(|(local, member)| (member.variable, local)).collect()
    };
    let locals: IndexVec<BlockId, HashMap<VariableId, Local>> = space.blocks.iter().map(numbers).collect();
    let mut links = HashMap::new();
    for block in &space.blocks {
        for (id, link) in block.links.iter_enumerated() {
            links.insert((block.members[link.to].variable, space.tables[link.table].key.port), id);
        }
    }
    for &mode in Recompute::ALL {
        if !space.blocks.iter().any(|block| block.modes.contains(&mode)) {
            continue;
        }
        let values = space.graph().values().len();
        let trace = Trace {
            space,
            graph: space.graph(),
            flow,
            allocations: IndexVec::new(),
            conversions: Vec::new(),
            nodes: vec![Lowered::default(); values],
            block: BlockId::new(0),
            locals: &locals,
            links: &links,
            imports: HashMap::new(),
            replacements: HashMap::new(),
            sums: vec![None; values],
        };
        let buffers = trace.run(mode);
        for (block, buffers) in space.blocks.iter_mut().zip(buffers) {
            block.buffers[mode as usize] = buffers;
        }
    }
}

impl Trace<'_, '_> {
    fn run(mut self, mode: Recompute) -> IndexVec<BlockId, Vec<Buffer>> {
        let space = self.space;
        for block in space.folded.blocks.indices() {
            self.block = block;
            for op in self.ops() {
                self.compute(op, space.timeline.forward(self.graph, op));
            }
        }
        self.return_outputs();
        if let Some(flow) = self.flow {
            for block in space.folded.blocks.indices().rev() {
                self.block = block;
                self.regather_weights(flow);
                self.recompute(flow, mode);
                for op in self.ops().into_iter().rev() {
                    self.differentiate(flow, op, space.timeline.backward(self.graph, op));
                }
                self.hand_gradients_on();
            }
        }
        self.into_buffers()
    }

    fn ops(&self) -> Vec<ValueId> {
        let members = self.space.folded.blocks[self.block].members.iter().copied();
        members.filter(|&value| !self.graph.node(value).op().is_source()).collect()
    }

    // Allocations.

    fn allocate(&mut self, whole: Option<Size>, born: Moment) -> AllocationId {
        let root = self.allocations.next_idx();
        let is_opaque = whole.is_none();
        self.allocations.push(Allocation {
            block: self.block,
            root,
            whole,
            copy: None,
            life: born..born,
            is_opaque,
            saved: None,
        })
    }

    /// An allocation that is written at this moment.
    fn write(&mut self, size: Size, moment: Moment) -> AllocationId {
        let allocation = self.allocate(Some(size), moment);
        self.touch(allocation, moment);
        allocation
    }

    /// Stands for bytes that are counted elsewhere, or not at all.
    fn uncounted(&mut self) -> AllocationId {
        self.allocate(None, Moment::new(0))
    }

    fn touch(&mut self, allocation: AllocationId, moment: Moment) {
        let allocation = &mut self.allocations[allocation];
        allocation.life.end = allocation.life.end.max(moment + 1);
        if let Some(saved) = &mut allocation.saved {
            if moment < self.space.timeline.turn {
                saved.moments.start = moment + 1;
            } else {
                saved.moments.end = saved.moments.end.min(moment);
            }
        }
    }

    fn size(&self, variable: VariableId, size: MemberSize) -> Size {
        Size::Member(self.locals[self.block][&variable], size)
    }

    /// The result of a link that ends in this port, forward or for the gradient on the way back.
    fn convert(
        &mut self,
        source: AllocationId,
        to: VariableId,
        port: usize,
        is_gradient: bool,
        moment: Moment,
    ) -> AllocationId {
        let link = self.links[&(to, port)];
        let block = &self.space.blocks[self.block];
        if self.space.tables[block.links[link].table].key.is_direct {
            return source;
        }
        self.touch(source, moment);
        self.conversions.push(Conversion { block: self.block, link, moment, source, is_gradient });
        let whole = if is_gradient {
            let from = block.links[link].from;
            Size::Member(from, MemberSize::Gradient(self.space.domains[block.members[from].domain].result_port()))
        } else {
            self.size(to, MemberSize::Tensor(port))
        };
        self.allocations.push(Allocation {
            block: self.block,
            root: self.allocations[source].root,
            whole: Some(whole),
            copy: Some(Size::Link(link, LinkSize::Copy { is_gradient })),
            life: moment + 1..moment + 1,
            is_opaque: false,
            saved: None,
        })
    }

    // The forward pass.

    fn producer(&self, op: ValueId) -> VariableId {
        self.space.producers[op.index()].expect("every op has a variable")
    }

    fn is_widened(&self, op: ValueId, port: Option<usize>) -> bool {
        let node = self.graph.node(op);
        let tensor = port.map_or(op, |port| node.operands()[port]);
        self.space.pricer.cluster().is_cpu() && node.op().is_widened_on_cpu(port, self.graph.ty(tensor).dtype())
    }

    fn compute(&mut self, op: ValueId, moments: ForwardMoments) {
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
        self.turn_ring(variable, false, moments.run());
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
        self.nodes[op.index()] = Lowered { tensors, held: Some(held) };
    }

    fn turn_ring(&mut self, variable: VariableId, is_backward: bool, moment: Moment) {
        if self.space.domain(variable).options.iter().any(|option| option.ring.is_some()) {
            self.write(self.size(variable, MemberSize::Ring { is_backward }), moment);
        }
    }

    fn hold(&mut self, produced: AllocationId, holder: VariableId, moment: Moment) -> AllocationId {
        let held = self.convert(produced, holder, 0, false, moment);
        let may_regather = self.space.domain(holder).options.iter().any(|option| option.regathers);
        if may_regather && moment < self.space.timeline.turn {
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
    fn read(&mut self, op: ValueId, port: usize, moment: Moment) -> AllocationId {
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
        } else if self.is_trained(value) && moment < self.space.timeline.turn {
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

    fn is_trained(&self, value: ValueId) -> bool {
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
    fn gather(&mut self, weight: VariableId, during: Option<Range<Moment>>, staging: MemberSize) -> AllocationId {
        let born = during.as_ref().map_or(Moment::new(0), |moments| moments.start);
        if let Some(moments) = during {
            let staging = self.allocate(Some(self.size(weight, staging)), born);
            self.touch(staging, moments.end - 1);
        }
        let copy = self.allocate(Some(self.size(weight, MemberSize::Gathered)), born);
        self.allocations[copy].is_opaque = true;
        copy
    }

    fn return_outputs(&mut self) {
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

    // The backward pass.

    fn regather_weights(&mut self, flow: &Flow<'_>) {
        let space = self.space;
        for member in space.blocks[self.block].members.iter().filter(|member| member.gathers > 1) {
            let weight = space.variables[member.variable].value;
            debug_assert!(flow.flows(weight));
            let later = &space.timeline.slots[self.block + 1];
            let copy =
                self.gather(member.variable, Some(later.backward.start..later.reduce.end), MemberSize::Regathering);
            self.replacements.extend(self.imports.get(&(self.block, weight)).map(|&first| (first, copy)));
        }
    }

    fn recompute(&mut self, flow: &Flow<'_>, mode: Recompute) {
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

    fn differentiate(&mut self, flow: &Flow<'_>, op: ValueId, moments: BackwardMoments) {
        if flow.wanted(op).next().is_none() {
            return;
        }
        let variable = self.producer(op);
        let mut incoming = self.sum(op).unwrap_or_else(|| self.uncounted());
        self.sums[op.index()] = None;
        if let Some(holder) = self.space.holders[op.index()].filter(|&holder| holder != variable) {
            incoming = self.convert(incoming, holder, 0, true, moments.incoming());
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
            self.turn_ring(variable, true, moment);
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
    fn hand_gradients_on(&mut self) {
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

    // The result.

    fn into_buffers(mut self) -> IndexVec<BlockId, Vec<Buffer>> {
        let space = self.space;
        let mut buffers: IndexVec<BlockId, Vec<Buffer>> = space.blocks.iter().map(|_| Vec::new()).collect();
        let mut add = |block: BlockId, size: Option<Size>, life: Range<Moment>| {
            buffers[block].extend(size.filter(|_| life.start < life.end).map(|size| space.buffer(block, size, life)));
        };
        for conversion in &self.conversions {
            let source = &self.allocations[conversion.source];
            let is_persistent = self.allocations[source.root].is_opaque
                && source.root == conversion.source
                && self.is_from_a_source(conversion);
            let frees_source = !is_persistent && source.life.end <= conversion.moment + 1;
            let size = LinkSize::Converting { is_gradient: conversion.is_gradient, frees_source };
            add(conversion.block, Some(Size::Link(conversion.link, size)), conversion.moment..conversion.moment + 1);
        }
        // For each family, the first moment at which none of its older allocations is alive.
        let mut free_from: HashMap<AllocationId, Moment> = HashMap::new();
        self.allocations.sort_by_key(|allocation| allocation.life.start);
        for allocation in &self.allocations {
            let life = &allocation.life;
            let free_from = free_from.entry(allocation.root).or_insert(life.start);
            let oldest_from = (*free_from).clamp(life.start, life.end);
            *free_from = if allocation.is_opaque { space.timeline.end + 1 } else { life.end.max(*free_from) };
            add(allocation.block, allocation.copy, life.start..oldest_from);
            let waits = allocation.saved.as_ref().filter(|saved| saved.moments.end < life.end);
            let waiting = waits.map_or(life.end..life.end, |saved| {
                saved.moments.start.max(oldest_from)..saved.moments.end.max(oldest_from)
            });
            add(allocation.block, allocation.whole, oldest_from..waiting.start);
            add(allocation.block, waits.map(|saved| saved.size), waiting.clone());
            add(allocation.block, allocation.whole, waiting.end..life.end);
        }
        buffers
    }

    fn is_from_a_source(&self, conversion: &Conversion) -> bool {
        let block = &self.space.blocks[conversion.block];
        let from = block.members[block.links[conversion.link].from].variable;
        let value = self.space.variables[from].value;
        !conversion.is_gradient
            && self.graph.node(value).op().is_source()
            && self.graph.is_persistent(value)
            && !self.is_trained(value)
    }
}
