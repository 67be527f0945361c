//! What can go wrong in a run.

use shardwright_ir as ir;

/// Why a session could not start, or a run did not finish.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The program, the weights or the inputs are not what they must be. Nothing ran.
    #[error(transparent)]
    BadInput(#[from] ir::Error),
    /// The machine lacks what GPU ranks need, such as a driver, a library or room. Nothing ran.
    #[error(transparent)]
    Device(ir::Error),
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

impl Error {
    /// The same, where what all ranks have in common is no fault of the input.
    pub(crate) fn of_device(self) -> Self {
        if let Self::BadInput(cause) = self { Self::Device(cause) } else { self }
    }
}

impl From<Error> for shardwright_base::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::BadInput(cause) => cause.into(),
            other => Self::failed(other.to_string()),
        }
    }
}

/// Why a rank stopped before the end of the program.
#[derive(Debug)]
pub(crate) enum Halt {
    Failed(ir::Error),
    /// Another rank failed.
    Aborted,
    /// This rank or another failed, in a way that leaves the results of all in doubt.
    Lost(usize, ir::Error),
}

impl From<ir::Error> for Halt {
    fn from(cause: ir::Error) -> Self {
        Self::Failed(cause)
    }
}
