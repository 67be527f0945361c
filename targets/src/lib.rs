//! The frameworks that a plan can be handed to. Each has a folder, with what it can carry out and its export.
//!
//! This crate is internal. Its items are promised only as `shardwright` exports them.

mod framework;
mod jax;
mod python;
mod target;
pub mod torch;
mod transformers;
mod view;

pub use framework::{Framework, export};
pub use target::Target;
pub use view::PlanView;
