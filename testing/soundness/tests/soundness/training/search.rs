//! The search for training steps, on random graphs: against brute force, and its plans against one rank.

use std::cell::Cell;

use shardwright_comm::Cluster;
use shardwright_ir::{DType, Optimizer, Phase, Recompute, Training, ValueId};
use shardwright_passes::Program;
use shardwright_search::{Candidate, Limits, Search, SearchError, ZeroPin};

use super::gradients::Confirmed;
use super::steps::random_training_case;
use crate::dice::for_cases;
use crate::random_graph::{KINDS, RandomGraph};

/// The search breaks ties by less than this.
const SLACK: f64 = 1.0 + 2e-6;
const MOST_PLANS: usize = 4000;
const MESHES: &[&str] = &["a=2", "a=2", "a=3", "a=3", "a=4", "a=4", "a=2,b=2"];

fn within(memory: u64) -> Limits<'static> {
    let mut limits = Limits::default();
    limits.memory = Some(memory);
    limits
}

#[test]
fn searched_plans_have_the_right_gradients() {
    for_cases(40, |dice| {
        let (mesh, training_case) = (dice.mesh(MESHES), random_training_case(dice, DType::F32));
        let (cluster, phases) = (Cluster::cpu(mesh.ranks(), 1 << 30).unwrap(), [Phase::new("step", vec![], 1)]);
        let (training, mode) = (Training::new(Optimizer::Sgd, 1), dice.pick(Recompute::ALL));
        let search = Search::training(&training_case.graph, &cluster, &phases, training, Some(mode)).unwrap();
        let mut candidate = [Candidate::new(mesh)];
        candidate[0].zero = dice.one_in(2).then(|| ZeroPin::new(dice.below(4) as u8, None));
        // Such small graphs are split only when memory forces it.
        let smallest = search.smallest(&candidate, &Limits::default()).unwrap().peak;
        let found = search.best(&candidate, &within(smallest)).unwrap();
        assert!(found.program.memory().peak <= smallest);
        Confirmed::new(&training_case).check(&found.plan);
    });
}

#[test]
fn no_plan_within_a_budget_beats_its_bound() {
    for_cases(40, |dice| {
        let (mesh, training_case) =
            (dice.mesh(MESHES), random_training_case(dice, dice.pick(&[DType::F32, DType::Bf16])));
        let (ranks, count) = (mesh.ranks(), 1 + dice.below(3));
        let cluster = dice.pick(&[Cluster::cpu(ranks, 1 << 30), Cluster::preset(&format!("h100:{ranks}"))]).unwrap();
        let (phases, training) = ([Phase::new("step", vec![], count)], Training::new(Optimizer::AdamW, count));
        let search = |mode| Search::training(&training_case.graph, &cluster, &phases, training, mode).unwrap();
        let (free, anywhere) = (search(None), [Candidate::new(mesh)]);
        for mode in [None, Some(dice.pick(Recompute::ALL))] {
            let (held, mut candidate) = (search(mode), anywhere.clone());
            candidate[0].zero = dice.one_in(2).then(|| ZeroPin::new(dice.below(4) as u8, None));
            let smallest = held.smallest(&candidate, &Limits::default()).unwrap().peak;
            let pinned = held.best(&candidate, &within(smallest + smallest / 4 * dice.below(3) as u64)).unwrap();
            let found = free.best(&anywhere, &within(pinned.program.memory().peak)).unwrap();
            assert!(found.lower_bound <= pinned.objective.min(found.objective) * SLACK, "{}", training_case.graph);
            assert!(found.program.memory().peak <= pinned.program.memory().peak);
        }
    });
}

#[test]
fn the_search_agrees_with_brute_force_under_any_budget() {
    let graphs = Cell::new(0);
    for_cases(150, |dice| {
        let mut random_graph = RandomGraph::new(dice);
        random_graph.trains = true;
        random_graph.dtype = dice.pick(&[DType::F32, DType::Bf16]);
        let layer = |number| random_graph.module(&format!("layers.{number}"), |layer| layer.op(dice.below(KINDS)));
        let values: Vec<ValueId> = (0..1 + dice.below(2)).map(layer).collect();
        let graph = random_graph.training_case(&values[values.len() - 1..]).graph;
        let cluster = dice.pick(&[Cluster::cpu(2, 1 << 30), Cluster::preset("h100:2")]).unwrap();
        let count = 1 + dice.below(3);
        let phases = [Phase::new("step", vec![], count)];
        let search = Search::training(&graph, &cluster, &phases, Training::new(Optimizer::AdamW, count), None).unwrap();
        let candidate = [Candidate::new("a=2".parse().unwrap())];
        let Some(plans) = search.every_plan(&candidate[0], MOST_PLANS).unwrap() else { return };
        graphs.update(|count| count + 1);

        let programs = plans.iter().map(|plan| Program::new(&graph, plan, &cluster).unwrap());
        let priced = |program: Program| (program.step_seconds(&cluster, &phases).unwrap(), program.memory().peak);
        let plans: Vec<(f64, u64)> = programs.map(priced).collect();
        let least = plans.iter().map(|&(_, peak)| peak).min().unwrap();
        assert_eq!(search.best(&candidate, &within(least - 1)).err(), Some(SearchError::NoFit));
        for memory in [u64::MAX, dice.pick(&plans).1, dice.pick(&plans).1, least] {
            let fitting = plans.iter().filter(|&&(_, peak)| peak <= memory);
            let optimum = fitting.map(|&(seconds, _)| seconds).fold(f64::INFINITY, f64::min);
            let found = search.best(&candidate, &within(memory)).unwrap_or_else(|e| panic!("{e} in {memory}\n{graph}"));
            assert!(found.step_seconds <= optimum * SLACK, "{} > {optimum} in {memory}\n{graph}", found.step_seconds);
        }
    });
    assert!(graphs.get() >= 20, "only {graphs:?} graphs were small enough");
}
