//! The checker against spoilt gradients: it must refuse each plan, or else the plan must find the right ones.

use std::cell::Cell;
use std::sync::Arc;

use shardwright_ir::{DType, GradientPlan, Layout, Plan, Reduction, Route, Zero};
use shardwright_passes::check;

use super::gradients::Confirmed;
use super::pipeline::layers;
use super::plans::Regime;
use super::steps::{random_plan, random_training_case};
use crate::dice::for_cases;
use crate::plans::Planner;

fn gradient(plan: &mut Plan, node: usize) -> &mut Option<GradientPlan> {
    &mut Arc::make_mut(&mut plan.stages[0].nodes[node]).gradient
}

#[test]
fn each_kind_of_wrong_gradient_is_refused() {
    let case = layers(1, DType::F32);
    let (graph, mesh, sound) = (&case.graph, &case.mesh, case.plan(Regime { stage: 2, ..Regime::default() }));
    let (up, planner) = (graph.find("layers.0.up").unwrap(), Planner::new(graph, mesh, |_| 1.0));
    let (linear, loss) = (graph.users(up).next().unwrap().0, graph.outputs()[0].value);
    let route = |from, to| {
        let [from, to] = [from, to].map(|text| Layout::parse(text, graph.ty(up), mesh).unwrap());
        planner.route(up, &from, &to)
    };
    let refusal = |mut plan: Plan, node: shardwright_ir::ValueId, spoil: &dyn Fn(&mut GradientPlan)| {
        assert_eq!(check(graph, &plan), Ok(()));
        spoil(gradient(&mut plan, node.index()).as_mut().unwrap());
        check(graph, &plan).unwrap_err()
    };
    let replicated = Regime::default().train(&planner, planner.plan(&planner.replicated()));
    let (mut dropped, mut inference) = (sound.clone(), sound.clone());
    (*gradient(&mut dropped, up.index()), inference.training) = (None, None);
    let pending = Layout::replicated().with_pending(Reduction::Sum, mesh.axes()).unwrap();
    let errors = [
        refusal(sound.clone(), linear, &|g| g.operands[1] = Some(route("R", "P"))),
        refusal(replicated.clone(), linear, &|g| g.operands[1] = Some(route("P", "R"))),
        refusal(sound.clone(), linear, &|g| g.operands[1] = None),
        check(graph, &dropped).unwrap_err(),
        check(graph, &inference).unwrap_err(),
        refusal(sound.clone(), up, &|g| (g.result, g.zero) = (route("P", "P"), None)),
        refusal(sound.clone(), up, &|g| g.zero = Some(Zero::new(2, route("S1", "R")))),
        refusal(sound.clone(), up, &|g| g.zero = Some(Zero::new(2, route("S0", "S1")))),
        refusal(replicated.clone(), linear, &|g| g.zero = Some(Zero::new(1, Route::new(Layout::replicated(), vec![])))),
        refusal(replicated, loss, &|g| g.result = planner.route(loss, &pending, &Layout::replicated())),
    ];
    insta::assert_snapshot!(errors.map(|error| format!("{error}\n")).concat());
}

#[test]
fn a_gradient_from_any_layout_is_refused_or_right() {
    let tally = [Cell::new(0), Cell::new(0)];
    for_cases(30, |dice| {
        let (mesh, training_case) = (dice.mesh(&["a=2", "a=4", "a=2,b=2"]), random_training_case(dice, DType::F32));
        let (graph, sound) = (&training_case.graph, random_plan(&training_case, &mesh, dice, Regime::default()));
        let (confirmed, planner) = (Confirmed::new(&training_case), Planner::whimsical(graph, &mesh, dice));
        for _ in 0..20 {
            let (mut plan, value) = (sound.clone(), dice.pick(&graph.values().collect::<Vec<_>>()));
            let Some(GradientPlan { operands, result, zero, .. }) = gradient(&mut plan, value.index()) else {
                continue;
            };
            // Each new route is sound in itself, so that only the rules of gradients can refuse it.
            let other = |value, layout: &Layout| match dice.below(3) {
                0 => dice.layout(graph.ty(value), &mesh, dice.pick(&[None, Some(Reduction::Sum)]), false),
                _ => layout
                    .with_pending(Reduction::Sum, mesh.axes().filter(|&a| !layout.is_split_on(a) && dice.one_in(2)))
                    .unwrap(),
            };
            let index = dice.below(operands.len() + 1);
            if let Some(Some(route)) = operands.get_mut(index) {
                let operand = graph.node(value).operands()[index];
                *route = planner.route(operand, &other(operand, &route.from), route.to());
            } else {
                *result = planner.route(value, &result.from, &other(value, result.to()));
                if let Some(zero) = zero.as_mut().filter(|zero| zero.gather.to() != result.to()) {
                    zero.gather = planner.route(value, result.to(), zero.gather.to());
                }
            }
            if plan != sound {
                let accepted = check(graph, &plan).is_ok();
                tally[usize::from(accepted)].update(|count| count + 1);
                if accepted {
                    confirmed.check(&plan);
                }
            }
        }
    });
    assert!(tally[0].get() >= 100 && tally[1].get() > 0, "{tally:?}");
}
