//! What is to carry a plan out.

use std::str::FromStr;

use shardwright_base::Error;
use shardwright_comm::Cluster;
use shardwright_frameworks::{Engine, Megatron, Torchtitan};
use shardwright_serving::{Server, Sglang, Vllm};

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
    /// Megatron-LM, for training. Its plans come from `plan_for_framework`.
    #[strum(to_string = "megatron", serialize = "megatron-lm")]
    Megatron,
    /// torchtitan, for training. Its plans come from `plan_for_framework`.
    Torchtitan,
    /// vLLM, for serving. Its deployments come from `size`.
    Vllm,
    /// SGLang, for serving. Its deployments come from `size`.
    Sglang,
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
            _ => free - free / 26,
        }
    }

    /// The cluster at the rates that its kernels reach.
    pub fn running_on(self, cluster: &Cluster) -> Cluster {
        match self {
            Self::Native => cluster.clone(),
            Self::Torch => cluster.with_tuned_attention().with_eager_kernels(),
            Self::Megatron | Self::Torchtitan | Self::Vllm | Self::Sglang => cluster.with_tuned_attention(),
        }
    }

    /// Set if it is an inference server.
    pub fn server(self) -> Option<&'static dyn Server> {
        match self {
            Self::Native | Self::Torch | Self::Megatron | Self::Torchtitan => None,
            Self::Vllm => Some(&Vllm),
            Self::Sglang => Some(&Sglang),
        }
    }

    /// Set if it brings its own model code, so that its plans are setups of that.
    pub fn engine(self) -> Option<&'static dyn Engine> {
        match self {
            Self::Native | Self::Torch | Self::Vllm | Self::Sglang => None,
            Self::Megatron => Some(&Megatron),
            Self::Torchtitan => Some(&Torchtitan),
        }
    }
}
