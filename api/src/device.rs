//! The kinds of device that ranks run on, and which plans each can run.

use std::fmt;
use std::str::FromStr;

use shardwright_comm::Cluster;

use crate::Error;

/// Where a rank keeps its weights and computes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display, strum::EnumMessage, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Device {
    /// A core of this machine.
    #[default]
    Cpu,
    /// An NVIDIA GPU of this machine. Ranks share GPUs if there are fewer of those.
    Cuda,
}

impl Device {
    pub(crate) fn of(cluster: &Cluster) -> Self {
        if cluster.is_cpu() { Self::Cpu } else { Self::Cuda }
    }

    /// Fails unless `what`, which is for this cluster, is for this kind of device. No kind stands in for another.
    pub(crate) fn check_runs(self, what: impl fmt::Display, cluster: &Cluster) -> Result<(), Error> {
        let help = match (self, Self::of(cluster)) {
            (Self::Cpu, Self::Cuda) => "use --device cuda for this machine's GPUs, or plan for CPU ranks with --ranks",
            (Self::Cuda, Self::Cpu) => "plan with --device cuda, or drop it to run on CPU ranks",
            _ => return Ok(()),
        };
        Err(Error::bad(format!("{what} is for {cluster}, and the device is `{self}`")).help(help))
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if text.trim().to_ascii_lowercase().starts_with("cuda:") {
            return Err(Error::bad("use `cuda`, and choose GPUs with CUDA_VISIBLE_DEVICES"));
        }
        shardwright_ir::names::find(text).ok_or_else(|| Error::bad("the devices are `cpu` and `cuda`"))
    }
}
