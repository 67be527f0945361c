//! Attention as a ring: the keys and values go from rank to rank, while each rank attends to the block that it has.
//!
//! Each query carries its result and the log-sum-exp of its scores from hop to hop. In the backward pass, the sum of a block's
//! gradients follows the block one hop behind, in f32, and then goes home.

use shardwright_ir::{Axis, Collective, DType, Move, Op, RingAttention, Step, TensorType, ValueId};
use smallvec::SmallVec;

use crate::program::Shift;
use crate::{Action, Program};

/// The position of the queries among attention's operands. The other two travel.
const QUERIES: usize = 0;

/// The gradient of the operand at this position, in a buffer.
#[derive(Clone, Copy)]
pub(crate) struct OperandGradient {
    pub(crate) operand: usize,
    pub(crate) buffer: usize,
}

impl Program {
    /// The ring that an op runs as on these buffers of its operands.
    pub(crate) fn ring_of(&self, op: &Op, operands: &[usize]) -> Option<RingAttention> {
        let buffers = || operands.iter().map(|&operand| &self.buffers[operand]);
        op.ring_axis(buffers().map(|buffer| &buffer.layout))?;
        let (types, layouts): (Vec<_>, Vec<_>) = buffers().map(|buffer| (&buffer.ty, &buffer.layout)).unzip();
        op.ring(&types, &layouts)
    }

    /// Writes attention's result, and returns the buffer of its log-sum-exp.
    pub(crate) fn ring_forward(
        &mut self,
        value: ValueId,
        op: &Op,
        ring: &RingAttention,
        operands: &[usize],
        result: usize,
    ) -> usize {
        let mut block = [operands[1], operands[2]];
        let mut so_far = SmallVec::<[usize; 2]>::new();
        for (hop, &visible_pairs) in ring.visible_pairs.iter().enumerate() {
            let is_last = hop + 1 == ring.visible_pairs.len();
            let first_transfer = self.instructions.len();
            let next_block = if is_last { block } else { block.map(|own| self.pass_on(value, own, ring.axis, 1)) };
            let transfers = first_transfer..self.instructions.len();

            let attended = if is_last { result } else { self.like(result, DType::F32, None) };
            let outputs = [attended, self.log_sum_exp_buffer(result)];
            let inputs = [&[operands[QUERIES]], &block[..], &so_far].concat();
            self.push(value, Action::AttendBlock { op: op.clone(), visible_pairs }, &inputs, &outputs);
            self.wait(transfers);
            so_far = outputs.into();
            block = next_block;
        }
        so_far[1]
    }

    /// A buffer with one f32 for each query of a result.
    pub(crate) fn log_sum_exp_buffer(&mut self, result: usize) -> usize {
        let result = self.buffers[result].clone();
        let sizes = result.ty.sizes()[..result.ty.dims() - 1].iter().copied();
        let ty = TensorType::new(DType::F32, sizes).expect("it is smaller than the result");
        self.buffer(&ty, &result.layout, None)
    }

    /// Emits the backward of a ring, and returns its gradients in the types of their operands.
    ///
    /// `saved` are the operands, the result and the log-sum-exp. `gradients` are unused buffers for those that are wanted, and
    /// `action` makes the backward of a hop with so many visible pairs.
    pub(crate) fn ring_backward(
        &mut self,
        value: ValueId,
        ring: &RingAttention,
        incoming: usize,
        saved: [usize; 5],
        gradients: &[OperandGradient],
        action: impl Fn(f64) -> Action,
    ) -> SmallVec<[OperandGradient; 3]> {
        let [queries, keys, values, result, log_sum_exp] = saved;
        let [incoming, queries, result] = [incoming, queries, result].map(|buffer| self.widened(value, buffer));
        let mut block = [keys, values];
        let mut sums = SmallVec::<[OperandGradient; 3]>::new();
        for (hop, &visible_pairs) in ring.visible_pairs.iter().enumerate() {
            let is_last = hop + 1 == ring.visible_pairs.len();
            let first_transfer = self.instructions.len();
            let next_block = if is_last { block } else { block.map(|own| self.pass_on(value, own, ring.axis, 1)) };
            self.pass_gradients_on(value, &mut sums, ring.axis, 1);
            let transfers = first_transfer..self.instructions.len();

            let [keys, values] = block.map(|buffer| self.widened(value, buffer));
            let mut terms = SmallVec::<[usize; 3]>::new();
            for gradient in gradients {
                let term = self.like(gradient.buffer, DType::F32, None);
                self.buffers[term].shift = self.buffers[keys].shift.filter(|_| gradient.operand != QUERIES);
                terms.push(term);
            }
            self.push(value, action(visible_pairs), &[incoming, queries, keys, values, result, log_sum_exp], &terms);
            self.wait(transfers);
            for (sum, &term) in sums.iter().zip(&terms) {
                self.emit(value, Action::Accumulate { restart: false }, &[sum.buffer], term);
            }
            sums =
                gradients.iter().zip(terms).map(|(&gradient, buffer)| OperandGradient { buffer, ..gradient }).collect();
            block = next_block;
        }

        // Each sum is complete, so it goes home in its operand's own type.
        for sum in &mut sums {
            sum.buffer = self.in_dtype(value, sum.buffer, self.buffers[saved[sum.operand]].ty.dtype());
        }
        let travelled = ring.visible_pairs.len() - 1;
        if travelled > 0 {
            let first_transfer = self.instructions.len();
            self.pass_gradients_on(value, &mut sums, ring.axis, ring.axis.size() - travelled);
            self.wait(first_transfer..self.instructions.len());
        }
        sums
    }

    fn pass_gradients_on(&mut self, value: ValueId, sums: &mut [OperandGradient], axis: Axis, places: usize) {
        for sum in sums.iter_mut().filter(|sum| sum.operand != QUERIES) {
            sum.buffer = self.pass_on(value, sum.buffer, axis, places);
        }
    }

    /// Starts to send a block so many places on, and returns the buffer in which another arrives.
    fn pass_on(&mut self, value: ValueId, block: usize, axis: Axis, places: usize) -> usize {
        let arrival = self.like(block, self.buffers[block].ty.dtype(), None);
        let places = (self.buffers[block].places_travelled() + places) % axis.size();
        self.buffers[arrival].shift = (places > 0).then_some(Shift { axis, places });
        let step = Step::new(Move::Collective(Collective::Permute), vec![axis], self.buffers[block].layout.clone());
        self.emit(value, Action::Convert { step, pack: None, unpack: None }, &[block], arrival);
        let transfer = self.instructions.len() - 1;
        self.instructions[transfer].background = true;
        arrival
    }
}
