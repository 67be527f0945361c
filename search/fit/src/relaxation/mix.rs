//! The linear program over a relaxation's columns. It gives their best mix, and a multiplier for each constraint.

use std::sync::Arc;

use shardwright_passes::FABRICS;
use shardwright_solver::LinearProgram;
use shardwright_space::{BlockId, Space};

use super::{Column, Relaxation};
use crate::Staging;
use crate::constraints::{Constraint, Load, Prices};
use crate::overlap::Pass;

/// The highest multiplier of memory: a mix that overflows its budget by all of it costs so many steps.
const OVERFLOW_PENALTY: f64 = 1e5;
/// That of the weights is higher, so that the smallest plan keeps to their budget.
const PARAMETER_PENALTY: f64 = 100.0 * OVERFLOW_PENALTY;
/// That of a branch's limit on the seconds in the background. Where a plan cannot keep to it, any high bound will do.
const TRAFFIC_PENALTY: f64 = 20.0;

#[derive(Clone, Debug)]
pub(super) struct Row {
    pub(super) constraint: Constraint,
    pub(super) coefficients: Prices,
    pub(super) multiplier: f64,
}

/// The best mix of the columns so far.
#[derive(Clone, Debug)]
pub(crate) struct Mix {
    /// The columns in it with their weights, the heaviest first.
    pub(crate) columns: Vec<(f64, Arc<Column>)>,
    pub(crate) load: Load,
    /// Its seconds, with the penalty for any overflow.
    pub(crate) seconds: f64,
    /// Its seconds with neither that nor any contention.
    pub(crate) uncontended: f64,
    pub(crate) overflows: bool,
    /// By how long the blocks hold the step up.
    stalls: Vec<Stall>,
}

#[derive(Clone, Copy, Debug)]
struct Stall {
    pass: Pass,
    block: BlockId,
    seconds: f64,
}

impl Relaxation {
    /// Finds the best mix that breaks no constraint.
    pub(super) fn remix(&mut self, space: &Space<'_>) {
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
        let fullest = self.staging.on_activations(space, &mix.load);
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
        let mut stalls = self.stalls();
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
    fn stalls(&self) -> Vec<Stall> {
        let mut stalls: Vec<Stall> = Vec::new();
        for row in &self.rows {
            let Constraint::Overlap(pass, blocks) = &row.constraint else { continue };
            for &block in blocks {
                let stall = Stall { pass: *pass, block, seconds: 0.0 };
                let is_alike = |other: &Stall| self.rows.iter().all(|row| row.covers(other) == row.covers(&stall));
                if !stalls.iter().any(is_alike) {
                    stalls.push(stall);
                }
            }
        }
        stalls
    }
}

impl Row {
    pub(super) fn new(space: &Space<'_>, staging: &Staging, constraint: Constraint) -> Self {
        Self { coefficients: staging.coefficients(space, &constraint), constraint, multiplier: 0.0 }
    }

    pub(super) fn is_on_memory(&self) -> bool {
        !matches!(self.constraint, Constraint::Overlap(..) | Constraint::Traffic(_))
    }

    fn covers(&self, stall: &Stall) -> bool {
        matches!(&self.constraint, Constraint::Overlap(pass, blocks) if *pass == stall.pass && blocks.contains(&stall.block))
    }
}
