//! Every strategy of every op, and whole graphs under random plans.

use shardwright_ir::{DType, Graph, Op, ValueId};
use shardwright_rules::Rules;

use crate::dice::for_cases;
use crate::plans::{Expected, Placed, Planner, in_random_stages};
use crate::random_graph::{KINDS, RandomGraph, SPATIAL_KINDS};

/// An op, and the two nodes that come with it if it is a cross-entropy.
fn with_helpers(graph: &Graph, value: ValueId) -> Vec<ValueId> {
    let node = graph.node(value);
    [if *node.op() == Op::CrossEntropy { &node.operands()[2..] } else { &[] }, &[value]].concat()
}

fn every_strategy_is_right(meshes: &[&str], cases: u32) {
    for kind in 0..KINDS + SPATIAL_KINDS {
        for_cases(cases, |dice| {
            // The seed is the same for every kind, and the meshes and shapes should not be.
            (0..kind).for_each(|_| _ = dice.below(1));
            let (mesh, mut random_graph) = (dice.mesh(meshes), RandomGraph::new(dice));
            random_graph.terms = Some(mesh.ranks());
            random_graph.dtype = dice.pick(&[DType::F32, DType::F32, DType::F32, DType::Bf16, DType::F16]);
            let value = random_graph.op(kind);
            let sample = random_graph.sample(&[value], mesh.ranks());
            let (expected, planner) = (Expected::new(&sample), Planner::whimsical(&sample.graph, &mesh, dice));
            for value in with_helpers(&sample.graph, value) {
                for strategy in Rules::new().strategies(&sample.graph, value, &mesh).iter() {
                    expected.check(&planner.around(value, Placed::by(strategy)));
                }
            }
        });
    }
}

#[test]
fn every_strategy_on_one_axis_is_right() {
    every_strategy_is_right(&["a=2", "a=3", "a=4", "a=4", "a=6", "a=1,b=4"], 24);
}

/// Replication is one of each axis's choices, so these include the strategies that leave an axis unused.
#[test]
fn every_strategy_on_two_axes_is_right() {
    every_strategy_is_right(&["a=2,b=2", "a=2,b=3", "a=4,b=2"], 4);
}

#[test]
fn random_graphs_under_random_plans_and_stages_are_right() {
    for_cases(250, |dice| {
        let mesh = dice.mesh(&["a=1", "a=2", "a=3", "a=4", "a=2,b=2", "a=3,b=2", "a=2,b=2@0,2,1,3", "a=2,b=2,c=2"]);
        let mut random_graph = RandomGraph::new(dice);
        let values: Vec<ValueId> = (0..2 + dice.below(6)).map(|_| random_graph.op(dice.below(KINDS))).collect();
        let outputs: Vec<ValueId> = values.iter().rev().step_by(1 + dice.below(3)).copied().collect();
        let sample = random_graph.sample(&outputs, mesh.ranks());
        let (graph, mut rules) = (&sample.graph, Rules::new());
        let planner = Planner::whimsical(graph, &mesh, dice);
        let mut placed = planner.replicated();
        for value in graph.values().filter(|&value| graph.node(value).path() != "probe") {
            let (ty, own) = (graph.ty(value), &mut placed[value.index()]);
            match graph.node(value).op() {
                Op::Input | Op::State => {}
                Op::Parameter => own.held = dice.layout(ty, &mesh, None, false),
                _ => {
                    *own = Placed::by(&dice.pick(&rules.strategies(graph, value, &mesh)));
                    if dice.one_in(4) {
                        own.held = dice.layout(ty, &mesh, Some(dice.reduction()), false);
                    }
                }
            }
        }
        let expected = Expected::new(&sample);
        let plan = planner.plan(&placed);
        expected.check(&plan);
        if let Some(staged) = in_random_stages(graph, &plan, dice).filter(|_| mesh.ranks() <= 4) {
            expected.check(&staged);
        }
    });
}
