//! Random problems against brute force. They are here, not in `tests/`, because only lowered limits make a problem
//! small enough to enumerate need bounded tables or overflow the beam.

use std::sync::Arc;
use std::time::Instant;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::reduce::Reduced;
use crate::schedule::Schedule;
use crate::solve::Limits;
use crate::{Choice, Problem, Solution, SolveSettings, Unsolved};

const CRAMPED: Limits = Limits { table: 4, width: 1, work: 0, work_per_visit: 0 };

#[derive(Clone, Debug)]
struct Case {
    problem: Problem,
    budgets: [u64; 2],
}

/// Whole numbers times a power of two add up exactly, so the checks need no tolerance.
fn cost() -> impl Strategy<Value = f64> {
    prop_oneof![3 => Just(0.0), 6 => (0..4).prop_map(f64::from), 10 => (0..200).prop_map(f64::from), 1 => Just(f64::INFINITY)]
}

fn node() -> impl Strategy<Value = Vec<(f64, [u64; 2])>> {
    let weighty = vec((cost(), [0..40_u64, 0..12_u64]), 1..=4);
    prop_oneof![3 => weighty, 1 => vec((cost(), Just([3, 1])), 1..=4)]
}

fn pairs(nodes: usize) -> impl Strategy<Value = Vec<(usize, usize)>> {
    let ring: Vec<_> = (0..nodes).map(|node| (node, (node + 1) % nodes)).collect();
    let hub: Vec<_> = (1..nodes).flat_map(|node| [(0, node), (node, node - 1)]).collect();
    let dense: Vec<_> = (0..nodes).flat_map(|to| (0..to).map(move |from| (from, to))).collect();
    // Few random edges leave the graph disconnected, and many make parallel ones.
    let random = vec((0..nodes, 0..nodes), 0..3 * nodes);
    prop_oneof![1 => Just(ring), 1 => Just(hub), 1 => Just(dense), 2 => random]
}

/// Nodes and edges are drawn from small pools, so that twins and shared steps are common.
fn case() -> impl Strategy<Value = Case> {
    let graph = (1..=7_usize).prop_flat_map(|nodes| (vec(0..7_usize, nodes), pairs(nodes)));
    let pools = (vec(node(), 1..=7), vec(vec(cost(), 16), 1..=5));
    let budget = || proptest::option::weighted(0.7, -0.05..0.9);
    let unit = prop_oneof![Just(1.0), Just(2.0_f64.powi(-30)), Just(2.0_f64.powi(30))];
    (graph, pools, [budget(), budget()], unit).prop_map(|((picks, pairs), (nodes, tables), shares, unit)| {
        let choice = |&(cost, memory): &(f64, [u64; 2])| Choice { cost: cost * unit, memory };
        let nodes: Vec<Arc<[Choice]>> = nodes.iter().map(|node| node.iter().map(choice).collect()).collect();
        let mut problem = Problem::new();
        for pick in picks {
            problem.add_node(nodes[pick % nodes.len()].clone());
        }
        for (index, (from, to)) in pairs.into_iter().filter(|(from, to)| from != to).enumerate() {
            let size = problem.nodes[from].len() * problem.nodes[to].len();
            let table = tables[index % tables.len()][..size].iter().map(|cost| cost * unit).collect();
            problem.add_edge(from, to, table).unwrap();
        }
        let budgets = [0, 1].map(|kind| {
            let sizes = || problem.nodes.iter().map(|node| node.iter().map(|choice| choice.memory[kind]));
            let least = sizes().filter_map(Iterator::min).sum::<u64>() as f64;
            let most = sizes().filter_map(Iterator::max).sum::<u64>() as f64;
            shares[kind].map_or(u64::MAX, |share: f64| (least + share * (most - least)).round() as u64)
        });
        Case { problem, budgets }
    })
}

fn evaluate(problem: &Problem, options: &[usize]) -> (f64, [u64; 2]) {
    let chosen = || problem.nodes.iter().zip(options).map(|(node, &option)| node[option]);
    let edges = problem.edges.iter().map(|e| e.cost[options[e.from] * problem.nodes[e.to].len() + options[e.to]]);
    let cost = chosen().map(|choice| choice.cost).chain(edges).sum();
    (cost, [0, 1].map(|kind| chosen().map(|choice| choice.memory[kind]).sum()))
}

/// The cost and memory of every allowed assignment.
fn enumerate(problem: &Problem) -> Vec<(f64, [u64; 2])> {
    let mut options = vec![0; problem.nodes.len()];
    let mut all = vec![evaluate(problem, &options)];
    while let Some(carry) = (0..options.len()).find(|&node| options[node] + 1 < problem.nodes[node].len()) {
        options[carry] += 1;
        options[..carry].fill(0);
        all.push(evaluate(problem, &options));
    }
    all.retain(|(cost, _)| cost.is_finite());
    all
}

impl Case {
    fn fits(&self, memory: [u64; 2]) -> bool {
        memory[0] <= self.budgets[0] && memory[1] <= self.budgets[1]
    }

    /// Infinite if nothing fits.
    fn optimum(&self) -> f64 {
        let fitting = enumerate(&self.problem).into_iter().filter(|&(_, memory)| self.fits(memory));
        fitting.map(|(cost, _)| cost).fold(f64::INFINITY, f64::min)
    }

    fn smallest(&self) -> Option<[u64; 2]> {
        let sizes = enumerate(&self.problem).into_iter().map(|(_, memory)| memory);
        sizes.reduce(|least, memory| [least[0].min(memory[0]), least[1].min(memory[1])])
    }

    /// Solves, and checks all that must hold of any answer, however limited the search.
    fn check(&self, settings: &SolveSettings, limits: Limits) -> Result<Solution, Unsolved> {
        let result = self.problem.solve_within(self.budgets, settings, limits);
        let optimum = self.optimum();
        match &result {
            Ok(solution) => {
                assert_eq!(evaluate(&self.problem, &solution.choices), (solution.cost, solution.memory));
                assert!(solution.cost.is_finite() && self.fits(solution.memory), "{solution:?}");
                assert!(solution.lower_bound <= optimum, "{solution:?} against {optimum}");
            }
            Err(Unsolved::Forbidden) => assert_eq!(self.smallest(), None),
            Err(Unsolved::OverBudget { smallest }) => {
                assert_eq!(optimum, f64::INFINITY);
                assert!(self.smallest().is_none_or(|least| smallest[0] <= least[0] && smallest[1] <= least[1]));
            }
            Err(Unsolved::Cutoff { lower_bound }) => {
                assert!(settings.cutoff.unwrap() <= *lower_bound && *lower_bound <= optimum);
            }
            Err(Unsolved::NotFound { lower_bound }) => assert!(*lower_bound <= optimum),
            Err(Unsolved::Invalid(error)) => panic!("{error}"),
        }
        result
    }

    fn check_optimal(&self, limits: Limits) -> Result<Solution, Unsolved> {
        let result = self.check(&SolveSettings::default(), limits);
        match &result {
            Ok(solution) => assert_eq!((solution.cost, solution.lower_bound), (self.optimum(), self.optimum())),
            Err(error) => assert!(matches!(error, Unsolved::Forbidden | Unsolved::OverBudget { .. }), "{error:?}"),
        }
        result
    }
}

/// A ring of residual blocks, each with a weight. No two edges share an `Arc`, as in a file.
fn residual_ring(blocks: usize) -> Problem {
    let mut problem = Problem::new();
    for role in (0..blocks).flat_map(|_| 0..4) {
        let choice = |option| Choice { cost: role as f64, memory: [if role == 3 { option } else { 0 }, 0] };
        problem.add_node((0..3).map(choice).collect());
    }
    for start in (0..blocks).map(|block| 4 * block) {
        for (from, to) in [(0, 1), (1, 2), (3, 2), (2, 4), (0, 4)] {
            let table = (0..9).map(|entry| (entry * (from + to) % 7) as f64).collect();
            problem.add_edge(start + from, (start + to) % (4 * blocks), table).unwrap();
        }
    }
    problem
}

#[test]
fn repeated_layers_share_their_steps() {
    let steps = |blocks| Schedule::new(&Reduced::new(&residual_ring(blocks)).unwrap(), 1 << 10).steps.len();
    // Halving the ring takes one more step each time.
    assert_eq!(steps(256), steps(16) + 4);
}

#[test]
fn tables_stay_within_the_cap() {
    let mut dense = Problem::new();
    for to in 0..40 {
        dense.add_node([Choice { cost: 0.0, memory: [0; 2] }; 3].into());
        (0..to)
            .for_each(|from| dense.add_edge(from, to, [1.0, 2.0, 3.0, 3.0, 1.0, 2.0, 2.0, 3.0, 1.0].into()).unwrap());
    }
    let schedule = Schedule::new(&Reduced::new(&dense).unwrap(), 1000);
    let sizes = || schedule.steps.iter().map(|step| step.shape.iter().product::<usize>());
    assert!(schedule.is_bounded() && sizes().all(|size| size <= 1000));
    assert!(sizes().sum::<usize>() <= 8 * 1000 + 4 * 9);
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn finds_and_proves_the_optimum(case in case()) {
        if let Err(error) = case.check_optimal(Limits::DEFAULT) {
            let expected = case.smallest().map_or(Unsolved::Forbidden, |smallest| Unsolved::OverBudget { smallest });
            assert_eq!(error, expected);
        }
    }

    #[test]
    fn a_wide_beam_makes_up_for_bounded_tables(case in case(), table in 0..20_usize) {
        let _ = case.check_optimal(Limits { table, ..Limits::DEFAULT });
    }

    #[test]
    fn a_narrow_beam_keeps_its_bound_honest(case in case(), table in 0..64_usize, width in 1..4_usize) {
        let _ = case.check(&SolveSettings::default(), Limits { table, width, ..CRAMPED });
    }

    #[test]
    fn one_budget_always_gets_an_answer_even_past_the_deadline(mut case in case(), kind in 0..2_usize) {
        case.budgets[kind] = u64::MAX;
        let settings = SolveSettings { deadline: Some(Instant::now()), ..SolveSettings::default() };
        match case.check(&settings, Limits::DEFAULT) {
            Ok(solution) => assert_eq!(solution.timed_out, solution.lower_bound < solution.cost),
            Err(_) => assert_eq!(case.optimum(), f64::INFINITY),
        }
    }

    #[test]
    fn gives_up_exactly_when_the_cutoff_cannot_be_beaten(case in case(), factor in 0.8..1.2) {
        let optimum = case.optimum();
        let settings = SolveSettings { cutoff: Some(optimum * factor), ..SolveSettings::default() };
        match case.check(&settings, Limits::DEFAULT) {
            Ok(solution) => assert!(solution.cost == optimum && optimum < optimum * factor),
            Err(Unsolved::Cutoff { .. }) => assert!(optimum >= optimum * factor),
            Err(_) => assert_eq!(optimum, f64::INFINITY),
        }
    }

    #[test]
    fn without_a_budget_ties_go_to_less_memory(mut case in case()) {
        case.budgets = [u64::MAX; 2];
        if let Ok(solution) = case.check_optimal(Limits::DEFAULT) {
            let tied = enumerate(&case.problem).into_iter().filter(|&(cost, _)| cost == solution.cost);
            assert_eq!(tied.map(|(_, memory)| memory[0]).min(), Some(solution.memory[0]));
        }
    }

    #[test]
    fn costs_and_sizes_may_span_twelve_orders_of_magnitude(mut case in case(), share in 0.0..1.0_f64) {
        let spread = |cost: f64| if cost.is_finite() { 10.0_f64.powf((cost + 1.0).ln() * 1e9 % 12.0 - 9.0) } else { cost };
        let widen = |choice: &Choice| Choice { cost: spread(choice.cost), memory: choice.memory.map(|size| size.pow(8)) };
        case.problem.nodes.iter_mut().for_each(|node| *node = node.iter().map(widen).collect());
        case.problem.edges.iter_mut().for_each(|edge| edge.cost = edge.cost.iter().copied().map(spread).collect());
        let all = enumerate(&case.problem);
        if all.is_empty() {
            return Ok(());
        }
        case.budgets = all[(share * all.len() as f64) as usize].1;

        let solution = case.problem.solve(case.budgets, &SolveSettings::default()).unwrap();
        assert!(case.fits(solution.memory) && solution.lower_bound == solution.cost);
        assert!((solution.cost / case.optimum() - 1.0).abs() < 1e-10, "{solution:?} against {}", case.optimum());
    }

    #[test]
    fn a_file_keeps_the_problem(mut case in case()) {
        case.budgets[1] = u64::MAX;
        let (problem, budget) = Problem::from_json(&case.problem.to_json(case.budgets[0])).unwrap();
        let first_kind = |problem| enumerate(problem).iter().map(|&(cost, memory)| (cost, memory[0])).collect::<Vec<_>>();
        assert_eq!((first_kind(&problem), budget), (first_kind(&case.problem), case.budgets[0]));
    }
}
