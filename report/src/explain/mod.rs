//! Where a plan's time and memory go, why it communicates, and what else it could have done.

mod against;
mod causes;
pub(crate) mod curve;
pub(crate) mod holdings;
pub(crate) mod ledger;
mod matching;
pub(crate) mod names;
pub(crate) mod stages;
pub(crate) mod text;
mod ways;
mod why;

use serde::Serialize;

pub use self::against::{Change, Comparison, against};
pub use self::causes::CollectiveCause;
use shardwright_base::Error;
use shardwright_planner::Planned;

use self::ledger::Ledger;
pub use self::why::{Alternative, Decision, Obstacle, Why, why};
use crate::summary::mesh_text;
use crate::{Report, report};

/// Where a plan's time and memory go. It prints as text, and serialises as the `--json` of `shardwright explain`.
///
/// Times are predictions for one step. Bytes are those of the fullest rank. In a pipeline that trains, times are
/// those of the average stage.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Explanation {
    /// The totals that the rest adds up to.
    pub plan: Report,
    /// The parts of a training step: `forward`, `recompute`, `backward` and `update`. Inference lists none.
    pub parts: Vec<&'static str>,
    /// The time of each kind of op and collective, longest first.
    pub time_by_kind: Vec<KindTime>,
    /// What a rank's memory holds at its fullest.
    pub memory_by_kind: Vec<KindMemory>,
    /// Each module's own time and memory, without its submodules', in the graph's order.
    pub modules: Vec<ModuleCost>,
    /// Each collective and its cause, longest first, counting the time that is hidden.
    pub collectives: Vec<CollectiveCause>,
    #[serde(skip)]
    pub(crate) heading: String,
    /// In a pipeline, its stages and its schedule as text.
    #[serde(skip)]
    pub(crate) stages: Option<String>,
}

/// The time of one kind of work.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct KindTime {
    /// An op such as `linear`, with its backward; a collective such as `all-reduce`; or `local copy` for a change of
    /// layout within a rank. In training also the optimizer, `gradient sums`, `gradient norm`, and `background kernels`
    /// for the casts and sums that go with collectives on a GPU's second stream.
    pub kind: String,
    /// Whether it counts as time in collectives, as background kernels do.
    pub collective: bool,
    /// The seconds that it adds to a step.
    pub seconds: f64,
    /// The further seconds for which it runs behind compute.
    pub hidden_seconds: f64,
    /// Its `seconds` in each of [`Report::phases`], with all its repeats.
    pub phase_seconds: Vec<f64>,
    /// Its `seconds` in each of [`Explanation::parts`].
    pub part_seconds: Vec<f64>,
}

/// The bytes of one kind of content.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct KindMemory {
    /// `weights`, `KV cache`, `activations`, `weight copies`, `staging` or `gaps`. In training also `gradients`,
    /// `optimizer state`, `kept activations` and `gradients in flight`. In a pipeline also
    /// `other micro-batches and messages`.
    pub kind: &'static str,
    /// Its bytes.
    pub bytes: u64,
}

/// The costs of one module, summed over the layers that repeat it.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ModuleCost {
    /// Its path, with `*` for all layers or a list such as `{0-3,7}` for some. The root's is empty.
    pub path: String,
    /// The seconds of its ops with their backward, of its values' local copies, and of its weights' update.
    pub compute_seconds: f64,
    /// The seconds that collectives on its weights, its results and their gradients add to a step.
    pub collective_seconds: f64,
    /// The further seconds for which they run behind compute.
    pub hidden_seconds: f64,
    /// Its weights.
    pub parameter_bytes: u64,
    /// Its KV cache.
    pub cache_bytes: u64,
    /// Its weights' gradients.
    pub gradient_bytes: u64,
    /// Its weights' moments and f32 masters.
    pub optimizer_bytes: u64,
    /// Its activations, gradients in flight, weight copies and staging that are alive when the rank is fullest.
    pub transient_bytes: u64,
}

impl ModuleCost {
    pub(crate) fn seconds(&self) -> f64 {
        self.compute_seconds + self.collective_seconds
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.parameter_bytes + self.cache_bytes + self.gradient_bytes + self.optimizer_bytes + self.transient_bytes
    }
}

impl Explanation {
    pub(crate) fn trains(&self) -> bool {
        self.plan.training.is_some()
    }

    /// Whether it is broken down by module and by collective, as all are but a setup of Megatron or torchtitan.
    pub(crate) fn has_modules(&self) -> bool {
        !self.modules.is_empty()
    }

    /// What to know about the bytes of its modules, if those do not add up to its peak.
    pub(crate) fn note_on_modules(&self) -> Option<&'static str> {
        let note = "The bytes by module are those of Shardwright's own ranks. PyTorch's are given only by kind.";
        (self.trains() && self.plan.target.is_some()).then_some(note)
    }

    pub(crate) fn part_seconds(&self, part: usize) -> f64 {
        self.time_by_kind.iter().map(|kind| kind.part_seconds[part]).sum()
    }

    pub(crate) fn collective_seconds(&self) -> f64 {
        self.time_by_kind.iter().filter(|kind| kind.collective).map(|kind| kind.seconds).sum()
    }

    pub(crate) fn hidden_seconds(&self) -> f64 {
        self.time_by_kind.iter().map(|kind| kind.hidden_seconds).sum()
    }
}

/// Breaks the plan's time and memory down by module and by kind, and gives the cause of each collective.
pub fn explain(planned: &Planned) -> Result<Explanation, Error> {
    explain_from(planned, &Ledger::new(planned)?)
}

pub(crate) fn explain_from(planned: &Planned, ledger: &Ledger<'_>) -> Result<Explanation, Error> {
    Ok(Explanation {
        plan: report(planned)?,
        parts: ledger.parts().to_vec(),
        time_by_kind: ledger.time_by_kind(),
        memory_by_kind: ledger.memory_by_kind(),
        modules: ledger.modules(),
        collectives: causes::collectives(ledger)?,
        stages: stages::text(planned)?,
        heading: format!("{} on {}", planned.task.name, setting_of(planned)),
    })
}

/// The devices, the mesh and the workload, on one line.
pub(crate) fn setting_of(planned: &Planned) -> String {
    let workload = planned.task.sizes().map(|workload| format!("; {workload}")).unwrap_or_default();
    format!("{}, mesh {}{workload}", planned.task.cluster, mesh_text(planned))
}
