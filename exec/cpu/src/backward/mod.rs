//! The backward of every op, on one rank's shards.
//!
//! A kernel writes every element of its gradients. Where ranks read the same operand for different work, each gets
//! its own term, and the program adds those up.

mod attention;
mod matmul;
mod movement;
mod pointwise;
mod rowwise;

use shardwright_ir::{Error, Op, Reduction, TensorType};

use super::lanes::Lanes;
use super::{Draw, Scratch, View, dropout, experts, loss, no_kernel};

/// The most gradients that one kernel gives, and one more for a workspace after the last.
pub const MAX_OUTPUTS: usize = 6;

/// An op's backward and its tensors. The gradients' bytes are passed apart, since they are written.
pub struct Backward<'a> {
    /// The op.
    pub op: &'a Op,
    /// The types of the operands, and then of the result.
    pub types: &'a [TensorType],
    /// The result's gradient.
    pub incoming: View<'a>,
    /// The tensor at a position of `types`, if it was saved. A ring's log-sum-exp comes after the result.
    pub saved: &'a dyn Fn(usize) -> Option<View<'a>>,
    /// The operand that each gradient belongs to.
    pub wanted: &'a [usize],
    /// The shard of the first gradient.
    pub first: View<'a>,
    /// What its dropout masks were drawn from.
    pub draw: Option<Draw<'a>>,
    /// For an embedding, the row of the whole table whose gradient is zero.
    pub padding_row: Option<usize>,
}

impl<'a> Backward<'a> {
    pub(super) fn tensor(&self, position: usize) -> Result<View<'a>, Error> {
        (self.saved)(position).ok_or_else(|| Error::new(format!("its tensor {position} was not saved")))
    }

    fn result(&self) -> Result<View<'a>, Error> {
        self.tensor(self.types.len() - 1)
    }

    /// The gradients by their operand's position, set to zero. Those that are not wanted are empty.
    fn by_operand<'b>(&self, outs: [&'b mut [f32]; MAX_OUTPUTS]) -> [&'b mut [f32]; MAX_OUTPUTS] {
        let mut placed: [&mut [f32]; MAX_OUTPUTS] = Default::default();
        for (&operand, out) in self.wanted.iter().zip(outs) {
            out.fill(0.0);
            placed[operand] = out;
        }
        placed
    }
}

pub(super) fn run<L: Lanes>(
    lanes: L,
    call: &Backward<'_>,
    mut outs: [&mut [f32]; MAX_OUTPUTS],
    scratch: &mut Scratch,
) -> Result<(), Error> {
    let (incoming, operand) = (&call.incoming, call.wanted[0]);
    // A rank that holds none of the result adds nothing to any gradient.
    if incoming.bytes.is_empty() || outs.iter().all(|out| out.is_empty()) {
        outs.into_iter().for_each(|out| out.fill(0.0));
        return Ok(());
    }
    match *call.op {
        Op::Norm { .. } => return rowwise::norm(lanes, call, call.by_operand(outs)),
        Op::Experts(op) => {
            let room = std::mem::take(&mut outs[call.wanted.len()]);
            return experts::backward(lanes, call, op, call.by_operand(outs), room, scratch);
        }
        Op::Attention { .. } => return attention::run(lanes, call, call.by_operand(outs), scratch),
        _ => {}
    }
    let [out, ..] = outs;
    match *call.op {
        Op::Unary(function) => pointwise::unary(lanes, call, function, out)?,
        Op::Binary(function) => pointwise::binary(lanes, call, function, out)?,
        Op::MatMul { beta, .. } if operand == 2 => pointwise::scaled(lanes, call, beta.get(), out),
        Op::MatMul { transposed, alpha, .. } => matmul::run(lanes, call, transposed, alpha.get(), out, scratch)?,
        Op::Reduce { reduction: Reduction::Sum, mean, ref dims, .. } => rowwise::sum(call, mean, dims, out),
        Op::Reduce { ref dims, .. } => rowwise::extreme(call, dims, out)?,
        Op::Softmax { dim, .. } => rowwise::softmax(lanes, call, dim, out)?,
        Op::Transpose { ref order, .. } => movement::transpose(incoming, order, out),
        Op::Expand => pointwise::scaled(lanes, call, 1.0, out),
        Op::Slice { dim, start, .. } => movement::slice(call, dim, start, out),
        Op::Concat { dim, .. } => movement::concat(call, dim, out),
        Op::Embedding | Op::Select => movement::scatter(call, out)?,
        Op::Rotary { ref frequencies, scale, part, .. } => {
            let (positions, back) = (call.tensor(1)?.elements(), [-scale.get(), scale.get()]);
            super::rowwise::rotary(lanes, incoming, positions, frequencies, part.unwrap_or_default(), back, out);
        }
        Op::Dropout { rate, .. } => dropout::run(lanes, incoming, call.draw, rate.get(), out),
        Op::CrossEntropy => {
            let rows = loss::Rows::new([call.tensor(0)?, call.tensor(1)?, call.tensor(2)?, call.tensor(3)?]);
            rows.gradient(lanes, incoming.elements(), out)?;
        }
        ref other => return Err(no_kernel(other)),
    }
    Ok(())
}
