//! Nodes that many others read, such as a mask or a rotary table.
//!
//! A hub ends up in the scope of most tables, so each option that it loses shrinks them all; at other nodes, looking
//! for dominated options costs more than it saves. If the tables are still too large, they are bounded by cutting the
//! hub's edges. They then say little about which option the hub should take, so that is guessed separately.

use std::sync::Arc;

use hashbrown::HashMap;

use crate::pass::Pass;
use crate::problem::{Choice, Problem};
use crate::reduce::{Class, Link};

/// A node with this many edges is a hub.
const HUB_EDGES: usize = 6;
/// The most table entries to compare for one hub.
const HUB_WORK: usize = 1 << 28;

pub(crate) fn find_hubs(problem: &Problem) -> Vec<bool> {
    let mut degrees = vec![0; problem.nodes.len()];
    for edge in &problem.edges {
        degrees[edge.from] += 1;
        degrees[edge.to] += 1;
    }
    degrees.into_iter().map(|degree| degree >= HUB_EDGES).collect()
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
pub(crate) fn reduce_hubs(
    problem: &Problem,
    is_hub: &[bool],
    table_of: &[usize],
    tables: &[&Arc<[f64]>],
    classes: &mut Vec<Class>,
    class_of: &mut [usize],
) {
    let mut ends = Vec::new();
    for (edge, &table) in problem.edges.iter().zip(table_of) {
        let both = [(edge.from, (table, true)), (edge.to, (table, false))];
        ends.extend(both.into_iter().filter(|&(node, _)| is_hub[node]));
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
        // Infinite regrets of both signs add up to NaN, which keeps the option.
        (0..2).all(|kind| choices[new].memory[kind] <= choices[old].memory[kind])
            && choices[new].cost + spokes.iter().map(|spokes| spokes.regret(old, new)).sum::<f64>() <= choices[old].cost
    };
    let mut kept: Vec<usize> = Vec::new();
    for &option in allowed {
        if !kept.iter().any(|&other| replaces(other, option)) {
            kept.retain(|&other| !replaces(option, other));
            kept.push(option);
        }
    }
    kept
}

/// The problem with each hub held to the option that best serves what its neighbours would take if it did not exist.
/// Nothing if no hub has a choice.
pub(crate) fn pin_hubs(original: &Problem, pass: &Pass) -> Option<Problem> {
    let problem = pass.problem;
    let is_open = |node: usize| problem.is_hub[node] && problem.choices(node).len() > 1;
    let hubs: Vec<usize> = (0..original.nodes.len()).filter(|&node| is_open(node)).collect();
    if hubs.is_empty() {
        return None;
    }
    let wishes = pass.best_options_of_first_parts();
    // For each option of each hub, the edges that forbid it and the price of the rest.
    let mut scores: Vec<Vec<(usize, f64)>> = vec![Vec::new(); original.nodes.len()];
    for &hub in &hubs {
        scores[hub] = problem.choices(hub).iter().map(|choice| (0, pass.weigh(choice))).collect();
    }
    for &Link { from, to, table } in &problem.links {
        let width = problem.choices(to).len();
        for (hub, start, stride) in [(from, wishes[to] as usize, width), (to, wishes[from] as usize * width, 1)] {
            for (score, &cost) in scores[hub].iter_mut().zip(problem.tables[table][start..].iter().step_by(stride)) {
                *score = if cost.is_finite() { (score.0, score.1 + cost) } else { (score.0 + 1, score.1) };
            }
        }
    }

    let mut pinned = original.clone();
    for hub in hubs {
        let scores = &scores[hub];
        let best = (1..scores.len()).fold(0, |best, option| if scores[option] < scores[best] { option } else { best });
        let best = problem.classes[problem.class_of[hub]].kept[best];
        let hold = |(option, &choice)| if option == best { choice } else { Choice { cost: f64::INFINITY, ..choice } };
        pinned.nodes[hub] = original.nodes[hub].iter().enumerate().map(hold).collect();
    }
    Some(pinned)
}
