//! The search against brute force, and its plans against the reference.

use std::cell::Cell;

use shardwright_comm::{Cluster, Pricer};
use shardwright_ir::{Graph, Mesh, Op, Phase, ValueId};
use shardwright_passes::{Memory, Program};
use shardwright_rules::Rules;
use shardwright_search::{Candidate, Found, Limits, Search, SearchError};

use crate::dice::{Dice, for_cases};
use crate::plans::{Expected, Placed, Planner, cpus};
use crate::random_graph::{KINDS, RandomGraph};

/// The search breaks ties by up to a tenth of this.
const SLACK: f64 = 1.0 + 1e-6;
/// Under a tight budget, the search stops once it is this close to its bound.
const CLOSE: f64 = 1.001;
const MOST_PLANS: usize = 1500;

/// The seconds and memory of every plan, each lowered to its own program; or nothing if there are too many.
fn every_plan(graph: &Graph, mesh: &Mesh, cluster: &Cluster, phases: &[Phase]) -> Option<Vec<(f64, Memory)>> {
    let (pricer, mut rules) = (Pricer::new(cluster, mesh, phases).unwrap(), Rules::new());
    let planner = Planner::new(graph, mesh, |hop| pricer.hop(hop));
    // Each option with the user, if any, in whose layout the value is held.
    let mut options = |value: ValueId| -> Vec<(Placed, Option<(ValueId, usize)>)> {
        let stored = |layout| (Placed::new(vec![], layout), None);
        match graph.node(value).op() {
            Op::Input | Op::State => vec![stored(Default::default())],
            Op::Parameter => rules.layouts(graph.ty(value), mesh).into_iter().map(stored).collect(),
            _ => {
                let holders = || graph.users(value).filter(|_| graph.users(value).count() > 1).map(Some).chain([None]);
                let strategies = rules.strategies(graph, value, mesh);
                strategies.iter().flat_map(|s| holders().map(|holder| (Placed::by(s), holder))).collect()
            }
        }
    };
    let options: Vec<_> = graph.values().map(&mut options).collect();
    let count =
        options.iter().try_fold(1, |count, own| Some(count * own.len()).filter(|&count| count <= MOST_PLANS))?;
    let plan = |mut code: usize| {
        let digit = |count: usize| (code % count, code /= count).0;
        let chosen: Vec<_> = options.iter().map(Vec::len).map(digit).zip(&options).map(|(at, own)| &own[at]).collect();
        let place = |(own, holder): &&(Placed, Option<(ValueId, usize)>)| {
            let held = holder.map_or(&own.held, |(user, operand)| &chosen[user.index()].0.operands[operand]);
            Placed { held: held.clone(), ..own.clone() }
        };
        let program =
            Program::new(graph, &planner.plan(&chosen.iter().map(place).collect::<Vec<_>>()), cluster).unwrap();
        (program.step_seconds(cluster, phases).unwrap(), program.memory())
    };
    Some((0..count).map(plan).collect())
}

/// A graph that is large enough for splitting to pay.
fn large_graph(dice: &Dice, ops: usize) -> Graph {
    let mut random_graph = RandomGraph::new(dice);
    random_graph.scale = dice.pick(&[8, 64]);
    let mut values: Vec<ValueId> = (0..ops).map(|_| random_graph.op(dice.pick(&[3, 4, dice.below(KINDS)]))).collect();
    values.drain(..if dice.one_in(2) { ops - 1 } else { 0 });
    random_graph.graph(&values)
}

fn cluster(dice: &Dice, ranks: usize) -> Cluster {
    dice.pick(&[Cluster::cpu(ranks, 1 << 30).unwrap(), Cluster::preset(&format!("h100:{ranks}")).unwrap()])
}

fn limits(memory: u64, param_memory: Option<u64>) -> Limits<'static> {
    let mut limits = Limits::default();
    (limits.memory, limits.param_memory) = (Some(memory), param_memory);
    limits
}

/// What holds of any result: it is within its budgets, and its objective is the sum over its program.
fn assert_consistent(found: &Found, limits: &Limits<'_>, cluster: &Cluster, phases: &[Phase]) {
    let (program, memory) = (&found.program, found.program.memory());
    assert!(Some(memory.peak) <= limits.memory && memory.parameters <= limits.param_memory.unwrap_or(u64::MAX));
    let run = |phase: &Phase| program.seconds(cluster, &phase.sizes).unwrap().iter().sum::<f64>();
    let sum: f64 = phases.iter().map(|phase| phase.repeats as f64 * run(phase)).sum();
    assert!((found.objective - sum).abs() <= 1e-9 * sum && found.lower_bound <= found.objective, "{found:?}");
}

#[test]
fn the_search_agrees_with_brute_force_under_any_budget() {
    let graphs = Cell::new(0);
    for_cases(200, |dice| {
        let mesh = dice.mesh(&["a=2", "a=3", "a=4", "a=2,b=2"]);
        let (graph, cluster) = (large_graph(dice, 1 + dice.below(3)), cluster(dice, mesh.ranks()));
        let phases = [Phase::new("long", vec![], 1), Phase::new("short", vec![1], dice.below(4))];
        let Some(plans) = every_plan(&graph, &mesh, &cluster, &phases) else { return };
        graphs.update(|count| count + 1);
        let (search, candidates) = (Search::new(&graph, &cluster, &phases), [Candidate::new(mesh.clone())]);
        let (peak, weights) = (|| dice.pick(&plans).1.peak, || Some(dice.pick(&plans).1.parameters));
        let least = plans.iter().map(|plan| plan.1.peak).min().unwrap();
        for (memory, weights) in
            [(u64::MAX, None), (u64::MAX, weights()), (peak(), None), (peak(), weights()), (least, None)]
        {
            let fitting = plans.iter().filter(|p| p.1.peak <= memory && p.1.parameters <= weights.unwrap_or(u64::MAX));
            let optimum = fitting.map(|plan| plan.0).fold(f64::INFINITY, f64::min);
            let limits = limits(memory, weights);
            let objective = match search.best(&candidates, &limits) {
                Err(SearchError::NoFit) => f64::INFINITY,
                found => {
                    let found = found.unwrap();
                    assert_consistent(&found, &limits, &cluster, &phases);
                    let bound = found.lower_bound;
                    assert!(
                        bound <= optimum * SLACK,
                        "{bound} > {optimum} in {memory} on {mesh}\n{graph}{}",
                        found.program
                    );
                    found.objective
                }
            };
            assert!(
                objective <= optimum * SLACK,
                "{objective} > {optimum} in {memory}, {weights:?} on {mesh}\n{graph}"
            );
        }
    });
    assert!(graphs.get() >= 50, "only {graphs:?} graphs were small enough");
}

#[test]
fn the_smallest_plan_that_is_reported_can_be_had() {
    for_cases(150, |dice| {
        let (graph, cluster) = (large_graph(dice, 2 + dice.below(6)), cluster(dice, 4));
        let phases = [Phase::new("run", vec![], 1)];
        let candidates = ["a=4", "a=2,b=2"].map(|mesh| Candidate::new(mesh.parse().unwrap()));
        let search = Search::new(&graph, &cluster, &phases);
        let smallest = search.smallest(&candidates, &limits(1, None)).unwrap();
        for limits in [limits(smallest.peak, None), limits(smallest.peak, Some(smallest.parameters))] {
            let found = search.best(&candidates, &limits).unwrap_or_else(|e| panic!("{e}: {smallest:?}\n{graph}"));
            assert_consistent(&found, &limits, &cluster, &phases);
        }
    });
}

#[test]
fn a_bound_over_several_meshes_holds_for_each() {
    for_cases(100, |dice| {
        let (graph, cluster) = (large_graph(dice, 2 + dice.below(4)), cluster(dice, 6));
        let phases = [Phase::new("run", vec![], 1)];
        let candidates = ["a=6", "a=2", "a=2,b=3", "a=3"].map(|mesh| Candidate::new(mesh.parse().unwrap()));
        let search = Search::new(&graph, &cluster, &phases);
        let least = search.smallest(&candidates, &limits(1, None)).unwrap().peak;
        let limits = limits(least + least / 8 * dice.below(16) as u64, None);
        let all = search.best(&candidates, &limits).unwrap();
        for one in candidates.chunks(1).filter_map(|one| search.best(one, &limits).ok()) {
            assert!(all.lower_bound <= one.objective * SLACK, "{graph}");
            assert!(all.objective <= one.objective * CLOSE, "{} > {}\n{graph}", all.objective, one.objective);
        }
    });
}

#[test]
fn a_mesh_on_which_no_plan_is_found_still_counts_in_the_bound() {
    for_cases(200, |dice| {
        let (graph, cluster) = (large_graph(dice, 1 + dice.below(2)), cluster(dice, 4));
        let (phases, meshes) = ([Phase::new("run", vec![], 1)], ["a=2", "a=4"].map(|mesh| mesh.parse().unwrap()));
        let Some(plans) = every_plan(&graph, &meshes[0], &cluster, &phases) else { return };
        let (seconds, least) = plans.iter().min_by_key(|plan| plan.1.peak).unwrap();
        let found = Search::new(&graph, &cluster, &phases).best(&meshes.map(Candidate::new), &limits(least.peak, None));
        assert!(found.map_or(true, |found| found.lower_bound <= seconds * SLACK), "{graph}");
    });
}

#[test]
fn searched_plans_are_right() {
    for_cases(100, |dice| {
        let (mesh, mut random_graph) = (dice.mesh(&["a=2", "a=3", "a=4", "a=2,b=2"]), RandomGraph::new(dice));
        let values = [0; 5].map(|_| random_graph.op(dice.below(KINDS)));
        let sample = random_graph.sample(&values[2..], mesh.ranks());
        let (cluster, phases) = (cpus(&mesh), [Phase::new("run", vec![], 1)]);
        let (search, candidates) = (Search::new(&sample.graph, &cluster, &phases), [Candidate::new(mesh)]);
        // A graph this small is split only to save memory.
        let tight = limits(search.smallest(&candidates, &Limits::default()).unwrap().peak, None);
        Expected::new(&sample).check(&search.best(&candidates, &tight).unwrap().plan);
    });
}
