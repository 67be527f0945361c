//! Plans that are wrong in one place.

use std::sync::Arc;

use shardwright_ir::{Collective, Layout, Move, NodePlan, Recompute, Route};
use shardwright_passes::{Program, check};

use crate::Case;

/// The checker's error, once the first node that `change` accepts has been changed.
fn refusal(mut case: Case, change: impl Fn(&mut NodePlan) -> bool) -> String {
    check(&case.graph, &case.plan).unwrap();
    assert!(case.plan.stages[0].nodes.iter_mut().any(|node| change(Arc::make_mut(node))));
    let error = check(&case.graph, &case.plan).unwrap_err();
    assert_eq!(Program::new(&case.graph, &case.plan, &case.cluster).unwrap_err(), error);
    error.to_string()
}

/// The route of this node that finishes a pending sum, if it has one.
fn finishing_route(node: &mut NodePlan) -> Option<&mut Route> {
    let finishes = |route: &&mut Route| route.from.reduction().is_some() && !route.steps.is_empty();
    node.operands.iter_mut().chain([&mut node.result]).find(finishes)
}

#[test]
fn a_sum_that_is_never_finished_is_refused() {
    let drop_the_reduction = |node: &mut NodePlan| finishing_route(node).map(|route| route.steps.clear()).is_some();
    let error = refusal(Case::tensor_parallel(), drop_the_reduction);
    assert!(error.starts_with("the plan is wrong at") && error.contains("layers."), "{error}");
}

#[test]
fn the_wrong_collective_is_refused() {
    let gather = Move::Collective(Collective::AllGather);
    let swap = |node: &mut NodePlan| finishing_route(node).map(|route| route.steps[0].kind = gather).is_some();
    let error = refusal(Case::tensor_parallel(), swap);
    assert!(error.starts_with("the plan is wrong at") && error.contains("all-gather"), "{error}");
}

#[test]
fn a_split_result_that_claims_to_be_whole_is_refused() {
    let claim = |node: &mut NodePlan| {
        let is_split = node.operands.len() == 2 && !node.result.from.splits().is_empty();
        if is_split {
            node.result = Route::new(Layout::replicated(), Vec::new());
        }
        is_split
    };
    let error = refusal(Case::tensor_parallel(), claim);
    assert!(error.starts_with("the plan is wrong at") && error.contains("layers.0"), "{error}");
}

#[test]
fn a_gradient_that_is_never_reduced_is_refused() {
    let drop_the_reduction = |node: &mut NodePlan| {
        let is_weight = node.operands.is_empty();
        let reduced = node.gradient.as_mut().filter(|gradient| is_weight && !gradient.result.steps.is_empty());
        reduced.map(|gradient| gradient.result.steps.clear()).is_some()
    };
    let error = refusal(Case::data_parallel(0, Recompute::None, 1), drop_the_reduction);
    assert!(error.contains("layers.0.up"), "{error}");
}

#[test]
fn a_plan_for_another_graph_is_refused() {
    let mut case = Case::tensor_parallel();
    case.plan.stages[0].nodes.pop();
    assert!(check(&case.graph, &case.plan).unwrap_err().to_string().contains("nodes"));
}
