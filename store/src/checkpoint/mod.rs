//! Sharded checkpoints.
//!
//! A checkpoint is a folder with a manifest, which names a subfolder that holds one safetensors file for each rank.
//! A save writes a new subfolder and then renames a new manifest over the old one. That rename is the only change to
//! anything that a reader looks at, so whenever a save is cut short, one checkpoint or the other is whole.

mod load;
mod manifest;
mod save;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

pub use self::load::{Part, Stored};
pub use self::manifest::Run;
pub use self::save::{Saver, Source};

const SHARDS: &str = "shards-";

/// The name that a weight is stored under, or one of the optimizer's moments for it, from 0.
pub fn key(weight: &str, moment: Option<usize>) -> String {
    moment.map_or_else(|| format!("weight/{weight}"), |moment| format!("moment{}/{weight}", moment + 1))
}

fn shards_folder(checkpoint: &Path, generation: u64) -> PathBuf {
    checkpoint.join(format!("{SHARDS}{generation}"))
}

fn rank_file(shards: &Path, rank: usize) -> PathBuf {
    shards.join(format!("rank-{rank}.safetensors"))
}
