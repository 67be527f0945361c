//! A request as it stands for one graph.

use std::sync::Arc;

use shardwright_base::Error;
use shardwright_comm::Cluster;
use shardwright_ir::{Graph, Mesh, Phase, Pin, Training};
use shardwright_models::{Assumptions, Decoder};
use shardwright_search::{Candidate, LabelledInputs, Limits, Search, TrainOptions, ZeroStage};
use shardwright_targets::Target;
use shardwright_targets::torch::Sites;

use crate::pins::zero_stage_of;
use crate::request::Request;
use crate::workload::Workload;

/// What one graph is planned for. A plan file stores it.
#[derive(Clone, Debug)]
pub struct Task {
    /// The model's name.
    pub name: String,
    /// The text that the model was made from, if it cannot be opened by its name.
    pub description: Option<Arc<str>>,
    /// What a step does.
    pub workload: Workload,
    /// What is supposed of the model's storage and routing.
    pub assumptions: Assumptions,
    /// The runs of the graph that make up a step.
    pub phases: Vec<Phase>,
    /// The devices.
    pub cluster: Cluster,
    /// Bytes for everything on a rank.
    pub memory: u64,
    /// Bytes for a rank's weights alone.
    pub param_memory: Option<u64>,
    /// Set if it trains. A recipe's own ZeRO stage is filled in.
    pub train: Option<TrainOptions>,
    /// The engine that is to carry the plan out.
    pub target: Target,
    /// The inputs that have the batch and the sequence. They follow from the model, and are not stored.
    pub inputs: LabelledInputs,
}

impl Task {
    pub(crate) fn new(name: &str, workload: Workload, phases: Vec<Phase>, request: &Request) -> Self {
        let mut train = request.train.clone();
        if let Some(train) = &mut train {
            train.zero = train.zero.take().or(request.recipe.map(zero_stage_of));
        }
        Self {
            name: name.to_owned(),
            description: None,
            workload,
            assumptions: request.assumptions,
            phases,
            cluster: request.cluster.clone(),
            memory: request.memory.unwrap_or(request.usable_memory(&request.cluster)),
            param_memory: request.param_memory,
            train,
            target: request.target,
            inputs: LabelledInputs::default(),
        }
    }

    /// The same task, for this graph of a model.
    #[must_use]
    pub fn labelled_by(self, decoder: &Decoder) -> Self {
        let inputs =
            LabelledInputs { batch: decoder.batch_inputs().to_vec(), sequence: decoder.sequence_inputs().to_vec() };
        Self { inputs, ..self }
    }

    /// The sizes and the type that a model was planned for, as one line.
    pub fn sizes(&self) -> Option<String> {
        self.workload.describe(self.micro_batches())
    }

    /// The search of a graph for this task, on its own cluster or on another.
    pub fn search<'a>(&'a self, graph: &'a Graph, cluster: &'a Cluster) -> Result<Search<'a>, Error> {
        let search = match &self.train {
            Some(train) => {
                let training = Training::new(train.optimizer, self.micro_batches().unwrap_or(1));
                Search::training(graph, cluster, &self.phases, training, train.recompute)?
            }
            None => Search::new(graph, cluster, &self.phases),
        };
        let search = search.labelled(self.inputs.clone());
        if self.target != Target::Torch {
            return Ok(search);
        }
        Ok(search.restricted(Sites::for_search(graph, self.workload.batch_of_one_run(), self.train.as_ref())?))
    }

    /// Its budgets, as the limits of a search.
    pub fn limits<'a>(&self) -> Limits<'a> {
        let mut limits = Limits::default();
        limits.memory = Some(self.memory);
        limits.param_memory = self.param_memory;
        limits
    }

    /// Set if it trains.
    pub(crate) fn micro_batches(&self) -> Option<usize> {
        self.train.as_ref().and(self.phases.first()).map(|phase| phase.repeats)
    }

    pub(crate) fn zero(&self) -> Option<&ZeroStage> {
        self.train.as_ref().and_then(|train| train.zero.as_ref())
    }

    pub(crate) fn candidate(&self, mesh: &Mesh, pins: Vec<Pin>) -> Result<Candidate, Error> {
        let mut candidate = Candidate::new(mesh.clone());
        candidate.pins = pins;
        candidate.zero = self.zero().map(|zero| zero.on(mesh)).transpose()?;
        Ok(candidate)
    }
}
