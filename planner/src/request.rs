//! What the planner is asked for.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use shardwright_comm::Cluster;
use shardwright_ir::{DType, Mesh};
use shardwright_models::{Assumptions, Recipe};
use shardwright_search::{FixedDegrees, TrainOptions, ZeroStage};
use shardwright_targets::Target;

use crate::{Hints, StageRequest};

/// The user's options, with the devices settled.
#[derive(Clone, Debug)]
pub struct Request {
    /// The devices, all of which the plan uses.
    pub cluster: Cluster,
    /// The mesh, unless it is searched.
    pub mesh: Option<Mesh>,
    /// The degrees of parallelism that were given.
    pub degrees: FixedDegrees,
    /// What was asked of the pipeline stages. `mesh` and `degrees` are then those of one stage.
    pub stages: StageRequest,
    /// The sizes that were given.
    pub sizes: Sizes,
    /// The compute type.
    pub dtype: DType,
    /// What is supposed of the model's storage and routing.
    pub assumptions: Assumptions,
    /// Whether the model's loss needs a step to be one micro-batch. Planning sets it.
    pub has_balance_loss: bool,
    /// Bytes for everything on one rank. The default is what a process can use of the device's.
    pub memory: Option<u64>,
    /// Whether the cluster is this machine, whose memory already leaves out what the driver and NCCL need.
    pub is_local: bool,
    /// Bytes for the weights on one rank.
    pub param_memory: Option<u64>,
    /// Set for a training step.
    pub train: Option<TrainOptions>,
    /// A hand-written plan to follow.
    pub recipe: Option<Recipe>,
    /// Styles and marks that the plan must meet.
    pub hints: Hints,
    /// The engine that is to carry the plan out.
    pub target: Target,
    /// Whether a framework's switches that hide collectives are on.
    pub overlaps: bool,
    /// The type of a framework's gradients and moments, unless that is its own default.
    pub state_dtype: Option<DType>,
    /// What the search may spend.
    pub effort: Effort,
}

impl Request {
    pub(crate) fn zero(&self) -> Option<&ZeroStage> {
        self.train.as_ref().and_then(|train| train.zero.as_ref())
    }

    pub(crate) fn micro_batch(&self) -> Option<usize> {
        self.train.as_ref().and_then(|train| train.micro_batch)
    }

    /// Whether nothing but the mesh and the sizes constrains the plan.
    pub(crate) fn leaves_the_plan_open(&self) -> bool {
        self.hints.is_empty() && self.recipe.is_none() && self.zero().is_none() && !self.degrees.any()
    }

    /// Whether the user speaks of the plan in degrees, so that its axes must have those roles.
    pub(crate) fn asks_for_roles(&self) -> bool {
        self.degrees.any() || self.micro_batch().is_some()
    }

    /// The bytes of a rank that a process on this cluster can give to tensors.
    pub(crate) fn usable_memory(&self, cluster: &Cluster) -> u64 {
        let usable = if self.is_local { cluster.memory() } else { cluster.usable_memory() };
        if cluster.is_cpu() { usable } else { self.target.beside_its_allocator(usable) }
    }
}

/// A whole run of training, whose days and cost a report can give.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Campaign {
    /// The tokens to train on.
    pub tokens: Option<u64>,
    /// The price of one device for an hour.
    pub price: Option<f64>,
}

/// The sizes that the user has given. A model has a default for each of the others.
#[derive(Clone, Debug, Default)]
pub struct Sizes {
    /// The number of sequences or samples.
    pub batch: Option<usize>,
    /// The tokens of the longest prompt, or of a training sequence.
    pub seq: Option<usize>,
    /// The number of decode steps.
    pub max_new_tokens: Option<usize>,
    /// The lengths of a network's other dynamic dims, by name.
    pub dims: BTreeMap<String, usize>,
}

/// The time and the threads that a search may spend, and how it is watched.
#[derive(Clone, Debug, Default)]
pub struct Effort {
    /// After this long, it settles for the best plan so far.
    pub time_limit: Option<Duration>,
    /// The default is one a core.
    pub threads: Option<usize>,
    /// Where it reports its progress.
    pub progress: SearchProgress,
    /// Once this is set, it tries no further mesh and fails.
    pub interrupt: Option<Arc<AtomicBool>>,
}

impl Effort {
    pub(crate) fn is_interrupted(&self) -> bool {
        self.interrupt.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed))
    }
}

/// Told how many of how many meshes a search has tried. The default tells no one.
#[derive(Clone, Default)]
pub struct SearchProgress(Option<Arc<dyn Fn(usize, usize) + Send + Sync>>);

impl SearchProgress {
    /// Reports to a function, from any thread.
    pub fn new(report: impl Fn(usize, usize) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(report)))
    }

    pub(crate) fn report(&self, done: usize, total: usize) {
        self.0.iter().for_each(|report| report(done, total));
    }
}

impl fmt::Debug for SearchProgress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SearchProgress").finish_non_exhaustive()
    }
}
