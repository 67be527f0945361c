//! How the processes of a job find each other and move bytes: through MPI, or through sockets of our own.
//!
//! A [`Launcher`] is read from the environment, and connects a [`Wire`]. Nothing here knows of tensors or programs.
//!
//! This crate is internal, and may change in any release.

mod environment;
mod fingerprint;
mod launcher;
#[cfg(feature = "mpi")]
mod mpi;
mod sockets;
mod wire;

pub use fingerprint::Fingerprint;
pub use launcher::Launcher;
pub use wire::{LANES, Parcels, Part, Wait, Wire};

/// The variable that limits how long ranks wait for each other.
pub const TIMEOUT: &str = "SHARDWRIGHT_TIMEOUT";

/// The way out of a build without MPI.
pub const HOW_TO_GET_MPI: &str = "install Open MPI (on Debian: apt install libopenmpi-dev openmpi-bin libclang-dev), \
    and build with `--features mpi`, as in `cargo xtask build --features mpi`";

/// As in "rank 2", or "ranks 0, 1 and 3". A long list is cut short.
pub fn named(ranks: &[usize]) -> String {
    const SHOWN: usize = 8;
    let list = |ranks: &[usize]| ranks.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
    match ranks {
        [] => "no rank".to_owned(),
        [only] => format!("rank {only}"),
        [first @ .., last] if ranks.len() <= SHOWN + 1 => format!("ranks {} and {last}", list(first)),
        _ => format!("ranks {} and {} more", list(&ranks[..SHOWN]), ranks.len() - SHOWN),
    }
}
