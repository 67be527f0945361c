//! Graphs, meshes, layouts and plans for Shardwright.

mod collective;
mod dtype;
mod error;

pub use collective::Collective;
pub use dtype::DType;
pub use error::Error;
