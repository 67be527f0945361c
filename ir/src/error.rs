//! The error of this crate.

/// Input that makes no valid graph, mesh, layout or tensor. It prints its cause, then a `help:` line if it has one.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}{}", help.as_ref().map(|help| format!("\n  help: {help}")).unwrap_or_default())]
pub struct Error {
    cause: String,
    help: Option<String>,
}

impl Error {
    /// An error with this cause.
    pub fn new(cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), help: None }
    }

    /// Adds a way out.
    #[must_use]
    pub fn with_help(self, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), ..self }
    }

    /// Puts what was being done in front of the cause.
    #[must_use]
    pub fn within(self, context: impl std::fmt::Display) -> Self {
        Self { cause: format!("{context}: {}", self.cause), ..self }
    }
}

/// Returns an [`Error`] with a formatted cause unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($cause:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::new(format!($($cause)+)));
        }
    };
}
pub(crate) use ensure;
