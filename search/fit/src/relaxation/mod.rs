//! The Lagrangian relaxation of a part of a space, solved by column generation.
//!
//! A *column* is a plan. A small linear program finds the best mix of the columns so far, and multipliers for the
//! constraints. The cheapest plan at those multipliers is the next column. A constraint joins once the mix breaks it.
//!
//! Invariant: the bound comes from pricing alone, so it holds whatever the linear program's rounding makes of the multipliers.

use std::ops::RangeInclusive;
use std::sync::Arc;

use shardwright_ir::Error;
use shardwright_solver::LinearProgram;

use super::cells::local_peak;
use super::constraints::{Constraint, Load, Pass, Prices};
use super::contention::Contention;
use super::pricing::{Oracle, Share, shares};
use super::{Budgets, Staging};
use shardwright_passes::FABRICS;
use shardwright_space::{Allowed, BlockId, Chain, Space, TIE_BREAK, Usage};

/// The relaxation is solved once its bound is within this share of its mix.
const TOLERANCE: f64 = 5e-4;
const TOLERANCE_IF_SMALL: f64 = 1e-9;
/// The most columns that one relaxation makes. Training with a binding budget takes about 25.
const MOST_ROUNDS: usize = 60;
/// The highest multiplier of memory: a mix that overflows its budget by all of it costs so many steps.
const OVERFLOW_PENALTY: f64 = 1e5;
/// That of the weights is higher, so that the smallest plan keeps to their budget.
const PARAMETER_PENALTY: f64 = 100.0 * OVERFLOW_PENALTY;
/// That of a branch's limit on the seconds in the background. Where a plan cannot keep to it, any high bound will do.
const TRAFFIC_PENALTY: f64 = 20.0;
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

#[derive(Clone, Debug)]
struct Row {
    constraint: Constraint,
    coefficients: Prices,
    multiplier: f64,
}

/// The best mix of the columns so far.
#[derive(Clone, Debug)]
pub(super) struct Mix {
    /// The columns in it with their weights, the heaviest first.
    pub(super) columns: Vec<(f64, Arc<Column>)>,
    pub(super) load: Load,
    /// Its seconds, with the penalty for any overflow.
    pub(super) seconds: f64,
    /// Its seconds with neither that nor any contention.
    pub(super) uncontended: f64,
    pub(super) overflows: bool,
    /// By how long the blocks hold the step up.
    stalls: Vec<Stall>,
}

#[derive(Clone, Copy, Debug)]
struct Stall {
    pass: Pass,
    block: BlockId,
    seconds: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Progress {
    Improving,
    Converged,
    /// No plan of this part of the space fits.
    Infeasible,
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
    /// Without this, only persistent bytes count against the budget.
    pub(super) counts_activations: bool,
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
        Self {
            oracle: Oracle::new(space, &allowed, u64::MAX),
            local_peaks: 0..=u64::MAX,
            allowed,
            budgets,
            contention: Contention::unknown(),
            bound: 0.0,
            priced_bound: 0.0,
            counts_activations: true,
            staging,
            serial: staging.serial_seconds(space),
            columns: Vec::new(),
            mix: None,
            rows: Vec::new(),
            waiting: Constraint::overlaps(space).into_iter().map(row).collect(),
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
        self.has_converged && self.counts_activations
    }

    pub(super) fn count_activations(&mut self, space: &Space<'_>) {
        self.counts_activations = true;
        let rows = self.rows.len();
        self.remix(space);
        self.has_converged &= self.rows.len() == rows;
    }

    /// Adds columns until it is solved. Says whether any plan could fit, and take at most so many seconds.
    pub(super) fn solve(&mut self, space: &Space<'_>, most_seconds: f64) -> Result<bool, Error> {
        while !self.is_solved() {
            if self.improve(space)? == Progress::Infeasible || self.bound > most_seconds {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Adds one column.
    pub(super) fn improve(&mut self, space: &Space<'_>) -> Result<Progress, Error> {
        let prices = self.prices(space);
        let Some(cheapest) = self.oracle.cheapest(space, &self.allowed, &prices)? else {
            return Ok(Progress::Infeasible);
        };
        let budgeted = self.budgeted();
        self.priced_bound = self.priced_bound.max((cheapest.least - budgeted) / (1.0 + 2.0 * TIE_BREAK));
        self.bound = self.bound.max(self.contention.bound(self.priced_bound));
        let column = Column::new(space, cheapest.chain)?;
        let tolerance = if space.is_small() { TOLERANCE_IF_SMALL } else { TOLERANCE };
        let is_close = |mix: &Mix, seconds: f64| seconds >= mix.seconds * (1.0 - tolerance);
        let gains_nothing = self.mix.as_ref().is_some_and(|mix| is_close(mix, column.load.cost(&prices) - budgeted));
        let rows = self.rows.len();
        let is_new = self.add(space, column);
        self.rounds += 1;
        let Some(mix) = &self.mix else { return Ok(Progress::Improving) };
        let has_stalled = (gains_nothing || !is_new) && self.rows.len() == rows;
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
        for row in self.rows.iter().filter(|row| row.is_on_memory() && row.multiplier > 0.0) {
            prices.add_scaled(&row.coefficients, row.multiplier);
            one_byte += row.multiplier;
        }
        let smallest = self.oracle.cheapest(space, &self.allowed, &prices)?;
        let budgeted: f64 = self.rows.iter().filter(|row| row.is_on_memory()).map(|row| self.worth(row)).sum();
        Ok(smallest.is_none_or(|smallest| smallest.least > budgeted + 0.5 * one_byte))
    }

    /// The prices of the latest multipliers.
    pub(super) fn prices(&self, space: &Space<'_>) -> Prices {
        let mut prices = self.serial.clone();
        for row in self.rows.iter().filter(|row| row.multiplier > 0.0) {
            prices.add_scaled(&row.coefficients, row.multiplier);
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

    /// What the budgets are worth at the latest multipliers.
    fn budgeted(&self) -> f64 {
        self.rows.iter().map(|row| self.worth(row)).sum()
    }

    fn worth(&self, row: &Row) -> f64 {
        row.multiplier * self.limit(&row.constraint)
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

    /// Finds the best mix that breaks no constraint.
    fn remix(&mut self, space: &Space<'_>) {
        while !self.columns.is_empty() {
            let mix = self.solve_for_the_rows(space);
            let rows = self.rows.len();
            self.add_broken_rows(space, &mix);
            self.mix = Some(mix);
            if self.rows.len() == rows {
                return;
            }
        }
    }

    fn add_broken_rows(&mut self, space: &Space<'_>, mix: &Mix) {
        let is_broken = |row: &mut Row| {
            let stalled: f64 = mix.stalls.iter().filter(|stall| row.covers(stall)).map(|stall| stall.seconds).sum();
            mix.load.cost(&row.coefficients) > stalled + 1e-9 * mix.columns[0].1.seconds
        };
        self.rows.extend(self.waiting.extract_if(.., is_broken));
        let fullest = if self.counts_activations { self.staging.on_activations(space, &mix.load) } else { Vec::new() };
        let traffic = (0..FABRICS).map(Constraint::Traffic);
        for constraint in [Constraint::Parameters, Constraint::Persistent].into_iter().chain(fullest).chain(traffic) {
            if self.rows.iter().all(|row| row.constraint != constraint) {
                let row = Row::new(space, &self.staging, constraint);
                if mix.load.cost(&row.coefficients)
                    > self.limit(&row.constraint) + if row.is_on_memory() { 0.5 } else { 0.0 }
                {
                    self.rows.push(row);
                }
            }
        }
    }

    /// Solves for the multipliers, whose own multipliers are the weights of the mix.
    fn solve_for_the_rows(&mut self, space: &Space<'_>) -> Mix {
        let least = |measure: &dyn Fn(&Column) -> f64| {
            self.columns.iter().map(|column| measure(column)).fold(f64::INFINITY, f64::min)
        };
        let seconds = least(&|column| column.seconds).max(f64::MIN_POSITIVE);
        let memory = least(&|column| column.peak).max(self.budgets.memory as f64).max(1.0);
        let parameters = least(&|column| column.load.parameters()).max(self.budgets.parameters as f64).max(1.0);
        let unit = |row: &Row| match row.constraint {
            Constraint::Overlap(..) | Constraint::Traffic(_) => seconds,
            Constraint::Peak(_)
            | Constraint::MeanPeak(_)
            | Constraint::Alone(..)
            | Constraint::PutOff
            | Constraint::Persistent => memory,
            Constraint::Parameters => parameters,
        };
        let units: Vec<f64> = self.rows.iter().map(unit).collect();

        // The variables are the mix's seconds, and then a multiplier for each row.
        let mut objective = vec![0.0; 1 + self.rows.len()];
        objective[0] = 1.0;
        let mut program = LinearProgram::maximising(&objective);
        for column in &self.columns {
            let spare =
                |(row, unit): (&Row, &f64)| (self.limit(&row.constraint) - column.load.cost(&row.coefficients)) / unit;
            let own = column.load.cost(&self.serial) + column.load.total().dot(&self.contention.prices());
            program.constrain([1.0].into_iter().chain(self.rows.iter().zip(&units).map(spare)), own / seconds);
        }
        let mut hold_sum = |is_in: &dyn Fn(&Row) -> bool, most: f64| {
            program
                .constrain([0.0].into_iter().chain(self.rows.iter().map(|row| f64::from(u8::from(is_in(row))))), most);
        };
        hold_sum(&|row| row.is_on_memory() && row.constraint != Constraint::Parameters, OVERFLOW_PENALTY);
        hold_sum(&|row| row.constraint == Constraint::Parameters, PARAMETER_PENALTY);
        hold_sum(&|row| matches!(row.constraint, Constraint::Traffic(_)), TRAFFIC_PENALTY);
        let mut stalls = self.stalls(space);
        for stall in &stalls {
            hold_sum(&|row| row.covers(stall), 1.0);
        }
        let solution = program.solve();

        for ((row, value), unit) in self.rows.iter_mut().zip(&solution.values[1..]).zip(units) {
            row.multiplier = value * seconds / unit;
        }
        let (weights, rest) = solution.duals.split_at(self.columns.len());
        let (overflows, stalled) = rest.split_at(3);
        for (stall, share) in stalls.iter_mut().zip(stalled) {
            stall.seconds = share * seconds;
        }
        let mut columns: Vec<(f64, Arc<Column>)> = weights.iter().copied().zip(self.columns.iter().cloned()).collect();
        columns.sort_by(|a, b| b.0.total_cmp(&a.0));
        columns.truncate(1.max(columns.partition_point(|(weight, _)| *weight > 1e-9)));
        let mut load = Load::zero(space);
        for (weight, column) in &columns {
            load.add_scaled(&column.load, *weight);
        }
        let overflows = overflows[0] * memory > 0.5 || overflows[1] * parameters > 0.5;
        let serial: f64 = columns.iter().map(|(weight, column)| weight * column.load.cost(&self.serial)).sum();
        let uncontended = serial + stalls.iter().map(|stall| stall.seconds).sum::<f64>();
        Mix { columns, load, seconds: solution.objective * seconds, uncontended, overflows, stalls }
    }

    /// The blocks that the rows say may hold the step up. Of those that the same rows cover, one stands for all.
    fn stalls(&self, space: &Space<'_>) -> Vec<Stall> {
        let mut stalls: Vec<Stall> = Vec::new();
        for row in &self.rows {
            let Constraint::Overlap(pass, blocks) = &row.constraint else { continue };
            for block in space.blocks.indices().filter(|block| blocks.contains(block)) {
                let stall = Stall { pass: *pass, block, seconds: 0.0 };
                let is_alike = |other: &Stall| self.rows.iter().all(|row| row.covers(other) == row.covers(&stall));
                if !stalls.iter().any(is_alike) {
                    stalls.push(stall);
                }
            }
        }
        stalls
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

impl Row {
    fn new(space: &Space<'_>, staging: &Staging, constraint: Constraint) -> Self {
        Self { coefficients: staging.coefficients(space, &constraint), constraint, multiplier: 0.0 }
    }

    fn is_on_memory(&self) -> bool {
        !matches!(self.constraint, Constraint::Overlap(..) | Constraint::Traffic(_))
    }

    fn covers(&self, stall: &Stall) -> bool {
        matches!(&self.constraint, Constraint::Overlap(pass, blocks) if *pass == stall.pass && blocks.contains(&stall.block))
    }
}
