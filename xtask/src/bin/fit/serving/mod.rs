//! Fits the rates of inference servers to published kernels and runs, and scores each run with its model left out.

mod kernels;
mod runs;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result};
use shardwright_serving::Rates;

use self::runs::{ENGINES, Figures, Kind, Run};
use crate::constants::{HEADER, loss};
use crate::minimize::minimize_to;
use crate::score::{TRAINING_HEADER, percentile, training_row};
use crate::{Outcome, on_all_cores};

const FILE: &str = "serving/src/fitted.toml";

/// A key, where the search starts, and the range in which the constant keeps its physical meaning.
type Constant = (&'static str, f64, (f64, f64));

const OF_ATTENTION: [Constant; 4] = [
    ("attention_launches", 2.0, (0.0, 8.0)),
    ("cache_rate", 1.0, (0.5, 1.15)),
    ("fp8_attention", 1.2, (1.0, 2.0)),
    ("latent_attention", 1.0, (0.5, 1.45)),
];
const OF_ALL_REDUCE: [Constant; 2] = [("all_reduce_us", 5.0, (1.0, 20.0)), ("all_reduce_efficiency", 0.6, (0.2, 1.0))];
const OF_RUNS: [Constant; 10] = [
    ("sustained", 0.9, (0.6, 1.0)),
    ("fp8_speedup", 1.7, (1.0, 2.0)),
    ("fp4_speedup", 3.0, (1.0, 4.0)),
    ("hidden_passes", 8.0, (4.0, 20.0)),
    ("independent_routing", 0.7, (0.2, 1.0)),
    ("layer_us", 20.0, (0.0, 80.0)),
    ("step_us", 300.0, (0.0, 2000.0)),
    ("sequence_us", 10.0, (0.0, 60.0)),
    ("front_end_ms", 20.0, (0.0, 100.0)),
    ("burst_share", 0.1, (0.0, 0.5)),
];
/// The range of an engine's scale. vLLM's is 1, since the others are relative to it.
const SCALES: (f64, f64) = (0.2, 3.0);
/// What it costs, in runs' errors, to move a constant over its whole range. It holds one that few runs depend on near its start.
const RESTRAINT: f64 = 0.5;
/// A time to first token is noisy, and a static batch is not what a server runs. Each counts for so much beside the others.
const MINOR_WEIGHT: f64 = 0.25;
/// The search ends at steps of this share of a constant's range.
const PRECISION: f64 = 1e-3;

/// The most that each error may be, in percent.
const TPOT_TARGETS: [f64; 2] = [10.0, 25.0];
const TTFT_TARGET: f64 = 35.0;
const THROUGHPUT_TARGET: f64 = 15.0;

/// The shared rates, and a scale for each of the engines.
#[derive(Clone, Copy)]
struct Values {
    rates: Rates,
    scales: [f64; ENGINES.len()],
}

struct Prediction<'r> {
    run: &'r Run,
    figures: Figures,
}

fn round(value: f64) -> f64 {
    (value * 1e3).round() / 1e3
}

fn with(mut rates: Rates, constants: &[Constant], values: &[f64]) -> Rates {
    for (key, rate) in rates.by_key() {
        if let Some(position) = constants.iter().position(|constant| constant.0 == key) {
            *rate = values[position];
        }
    }
    rates
}

/// The rounded values at which a loss is least.
fn least(constants: &[Constant], mut total: impl FnMut(&[f64]) -> Result<f64>) -> Result<Vec<f64>> {
    let starts = constants.iter().map(|constant| constant.1).collect();
    let bounds: Vec<(f64, f64)> = constants.iter().map(|constant| constant.2).collect();
    let best = minimize_to(PRECISION, starts, &bounds, |values| {
        let distance = |(&(_, start, (low, high)), value): (&Constant, &f64)| {
            let share = (value - start) / (high - low);
            RESTRAINT * share * share
        };
        Ok(total(values)? + constants.iter().zip(values).map(distance).sum::<f64>())
    })?;
    Ok(best.into_iter().map(round).collect())
}

/// Fits some constants to rows of one kernel, and adds their errors to the table.
fn fit_kernel(
    rates: Rates,
    constants: &[Constant],
    rows: &[kernels::Row],
    name: &str,
    table: &mut String,
) -> Result<Rates> {
    let values = least(constants, |values| {
        let rates = with(rates, constants, values);
        Ok(rows.iter().map(|row| loss(row.predicted(&rates), row.seconds)).sum())
    })?;
    let rates = with(rates, constants, &values);
    training_row(
        table,
        &format!("{name}, as fitted"),
        rows.iter().map(|row| row.predicted(&rates) / row.seconds).collect(),
    );
    Ok(rates)
}

impl Values {
    fn of(&self, run: &Run) -> Rates {
        Rates { scale: self.scales[run.engine], ..self.rates }
    }

    fn file(mut self) -> String {
        let shared: String = self.rates.by_key().map(|(key, value)| format!("{key} = {value:?}\n")).concat();
        let scales: String =
            ENGINES.iter().zip(self.scales).map(|((_, key), scale)| format!("{key} = {scale:?}\n")).collect();
        format!("{HEADER}{shared}\n[scale]\n{scales}")
    }
}

/// One model is often published in many settings, so the runs of a suite on it share the weight of a few.
fn weights(runs: &[&Run]) -> Vec<f64> {
    let group = |run: &'_ Run| (run.record.suite.clone(), run.family, run.engine);
    let mut sizes: BTreeMap<_, f64> = BTreeMap::new();
    for run in runs {
        *sizes.entry(group(run)).or_default() += 1.0;
    }
    let of_kind = |run: &Run| if run.record.kind == Kind::Static { MINOR_WEIGHT } else { 1.0 };
    runs.iter().map(|run| 4.0 * of_kind(run) / sizes[&group(run)].sqrt()).collect()
}

fn fit_runs(rates: Rates, runs: &[&Run]) -> Result<Values> {
    let mut constants = OF_RUNS.to_vec();
    constants.extend(ENGINES[1..].iter().map(|&(_, key)| (key, 1.0, SCALES)));
    let values_of = |values: &[f64]| Values {
        rates: with(rates, &OF_RUNS, values),
        scales: std::array::from_fn(|engine| if engine == 0 { 1.0 } else { values[OF_RUNS.len() + engine - 1] }),
    };
    let weights = weights(runs);
    let mut pricers: Vec<_> = runs.iter().map(|run| run.pricer()).collect();
    let best = least(&constants, |values| {
        let values = values_of(values);
        let mut total = 0.0;
        for ((run, pricer), weight) in runs.iter().zip(&mut pricers).zip(&weights) {
            let ours = run.predicted_at(pricer, values.of(run))?;
            let theirs = run.measured();
            let error = |ours: Option<f64>, theirs: Option<f64>| {
                ours.zip(theirs).map_or(0.0, |(ours, theirs)| loss(ours, theirs))
            };
            let major = error(ours.tpot, theirs.tpot) + error(ours.gpu_seconds, theirs.gpu_seconds);
            total += weight * (major + MINOR_WEIGHT * error(ours.ttft, theirs.ttft));
        }
        Ok(total)
    })?;
    Ok(values_of(&best))
}

pub(crate) fn run(folder: &Path) -> Result<Outcome> {
    let mut table = TRAINING_HEADER.to_owned();
    let rates = fit_kernel(Rates::default(), &OF_ATTENTION, &kernels::attention(folder)?, "Attention", &mut table)?;
    let rates = fit_kernel(rates, &OF_ALL_REDUCE, &kernels::all_reduces(folder)?, "All-reduce", &mut table)?;

    let runs = runs::load(folder)?;
    // No family has an empty name, so the first fit is to all runs.
    let families = Vec::from_iter(runs.iter().map(|run| run.family).chain([""]).collect::<BTreeSet<_>>());
    let fit_without = |family: &&str| fit_runs(rates, &Vec::from_iter(runs.iter().filter(|run| run.family != *family)));
    let fits = on_all_cores(&families, fit_without)?;
    let mut predictions = Vec::new();
    for run in &runs {
        let values = fits[families.binary_search(&run.family).ok().context("each family has a fit")?];
        predictions.push(Prediction { run, figures: run.predicted_at(&mut run.pricer(), values.of(run))? });
    }
    let is_met = score(&predictions, &mut table);

    let mut values = fits[0];
    let mut ttft_ratios = ratios(&predictions, Kind::ClosedLoop, |figures| figures.ttft, |_| true);
    values.rates.ttft_low = round(percentile(&mut ttft_ratios, 90).recip());
    values.rates.ttft_high = round(percentile(&mut ttft_ratios, 10).recip());
    Ok(Outcome { files: vec![(FILE, values.file())], table, is_met })
}

/// One figure as predicted over the same as measured, for the runs of a kind that have it.
fn ratios(
    predictions: &[Prediction<'_>],
    kind: Kind,
    figure: fn(&Figures) -> Option<f64>,
    keep: impl Fn(&Run) -> bool,
) -> Vec<f64> {
    let own = predictions.iter().filter(|one| one.run.record.kind == kind && keep(one.run));
    own.filter_map(|one| Some(figure(&one.figures)? / figure(&one.run.measured())?)).collect()
}

/// Adds the errors to the table, and returns whether they meet their targets.
fn score(predictions: &[Prediction<'_>], table: &mut String) -> bool {
    let tpots = |keep: &dyn Fn(&Run) -> bool| ratios(predictions, Kind::ClosedLoop, |figures| figures.tpot, keep);
    let tpot = training_row(table, "Time per token", tpots(&|_| true));
    for (engine, (name, _)) in ENGINES.iter().enumerate() {
        training_row(table, &format!("The same under {name}"), tpots(&|run| run.engine == engine));
    }
    training_row(table, "The same with experts", tpots(&|run| run.service.model.experts().is_some()));
    let ttfts = ratios(predictions, Kind::ClosedLoop, |figures| figures.ttft, |_| true);
    let [ttft, _] = training_row(table, "Time to first token", ttfts);
    let rates = |kind| ratios(predictions, kind, |figures| figures.gpu_seconds.map(f64::recip), |_| true);
    let [throughput, _] = training_row(table, "Maximum throughput", rates(Kind::MaxThroughput));
    training_row(table, "Throughput of a static batch", rates(Kind::Static));

    tpot[0] <= TPOT_TARGETS[0] && tpot[1] <= TPOT_TARGETS[1] && ttft <= TTFT_TARGET && throughput <= THROUGHPUT_TARGET
}
