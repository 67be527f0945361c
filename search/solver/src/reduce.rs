//! The problem without the options that cannot win, and with one identity for equal nodes and equal tables.
//!
//! Invariant: at any budgets, the reduced problem has the same least cost as the original, and the same least memory.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use hashbrown::HashMap;

use crate::hubs::{find_hubs, reduce_hubs};
use crate::problem::{Choice, Problem, address, check_costs};
use crate::solution::Unsolved;

/// What equal nodes have in common.
pub(crate) struct Class {
    /// The options that remain, with `floor` taken off their memory.
    pub(crate) choices: Vec<Choice>,
    /// Their indices in the original node.
    pub(crate) kept: Vec<usize>,
    /// The least memory of any of them.
    floor: [u64; 2],
}

pub(crate) struct Link {
    pub(crate) from: usize,
    pub(crate) to: usize,
    pub(crate) table: usize,
}

pub(crate) struct Reduced {
    pub(crate) classes: Vec<Class>,
    pub(crate) class_of: Vec<usize>,
    pub(crate) is_hub: Vec<bool>,
    pub(crate) tables: Vec<Arc<[f64]>>,
    pub(crate) links: Vec<Link>,
    /// The sum of the nodes' floors. All other memory in the solver is counted above it.
    pub(crate) floor: [u64; 2],
    /// The most memory that an assignment could take.
    pub(crate) span: [u64; 2],
}

/// An option for every node of a [`Reduced`] problem.
#[derive(Clone)]
pub(crate) struct Assignment {
    pub(crate) options: Vec<u32>,
    pub(crate) cost: f64,
    pub(crate) memory: [u64; 2],
}

impl Reduced {
    pub(crate) fn new(problem: &Problem) -> Result<Self, Unsolved> {
        let (mut classes, mut class_of) = classify(problem)?;
        let (table_of, originals) = intern(problem.edges.iter().map(|edge| &edge.cost));
        let is_hub = find_hubs(problem);
        reduce_hubs(problem, &is_hub, &table_of, &originals, &mut classes, &mut class_of);

        let (tables, links) = link(problem, table_of, originals, |node| &classes[class_of[node]].kept);
        let spans: Vec<_> = classes.iter().map(Class::span).collect();
        let floor = class_of.iter().map(|&class| classes[class].floor).fold([0; 2], add_memory);
        let span = class_of.iter().map(|&class| spans[class]).fold([0; 2], add_memory);
        Ok(Self { classes, class_of, is_hub, tables, links, floor, span })
    }

    pub(crate) fn choices(&self, node: usize) -> &[Choice] {
        &self.classes[self.class_of[node]].choices
    }

    /// A cost that no allowed assignment reaches.
    pub(crate) fn cost_ceiling(&self) -> f64 {
        let dearest = |most: f64, cost: f64| if cost.is_finite() { most.max(cost) } else { most };
        let tables: Vec<f64> = self.tables.iter().map(|table| table.iter().copied().fold(0.0, dearest)).collect();
        let node = |node: usize| self.choices(node).iter().map(|choice| choice.cost).fold(0.0, dearest);
        let nodes = (0..self.class_of.len()).map(node);
        2.0 * nodes.chain(self.links.iter().map(|link| tables[link.table])).sum::<f64>() + f64::MIN_POSITIVE
    }

    /// Adds up what these options cost and take.
    pub(crate) fn evaluate(&self, options: Vec<u32>) -> Assignment {
        let (mut cost, mut memory) = (0.0, [0; 2]);
        for (node, &option) in options.iter().enumerate() {
            let choice = self.choices(node)[option as usize];
            cost += choice.cost;
            memory = add_memory(memory, choice.memory);
        }
        for &Link { from, to, table } in &self.links {
            cost += self.tables[table][options[from] as usize * self.choices(to).len() + options[to] as usize];
        }
        Assignment { options, cost, memory }
    }
}

impl Class {
    pub(crate) fn new(original: &[Choice], kept: Vec<usize>) -> Self {
        let floor = [0, 1].map(|kind| kept.iter().map(|&option| original[option].memory[kind]).min().unwrap_or(0));
        let above_floor = |&option: &usize| {
            let Choice { cost, memory } = original[option];
            Choice { cost, memory: [memory[0] - floor[0], memory[1] - floor[1]] }
        };
        Self { choices: kept.iter().map(above_floor).collect(), kept, floor }
    }

    /// How much more memory the largest option takes than the smallest.
    pub(crate) fn span(&self) -> [u64; 2] {
        [0, 1].map(|kind| self.choices.iter().map(|choice| choice.memory[kind]).max().unwrap_or(0))
    }
}

pub(crate) fn add_memory(left: [u64; 2], right: [u64; 2]) -> [u64; 2] {
    [left[0].saturating_add(right[0]), left[1].saturating_add(right[1])]
}

/// The distinct nodes without their forbidden options, and which of them each node is.
fn classify(problem: &Problem) -> Result<(Vec<Class>, Vec<usize>), Unsolved> {
    let (class_of, distinct) = intern(problem.nodes.iter());
    let mut classes = Vec::with_capacity(distinct.len());
    for (class, choices) in distinct.into_iter().enumerate() {
        check_costs(choices.iter().map(|choice| choice.cost)).map_err(|error| {
            let first = class_of.iter().take_while(|&&other| other != class).count();
            Unsolved::Invalid(error.within("node", first))
        })?;
        classes.push(Class::new(choices, (0..choices.len()).filter(|&at| choices[at].cost.is_finite()).collect()));
    }
    if classes.iter().any(|class| class.kept.is_empty()) {
        return Err(Unsolved::Forbidden);
    }
    Ok((classes, class_of))
}

/// The edges, with their tables cut down to the options that each node has `kept`.
fn link<'a>(
    problem: &Problem,
    table_of: Vec<usize>,
    originals: Vec<&Arc<[f64]>>,
    kept: impl Fn(usize) -> &'a [usize],
) -> (Vec<Arc<[f64]>>, Vec<Link>) {
    let mut tables: Vec<_> = originals.into_iter().cloned().collect();
    let mut restricted = HashMap::new();
    let mut links = Vec::with_capacity(table_of.len());
    for (edge, mut table) in problem.edges.iter().zip(table_of) {
        let (rows, columns) = (kept(edge.from), kept(edge.to));
        if rows.len() * columns.len() < edge.cost.len() {
            let width = problem.nodes[edge.to].len();
            table = *restricted.entry((table, width, rows, columns)).or_insert_with(|| {
                let entries = rows.iter().flat_map(|row| columns.iter().map(move |column| row * width + column));
                tables.push(entries.map(|entry| edge.cost[entry]).collect());
                tables.len() - 1
            });
        }
        links.push(Link { from: edge.from, to: edge.to, table });
    }
    (tables, links)
}

/// A value that can be compared and hashed by its bits.
trait Bits {
    fn bits(&self) -> impl Hash + Eq;
}

impl Bits for f64 {
    fn bits(&self) -> impl Hash + Eq {
        self.to_bits()
    }
}

impl Bits for Choice {
    fn bits(&self) -> impl Hash + Eq {
        (self.cost.to_bits(), self.memory[0], self.memory[1])
    }
}

struct Content<'a, T>(&'a [T]);

impl<T: Bits> Hash for Content<'_, T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.iter().for_each(|item| item.bits().hash(state));
    }
}

impl<T: Bits> PartialEq for Content<'_, T> {
    fn eq(&self, other: &Self) -> bool {
        self.0.iter().map(T::bits).eq(other.0.iter().map(T::bits))
    }
}

impl<T: Bits> Eq for Content<'_, T> {}

/// Numbers slices by content, in order of first appearance. Returns each one's number, and the distinct ones.
fn intern<'a, T: Bits>(slices: impl Iterator<Item = &'a Arc<[T]>>) -> (Vec<usize>, Vec<&'a Arc<[T]>>) {
    let (mut by_address, mut by_content, mut distinct) = (HashMap::new(), HashMap::new(), Vec::new());
    let mut number = |slice: &'a Arc<[T]>| {
        *by_content.entry(Content(slice)).or_insert_with(|| {
            distinct.push(slice);
            distinct.len() - 1
        })
    };
    let numbers = slices.map(|slice| match Arc::strong_count(slice) {
        1 => number(slice),
        _ => *by_address.entry(address(slice)).or_insert_with(|| number(slice)),
    });
    (numbers.collect(), distinct)
}
