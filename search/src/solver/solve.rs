//! Drives the stages, and keeps the best assignment and the best bound between them.
//!
//! Invariant: `best` fits the budgets, and no assignment that fits costs less than `lower_bound`.

use std::time::Instant;

use super::beam::Beam;
use super::moves::Moves;
use super::pass::Pass;
use super::prices::{MOST_PASSES, Planes};
use super::problem::{Problem, ProblemError};
use super::reduce::{Assignment, Reduced, add_memory};
use super::schedule::{BOUNDED, Schedule};
use super::walk::Walk;

/// Costs this close, as a fraction, differ only by rounding.
const ROUNDING: f64 = 1e-11;
/// A gap this small, as a fraction of the cost, is worth only a little more work.
const SMALL_GAP: f64 = 5e-4;

/// When to stop early.
#[non_exhaustive]
#[derive(Clone, Debug, Default)]
pub struct SolveSettings {
    /// From then on, return as soon as there is an assignment that fits.
    pub deadline: Option<Instant>,
    /// Give up with [`Unsolved::Cutoff`] once nothing can cost less than this.
    pub cutoff: Option<f64>,
}

/// An assignment that fits the budgets.
#[non_exhaustive]
#[derive(Clone, Debug, PartialEq)]
pub struct Solution {
    /// The option that each node takes.
    pub choices: Vec<usize>,
    /// The sum over nodes and edges.
    pub cost: f64,
    /// Nothing that fits costs less. Equal to `cost` when that is proven optimal.
    pub lower_bound: f64,
    /// The memory of each kind that the choices take.
    pub memory: [u64; 2],
    /// Whether the deadline cut the search short.
    pub timed_out: bool,
}

/// Why there is no [`Solution`].
#[non_exhaustive]
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Unsolved {
    /// No assignment has a finite cost.
    #[error("every assignment takes a forbidden option or pair")]
    Forbidden,
    /// No allowed assignment fits the budgets.
    #[error("no assignment fits the memory budget")]
    OverBudget {
        /// The least memory of each kind, taken alone, so both may be within budgets that cannot be met together.
        /// A lower bound if the graph is too dense for exact tables.
        smallest: [u64; 2],
    },
    /// Nothing costs less than [`SolveSettings::cutoff`].
    #[error("no assignment costs less than {lower_bound}")]
    Cutoff {
        /// At least the cutoff.
        lower_bound: f64,
    },
    /// The search found nothing, but did not prove that nothing fits. It takes two tight budgets or a dense graph.
    #[error("found no assignment that fits, though one may exist")]
    NotFound {
        /// Nothing that fits costs less.
        lower_bound: f64,
    },
    /// A node has a cost that is negative, NaN or too large.
    #[error(transparent)]
    Invalid(ProblemError),
}

/// Caps on memory and time. They count entries and candidates, so the result is the same on every machine.
#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    /// The entries of one table.
    pub(super) table: usize,
    /// The beam's first width.
    pub(super) width: usize,
    /// The candidates that widening the beam may make on a problem of any size.
    pub(super) work: usize,
    /// The candidates that it may make besides, for each node that it visits.
    pub(super) work_per_visit: usize,
}

impl Limits {
    pub(super) const DEFAULT: Self = Self { table: 1 << 20, width: 8, work: 1 << 20, work_per_visit: 1 << 10 };
}

impl Problem {
    /// Finds the cheapest assignment whose memory of each kind is within its budget; [`u64::MAX`] is no budget.
    ///
    /// Time and memory are capped, so on a hard problem the result may be short of optimal: its `lower_bound` says
    /// by how much at most. Without a deadline, it is the same on every machine.
    ///
    /// # Errors
    /// See [`Unsolved`].
    pub fn solve(&self, budgets: [u64; 2], settings: &SolveSettings) -> Result<Solution, Unsolved> {
        self.solve_within(budgets, settings, Limits::DEFAULT)
    }

    pub(super) fn solve_within(
        &self,
        budgets: [u64; 2],
        settings: &SolveSettings,
        limits: Limits,
    ) -> Result<Solution, Unsolved> {
        let problem = &Reduced::new(self)?;
        let schedule = &Schedule::new(problem, limits.table);
        let free = Pass::of_cost(problem, schedule);
        if free.least.is_infinite() {
            return Err(Unsolved::Forbidden);
        }
        if (0..2).any(|kind| budgets[kind] < problem.floor[kind]) {
            return Err(over_budget(&free));
        }
        let room = [0, 1].map(|kind| {
            let room = budgets[kind] - problem.floor[kind];
            (budgets[kind] != u64::MAX && room < problem.span[kind]).then_some(room)
        });
        let mut search = Search {
            settings,
            limits,
            room,
            lower_bound: free.least,
            free,
            best: None,
            planes: Planes::default(),
            timed_out: false,
        };
        search.run()?;
        search.finish()
    }
}

struct Search<'a> {
    settings: &'a SolveSettings,
    limits: Limits,
    /// Each budget less the memory that every assignment takes, if it can bind at all.
    room: [Option<u64>; 2],
    /// The pass that leaves memory free.
    free: Pass<'a>,
    best: Option<Assignment>,
    lower_bound: f64,
    planes: Planes,
    timed_out: bool,
}

impl<'a> Search<'a> {
    fn run(&mut self) -> Result<(), Unsolved> {
        self.offer(self.free.best_options());
        if self.is_optimal() && !self.is_cut_off() {
            self.shed_memory();
        }
        if self.is_over() {
            return Ok(());
        }
        let leanest = self.leanest_passes()?;
        let priced = self.find_prices();
        if !self.is_over() {
            self.widen_beam(priced, leanest);
        }
        Ok(())
    }

    /// Takes note of an assignment, and keeps it if it is the best that fits.
    fn offer(&mut self, options: Vec<u32>) {
        let offered = self.free.problem.evaluate(options);
        if offered.cost.is_infinite() {
            return;
        }
        let overshoot =
            [0, 1].map(|kind| self.room[kind].map_or(0, |room| i128::from(offered.memory[kind]) - i128::from(room)));
        self.planes.add(offered.cost, overshoot.map(|bytes| bytes as f64));
        let beats = |best: &Assignment| {
            // The same costs, added in another order, must count as a tie.
            let is_tied = (offered.cost - best.cost).abs() <= best.cost * ROUNDING / 100.0;
            if is_tied { offered.memory < best.memory } else { offered.cost < best.cost }
        };
        if overshoot.iter().all(|&bytes| bytes <= 0) && self.best.as_ref().is_none_or(beats) {
            self.best = Some(offered);
        }
    }

    /// Among the assignments that tie with the optimum, looks for the one with the least memory, by prices too low
    /// to outweigh any real difference in cost.
    fn shed_memory(&mut self) {
        let Some(best) = self.best.as_ref().filter(|best| best.memory != [0; 2]) else { return };
        let price = 1e-9 * best.cost.max(1e-200) / (best.memory[0] as f64 + best.memory[1] as f64);
        self.offer(self.free.repriced([price, price / 1024.0]).best_options());
    }

    /// Minimises each kind of memory that has a budget, which gives assignments that fit or proves that none does.
    fn leanest_passes(&mut self) -> Result<[Option<Pass<'a>>; 2], Unsolved> {
        let mut passes = [None, None];
        for kind in 0..2 {
            let Some(room) = self.room[kind] else { continue };
            let pass = leanest_pass(&self.free, kind, passes[0].as_ref());
            if pass.least > room as f64 {
                return Err(over_budget(&self.free));
            }
            self.offer(pass.best_options());
            passes[kind] = Some(pass);
        }
        Ok(passes)
    }

    /// Raises the bound as far as prices can, and returns the pass that did best.
    fn find_prices(&mut self) -> Pass<'a> {
        let room = self.room_or_zero();
        let mut best = self.free.clone();
        let mut tried = vec![best.prices];
        while tried.len() <= MOST_PASSES
            && let Some((prices, peak)) = self.planes.peak()
            && self.lower_bound < peak * (1.0 - ROUNDING)
            && !tried.contains(&prices)
        {
            let pass = self.free.repriced(prices);
            tried.push(prices);
            self.offer(pass.best_options());
            if pass.bound(room) >= self.lower_bound {
                self.lower_bound = pass.bound(room);
                best = pass;
            }
            // Checked last, so that even a deadline in the past gets one assignment that weighs cost against memory.
            if self.is_over() {
                break;
            }
        }
        best
    }

    /// Runs ever wider beams, until the gap is closed or no longer worth the work.
    fn widen_beam(&mut self, priced: Pass<'a>, leanest: [Option<Pass<'a>>; 2]) {
        let room = self.room_or_zero();
        let nearby = nearby_prices(priced.prices);
        let mut passes = vec![priced, self.free.clone()];
        for prices in nearby {
            passes.push(self.free.repriced(prices));
            if self.is_over() {
                return;
            }
        }
        let matters = BOUNDED | u8::from(self.room[0].is_some()) | u8::from(self.room[1].is_some()) << 1;
        let mut beam = Beam::new(Walk::new(self.free.schedule, matters), Moves::new(passes, leanest, room), room);

        let mut allowance = self.limits.work + self.limits.work_per_visit * beam.visits();
        let (mut width, mut spent) = (self.limits.width, 0);
        let mut ceiling = self.settings.cutoff.unwrap_or(f64::INFINITY).min(f64::INFINITY);
        loop {
            ceiling = ceiling.min(self.best_cost() * (1.0 - ROUNDING));
            let deadline = self.settings.deadline.filter(|_| self.best.is_some());
            let Some(outcome) = beam.run(width, ceiling, || deadline.is_some_and(|at| Instant::now() >= at)) else {
                self.timed_out = true;
                return;
            };
            let mut bound = outcome.cut_bound.min(ceiling);
            if let Some(options) = outcome.options {
                bound = bound.min(self.free.problem.evaluate(options.clone()).cost);
                self.offer(options);
            }
            self.lower_bound = self.lower_bound.max(bound);
            spent += outcome.work;
            if self.lower_bound >= self.best_cost() * (1.0 - SMALL_GAP) {
                allowance = allowance.min(self.limits.work / 16);
            }
            if self.is_over() || outcome.cut_bound.is_infinite() || spent + 4 * outcome.work > allowance {
                return;
            }
            width *= 4;
        }
    }

    /// A kind without a budget has no price and is not tracked, so any number would do for it.
    fn room_or_zero(&self) -> [f64; 2] {
        self.room.map(|room| room.unwrap_or(0) as f64)
    }

    fn best_cost(&self) -> f64 {
        self.best.as_ref().map_or(f64::INFINITY, |best| best.cost)
    }

    fn is_optimal(&self) -> bool {
        self.best.is_some() && self.lower_bound >= self.best_cost() * (1.0 - ROUNDING)
    }

    fn is_cut_off(&self) -> bool {
        self.settings.cutoff.is_some_and(|cutoff| cutoff.is_finite() && self.lower_bound >= cutoff)
    }

    fn is_over(&mut self) -> bool {
        if self.is_optimal() || self.is_cut_off() {
            return true;
        }
        self.timed_out = self.best.is_some() && self.settings.deadline.is_some_and(|at| Instant::now() >= at);
        self.timed_out
    }

    fn finish(mut self) -> Result<Solution, Unsolved> {
        if self.is_optimal() {
            self.lower_bound = self.best_cost();
        }
        let (problem, lower_bound) = (self.free.problem, self.lower_bound);
        if lower_bound.is_infinite() {
            return Err(if self.room == [None; 2] { Unsolved::Forbidden } else { over_budget(&self.free) });
        }
        if self.is_cut_off() {
            return Err(Unsolved::Cutoff { lower_bound });
        }
        let Assignment { options, cost, memory } = self.best.ok_or(Unsolved::NotFound { lower_bound })?;
        let original = |(&class, option): (&usize, u32)| problem.classes[class].kept[option as usize];
        let choices = problem.class_of.iter().zip(options).map(original).collect();
        Ok(Solution {
            choices,
            cost,
            lower_bound,
            memory: add_memory(problem.floor, memory),
            timed_out: self.timed_out,
        })
    }
}

/// Prices around the best ones. A label that has used too little of a budget, or too much, looks as good as any at
/// the best prices, but not at these.
fn nearby_prices(best: [f64; 2]) -> Vec<[f64; 2]> {
    let factors: &[[f64; 2]] = match best.map(|price| price > 0.0) {
        [false, false] => &[],
        [true, true] => &[[0.9, 0.9], [1.1, 1.1], [0.7, 1.0], [1.4, 1.0], [1.0, 0.7], [1.0, 1.4]],
        _ => &[[0.97; 2], [1.03; 2], [0.8; 2], [1.25; 2], [0.5; 2], [2.5; 2]],
    };
    factors.iter().map(|factors| [best[0] * factors[0], best[1] * factors[1]]).collect()
}

/// The pass that minimises one kind of memory. It shares what it can with that of the `other` kind.
fn leanest_pass<'a>(free: &Pass<'a>, kind: usize, other: Option<&Pass<'a>>) -> Pass<'a> {
    let prices = if kind == 0 { [1.0, 0.0] } else { [0.0, 1.0] };
    other.map_or_else(|| Pass::of_memory(free.problem, free.schedule, prices), |other| other.repriced(prices))
}

fn over_budget(free: &Pass) -> Unsolved {
    let first = leanest_pass(free, 0, None);
    let second = leanest_pass(free, 1, Some(&first));
    Unsolved::OverBudget { smallest: add_memory(free.problem.floor, [first.least as u64, second.least as u64]) }
}
