//! Version 1 of `program.json`, as `docs/partitions.md` describes it. These types change only with the version.
//!
//! Later versions add the ops and the keys that say so.

use serde::{Deserialize, Serialize};

use crate::plan_file::Stored;
use crate::tensors::Encoded;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct File {
    pub(super) format: String,
    pub(super) version: u64,
    pub(super) run: Program,
    pub(super) generate: Option<Program>,
    /// The tensors in ops' attributes, each once.
    pub(super) constants: Vec<Encoded>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Program {
    pub(super) graph: Graph,
    /// A plan file, which has a version of its own.
    pub(super) plan: Stored,
    /// What became of the plan's hints.
    pub(super) hints: Vec<Hint>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Hint {
    pub(super) hint: String,
    pub(super) matches: Vec<String>,
    pub(super) notes: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Graph {
    /// The name and the bound of each run-time size.
    pub(super) sizes: Vec<(String, usize)>,
    pub(super) nodes: Vec<Node>,
    pub(super) outputs: Vec<Output>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Output {
    pub(super) name: String,
    pub(super) value: usize,
    pub(super) batched: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Node {
    pub(super) op: Op,
    pub(super) path: String,
    /// Earlier values, by their places.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) operands: Vec<usize>,
}

/// A length, or the name of a run-time size.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum Size {
    Fixed(usize),
    Named(String),
}

/// The bits of an f32, since JSON has no infinity.
pub(super) type Bits = u32;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "snake_case")]
pub(super) enum Op {
    Input {
        dtype: String,
        shape: Vec<Size>,
    },
    Parameter {
        dtype: String,
        shape: Vec<usize>,
    },
    State {
        dtype: String,
        shape: Vec<Size>,
    },
    /// By its place among the constants.
    Constant(usize),
    Unary(String),
    Scale(Bits),
    Offset(Bits),
    Binary(String),
    Cast(String),
    Matmul {
        transposed: bool,
        alpha: Bits,
        beta: Bits,
    },
    Reduce {
        reduction: String,
        dims: Vec<usize>,
        keep: bool,
    },
    Mean {
        dims: Vec<usize>,
        keep: bool,
    },
    Softmax {
        dim: usize,
    },
    LayerNorm {
        epsilon: Bits,
    },
    RmsNorm {
        epsilon: Bits,
    },
    /// Since version 4.
    RmsNormPlusOne {
        epsilon: Bits,
    },
    BatchNorm {
        epsilon: Bits,
    },
    Reshape(Vec<Size>),
    Expand(Vec<Size>),
    Transpose(Vec<usize>),
    Slice {
        dim: usize,
        start: usize,
        end: usize,
    },
    Concat {
        dim: usize,
    },
    Embedding {
        dtype: String,
    },
    Select,
    /// Its frequencies are a constant.
    Rotary {
        frequencies: usize,
        scale: Bits,
        /// Since version 4.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        part: Option<RotaryPart>,
    },
    Attention {
        scale: Bits,
        causal: bool,
        window: Option<usize>,
        dropout: Bits,
        /// Since version 4.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        variant: Option<AttentionVariant>,
    },
    CacheWrite,
    /// Since version 2.
    WindowAttention {
        scale: Bits,
        context: Size,
        /// Since version 4.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        variant: Option<AttentionVariant>,
    },
    /// Since version 2.
    RingWrite,
    Dropout {
        rate: Bits,
    },
    /// It defines three values, of which the last is the loss.
    CrossEntropy,
    Where,
    Gather {
        dim: usize,
    },
    GatherNd {
        batch_dims: usize,
    },
    CumulativeSum {
        dim: usize,
    },
    Product {
        dim: usize,
    },
    ArgExtreme {
        dim: usize,
        largest: bool,
        last: bool,
    },
    Conv {
        window: Window,
        groups: usize,
    },
    Pool {
        pooling: String,
        window: Window,
    },
    /// Since version 4.
    Route {
        top: usize,
        groups: usize,
        top_groups: usize,
        group_terms: usize,
    },
    /// Since version 4. `clamp` is alpha and the limit, unless the activation is SiLU.
    Experts {
        top: usize,
        clamp: Option<[Bits; 2]>,
        interleaved: bool,
        imbalance: Bits,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RotaryPart {
    pub(super) least_position: usize,
    pub(super) start: usize,
    pub(super) interleaved: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct AttentionVariant {
    pub(super) cap: Option<Bits>,
    pub(super) sinks: bool,
    pub(super) values_are_keys: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Window {
    pub(super) kernel: Vec<usize>,
    pub(super) strides: Vec<usize>,
    pub(super) dilations: Vec<usize>,
    pub(super) pads: Vec<[usize; 2]>,
    pub(super) ceil: bool,
}
