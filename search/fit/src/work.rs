//! The least time of a space's forward and backward passes, whatever the memory and the collectives in the background.

use shardwright_ir::Error;
use shardwright_space::{Allowed, Space, TIE_BREAK, Usage};

use super::constraints::Prices;
use super::floor::PACKING_SHARE;
use super::pricing::Oracle;

/// Bounds on a step that even a partial space gives.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    /// The least seconds of the ops alone. With tied axes, no other bound holds for all plans.
    pub of_the_ops: f64,
    /// The least seconds of the ops and of the conversions between them.
    pub seconds: f64,
}

impl Work {
    /// Among the plans with these options.
    pub fn of(space: &Space<'_>, allowed: &Allowed) -> Result<Self, Error> {
        let mut prices = Prices::zero(space);
        prices.blocks.raw.fill(Usage { forward: 1.0, backward: 1.0, ..Usage::default() });
        let cheapest = Oracle::new(space, allowed, u64::MAX).cheapest(space, allowed, &prices)?;
        let seconds = cheapest.map_or(0.0, |cheapest| cheapest.least / (1.0 + 2.0 * TIE_BREAK));
        Ok(Self { of_the_ops: space.compute_bound(), seconds })
    }

    /// The conversions are taken to cost nothing, which needs no pricing.
    pub fn of_the_ops(space: &Space<'_>) -> Self {
        let seconds = space.compute_bound();
        Self { of_the_ops: seconds, seconds }
    }

    /// The least that is left of its seconds with more micro-batches.
    pub fn with_more_micro_batches(self) -> f64 {
        self.seconds - PACKING_SHARE * (self.seconds - self.of_the_ops).max(0.0)
    }
}
