//! What is to be served, and how one server is laid out for it.

use std::fmt;

use shardwright_comm::Cluster;
use shardwright_ir::{Architecture, DType, StoredParts};

/// A model and its requests on a kind of GPU, before anything is chosen.
#[derive(Clone, Debug)]
pub struct Service {
    pub model: Architecture,
    pub stored: StoredParts,
    /// Only its hardware counts, and not its number of GPUs.
    pub cluster: Cluster,
    /// A 16-bit type.
    pub dtype: DType,
    /// The mean tokens of a prompt, and of an answer.
    pub input_len: usize,
    pub output_len: usize,
    /// Where experts are dealt out, the fullest rank's tokens over the mean.
    pub imbalance: f64,
    /// The bytes of a GPU that the engine may take, in place of its own default.
    pub memory: Option<u64>,
}

/// The degrees of one server. Its ranks are numbered with `tp` varying fastest, and then `dp` and `pp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Replica {
    /// The groups that each have their own sequences and cache. With experts, they share those and step together.
    pub dp: usize,
    pub tp: usize,
    pub pp: usize,
    /// The parts that the experts are dealt into. The other ranks of a stage split each expert.
    pub ep: usize,
}

/// What a pool of replicas does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Prompts and answers, in the same steps.
    Both,
    Prefill,
    Decode,
}

impl Service {
    /// The tokens of a request at its end.
    pub fn total_len(&self) -> usize {
        self.input_len + self.output_len
    }

    /// The most tokens in a step of one `dp` group. It is vLLM's default from the H100 on.
    pub fn token_budget(&self) -> usize {
        if self.cluster.memory() >= 160 << 30 { 16384 } else { 8192 }
    }
}

impl Replica {
    pub fn stage_ranks(&self) -> usize {
        self.dp * self.tp
    }

    pub fn gpus(&self) -> usize {
        self.stage_ranks() * self.pp
    }

    /// The ranks that split each expert.
    pub fn expert_tp(&self) -> usize {
        self.stage_ranks() / self.ep
    }
}

/// `tp` and the other degrees above 1, as in `dp 8 x tp 1, ep 8`.
impl fmt::Display for Replica {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.dp > 1 {
            write!(f, "dp {} x ", self.dp)?;
        }
        write!(f, "tp {}", self.tp)?;
        if self.pp > 1 {
            write!(f, " x pp {}", self.pp)?;
        }
        if self.ep > 1 {
            write!(f, ", ep {}", self.ep)?;
        }
        Ok(())
    }
}
