//! Plans: a layout for every value, and the steps between layouts.
//!
//! A plan holds its routes, so that the steps that were priced are the steps that run, whatever a later route finder
//! would choose. Nothing here is trusted: lowering a plan checks it against its graph.

use std::str::FromStr;
use std::sync::Arc;

use crate::{Axis, Collective, Error, GradientPlan, Graph, Layout, Mesh, Pipelining, Recompute, Training, ValueId};

/// What one step of a route does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Move {
    /// Each rank keeps a part of what it has.
    Slice,
    /// A finished value becomes a pending one: for a sum, the group's first rank keeps it and the others hold zeros.
    Defer,
    /// The ranks of each group communicate.
    #[strum(transparent)]
    Collective(Collective),
}

impl FromStr for Move {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text {
            "slice" => Ok(Self::Slice),
            "defer" => Ok(Self::Defer),
            _ => text.parse().map(Self::Collective),
        }
    }
}

/// One change of layout.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Step {
    /// What happens.
    pub kind: Move,
    /// The axes along which it happens, major first. A permute exchanges the positions on its two axes.
    pub axes: Vec<Axis>,
    /// The layout afterwards.
    pub to: Layout,
}

impl Step {
    /// A step of this kind along `axes` that ends in `to`.
    pub fn new(kind: Move, axes: Vec<Axis>, to: Layout) -> Self {
        Self { kind, axes, to }
    }
}

/// The way from one layout of a value to another. With no steps, the two are the same.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Route {
    /// The layout at the start.
    pub from: Layout,
    /// The steps, in order.
    pub steps: Vec<Step>,
}

impl Route {
    /// A route with these steps.
    pub fn new(from: Layout, steps: Vec<Step>) -> Self {
        Self { from, steps }
    }

    /// The layout at the end.
    pub fn to(&self) -> &Layout {
        self.steps.last().map_or(&self.from, |step| &step.to)
    }

    /// Each step, with the layout before it.
    pub fn hops(&self) -> impl Iterator<Item = (&Layout, &Step)> {
        [&self.from].into_iter().chain(self.steps.iter().map(|step| &step.to)).zip(&self.steps)
    }
}

/// How one node runs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct NodePlan {
    /// For each operand, the route from the layout that it is held in to the one that the op reads. A rank can take
    /// any slice of an input, so the route of an input may start from any layout with nothing pending.
    pub operands: Vec<Route>,
    /// From the layout that the op produces, or a parameter is stored in, to the one that the value is held in. This
    /// conversion runs once for all users.
    pub result: Route,
    /// How its gradient flows, if the plan trains and the loss depends on a weight through this node.
    pub gradient: Option<GradientPlan>,
    /// What its layer computes again in the backward pass. All ops of a layer must agree.
    pub recompute: Recompute,
}

impl NodePlan {
    /// A node's plan with these routes.
    pub fn new(operands: Vec<Route>, result: Route) -> Self {
        Self { operands, result, gradient: None, recompute: Recompute::None }
    }

    /// The layout that a weight or state is stored in between runs. At ZeRO stage 3 it is finer than the one that ops
    /// read.
    pub fn stored(&self) -> &Layout {
        let zero = self.gradient.as_ref().and_then(|gradient| gradient.zero.as_ref());
        zero.filter(|zero| zero.stage == 3).map_or(&self.result.from, |zero| &zero.gather.from)
    }
}

/// Nodes that run on one mesh.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stage {
    /// The device of the mesh's first position. The stage uses this and the following ones.
    pub first_device: usize,
    /// The mesh.
    pub mesh: Mesh,
    /// A plan for each node, in the graph's order. Nodes of repeated layers share theirs.
    pub nodes: Vec<Arc<NodePlan>>,
    /// For each output, the route from the layout that it is held in to the one that it is returned in.
    pub outputs: Vec<Route>,
}

/// How a graph is split across devices.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plan {
    /// One entry, with the mesh and the layouts. All pipeline stages share it.
    pub stages: Vec<Stage>,
    /// Set if the graph is cut into pipeline stages.
    pub pipelining: Option<Pipelining>,
    /// Set if a step trains the graph's weights. Its first output is then the loss.
    pub training: Option<Training>,
}

impl Plan {
    /// A plan with one stage, on all ranks of a mesh.
    pub fn new(mesh: Mesh, nodes: Vec<Arc<NodePlan>>, outputs: Vec<Route>) -> Self {
        Self { stages: vec![Stage { first_device: 0, mesh, nodes, outputs }], pipelining: None, training: None }
    }

    /// The mesh of each pipeline stage.
    pub fn mesh(&self) -> &Mesh {
        &self.stages[0].mesh
    }

    /// How one node runs. Panics if the value belongs to a larger graph.
    pub fn node(&self, value: ValueId) -> &NodePlan {
        &self.stages[0].nodes[value.index()]
    }

    /// The number of pipeline stages, which is 1 without a pipeline.
    pub fn pipeline_stages(&self) -> usize {
        self.pipelining.as_ref().map_or(1, |pipelining| pipelining.stages)
    }

    /// Whether a pipeline stage holds a weight or a state.
    #[doc(hidden)]
    pub fn stage_holds(&self, stage: usize, graph: &Graph, source: ValueId) -> bool {
        self.pipelining.as_ref().is_none_or(|pipelining| {
            pipelining.readers(graph, source).iter().any(|&chunk| pipelining.stage_of_chunk(chunk) == stage)
        })
    }
}
