//! What the other crates share, and what has nothing to do with sharding: the error, units, files and threads.
//!
//! This crate is internal, and may change in any release.

pub mod deadline;
mod error;
pub mod files;
pub mod folder;
pub mod parallel;
pub mod signals;
pub mod units;

pub use error::{Error, ErrorKind, Result};
