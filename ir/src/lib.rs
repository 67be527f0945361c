//! Graphs, meshes, layouts and plans: the vocabulary of Shardwright. This crate does no I/O.
//!
//! ```
//! use shardwright_ir::{Builder, DType, Layout, Mesh};
//!
//! let mut b = Builder::new();
//! let x = b.input("x", DType::F32, [4, 576])?;
//! let weight = b.parameter("q_proj.weight", DType::Bf16, [576, 576])?;
//! let q = b.linear(x, weight, None)?;
//! let heads = b.reshape(q, [4, 9, 64])?;
//! b.output("heads", heads)?;
//! let graph = b.finish()?;
//!
//! // The weight learns of the heads, and a split can keep them whole: five on one rank and four on the other.
//! let ty = graph.ty(weight);
//! assert_eq!(ty.to_string(), "bf16[9x64, 576]");
//! let mesh: Mesh = "tp=2".parse()?;
//! let layout = Layout::parse("(tp@9x64, None)", ty, &mesh)?;
//! assert_eq!(layout.shard(ty, &mesh, 1).ranges(0), [320..576]);
//! # Ok::<(), shardwright_ir::Error>(())
//! ```

mod architecture;
mod builder;
mod collective;
mod context_comm;
mod dtype;
mod elements;
mod error;
mod factors;
mod graph;
mod layout;
mod mesh;
mod module;
#[doc(hidden)]
pub mod names;
mod op;
mod pattern;
mod pin;
mod pipelining;
mod plan;
mod quantization;
#[doc(hidden)]
pub mod rewrite;
mod shared;
mod tensor;
mod training;
mod ty;

#[doc(hidden)]
pub use architecture::{Architecture, LatentSizes, LayerKind, MixtureSizes, ModelDetails};
pub use builder::{Builder, MAX_NODES, Mask};
pub use collective::Collective;
pub use context_comm::ContextComm;
pub use dtype::DType;
pub use error::Error;
pub use graph::{Graph, Node, Output, Phase, RunTimeSize, ValueId};
#[doc(hidden)]
pub use layout::HeldIndices;
pub use layout::{Layout, Placement, Reduction, Shard, Split};
pub use mesh::{Axis, MAX_AXES, MAX_RANKS, Mesh};
pub use module::{LayerFinder, Module, layer_of};
#[doc(hidden)]
pub use op::{
    AttentionVariant, CPU_ROWS, ExpertSizes, ExpertWorkspace, Experts, Foreign, Gating, LocalTensor, MAX_GROUPS,
    RingAttention, RingFactors, RotaryPart, Routing, Work,
};
pub use op::{Binary, Factor, Literal, Op, Pooling, Role, Scalar, Signature, Unary, Window};
pub use pattern::Pattern;
pub use pin::{Demand, Pin};
pub use pipelining::{Pipelining, Schedule};
pub use plan::{Move, NodePlan, Plan, Route, Stage, Step};
pub use quantization::Precision;
#[doc(hidden)]
pub use quantization::{Quantization, Stored, StoredParts};
pub use tensor::{Tensor, Weights};
pub use training::{GradientPlan, Optimizer, Recompute, Training, Zero};
pub use ty::{MAX_DIMS, MAX_ELEMENTS, Shape, Size, TensorType};

fn joined(items: impl IntoIterator<Item = impl ToString>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
