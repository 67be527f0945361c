//! Where a plan's time and memory go, why it communicates, and what else it could have done.

mod against;
mod causes;
mod curve;
mod ledger;
mod matching;
mod names;
mod page;
mod reopen;
mod text;
mod why;

use serde::Serialize;

pub use self::against::{Change, Comparison};
pub use self::causes::CollectiveCause;
use self::ledger::Ledger;
pub use self::why::{Alternative, Decision, Obstacle, Why};
use crate::{Error, Planned, Report};

/// Where a plan's time and memory go. It prints as text, and serialises as the `--json` of `shardwright explain`.
///
/// Times are predictions for one step. Bytes are those of the fullest rank.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Explanation {
    /// The totals that the rest adds up to.
    pub plan: Report,
    /// The time of each kind of op and collective, longest first.
    pub time_by_kind: Vec<KindTime>,
    /// What a rank's memory holds at its fullest.
    pub memory_by_kind: Vec<KindMemory>,
    /// Each module's own time and memory, without its submodules', in the graph's order.
    pub modules: Vec<ModuleCost>,
    /// Each collective and its cause, longest first.
    pub collectives: Vec<CollectiveCause>,
    #[serde(skip)]
    heading: String,
}

/// The time of one kind of work.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct KindTime {
    /// An op such as `linear`, a collective such as `all-reduce`, or `local copy` for a change of layout within a rank.
    pub kind: String,
    /// Whether ranks communicate.
    pub collective: bool,
    /// Its seconds in a step.
    pub seconds: f64,
    /// The part of them in each of [`Report::phases`], with all its repeats.
    pub phase_seconds: Vec<f64>,
}

/// The bytes of one kind of content.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct KindMemory {
    /// `weights`, `KV cache`, `activations`, `weight copies`, `staging` or `gaps`.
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
    /// The seconds of its ops, and of its values' local copies.
    pub compute_seconds: f64,
    /// The seconds of the collectives on its weights and results.
    pub collective_seconds: f64,
    /// Its weights.
    pub parameter_bytes: u64,
    /// Its KV cache.
    pub cache_bytes: u64,
    /// Its activations, weight copies and staging that are alive when the rank is fullest.
    pub transient_bytes: u64,
}

impl ModuleCost {
    fn seconds(&self) -> f64 {
        self.compute_seconds + self.collective_seconds
    }

    fn bytes(&self) -> u64 {
        self.parameter_bytes + self.cache_bytes + self.transient_bytes
    }
}

impl Planned {
    /// Breaks the plan's time and memory down by module and by kind, and gives the cause of each collective.
    ///
    /// ```
    /// use shardwright::{Cluster, Model, Options, Progress};
    ///
    /// let mut options = Options::default();
    /// options.cluster = Some(Cluster::preset("h100:2")?);
    /// let planned = shardwright::plan(&Model::open("llama-3.1-8b", Progress::default())?, &options)?;
    /// assert_eq!(planned.explain()?.time_by_kind[0].kind, "linear");
    /// println!("{}", planned.why(&"model.layers.*.mlp.down_proj".parse()?)?);
    /// # Ok::<(), shardwright::Error>(())
    /// ```
    pub fn explain(&self) -> Result<Explanation, Error> {
        self.explain_from(&Ledger::new(self)?)
    }

    fn explain_from(&self, ledger: &Ledger<'_>) -> Result<Explanation, Error> {
        Ok(Explanation {
            plan: self.report()?,
            time_by_kind: ledger.time_by_kind(),
            memory_by_kind: ledger.memory_by_kind(),
            modules: ledger.modules(),
            collectives: causes::collectives(self)?,
            heading: format!("{} on {}", self.subject.name, self.setting()),
        })
    }

    /// The devices, the mesh and the workload, on one line.
    fn setting(&self) -> String {
        let workload = self.subject.workload.as_ref().map(|workload| format!("; {workload}")).unwrap_or_default();
        format!("{}, mesh {}{workload}", self.subject.cluster, self.program.mesh())
    }
}
