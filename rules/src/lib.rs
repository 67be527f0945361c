//! The ways to split each op over a mesh, derived from the op's factors. This crate knows no costs.
//!
//! ```
//! use shardwright_ir::{Builder, DType, Mesh};
//! use shardwright_rules::Rules;
//!
//! let mut b = Builder::new();
//! let x = b.input("x", DType::F32, [4, 6])?;
//! let w = b.parameter("w", DType::F32, [6, 8])?;
//! let y = b.matmul(x, w)?;
//! b.output("y", y)?;
//! let graph = b.finish()?;
//!
//! let mesh: Mesh = "tp=2".parse()?;
//! let strategies = Rules::new().strategies(&graph, y, &mesh);
//! let text: Vec<String> = strategies.iter().map(|strategy| strategy.text(&graph.types(y), &mesh)).collect();
//! // Splitting the inner dim leaves each rank with one term of a sum.
//! assert!(text.contains(&"(None, tp), (tp, None) -> (None, None) sum(tp)".to_owned()));
//! # Ok::<(), shardwright_ir::Error>(())
//! ```

mod choice;
mod demand;
mod labels;
mod memo;
mod roles;
mod strategy;

pub use memo::Rules;
pub use strategy::Strategy;
// What the search builds on. These are no promise to other crates.
#[doc(hidden)]
pub use {
    labels::{Label, Labels},
    roles::{AxisRole, ContextSplit, RoleSettings, Roles, expert_parts},
};
