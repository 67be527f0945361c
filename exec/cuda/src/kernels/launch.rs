//! One piece of work for a stream, as plain data.

use shardwright_ir::DType;

use super::{Module, Step, step::Patch};

/// An address in a GPU's memory.
pub type Address = u64;

/// One call that puts work on a stream. The launches of an instruction go on one stream, in order.
#[derive(Clone, Debug)]
pub enum Launch {
    /// One of our kernels.
    Kernel(Kernel),
    /// One call of `cublasGemmStridedBatchedEx`.
    Gemm(Gemm),
}

impl Launch {
    /// It, if it is one of our kernels.
    pub fn kernel(&self) -> Option<&Kernel> {
        if let Self::Kernel(kernel) = self { Some(kernel) } else { None }
    }
}

/// A kernel with its one argument. Neither its grid nor its block is empty.
#[derive(Clone, Debug)]
pub struct Kernel {
    /// Where it is defined.
    pub module: Module,
    /// Its name, which is one of the module's [`kernels`](Module::kernels).
    pub name: &'static str,
    /// The number of blocks.
    pub grid: [u32; 3],
    /// The number of threads in a block.
    pub block: [u32; 3],
    /// The struct that it takes by value, in words so that it is aligned.
    pub(super) arguments: Vec<u64>,
    pub(super) patch: Patch,
}

impl Kernel {
    /// The struct that it takes by value.
    pub fn arguments(&self) -> &[u8] {
        bytemuck::cast_slice(&self.arguments)
    }

    /// Puts in what changes from one micro-batch of training to the next. It allocates nothing, and does nothing to a
    /// kernel that needs none of it. Without it, dropout drops nothing, as in inference.
    pub fn patch(&mut self, step: &Step<'_>) {
        self.patch.apply(step, bytemuck::cast_slice_mut(&mut self.arguments));
    }
}

/// `C = alpha * op(A) * op(B) + beta * C` for each of a batch, in cuBLAS's column-major terms.
///
/// It computes in f32 (`CUBLAS_COMPUTE_32F`). `A` and `B` have one type, and `C` has that type or f32. No size is zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gemm {
    /// Whether `A`, and whether `B`, is transposed.
    pub transposed: [bool; 2],
    /// The rows of `C`.
    pub m: i32,
    /// The columns of `C`.
    pub n: i32,
    /// The length of each sum.
    pub k: i32,
    /// The factor of the product.
    pub alpha: f32,
    /// The factor of what `C` held. If it is zero, `C` is not read.
    pub beta: f32,
    /// The left side.
    pub a: Matrix,
    /// The right side.
    pub b: Matrix,
    /// The result.
    pub c: Matrix,
    /// The number of products.
    pub batch: i32,
}

/// A batch of column-major matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matrix {
    /// The first element of the first.
    pub address: Address,
    /// The type of the elements: f32, bf16 or f16.
    pub dtype: DType,
    /// The elements from one column to the next.
    pub leading: i32,
    /// The elements from one matrix to the next. It is zero for a side that all products share.
    pub stride: i64,
}
