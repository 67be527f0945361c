//! Every format that we write: plan files, partitions, checkpoints, trained models and tensors.
//!
//! A format has types of its own, which change only with its version. What is read is only a claim, and is checked.
//!
//! This crate is internal. Its items are promised only as `shardwright` exports them.

pub mod checkpoint;
pub mod deployment;
pub mod framework_plan;
pub mod header;
pub mod model_folder;
pub mod partition;
mod plan_file;
mod tensors;
mod trained_tensors;

pub use plan_file::PlanFile;
pub use tensors::{load_tensors, read_whole, save_tensors};
