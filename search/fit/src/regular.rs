//! Regular plans: equal layers have equal layouts, all weights have one ZeRO stage, and the layers that compute the most
//! again come first.

use std::sync::Arc;

use index_vec::IndexVec;
use shardwright_ir::Error;
use shardwright_space::{Allowed, BlockId, BlockPlan, Space};

use super::frontier::{self, in_every_mode};
use super::pricing::shares;
use super::relaxation::{Mix, Relaxation};
use super::{Chooser, Fit};

/// The most sets of layouts that are tried for one ZeRO stage.
const MOST_FAMILIES: usize = 4;

/// A plan for each block that is a layer of a stack. Equal layers have the same.
type Family = IndexVec<BlockId, Option<Arc<BlockPlan>>>;

impl Fit<'_> {
    /// The ways to choose a regular plan that could take at most so many seconds. With `stage`, those at that ZeRO stage.
    pub fn regular_choosers(&self, stage: Option<u8>, most_seconds: f64) -> Result<Vec<Chooser<'_>>, Error> {
        let space = &*self.space;
        let allowed = stage.map_or_else(|| self.allowed.clone(), |stage| space.at_one_stage(&self.allowed, stage));
        let mut node = Relaxation::new(space, Allowed { keeps_boundaries: true, ..allowed }, self.budgets);
        if let Some(guess) = &self.multipliers {
            node.guess(space, guess);
        }
        if !node.solve(space, most_seconds)? {
            return Ok(Vec::new());
        }
        let Some(mix) = &node.mix else { return Ok(Vec::new()) };
        let mut choosers = Vec::new();
        for anchor in frontier::anchors(space, &node, mix)?.iter().take(2) {
            let plans = frontier::plans(space, &node, mix, anchor);
            for family in families(space, mix) {
                let frontier = |(block, plans): (BlockId, &Vec<Arc<BlockPlan>>)| {
                    let own = family[block].as_ref().map(|plan| in_every_mode(space, block, plan));
                    frontier::frontier(space, &node, anchor, block, own.as_ref().unwrap_or(plans))
                };
                choosers.push(Chooser::new(space, &node, mix, plans.iter_enumerated().map(frontier).collect()));
            }
        }
        Ok(choosers)
    }
}

/// From each column of the mix: the commonest plan of each kind of layer, and the plan of its last layer of each kind, which
/// has the least room.
fn families(space: &Space<'_>, mix: &Mix) -> Vec<Family> {
    let mut families: Vec<Family> = Vec::new();
    for takes_the_commonest in [true, false] {
        for (_, column) in &mix.columns {
            let shares = shares(space, &column.chain);
            let plan = |block: BlockId| {
                let alike = shares.iter().filter(|share| space.are_interchangeable(block, share.block));
                let share = alike.max_by_key(|share| if takes_the_commonest { share.count } else { 0 })?;
                let mode = space.blocks[block].modes[0];
                space.blocks[block]
                    .stacked
                    .as_ref()
                    .map(|_| Arc::new(BlockPlan { mode, ..BlockPlan::clone(share.plan) }))
            };
            let family: Family = space.blocks.indices().map(plan).collect();
            if !families.contains(&family) {
                families.push(family);
            }
        }
    }
    families.truncate(MOST_FAMILIES);
    families
}
