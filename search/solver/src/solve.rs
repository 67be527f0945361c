//! Drives the stages, and keeps the best assignment and the best bound between them.
//!
//! Invariant: `best` fits the budgets, and no assignment that fits costs less than `lower_bound`.

use shardwright_base::deadline;

use crate::beam::{Beam, Effort};
use crate::hubs::pin_hubs;
use crate::moves::Moves;
use crate::pass::Pass;
use crate::prices::{MOST_PASSES, Planes};
use crate::problem::Problem;
use crate::reduce::{Assignment, Reduced, add_memory};
use crate::schedule::{BOUNDED, Schedule};
use crate::solution::{Solution, SolveSettings, Unsolved};
use crate::walk::Walk;

/// Costs this close, as a fraction, differ only by rounding.
const ROUNDING: f64 = 1e-11;
/// A gap this small, as a fraction of the cost, is worth only a little more work.
const SMALL_GAP: f64 = 5e-4;
/// A gap this large is worth several times the usual work.
const LARGE_GAP: f64 = 5e-3;

/// Caps on memory and time. They count entries and candidates, so the result is the same on every machine.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// The entries of one table.
    pub(crate) table: usize,
    /// The beam's first width.
    pub(crate) width: usize,
    /// The candidates that widening the beam may make on a problem of any size.
    pub(crate) work: usize,
    /// The candidates that it may make besides, for each node that it visits.
    pub(crate) work_per_visit: usize,
}

impl Limits {
    pub(crate) const DEFAULT: Self = Self { table: 1 << 20, width: 8, work: 1 << 20, work_per_visit: 1 << 10 };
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

    pub(crate) fn solve_within(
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
            original: self,
            budgets,
            settings,
            limits,
            room,
            lower_bound: free.least,
            free,
            best: None,
            out_of_reach: f64::INFINITY,
            planes: Planes::default(),
            timed_out: false,
        };
        search.run()?;
        search.finish()
    }
}

struct Search<'a> {
    original: &'a Problem,
    budgets: [u64; 2],
    settings: &'a SolveSettings,
    limits: Limits,
    /// Each budget less the memory that every assignment takes, if it can bind at all.
    room: [Option<u64>; 2],
    /// The pass that leaves memory free.
    free: Pass<'a>,
    best: Option<Assignment>,
    lower_bound: f64,
    /// No allowed assignment costs this much, so a bound this high proves that nothing fits.
    out_of_reach: f64,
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
        if self.best.is_none() {
            self.out_of_reach = self.free.problem.cost_ceiling();
        }
        let priced = self.find_prices();
        if self.free.schedule.is_bounded() && !self.is_over() {
            self.try_pinned_hubs(&priced);
        }
        if !self.is_over() && self.settings.widest != Some(0) {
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

    /// With its hubs fixed, a problem that needed bounded tables can often be solved exactly.
    fn try_pinned_hubs(&mut self, priced: &Pass) {
        let Some(pinned) = pin_hubs(self.original, priced) else { return };
        let cutoff = self.best_cost().min(self.settings.cutoff.unwrap_or(f64::INFINITY));
        let settings = SolveSettings { cutoff: Some(cutoff), ..self.settings.clone() };
        if let Ok(Solution { choices, .. }) = pinned.solve_within(self.budgets, &settings, self.limits) {
            let Reduced { classes, class_of, .. } = self.free.problem;
            let reduced =
                |(&class, option): (&usize, usize)| classes[class].kept.partition_point(|&kept| kept < option);
            self.offer(class_of.iter().zip(choices).map(|pair| reduced(pair) as u32).collect());
        }
    }

    /// Runs ever wider beams, until the gap is closed or no longer worth the work.
    fn widen_beam(&mut self, priced: Pass<'a>, leanest: [Option<Pass<'a>>; 2]) {
        let room = self.room_or_zero();
        let nearby = nearby_prices(priced.prices);
        let mut passes = vec![priced, self.free.clone()];
        let affordable = 16 * self.limits.table / self.free.schedule.priced_entries().max(1);
        for prices in nearby.into_iter().take(2 * (affordable / 2).max(1)) {
            passes.push(self.free.repriced(prices));
            if self.is_over() {
                return;
            }
        }
        let matters = BOUNDED | u8::from(self.room[0].is_some()) | u8::from(self.room[1].is_some()) << 1;
        let mut beam = Beam::new(Walk::new(self.free.schedule, matters), Moves::new(passes, leanest, room), room);

        let (mut width, mut spent) = (self.limits.width, 0);
        let mut ceiling = self.out_of_reach.min(self.settings.cutoff.unwrap_or(f64::INFINITY));
        loop {
            ceiling = ceiling.min(self.best_cost() * (1.0 - ROUNDING));
            let deadline = self.settings.deadline.filter(|_| self.best.is_some());
            let effort =
                Effort { width, work: self.allowance(beam.visits()) - spent, least_width: self.limits.width, deadline };
            let Some(outcome) = beam.run(effort, ceiling) else {
                self.timed_out = true;
                return;
            };
            let mut bound = outcome.cut_bound.min(ceiling);
            if let Some(options) = outcome.options {
                bound = bound.min(self.free.problem.evaluate(options.clone()).cost);
                self.offer(options);
            }
            self.lower_bound = self.lower_bound.max(bound);
            // The first run lists the moves, under a loose ceiling, so its work says little about the next one's.
            let first = width == self.limits.width;
            spent += if first { 0 } else { outcome.work };
            let next = if first { 16 * width * beam.visits() } else { 4 * outcome.work };
            if self.is_over() || outcome.cut_bound.is_infinite() || spent + next > self.allowance(beam.visits()) {
                return;
            }
            width *= 4;
            if self.settings.widest.is_some_and(|widest| width > widest) {
                return;
            }
        }
    }

    /// The work that the gap is worth, in all, on a beam with this many visits.
    fn allowance(&self, visits: usize) -> usize {
        let usual = self.limits.work + self.limits.work_per_visit * visits;
        match 1.0 - self.lower_bound / self.best_cost() {
            ..=SMALL_GAP => self.limits.work / 16,
            ..=LARGE_GAP => usual,
            _ => 4 * usual,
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
        let is_close = self.best.is_some() && self.lower_bound >= self.best_cost() * (1.0 - self.settings.tolerance);
        if is_close || self.is_optimal() || self.is_cut_off() || self.lower_bound >= self.out_of_reach {
            return true;
        }
        self.timed_out = self.best.is_some() && deadline::has_passed(self.settings.deadline);
        self.timed_out
    }

    fn finish(mut self) -> Result<Solution, Unsolved> {
        if self.is_optimal() {
            self.lower_bound = self.best_cost();
        }
        let (problem, lower_bound) = (self.free.problem, self.lower_bound);
        if lower_bound >= self.out_of_reach {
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

/// Prices around the best ones, in pairs, most useful first. A label that has used too little of a budget, or too much, looks as good as any at
/// the best prices, but not at these.
fn nearby_prices(best: [f64; 2]) -> Vec<[f64; 2]> {
    let factors: &[[f64; 2]] = match best.map(|price| price > 0.0) {
        [false, false] => &[],
        [true, true] => &[[0.9, 0.9], [1.1, 1.1], [0.7, 1.0], [1.4, 1.0], [1.0, 0.7], [1.0, 1.4]],
        _ => &[[0.8; 2], [1.25; 2], [0.97; 2], [1.03; 2], [0.5; 2], [2.5; 2]],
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
