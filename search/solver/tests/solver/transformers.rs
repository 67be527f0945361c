//! The solver on problems of the shape and size that the planner poses.

use std::time::Instant;

use serde_json::Value;
use shardwright_solver::{Problem, Solution, SolveSettings, Unsolved};

use crate::generator::{Shape, transformer};

const LINE: Shape = Shape { seed: 1, layers: 32, mesh: &[8], tied: false, hub: false };
const GRID: Shape = Shape { mesh: &[4, 8], ..LINE };

fn solve(problem: &Problem, budgets: [u64; 2]) -> Solution {
    let solution = problem.solve(budgets, &SolveSettings::default()).unwrap();
    assert!((0..2).all(|kind| solution.memory[kind] <= budgets[kind]) && !solution.timed_out);
    solution
}

fn gap(solution: &Solution) -> f64 {
    1.0 - solution.lower_bound / solution.cost
}

/// The memory of each kind from the least possible, at a share of zero, to the unconstrained optimum's, at one.
fn budget_range(problem: &Problem) -> impl Fn(usize, f64) -> u64 + use<> {
    let Err(Unsolved::OverBudget { smallest }) = problem.solve([0, 0], &SolveSettings::default()) else {
        panic!("weights take memory")
    };
    let largest = solve(problem, [u64::MAX; 2]).memory;
    move |kind, share| smallest[kind] + (share * (largest[kind] - smallest[kind]) as f64) as u64
}

#[test]
fn matches_the_optima_that_highs_found() {
    let cases = [
        (Shape { layers: 2, ..LINE }, 1_028_804_822, 4.689790e-3),
        (Shape { seed: 2, layers: 8, tied: true, hub: true, ..LINE }, 752_235_246, 1.395427e-2),
        (Shape { seed: 3, tied: true, ..LINE }, 4_982_514_557, 4.062362e-2),
    ];
    for (shape, budget, optimum) in cases {
        let solution = solve(&transformer(shape), [budget, u64::MAX]);
        assert!((solution.cost / optimum - 1.0).abs() < 1e-6, "{} against {optimum}", solution.cost);
    }
}

#[test]
fn gaps_are_small_and_bounds_agree_from_tight_budgets_to_loose() {
    let ring = Shape { seed: 2, tied: true, ..GRID };
    for shape in [LINE, Shape { hub: true, layers: 126, ..LINE }, GRID, ring] {
        let problem = transformer(shape);
        let budget = budget_range(&problem);
        let solutions = [0.0, 0.04, 0.3, 1.0].map(|share| solve(&problem, [budget(0, share), u64::MAX]));
        assert!(solutions.iter().all(|solution| gap(solution) < 2e-3), "{:?}", solutions.each_ref().map(gap));
        assert!(solutions.is_sorted_by(|tighter, looser| tighter.lower_bound > looser.cost));
    }
}

#[test]
fn a_budget_for_weights_tightens_one_for_everything() {
    let problem = transformer(GRID);
    let first = budget_range(&problem)(0, 0.07);
    let alone = solve(&problem, [first, u64::MAX]);
    let second = alone.memory[1] - alone.memory[1] / 50;
    let both = solve(&problem, [first, second]);
    assert!(gap(&both) < 2e-3 && both.lower_bound > alone.cost, "{} and {}", gap(&both), both.lower_bound);
}

#[test]
fn a_hub_too_large_for_exact_tables_leaves_a_small_gap() {
    let problem = transformer(Shape { layers: 8, mesh: &[2, 4, 8], hub: true, ..LINE });
    let solution = solve(&problem, [budget_range(&problem)(0, 0.02), u64::MAX]);
    assert!(gap(&solution) < 1e-2, "{}", gap(&solution));
}

#[test]
fn neither_the_unit_of_cost_nor_sharing_of_tables_changes_the_answer() {
    fn scale(costs: &mut Value, factor: f64) {
        match costs {
            Value::Array(items) => items.iter_mut().for_each(|item| scale(item, factor)),
            _ => *costs = costs.as_f64().map(|cost| cost * factor).into(),
        }
    }
    let problem = transformer(Shape { layers: 12, tied: true, ..LINE });
    let budgets = [budget_range(&problem)(0, 0.1), u64::MAX];
    let expected = solve(&problem, budgets);
    for factor in [2.0_f64.powi(-40), 2.0_f64.powi(40)] {
        let mut file: Value = serde_json::from_str(&problem.to_json(budgets[0])).unwrap();
        for list in ["nodes", "edges"] {
            file[list].as_array_mut().unwrap().iter_mut().for_each(|item| scale(&mut item["cost"], factor));
        }
        let scaled = solve(&Problem::from_json(&file.to_string()).unwrap().0, budgets);
        assert_eq!((&scaled.choices, scaled.lower_bound / factor), (&expected.choices, expected.lower_bound));
    }
}

#[test]
fn a_past_deadline_gives_a_plan_that_fits_and_an_honest_bound() {
    let problem = transformer(GRID);
    let budgets = [budget_range(&problem)(0, 0.1), u64::MAX];
    let mut settings = SolveSettings::default();
    settings.deadline = Some(Instant::now());
    let (hurried, full) = (problem.solve(budgets, &settings).unwrap(), solve(&problem, budgets));
    assert!(hurried.timed_out && hurried.memory[0] <= budgets[0]);
    assert!(hurried.lower_bound < full.lower_bound && full.cost < hurried.cost);
}
