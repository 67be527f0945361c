//! What a caller asks of a search, and what it gets back.

use std::time::Instant;

use crate::problem::ProblemError;

/// When to stop early.
#[non_exhaustive]
#[derive(Clone, Debug, Default)]
pub struct SolveSettings {
    /// From then on, return as soon as there is an assignment that fits.
    pub deadline: Option<Instant>,
    /// Give up with [`Unsolved::Cutoff`] once nothing can cost less than this.
    pub cutoff: Option<f64>,
    /// Settle for an assignment whose cost is within this share of the bound.
    pub tolerance: f64,
    /// Run no beam wider than this. With 0, the result is the best that prices alone find.
    pub widest: Option<usize>,
}

/// An assignment that fits the budgets.
#[non_exhaustive]
#[derive(Clone, Debug, PartialEq)]
pub struct Solution {
    /// The option that each node takes.
    pub choices: Vec<usize>,
    /// The sum over nodes and edges.
    pub cost: f64,
    /// Nothing that fits costs less. Equal to `cost` when that is proven optimal.
    pub lower_bound: f64,
    /// The memory of each kind that the choices take.
    pub memory: [u64; 2],
    /// Whether the deadline cut the search short.
    pub timed_out: bool,
}

/// Why there is no [`Solution`].
#[non_exhaustive]
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Unsolved {
    /// No assignment has a finite cost.
    #[error("every assignment takes a forbidden option or pair")]
    Forbidden,
    /// No allowed assignment fits the budgets.
    #[error("no assignment fits the memory budget")]
    OverBudget {
        /// The least memory of each kind, taken alone, so both may be within budgets that cannot be met together.
        /// A lower bound if the graph is too dense for exact tables.
        smallest: [u64; 2],
    },
    /// Nothing costs less than [`SolveSettings::cutoff`].
    #[error("no assignment costs less than {lower_bound}")]
    Cutoff {
        /// At least the cutoff.
        lower_bound: f64,
    },
    /// The search found nothing, but did not prove that nothing fits. It takes two tight budgets or a dense graph.
    #[error("found no assignment that fits, though one may exist")]
    NotFound {
        /// Nothing that fits costs less.
        lower_bound: f64,
    },
    /// A node has a cost that is negative, NaN or too large.
    #[error(transparent)]
    Invalid(ProblemError),
}
