//! The search for the fastest sharding plan within a memory budget.

mod solver;

pub use solver::{Choice, Problem, ProblemError, Solution, SolveSettings, Unsolved};
