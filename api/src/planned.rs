//! A plan, with all that it was made for.

use shardwright_comm::{Cluster, format_bytes};
use shardwright_exec::Session;
use shardwright_ir::{Graph, Phase, Pin, Plan, Weights};
use shardwright_passes::Program;

use crate::workload::Workload;
use crate::{Error, ErrorKind, HintReport, Hints, RecipeReport, machine};

/// What is being planned.
#[derive(Clone, Debug)]
pub(crate) struct Subject {
    pub(crate) name: String,
    /// Absent for a graph of the user's own.
    pub(crate) workload: Option<Workload>,
    pub(crate) cluster: Cluster,
    pub(crate) phases: Vec<Phase>,
    /// Bytes for everything on a rank, and for its weights alone.
    pub(crate) memory: u64,
    pub(crate) param_memory: Option<u64>,
}

/// What the search learnt beside the plan.
#[derive(Clone, Debug)]
pub(crate) struct Verdict {
    pub(crate) objective: f64,
    pub(crate) lower_bound: f64,
    pub(crate) timed_out: bool,
    /// The recipe that it was held to.
    pub(crate) recipe: Option<String>,
    pub(crate) recipes: Vec<RecipeReport>,
    /// The hints that it was held to, and what became of each.
    pub(crate) hints: Hints,
    pub(crate) outcomes: Vec<HintReport>,
}

/// A checked plan that fits its budgets, with its graph and its program.
#[derive(Clone, Debug)]
pub struct Planned {
    pub(crate) graph: Graph,
    pub(crate) subject: Subject,
    pub(crate) plan: Plan,
    /// The pins that the plan was held to, on its own mesh.
    pub(crate) pins: Vec<Pin>,
    pub(crate) program: Program,
    pub(crate) verdict: Verdict,
}

impl Planned {
    /// The graph.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The plan.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Starts the plan's ranks on this machine, each with its own slices of the weights.
    pub fn session(&self, weights: &dyn Weights) -> Result<Session, Error> {
        start(&self.program, weights)
    }
}

/// Refuses ranks that would not fit this machine together, which would otherwise be killed with no word of why.
pub(crate) fn start(program: &Program, weights: &dyn Weights) -> Result<Session, Error> {
    let (ranks, each, available) = (program.mesh().ranks(), program.memory().peak, machine::memory());
    if program.is_for_cpu() && each.saturating_mul(ranks as u64) > available {
        let (each, available) = (format_bytes(each), format_bytes(available));
        let cause = format!("{ranks} x {each} of ranks do not fit this machine's {available}");
        return Err(Error::new(ErrorKind::NoFit, cause).help("use a smaller model, or a lower --memory"));
    }
    Ok(Session::new(program, weights)?)
}
