//! A plan, with all that it was made for.

use std::sync::Arc;

use shardwright_comm::{Cluster, format_bytes};
use shardwright_exec::{Job, Session, Trainer};
use shardwright_ir::{Graph, Mesh, Phase, Pin, Plan, Training, Weights};
use shardwright_models::ForwardShape;
use shardwright_passes::{Pass, Pipeline, Program};
use shardwright_search::{Candidate, Search};

use crate::torch::Sites;
use crate::workload::Workload;
use crate::{Error, ErrorKind, HintReport, Hints, RecipeReport, Target, TrainOptions, ZeroStage, machine};

/// What is being planned.
#[derive(Clone, Debug)]
pub(crate) struct Subject {
    pub(crate) name: String,
    /// Set if a language model generates or trains.
    pub(crate) workload: Option<Workload>,
    /// Set if a model makes one forward pass. A graph of the user's own has neither.
    pub(crate) forward: Option<ForwardShape>,
    pub(crate) cluster: Cluster,
    pub(crate) phases: Vec<Phase>,
    /// Bytes for everything on a rank, and for its weights alone.
    pub(crate) memory: u64,
    pub(crate) param_memory: Option<u64>,
    /// Set if it trains. A recipe's own ZeRO stage is filled in.
    pub(crate) train: Option<TrainOptions>,
    pub(crate) target: Target,
    /// The text that the model was made from, if it cannot be opened by its name.
    pub(crate) description: Option<Arc<str>>,
}

impl Subject {
    /// The sizes and the type that a model was planned for, as one line.
    pub(crate) fn sizes(&self) -> Option<String> {
        let micro_batches = self.train.as_ref().and(self.phases.first()).map(|phase| phase.repeats);
        let forward = || self.forward.as_ref().map(|shape| crate::forward::describe(shape, micro_batches));
        self.workload.map(|workload| workload.to_string()).or_else(forward)
    }

    pub(crate) fn zero(&self) -> Option<&ZeroStage> {
        self.train.as_ref().and_then(|train| train.zero.as_ref())
    }

    pub(crate) fn search<'a>(&'a self, graph: &'a Graph, cluster: &'a Cluster) -> Result<Search<'a>, Error> {
        let search = match &self.train {
            Some(train) => {
                let training = Training::new(train.optimizer, self.phases.first().map_or(1, |phase| phase.repeats));
                Search::training(graph, cluster, &self.phases, training, train.recompute)?
            }
            None => Search::new(graph, cluster, &self.phases),
        };
        Ok(if self.target == Target::Torch { search.restricted(Sites::for_search(graph, self)?) } else { search })
    }

    pub(crate) fn candidate(&self, mesh: &Mesh, pins: Vec<Pin>) -> Result<Candidate, Error> {
        let mut candidate = Candidate::new(mesh.clone());
        (candidate.pins, candidate.zero) = (pins, self.zero().map(|zero| zero.on(mesh)).transpose()?);
        Ok(candidate)
    }
}

/// What the search learnt beside the plan.
#[derive(Clone, Debug)]
pub(crate) struct Verdict {
    pub(crate) objective: f64,
    pub(crate) step_seconds: f64,
    pub(crate) lower_bound: f64,
    pub(crate) timed_out: bool,
    /// Under another target, the step of the plan that was found without its limits.
    pub(crate) native_step_seconds: Option<f64>,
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

    /// The program that every rank runs. It prints as text.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// The program as it stands after one pass. A plan that does not train has only [`Pass::Partition`].
    pub fn program_after(&self, pass: Pass) -> Result<Program, Error> {
        if self.plan.training.is_none() && pass == Pass::Partition {
            return Ok(self.program.clone());
        }
        Ok(Pipeline::through(pass, &self.graph, &self.plan, &self.subject.cluster)?.finish()?)
    }

    /// Starts the plan's ranks on this machine, each with its own slices of the weights.
    pub fn session(&self, weights: &dyn Weights) -> Result<Session, Error> {
        start(&self.program, weights)
    }

    /// Starts the ranks of a plan that trains, from these weights.
    pub fn trainer(&self, weights: &dyn Weights) -> Result<Trainer, Error> {
        check_room(&self.program)?;
        Ok(Trainer::new(&self.program, weights)?)
    }
}

pub(crate) fn start(program: &Program, weights: &dyn Weights) -> Result<Session, Error> {
    check_room(program)?;
    Ok(Session::new(program, weights)?)
}

/// Refuses ranks that would not fit this machine together, which would otherwise be killed with no word of why.
pub(crate) fn check_room(program: &Program) -> Result<(), Error> {
    let here = Job::current()?.map_or(program.mesh().ranks(), |job| job.local_ranks().len());
    let (ranks, each, available) = (here, program.memory().peak, machine::memory());
    if program.is_for_cpu() && each.saturating_mul(ranks as u64) > available {
        let (each, available) = (format_bytes(each), format_bytes(available));
        let cause = format!("{ranks} x {each} of ranks do not fit this machine's {available}");
        return Err(Error::new(ErrorKind::NoFit, cause).help("use a smaller model, or a lower --memory"));
    }
    Ok(())
}
