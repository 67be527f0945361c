//! What sets one framework apart from another.

use shardwright_base::Error;
use shardwright_ir::{ContextComm, Schedule};

use crate::{Job, Rates, Setup};

/// A framework: its limits, what it holds in memory, what it overlaps, how fast its kernels are, and its export.
pub trait Engine: Sync {
    /// Its name in a sentence.
    fn name(&self) -> &'static str;

    /// The settings that it has at all.
    fn offers(&self) -> &'static Offers;

    /// Why it would not run a setup that meets [the common rules](crate::check).
    fn objection(&self, job: &Job, setup: &Setup) -> Option<&'static str>;

    /// What it keeps of one weight.
    fn weight_bytes(&self, job: &Job, setup: &Setup) -> WeightBytes;

    /// The bytes that its loss needs for each logit.
    fn bytes_per_logit(&self) -> f64;

    /// The results that its selective recompute makes again.
    fn selective(&self, job: &Job) -> &'static [Piece];

    /// The collectives that it runs beside compute.
    fn overlap(&self, job: &Job, setup: &Setup) -> Overlap;

    /// The constants that were fitted to its runs.
    fn rates(&self) -> Rates;

    /// The text that sets it up.
    fn export(&self, job: &Job, setup: &Setup, purpose: &str) -> Result<String, Error>;
}

/// The values that a framework's settings can take. The search tries them in this order.
pub struct Offers {
    pub zero_stages: &'static [u8],
    pub cp_comms: &'static [ContextComm],
    pub schedules: &'static [Schedule],
    /// Whether tensor parallelism can split each expert.
    pub splits_experts: bool,
    /// Whether the state can be sharded over only some of the replicas.
    pub shards_in_groups: bool,
    /// Whether full recompute can apply to only some layers.
    pub recomputes_some_layers: bool,
}

/// Bytes for each element of a weight.
#[derive(Clone, Copy, Debug, Default)]
pub struct WeightBytes {
    /// What each rank that reads the weight holds throughout.
    pub whole: StateBytes,
    /// What those ranks share out.
    pub sharded: StateBytes,
    /// What a rank needs while it works on the weight's module.
    pub in_use: f64,
    /// What goes into its gather, and into its gradient's reduction.
    pub gathered: f64,
    pub reduced: f64,
    /// How often it is gathered for each micro-batch, whose gradient is then reduced at once. With 0, both happen once a step.
    pub gathers_in_a_micro_batch: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct StateBytes {
    pub weights: f64,
    pub gradients: f64,
    pub optimizer: f64,
}

/// A part of a layer's forward pass, with the results that it saves for the backward pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Piece {
    Norm,
    /// From the latents to the heads.
    LatentExpansion,
    Attention,
    /// The gate and up projections of an MLP or an expert.
    UpProjection,
    Activation,
    ExpertActivation,
    Rest,
}

/// Which collectives run beside compute. Those of tensor parallelism do so alike in both frameworks.
#[derive(Clone, Copy, Debug)]
pub struct Overlap {
    /// The gathers of weights, and the reductions of their gradients.
    pub weights: bool,

    /// The transfers between stages.
    pub stages: bool,
}
