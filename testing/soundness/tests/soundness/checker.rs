//! The checker against spoilt plans: it must refuse each one, or else the plan must compute the right result.

use std::cell::Cell;
use std::sync::Arc;

use shardwright_ir::{Axis, Collective, Layout, Mesh, Move, Plan, Route, Step};
use shardwright_passes::check;
use shardwright_rules::Rules;

use crate::dice::for_cases;
use crate::plans::{Expected, Placed, Planner};
use crate::random_graph::{KINDS, RandomGraph, Sample};

/// How many plans were refused, and how many accepted.
#[derive(Default)]
struct Tally([Cell<usize>; 2]);

impl Tally {
    fn judge(&self, sample: &Sample, expected: &Expected<'_>, plan: &Plan) {
        let accepted = check(&sample.graph, plan).is_ok();
        self.0[usize::from(accepted)].update(|count| count + 1);
        if accepted {
            expected.check(plan);
        }
    }

    fn assert_both_happened(&self) {
        assert!(self.0.iter().all(|count| count.get() >= 50), "{:?}", self.0);
    }
}

#[test]
fn an_op_in_any_layouts_is_refused_or_right() {
    let tally = Tally::default();
    for_cases(250, |dice| {
        let (mesh, mut random_graph) = (dice.mesh(&["a=2", "a=3", "a=4", "a=2,b=2"]), RandomGraph::new(dice));
        random_graph.terms = Some(mesh.ranks());
        let value = random_graph.op(dice.below(KINDS));
        let sample = random_graph.sample(&[value], mesh.ranks());
        let (expected, planner) = (Expected::new(&sample), Planner::whimsical(&sample.graph, &mesh, dice));
        let (types, strategies) = (sample.graph.types(value), Rules::new().strategies(&sample.graph, value, &mesh));
        let pick = || dice.pick(&strategies);
        for _ in 0..16 {
            let [mut layouts, other] = [pick(), pick()].map(|s| [s.operands(), &[s.result().clone()]].concat());
            let (before, tensor) = (layouts.clone(), dice.below(types.len()));
            let random = dice.layout(types[tensor], &mesh, Some(dice.reduction()), false);
            match dice.below(3) {
                0 => layouts[tensor] = random,
                1 => layouts[tensor] = other[tensor].clone(),
                // The same wherever it can be, which is what a wrong rule would do.
                _ => (0..types.len())
                    .filter(|&t| random.suits(types[t], &mesh))
                    .for_each(|t| layouts[t] = random.clone()),
            }
            if layouts != before {
                let result = layouts.pop().unwrap();
                tally.judge(&sample, &expected, &planner.around(value, Placed::new(layouts, result)));
            }
        }
    });
    tally.assert_both_happened();
}

/// Every list of one or two axes or sub-axes, valid or not.
fn axis_lists(mesh: &Mesh) -> Vec<Vec<Axis>> {
    let halves = mesh.axes().flat_map(|axis| [2, 3].map(|major| axis.halves(major))).flatten();
    let axes: Vec<Axis> = mesh.axes().chain(halves.flat_map(<[_; 2]>::from)).collect();
    axes.iter().flat_map(|&a| axes.iter().map(move |&b| vec![a, b]).chain([vec![a]])).chain([vec![]]).collect()
}

#[test]
fn any_step_between_two_layouts_is_refused_or_right() {
    let tally = Tally::default();
    for_cases(600, |dice| {
        let (mesh, mut random_graph) =
            (dice.mesh(&["a=2", "a=4", "a=6", "a=2,b=2", "a=2,b=2", "a=2,b=3"]), RandomGraph::new(dice));
        random_graph.terms = Some(mesh.ranks());
        let (reduction, sizes) = (dice.reduction(), random_graph.sizes(1..=2));
        let value = random_graph.reduced(reduction, mesh.ranks(), &sizes);
        let sample = random_graph.sample(&[value], mesh.ranks());
        let (expected, planner) = (Expected::new(&sample).exactly(), Planner::whimsical(&sample.graph, &mesh, dice));
        let layout = |reduction| dice.layout(sample.graph.ty(value), &mesh, dice.pick(&[None, Some(reduction)]), false);
        let (from, to) = (layout(reduction), layout(dice.reduction()));
        let mut placed = planner.replicated();
        placed[value.index()] = Placed { held: to.clone(), ..planner.terms(value, &from) };
        let mut plan = planner.plan(&placed);
        for kind in Collective::ALL.iter().map(|&kind| Move::Collective(kind)).chain([Move::Slice, Move::Defer]) {
            for axes in axis_lists(&mesh) {
                Arc::make_mut(&mut plan.stages[0].nodes[value.index()]).result.steps =
                    vec![Step::new(kind, axes, to.clone())];
                tally.judge(&sample, &expected, &plan);
            }
        }
    });
    tally.assert_both_happened();
}

#[test]
fn a_plan_with_a_part_dropped_or_swapped_is_refused_or_right() {
    let tally = Tally::default();
    for_cases(300, |dice| {
        let (mesh, mut random_graph) = (dice.mesh(&["a=2", "a=3", "a=2,b=2"]), RandomGraph::new(dice));
        let values = [0; 3].map(|_| random_graph.op(dice.below(KINDS)));
        let sample = random_graph.sample(&values, mesh.ranks());
        let (graph, expected) = (&sample.graph, Expected::new(&sample));
        let planner = Planner::whimsical(graph, &mesh, dice);
        let mut placed = planner.replicated();
        values
            .iter()
            .for_each(|&v| placed[v.index()] = Placed::by(&dice.pick(&Rules::new().strategies(graph, v, &mesh))));
        let sound = planner.plan(&placed);
        for _ in 0..12 {
            let mut plan = sound.clone();
            let stage = &mut plan.stages[0];
            let (other, at) = (dice.pick(&stage.nodes), dice.below(stage.nodes.len()));
            let node = Arc::make_mut(&mut stage.nodes[at]);
            let mut routes: Vec<&mut Route> = node.operands.iter_mut().chain([&mut node.result]).collect();
            let route = routes.swap_remove(dice.below(routes.len()));
            match dice.below(8) {
                0 => _ = route.steps.pop(),
                1 => route.steps.reverse(),
                2 => route.from = Layout::replicated(),
                3 => *route = other.result.clone(),
                4 => _ = node.operands.pop(),
                5 => stage.nodes[at] = other,
                6 => stage.outputs[0] = other.result.clone(),
                _ => stage.mesh = dice.mesh(&["a=2", "a=4", "a=2,b=1", "a=2,b=3"]),
            }
            if plan != sound {
                tally.judge(&sample, &expected, &plan);
            }
        }
    });
    tally.assert_both_happened();
}
