//! Which kernels carry out each instruction.

use shardwright_ir::{Error, Op, Reduction, TensorType, Unary};
use shardwright_passes::{Action, Instruction};

use super::fault::Cause;
use super::pointwise::{Function, Term};
use super::{Operand, Script, no_kernel};

/// An op's backward and its tensors.
pub(super) struct Backward<'a> {
    pub(super) op: &'a Op,
    /// The types of the operands, and then of the result.
    pub(super) types: &'a [TensorType],
    /// The result's gradient.
    pub(super) incoming: &'a Operand,
    saved: (&'a [usize], &'a [Operand]),
    /// The operand that each of `outs` is the gradient of.
    pub(super) wanted: &'a [usize],
    pub(super) outs: &'a [Operand],
    pub(super) padding_row: Option<usize>,
}

impl<'a> Backward<'a> {
    /// The tensor at a position of `types`. A ring's log-sum-exp comes after the result.
    pub(super) fn tensor(&self, position: usize) -> Result<&'a Operand, Error> {
        let found = self.saved.0.iter().zip(self.saved.1).find(|saved| *saved.0 == position);
        found.map(|saved| saved.1).ok_or_else(|| Error::new(format!("its tensor {position} was not saved")))
    }

    pub(super) fn result(&self) -> Result<&'a Operand, Error> {
        self.tensor(self.types.len() - 1)
    }

    /// An operand's gradient, if it is wanted.
    pub(super) fn gradient(&self, operand: usize) -> Option<&'a Operand> {
        self.wanted.iter().zip(self.outs).find(|wanted| *wanted.0 == operand).map(|wanted| wanted.1)
    }
}

impl Script {
    /// Adds the program's instruction with this index, which is neither a change of layout nor a wait.
    ///
    /// A constant has one input, its whole literal. The gradient whose squares another rank counts is given as no input.
    pub fn instruction(
        &mut self,
        (index, instruction): (usize, &Instruction),
        inputs: &[Operand],
        outputs: &[Operand],
    ) -> Result<(), Error> {
        (self.alarm.instruction, self.node) = (index as i32 + 1, instruction.value.index());
        if outputs.iter().all(|out| out.elements() == 0) {
            return Ok(());
        }
        let out = &outputs[0];
        match instruction.action {
            Action::Compute(Op::Experts(experts)) => self.experts(experts, inputs, out, &outputs[1])?,
            Action::Compute(ref op) => self.forward(op, inputs, out)?,
            Action::AttendBlock { ref op, .. } => self.attend_block(op, inputs, outputs)?,
            Action::Backward { ref op, ref types, ref saved, ref wanted, padding_row, .. } => {
                let (incoming, saved) = (&inputs[0], (&saved[..], &inputs[1..]));
                self.backward(&Backward { op, types, incoming, saved, wanted, outs: outputs, padding_row })?;
            }
            Action::Seed => self.seed(out),
            Action::Sum => match inputs {
                [a, b] => self.map(Term::of(Function::Add, 2), &[a, b], out),
                _ => self.map(Term::scale(1.0), &[&inputs[0]], out),
            },
            Action::Accumulate { restart, .. } => self.accumulate(&inputs[0], restart, out),
            Action::Square { restart, .. } => self.square(inputs.first(), restart, out),
            Action::Update { optimizer, copy, .. } => self.update(optimizer, copy, inputs, outputs)?,
            ref other => return Err(no_kernel(other)),
        }
        Ok(())
    }

    fn forward(&mut self, op: &Op, inputs: &[Operand], out: &Operand) -> Result<(), Error> {
        let x = &inputs[0];
        match *op {
            Op::Unary(function) => self.map(Term::unary(function)?, &[x], out),
            Op::Binary(function) => self.map(Term::binary(function)?, &[x, &inputs[1]], out),
            Op::Cast(_) if x.dtype == out.dtype => self.expand(x, out),
            Op::Cast(_) => self.map(Term::scale(1.0), &[x], out),
            Op::MatMul { transposed, alpha, beta, .. } => {
                self.matmul(inputs, transposed, [alpha.get(), beta.get()], out)
            }
            Op::Reduce { reduction, mean, ref dims, .. } => self.reduce(x, (reduction, mean), dims, out),
            Op::Softmax { dim, .. } => self.softmax(x, None, dim, out),
            Op::Norm { .. } => self.norm(op, inputs, out)?,
            Op::Route(routing) => self.route(routing, x, out),
            Op::Transpose { ref order, .. } => self.transpose(x, order, out),
            Op::Slice { dim, start, .. } => self.part(out, x, (dim, start), false),
            Op::Concat { dim, .. } => {
                inputs.iter().fold(0, |start, part| {
                    self.part(part, out, (dim, start), true);
                    start + part.shape[dim]
                });
            }
            Op::Embedding => self.gather(x, &inputs[1], (0, Cause::Id), out),
            Op::Select => self.gather(x, &inputs[1], (1, Cause::Index), out),
            Op::Gather { dim, .. } => self.gather(x, &inputs[1], (dim, Cause::Gathered), out),
            Op::GatherNd { batch_dims, .. } => self.gather_nd(x, &inputs[1], batch_dims, out),
            Op::CacheWrite => self.write_rows(&inputs[1], (&inputs[2], Cause::Position), out),
            Op::RingWrite => self.write_ring([1, 2, 3].map(|index| &inputs[index]), out),
            Op::Rotary { ref frequencies, scale, part, .. } => {
                self.rotary(x, &inputs[1], frequencies, part.unwrap_or_default(), [scale.get(); 2], out)
            }
            Op::Attention { .. } | Op::WindowAttention { .. } => self.attention(op, inputs, out)?,
            Op::Dropout { rate, .. } => self.dropout(x, rate.get(), out),
            Op::LogitMax => self.reduce(x, (Reduction::Max, false), &[x.shape.len() - 1], out),
            Op::LogitSum => self.logit_sum(x, &inputs[1], out),
            Op::CrossEntropy => self.cross_entropy([0, 1, 2, 3].map(|index| &inputs[index]), None, out),
            Op::Constant(_) => self.constant(x, out),
            Op::Where => self.choose(inputs, out),
            Op::Expand => self.expand(x, out),
            Op::CumSum { dim, .. } | Op::Product { dim, .. } | Op::ArgExtreme { dim, .. } => self.scan(op, x, dim, out),
            Op::Conv { ref window, .. } => self.conv(inputs, window, out),
            Op::Pool { pooling, ref window, .. } => self.pool(x, pooling, window, out)?,
            Op::BatchNorm { epsilon, .. } => self.batch_norm(inputs, epsilon.get(), out),
            ref other => return Err(no_kernel(other)),
        }
        Ok(())
    }

    fn backward(&mut self, call: &Backward<'_>) -> Result<(), Error> {
        let (incoming, operand, out) = (call.incoming, call.wanted[0], &call.outs[0]);
        // A rank that holds none of the result adds nothing to any gradient.
        if incoming.elements() == 0 {
            call.outs.iter().for_each(|out| self.clear(out));
            return Ok(());
        }
        match *call.op {
            Op::Unary(Unary::Neg) => self.unbroadcast(Term::scale(-1.0), &[incoming], out),
            Op::Unary(Unary::Scale(factor)) => self.unbroadcast(Term::scale(factor.get()), &[incoming], out),
            Op::Unary(function) => self.map(Term::slope(function)?, &[incoming, call.tensor(0)?], out),
            Op::Binary(function) => self.binary_backward(call, function)?,
            Op::MatMul { beta, .. } if operand == 2 => self.unbroadcast(Term::scale(beta.get()), &[incoming], out),
            Op::MatMul { transposed, alpha, .. } => self.matmul_backward(call, transposed, alpha.get())?,
            Op::Reduce { reduction: Reduction::Sum, mean, ref dims, .. } => {
                self.sum_backward(incoming, mean, dims, out)
            }
            Op::Reduce { ref dims, .. } => {
                self.extreme_backward([call.tensor(0)?, call.result()?, incoming], dims, out)
            }
            Op::Softmax { dim, .. } => self.softmax(call.result()?, Some(incoming), dim, out),
            Op::Norm { .. } => self.norm_backward(call)?,
            Op::Experts(experts) => self.experts_backward(experts, call)?,
            Op::Expand => self.unbroadcast(Term::scale(1.0), &[incoming], out),
            Op::Attention { .. } => self.attention_backward(call)?,
            Op::Embedding => self.add_rows(incoming, call.tensor(1)?, call.padding_row, out),
            Op::Rotary { ref frequencies, scale, part, .. } => {
                self.rotary(
                    incoming,
                    call.tensor(1)?,
                    frequencies,
                    part.unwrap_or_default(),
                    [-scale.get(), scale.get()],
                    out,
                );
            }
            Op::Dropout { rate, .. } => self.dropout(incoming, rate.get(), out),
            Op::CrossEntropy => {
                let operands = [call.tensor(0)?, call.tensor(1)?, call.tensor(2)?, call.tensor(3)?];
                self.cross_entropy(operands, Some(incoming), out);
            }
            // The rest only move bits.
            ref other if incoming.dtype != out.dtype => return Err(no_kernel(&(other, incoming.dtype, out.dtype))),
            Op::Transpose { ref order, .. } => {
                let mut back = vec![0; order.len()];
                order.iter().enumerate().for_each(|(dim, &source)| back[source] = dim);
                self.transpose(incoming, &back, out);
            }
            Op::Slice { dim, start, .. } => {
                self.clear(out);
                self.part(incoming, out, (dim, start), true);
            }
            Op::Concat { dim, .. } => {
                let start = call.types[..operand].iter().map(|part| part.sizes()[dim].bound()).sum();
                self.part(out, incoming, (dim, start), false);
            }
            Op::Select => {
                self.clear(out);
                self.write_rows(incoming, (call.tensor(1)?, Cause::Index), out);
            }
            ref other => return Err(no_kernel(other)),
        }
        Ok(())
    }
}
