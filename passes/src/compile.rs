//! A plan as a program: lowered as it is for inference, and taken through the passes for training.

use shardwright_comm::Cluster;
use shardwright_ir::{Error, Graph, Plan};

use crate::lower::Lowering;
use crate::train::{Pass, Pipeline};
use crate::{Program, arena, stages};

impl Program {
    /// Checks a plan against its graph, and makes its program for the cluster's kind of device. A plan that trains goes
    /// through every [`Pass`].
    pub fn new(graph: &Graph, plan: &Plan, cluster: &Cluster) -> Result<Self, Error> {
        Self::after(Pass::GradientMerge, graph, plan, cluster)
    }

    /// As [`new`](Self::new), but a plan that trains goes only through the passes up to `last`.
    #[doc(hidden)]
    pub fn after(last: Pass, graph: &Graph, plan: &Plan, cluster: &Cluster) -> Result<Self, Error> {
        if let Some(pipelining) = &plan.pipelining {
            return stages::lower(graph, plan, pipelining, cluster, last);
        }
        if plan.training.is_some() {
            return Pipeline::through(last, graph, plan, cluster)?.finish();
        }
        let mut program = Lowering::new(graph, plan, cluster)?.forward();
        program.memory = arena::place(&mut program)?;
        Ok(program)
    }
}
