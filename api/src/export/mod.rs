//! Plans as code for other frameworks. What a framework cannot express is refused, and never approximated.

mod jax;
mod python;
mod torch;
mod transformers;

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use shardwright_base::files::write_whole;

use crate::torch::Applied;
use crate::{Error, Planned};

/// What a plan is exported to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Framework {
    /// A Python module whose `parallelize` makes stock PyTorch calls.
    Torch,
    /// A transformers `tp_plan`, as JSON.
    Transformers,
    /// A Python module with a JAX mesh and `PartitionSpec` rules.
    Jax,
}

impl fmt::Display for Framework {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Torch => "torch",
            Self::Transformers => "transformers",
            Self::Jax => "jax",
        })
    }
}

impl FromStr for Framework {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.trim().to_lowercase().as_str() {
            "torch" | "pytorch" => Ok(Self::Torch),
            "transformers" => Ok(Self::Transformers),
            "jax" => Ok(Self::Jax),
            _ => Err(Error::bad(format!("cannot export to `{text}`")).help("use torch, transformers or jax")),
        }
    }
}

impl Planned {
    /// The plan as the text of a file for another framework, or the reason that it cannot be expressed there.
    ///
    /// A plan made for [`Target::Torch`](crate::Target::Torch) can always be exported to PyTorch.
    pub fn export(&self, to: Framework) -> Result<String, Error> {
        match to {
            Framework::Torch => Ok(torch::module(&Applied::new(self)?)),
            Framework::Transformers => transformers::tp_plan(self),
            Framework::Jax => jax::module(self),
        }
    }

    /// Writes [`export`](Self::export) to a file, whole or not at all.
    pub fn save_export(&self, to: Framework, path: &Path) -> Result<(), Error> {
        write_whole(path, &self.export(to)?)
    }
}
