//! What the passes and the search must know of each op, beside its type rule, its signature and its work.
//!
//! No match here has a wildcard, so a new op does not compile until each of its facts is stated.
#![deny(clippy::wildcard_enum_match_arm)]

use smallvec::{SmallVec, smallvec};

use super::{Binary, CPU_ROWS, Op, Unary};
use crate::{DType, Reduction, Shape};

/// Whose bytes an op's result is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Storage {
    /// It comes from outside the graph.
    Source,
    /// Its own.
    Fresh,
    /// Its first operand's, seen anew.
    View,
    /// Its first operand's, which it writes into.
    InPlace,
}

/// How the gradients of an op's operands come from that of its result. The kernels are in the back ends.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Backward {
    /// There is no kernel, so a loss must not depend on a weight through this op.
    Missing,
    /// Nothing passes through it: it is a step function, or the backward of another op accounts for it.
    Covered,
    /// An operand with as many elements as the result, and of its type, has the very same gradient.
    Identity,
    /// Only the first operand has one.
    FirstOperand,
    /// Each comes from a kernel of its own.
    PerOperand,
    /// One kernel gives them all, because they share most of their work.
    Joint,
}

/// The tensors that a CPU's kernel takes in 16 bits. Its arithmetic is f32, so all others go through a copy.
#[derive(Clone, Copy)]
enum Narrow {
    /// All of them, since it only moves elements.
    All,
    /// These operands, which are large, and are widened in registers as they stream.
    Operands(&'static [usize]),
}

struct Facts {
    storage: Storage,
    backward: Backward,
    narrow: Narrow,
    /// The saved tensors that a CPU's backward kernel takes in 16 bits.
    narrow_in_backward: &'static [usize],
    /// Its work outgrows its tensors.
    is_heavy: bool,
}

impl Op {
    #[inline]
    fn facts(&self) -> Facts {
        use Backward::{Covered, FirstOperand, Identity, Joint, Missing, PerOperand};
        let computes = |backward| Facts {
            storage: Storage::Fresh,
            backward,
            narrow: Narrow::Operands(&[]),
            narrow_in_backward: &[],
            is_heavy: false,
        };
        let moves = |backward| Facts { narrow: Narrow::All, ..computes(backward) };
        match self {
            Self::Input | Self::Parameter | Self::State => Facts { storage: Storage::Source, ..computes(PerOperand) },
            Self::Unary(function) => computes(function.backward()),
            Self::Binary(function) => computes(function.backward()),
            Self::MatMul { .. } => Facts {
                narrow: Narrow::Operands(&[1]),
                narrow_in_backward: &[1],
                is_heavy: true,
                ..computes(PerOperand)
            },
            Self::Attention { .. } => Facts { narrow: Narrow::Operands(&[1, 2]), is_heavy: true, ..computes(Joint) },
            Self::WindowAttention { .. } => {
                Facts { narrow: Narrow::Operands(&[1, 2, 4, 5]), is_heavy: true, ..computes(Missing) }
            }
            Self::Experts(_) => Facts {
                narrow: Narrow::Operands(&[2, 3]),
                narrow_in_backward: &[2, 3],
                is_heavy: true,
                ..computes(Joint)
            },
            Self::Conv { .. } => Facts { is_heavy: true, ..computes(Missing) },
            Self::Embedding => Facts { narrow: Narrow::Operands(&[0]), ..computes(PerOperand) },
            Self::Norm { .. } => computes(Joint),
            Self::Reduce { .. } | Self::Softmax { .. } | Self::Rotary { .. } => computes(PerOperand),
            Self::Dropout { .. } | Self::ArgExtreme { .. } => computes(PerOperand),
            Self::CumSum { .. } | Self::Product { .. } | Self::Pool { .. } | Self::BatchNorm { .. } => {
                computes(Missing)
            }
            Self::LogitMax | Self::LogitSum | Self::Route(_) => computes(Covered),
            Self::CrossEntropy => computes(FirstOperand),
            Self::Reshape => Facts { storage: Storage::View, ..moves(Identity) },
            Self::CacheWrite => Facts { storage: Storage::InPlace, ..moves(PerOperand) },
            Self::RingWrite => Facts { storage: Storage::InPlace, ..moves(Missing) },
            Self::Cast(_) | Self::Transpose { .. } | Self::Slice { .. } | Self::Concat { .. } => moves(PerOperand),
            Self::Select | Self::Constant(_) | Self::Expand => moves(PerOperand),
            Self::Where | Self::Gather { .. } | Self::GatherNd { .. } => moves(Missing),
            Self::Foreign(op) => Facts {
                storage: if op.is_view { Storage::View } else { Storage::Fresh },
                is_heavy: op.flops > 0,
                ..computes(Joint)
            },
        }
    }

    /// Whether the value comes from outside the graph: an input, a parameter or state.
    #[inline]
    pub fn is_source(&self) -> bool {
        self.facts().storage == Storage::Source
    }

    /// Whether the result is the first operand's own buffer, seen anew or updated in place.
    #[inline]
    pub fn reuses_operand(&self) -> bool {
        matches!(self.facts().storage, Storage::View | Storage::InPlace)
    }

    /// Whether the op writes into its first operand, which must therefore reach it unconverted.
    #[inline]
    pub fn updates_in_place(&self) -> bool {
        self.facts().storage == Storage::InPlace
    }
}

#[doc(hidden)]
impl Op {
    /// Whether a floating-point operand gets a gradient through this op.
    pub fn differentiates(&self, operand: usize) -> bool {
        if let Self::Foreign(op) = self {
            return op.has_gradient;
        }
        match self.facts().backward {
            Backward::Covered => false,
            Backward::FirstOperand => operand == 0,
            Backward::Missing | Backward::Identity | Backward::PerOperand | Backward::Joint => true,
        }
    }

    /// Whether a gradient can pass through it at all.
    pub fn has_backward(&self) -> bool {
        self.facts().backward != Backward::Missing
    }

    /// Whether one kernel gives the gradients of all operands.
    pub fn has_joint_backward(&self) -> bool {
        self.facts().backward == Backward::Joint
    }

    /// Whether an operand with as many elements as the result, and of its type, has the very same gradient.
    pub fn passes_gradient_on(&self) -> bool {
        let Facts { backward, storage, .. } = self.facts();
        backward == Backward::Identity || storage == Storage::View
    }

    /// Whether its work outgrows its tensors, so that computing it again is dear.
    pub fn is_heavy(&self) -> bool {
        self.facts().is_heavy
    }

    /// Whether an operand of this type, or the result when `operand` is `None`, goes through an f32 copy on a CPU. The
    /// copy is a cast of its own, so that its bytes are in the arena and its time is in the plan.
    pub fn is_widened_on_cpu(&self, operand: Option<usize>, dtype: DType) -> bool {
        let stays_narrow = match self.facts().narrow {
            Narrow::All => true,
            Narrow::Operands(streamed) => operand.is_some_and(|operand| streamed.contains(&operand)),
        };
        !stays_narrow && matches!(dtype, DType::Bf16 | DType::F16)
    }

    /// The tensors that are saved for the gradient of one operand, beside the result's gradient, in ascending order.
    /// They count the op's `operands`, and then its result.
    pub fn saved(&self, operand: usize, operands: usize) -> SmallVec<[usize; 5]> {
        let result = operands;
        match self {
            Self::Unary(function) => function.saved(),
            Self::Binary(function) => function.saved(operand),
            Self::MatMul { .. } if operand < 2 => smallvec![1 - operand],
            // The gradient of its addend.
            Self::MatMul { .. } => smallvec![],
            Self::Norm { .. } => smallvec![0, 1],
            Self::Reduce { reduction: Reduction::Max | Reduction::Min, .. } => smallvec![0, result],
            Self::Softmax { .. } => smallvec![result],
            Self::Embedding | Self::Select | Self::Rotary { .. } => smallvec![1],
            Self::Attention { .. } => (0..=result).collect(),
            Self::CrossEntropy | Self::Experts(_) => (0..operands).collect(),
            Self::Foreign(op) => op.saved.iter().copied().collect(),
            // These are linear, and a dropout's mask is drawn again.
            Self::Reduce { reduction: Reduction::Sum, .. } | Self::Cast(_) | Self::Dropout { .. } => smallvec![],
            Self::Reshape | Self::Transpose { .. } | Self::Slice { .. } | Self::Concat { .. } => smallvec![],
            Self::Expand => smallvec![],
            // No gradient passes through these.
            Self::Input | Self::Parameter | Self::State | Self::Constant(_) | Self::CacheWrite => smallvec![],
            Self::LogitMax | Self::LogitSum | Self::ArgExtreme { .. } | Self::Route(_) => smallvec![],
            Self::Where | Self::Gather { .. } | Self::GatherNd { .. } => self.saved_without_backward(),
            Self::WindowAttention { .. } | Self::RingWrite => self.saved_without_backward(),
            Self::CumSum { .. } | Self::Product { .. } => self.saved_without_backward(),
            Self::Conv { .. } | Self::Pool { .. } | Self::BatchNorm { .. } => self.saved_without_backward(),
        }
    }

    fn saved_without_backward(&self) -> SmallVec<[usize; 5]> {
        assert!(!self.has_backward(), "{self:?} has a backward, so it must state what that saves");
        smallvec![]
    }

    /// The bytes that its kernels need beside their tensors, forward and backward alike, unless they need none.
    /// `shape` gives the local shape of an operand, and `dtype` is that of the result.
    pub fn workspace_bytes(&self, shape: impl Fn(usize) -> Shape, dtype: DType, for_cpu: bool) -> Option<usize> {
        let Self::Experts(experts) = self else { return None };
        let sizes = experts.sizes(&shape(0), &shape(3));
        if for_cpu {
            return Some(sizes.tokens.min(CPU_ROWS) * sizes.floats_of_a_row() * size_of::<f32>());
        }
        Some(experts.workspace(sizes, experts.experts_at_once(sizes), dtype).bytes)
    }

    /// Whether a CPU's backward kernel takes this saved tensor in 16 bits, and not through an f32 copy.
    pub fn streams_in_backward(&self, tensor: usize) -> bool {
        self.facts().narrow_in_backward.contains(&tensor)
    }
}

impl Unary {
    fn backward(self) -> Backward {
        match self {
            Self::Offset(_) => Backward::Identity,
            Self::Neg | Self::Abs | Self::Relu | Self::Scale(_) | Self::Sqrt => Backward::PerOperand,
            Self::Silu | Self::GeluTanh | Self::Sigmoid | Self::Tanh | Self::Exp => Backward::PerOperand,
            Self::Gelu | Self::Erf | Self::Log | Self::Softplus | Self::Sin | Self::Cos => Backward::Missing,
            Self::Reciprocal | Self::Floor | Self::Round | Self::Sign | Self::IsNan | Self::Not => Backward::Missing,
        }
    }

    fn saved(self) -> SmallVec<[usize; 5]> {
        match self {
            Self::Neg | Self::Scale(_) | Self::Offset(_) => smallvec![],
            Self::Abs | Self::Relu | Self::Sqrt | Self::Silu | Self::GeluTanh | Self::Sigmoid => smallvec![0],
            Self::Tanh | Self::Exp | Self::Gelu | Self::Erf | Self::Log | Self::Softplus => smallvec![0],
            Self::Sin | Self::Cos | Self::Reciprocal | Self::Floor | Self::Round | Self::Sign => smallvec![0],
            Self::IsNan | Self::Not => smallvec![0],
        }
    }
}

impl Binary {
    fn backward(self) -> Backward {
        match self {
            Self::Add => Backward::Identity,
            Self::Sub | Self::Mul | Self::Div | Self::Max | Self::Min => Backward::PerOperand,
            // Their results are booleans, which have no gradient to pass on.
            Self::Equal | Self::Less | Self::LessOrEqual => Backward::PerOperand,
            Self::Pow | Self::Rem | Self::Mod => Backward::Missing,
        }
    }

    fn saved(self, operand: usize) -> SmallVec<[usize; 5]> {
        match self {
            Self::Add | Self::Sub => smallvec![],
            Self::Mul => smallvec![1 - operand],
            Self::Div if operand == 0 => smallvec![1],
            Self::Div | Self::Max | Self::Min | Self::Pow | Self::Rem | Self::Mod => smallvec![0, 1],
            Self::Equal | Self::Less | Self::LessOrEqual => smallvec![0, 1],
        }
    }
}
