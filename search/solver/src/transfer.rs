//! The least cost of a small problem for every pair of options of two of its nodes, its entry and its exit.
//!
//! That table stands for a layer in a chain of equal ones. All other nodes are eliminated exactly, in an order that is
//! found once and then serves any costs, and any subsets of the options.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::kernel::Kernel;
use crate::schedule::{Input, Step};

/// The most sums that the elimination of one node may take: about a fifth of a second.
const MOST_WORK: usize = 1 << 28;
/// The most entries of one table.
const MOST_ENTRIES: usize = 1 << 21;

/// The nodes that index a table, major first.
type Scope = SmallVec<[usize; 4]>;

/// The elimination of one node.
#[derive(Clone, Debug)]
struct Bucket {
    node: usize,
    /// The tables that mention it. They count the edges, and then the results of the buckets.
    tables: SmallVec<[usize; 4]>,
}

/// A plan to eliminate all nodes of a problem but its entry and its exit.
#[derive(Clone, Debug)]
pub struct Transfer {
    ends: [usize; 2],
    scopes: Vec<Scope>,
    buckets: Vec<Bucket>,
    /// The tables that mention no node but the ends.
    left_over: Vec<usize>,
}

/// The outcome of a [`Transfer`] at some costs.
#[derive(Debug)]
pub struct TransferTable<'a> {
    transfer: &'a Transfer,
    nodes: Vec<Vec<f64>>,
    tables: Vec<Arc<[f64]>>,
}

impl Transfer {
    /// A plan for nodes with at most so many options, or none if it would take too long.
    pub fn new(options: &[usize], edges: impl IntoIterator<Item = [usize; 2]>, ends: [usize; 2]) -> Option<Self> {
        let scopes: Vec<Scope> = edges.into_iter().map(|edge| Scope::from_slice(&edge)).collect();
        let left_over = (0..scopes.len()).collect();
        let mut transfer = Self { ends, scopes, buckets: Vec::new(), left_over };
        let mut waiting: Vec<usize> = (0..options.len()).filter(|node| !ends.contains(node)).collect();
        let entries =
            |scope: &Scope| scope.iter().fold(1_usize, |product, &node| product.saturating_mul(options[node]));
        let mut neighbours: Vec<Scope> = (0..options.len()).map(|node| transfer.neighbours(node)).collect();
        while !waiting.is_empty() {
            let work = |node: usize| entries(&neighbours[node]).saturating_mul(options[node]);
            // Leaves and the links of a chain go first, since they make no table wider.
            let position = (0..waiting.len()).min_by_key(|&at| (neighbours[waiting[at]].len(), work(waiting[at])))?;
            let node = waiting.remove(position);
            if work(node) > MOST_WORK || entries(&neighbours[node]) > MOST_ENTRIES {
                return None;
            }
            let scope = neighbours[node].clone();
            transfer.eliminate(node, scope.clone());
            for other in scope {
                neighbours[other] = transfer.neighbours(other);
            }
        }
        Some(transfer)
    }

    fn neighbours(&self, node: usize) -> Scope {
        let scopes = self.left_over.iter().map(|&table| &self.scopes[table]).filter(|scope| scope.contains(&node));
        let mut neighbours: Scope = scopes.flatten().copied().filter(|&other| other != node).collect();
        neighbours.sort_unstable();
        neighbours.dedup();
        neighbours
    }

    fn eliminate(&mut self, node: usize, scope: Scope) {
        let tables = self.left_over.extract_if(.., |&mut table| self.scopes[table].contains(&node)).collect();
        self.buckets.push(Bucket { node, tables });
        self.left_over.push(self.scopes.len());
        self.scopes.push(scope);
    }

    /// Runs the plan on a cost for each option of each node, and a table for each edge. No node may lack options.
    pub fn solve(&self, nodes: Vec<Vec<f64>>, edges: Vec<Arc<[f64]>>) -> TransferTable<'_> {
        let mut solved = TransferTable { transfer: self, nodes, tables: edges };
        let mut kernel = Kernel::default();
        for bucket in &self.buckets {
            let step = solved.step(bucket);
            let result = kernel.run(&step, &solved.nodes[bucket.node], &solved.tables);
            solved.tables.push(result);
        }
        solved
    }
}

impl TransferTable<'_> {
    /// The least cost for each pair of options of the entry and the exit, with a row for each of the entry's.
    pub fn costs(&self) -> Vec<f64> {
        let [entries, exits] = self.transfer.ends.map(|node| &self.nodes[node]);
        let mut costs = vec![0.0; entries.len() * exits.len()];
        for &table in &self.transfer.left_over {
            let [entry_stride, exit_stride] = self.transfer.ends.map(|node| self.stride(table, node));
            for (entry, row) in costs.chunks_exact_mut(exits.len()).enumerate() {
                for (exit, cost) in row.iter_mut().enumerate() {
                    *cost += self.tables[table][entry * entry_stride + exit * exit_stride];
                }
            }
        }
        for (row, entry) in costs.chunks_exact_mut(exits.len()).zip(entries) {
            for (cost, exit) in row.iter_mut().zip(exits) {
                *cost += entry + exit;
            }
        }
        costs
    }

    /// The option of each node that gives one of those. Of equals, the lower option wins.
    pub fn choices(&self, entry: usize, exit: usize) -> Vec<usize> {
        let mut choices = vec![0; self.nodes.len()];
        choices[self.transfer.ends[0]] = entry;
        choices[self.transfer.ends[1]] = exit;
        for Bucket { node, tables } in self.transfer.buckets.iter().rev() {
            // The node's own choice is still 0.
            let mut costs = self.nodes[*node].clone();
            for &table in tables {
                let start: usize =
                    self.transfer.scopes[table].iter().map(|&other| choices[other] * self.stride(table, other)).sum();
                let entries = self.tables[table][start..].iter().step_by(self.stride(table, *node));
                for (cost, entry) in costs.iter_mut().zip(entries) {
                    *cost += entry;
                }
            }
            let costs = costs.into_iter().enumerate();
            choices[*node] = costs.min_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |best| best.0);
        }
        choices
    }

    /// How far apart a table's entries lie for two neighbouring options of a node.
    fn stride(&self, table: usize, node: usize) -> usize {
        let scope = &self.transfer.scopes[table];
        match scope.iter().position(|&other| other == node) {
            Some(axis) => scope[axis + 1..].iter().map(|&minor| self.nodes[minor].len()).product(),
            None => 0,
        }
    }

    /// The next bucket, as the kernel takes it.
    fn step(&self, bucket: &Bucket) -> Step {
        let result = &self.transfer.scopes[self.tables.len()];
        let input = |&table: &usize| Input {
            table,
            stride: self.stride(table, bucket.node),
            strides: result.iter().map(|&node| self.stride(table, node)).collect(),
        };
        Step {
            class: None,
            options: self.nodes[bucket.node].len(),
            shape: result.iter().map(|&node| self.nodes[node].len()).collect(),
            inputs: bucket.tables.iter().map(input).collect(),
            depends: 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pair_of_ends_gets_the_least_cost_and_choices_that_have_it() {
        // A residual block: two branches from the entry to the exit, with one edge across them and a leaf.
        let options = [2, 3, 4, 2, 3, 3];
        let edges = [[0, 1], [1, 2], [2, 5], [0, 3], [3, 5], [3, 1], [4, 2]];
        let cost = |seed: usize| if seed % 11 == 3 { f64::INFINITY } else { (seed * seed % 17) as f64 };
        let nodes: Vec<Vec<f64>> = options
            .iter()
            .enumerate()
            .map(|(node, &count)| (0..count).map(|at| cost(11 * (node + at))).collect())
            .collect();
        let table =
            |[from, to]: [usize; 2]| (0..options[from] * options[to]).map(|at| cost(5 * from + to + at)).collect();
        let tables: Vec<Arc<[f64]>> = edges.map(table).into();
        let total = |choices: &[usize]| {
            let of_edge =
                |([from, to], table): (&[usize; 2], &Arc<[f64]>)| table[choices[*from] * options[*to] + choices[*to]];
            let of_nodes: f64 = nodes.iter().zip(choices).map(|(costs, &choice)| costs[choice]).sum();
            of_nodes + edges.iter().zip(&tables).map(of_edge).sum::<f64>()
        };
        let decode = |code: usize| -> Vec<usize> {
            (0..options.len()).map(|node| code / options[..node].iter().product::<usize>() % options[node]).collect()
        };
        let every_choice: Vec<Vec<usize>> = (0..options.iter().product()).map(decode).collect();

        let transfer = Transfer::new(&options, edges, [0, 5]).unwrap();
        let solved = transfer.solve(nodes.clone(), tables.clone());
        for (entry, exit) in (0..2).flat_map(|entry| (0..3).map(move |exit| (entry, exit))) {
            let between = every_choice.iter().filter(|choices| (choices[0], choices[5]) == (entry, exit));
            let least = between.map(|choices| total(choices)).fold(f64::INFINITY, f64::min);
            assert_eq!((solved.costs()[3 * entry + exit], total(&solved.choices(entry, exit))), (least, least));
        }
    }
}
