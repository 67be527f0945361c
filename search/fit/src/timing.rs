//! The seconds of a block among its neighbours, which the relaxation only bounds.

use shardwright_space::{Space, Usage};

use super::contention;
use super::relaxation::Mix;

#[derive(Clone, Copy)]
pub(super) struct Timing {
    overlaps: bool,
    micro_batches: f64,
    /// Contention is no sum, so a block is charged for it as it grows near the relaxation's mix.
    pub(super) traffic_prices: Usage,
}

impl Timing {
    pub(super) fn new(space: &Space<'_>, mix: &Mix) -> Self {
        let overlaps = space.overlaps();
        Self {
            overlaps,
            micro_batches: space.micro_batches(),
            traffic_prices: if overlaps {
                contention::prices_near(&mix.load, mix.uncontended)
            } else {
                Usage::default()
            },
        }
    }

    /// A block's seconds, without any by which it waits for its neighbours' collectives.
    pub(super) fn own_seconds(&self, usage: &Usage) -> f64 {
        let update =
            if self.overlaps { usage.update.max(usage.update_gather) } else { usage.update + usage.update_gather };
        usage.forward + usage.backward + update + usage.dot(&self.traffic_prices)
    }

    /// The seconds by which the next block's gathers outlast a block's forward.
    pub(super) fn forward_stall(&self, own: &Usage, next: &Usage) -> f64 {
        self.stall(own.forward, next.gather, next.refresh)
    }

    /// The seconds by which the previous block's gathers and the next one's reductions outlast a block's backward.
    pub(super) fn backward_stall(&self, previous: &Usage, own: &Usage, next: &Usage) -> f64 {
        self.stall(own.backward, previous.regather + next.reduce, next.last_reduce)
    }

    /// Nothing runs beside the first block's gathers, or its reductions.
    pub(super) fn stall_at_the_ends(&self, first: &Usage) -> f64 {
        self.stall(0.0, first.gather + first.reduce, first.refresh + first.last_reduce)
    }

    /// Some work in the background runs on every micro-batch, and some on only one.
    fn stall(&self, own: f64, on_every: f64, on_one: f64) -> f64 {
        let on_each = (on_every - if self.overlaps { own } else { 0.0 }) / self.micro_batches;
        (self.micro_batches - 1.0) * on_each.max(0.0) + (on_each + on_one).max(0.0)
    }
}
