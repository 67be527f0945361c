//! The Lagrangian relaxation of a part of a space, solved by column generation.
//!
//! A *column* is a plan. A small linear program finds the best mix of the columns so far, and multipliers for the
//! constraints. The cheapest plan at those multipliers is the next column. A constraint joins once the mix breaks it.
//!
//! The linear program's multipliers swing widely while it has few columns. Those of a similar mesh often give a close bound at once.
//!
//! Invariant: the bound comes from pricing alone, so it holds whatever the linear program's rounding makes of the multipliers.

mod mix;

use std::ops::RangeInclusive;
use std::sync::Arc;

use index_vec::IndexVec;
use shardwright_ir::Error;
use shardwright_space::{Allowed, BlockId, Chain, Slots, Space, TIE_BREAK, Usage};

pub(super) use self::mix::Mix;
use self::mix::Row;
use super::cells::local_peak;
use super::constraints::{Constraint, Load, Prices};
use super::contention::Contention;
use super::pricing::{Oracle, Share, shares};
use super::{Budgets, Staging, overlap};

/// The relaxation is solved once its bound is within this share of its mix.
const TOLERANCE: f64 = 5e-4;
const TOLERANCE_IF_SMALL: f64 = 1e-9;
/// The most columns that one relaxation makes. Training with a binding budget takes about 25.
const MOST_ROUNDS: usize = 60;
/// Among plans that cost the same, these prices favour less work in the background, and fewer persistent bytes.
const TIE_PRICE: f64 = 1e-8;

/// A plan of the whole graph, with what it adds up to.
#[derive(Debug)]
pub(super) struct Column {
    pub(super) chain: Chain,
    pub(super) load: Load,
    /// The seconds that nothing can hide, on one stage.
    pub(super) seconds: f64,
    pub(super) peak: f64,
    /// The most bytes that any one of its folded layers has alive.
    pub(super) local_peak: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Progress {
    Improving,
    Converged,
    /// No plan of this part of the space fits.
    Infeasible,
}

/// The multipliers of one relaxation, as a guess for another.
#[derive(Clone, Debug)]
pub struct Multipliers {
    /// They apply to any space with the same moments.
    slots: IndexVec<BlockId, Slots>,
    of_constraints: Vec<(Constraint, f64)>,
}

/// Some of a space's plans.
#[derive(Clone, Debug)]
pub(super) struct Part {
    pub(super) allowed: Allowed,
    pub(super) local_peaks: RangeInclusive<u64>,
    pub(super) contention: Contention,
}

#[derive(Clone, Debug)]
pub(super) struct Relaxation {
    pub(super) allowed: Allowed,
    pub(super) budgets: Budgets,
    /// The range in which the largest local peak of the folded layers lies.
    pub(super) local_peaks: RangeInclusive<u64>,
    pub(super) contention: Contention,
    /// No plan of this part of the space that fits takes less.
    pub(super) bound: f64,
    /// The same for its seconds as they are priced here.
    priced_bound: f64,
    staging: Staging,
    /// The prices of the seconds that nothing can hide.
    serial: Prices,
    /// The oldest first.
    pub(super) columns: Vec<Arc<Column>>,
    pub(super) mix: Option<Mix>,
    oracle: Oracle,
    rows: Vec<Row>,
    /// The constraints on overlap that no mix has broken yet.
    waiting: Vec<Row>,
    /// Multipliers to price at once instead, one for each row.
    guessed: Option<Vec<f64>>,
    has_guessed: bool,
    rounds: usize,
    has_converged: bool,
}

impl Relaxation {
    pub(super) fn new(space: &Space<'_>, allowed: Allowed, budgets: Budgets) -> Self {
        Self::staged(space, allowed, budgets, Staging::ONE_STAGE)
    }

    /// The relaxation of a pipeline whose stages all have the space's mesh.
    pub(super) fn staged(space: &Space<'_>, allowed: Allowed, budgets: Budgets, staging: Staging) -> Self {
        let row = |constraint| Row::new(space, &staging, constraint);
        let overlaps = overlap::constraints(space, staging.micro_batches(space), staging.stages == 1.0);
        Self {
            oracle: Oracle::new(space, &allowed, u64::MAX),
            local_peaks: 0..=u64::MAX,
            allowed,
            budgets,
            contention: Contention::unknown(),
            bound: 0.0,
            priced_bound: 0.0,
            staging,
            serial: staging.serial_seconds(space),
            columns: Vec::new(),
            mix: None,
            rows: Vec::new(),
            waiting: overlaps.into_iter().map(row).collect(),
            guessed: None,
            has_guessed: false,
            rounds: 0,
            has_converged: false,
        }
    }

    /// The relaxation of a part of this one's plans, which starts from the columns that lie in it.
    pub(super) fn narrowed(&self, space: &Space<'_>, Part { allowed, local_peaks, contention }: Part) -> Self {
        let mut narrowed = Self {
            columns: Vec::new(),
            serial: self.serial.clone(),
            oracle: self.oracle.narrowed(space, &allowed, *local_peaks.end()),
            rows: self.rows.clone(),
            waiting: self.waiting.clone(),
            mix: None,
            guessed: None,
            has_guessed: true,
            rounds: 0,
            has_converged: false,
            priced_bound: 0.0,
            allowed,
            local_peaks,
            contention,
            ..*self
        };
        narrowed.start_from(space, &self.columns);
        narrowed
    }

    /// Mixes those of some columns that lie in its part of the space.
    pub(super) fn start_from(&mut self, space: &Space<'_>, columns: &[Arc<Column>]) {
        let lies_in_it = |column: &&Arc<Column>| {
            let is_allowed = |share: &Share<'_>| space.is_allowed(&self.allowed, share.block, share.plan);
            column.local_peak <= *self.local_peaks.end() && shares(space, &column.chain).iter().all(is_allowed)
        };
        self.columns = columns.iter().filter(lies_in_it).cloned().collect();
        self.remix(space);
    }

    pub(super) fn part(&self) -> Part {
        Part {
            allowed: self.allowed.clone(),
            local_peaks: self.local_peaks.clone(),
            contention: self.contention.clone(),
        }
    }

    pub(super) fn is_solved(&self) -> bool {
        self.has_converged
    }

    pub(super) fn multipliers(&self, space: &Space<'_>) -> Multipliers {
        let binding = self.rows.iter().filter(|row| row.multiplier > 0.0);
        Multipliers {
            slots: space.timeline.slots.clone(),
            of_constraints: binding.map(|row| (row.constraint.clone(), row.multiplier)).collect(),
        }
    }

    /// Has it price next at another relaxation's multipliers, as far as it has their constraints. Any give a true bound.
    pub(super) fn guess(&mut self, space: &Space<'_>, guess: &Multipliers) {
        if self.has_guessed || space.is_small() || guess.slots != space.timeline.slots {
            return;
        }
        self.has_guessed = true;
        let mut multipliers = vec![0.0; self.rows.len()];
        for (constraint, multiplier) in &guess.of_constraints {
            let is_its_row = |row: &Row| row.constraint == *constraint;
            self.rows.extend(self.waiting.extract_if(.., |row| is_its_row(row)));
            if !self.rows.iter().any(is_its_row) && self.staging.holds_anywhere(constraint) {
                self.rows.push(Row::new(space, &self.staging, constraint.clone()));
            }
            multipliers.resize(self.rows.len(), 0.0);
            if let Some(position) = self.rows.iter().position(is_its_row) {
                multipliers[position] = *multiplier;
            }
        }
        self.guessed = Some(multipliers);
    }

    /// Adds columns until it is solved. Says whether any plan could fit, and take at most so many seconds.
    pub(super) fn solve(&mut self, space: &Space<'_>, most_seconds: f64) -> Result<bool, Error> {
        Ok(self.improve_until(space, |node| node.bound > most_seconds)? && self.bound <= most_seconds)
    }

    /// Adds columns until it is solved or settled. Says whether any plan could fit.
    pub(super) fn improve_until(
        &mut self,
        space: &Space<'_>,
        is_settled: impl Fn(&Self) -> bool,
    ) -> Result<bool, Error> {
        while !self.is_solved() && !is_settled(self) {
            if self.improve(space)? == Progress::Infeasible {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Adds one column.
    pub(super) fn improve(&mut self, space: &Space<'_>) -> Result<Progress, Error> {
        let is_guessed = self.guessed.is_some();
        let multipliers = self.guessed.take().unwrap_or_else(|| self.latest_multipliers());
        let prices = self.prices_at(space, &multipliers);
        let Some(cheapest) = self.oracle.cheapest(space, &self.allowed, &prices)? else {
            return Ok(Progress::Infeasible);
        };
        let budgeted = self.budgeted(&multipliers);
        let priced_bound = (cheapest.least - budgeted) / (1.0 + 2.0 * TIE_BREAK);
        self.priced_bound = self.priced_bound.max(priced_bound);
        self.bound = self.bound.max(self.contention.bound(self.priced_bound));
        let column = Column::new(space, cheapest.chain)?;
        let tolerance = if space.is_small() { TOLERANCE_IF_SMALL } else { TOLERANCE };
        let is_close = |mix: &Mix, seconds: f64| seconds >= mix.seconds * (1.0 - tolerance);
        let gains_nothing = self.mix.as_ref().is_some_and(|mix| is_close(mix, column.load.cost(&prices) - budgeted));
        let rows = self.rows.len();
        let is_new = self.add(space, column);
        self.rounds += 1;
        let Some(mix) = &self.mix else { return Ok(Progress::Improving) };
        // Only pricing at the linear program's own multipliers shows that no column is missing.
        let has_stalled = !is_guessed && (gains_nothing || !is_new) && self.rows.len() == rows;
        self.has_converged = has_stalled
            || (is_close(mix, self.priced_bound.max(self.bound)) && !mix.overflows)
            || self.rounds >= MOST_ROUNDS;
        if mix.overflows
            && (self.has_converged || self.bound > 2.0 * mix.load.cost(&self.serial))
            && self.cannot_fit(space)?
        {
            return Ok(Progress::Infeasible);
        }
        Ok(if self.has_converged { Progress::Converged } else { Progress::Improving })
    }

    /// Whether even the plan that is smallest by the multipliers of memory is over the budgets.
    fn cannot_fit(&mut self, space: &Space<'_>) -> Result<bool, Error> {
        if self.budgets.memory == 0 {
            return Ok(false);
        }
        let mut prices = Prices::zero(space);
        let mut one_byte = 0.0;
        let mut budgeted = 0.0;
        for row in self.rows.iter().filter(|row| row.is_on_memory() && row.multiplier > 0.0) {
            prices.add_scaled(&row.coefficients, row.multiplier);
            one_byte += row.multiplier;
            budgeted += row.multiplier * self.limit(&row.constraint);
        }
        let smallest = self.oracle.cheapest(space, &self.allowed, &prices)?;
        Ok(smallest.is_none_or(|smallest| smallest.least > budgeted + 0.5 * one_byte))
    }

    /// Those of the linear program, one for each row.
    fn latest_multipliers(&self) -> Vec<f64> {
        self.rows.iter().map(|row| row.multiplier).collect()
    }

    /// The prices of the latest multipliers.
    pub(super) fn prices(&self, space: &Space<'_>) -> Prices {
        self.prices_at(space, &self.latest_multipliers())
    }

    fn prices_at(&self, space: &Space<'_>, multipliers: &[f64]) -> Prices {
        let mut prices = self.serial.clone();
        for (row, &multiplier) in self.rows.iter().zip(multipliers).filter(|&(_, &multiplier)| multiplier > 0.0) {
            prices.add_scaled(&row.coefficients, multiplier);
        }
        let ties =
            Usage { persistent: TIE_PRICE * space.seconds_per_persistent_byte, ..Usage::every_second(TIE_PRICE) };
        for usage in &mut prices.blocks {
            usage.forward = usage.forward.max(0.0);
            usage.backward = usage.backward.max(0.0);
            usage.update = usage.update.max(0.0);
            *usage += ties;
            *usage += self.contention.prices();
        }
        prices
    }

    /// What the budgets are worth at these multipliers.
    fn budgeted(&self, multipliers: &[f64]) -> f64 {
        self.rows.iter().zip(multipliers).map(|(row, multiplier)| multiplier * self.limit(&row.constraint)).sum()
    }

    fn limit(&self, constraint: &Constraint) -> f64 {
        match constraint {
            Constraint::Overlap(..) => 0.0,
            Constraint::Peak(_) | Constraint::MeanPeak(_) | Constraint::Alone(..) | Constraint::PutOff => {
                self.budgets.memory as f64
            }
            Constraint::Persistent => self.budgets.memory as f64 - *self.local_peaks.start() as f64,
            Constraint::Parameters => self.budgets.parameters as f64,
            Constraint::Traffic(fabric) => self.contention.background[*fabric].end,
        }
    }

    /// Says whether the column is new.
    fn add(&mut self, space: &Space<'_>, column: Column) -> bool {
        let is_new = self.columns.iter().all(|known| known.chain != column.chain);
        if is_new {
            self.columns.push(Arc::new(column));
            self.remix(space);
        }
        is_new
    }

    /// The mix's plan, if it has only one, which fits and leaves nothing undecided.
    pub(super) fn single_plan(&self, space: &Space<'_>) -> Option<Chain> {
        let mix = self.mix.as_ref().filter(|mix| !mix.overflows && space.shared_variables().is_empty())?;
        let [(_, column)] = &mix.columns[..] else { return None };
        (column.load.persistent() + column.local_peak as f64 <= self.budgets.memory as f64)
            .then(|| column.chain.clone())
    }

    /// The cheapest column at the latest multipliers, among fewer plans.
    pub(super) fn cheapest_among(&self, space: &Space<'_>, allowed: &Allowed) -> Result<Option<Column>, Error> {
        let cheapest = Oracle::new(space, allowed, u64::MAX).cheapest(space, allowed, &self.prices(space))?;
        cheapest.map(|cheapest| Column::new(space, cheapest.chain)).transpose()
    }
}

impl Column {
    pub(super) fn new(space: &Space<'_>, chain: Chain) -> Result<Self, Error> {
        let load = Load::of(space, &chain).ok_or_else(|| Error::new("the search chose a plan that is not allowed"))?;
        let folded = shares(space, &chain).into_iter().filter(|share| space.folded.blocks[share.block].is_folded);
        let local_peak = folded.map(|share| local_peak(space, share.block, share.plan).bytes).max().unwrap_or(0);
        Ok(Self { seconds: load.cost(&Prices::of_serial_seconds(space)), peak: load.peak(), local_peak, chain, load })
    }
}
