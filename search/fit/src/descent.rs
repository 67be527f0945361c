//! A local search for the plans of a folded layer that no price finds.
//!
//! A layer is often best with just as many seconds of collectives as it can hide. Prices find the corners on either side of
//! that, and the relaxation mixes them. So this starts at each corner, and takes on decisions from the others for as long as
//! the layer's true seconds and the price of its bytes fall.

use std::sync::Arc;

use shardwright_space::{BlockId, BlockPlan, Local, OptionId, Space, Usage};

use super::ROUNDING;
use super::frontier::groups_that_differ;
use super::timing::Timing;

/// The multiples of the relaxation's price of memory that are tried. The chain needs plans on both sides of the budget.
const PRICE_FACTORS: [f64; 3] = [1.0, 0.4, 2.5];
/// So many corners are started from.
const STARTS: usize = 3;

/// Some decisions that are taken together.
type Move = Vec<(Local, OptionId)>;

pub(super) struct Descent<'d> {
    pub(super) space: &'d Space<'d>,
    pub(super) block: BlockId,
    pub(super) timing: Timing,
    /// The seconds that a byte is worth, and a byte of weights beyond that.
    pub(super) memory_price: f64,
    pub(super) parameter_price: f64,
}

impl Descent<'_> {
    /// The plans that it ends at from the first corners, with decisions from any of the known plans.
    pub(super) fn local_optima(&self, corners: &[Arc<BlockPlan>], known: &[Arc<BlockPlan>]) -> Vec<Arc<BlockPlan>> {
        let Some(stacked) = &self.space.blocks[self.block].stacked else { return Vec::new() };
        let can_repeat = |plan: &&Arc<BlockPlan>| plan.options[stacked.entry] == plan.options[stacked.exit];
        let mut optima: Vec<Arc<BlockPlan>> = Vec::new();
        for start in corners.iter().filter(can_repeat).take(STARTS) {
            let mut moves: Vec<Move> = Vec::new();
            for other in known {
                for group in groups_that_differ(self.space, self.block, start, other) {
                    let taken: Move = group.iter().map(|&local| (local, other.options[local])).collect();
                    let keeps_the_ends = !group.contains(&stacked.entry) && !group.contains(&stacked.exit);
                    if keeps_the_ends && !moves.contains(&taken) {
                        moves.push(group.iter().map(|&local| (local, start.options[local])).collect());
                        moves.push(taken);
                    }
                }
            }
            moves.sort_unstable();
            moves.dedup();
            let mut plan = BlockPlan::clone(start);
            for factor in PRICE_FACTORS {
                plan = self.descend(plan, &moves, factor);
                if optima.iter().all(|known| **known != plan) {
                    optima.push(Arc::new(plan.clone()));
                }
            }
        }
        optima
    }

    /// Takes the best move, or change of mode, until none gains.
    fn descend(&self, mut plan: BlockPlan, moves: &[Move], factor: f64) -> BlockPlan {
        let with_calls = |plan: &BlockPlan| self.cost(plan, self.space.lone_call_usage(self.block, plan), factor);
        let mut cost = with_calls(&plan);
        loop {
            let moved = moves.iter().map(|decisions| {
                let mut moved = plan.clone();
                for &(local, option) in decisions {
                    moved.options[local] = option;
                }
                moved
            });
            let in_other_modes =
                self.space.blocks[self.block].modes.iter().map(|&mode| BlockPlan { mode, ..plan.clone() });
            let neighbours = moved.chain(in_other_modes).filter(|neighbour| *neighbour != plan);
            let mut neighbours: Vec<(f64, BlockPlan)> =
                neighbours.map(|neighbour| (self.cost(&neighbour, Usage::default(), factor), neighbour)).collect();
            // Calls that do not share their latency only add to a cost, and take long to price.
            neighbours.sort_by(|a, b| a.0.total_cmp(&b.0));
            let before = cost;
            for (least, neighbour) in neighbours {
                if least >= cost * (1.0 - ROUNDING) {
                    break;
                }
                let own = with_calls(&neighbour);
                if own < cost * (1.0 - ROUNDING) {
                    (cost, plan) = (own, neighbour);
                }
            }
            if cost == before {
                return plan;
            }
        }
    }

    /// A layer's seconds between two that are like it, with the price of its bytes.
    fn cost(&self, plan: &BlockPlan, extra: Usage, factor: f64) -> f64 {
        let Some(mut usage) = self.space.usage(self.block, plan) else { return f64::INFINITY };
        usage += extra;
        let stalls = self.timing.forward_stall(&usage, &usage) + self.timing.backward_stall(&usage, &usage, &usage);
        let bytes = usage.persistent + self.space.saved_bytes(self.block, plan) as f64;
        self.timing.own_seconds(&usage)
            + stalls
            + factor * (self.memory_price * bytes + self.parameter_price * usage.parameters)
    }
}
