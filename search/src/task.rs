//! One space of the outer branch and bound, which is built only once it has a turn.

use shardwright_fit::{Budgets, Finalist, Fit, Turn};
use shardwright_ir::Error;

use crate::Search;
use crate::jobs::Job;

/// A job of one round.
pub(crate) struct Task<'r, 'a> {
    pub(crate) round: usize,
    pub(crate) search: &'r Search<'a>,
    pub(crate) job: Job,
    /// The micro-batches of the next round, if its mesh may go on to that.
    pub(crate) next_micro_batches: Option<usize>,
    pub(crate) state: State<'a>,
    /// The least seconds of its ops alone, once it has been started. With tied axes, no other bound holds for all its plans.
    pub(crate) compute_bound: f64,
    /// Its [serial bound](Fit::serial_bound), once it has been started. It stays 0 unless it trains experts with no fixed `ep`.
    pub(crate) serial_bound: f64,
}

pub(crate) enum State<'a> {
    /// It has no space, yet or any more. None of its plans takes less than this.
    Waiting(f64),
    Open(Box<Fit<'a>>),
    /// Its bound is too high for any of its plans to matter.
    Closed(f64),
    /// Its pins cannot be met.
    Conflict(Error),
}

impl<'a> Task<'_, 'a> {
    pub(crate) fn fit(&self) -> Option<&Fit<'a>> {
        if let State::Open(fit) = &self.state { Some(fit) } else { None }
    }

    pub(crate) fn bound(&self) -> f64 {
        match &self.state {
            State::Waiting(bound) | State::Closed(bound) => *bound,
            State::Open(fit) => fit.bound().min(fit.floor_bound()),
            State::Conflict(_) => f64::INFINITY,
        }
    }

    /// Its bound, if more work on it could beat the incumbent.
    pub(crate) fn promise(&self, incumbent: f64) -> Option<f64> {
        match &self.state {
            State::Waiting(bound) => (*bound < incumbent).then_some(*bound),
            State::Open(fit) => fit.promise(incumbent),
            State::Closed(_) | State::Conflict(_) => None,
        }
    }

    pub(crate) fn take_turn(&mut self, budgets: Budgets, turn: Turn<'_>) -> Result<Option<Finalist>, Error> {
        self.search.check_not_interrupted()?;
        if matches!(self.state, State::Waiting(_)) {
            self.state = self
                .search
                .open(&self.job, budgets, self.next_micro_batches)
                .map_or_else(State::Conflict, |fit| State::Open(Box::new(fit)));
        }
        let State::Open(fit) = &mut self.state else { return Ok(None) };
        if self.serial_bound == 0.0 && self.job.candidate.settings.ep.is_none() && fit.space.trains_experts() {
            self.serial_bound = fit.serial_bound()?;
        }
        self.compute_bound = fit.space.compute_bound();
        let space = fit.space.clone();
        fit.advance(turn, &|chain| self.search.lower(&space, &self.job, chain))
    }
}
