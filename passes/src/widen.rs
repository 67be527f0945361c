//! Which tensors a CPU kernel needs as f32.
//!
//! CPU arithmetic is f32. The large operands (a matmul's weight, an embedding table, the KV cache) are widened in
//! registers as they stream, and ops that only move elements take any type. Every other 16-bit tensor gets a cast
//! before or after the kernel, so that its copy is in the arena and its time is in the plan.

use shardwright_ir::{DType, Op, TensorType};

/// Whether an operand, or the result when `operand` is `None`, goes through an f32 copy on a CPU.
pub fn is_widened(op: &Op, operand: Option<usize>, ty: &TensorType) -> bool {
    let native = match op {
        Op::Cast(_) | Op::Reshape | Op::Transpose { .. } | Op::Slice { .. } | Op::Concat { .. } => true,
        Op::CacheWrite | Op::Select | Op::Gather { .. } | Op::GatherNd { .. } => true,
        Op::Constant(_) | Op::Where | Op::Expand => true,
        Op::MatMul { .. } => operand == Some(1),
        Op::Embedding => operand == Some(0),
        Op::Attention { .. } => matches!(operand, Some(1 | 2)),
        _ => false,
    };
    !native && matches!(ty.dtype(), DType::Bf16 | DType::F16)
}
