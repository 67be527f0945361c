//! What is to be trained, and how a framework is set up for it.

use shardwright_comm::Cluster;
use shardwright_ir::{Architecture, ContextComm, DType, Optimizer, Recompute, Schedule};

/// A training step, before anything is chosen.
#[derive(Clone, Debug)]
pub struct Job {
    pub model: Architecture,
    pub cluster: Cluster,
    /// The sequences of a whole step, and the tokens of each.
    pub batch: usize,
    pub seq: usize,
    /// A 16-bit type.
    pub dtype: DType,
    /// Whether the layers' projections multiply in FP8.
    pub in_fp8: bool,
    /// Whether the framework's switches that hide collectives are on.
    pub overlaps: bool,
    /// Where experts are dealt out, the fullest rank's tokens over the mean.
    pub imbalance: f64,
    pub optimizer: Optimizer,
    /// Whether gradients and the optimizer's moments are kept in bf16, and not in f32.
    pub has_narrow_state: bool,
}

/// All that a framework lets its user choose.
///
/// Ranks are numbered with `tp` varying fastest, and then `cp`, `dp` and `pp`. The experts regroup a stage's ranks, with
/// `expert_tp` varying fastest, and then `ep`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setup {
    pub dp: usize,
    pub cp: usize,
    pub tp: usize,
    pub ep: usize,
    /// The ranks that split each expert.
    pub expert_tp: usize,
    pub pp: usize,
    /// The layers of each chunk, in the model's order. Chunk `c` is on stage `c % pp`.
    pub chunks: Vec<usize>,
    pub schedule: Schedule,
    /// The sequences in one replica's micro-batch.
    pub micro_batch: usize,
    pub zero: u8,
    /// The copies of what ZeRO shards. It divides `dp`, and above 1 the sharding is hybrid.
    pub copies: usize,
    pub sequence_parallel: bool,
    pub cp_comm: ContextComm,
    pub recompute: Recompute,
    /// Under full recompute, the first so many layers of each chunk take it.
    pub recomputed_layers: usize,
}

impl Setup {
    pub fn virtual_stages(&self) -> usize {
        self.chunks.len() / self.pp
    }

    pub fn stage_ranks(&self) -> usize {
        self.dp * self.cp * self.tp
    }

    /// The micro-batches of a step.
    pub fn accumulation(&self, job: &Job) -> usize {
        job.batch / (self.dp * self.micro_batch)
    }

    /// The ranks that share out the state of one weight, unless that is an expert's.
    pub fn shards(&self) -> usize {
        self.dp * self.cp / self.copies
    }

    /// The same for an expert's weight.
    pub fn expert_shards(&self) -> usize {
        (self.stage_ranks() / (self.ep * self.expert_tp * self.copies)).max(1)
    }

    /// The layers of one stage, over all its chunks.
    pub fn layers_of(&self, stage: usize) -> usize {
        self.chunks.iter().skip(stage).step_by(self.pp).sum()
    }

    /// What the layer at this position of a chunk computes again.
    pub fn mode_at(&self, position: usize) -> Recompute {
        if self.recompute == Recompute::Full && position >= self.recomputed_layers {
            Recompute::None
        } else {
            self.recompute
        }
    }

    /// What each layer of the model computes again.
    pub fn modes(&self) -> impl Iterator<Item = Recompute> {
        self.chunks.iter().flat_map(|&layers| (0..layers).map(|position| self.mode_at(position)))
    }

    /// The mesh as `--mesh` would take it.
    pub fn mesh_text(&self) -> String {
        let axes: Vec<String> = self.axes().map(|(name, size)| format!("{name}={size}")).collect();
        axes.join(",")
    }

    /// The axes of more than one position, major first. One rank has the axis `dp`.
    pub fn axes(&self) -> impl Iterator<Item = (&'static str, usize)> {
        let is_alone = self.stage_ranks() * self.pp == 1;
        let all = [("pp", self.pp), ("dp", self.dp), ("cp", self.cp), ("tp", self.tp)];
        all.into_iter().filter(move |&(name, size)| size > 1 || (is_alone && name == "dp"))
    }

    /// The tokens of a micro-batch that one rank's projections see.
    pub(crate) fn tokens(&self, job: &Job) -> usize {
        self.micro_batch * (job.seq / self.cp)
    }

    /// Those that it has between the projections.
    pub(crate) fn stream_tokens(&self, job: &Job) -> usize {
        self.tokens(job) / if self.sequence_parallel { self.tp } else { 1 }
    }

    /// Whether tensor parallelism's collectives are cut into pieces that run beside the matmuls. Both frameworks need
    /// sequence parallelism for that, and NVLink between the ranks.
    pub fn overlaps_tensor_collectives(&self, job: &Job) -> bool {
        let is_on_nvlink = job.cluster.has_nvlink() && job.cluster.devices_per_node().is_multiple_of(self.tp);
        job.overlaps && self.tp > 1 && self.sequence_parallel && is_on_nvlink
    }

    /// Whether DeepEP dispatches the tokens. It sends a token to each node and rank once, however many of its experts are there.
    pub fn uses_deep_ep(&self, job: &Job) -> bool {
        job.overlaps && self.ep > 1 && job.cluster.has_nvlink()
    }
}
