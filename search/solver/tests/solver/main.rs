//! The solver's edge cases, and what it says about bad input.

mod generator;
mod transformers;

use shardwright_solver::{Choice, Problem, Solution, SolveSettings, Unsolved};

const NO_BUDGET: [u64; 2] = [u64::MAX; 2];

fn problem(nodes: &[&[(f64, [u64; 2])]]) -> Problem {
    let mut problem = Problem::new();
    for node in nodes {
        problem.add_node(node.iter().map(|&(cost, memory)| Choice { cost, memory }).collect());
    }
    problem
}

fn solve(problem: &Problem, budgets: [u64; 2]) -> Result<Solution, Unsolved> {
    problem.solve(budgets, &SolveSettings::default())
}

#[test]
fn an_empty_problem_costs_nothing() {
    let solution = solve(&Problem::new(), [0, 0]).unwrap();
    assert_eq!((solution.choices, solution.cost, solution.lower_bound, solution.memory), (vec![], 0.0, 0.0, [0, 0]));
}

#[test]
fn a_node_with_no_options_forbids_everything() {
    let mut problem = problem(&[&[(1.0, [0, 0])], &[]]);
    problem.add_edge(0, 1, [].into()).unwrap();
    assert_eq!(solve(&problem, NO_BUDGET), Err(Unsolved::Forbidden));
}

#[test]
fn ties_go_to_less_memory_and_then_to_the_lower_index() {
    let problem = problem(&[&[(1.0, [9, 0]), (1.0, [5, 1]), (1.0, [5, 0]), (1.0, [5, 0]), (2.0, [0, 0])]]);
    assert_eq!(solve(&problem, NO_BUDGET).unwrap().choices, [2]);
    assert_eq!(solve(&problem, [8, 8]).unwrap().choices, [2]);
}

#[test]
fn the_smallest_memory_respects_forbidden_pairs() {
    let node: &[_] = &[(0.0, [10, 1]), (0.0, [1, 4])];
    let mut problem = problem(&[node, node]);
    problem.add_edge(0, 1, [0.0, 0.0, 0.0, f64::INFINITY].into()).unwrap();
    assert_eq!(solve(&problem, [10, u64::MAX]), Err(Unsolved::OverBudget { smallest: [11, 2] }));
}

#[test]
fn two_budgets_that_each_fit_may_not_fit_together() {
    let node: &[_] = &[(1.0, [2, 0]), (1.0, [0, 2])];
    let problem = problem(&[node; 101]);
    assert_eq!(solve(&problem, [101, 101]), Err(Unsolved::OverBudget { smallest: [0, 0] }));
    assert_eq!(solve(&problem, [100, 102]).unwrap().memory, [100, 102]);
}

#[test]
fn two_budgets_that_both_bind_mix_three_options_along_a_chain() {
    let node: &[_] = &[(0.0, [7, 5]), (2.0, [0, 5]), (3.0, [7, 0])];
    let mut problem = problem(&[node; 200]);
    for to in 1..200 {
        problem.add_edge(to - 1, to, [0.0, 1.0, 1.0, 1.0, 0.0, 1.0, 1.0, 1.0, 0.0].into()).unwrap();
    }
    // 41 nodes must take the second option and 61 the third, and three runs meet in two places.
    let solution = solve(&problem, [7 * 160 - 3, 5 * 140 - 2]).unwrap();
    assert_eq!(solution.cost, 41.0 * 2.0 + 61.0 * 3.0 + 2.0);
    // The best prices alone prove what it would cost if nodes could take fractions of options.
    assert!(solution.lower_bound >= 283.0 / 7.0 * 2.0 + 302.0 / 5.0 * 3.0 - 1e-6, "{}", solution.lower_bound);
}

#[test]
fn a_budget_is_exact_to_the_byte_at_a_petabyte() {
    const PETABYTE: u64 = 1 << 50;
    let problem = problem(&[&[(0.0, [PETABYTE, 0]), (1e3, [0, 0])], &[(0.0, [1, 0]), (1e-3, [0, 0])]]);
    let choices = |budget| solve(&problem, [budget, u64::MAX]).unwrap().choices;
    assert_eq!([PETABYTE + 1, PETABYTE, PETABYTE - 1].map(choices), [[0, 0], [0, 1], [1, 0]]);
}

#[test]
fn memory_that_overflows_does_not_wrap_into_the_budget() {
    let node: &[_] = &[(0.0, [1 << 63, 0]), (1.0, [1, 0])];
    assert_eq!(solve(&problem(&[node; 4]), [100, u64::MAX]).unwrap().cost, 4.0);
    let huge = problem(&[&node[..1]; 4]);
    assert_eq!(solve(&huge, [100, u64::MAX]), Err(Unsolved::OverBudget { smallest: [u64::MAX, 0] }));
}

#[test]
fn bad_nodes_and_edges_are_named() {
    let mut problem = problem(&[&[(0.0, [0, 0])], &[(0.0, [0, 0])], &[(0.0, [0, 0]), (f64::NAN, [0, 0])]]);
    let mut edge = |from, to, cost: &[f64]| problem.add_edge(from, to, cost.into()).unwrap_err().to_string();
    assert_eq!(edge(0, 2, &[0.0]), "nodes 0 and 2 have 1 x 2 pairs of options, but there are 1 costs");
    assert_eq!(edge(0, 1, &[f64::NAN]), "the cost NaN is not between 0 and 1e100");
    assert_eq!(edge(0, 1, &[f64::NEG_INFINITY]), "the cost -inf is not between 0 and 1e100");
    assert_eq!(solve(&problem, NO_BUDGET).unwrap_err().to_string(), "node 2: the cost NaN is not between 0 and 1e100");
}

const FILE: &str = r#"{"optimum": 7, "budget": 12,
    "nodes": [{"name": "a", "cost": [0, 1], "memory": [8, 4]}, {"cost": [0, 2, null], "memory": [8, 4, 0]}],
    "edges": [{"from": 0, "to": 1, "cost": [[0, 3, 0], [null, 1, 0]]}]}"#;

#[test]
fn a_file_is_solved_whatever_it_claims_the_optimum_is() {
    let (problem, budget) = Problem::from_json(FILE).unwrap();
    let solution = solve(&problem, [budget, u64::MAX]).unwrap();
    assert_eq!((solution.choices, solution.cost, solution.memory), (vec![1, 1], 4.0, [8, 0]));
    assert_eq!(Problem::from_json(&FILE.replace(r#""budget": 12,"#, "")).unwrap().1, u64::MAX);
}

#[test]
fn bad_files_say_what_is_wrong() {
    let nested = "[".repeat(100_000);
    let faults = [
        ("[0, 3, 0]", "[0, 3]", "edge 0: row 0 has 2 costs, but node 1 has 3 options"),
        ("[0, 3, 0], [null, 1, 0]", "[0, 3], [0, null, 1, 0]", "edge 0: row 0 has 2 costs"),
        ("[0, 3, 0], ", "", "edge 0: `cost` has 1 rows, but node 0 has 2 options"),
        (r#""to": 1"#, r#""to": 18446744073709551615"#, "edge 0: there is no node 18446744073709551615"),
        (r#""to": 1"#, r#""to": 0"#, "edge 0: an edge joins node 0 to itself"),
        (r#""to": 1"#, r#""to": -1"#, "invalid value: integer `-1`"),
        ("[0, 3, 0]", "[0, -3, 0]", "edge 0: the cost -3.0 is not between 0 and 1e100"),
        ("[0, 2, null]", "[0, 1e300, null]", "node 1: the cost 1e300 is not between 0 and 1e100"),
        ("[0, 2, null]", "[0, 1e999, null]", "number out of range at line 2"),
        ("[0, 2, null]", "[0, NaN, null]", "expected value at line 2"),
        ("[8, 4]", "[8]", "node 0: `cost` has 2 entries, but `memory` has 1"),
        ("[8, 4]", "[8, 4.5]", "expected u64"),
        ("[8, 4]", "[8, 18446744073709551615]", "the nodes' memory adds up to 2^64 or more"),
        (r#"[0, 1], "memory": [8, 4]"#, r#"[], "memory": []"#, "node 0: it has no options"),
        ("12", "-12", "expected u64"),
        (r#""from": 0, "#, "", "missing field `from`"),
        (r#""budget""#, r#""budgte""#, "unknown field `budgte`"),
        ("7", &nested, "not a problem file"),
        (FILE, "", "not a problem file: EOF"),
    ];
    for (good, bad, expected) in faults {
        let error = Problem::from_json(&FILE.replace(good, bad)).unwrap_err().to_string();
        assert!(error.contains(expected), "`{error}` lacks `{expected}`");
    }
}
