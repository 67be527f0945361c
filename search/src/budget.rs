//! Fits one mesh's plan into a budget for the true peak of memory.
//!
//! The solver budgets what adds up: weights and state. The arena does not add up, but every plan has a need, the most
//! that it is certain to use at once. So the plans are divided into bands by their need. A band's top is a cap on the
//! options, and its bottom comes off the budget. The band with the lowest bound is solved next, and if its plan
//! overshoots, it is cut in two at that plan's need. Invariant: every plan that fits is in some band's relaxation, so
//! the least of the bands' bounds holds for the user's own budgets.

use std::time::Instant;

use shardwright_base::deadline;
use shardwright_ir::Error;

use crate::space::{Aim, Pinned, TIE_BREAK};
use crate::{Found, Problem, Solution, SolveSettings, Unsolved};

/// The most bands that are solved, and the most of them whose plans are tightened.
const BANDS: usize = 24;
const TIGHTENED_BANDS: usize = 8;
/// A band is not worth solving for less than this share of the objective.
const CLOSE: f64 = 1e-3;
/// How often a plan whose arena is larger than its need is solved again.
const TIGHTENINGS: usize = 3;
/// The multiples of the price of memory at which bystanders are charged.
const FRUGALITY: [f64; 4] = [0.25, 1.0, 8.0, 64.0];

/// Bytes for everything, and for weights alone.
pub(crate) type Budgets = [u64; 2];

pub(crate) enum Outcome {
    Found(Box<Found>),
    /// No plan was found, and none can take less than this.
    Bound(f64),
    TooLarge,
}

impl Outcome {
    /// The least that a plan can take.
    pub(crate) fn bound(&self) -> f64 {
        match self {
            Self::Found(found) => found.lower_bound,
            Self::Bound(bound) => *bound,
            Self::TooLarge => f64::INFINITY,
        }
    }

    pub(crate) fn of_bound(bound: f64) -> Self {
        if bound.is_finite() { Self::Bound(bound) } else { Self::TooLarge }
    }
}

/// Fits the plans of one mesh, under its pins, into budgets.
pub(crate) trait Fit {
    /// One solve: the fastest plan if it happens to fit, and otherwise a bound. In training, activations are left free,
    /// so that the bound holds for any larger number of micro-batches too.
    fn glance(&self, budgets: Budgets, cutoff: Option<f64>) -> Result<Outcome, Error>;
    /// A closer bound than a glance's, if one is much quicker to find than a plan.
    fn bound(&self, _budgets: Budgets, _cutoff: Option<f64>) -> Result<f64, Error> {
        Ok(0.0)
    }
    /// The fastest plan within the budgets, unless none can take less than `cutoff`.
    fn fastest(&self, budgets: Budgets, cutoff: Option<f64>) -> Result<Outcome, Error>;
    /// The plan with the lowest peak that is found, within a budget for the weights if any plan is. Its lower bound
    /// means nothing.
    fn smallest(&self, weights: u64) -> Result<Option<Found>, Error>;
    /// The problem that gives the lower bound.
    fn problem(&self) -> Result<Problem, Error>;
}

/// The plans that need at least `least` bytes of the arena and at most `cap`. None of them takes less than `bound`.
#[derive(Clone, Copy)]
struct Band {
    least: u64,
    cap: Option<u64>,
    bound: f64,
}

struct Attempt {
    found: Found,
    choices: Vec<usize>,
}

impl Attempt {
    fn peak(&self) -> u64 {
        self.found.program.memory().peak
    }
}

/// A plan, or else the least that one could take: infinity if there is none.
type Solved = Result<Attempt, f64>;

pub(crate) struct Fitter<'s, 'a> {
    pub(crate) pinned: Pinned<'s, 'a>,
    pub(crate) deadline: Option<Instant>,
}

impl Fit for Fitter<'_, '_> {
    fn glance(&self, [memory, weights]: Budgets, cutoff: Option<f64>) -> Result<Outcome, Error> {
        let Some((_, floor)) = self.room([memory, weights]) else { return Ok(Outcome::TooLarge) };
        Ok(match self.solve(Aim::Seconds, None, [memory - floor, weights], cutoff)? {
            Ok(attempt) if attempt.peak() <= memory => Outcome::Found(Box::new(attempt.found)),
            Ok(attempt) => Outcome::Bound(attempt.found.lower_bound),
            Err(bound) => Outcome::of_bound(bound),
        })
    }

    fn fastest(&self, [memory, weights]: Budgets, cutoff: Option<f64>) -> Result<Outcome, Error> {
        let Some((lasting, floor)) = self.room([memory, weights]) else { return Ok(Outcome::TooLarge) };
        let mut bands = vec![Band { least: floor, cap: None, bound: 0.0 }];
        let (mut best, mut settled, mut tightened, mut timed_out) = (None::<Found>, f64::INFINITY, 0, false);
        let mut fastest = None;
        for solved in 0..BANDS {
            let limit = best.as_ref().map(|best| best.objective).or(cutoff);
            bands.sort_by(|a, b| b.bound.total_cmp(&a.bound));
            let Some(band) = bands.last().copied() else { break };
            let close = limit.is_some_and(|limit| band.bound * (1.0 + CLOSE) >= limit);
            timed_out = solved > 0 && !close && deadline::has_passed(self.deadline);
            if close || timed_out {
                break;
            }
            bands.pop();
            let attempt = match self.solve(Aim::Seconds, band.cap, [memory - band.least, weights], limit)? {
                Ok(attempt) => attempt,
                Err(bound) => {
                    settled = settled.min(bound);
                    continue;
                }
            };
            let (bound, objective) = (attempt.found.lower_bound.max(band.bound), attempt.found.objective);
            let saved = objective - *fastest.get_or_insert(objective);
            let need = if attempt.peak() <= memory { 0 } else { self.pinned.need(&attempt.choices)? };
            // A wide band is halved, so that a long run of near-equal needs does not use up the solves.
            let (wide, stored) =
                (need > band.least + band.least / 2, attempt.peak() - attempt.found.program.memory().arena);
            let cut = if wide { need.midpoint(band.least).max(memory - stored + 1).min(need) } else { need };
            let cut = cut.min(memory - lasting + 1);
            if cut > band.least {
                bands.push(Band { cap: Some(cut - 1), bound, ..band });
                let cap = band.cap.or(Some(memory - lasting));
                bands.extend((cut <= memory - lasting).then_some(Band { least: cut, cap, bound }));
                continue;
            }
            settled = settled.min(bound);
            if attempt.peak() <= memory || tightened < TIGHTENED_BANDS {
                tightened += usize::from(attempt.peak() > memory);
                let price = (saved / (band.least - floor).max(1) as f64).max(objective / memory as f64);
                best = faster(best, self.tighten(attempt, [memory, weights], price, limit)?);
            }
        }
        let lower_bound = bands.iter().fold(settled, |least, band| least.min(band.bound));
        let open = cutoff.map_or(lower_bound.is_finite(), |cutoff| !timed_out && lower_bound * (1.0 + CLOSE) < cutoff);
        if best.is_none() && open {
            let found = self.last_resort([memory, weights])?;
            best = found.filter(|found| cutoff.is_none_or(|cutoff| found.objective < cutoff));
        }
        Ok(match best {
            Some(best) => {
                let (lower_bound, timed_out) = (lower_bound.min(best.objective), timed_out || best.timed_out);
                Outcome::Found(Box::new(Found { lower_bound, timed_out, ..best }))
            }
            None => Outcome::of_bound(lower_bound),
        })
    }

    fn smallest(&self, weights: u64) -> Result<Option<Found>, Error> {
        let weights = weights.max(self.pinned.least_memory().0[1]);
        Ok(self.smallest_attempt(weights)?.map(|attempt| attempt.found))
    }

    fn problem(&self) -> Result<Problem, Error> {
        self.pinned.problem(Aim::Seconds, None)
    }
}

impl Fitter<'_, '_> {
    /// The least that any plan has of weights and state, and needs of the arena; unless that is already too much.
    fn room(&self, [memory, weights]: Budgets) -> Option<(u64, u64)> {
        let ([lasting, least_weights], floor) = self.pinned.least_memory();
        (lasting.saturating_add(floor) <= memory && least_weights <= weights).then_some((lasting, floor))
    }

    /// Makes a plan fit whose arena is larger than its need, because bystanders are larger than they might be.
    ///
    /// It is solved again with no need allowed to grow, and with bystanders charged for, from `price` seconds a byte
    /// up. Each result is then given the room for weights and state that its own arena leaves.
    fn tighten(
        &self,
        attempt: Attempt,
        [memory, weights]: Budgets,
        price: f64,
        cutoff: Option<f64>,
    ) -> Result<Option<Found>, Error> {
        if attempt.peak() <= memory {
            return Ok(Some(attempt.found));
        }
        let need = self.pinned.need(&attempt.choices)?;
        let mut best = None::<Found>;
        for aim in FRUGALITY.map(|factor| Aim::Frugal(factor * price)) {
            let mut arena = need;
            for _ in 0..TIGHTENINGS {
                let budgets = [memory.saturating_sub(arena), weights];
                let Ok(next) = self.solve(aim, Some(need), budgets, None)? else { break };
                let beaten =
                    best.as_ref().map(|best| best.objective).or(cutoff).is_some_and(|c| next.found.objective >= c);
                if beaten && arena == need {
                    return Ok(best);
                }
                arena = next.found.program.memory().arena;
                if next.peak() <= memory || beaten {
                    best = faster(best, (next.peak() <= memory).then_some(next.found));
                    break;
                }
            }
            if arena <= need {
                break;
            }
        }
        Ok(best)
    }

    /// Starts from the smallest plan, which makes sure that a budget equal to its reported peak is met.
    fn last_resort(&self, budgets: Budgets) -> Result<Option<Found>, Error> {
        let Some(smallest) = self.smallest_attempt(budgets[1])?.filter(|a| a.peak() <= budgets[0]) else {
            return Ok(None);
        };
        let (cap, left) = (self.pinned.need(&smallest.choices)?, budgets[0] - smallest.found.program.memory().arena);
        let price = smallest.found.objective / budgets[0] as f64;
        let quicker = self.solve(Aim::Seconds, Some(cap), [left, budgets[1]], None)?.ok();
        let quicker = quicker.map(|attempt| self.tighten(attempt, budgets, price, None)).transpose()?.flatten();
        Ok(faster(Some(smallest.found), quicker))
    }

    fn smallest_attempt(&self, weights: u64) -> Result<Option<Attempt>, Error> {
        let (mut cap, mut best) = (None, None::<Attempt>);
        for stride in [0.0, 0.0, 0.02, 0.05, 0.1, 0.25] {
            let Ok(attempt) = self.solve(Aim::Bytes, cap, [u64::MAX, weights], None)? else { break };
            let need = self.pinned.need(&attempt.choices)?;
            best = best.filter(|best| best.peak() <= attempt.peak()).or(Some(attempt));
            let Some(lower) = need.checked_sub(1 + (need as f64 * stride) as u64) else { break };
            cap = Some(lower);
        }
        Ok(best)
    }

    fn solve(&self, aim: Aim, cap: Option<u64>, budgets: Budgets, cutoff: Option<f64>) -> Result<Solved, Error> {
        let mut settings = SolveSettings::default();
        settings.deadline = self.deadline;
        settings.cutoff = cutoff;
        let solution = match solve(&self.pinned.problem(aim, cap)?, budgets, &settings)? {
            Ok(solution) => solution,
            Err(bound) => return Ok(Err(bound)),
        };
        if cap.map(|cap| self.pinned.learn(&solution.choices, cap)).transpose()? == Some(true) {
            return self.solve(aim, cap, budgets, cutoff);
        }
        let found = self.pinned.lower(&solution.choices)?;
        let (objective, timed_out) = (found.objective, solution.timed_out);
        debug_assert!(aim != Aim::Seconds || (solution.cost - objective).abs() <= 2.0 * TIE_BREAK * objective);
        debug_assert!(self.pinned.need(&solution.choices)? <= found.program.memory().arena);
        let proven = solution.lower_bound >= solution.cost;
        let lower_bound = if proven { objective } else { solution.lower_bound / (1.0 + TIE_BREAK) };
        Ok(Ok(Attempt { found: Found { lower_bound, timed_out, ..found }, choices: solution.choices }))
    }
}

/// A solution, or else the least that one could cost: infinity if there is none.
pub(crate) fn solve(
    problem: &Problem,
    budgets: Budgets,
    settings: &SolveSettings,
) -> Result<Result<Solution, f64>, Error> {
    match problem.solve(budgets, settings) {
        Ok(solution) => Ok(Ok(solution)),
        Err(Unsolved::Invalid(error)) => Err(Error::new(format!("a cost is out of range: {error}"))),
        Err(Unsolved::Cutoff { lower_bound } | Unsolved::NotFound { lower_bound }) => Ok(Err(lower_bound)),
        Err(Unsolved::Forbidden | Unsolved::OverBudget { .. }) => Ok(Err(f64::INFINITY)),
        Err(other) => Err(Error::new(other.to_string())),
    }
}

/// The faster of two plans, and of equals the first.
pub(crate) fn faster(first: Option<Found>, second: Option<Found>) -> Option<Found> {
    first.into_iter().chain(second).min_by(|a, b| a.objective.total_cmp(&b.objective))
}
