//! What the other crates share, and what has nothing to do with sharding: the error, units, files, threads and memory.
//!
//! This crate is internal, and may change in any release.

pub mod deadline;
mod error;
pub mod files;
pub mod folder;
mod memory;
pub mod parallel;
pub mod signals;
pub mod units;

pub use error::{Error, ErrorKind, Result};
pub use memory::host_memory;
