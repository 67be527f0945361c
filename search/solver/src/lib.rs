//! Picks one option for each node of a graph, at the least cost, within two memory budgets.
//!
//! The solver knows nothing of tensors or devices. Its stages, in order:
//!
//! 1. `reduce` and `hubs` drop options that cannot win, and give equal nodes and edges one identity.
//! 2. `order` and `schedule` plan a bucket elimination in which repeated layers share their steps.
//! 3. `pass` runs that plan, through `kernel`, on cost plus priced memory.
//! 4. `prices` finds the prices that give the highest lower bound.
//! 5. `beam` closes the gap, going through the nodes as `walk` says and trying the options that `moves` lists.
//!
//! `solve` drives them. Nothing depends on a hash map's order, on the vector width or, without a deadline, on time.
//!
//! Beside it stand two small tools of the search: `transfer` solves one layer for every pair of boundary layouts, and
//! `linear` finds Lagrange multipliers.
//!
//! This crate is internal. Its items are promised only as `shardwright-search` exports them.

mod beam;
mod hubs;
mod json;
mod kernel;
mod linear;
mod moves;
mod order;
mod pass;
mod prices;
mod problem;
mod reduce;
mod schedule;
mod solution;
mod solve;
#[cfg(test)]
mod tests;
mod transfer;
mod walk;

pub use linear::{LinearProgram, LinearSolution};
pub use problem::{Choice, Problem, ProblemError};
pub use solution::{Solution, SolveSettings, Unsolved};
pub use transfer::{Transfer, TransferTable};
