//! The CPU device: a kernel for every op, on one rank's shards.
//!
//! Kernels are generic over `Lanes`, and the widest instruction set that the processor has is chosen at run time.
//! Arithmetic is f32. No kernel allocates.
//!
//! This crate is internal, and may change in any release.

mod attention;
mod backward;
mod blocked;
mod dropout;
mod exact;
mod experts;
mod extent;
mod gemm;
mod lanes;
mod lookup;
mod loss;
mod math;
mod matmul;
mod movement;
mod pointwise;
mod ring;
mod routing;
mod rowwise;
mod scan;
mod spatial;
mod update;
mod walk;
#[cfg(target_arch = "x86_64")]
mod x86;

use shardwright_ir::{DType, Error, Experts, Op, Reduction};

pub use self::attention::RingHop;
pub use self::backward::{Backward, MAX_OUTPUTS};
pub use self::dropout::{Draw, Key};
pub use self::extent::Extent;
use self::lanes::{Lanes, Portable};
pub use self::update::{Rule, Update};

/// A rank's shard of a tensor, at this run's sizes.
#[derive(Clone, Copy)]
pub struct View<'a> {
    /// Its elements, row-major.
    pub bytes: &'a [u8],
    /// Their type.
    pub dtype: DType,
    /// Its local shape.
    pub shape: &'a [usize],
    /// Where it lies in the whole tensor.
    pub extent: &'a Extent,
    /// The run-time sizes.
    pub sizes: &'a [usize],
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
pub struct Call<'a> {
    /// The op.
    pub op: &'a Op,
    /// How many operands it has.
    pub operands: usize,
    /// Each of them, by its position.
    pub operand: &'a dyn Fn(usize) -> View<'a>,
    /// The shard to compute.
    pub result: View<'a>,
    /// Set in training. Without it, dropout drops nothing.
    pub draw: Option<Draw<'a>>,
}

impl<'a> Call<'a> {
    fn optional(&self, index: usize) -> Option<View<'a>> {
        (index < self.operands).then(|| (self.operand)(index))
    }
}

/// A rank's fixed working room: about 230 KiB, as much again in training, and 2.2 MiB for convolutions, whatever the model.
#[repr(C, align(64))]
pub struct Scratch {
    panel: gemm::Panel,
    scores: attention::Scores,
    /// The gradients of the scores, and then a block of a product's left side. Inference never touches these pages.
    spare: Box<[f32]>,
    windows: spatial::Room,
}

impl Scratch {
    /// Room for one rank.
    pub fn new() -> Box<Self> {
        let spare = vec![0.0; attention::QUERIES * attention::KEYS + blocked::ROOM].into();
        Box::new(Self { panel: [0.0; _], scores: [0.0; _], spare, windows: spatial::Room::new() })
    }
}

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub enum Cpu {
    /// AVX-512.
    #[cfg(target_arch = "x86_64")]
    Avx512(x86::Avx512),
    /// AVX2.
    #[cfg(target_arch = "x86_64")]
    Avx2(x86::Avx2),
    /// Whatever the compiler makes of plain loops.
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
#[cfg(test)]
use with_lanes;

impl Cpu {
    /// The instruction sets that this processor has, widest first.
    pub fn available() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let wide = [x86::Avx512::detect().map(Self::Avx512), x86::Avx2::detect().map(Self::Avx2)];
        #[cfg(not(target_arch = "x86_64"))]
        let wide: [Option<Self>; 0] = [];
        wide.into_iter().flatten().chain([Self::Portable(Portable)])
    }

    /// The widest of them.
    pub fn best() -> Self {
        Self::available().next().unwrap_or(Self::Portable(Portable))
    }

    /// Writes an op's result.
    pub fn run(self, call: &Call<'_>, out: &mut [u8], scratch: &mut Scratch) -> Result<(), Error> {
        if out.is_empty() {
            return Ok(());
        }
        let operand = call.operand;
        match call.op {
            Op::Cast(dtype) => operand(0).dtype.cast(operand(0).bytes, *dtype, out),
            Op::Transpose { order, .. } => movement::transpose(&operand(0), order, out),
            Op::Slice { dim, start, end, .. } => movement::slice(&operand(0), *dim, *start..*end, out),
            Op::Concat { dim, .. } => movement::concat(call, *dim, out),
            Op::Embedding => movement::embedding(&operand(0), &operand(1), bytemuck::cast_slice_mut(out))?,
            Op::Select => movement::select(&operand(0), &operand(1), out)?,
            Op::Constant(literal) => lookup::constant(literal.tensor(), &call.result, out),
            Op::Expand => lookup::expand(&operand(0), call.result.shape, out),
            Op::Where => {
                with_lanes!(self, lanes => lookup::choose(lanes, [0, 1, 2].map(operand), call.result.shape, out))
            }
            Op::Gather { dim, .. } => lookup::gather(&operand(0), &operand(1), *dim, out)?,
            Op::GatherNd { batch_dims, .. } => lookup::gather_nd(&operand(0), &operand(1), *batch_dims, out)?,
            Op::CumSum { dim, .. } | Op::Product { dim, .. } | Op::ArgExtreme { dim, .. } => scan::run(call, *dim, out),
            Op::CacheWrite => movement::cache_write(&call.result, &operand(1), &operand(2), out)?,
            Op::RingWrite => ring::write(&call.result, [1, 2, 3].map(operand), out)?,
            _ if !call.result.dtype.is_float() => with_lanes!(self, lanes => exact::run(lanes, call, out))?,
            _ => with_lanes!(self, lanes => arithmetic(lanes, call, bytemuck::cast_slice_mut(out), scratch))?,
        }
        Ok(())
    }

    /// Writes the result of the experts' op, which needs its [workspace](Op::workspace_bytes).
    pub fn mix(self, call: &Call<'_>, op: Experts, out: &mut [u8], workspace: &mut [u8], scratch: &mut Scratch) {
        with_lanes!(self, lanes => experts::run(lanes, call, op, floats(out), floats(workspace), scratch));
    }

    /// Runs one hop of ring attention, on the queries and one block of keys and values.
    pub fn attend_block(
        self,
        call: &Call<'_>,
        hop: RingHop<'_>,
        out: &mut [u8],
        scratch: &mut Scratch,
    ) -> Result<(), Error> {
        if out.is_empty() {
            return Ok(());
        }
        with_lanes!(self, lanes => attention::run(lanes, call, Some(hop), floats(out), scratch))
    }

    /// Writes the gradient of each wanted operand.
    pub fn backward(
        self,
        call: &Backward<'_>,
        outs: [&mut [u8]; MAX_OUTPUTS],
        scratch: &mut Scratch,
    ) -> Result<(), Error> {
        with_lanes!(self, lanes => backward::run(lanes, call, outs.map(floats), scratch))
    }

    /// Writes the sum of the terms, and of what `out` held if it `adds`.
    pub fn sum(self, terms: &[View<'_>], adds: bool, dtype: DType, out: &mut [u8]) {
        with_lanes!(self, lanes => update::sum(lanes, terms, adds, dtype, out));
    }

    /// The sum of the elements' squares.
    pub fn squares(self, x: &View<'_>) -> f64 {
        with_lanes!(self, lanes => update::squares(lanes, x))
    }

    /// Takes one step of the optimizer.
    pub fn update(self, update: Update<'_>) -> Result<(), Error> {
        with_lanes!(self, lanes => update.run(lanes))
    }

    /// Folds one more term of a reduction into `sum`.
    pub fn combine(self, reduction: Reduction, dtype: DType, term: &[u8], sum: &mut [f32]) {
        with_lanes!(self, lanes => pointwise::combine(lanes, reduction, dtype, term, sum));
    }
}

fn arithmetic<L: Lanes>(lanes: L, call: &Call<'_>, out: &mut [f32], scratch: &mut Scratch) -> Result<(), Error> {
    let x = (call.operand)(0);
    match *call.op {
        Op::Unary(function) => pointwise::unary(lanes, function, x.elements(), out)?,
        Op::Binary(function) => pointwise::binary(lanes, function, [&x, &(call.operand)(1)], call.result.shape, out)?,
        Op::MatMul { transposed, alpha, beta, .. } => {
            matmul::run(lanes, call, transposed, [alpha.get(), beta.get()], out, &mut scratch.panel);
        }
        Op::Reduce { reduction, mean, ref dims, .. } => rowwise::reduce(lanes, reduction, mean, &x, dims, out),
        Op::Softmax { dim, .. } => rowwise::softmax(lanes, &x, dim, out),
        Op::Norm { .. } => rowwise::norm(lanes, call, rowwise::Normalising::of(call.op)?, out),
        Op::Route(how) => routing::route(how, x.elements(), x.shape[x.shape.len() - 1], out),
        Op::Rotary { ref frequencies, scale, part, .. } => {
            rowwise::rotary(
                lanes,
                &x,
                (call.operand)(1).elements(),
                frequencies,
                part.unwrap_or_default(),
                [scale.get(); 2],
                out,
            );
        }
        Op::Attention { .. } | Op::WindowAttention { .. } => attention::run(lanes, call, None, out, scratch)?,
        Op::Conv { ref window, .. } => spatial::conv(lanes, call, window, out, &mut scratch.windows),
        Op::Pool { pooling, ref window, .. } => spatial::pool(lanes, call, pooling, window, out, &mut scratch.windows)?,
        Op::BatchNorm { epsilon, .. } => spatial::batch_norm(lanes, call, epsilon.get(), out),
        Op::Dropout { rate, .. } => dropout::run(lanes, &x, call.draw, rate.get(), out),
        Op::LogitMax => loss::largest(lanes, &x, out),
        Op::LogitSum => loss::sum(lanes, &x, (call.operand)(1).elements(), out),
        Op::CrossEntropy => loss::Rows::new([0, 1, 2, 3].map(call.operand)).losses(out)?,
        ref other => return Err(no_kernel(other)),
    }
    Ok(())
}

/// An empty buffer may lie anywhere, aligned or not.
pub fn floats(bytes: &mut [u8]) -> &mut [f32] {
    if bytes.is_empty() { &mut [] } else { bytemuck::cast_slice_mut(bytes) }
}

fn no_kernel(what: &dyn std::fmt::Debug) -> Error {
    Error::new(format!("there is no CPU kernel for {what:?}"))
}

// Last, so that it sees `with_lanes`.
#[cfg(test)]
mod tests;
