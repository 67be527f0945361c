//! What a target sees of a plan.

use shardwright_comm::Cluster;
use shardwright_ir::{DType, Graph, Plan};
use shardwright_passes::Program;

use crate::Target;

/// A finished plan, and what a framework must know of the request behind it.
#[derive(Clone, Debug)]
pub struct PlanView<'a> {
    /// The graph.
    pub graph: &'a Graph,
    /// The plan.
    pub plan: &'a Plan,
    /// Its program.
    pub program: &'a Program,
    /// The model's name.
    pub model: &'a str,
    /// Whether the model came as a config or a trace from Python, and not by its name.
    pub is_described: bool,
    /// The devices.
    pub cluster: &'a Cluster,
    /// The target that the search kept to.
    pub target: Target,
    /// The workload in words. A graph of the user's own has none.
    pub sizes: Option<String>,
    /// The samples in one run of the graph, if the model has a batch.
    pub batch: Option<usize>,
    /// The compute type, if the plan is a model's.
    pub dtype: Option<DType>,
}

impl PlanView<'_> {
    /// No target can carry out a pipeline.
    pub(crate) fn check_has_one_stage(&self) -> Result<(), shardwright_base::Error> {
        shardwright_base::ensure!(
            self.plan.pipelining.is_none(),
            "the plan has {} pipeline stages, which no export can express", self.plan.pipeline_stages();
            "plan again with --pp 1"
        );
        Ok(())
    }
}
