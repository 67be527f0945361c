//! What each op's backward needs. The kernels themselves are in the back ends.

use smallvec::{SmallVec, smallvec};

use super::{Binary, Op, Unary};
use crate::Reduction;

#[doc(hidden)]
impl Op {
    /// Whether a floating-point operand gets a gradient through this op.
    pub fn differentiates(&self, operand: usize) -> bool {
        match self {
            // The cross-entropy's own backward accounts for its two helpers.
            Self::LogitMax | Self::LogitSum => false,
            Self::CrossEntropy => operand == 0,
            Self::Foreign(op) => op.has_gradient,
            _ => true,
        }
    }

    /// Whether a gradient can pass through it at all.
    pub fn has_backward(&self) -> bool {
        use Unary::{Abs, Exp, GeluTanh, Neg, Offset, Relu, Scale, Sigmoid, Silu, Sqrt, Tanh};
        match self {
            Self::Unary(Neg | Abs | Relu | Silu | GeluTanh | Sigmoid | Tanh | Exp | Sqrt | Scale(_) | Offset(_)) => {
                true
            }
            Self::Unary(_) | Self::Binary(Binary::Pow | Binary::Rem | Binary::Mod) | Self::Where | Self::Expand => {
                false
            }
            Self::Gather { .. } | Self::GatherNd { .. } | Self::CumSum { .. } | Self::Product { .. } => false,
            Self::Conv { .. } | Self::Pool { .. } | Self::BatchNorm { .. } => false,
            _ => true,
        }
    }

    /// The tensors that the gradient of one operand is computed from, beside the result's gradient, in ascending
    /// order. They count the op's `operands`, and then its result.
    pub fn saved(&self, operand: usize, operands: usize) -> SmallVec<[usize; 5]> {
        match self {
            Self::Unary(Unary::Neg | Unary::Scale(_) | Unary::Offset(_)) => smallvec![],
            Self::Unary(_) => smallvec![0],
            Self::Binary(Binary::Add | Binary::Sub) => smallvec![],
            Self::Binary(Binary::Mul) | Self::MatMul { .. } if operand < 2 => smallvec![1 - operand],
            Self::Binary(Binary::Div) if operand == 0 => smallvec![1],
            Self::Binary(_) | Self::Norm { .. } => smallvec![0, 1],
            Self::Reduce { reduction: Reduction::Max | Reduction::Min, .. } => smallvec![0, operands],
            Self::Softmax { .. } => smallvec![operands],
            Self::Embedding | Self::Select | Self::Rotary { .. } => smallvec![1],
            Self::Attention { .. } => (0..=operands).collect(),
            Self::CrossEntropy => (0..operands).collect(),
            Self::Foreign(op) => op.saved.iter().copied().collect(),
            _ => smallvec![],
        }
    }

    /// Whether one kernel gives the gradients of all operands, because they share most of their work.
    pub fn has_joint_backward(&self) -> bool {
        matches!(self, Self::Norm { .. } | Self::Attention { .. } | Self::Foreign(_))
    }

    /// Whether an operand with as many elements as the result, and of its type, has the very same gradient.
    pub fn passes_gradient_on(&self) -> bool {
        matches!(self, Self::Reshape | Self::Binary(Binary::Add) | Self::Unary(Unary::Offset(_)))
            || matches!(self, Self::Foreign(op) if op.is_view)
    }

    /// Whether its work outgrows its tensors, so that computing it again is dear.
    pub fn is_heavy(&self) -> bool {
        matches!(self, Self::MatMul { .. } | Self::Attention { .. } | Self::Conv { .. })
            || matches!(self, Self::Foreign(op) if op.flops > 0)
    }
}
