//! The problem file.

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::problem::{Choice, Problem, ProblemError, check_costs};

/// `null` forbids an option or a pair.
type Costs = Vec<Option<f64>>;

/// Unknown keys are refused, or a misspelt `budget` would mean none.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "optimum", default, skip_serializing)]
    _optimum: IgnoredAny,
    budget: Option<u64>,
    nodes: Vec<FileNode>,
    edges: Vec<FileEdge>,
}

#[derive(Deserialize, Serialize)]
struct FileNode {
    cost: Costs,
    memory: Vec<u64>,
}

#[derive(Deserialize, Serialize)]
struct FileEdge {
    from: usize,
    to: usize,
    cost: Vec<Costs>,
}

impl Problem {
    /// Reads a problem file, and returns the problem with its budget, which is [`u64::MAX`] if it has none.
    /// The file's memory is of the first kind.
    ///
    /// # Errors
    /// If the text is not a valid problem. The error names the node or edge at fault.
    pub fn from_json(text: &str) -> Result<(Problem, u64), ProblemError> {
        let file: File =
            serde_json::from_str(text).map_err(|error| ProblemError(format!("not a problem file: {error}")))?;
        let mut problem = Problem::new();
        let mut most_memory = 0_u64;
        for (index, node) in file.nodes.iter().enumerate() {
            problem.read_node(node).map_err(|error| error.within("node", index))?;
            most_memory = most_memory
                .checked_add(node.memory.iter().copied().max().unwrap_or(0))
                .ok_or_else(|| ProblemError("the nodes' memory adds up to 2^64 or more".into()))?;
        }
        for (index, edge) in file.edges.iter().enumerate() {
            problem.read_edge(edge).map_err(|error| error.within("edge", index))?;
        }
        Ok((problem, file.budget.unwrap_or(u64::MAX)))
    }

    /// Writes a problem file, with the first kind of memory only.
    pub fn to_json(&self, budget: u64) -> String {
        let allowed = |cost: f64| (cost != f64::INFINITY).then_some(cost);
        let nodes = self.nodes.iter().map(|choices| FileNode {
            cost: choices.iter().map(|choice| allowed(choice.cost)).collect(),
            memory: choices.iter().map(|choice| choice.memory[0]).collect(),
        });
        let edges = self.edges.iter().map(|edge| {
            let rows = edge.cost.chunks(self.nodes[edge.to].len().max(1));
            let cost = rows.map(|row| row.iter().copied().map(allowed).collect()).collect();
            FileEdge { from: edge.from, to: edge.to, cost }
        });
        let file = File { _optimum: IgnoredAny, budget: Some(budget), nodes: nodes.collect(), edges: edges.collect() };
        serde_json::to_string(&file).expect("numbers and lists always serialise")
    }

    fn read_node(&mut self, node: &FileNode) -> Result<(), ProblemError> {
        let (costs, sizes) = (node.cost.len(), node.memory.len());
        if costs != sizes {
            return Err(ProblemError(format!("`cost` has {costs} entries, but `memory` has {sizes}")));
        }
        if costs == 0 {
            return Err(ProblemError("it has no options".into()));
        }
        check_costs(read(&node.cost))?;
        let choices = read(&node.cost).zip(&node.memory).map(|(cost, &memory)| Choice { cost, memory: [memory, 0] });
        self.add_node(choices.collect());
        Ok(())
    }

    fn read_edge(&mut self, edge: &FileEdge) -> Result<(), ProblemError> {
        let FileEdge { from, to, cost } = edge;
        let (rows, columns) = self.edge_shape(*from, *to)?;
        if cost.len() != rows {
            return Err(ProblemError(format!("`cost` has {} rows, but node {from} has {rows} options", cost.len())));
        }
        if let Some(row) = cost.iter().position(|row| row.len() != columns) {
            let found = cost[row].len();
            return Err(ProblemError(format!("row {row} has {found} costs, but node {to} has {columns} options")));
        }
        self.add_edge(*from, *to, cost.iter().flat_map(read).collect())
    }
}

fn read(costs: &Costs) -> impl Iterator<Item = f64> {
    costs.iter().map(|cost| cost.unwrap_or(f64::INFINITY))
}
