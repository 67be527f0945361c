//! The order in which nodes are eliminated.
//!
//! Leaves go first, then links of a chain, then whichever node joins the fewest strangers. Nodes of one class with the
//! same tables around them are *twins*, and go together. That keeps repeated layers in lockstep, so the same steps
//! come up in each and the schedule shares them, although nothing here knows what a layer is.
//!
//! Invariant: a node's rank is recomputed after any neighbour is eliminated, before the node itself is.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::schedule::Builder;

/// Above this degree, counting the missing edges between neighbours costs more than it tells.
const FILL_DEGREE: usize = 12;

/// The lowest goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Tier {
    Leaf,
    /// Its table does not depend on memory's Lagrange multiplier, so it is computed once for all passes.
    FreeLink,
    Link,
    Junction {
        fill: usize,
    },
    /// Its table is over the cap, and can only be bounded.
    Oversized {
        degree: usize,
    },
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Ranked {
    tier: Tier,
    work: usize,
    signature: u64,
    node: u32,
    /// The node's version when it was ranked; a later one makes this entry stale.
    version: u32,
}

/// Eliminates every node, unless the builder runs out of room first.
pub(crate) fn eliminate_all(builder: &mut Builder) {
    let nodes = builder.node_count();
    let mut versions = vec![0_u32; nodes];
    let mut is_changed = vec![true; nodes];
    let mut changed: Vec<u32> = (0..nodes as u32).collect();
    let mut ranked: Vec<Ranked> = Vec::with_capacity(2 * nodes);
    let mut groups = BinaryHeap::new();
    while !builder.is_overfull() {
        let mut start = ranked.len();
        for node in changed.drain(..) {
            is_changed[node as usize] = false;
            ranked.push(rank(builder, node, versions[node as usize]));
        }
        ranked[start..].sort_unstable();
        for twins in ranked[start..].chunk_by(|a, b| (a.tier, a.work, a.signature) == (b.tier, b.work, b.signature)) {
            // Twins share one step. A lone node that went before them would make its layer differ from the rest.
            let work_each = (twins[0].work << 8) / twins.len();
            groups.push(Reverse((twins[0].tier, work_each, start, twins.len())));
            start += twins.len();
        }

        let Some(Reverse((_, _, start, count))) = groups.pop() else { return };
        for &Ranked { node, version, .. } in &ranked[start..start + count] {
            if versions[node as usize] != version {
                continue;
            }
            for &neighbour in builder.neighbours(node) {
                versions[neighbour as usize] += 1;
                if !std::mem::replace(&mut is_changed[neighbour as usize], true) {
                    changed.push(neighbour);
                }
            }
            builder.eliminate(node);
        }
    }
}

fn rank(builder: &Builder, node: u32, version: u32) -> Ranked {
    let neighbours = builder.neighbours(node);
    let degree = neighbours.len();
    let work = if degree > FILL_DEGREE { None } else { builder.work(node, neighbours) };
    let tier = match degree {
        0 | 1 => Tier::Leaf,
        _ if work.is_none() => Tier::Oversized { degree },
        2 if builder.is_memory_free(node) => Tier::FreeLink,
        2 => Tier::Link,
        _ => {
            let strangers = |(at, &one): (usize, &u32)| {
                neighbours[..at].iter().filter(|other| builder.neighbours(one).binary_search(other).is_err()).count()
            };
            Tier::Junction { fill: neighbours.iter().enumerate().map(strangers).sum() }
        }
    };
    Ranked { tier, work: work.unwrap_or(0), signature: builder.signature(node), node, version }
}
