//! One space of the outer branch and bound, which is built only as far as its turns need it.

use shardwright_fit::{Budgets, Finalist, Fit, Turn, Work};
use shardwright_ir::Error;

use crate::Search;
use crate::jobs::Job;
use crate::outer::REGULAR_MARGIN;
use crate::spaces::Begun;

/// A job of one round.
pub(crate) struct Task<'r, 'a> {
    pub(crate) round: usize,
    pub(crate) search: &'r Search<'a>,
    pub(crate) job: Job,
    /// The micro-batches of the next round, if its mesh may go on to that.
    pub(crate) next_micro_batches: Option<usize>,
    pub(crate) state: State<'a>,
    /// Whether its first turn builds only a part of its space.
    pub(crate) begins_in_part: bool,
    /// Set once it has been started. If its space was built whole at once, this counts the ops and no conversions.
    pub(crate) work: Option<Work>,
}

pub(crate) enum State<'a> {
    /// It has no space, yet or any more. None of its plans takes less than this.
    Waiting(f64),
    /// It has a part of its space.
    Begun(Begun<'a>),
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

    pub(crate) fn is_begun(&self) -> bool {
        matches!(self.state, State::Begun(_))
    }

    /// Whether it holds a space, or a part of one.
    pub(crate) fn has_a_space(&self) -> bool {
        self.is_begun() || self.fit().is_some()
    }

    /// The least seconds of its ops alone, or 0 until it has been started.
    pub(crate) fn compute_bound(&self) -> f64 {
        self.work.map_or(0.0, |work| work.of_the_ops)
    }

    /// The least seconds of its forward and backward passes that are known.
    pub(crate) fn work_bound(&self) -> f64 {
        self.work.map_or(0.0, |work| work.seconds)
    }

    /// It holds for its own plans, and for those of later rounds that it has yet to hand on.
    pub(crate) fn bound(&self) -> f64 {
        match &self.state {
            State::Waiting(bound) | State::Closed(bound) => *bound,
            State::Begun(begun) if self.next_micro_batches.is_some() => begun.work.with_more_micro_batches(),
            State::Begun(begun) => begun.work.seconds,
            State::Open(fit) => fit.bound().min(fit.floor_bound()),
            State::Conflict(_) => f64::INFINITY,
        }
    }

    /// Its bound, if more work on it could beat the incumbent.
    pub(crate) fn promise(&self, incumbent: f64) -> Option<f64> {
        match &self.state {
            State::Waiting(bound) => (*bound < incumbent).then_some(*bound),
            // A regular plan that is a little slower could be preferred, and is looked for only in whole spaces.
            State::Begun(_) => Some(self.bound()).filter(|&bound| bound < incumbent * (1.0 + REGULAR_MARGIN)),
            State::Open(fit) => fit.promise(incumbent),
            State::Closed(_) | State::Conflict(_) => None,
        }
    }

    pub(crate) fn take_turn(&mut self, budgets: Budgets, turn: Turn<'_>) -> Result<Option<Finalist>, Error> {
        self.search.check_not_interrupted()?;
        if std::mem::take(&mut self.begins_in_part) && !turn.may_lower {
            self.begin();
            if self.bound() > turn.yield_at || self.promise(turn.incumbent).is_none() {
                return Ok(None);
            }
        }
        if matches!(self.state, State::Waiting(_) | State::Begun(_)) {
            self.open(budgets);
        }
        let State::Open(fit) = &mut self.state else { return Ok(None) };
        let space = fit.space.clone();
        fit.advance(turn, &|chain| self.search.lower(&space, &self.job, chain))
    }

    fn begin(&mut self) {
        match self.search.begin(&self.job) {
            Ok(Some(begun)) => {
                self.work = Some(begun.work);
                self.state = State::Begun(begun);
            }
            Ok(None) => {}
            Err(conflict) => self.state = State::Conflict(conflict),
        }
    }

    fn open(&mut self, budgets: Budgets) {
        let earlier = std::mem::replace(&mut self.state, State::Waiting(0.0));
        let begun = if let State::Begun(begun) = earlier { Some(begun) } else { None };
        self.state = match self.search.open(&self.job, begun, budgets, self.next_micro_batches) {
            Ok(mut fit) => {
                fit.raise_floor(*self.work.get_or_insert_with(|| Work::of_the_ops(&fit.space)));
                State::Open(Box::new(fit))
            }
            Err(conflict) => State::Conflict(conflict),
        };
    }
}
