//! Ops. Each has a type rule (`infer`), a `signature`, `facts` and `work`, all in exhaustive matches. Beyond this folder
//! it needs only its kernels, and its stored form in a partition.

mod experts;
mod facts;
mod foreign;
mod infer;
mod literal;
mod pointwise;
mod ring_attention;
mod signature;
mod variants;
mod window;
mod work;

use std::fmt;
use std::sync::Arc;

pub use self::experts::{CPU_ROWS, ExpertSizes, ExpertWorkspace, Experts, Gating, MAX_GROUPS, Routing};
pub use self::foreign::Foreign;
pub use self::literal::Literal;
pub use self::pointwise::{Binary, Unary};
pub use self::ring_attention::{RingAttention, RingFactors};
pub use self::signature::{Factor, Role, Signature};
pub use self::variants::{AttentionVariant, RotaryPart};
pub use self::window::{Pooling, Window};
pub use self::work::{LocalTensor, Work};
use crate::{DType, Reduction, Size};

/// A number in an op's attributes. It compares by its bits, so that ops can be keys.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Scalar(u32);

impl Scalar {
    /// The number.
    pub fn get(self) -> f32 {
        f32::from_bits(self.0)
    }
}

impl From<f32> for Scalar {
    fn from(value: f32) -> Self {
        Self(value.to_bits())
    }
}

impl fmt::Debug for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.get())
    }
}

/// What a node computes. The [`Builder`](crate::Builder) method of the same name gives its operands and meaning.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the builder's methods document the ops and their attributes")]
pub enum Op {
    Input,
    Parameter,
    State,
    Unary(Unary),
    Binary(Binary),
    Cast(DType),
    #[non_exhaustive]
    MatMul {
        transposed: bool,
        alpha: Scalar,
        beta: Scalar,
    },
    #[non_exhaustive]
    Reduce {
        reduction: Reduction,
        mean: bool,
        dims: Vec<usize>,
        keep: bool,
    },
    #[non_exhaustive]
    Softmax {
        dim: usize,
    },
    /// Layer normalisation when `centred`, and RMS normalisation otherwise.
    #[non_exhaustive]
    Norm {
        centred: bool,
        epsilon: Scalar,
        #[doc(hidden)]
        adds_one: bool,
    },
    Reshape,
    #[non_exhaustive]
    Transpose {
        order: Vec<usize>,
    },
    #[non_exhaustive]
    Slice {
        dim: usize,
        start: usize,
        end: usize,
    },
    #[non_exhaustive]
    Concat {
        dim: usize,
    },
    Embedding,
    Select,
    #[non_exhaustive]
    Rotary {
        frequencies: Arc<[Scalar]>,
        scale: Scalar,
        #[doc(hidden)]
        part: Option<RotaryPart>,
    },
    #[non_exhaustive]
    Attention {
        scale: Scalar,
        causal: bool,
        window: Option<usize>,
        dropout: Scalar,
        #[doc(hidden)]
        variant: AttentionVariant,
    },
    CacheWrite,
    #[non_exhaustive]
    Dropout {
        rate: Scalar,
    },
    /// The first of a cross-entropy's three nodes: the largest of each row of logits, as f32.
    LogitMax,
    /// The second: each row's sum of `exp(logit - largest)`, from the logits and the first node.
    LogitSum,
    /// The third: `ln(sum) + largest - logit[label]`, from the logits, the labels and the other two nodes. Only the
    /// rank that holds a label's logit answers for it, so a split vocabulary leaves a pending sum.
    CrossEntropy,
    Constant(Literal),
    /// Made by `choose`.
    Where,
    Expand,
    #[non_exhaustive]
    Gather {
        dim: usize,
    },
    #[non_exhaustive]
    GatherNd {
        batch_dims: usize,
    },
    #[non_exhaustive]
    CumSum {
        dim: usize,
    },
    #[non_exhaustive]
    Product {
        dim: usize,
    },
    #[non_exhaustive]
    ArgExtreme {
        dim: usize,
        largest: bool,
        last: bool,
    },
    #[non_exhaustive]
    Conv {
        window: Arc<Window>,
        groups: usize,
    },
    #[non_exhaustive]
    Pool {
        pooling: Pooling,
        window: Arc<Window>,
    },
    #[non_exhaustive]
    BatchNorm {
        epsilon: Scalar,
    },
    #[doc(hidden)]
    Foreign(Arc<Foreign>),
    #[doc(hidden)]
    #[non_exhaustive]
    WindowAttention {
        scale: Scalar,
        context: Size,
        variant: AttentionVariant,
    },
    #[doc(hidden)]
    RingWrite,
    #[doc(hidden)]
    Route(Routing),
    #[doc(hidden)]
    Experts(Experts),
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lower = |name: &dyn fmt::Debug| format!("{name:?}").to_lowercase();
        let text = match self {
            Self::Unary(function) => lower(function),
            Self::Binary(function) => lower(function),
            Self::Cast(dtype) => format!("cast[{dtype}]"),
            Self::MatMul { transposed, .. } => if *transposed { "linear" } else { "matmul" }.to_owned(),
            Self::Reduce { mean: true, dims, .. } => format!("mean{dims:?}"),
            Self::Reduce { reduction, dims, .. } => format!("{reduction}{dims:?}"),
            Self::Softmax { dim } => format!("softmax[{dim}]"),
            Self::Norm { centred, .. } => if *centred { "layer_norm" } else { "rms_norm" }.to_owned(),
            Self::Transpose { order } => format!("transpose{order:?}"),
            Self::Slice { dim, start, end } => format!("slice[{dim}, {start}..{end}]"),
            Self::Concat { dim } => format!("concat[{dim}]"),
            Self::Rotary { .. } => "rotary".to_owned(),
            Self::Attention { .. } => "attention".to_owned(),
            Self::CacheWrite => "cache_write".to_owned(),
            Self::WindowAttention { .. } => "window_attention".to_owned(),
            Self::RingWrite => "ring_write".to_owned(),
            Self::Dropout { .. } => "dropout".to_owned(),
            Self::LogitMax => "logit_max".to_owned(),
            Self::LogitSum => "logit_sum".to_owned(),
            Self::CrossEntropy => "cross_entropy".to_owned(),
            Self::Constant(_) => "constant".to_owned(),
            Self::Gather { dim } => format!("gather[{dim}]"),
            Self::GatherNd { .. } => "gather_nd".to_owned(),
            Self::CumSum { dim } => format!("cumulative_sum[{dim}]"),
            Self::Product { dim } => format!("product[{dim}]"),
            Self::ArgExtreme { dim, largest, .. } => format!("arg{}[{dim}]", if *largest { "max" } else { "min" }),
            Self::Conv { .. } => "conv".to_owned(),
            Self::Pool { pooling, .. } => if *pooling == Pooling::Max { "max_pool" } else { "mean_pool" }.to_owned(),
            Self::BatchNorm { .. } => "batch_norm".to_owned(),
            Self::Foreign(op) => op.name.clone(),
            Self::Route(routing) => format!("route[{}]", routing.top),
            Self::Experts(_) => "experts".to_owned(),
            Self::Input | Self::Parameter | Self::State | Self::Reshape | Self::Embedding | Self::Select => lower(self),
            Self::Where | Self::Expand => lower(self),
        };
        f.pad(&text)
    }
}
