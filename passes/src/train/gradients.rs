//! Reverse-mode differentiation of a partitioned graph: each rank runs every op's backward on its own shards.

use std::sync::Arc;

use shardwright_ir::{Axis, Collective, DType, Graph, Layout, Mesh, Move, Op, Reduction, Step, TensorType, ValueId};
use smallvec::SmallVec;

use super::Flow;
use crate::lower::Lowering;
use crate::ring_attention::OperandGradient;
use crate::{Action, Program};

/// The layout in which an op's backward leaves an operand's gradient. `layouts` are the operands' and the result's.
pub fn gradient_layout(layouts: &[&Layout], operand: usize, mesh: &Mesh) -> Layout {
    let (own, whole) = (layouts[operand].resolved(), terms(layouts, operand, mesh).filter(|axis| axis.is_whole()));
    // The axes are whole and distinct, and the operand does not use them.
    own.with_pending(Reduction::Sum, whole).unwrap_or(own)
}

/// The axes and sub-axes along which ranks read the same shard of an operand for different work.
fn terms(layouts: &[&Layout], operand: usize, mesh: &Mesh) -> impl Iterator<Item = Axis> {
    let used = |layout: &Layout, axis: Axis| {
        let mut parts = layout.splits().iter().map(|split| split.axis).filter(|part| part.overlaps(axis));
        match (parts.next(), parts.next()) {
            (Some(part), None) => Some(part),
            (part, _) => (part.is_some() || layout.is_pending_on(axis)).then_some(axis),
        }
    };
    mesh.axes().filter_map(move |axis| {
        let widest = layouts.iter().filter_map(|layout| used(layout, axis)).max_by_key(|part| part.size())?;
        match used(layouts[operand], axis) {
            None => Some(widest),
            Some(own) => own.complement().filter(|_| widest.is_whole()),
        }
    })
}

impl Program {
    /// Emits an op's backward, and returns each wanted operand's position with the buffer of its gradient.
    ///
    /// `layouts` and `tensors` are the operands' and the result's, and a ring's tensors end with its log-sum-exp. Only the
    /// saved tensors are read. A weight's gradient is always a buffer of its own, while an activation's may be a view of
    /// `incoming`.
    pub(super) fn backward(
        &mut self,
        flow: &Flow<'_>,
        value: ValueId,
        layouts: &[&Layout],
        tensors: &[usize],
        incoming: usize,
    ) -> SmallVec<[(usize, usize); 3]> {
        let (graph, node) = (flow.graph(), flow.graph().node(value));
        let types = graph.types(value);
        let is_weight = |operand: usize| *graph.node(node.operands()[operand]).op() == Op::Parameter;
        let unchanged = |&operand: &usize| flow.passes_on(value, operand);
        let (passed, computed): (SmallVec<[usize; 3]>, SmallVec<[usize; 3]>) = flow.wanted(value).partition(unchanged);
        let mut gradients: SmallVec<[(usize, usize); 3]> = SmallVec::new();
        for operand in passed {
            let (ty, layout) = (types[operand], gradient_layout(layouts, operand, &self.mesh));
            let mut gradient = self.view(incoming, &ty.with_dtype(node.ty().dtype()), &layout);
            if is_weight(operand) || ty.dtype() != node.ty().dtype() {
                let copy = self.like(gradient, ty.dtype(), None);
                gradient = self.emit(value, Action::Sum, &[gradient], copy);
            }
            gradients.push((operand, gradient));
        }
        if !computed.is_empty() {
            let found = self.backward_kernels(graph, value, layouts, tensors, incoming, &computed);
            gradients.extend(found.into_iter().map(|gradient| (gradient.operand, gradient.buffer)));
        }
        gradients.sort_unstable();
        for (operand, gradient) in &mut gradients {
            // No layout can be pending over half an axis, so those terms are added up at once.
            let halves: Vec<Axis> = terms(layouts, *operand, &self.mesh).filter(|axis| !axis.is_whole()).collect();
            if !halves.is_empty() {
                let step =
                    Step::new(Move::Collective(Collective::AllReduce), halves, self.buffers[*gradient].layout.clone());
                *gradient = self.convert(node.operands()[*operand], *gradient, &[step], None);
            }
        }
        gradients
    }

    /// Emits the kernels that give the gradients of these operands.
    fn backward_kernels(
        &mut self,
        graph: &Graph,
        value: ValueId,
        layouts: &[&Layout],
        tensors: &[usize],
        incoming: usize,
        operands: &[usize],
    ) -> SmallVec<[OperandGradient; 3]> {
        let node = graph.node(value);
        let op = node.op();
        let types: Arc<[TensorType]> = graph.types(value).into_iter().cloned().collect();
        let action = |wanted: &[usize], saved: SmallVec<[usize; 5]>, visible_pairs: Option<f64>| Action::Backward {
            op: op.clone(),
            types: Arc::clone(&types),
            saved,
            wanted: wanted.into(),
            padding_row: node.padding_row(),
            visible_pairs,
        };
        let gradient_buffer = |program: &mut Self, operand: usize| {
            let ty = types[operand].with_dtype(if program.for_cpu { DType::F32 } else { types[operand].dtype() });
            let buffer = program.buffer(&ty, &gradient_layout(layouts, operand, &program.mesh), None);
            OperandGradient { operand, buffer }
        };
        if let Some(ring) = self.ring_of(op, &tensors[..node.operands().len()]) {
            let saved = tensors.try_into().expect("a ring has three operands, a result and a log-sum-exp");
            let gradients: Vec<_> = operands.iter().map(|&operand| gradient_buffer(self, operand)).collect();
            let of_a_hop = |visible_pairs: f64| action(operands, (0..tensors.len()).collect(), Some(visible_pairs));
            return self.ring_backward(value, &ring, incoming, saved, &gradients, of_a_hop);
        }

        let incoming = self.widened(value, incoming);
        let mut gradients = SmallVec::new();
        for wanted in operands.chunks(if op.has_joint_backward() { operands.len() } else { 1 }) {
            let saved = op.saved(wanted[0], node.operands().len());
            let mut inputs: SmallVec<[usize; 6]> = [incoming].into_iter().collect();
            for &tensor in &saved {
                let is_narrow = op.streams_in_backward(tensor);
                inputs.push(if is_narrow { tensors[tensor] } else { self.widened(value, tensors[tensor]) });
            }
            let mut outputs: SmallVec<[usize; 3]> =
                wanted.iter().map(|&operand| gradient_buffer(self, operand).buffer).collect();
            outputs.extend(self.workspace(graph, value, tensors));
            self.push(value, action(wanted, saved, None), &inputs, &outputs);
            for (&operand, output) in wanted.iter().zip(outputs) {
                gradients
                    .push(OperandGradient { operand, buffer: self.in_dtype(value, output, types[operand].dtype()) });
            }
        }
        gradients
    }

    /// Adds one more user's gradient to those of a value so far, and returns the sum.
    pub(super) fn add_gradient(&mut self, flow: &Flow<'_>, value: ValueId, sum: usize, term: usize) -> usize {
        if *flow.graph().node(value).op() == Op::Parameter {
            return self.emit(value, Action::Accumulate { restart: false }, &[term], sum);
        }
        // An activation's gradient may share its bytes with another's, so it is not changed in place.
        let output = self.like(sum, self.buffers[sum].ty.dtype(), None);
        self.emit(value, Action::Sum, &[sum, term], output)
    }

    pub(crate) fn seed(&mut self, flow: &Flow<'_>) -> usize {
        let seed = self.buffer(flow.graph().ty(flow.loss()), &Layout::replicated(), None);
        self.emit(flow.loss(), Action::Seed, &[], seed)
    }
}

impl Lowering<'_> {
    /// Emits the backward of one op. `sums` holds the buffer of each value's gradient so far, and `copies` that of each
    /// value that the backward pass has converted anew.
    pub(super) fn differentiate(
        &mut self,
        flow: &Flow<'_>,
        value: ValueId,
        sums: &mut [Option<usize>],
        copies: &mut [Option<usize>],
    ) {
        let (operands, stage) = (self.graph.node(value).operands(), self.stage);
        let plan = &stage.nodes[value.index()];
        let (Some(gradient), Some(sum), false) = (&plan.gradient, sums[value.index()], operands.is_empty()) else {
            return;
        };
        let incoming = self.program.convert(value, sum, &gradient.result.steps, None);
        let mut tensors = self.nodes[value.index()].tensors.clone();
        tensors.extend(self.nodes[value.index()].log_sum_exp);
        for operand in (0..operands.len()).filter(|&operand| flow.converts_again(value, operand)) {
            let (saved, route) = (operands[operand], &plan.operands[operand]);
            let (own, produced) = (&stage.nodes[saved.index()], self.nodes[saved.index()].tensors.last().copied());
            tensors[operand] = match produced.filter(|_| own.gradient.as_ref().is_some_and(|own| own.regathers)) {
                Some(produced) => {
                    let anew = || self.program.convert(saved, produced, &own.result.steps, None);
                    let copy = *copies[saved.index()].get_or_insert_with(anew);
                    self.program.convert(saved, copy, &route.steps, None)
                }
                None => self.read(saved, route),
            };
        }
        let layouts: SmallVec<[&Layout; 5]> =
            plan.operands.iter().map(|route| route.to()).chain([&plan.result.from]).collect();
        for (position, buffer) in self.program.backward(flow, value, &layouts, &tensors, incoming) {
            let (operand, route) = (operands[position], gradient.operands[position].as_ref());
            let term = self.program.convert(operand, buffer, route.map_or(&[], |route| &route.steps), None);
            let sum = &mut sums[operand.index()];
            *sum = Some(sum.map_or(term, |sum| self.program.add_gradient(flow, operand, sum, term)));
        }
    }
}
