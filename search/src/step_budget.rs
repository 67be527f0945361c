//! Fits one mesh's training step into a budget for the true peak of memory.
//!
//! The solver budgets what is certain: state, and what the backward pass keeps. That gives the lower bound. The true peak
//! is higher by a few blocks' transients, so the problem is solved again with that excess taken off the budget. Where
//! that leaves a gap, as when the transients are what must shrink, it is tried once more with a guess at each option's.

use std::time::Instant;

use shardwright_base::deadline;
use shardwright_ir::Error;

use crate::budget::{Budgets, Fit, Outcome, faster, solve};
use crate::space::{Counting, PinnedStep, TIE_BREAK};
use crate::{Found, SolveSettings};

/// The solver stops once it is this close to its bound, as a share of the objective.
const TOLERANCE: f64 = 1e-3;
/// What a wider beam would close is mostly the size of one layer's choice, and so no real gap.
const WIDEST: usize = 32;
/// A plan this close to the bound ends the fitting.
pub(crate) const CLOSE: f64 = 4e-3;
/// A plan this far from the bound is worth the second way of counting.
const FAR: f64 = 8e-3;
/// How often the budget is corrected, with each way of counting.
const CORRECTIONS: usize = 4;
/// The smallest plan is looked for with all its bytes worth so many times its least seconds. The highest price does not
/// always give it: a few bytes that are counted may then be saved by a conversion whose large buffers are not.
const THRIFT: [f64; 4] = [16.0, 256.0, 8192.0, 1e8];

pub(crate) struct StepFitter<'s, 'a> {
    pub(crate) pinned: PinnedStep<'s, 'a>,
    pub(crate) deadline: Option<Instant>,
}

struct Attempt {
    choices: Vec<usize>,
    /// What the solver paid, unless that includes a price for memory.
    cost: Option<f64>,
    lower_bound: f64,
    timed_out: bool,
}

impl StepFitter<'_, '_> {
    /// Choices, or else the least that a plan could take: infinity if there is none.
    fn solve(&self, counting: Counting, budgets: Budgets, cutoff: Option<f64>) -> Result<Result<Attempt, f64>, Error> {
        self.solve_at(0.0, WIDEST, counting, budgets, cutoff)
    }

    fn solve_at(
        &self,
        price: f64,
        widest: usize,
        counting: Counting,
        budgets: Budgets,
        cutoff: Option<f64>,
    ) -> Result<Result<Attempt, f64>, Error> {
        let least = self.pinned.least_memory(counting);
        if least[0] > budgets[0] || least[1] > budgets[1] {
            return Ok(Err(f64::INFINITY));
        }
        let mut settings = SolveSettings::default();
        settings.deadline = self.deadline;
        settings.cutoff = cutoff;
        settings.tolerance = TOLERANCE;
        settings.widest = Some(widest);
        let solution = match solve(&self.pinned.problem(counting, price)?, budgets, &settings)? {
            Ok(solution) => solution,
            Err(bound) => return Ok(Err(bound)),
        };
        let (mut choices, proven) = (solution.choices, solution.lower_bound >= solution.cost);
        self.pinned.tidy(&mut choices)?;
        let lower_bound = if proven { solution.cost } else { solution.lower_bound / (1.0 + TIE_BREAK) };
        let cost = (price == 0.0).then_some(solution.cost);
        Ok(Ok(Attempt { choices, cost, lower_bound, timed_out: solution.timed_out }))
    }

    fn lower(&self, attempt: &Attempt) -> Result<Found, Error> {
        let found = self.pinned.lower(self.pinned.plan(&attempt.choices)?)?;
        debug_assert!(attempt.cost.is_none_or(|cost| (cost - found.objective).abs() <= 2.0 * TIE_BREAK * cost));
        debug_assert!(self.pinned.bytes(&attempt.choices, Counting::Kept) <= found.program.memory().peak);
        Ok(Found { lower_bound: attempt.lower_bound.min(found.objective), timed_out: attempt.timed_out, ..found })
    }

    /// Solves again and again, each time with the last plan's uncounted bytes taken off the budget.
    fn correct(
        &self,
        counting: Counting,
        start: (&[usize], u64),
        [memory, weights]: Budgets,
        bound: f64,
        cutoff: Option<f64>,
    ) -> Result<Option<Found>, Error> {
        let room_beside = |choices: &[usize], peak: u64| {
            self.pinned.bytes(choices, counting).saturating_add(memory).saturating_sub(peak)
        };
        let (mut room, mut best) = (room_beside(start.0, start.1), None::<Found>);
        // Rooms known to give nothing better, and to give a plan that overshoots.
        let (mut low, mut high) = (self.pinned.least_memory(counting)[0], u64::MAX);
        for round in 0..CORRECTIONS {
            let limit = best.as_ref().map(|best| best.objective).or(cutoff);
            room = if room < low || room >= high { low.midpoint(high.min(memory).max(low)) } else { room };
            let Ok(attempt) = self.solve(counting, [room, weights], limit)? else {
                // Less room cannot do better, and more is in doubt unless the excess has shrunk.
                if limit.is_some() {
                    break;
                }
                low = room + 1;
                continue;
            };
            if limit.is_some_and(|limit| attempt.cost >= Some(limit)) {
                break;
            }
            let found = self.lower(&attempt)?;
            let (peak, used) = (found.program.memory().peak, self.pinned.bytes(&attempt.choices, counting));
            let next = room_beside(&attempt.choices, peak);
            if peak > memory {
                // A margin that grows, so that an excess that creeps up does not use all the rounds.
                (high, room) = (used, next.saturating_sub((peak - memory) / 2 * round as u64));
            } else {
                let worth = next > room + memory / 200 && found.objective > bound * (1.0 + CLOSE);
                (low, room, best) = (room + 1, next, faster(best, Some(found)));
                if !worth || self.is_late() {
                    break;
                }
            }
        }
        Ok(best)
    }

    fn is_late(&self) -> bool {
        deadline::has_passed(self.deadline)
    }

    fn smallest_attempt(&self, weights: u64) -> Result<Option<(Vec<usize>, Found)>, Error> {
        let fair = self.pinned.compute_bound() / self.pinned.least_memory(Counting::All)[0].max(1) as f64;
        let (mut tried, mut best) = (Vec::new(), None::<(Vec<usize>, Found)>);
        for thrift in THRIFT {
            let Ok(attempt) = self.solve_at(thrift * fair, WIDEST, Counting::All, [u64::MAX, weights], None)? else {
                break;
            };
            if std::mem::replace(&mut tried, attempt.choices.clone()) != attempt.choices {
                let found = self.lower(&attempt)?;
                let is_smaller = |best: &(_, Found)| best.1.program.memory().peak <= found.program.memory().peak;
                best = best.filter(is_smaller).or(Some((attempt.choices, found)));
            }
        }
        Ok(best)
    }
}

impl Fit for StepFitter<'_, '_> {
    fn glance(&self, budgets: Budgets, cutoff: Option<f64>) -> Result<Outcome, Error> {
        let attempt = match self.solve(Counting::State, budgets, cutoff)? {
            Ok(attempt) => attempt,
            Err(bound) => return Ok(Outcome::of_bound(bound)),
        };
        if self.pinned.bytes(&attempt.choices, Counting::Kept) <= budgets[0] {
            let found = self.lower(&attempt)?;
            if found.program.memory().peak <= budgets[0] {
                return Ok(Outcome::Found(Box::new(found)));
            }
        }
        Ok(Outcome::Bound(attempt.lower_bound))
    }

    fn bound(&self, budgets: Budgets, cutoff: Option<f64>) -> Result<f64, Error> {
        Ok(self
            .solve_at(0.0, 0, Counting::Kept, budgets, cutoff)?
            .map_or_else(|bound| bound, |attempt| attempt.lower_bound))
    }

    fn fastest(&self, budgets: Budgets, cutoff: Option<f64>) -> Result<Outcome, Error> {
        let attempt = match self.solve(Counting::Kept, budgets, cutoff)? {
            Ok(attempt) => attempt,
            Err(bound) => return Ok(Outcome::of_bound(bound)),
        };
        let first = self.lower(&attempt)?;
        let (bound, start) = (first.lower_bound, (&attempt.choices[..], first.program.memory().peak));
        if start.1 <= budgets[0] {
            return Ok(Outcome::Found(Box::new(first)));
        }
        let mut best = self.correct(Counting::Kept, start, budgets, bound, cutoff)?;
        let limit = |best: &Option<Found>| best.as_ref().map(|best| best.objective).or(cutoff);
        let is_open =
            |best: &Option<Found>| limit(best).is_none_or(|limit| limit > bound * (1.0 + FAR) && !self.is_late());
        if is_open(&best) {
            let other = self.correct(Counting::All, start, budgets, bound, limit(&best))?;
            best = faster(best, other);
        }
        // Starting from the smallest plan makes sure that a budget equal to its reported peak is met.
        if best.is_none()
            && cutoff.is_none()
            && let Some((choices, smallest)) =
                self.smallest_attempt(budgets[1])?.filter(|one| one.1.program.memory().peak <= budgets[0])
        {
            let start = (&choices[..], smallest.program.memory().peak);
            let other = self.correct(Counting::All, start, budgets, bound, Some(smallest.objective))?;
            best = faster(Some(smallest), other);
        }
        Ok(best.map_or(Outcome::Bound(bound), |best| {
            let timed_out = best.timed_out || (self.is_late() && best.objective > bound * (1.0 + CLOSE));
            Outcome::Found(Box::new(Found { lower_bound: bound.min(best.objective), timed_out, ..best }))
        }))
    }

    fn smallest(&self, weights: u64) -> Result<Option<Found>, Error> {
        let weights = weights.max(self.pinned.least_memory(Counting::State)[1]);
        Ok(self.smallest_attempt(weights)?.map(|smallest| smallest.1))
    }

    fn problem(&self) -> Result<crate::Problem, Error> {
        self.pinned.problem(Counting::Kept, 0.0)
    }
}
