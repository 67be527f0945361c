//! What is to carry a plan out.

use std::fmt;
use std::str::FromStr;

use shardwright_base::Error;

/// The engine that a plan is for. The search keeps to what that one can do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target {
    /// Shardwright's own ranks, which can carry out any plan.
    #[default]
    Native,
    /// PyTorch: its parallel styles along the axis `tp`, and `fully_shard` along the others.
    Torch,
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Native => "native",
            Self::Torch => "torch",
        })
    }
}

impl FromStr for Target {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.trim().to_lowercase().as_str() {
            "native" => Ok(Self::Native),
            "torch" | "pytorch" => Ok(Self::Torch),
            _ => Err(Error::bad(format!("unknown target `{text}`")).help("use native or torch")),
        }
    }
}
