//! The error of this crate, and the wording that its messages share.

use std::fmt::Display;

use shardwright_base::ErrorKind;

/// Why a model could not be used. It prints its cause, then a `help:` line if it has one.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A name, file or size is wrong or unsupported, and trying again will not help.
    #[error(transparent)]
    BadInput(#[from] shardwright_ir::Error),
    /// The input may be right, but the work failed, as a download can.
    #[error(transparent)]
    Failed(shardwright_ir::Error),
}

/// The result of reading a model.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    #[doc(hidden)]
    #[must_use]
    pub fn bad(cause: impl Into<String>) -> Self {
        Self::BadInput(shardwright_ir::Error::new(cause))
    }

    #[doc(hidden)]
    #[must_use]
    pub fn help(self, help: impl Into<String>) -> Self {
        self.map(|error| error.with_help(help))
    }

    #[doc(hidden)]
    #[must_use]
    pub fn within(self, context: impl Display) -> Self {
        self.map(|error| error.within(context))
    }

    fn map(self, change: impl FnOnce(shardwright_ir::Error) -> shardwright_ir::Error) -> Self {
        match self {
            Self::BadInput(error) => Self::BadInput(change(error)),
            Self::Failed(error) => Self::Failed(change(error)),
        }
    }
}

impl From<shardwright_base::Error> for Error {
    fn from(error: shardwright_base::Error) -> Self {
        match error.kind() {
            ErrorKind::BadInput => Self::BadInput(error.into_cause()),
            _ => Self::Failed(error.into_cause()),
        }
    }
}

impl From<Error> for shardwright_base::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::BadInput(cause) => cause.into(),
            Error::Failed(cause) => Self::failed(cause.to_string()),
        }
    }
}

/// The candidate that `typed` most resembles, if it is at most `edits` edits away, case aside.
pub fn nearest<S: AsRef<str>>(typed: &str, candidates: impl IntoIterator<Item = S>, edits: usize) -> Option<S> {
    let typed = typed.trim().to_lowercase();
    let distance = |candidate: &S| strsim::osa_distance(&typed, &candidate.as_ref().to_lowercase());
    candidates.into_iter().min_by_key(distance).filter(|candidate| distance(candidate) <= edits)
}
