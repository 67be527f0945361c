//! Fits the rates of training to published runs of Megatron and torchtitan, and scores each run with its model left out.
//!
//! What a row does not state is searched, as it would be for a user. A step's time is smooth in the constants, so the fit works
//! on each run's tangent, which it takes again at each result. Scores come from the real search.

mod attention;
mod constants;
mod runs;
mod scores;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::Result;
use shardwright_frameworks::Priced;

use self::constants::{CONSTANTS, Constant, Values};
use self::runs::Run;
use crate::constants::loss;
use crate::minimize::minimize;
use crate::{Outcome, on_all_cores};

const CLUSTER_FILE: &str = "comm/src/cluster/fitted-training.toml";
const FRAMEWORKS_FILE: &str = "frameworks/src/fitted.toml";
/// How often the tangents are taken.
const ROUNDS: usize = 4;
/// A round moves a constant by at most this share of its range, within which its tangent holds.
const TRUSTED_SHARE: f64 = 0.25;
/// What it costs, in runs' errors, to move a constant over its whole range. It holds one that few runs depend on near its start.
const RESTRAINT: f64 = 0.05;

/// A run's predicted step near some values, and its weight in the fit.
struct Tangent {
    seconds: f64,
    slopes: Vec<f64>,
    measured: f64,
    weight: f64,
}

/// A run with what was predicted for it.
struct Prediction<'r> {
    run: &'r Run,
    priced: Priced,
}

impl Tangent {
    fn new(run: &Run, at: &Values, weight: f64) -> Result<Self> {
        let setup = at.plan(run)?.setup;
        let seconds = at.seconds(run, &setup);
        let slope = |(index, &(.., (low, high))): (usize, &Constant)| {
            let step = (high - low) / 64.0;
            let mut moved = at.clone();
            moved.fitted[index] += step;
            (moved.seconds(run, &setup) - seconds) / step
        };
        let slopes = CONSTANTS.iter().enumerate().map(slope).collect();
        Ok(Self { seconds, slopes, measured: run.record.step_time_s.unwrap_or(seconds), weight })
    }

    fn loss(&self, changes: &[f64]) -> f64 {
        let change: f64 = self.slopes.iter().zip(changes).map(|(slope, change)| slope * change).sum();
        self.weight * loss((self.seconds + change).max(self.seconds / 10.0), self.measured)
    }
}

/// One layout is often published at many scales, so the runs of a suite on one model and GPU share the weight of a few.
fn weights(runs: &[&Run]) -> Vec<f64> {
    let group = |run: &'_ Run| (run.record.suite.clone(), run.record.family().to_owned(), run.gpu);
    let mut sizes: BTreeMap<_, f64> = BTreeMap::new();
    runs.iter().for_each(|run| *sizes.entry(group(run)).or_default() += 1.0);
    runs.iter().map(|run| 1.0 / sizes[&group(run)].sqrt()).collect()
}

fn fit(runs: &[&Run], mut values: Values) -> Result<Values> {
    let weights = weights(runs);
    for _ in 0..ROUNDS {
        let tangents = runs.iter().zip(&weights).map(|(run, &weight)| Tangent::new(run, &values, weight));
        let tangents = tangents.collect::<Result<Vec<_>>>()?;
        let at = || CONSTANTS.iter().zip(&values.fitted);
        let trusted = |(&(.., (low, high)), &value): (&Constant, &f64)| {
            let reach = TRUSTED_SHARE * (high - low);
            ((low - value).max(-reach), (high - value).min(reach))
        };
        let bounds: Vec<(f64, f64)> = at().map(trusted).collect();
        let changes = minimize(vec![0.0; CONSTANTS.len()], &bounds, |changes| {
            let distance = |((&(_, _, start, (low, high)), value), change): ((&Constant, &f64), &f64)| {
                let share = (value + change - start) / (high - low);
                RESTRAINT * share * share
            };
            Ok(tangents.iter().map(|tangent| tangent.loss(changes)).sum::<f64>()
                + at().zip(changes).map(distance).sum::<f64>())
        })?;
        values.fitted.iter_mut().zip(changes).for_each(|(value, change)| *value += change);
    }
    Ok(values.rounded())
}

pub(crate) fn run(folder: &Path) -> Result<Outcome> {
    let [a100, hopper, b200] =
        [&["a100"][..], &["h100", "h200"], &["b200"]].map(|presets| attention::fit(folder, presets));
    let attention = [a100?, hopper?, b200?];
    // The result must not depend on the committed constants.
    let start = Values {
        fitted: CONSTANTS.iter().map(|constant| constant.2).collect(),
        attention: attention.each_ref().map(|fitted| fitted.efficiency),
    };
    let runs = runs::load(folder)?;
    let fit_without = |family: &str| {
        let seen = runs.iter().filter(|run| !run.record.is_derived() && run.record.family() != family);
        fit(&seen.collect::<Vec<_>>(), start.clone())
    };
    // No family has an empty name, so the first fit is to all runs.
    let families: BTreeSet<&str> = runs.iter().map(|run| run.record.family()).chain([""]).collect();
    let families: Vec<&str> = families.into_iter().collect();
    let fits = on_all_cores(&families, |family| fit_without(family))?;
    let mut predictions = Vec::new();
    for run in &runs {
        let values = &fits[families.partition_point(|&family| family < run.record.family())];
        predictions.push(Prediction { run, priced: values.plan(run)? });
    }

    let mut outcome = scores::of(&predictions);
    for (gpu, fitted) in constants::GPUS.iter().zip(&attention) {
        outcome.table +=
            &format!("attention on {gpu}: a median error of {:.0}% on {} rows\n", fitted.median_error, fitted.rows);
    }
    outcome.files.extend([(CLUSTER_FILE, fits[0].cluster_file()), (FRAMEWORKS_FILE, fits[0].frameworks_file())]);
    Ok(outcome)
}
