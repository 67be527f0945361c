//! A plan as a program: lowered as it is for inference, and taken through the passes for training.

use shardwright_comm::Cluster;
use shardwright_ir::{Error, Graph, Plan};

use crate::lower::Lowering;
use crate::train::{Pass, Pipeline};
use crate::{Program, arena};

impl Program {
    /// Checks a plan against its graph, and makes its program for the cluster's kind of device. A plan that trains goes
    /// through every [`Pass`].
    pub fn new(graph: &Graph, plan: &Plan, cluster: &Cluster) -> Result<Self, Error> {
        if plan.training.is_some() {
            return Pipeline::through(Pass::GradientMerge, graph, plan, cluster)?.finish();
        }
        let mut lowering = Lowering::new(graph, plan, cluster)?;
        graph.values().for_each(|value| lowering.node(value));
        lowering.outputs();
        let mut program = lowering.program;
        program.memory = arena::place(&mut program)?;
        Ok(program)
    }
}
