//! The one error of the workflows.

use std::io;
use std::path::Path;

use shardwright_ir as ir;

/// A result whose error is usually [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What sort of fault an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A model, file or option is wrong or unsupported, or options conflict.
    BadInput,
    /// No plan fits the memory budget.
    NoFit,
    /// The input may be right, but the work failed: a download, a write, a rank.
    Failed,
}

/// Why a workflow did not finish. It prints its cause, then a `help:` line if there is a way out.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{inner}")]
pub struct Error {
    kind: ErrorKind,
    inner: ir::Error,
}

impl Error {
    /// What sort of fault it is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

#[doc(hidden)]
impl Error {
    pub fn new(kind: ErrorKind, cause: impl Into<String>) -> Self {
        Self { kind, inner: ir::Error::new(cause) }
    }

    pub fn bad(cause: impl Into<String>) -> Self {
        Self::new(ErrorKind::BadInput, cause)
    }

    pub fn failed(cause: impl Into<String>) -> Self {
        Self::new(ErrorKind::Failed, cause)
    }

    pub fn unreadable(path: &Path, error: &io::Error) -> Self {
        Self::bad(format!("cannot read {}: {error}", path.display()))
    }

    pub fn help(self, help: impl Into<String>) -> Self {
        Self { inner: self.inner.with_help(help), ..self }
    }

    pub fn within(self, context: impl std::fmt::Display) -> Self {
        Self { inner: self.inner.within(context), ..self }
    }

    /// The cause and the help, for a crate with an error of its own.
    pub fn into_cause(self) -> ir::Error {
        self.inner
    }
}

impl From<ir::Error> for Error {
    fn from(inner: ir::Error) -> Self {
        Self { kind: ErrorKind::BadInput, inner }
    }
}

/// Returns bad input with a formatted cause, and a way out after a `;`, unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $cause:literal $(, $argument:expr)* $(; $help:literal)?) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::bad(format!($cause $(, $argument)*))$(.help(format!($help)))?.into());
        }
    };
}
