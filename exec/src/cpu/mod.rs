//! The CPU device: a kernel for every op, on one rank's shards.
//!
//! Kernels are generic over [`Lanes`], and the widest instruction set that the processor has is chosen at run time.
//! Arithmetic is f32. No kernel allocates.

mod attention;
mod gemm;
mod lanes;
mod math;
mod matmul;
mod movement;
mod pointwise;
mod rowwise;
mod walk;
#[cfg(target_arch = "x86_64")]
mod x86;

use shardwright_ir::{DType, Error, Op, Reduction, Shape};

use self::lanes::{Lanes, Portable};
use crate::copy::Extent;

/// A rank's shard of a tensor, at this run's sizes.
pub(crate) struct View<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) dtype: DType,
    pub(crate) shape: Shape,
    pub(crate) extent: &'a Extent,
    pub(crate) sizes: &'a [usize],
}

impl<'a> View<'a> {
    fn elements<E: bytemuck::Pod>(&self) -> &'a [E] {
        if self.bytes.is_empty() { &[] } else { bytemuck::cast_slice(self.bytes) }
    }

    /// The length of a dim of the whole tensor.
    fn whole(&self, dim: usize) -> usize {
        self.extent.whole(dim, self.sizes)
    }
}

/// An op and its tensors. The result's bytes are passed apart, since they are written.
pub(crate) struct Call<'a> {
    pub(crate) op: &'a Op,
    pub(crate) operands: usize,
    pub(crate) operand: &'a dyn Fn(usize) -> View<'a>,
    pub(crate) result: View<'a>,
}

impl<'a> Call<'a> {
    fn optional(&self, index: usize) -> Option<View<'a>> {
        (index < self.operands).then(|| (self.operand)(index))
    }
}

/// A rank's fixed working room: about 230 KiB, whatever the model.
#[repr(C, align(64))]
pub(crate) struct Scratch {
    panel: gemm::Panel,
    scores: attention::Scores,
}

impl Scratch {
    pub(crate) fn new() -> Box<Self> {
        Box::new(Self { panel: [0.0; _], scores: [0.0; _] })
    }
}

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Cpu {
    #[cfg(target_arch = "x86_64")]
    Avx512(x86::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(x86::Avx2),
    Portable(Portable),
}

/// Evaluates `$body` with `$lanes` bound to the instruction set's [`Lanes`].
macro_rules! with_lanes {
    ($cpu:expr, $lanes:ident => $body:expr) => {
        match $cpu {
            #[cfg(target_arch = "x86_64")]
            Cpu::Avx512($lanes) => $body,
            #[cfg(target_arch = "x86_64")]
            Cpu::Avx2($lanes) => $body,
            Cpu::Portable($lanes) => $body,
        }
    };
}

impl Cpu {
    /// The instruction sets that this processor has, widest first.
    fn available() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let wide = [x86::Avx512::detect().map(Self::Avx512), x86::Avx2::detect().map(Self::Avx2)];
        #[cfg(not(target_arch = "x86_64"))]
        let wide: [Option<Self>; 0] = [];
        wide.into_iter().flatten().chain([Self::Portable(Portable)])
    }

    pub(crate) fn best() -> Self {
        Self::available().next().unwrap_or(Self::Portable(Portable))
    }

    pub(crate) fn run(self, call: &Call<'_>, out: &mut [u8], scratch: &mut Scratch) -> Result<(), Error> {
        if out.is_empty() {
            return Ok(());
        }
        let operand = call.operand;
        match call.op {
            Op::Cast(dtype) => movement::cast(&operand(0), *dtype, out),
            Op::Transpose { order, .. } => movement::transpose(&operand(0), order, out),
            Op::Slice { dim, start, end, .. } => movement::slice(&operand(0), *dim, *start..*end, out),
            Op::Concat { dim, .. } => movement::concat(call, *dim, out),
            Op::Embedding => movement::embedding(&operand(0), &operand(1), bytemuck::cast_slice_mut(out))?,
            Op::Select => movement::select(&operand(0), &operand(1), out)?,
            Op::CacheWrite => movement::cache_write(&call.result, &operand(1), &operand(2), out)?,
            _ => with_lanes!(self, lanes => arithmetic(lanes, call, bytemuck::cast_slice_mut(out), scratch))?,
        }
        Ok(())
    }

    /// Folds one more term of a reduction into `sum`.
    pub(crate) fn combine(self, reduction: Reduction, dtype: DType, term: &[u8], sum: &mut [f32]) {
        with_lanes!(self, lanes => pointwise::combine(lanes, reduction, dtype, term, sum));
    }
}

fn arithmetic<L: Lanes>(lanes: L, call: &Call<'_>, out: &mut [f32], scratch: &mut Scratch) -> Result<(), Error> {
    let x = (call.operand)(0);
    match *call.op {
        Op::Unary(function) => pointwise::unary(lanes, function, x.elements(), out)?,
        Op::Binary(function) => pointwise::binary(lanes, function, [&x, &(call.operand)(1)], &call.result.shape, out)?,
        Op::MatMul { transposed, alpha, beta, .. } => {
            matmul::run(lanes, call, transposed, [alpha.get(), beta.get()], out, &mut scratch.panel);
        }
        Op::Reduce { reduction, mean, ref dims, .. } => rowwise::reduce(lanes, reduction, mean, &x, dims, out),
        Op::Softmax { dim, .. } => rowwise::softmax(lanes, &x, dim, out),
        Op::Norm { centred, epsilon, .. } => rowwise::norm(lanes, call, centred, epsilon.get(), out),
        Op::Rotary { ref frequencies, scale, .. } => {
            rowwise::rotary(lanes, &x, (call.operand)(1).elements(), frequencies, scale.get(), out);
        }
        Op::Attention { scale, causal, window, .. } => {
            attention::run(lanes, call, attention::Options { scale: scale.get(), causal, window }, out, scratch)?;
        }
        ref other => return Err(no_kernel(other)),
    }
    Ok(())
}

fn no_kernel(what: &dyn std::fmt::Debug) -> Error {
    Error::new(format!("there is no CPU kernel for {what:?}"))
}

// Last, so that it sees `with_lanes`.
#[cfg(test)]
mod tests;
