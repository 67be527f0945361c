//! A bound on the plans of one mesh that have more micro-batches than its space has. It spares building their spaces.
//!
//! More micro-batches save activations, which are left out here. They take as long in all, and gather and reduce more often.

use shardwright_ir::Error;
use shardwright_space::{Allowed, Space};

use super::relaxation::{Mix, Progress, Relaxation};
use super::{Budgets, Staging, Turn};

/// More micro-batches make a step no faster, but that one sequence needs no packing for a collective. That was seen to save up
/// to a seventh of the collectives' time.
pub(super) const PACKING_SHARE: f64 = 0.2;

pub(super) struct Floor {
    relaxation: Relaxation,
    /// The least seconds of the ops alone.
    of_the_ops: f64,
    /// The bound that was known before any pricing.
    known: f64,
    /// No such plan that fits takes less.
    pub(super) bound: f64,
    /// Whether more work on it is of no use.
    pub(super) is_final: bool,
}

impl Floor {
    /// The bound for so many micro-batches, or more.
    pub(super) fn new(space: &Space<'_>, allowed: Allowed, budgets: Budgets, micro_batches: usize) -> Self {
        let staging = Staging { from_micro_batches: Some(micro_batches), ..Staging::ONE_STAGE };
        let relaxation = Relaxation::staged(space, allowed, budgets, staging);
        let of_the_ops = space.compute_bound();
        Self { relaxation, of_the_ops, known: of_the_ops, bound: of_the_ops, is_final: false }
    }

    /// Takes in a bound that is known otherwise.
    pub(super) fn raise(&mut self, bound: f64) {
        self.known = self.known.max(bound);
        self.bound = self.bound.max(bound);
    }

    /// Raises the bound until it is final, or the turn is over. `root` is the relaxation of the space's own plans.
    pub(super) fn advance(
        &mut self,
        space: &Space<'_>,
        root: Option<&Relaxation>,
        cutoff: f64,
        turn: Turn<'_>,
    ) -> Result<(), Error> {
        if let Some(root) = root.filter(|_| self.relaxation.columns.is_empty()) {
            self.relaxation.start_from(space, &root.columns);
        }
        loop {
            let progress = self.relaxation.improve(space)?;
            if progress == Progress::Infeasible {
                self.bound = f64::INFINITY;
                self.is_final = true;
                return Ok(());
            }
            self.bound = self.without_packing(space, self.relaxation.bound);
            let highest =
                self.relaxation.mix.as_ref().map_or(f64::INFINITY, |mix| self.without_packing(space, mix.seconds));
            let cannot_rule_out = cutoff.is_finite() && highest < cutoff;
            self.is_final = progress == Progress::Converged || self.bound >= cutoff || cannot_rule_out;
            if self.is_final || turn.is_over(self.bound) {
                return Ok(());
            }
        }
    }

    /// The least that is left of so many seconds with more micro-batches.
    fn without_packing(&self, space: &Space<'_>, seconds: f64) -> f64 {
        let could_pack_less =
            |mix: &&Mix| mix.columns.iter().any(|(_, column)| !space.hands_on_one_sample(&column.chain));
        let traffic: f64 =
            self.relaxation.mix.iter().filter(could_pack_less).flat_map(|mix| mix.load.total().main_traffic).sum();
        // A ring's traffic is hidden, and so has less to save.
        (seconds - PACKING_SHARE * traffic.min(seconds - self.of_the_ops)).max(self.known)
    }
}
