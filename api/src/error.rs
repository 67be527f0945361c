//! The one error of the workflows.

use shardwright_ir as ir;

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

    pub(crate) fn new(kind: ErrorKind, cause: impl Into<String>) -> Self {
        Self { kind, inner: ir::Error::new(cause) }
    }

    pub(crate) fn bad(cause: impl Into<String>) -> Self {
        Self::new(ErrorKind::BadInput, cause)
    }

    pub(crate) fn help(self, help: impl Into<String>) -> Self {
        Self { inner: self.inner.with_help(help), ..self }
    }

    pub(crate) fn within(self, context: impl std::fmt::Display) -> Self {
        Self { inner: self.inner.within(context), ..self }
    }
}

impl From<ir::Error> for Error {
    fn from(inner: ir::Error) -> Self {
        Self { kind: ErrorKind::BadInput, inner }
    }
}

impl From<shardwright_models::Error> for Error {
    fn from(error: shardwright_models::Error) -> Self {
        match error {
            shardwright_models::Error::BadInput(inner) => inner.into(),
            other => Self::new(ErrorKind::Failed, other.to_string()),
        }
    }
}

impl From<shardwright_exec::Error> for Error {
    fn from(error: shardwright_exec::Error) -> Self {
        match error {
            shardwright_exec::Error::BadInput(inner) => inner.into(),
            other => Self::new(ErrorKind::Failed, other.to_string()),
        }
    }
}

impl From<shardwright_search::SearchError> for Error {
    fn from(error: shardwright_search::SearchError) -> Self {
        match error {
            shardwright_search::SearchError::BadInput(inner) => inner.into(),
            other => Self::new(ErrorKind::NoFit, other.to_string()),
        }
    }
}
