//! Plans as code for other frameworks. What a framework cannot express is refused, and never approximated.

use std::fmt;
use std::str::FromStr;

use shardwright_base::Error;

use crate::torch::Applied;
use crate::{PlanView, jax, torch, transformers};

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

/// The plan as the text of a file for another framework, or the reason that it cannot be expressed there.
pub fn export(planned: &PlanView<'_>, to: Framework) -> Result<String, Error> {
    match to {
        Framework::Torch => Ok(torch::module(&Applied::new(planned.clone())?)),
        Framework::Transformers => transformers::tp_plan(planned),
        Framework::Jax => jax::module(planned),
    }
}
