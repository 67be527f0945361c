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
