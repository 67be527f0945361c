//! What can go wrong in a run.

use shardwright_ir as ir;

/// Why a session could not start, or a run did not finish.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The program, the weights or the inputs are not what they must be. Nothing ran.
    #[error(transparent)]
    BadInput(#[from] ir::Error),
    /// A rank failed, and the others were stopped.
    #[error("rank {rank} failed: {cause}")]
    #[non_exhaustive]
    Rank {
        /// The first rank to fail.
        rank: usize,
        /// Why.
        cause: ir::Error,
    },
}

/// Why a rank stopped before the end of the program.
#[derive(Debug)]
pub(crate) enum Halt {
    Failed(ir::Error),
    /// Another rank failed.
    Aborted,
}

impl From<ir::Error> for Halt {
    fn from(cause: ir::Error) -> Self {
        Self::Failed(cause)
    }
}
