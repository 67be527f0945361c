//! A plan with its program.

use shardwright_ir::Plan;
use shardwright_passes::{Memory, Program};

use super::ROUNDING;

/// A plan that fits.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Found {
    /// The plan.
    pub plan: Plan,
    /// Its program.
    pub program: Program,
    /// What its fullest rank holds in the engine that it is for.
    #[doc(hidden)]
    pub memory: Memory,
    /// What the search minimises, which is `step_seconds`.
    pub objective: f64,
    /// The predicted seconds of a step.
    pub step_seconds: f64,
    /// No plan on any of the candidates that fits the budgets has a lower objective.
    pub lower_bound: f64,
    /// Whether the deadline cut the search short.
    pub timed_out: bool,
}

impl Found {
    /// A plan that has no bound yet, and holds what its program does.
    #[doc(hidden)]
    pub fn new(plan: Plan, program: Program, step_seconds: f64) -> Self {
        let memory = program.memory();
        Self { plan, program, memory, objective: step_seconds, step_seconds, lower_bound: 0.0, timed_out: false }
    }

    /// The same plan, with a bound on all that it was chosen from. One that differs only by rounding proves it optimal.
    #[doc(hidden)]
    #[must_use]
    pub fn bounded(self, bound: f64, timed_out: bool) -> Self {
        let is_optimal = bound * (1.0 + 2.0 * ROUNDING) >= self.step_seconds;
        Self { lower_bound: if is_optimal { self.step_seconds } else { bound }, timed_out, ..self }
    }
}
