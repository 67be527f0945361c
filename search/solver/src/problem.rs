//! The solver's input.

use std::sync::Arc;

use hashbrown::HashSet;

/// Keeps every sum of costs, and every cost times a number of bytes, finite.
const LARGEST_COST: f64 = 1e100;

/// One option of a node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Choice {
    /// From 0 to 1e100, in any unit. Infinity forbids the option.
    pub cost: f64,
    /// What the option takes from each of the two budgets.
    pub memory: [u64; 2],
}

/// Why a file, a node or an edge makes no valid problem.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ProblemError(pub(crate) String);

#[derive(Clone, Debug)]
pub(crate) struct Edge {
    pub(crate) from: usize,
    pub(crate) to: usize,
    pub(crate) cost: Arc<[f64]>,
}

/// Nodes that each take one option, and edges that charge for pairs of options.
///
/// Pass clones of one [`Arc`] for equal nodes or edges, and their contents are read only once.
///
/// ```
/// use shardwright_solver::{Choice, Problem, SolveSettings};
///
/// let whole_or_split = [Choice { cost: 0.0, memory: [8, 8] }, Choice { cost: 1.0, memory: [4, 4] }];
/// let mut problem = Problem::new();
/// let first = problem.add_node(whole_or_split.into());
/// let second = problem.add_node(whole_or_split.into());
/// problem.add_edge(first, second, [0.0, 5.0, 0.5, 0.0].into())?;
///
/// let solution = problem.solve([12, u64::MAX], &SolveSettings::default())?;
/// assert_eq!((solution.choices, solution.cost, solution.lower_bound), (vec![1, 0], 1.5, 1.5));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Problem {
    pub(crate) nodes: Vec<Arc<[Choice]>>,
    pub(crate) edges: Vec<Edge>,
    /// Addresses of the tables found valid. `edges` keeps them alive, so none is reused.
    checked: HashSet<usize>,
}

impl Problem {
    /// A problem with no nodes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a node and returns its index. An invalid cost is reported by [`solve`](Self::solve).
    pub fn add_node(&mut self, choices: Arc<[Choice]>) -> usize {
        self.nodes.push(choices);
        self.nodes.len() - 1
    }

    /// Charges `cost[i * n + j]` when `from` takes option `i` and `to` takes option `j` of its `n`.
    /// Infinity forbids the pair. Edges between the same nodes add up.
    ///
    /// # Errors
    /// If a node does not exist, both ends are one node, or the table has the wrong size or an invalid cost.
    pub fn add_edge(&mut self, from: usize, to: usize, cost: Arc<[f64]>) -> Result<(), ProblemError> {
        let (rows, columns) = self.edge_shape(from, to)?;
        if rows.checked_mul(columns) != Some(cost.len()) {
            return Err(ProblemError(format!(
                "nodes {from} and {to} have {rows} x {columns} pairs of options, but there are {} costs",
                cost.len()
            )));
        }
        if !self.checked.contains(&address(&cost)) {
            check_costs(cost.iter().copied())?;
            self.checked.insert(address(&cost));
        }
        self.edges.push(Edge { from, to, cost });
        Ok(())
    }

    /// The rows and columns of a table between two nodes.
    pub(crate) fn edge_shape(&self, from: usize, to: usize) -> Result<(usize, usize), ProblemError> {
        let options = |node: usize| match self.nodes.get(node) {
            Some(choices) => Ok(choices.len()),
            None => Err(ProblemError(format!("there is no node {node}: the problem has {}", self.nodes.len()))),
        };
        let shape = (options(from)?, options(to)?);
        if from == to {
            return Err(ProblemError(format!("an edge joins node {from} to itself")));
        }
        Ok(shape)
    }
}

impl ProblemError {
    /// Puts the place of the fault in front of its cause.
    pub(crate) fn within(self, kind: &str, index: usize) -> Self {
        Self(format!("{kind} {index}: {}", self.0))
    }
}

pub(crate) fn address<T>(shared: &Arc<[T]>) -> usize {
    Arc::as_ptr(shared).addr()
}

pub(crate) fn check_costs(mut costs: impl Iterator<Item = f64>) -> Result<(), ProblemError> {
    match costs.find(|&cost| !(0.0..=LARGEST_COST).contains(&cost) && cost != f64::INFINITY) {
        Some(cost) => Err(ProblemError(format!("the cost {cost:?} is not between 0 and {LARGEST_COST:e}"))),
        None => Ok(()),
    }
}
