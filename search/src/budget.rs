//! Fits one mesh's plan into a budget for the true peak of memory.
//!
//! The solver budgets what adds up: weights and state. The arena does not add up, and is known only once a plan is
//! lowered. So a plan that overshoots is solved again in two ways: with less left for weights and state, and with a
//! cap on what any one op may need at once. Invariant: the first solve is a relaxation of the user's own budgets, and
//! the lower bound comes from it alone.

use std::time::Instant;

use shardwright_ir::Error;

use crate::space::{Aim, Pinned, TIE_BREAK};
use crate::{Found, SolveSettings, Unsolved};

/// How many caps are tried, and how many tightenings under each.
const CAPS: usize = 6;
const TIGHTENINGS: usize = 4;
/// A plan this close to the bound is not worth more solves.
const CLOSE: f64 = 1e-3;

/// Bytes for everything, and for weights alone.
pub(crate) type Budgets = [u64; 2];

pub(crate) enum Outcome {
    Found(Box<Found>),
    /// No plan was found below the cutoff, and none can take less than this.
    Beaten(f64),
    TooLarge,
}

struct Attempt {
    found: Found,
    working: u64,
}

pub(crate) struct Fitter<'p, 's, 'a> {
    pub(crate) pinned: &'p Pinned<'s, 'a>,
    pub(crate) deadline: Option<Instant>,
}

impl Fitter<'_, '_, '_> {
    /// The fastest plan within the budgets, unless none can take less than `cutoff`.
    pub(crate) fn fastest(&self, [memory, weights]: Budgets, cutoff: Option<f64>) -> Result<Outcome, Error> {
        let ([lasting, least_weights], floor) = self.pinned.least_memory();
        if lasting.saturating_add(floor) > memory || least_weights > weights {
            return Ok(Outcome::TooLarge);
        }
        let relaxed = [memory - floor, weights];
        let mut attempt = match self.solve(Aim::Seconds, memory - lasting, relaxed, cutoff)? {
            Ok(attempt) => attempt,
            Err(Unsolved::Cutoff { lower_bound }) => return Ok(Outcome::Beaten(lower_bound)),
            Err(_) => return Ok(Outcome::TooLarge),
        };
        let (lower_bound, mut cap) = (attempt.found.lower_bound, memory - lasting);
        let mut best: Option<Found> = None;
        let limit = |best: &Option<Found>| best.as_ref().map(|best| best.objective).or(cutoff);
        for _ in 0..CAPS {
            let working = attempt.working;
            let fitted = self.tighten(attempt.found, cap, [memory, weights], limit(&best))?;
            best = fitted.filter(|found| limit(&best).is_none_or(|limit| found.objective < limit)).or(best);
            let enough = |best: &Found| best.timed_out || best.objective <= lower_bound * (1.0 + CLOSE);
            if working <= floor || best.as_ref().is_some_and(enough) {
                break;
            }
            cap = floor.max(working - working.div_ceil(4));
            let Ok(next) = self.solve(Aim::Seconds, cap, relaxed, limit(&best))? else { break };
            attempt = next;
        }
        if best.is_none() && cutoff.is_none() {
            best = self.from_the_smallest([memory, weights])?;
        }
        Ok(match best {
            Some(best) => Outcome::Found(Box::new(Found { lower_bound: lower_bound.min(best.objective), ..best })),
            None if cutoff.is_some() => Outcome::Beaten(lower_bound),
            None => Outcome::TooLarge,
        })
    }

    /// Gives the arena what it took last time, until the plan fits.
    fn tighten(
        &self,
        mut found: Found,
        cap: u64,
        budgets: Budgets,
        cutoff: Option<f64>,
    ) -> Result<Option<Found>, Error> {
        for _ in 0..TIGHTENINGS {
            let memory = found.program.memory();
            let Some(left) = budgets[0].checked_sub(memory.arena).filter(|_| memory.peak > budgets[0]) else { break };
            let Ok(next) = self.solve(Aim::Seconds, cap, [left, budgets[1]], cutoff)? else { break };
            found = next.found;
        }
        Ok(Some(found).filter(|found| found.program.memory().peak <= budgets[0]))
    }

    /// The last resort, which makes sure that a budget equal to the reported smallest is met.
    fn from_the_smallest(&self, budgets: Budgets) -> Result<Option<Found>, Error> {
        let smallest = self.smallest_attempt(budgets[1])?;
        let Some(Attempt { found, working }) = smallest.filter(|a| a.found.program.memory().peak <= budgets[0]) else {
            return Ok(None);
        };
        let left = budgets[0] - found.program.memory().arena;
        if let Ok(faster) = self.solve(Aim::Seconds, working, [left, budgets[1]], None)?
            && let Some(faster) = self.tighten(faster.found, working, budgets, None)?
        {
            return Ok(Some(faster));
        }
        Ok(Some(found))
    }

    /// The plan with the lowest peak that is found within a budget for the weights. Its lower bound means nothing.
    pub(crate) fn smallest(&self, weights: u64) -> Result<Option<Found>, Error> {
        Ok(self.smallest_attempt(weights)?.map(|attempt| attempt.found))
    }

    fn smallest_attempt(&self, weights: u64) -> Result<Option<Attempt>, Error> {
        let (floor, mut cap, mut best) = (self.pinned.least_memory().1, u64::MAX, None::<Attempt>);
        for _ in 0..CAPS {
            let Ok(attempt) = self.solve(Aim::Bytes, cap, [u64::MAX, weights], None)? else { break };
            let working = attempt.working;
            let peak = |attempt: &Attempt| attempt.found.program.memory().peak;
            best = best.filter(|best| peak(best) <= peak(&attempt)).or(Some(attempt));
            if working <= floor {
                break;
            }
            cap = floor.max(working / 2);
        }
        Ok(best)
    }

    fn solve(
        &self,
        aim: Aim,
        cap: u64,
        budgets: Budgets,
        cutoff: Option<f64>,
    ) -> Result<Result<Attempt, Unsolved>, Error> {
        let settings = SolveSettings { deadline: self.deadline, cutoff };
        let solution = match self.pinned.problem(aim, cap)?.solve(budgets, &settings) {
            Ok(solution) => solution,
            Err(Unsolved::Invalid(error)) => return Err(Error::new(format!("a cost is out of range: {error}"))),
            Err(unsolved) => return Ok(Err(unsolved)),
        };
        let (plan, program) = self.pinned.lower(&solution.choices)?;
        let (objective, timed_out) = (self.pinned.seconds(&program)?, solution.timed_out);
        debug_assert!(aim == Aim::Bytes || (solution.cost - objective).abs() <= 2.0 * TIE_BREAK * objective);
        let lower_bound =
            if solution.lower_bound < solution.cost { solution.lower_bound / (1.0 + TIE_BREAK) } else { objective };
        let found = Found { plan, program, objective, lower_bound, timed_out };
        Ok(Ok(Attempt { found, working: self.pinned.working(&solution.choices) }))
    }
}
