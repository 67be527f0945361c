//! Partitions: a planned model on disk, as a manifest, a program and one file of weights for each rank.

mod manifest;
mod program;
mod reader;
mod shards;
mod writer;

pub use self::program::Programs;
pub use self::reader::{Reader, is_at};
pub use self::shards::Shards;
pub use self::writer::Writer;
