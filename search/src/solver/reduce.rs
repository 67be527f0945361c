//! The problem without the options that cannot win, and with one identity for equal nodes and equal tables.
//!
//! Invariant: at any budgets, the reduced problem has the same least cost as the original, and the same least memory.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use hashbrown::HashMap;

use super::problem::{Choice, Problem, address, check_costs};
use super::solve::Unsolved;

/// A node with this many edges is a hub. A hub ends up in the scope of most tables, so each option that it loses
/// shrinks them all; at other nodes, looking for dominated options costs more than it saves.
const HUB_EDGES: usize = 6;
/// The most table entries to compare for one hub.
const HUB_WORK: usize = 1 << 28;

/// What equal nodes have in common.
pub(super) struct Class {
    /// The options that remain, with `floor` taken off their memory.
    pub(super) choices: Vec<Choice>,
    /// Their indices in the original node.
    pub(super) kept: Vec<usize>,
    /// The least memory of any of them.
    floor: [u64; 2],
}

pub(super) struct Link {
    pub(super) from: usize,
    pub(super) to: usize,
    pub(super) table: usize,
}

pub(super) struct Reduced {
    pub(super) classes: Vec<Class>,
    pub(super) class_of: Vec<usize>,
    pub(super) tables: Vec<Arc<[f64]>>,
    pub(super) links: Vec<Link>,
    /// The sum of the nodes' floors. All other memory in the solver is counted above it.
    pub(super) floor: [u64; 2],
    /// The most memory that an assignment could take.
    pub(super) span: [u64; 2],
}

/// An option for every node of a [`Reduced`] problem.
#[derive(Clone)]
pub(super) struct Assignment {
    pub(super) options: Vec<u32>,
    pub(super) cost: f64,
    pub(super) memory: [u64; 2],
}

impl Reduced {
    pub(super) fn new(problem: &Problem) -> Result<Self, Unsolved> {
        let (mut classes, mut class_of) = classify(problem)?;
        let (table_of, originals) = intern(problem.edges.iter().map(|edge| &edge.cost));
        reduce_hubs(problem, &table_of, &originals, &mut classes, &mut class_of);

        let mut tables: Vec<_> = originals.into_iter().cloned().collect();
        let mut restricted = HashMap::new();
        let mut links = Vec::with_capacity(table_of.len());
        for (edge, mut table) in problem.edges.iter().zip(table_of) {
            let (rows, columns) = (&classes[class_of[edge.from]].kept, &classes[class_of[edge.to]].kept);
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

        let spans: Vec<_> = classes.iter().map(Class::span).collect();
        let floor = class_of.iter().map(|&class| classes[class].floor).fold([0; 2], add_memory);
        let span = class_of.iter().map(|&class| spans[class]).fold([0; 2], add_memory);
        drop(restricted);
        Ok(Self { classes, class_of, tables, links, floor, span })
    }

    pub(super) fn choices(&self, node: usize) -> &[Choice] {
        &self.classes[self.class_of[node]].choices
    }

    /// Adds up what these options cost and take.
    pub(super) fn evaluate(&self, options: Vec<u32>) -> Assignment {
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
    fn new(original: &[Choice], kept: Vec<usize>) -> Self {
        let floor = [0, 1].map(|kind| kept.iter().map(|&option| original[option].memory[kind]).min().unwrap_or(0));
        let above_floor = |&option: &usize| {
            let Choice { cost, memory } = original[option];
            Choice { cost, memory: [memory[0] - floor[0], memory[1] - floor[1]] }
        };
        Self { choices: kept.iter().map(above_floor).collect(), kept, floor }
    }

    /// How much more memory the largest option takes than the smallest.
    pub(super) fn span(&self) -> [u64; 2] {
        [0, 1].map(|kind| self.choices.iter().map(|choice| choice.memory[kind]).max().unwrap_or(0))
    }
}

pub(super) fn add_memory(left: [u64; 2], right: [u64; 2]) -> [u64; 2] {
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

/// Equal edges at a hub, seen from the hub.
struct Spokes<'a> {
    table: &'a [f64],
    count: f64,
    /// The table's strides along the hub's options and along its neighbour's.
    strides: [usize; 2],
    neighbours_options: usize,
}

impl Spokes<'_> {
    /// The most that these edges can charge for the hub's change from one option to another.
    fn regret(&self, from: usize, to: usize) -> f64 {
        let entry = |own: usize, other: usize| self.table[own * self.strides[0] + other * self.strides[1]];
        let allowed = (0..self.neighbours_options).filter(|&other| entry(from, other).is_finite());
        self.count * allowed.map(|other| entry(to, other) - entry(from, other)).fold(f64::NEG_INFINITY, f64::max)
    }
}

/// Drops each option of a hub that another matches or beats in memory and in cost, whatever the neighbours take.
fn reduce_hubs(
    problem: &Problem,
    table_of: &[usize],
    tables: &[&Arc<[f64]>],
    classes: &mut Vec<Class>,
    class_of: &mut [usize],
) {
    let mut degrees = vec![0; class_of.len()];
    for edge in &problem.edges {
        degrees[edge.from] += 1;
        degrees[edge.to] += 1;
    }
    let mut ends = Vec::new();
    for (edge, &table) in problem.edges.iter().zip(table_of) {
        let both = [(edge.from, (table, true)), (edge.to, (table, false))];
        ends.extend(both.into_iter().filter(|&(node, _)| degrees[node] >= HUB_EDGES));
    }
    ends.sort_unstable();

    let mut known = HashMap::new();
    for ends in ends.chunk_by(|left, right| left.0 == right.0) {
        let hub = ends[0].0;
        let surroundings: Vec<_> = ends.iter().map(|end| end.1).collect();
        class_of[hub] = *known.entry((class_of[hub], surroundings)).or_insert_with(|| {
            let original = &problem.nodes[hub];
            let spokes = ends.chunk_by(|left, right| left == right).map(|equal| {
                let (table, leaves_hub) = equal[0].1;
                let neighbours_options = tables[table].len() / original.len();
                let strides = if leaves_hub { [neighbours_options, 1] } else { [1, original.len()] };
                Spokes { table: tables[table], count: equal.len() as f64, strides, neighbours_options }
            });
            let kept = undominated(original, &classes[class_of[hub]].kept, &spokes.collect::<Vec<_>>());
            if kept == classes[class_of[hub]].kept {
                return class_of[hub];
            }
            classes.push(Class::new(original, kept));
            classes.len() - 1
        });
    }
}

fn undominated(choices: &[Choice], allowed: &[usize], spokes: &[Spokes]) -> Vec<usize> {
    let entries: usize = spokes.iter().map(|spokes| spokes.table.len()).sum();
    if entries.saturating_mul(allowed.len()) > HUB_WORK {
        return allowed.to_vec();
    }
    let replaces = |new: usize, old: usize| {
        // An option that is forbidden with everything on one edge and rivals one so forbidden on another gives NaN,
        // and is kept.
        (0..2).all(|kind| choices[new].memory[kind] <= choices[old].memory[kind])
            && choices[new].cost + spokes.iter().map(|spokes| spokes.regret(old, new)).sum::<f64>() <= choices[old].cost
    };
    let mut kept: Vec<usize> = Vec::new();
    for &option in allowed {
        if !kept.iter().any(|&rival| replaces(rival, option)) {
            kept.retain(|&rival| !replaces(option, rival));
            kept.push(option);
        }
    }
    kept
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
