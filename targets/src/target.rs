//! What is to carry a plan out.

use std::str::FromStr;

use shardwright_base::Error;

/// The engine that a plan is for. The search keeps to what that one can do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display, strum::EnumMessage, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Target {
    /// Shardwright's own ranks, which can carry out any plan.
    #[default]
    Native,
    /// PyTorch: its parallel styles along the axis `tp`, and `fully_shard` along the others.
    #[strum(to_string = "torch", serialize = "pytorch")]
    Torch,
}

impl FromStr for Target {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Ok(shardwright_ir::names::parse("target", text)?)
    }
}

#[doc(hidden)]
impl Target {
    /// How many of a GPU's free bytes its tensors can have, once its allocator has its slack.
    pub fn beside_its_allocator(self, free: u64) -> u64 {
        match self {
            Self::Native => free,
            // PyTorch's reserves 1.04 times what is allocated, at the median of published runs.
            Self::Torch => free - free / 26,
        }
    }
}
