//! From the chain DP's choice to a program that really fits.
//!
//! A program's peak can be above its blocks' sums, since its arena has gaps and the sums leave a few buffers out. So the chain
//! is chosen for a budget that is smaller by that excess.

use shardwright_ir::Error;
use shardwright_space::Chain;

use super::chain::{Chooser, Proposal};
use super::{Budgets, Finalist, Lower};

/// How often a chain is chosen for one call.
const MOST_CHOICES: usize = 5;
/// Until a program has shown the excess of a training step, it is taken to be one part in so many of the budget.
const USUAL_EXCESS: u64 = 250;
/// Room for an excess that may not be there is worth this share of the step, which is less than a second lowering is.
const PRICE_OF_CAUTION: f64 = 1e-3;

/// What has been lowered in one space.
#[derive(Debug, Default)]
pub struct Attempts {
    pub(super) lowered: Vec<Chain>,
    /// The bytes by which the latest program's peak was above its sums.
    pub(super) excess: Option<u64>,
    /// The share by which its step was.
    extra_time: f64,
}

impl Attempts {
    /// For another search of the same space, which may lower any chain anew.
    pub fn afresh(&self) -> Self {
        Self { lowered: Vec::new(), ..*self }
    }
}

impl Chooser<'_> {
    /// The fastest plan that is found whose program fits, if it takes less than `to_beat`. No chain is lowered twice.
    pub fn realise(
        &self,
        budgets: Budgets,
        to_beat: f64,
        lower: Lower<'_>,
        attempts: &mut Attempts,
    ) -> Result<Option<Finalist>, Error> {
        let most_seconds = if self.space.is_small() { to_beat } else { to_beat / (1.0 + attempts.extra_time) };
        let within = |memory: u64| {
            self.choose(Budgets { memory, ..budgets })
                .filter(|proposal| proposal.fits && proposal.seconds < most_seconds)
        };
        let Some(boldest) = within(budgets.memory) else { return Ok(None) };
        let usual_excess = if self.space.training.is_some() { budgets.memory / USUAL_EXCESS } else { 0 };
        let room = budgets.memory.saturating_sub(attempts.excess.unwrap_or(usual_excess));
        let is_nearly_as_fast = |cautious: &Proposal| cautious.seconds < boldest.seconds * (1.0 + PRICE_OF_CAUTION);
        let cautious = (boldest.peak > room).then(|| within(room)).flatten();
        // Plans of one space have much the same excess, so one that leaves no room for a known excess is not worth lowering.
        let would_overflow = boldest.peak > room && attempts.excess.is_some() && !self.space.is_small();
        let mut proposal = match cautious {
            Some(cautious) if would_overflow || is_nearly_as_fast(&cautious) => cautious,
            None if would_overflow && to_beat.is_finite() => return Ok(None),
            _ => boldest,
        };
        for choice in 0..MOST_CHOICES {
            let mut overshoot = 1;
            if !attempts.lowered.contains(&proposal.chain) {
                let found = lower(&proposal.chain)?;
                let peak = found.memory.peak;
                attempts.lowered.push(proposal.chain.clone());
                attempts.excess = Some(peak.saturating_sub(proposal.peak));
                attempts.extra_time = (found.step_seconds / proposal.seconds - 1.0).max(0.0);
                if budgets.hold(&found) {
                    return Ok((found.step_seconds < to_beat).then_some(Finalist { chain: proposal.chain, found }));
                }
                // A margin that grows, so that an excess that creeps up does not use all the choices.
                overshoot = peak.saturating_sub(budgets.memory).max(1) << choice;
            }
            let Some(next) = within(proposal.peak.saturating_sub(overshoot)) else { break };
            proposal = next;
        }
        Ok(None)
    }
}
