//! The constraints on how much work in the background a set of blocks can hide.
//!
//! While a block runs, the weights of the next in time are gathered, and the gradients of the one before are reduced. Only sums
//! over a folded block's layers are known. So its collectives count only against a set that has the neighbours of all of those.

use std::ops::Range;

use index_vec::{IndexVec, index_vec};
use shardwright_space::{BlockId, Space};
use smallvec::SmallVec;

use super::constraints::{Constraint, Prices};

/// With more blocks than this, those in the middle are bounded only together, or the multipliers would be slow to settle.
const MOST_BLOCKS_APART: usize = 12;
/// So many blocks at each end are then still bounded apart.
const ENDS_APART: usize = 3;

/// Some blocks, in ascending order.
pub(super) type BlockSet = SmallVec<[BlockId; 8]>;

/// A part of a step in which work in the background can hide behind that of the main stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pass {
    /// The forward pass of the first micro-batch, and those of the others.
    FirstForward,
    LaterForward,
    /// The backward pass of the last micro-batch, and those of the others.
    LastBackward,
    EarlierBackward,
    Update,
}

/// Where a block's neighbour lies in the graph.
#[derive(Clone, Copy)]
enum Side {
    Before,
    After,
}

/// The constraints that are worth stating for a space. In a pipeline, it is not known which kinds of layer begin the chunks, so
/// only one stage `tells_kinds_apart`.
pub(super) fn constraints(space: &Space<'_>, micro_batches: f64, tells_kinds_apart: bool) -> Vec<Constraint> {
    if !space.overlaps() {
        return Vec::new();
    }
    let blocks = &space.folded.blocks;
    let is_apart = |block: BlockId| {
        let is_near_an_end = block.index() < ENDS_APART || block.index() + ENDS_APART >= blocks.len();
        !blocks[block].is_folded && (blocks.len() <= MOST_BLOCKS_APART || is_near_an_end)
    };
    let all: BlockSet = blocks.indices().collect();
    let between = |range: Range<BlockId>| all.iter().copied().filter(|block| range.contains(block)).collect();
    let mut forward: Vec<BlockSet> =
        blocks.indices().filter(|&block| is_apart(block)).map(|block| between(block..block + 1)).collect();
    let mut backward = forward.clone();
    for middle in all.chunk_by(|&a, &b| is_apart(a) == is_apart(b)).filter(|run| !is_apart(run[0])) {
        let before = middle[0] - 1;
        let after = middle[middle.len() - 1] + 1;
        forward.push(between(before..after));
        backward.push(between(before..after + 1));
    }
    // Where long and short layers take turns, the long ones' spare time must not hide what runs beside the short ones.
    for block in blocks.indices().filter(|&block| tells_kinds_apart && blocks[block].is_folded) {
        let add = |sets: &mut Vec<BlockSet>, sides: &[Side]| {
            let set = neighbours(space, block, sides);
            sets.extend((!sets.contains(&set)).then_some(set));
        };
        add(&mut forward, &[Side::Before]);
        add(&mut backward, &[Side::Before, Side::After]);
    }
    let has_several = micro_batches > 1.0;
    let mut constraints = vec![Constraint::Overlap(Pass::Update, all)];
    for set in forward {
        constraints.extend(has_several.then(|| Constraint::Overlap(Pass::LaterForward, set.clone())));
        constraints.push(Constraint::Overlap(Pass::FirstForward, set));
    }
    for set in backward {
        constraints.extend(has_several.then(|| Constraint::Overlap(Pass::EarlierBackward, set.clone())));
        constraints.push(Constraint::Overlap(Pass::LastBackward, set));
    }
    constraints
}

/// Each block of the whole graph that has a neighbour on this side, and then that neighbour.
fn pairs(space: &Space<'_>, side: Side) -> impl Iterator<Item = [BlockId; 2]> {
    space.folded.chain.windows(2).map(move |pair| match side {
        Side::Before => [pair[1], pair[0]],
        Side::After => [pair[0], pair[1]],
    })
}

fn neighbours(space: &Space<'_>, block: BlockId, sides: &[Side]) -> BlockSet {
    let pairs = sides.iter().flat_map(|&side| pairs(space, side));
    let mut set: BlockSet = pairs.filter(|[own, _]| *own == block).map(|[_, neighbour]| neighbour).collect();
    set.sort_unstable();
    set.dedup();
    set
}

/// The blocks all of whose layers have their neighbour on this side in the set.
fn beside(space: &Space<'_>, set: &BlockSet, side: Side) -> impl Iterator<Item = BlockId> + use<> {
    let mut is_beside: IndexVec<BlockId, Option<bool>> = index_vec![None; space.blocks.len()];
    for [own, neighbour] in pairs(space, side) {
        is_beside[own] = Some(is_beside[own].unwrap_or(true) && set.binary_search(&neighbour).is_ok());
    }
    is_beside.into_iter_enumerated().filter(|(_, is_beside)| *is_beside == Some(true)).map(|(block, _)| block)
}

/// Sets the coefficients of a constraint's left side: the collectives beside some blocks, less the work of those.
pub(super) fn add_overlap(space: &Space<'_>, pass: Pass, set: &BlockSet, micro_batches: f64, prices: &mut Prices) {
    let once = if matches!(pass, Pass::FirstForward | Pass::LastBackward) { 1.0 } else { 0.0 };
    let share = if once > 0.0 { 1.0 / micro_batches } else { 1.0 - 1.0 / micro_batches };
    match pass {
        Pass::FirstForward | Pass::LaterForward => {
            for &block in set {
                prices.blocks[block].forward = -share;
            }
            for later in beside(space, set, Side::Before) {
                prices.blocks[later].gather = share;
                prices.blocks[later].refresh = once;
            }
        }
        Pass::LastBackward | Pass::EarlierBackward => {
            for &block in set {
                prices.blocks[block].backward = -share;
            }
            for later in beside(space, set, Side::Before) {
                prices.blocks[later].reduce = share;
                prices.blocks[later].last_reduce = once;
            }
            for earlier in beside(space, set, Side::After) {
                prices.blocks[earlier].regather = share;
            }
        }
        Pass::Update => {
            for &block in set {
                prices.blocks[block].update = -1.0;
                prices.blocks[block].update_gather = 1.0;
            }
        }
    }
}
