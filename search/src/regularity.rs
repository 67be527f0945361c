//! Whether a plan is one that a person could have written: the same for equal layers, and with one ZeRO stage.

use shardwright_ir::{Graph, NodePlan, Plan, Recompute, Route, ValueId};
use shardwright_space::{Demands, Layers};

use crate::jobs::wide_axes;

pub(crate) fn is_regular(graph: &Graph, layers: &Layers, plan: &Plan) -> bool {
    let node = |value: &ValueId| plan.node(*value);
    let kinds = layers.kinds(graph, &Demands::default());
    let has_equal_layers = layers.blocks.iter().zip(&kinds).all(|(layer, kind)| {
        let first = &layers.blocks[kind.first_position()];
        layer.members.iter().map(node).zip(first.members.iter().map(node)).all(|(a, b)| have_equal_layouts(a, b))
    });
    let mode = |members: &[ValueId]| members.iter().map(|member| node(member).recompute).max().unwrap_or_default();
    let mut modes: Vec<Recompute> =
        layers.blocks.iter().filter(|block| block.is_layer).map(|layer| mode(&layer.members)).collect();
    modes.dedup();
    // Each stage of a pipeline has a run of its own.
    let recomputes_in_runs = plan.pipelining.is_some() || modes.is_sorted() || modes.iter().rev().is_sorted();
    has_equal_layers && recomputes_in_runs && zero_stages(graph, plan).len() <= 1
}

/// How a layer's input gets to the layouts that it is read in is left out, since the first layer's comes from elsewhere.
fn have_equal_layouts(a: &NodePlan, b: &NodePlan) -> bool {
    let zero = |node: &NodePlan| node.gradient.as_ref().map(|gradient| (gradient.zero.clone(), gradient.regathers));
    std::ptr::eq(a, b)
        || (a.operands.iter().map(Route::to).eq(b.operands.iter().map(Route::to))
            && a.result.from == b.result.from
            && zero(a) == zero(b))
}

/// The ZeRO stages of the weights that ZeRO could split, in ascending order.
fn zero_stages(graph: &Graph, plan: &Plan) -> Vec<u8> {
    let stage = &plan.stages[0];
    let stage_of = |weight: ValueId| {
        let node = &stage.nodes[weight.index()];
        let read = &node.result.from;
        let could_be_split = || {
            wide_axes(&stage.mesh).any(|axis| !read.is_split_on(axis))
                && read.local_shape(graph.ty(weight), &[]).iter().any(|&length| length > 1)
        };
        node.gradient.as_ref()?.zero.as_ref().map(|zero| zero.stage).or_else(|| could_be_split().then_some(0))
    };
    let mut stages: Vec<u8> = graph.parameters().filter_map(stage_of).collect();
    stages.sort_unstable();
    stages.dedup();
    stages
}
