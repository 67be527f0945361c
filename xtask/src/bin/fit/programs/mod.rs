//! Scores the simulation of our own programs on published runs that have no stages.
//!
//! Those ran kernels of 2023, which the presets do not describe. So a GPU's three rates of training are fitted to them here.
//!
//! A step's time is nearly linear in their reciprocals, and simulating one takes milliseconds. So the fit works on each
//! run's tangent, which is taken again at the first result. Scores come from the real simulation.

mod runs;

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, ensure};

use self::runs::Planned;
use crate::constants::loss;
use crate::minimize::minimize;
use crate::{Outcome, on_all_cores};

use crate::score::{TRAINING_HEADER, training_row};

const KEYS: [&str; 3] = ["training_matmul", "training_attention", "training_memory"];
const DEVICES: [&str; 2] = ["a100", "h100"];
/// The suite that is fitted to. Torchtitan's H100 is a part with another power limit, and an unknown peak.
const FITTED_SUITE: &str = "foundry";
const SLOWEST: f64 = 5.0;
/// The most that the median and the 90th percentile of the step's error may be, and a peak over its device's memory.
const TARGETS: [f64; 3] = [15.0, 35.0, 110.0];

/// The reciprocal of each of [`KEYS`].
type Slowdowns = [f64; 3];

fn lines(slowdowns: Slowdowns) -> String {
    KEYS.iter()
        .zip(slowdowns)
        .map(|(key, slowdown)| format!("{key} = {:?}\n", (1e3 / slowdown).round() / 1e3))
        .collect()
}

/// A run's predicted step near some slowdowns.
struct Tangent<'a> {
    planned: &'a Planned,
    at: Slowdowns,
    seconds: f64,
    slopes: [f64; 3],
}

impl<'a> Tangent<'a> {
    fn new(planned: &'a Planned, at: Slowdowns) -> Result<Self> {
        let (seconds, mut slopes) = (planned.seconds(&lines(at))?, [0.0; 3]);
        for (index, slope) in slopes.iter_mut().enumerate() {
            let mut moved = at;
            moved[index] *= 1.25;
            *slope = (planned.seconds(&lines(moved))? - seconds) / (moved[index] - at[index]);
        }
        Ok(Self { planned, at, seconds, slopes })
    }

    fn loss(&self, slowdowns: &[f64]) -> f64 {
        let change: f64 = (0..3).map(|index| self.slopes[index] * (slowdowns[index] - self.at[index])).sum();
        loss((self.seconds + change).max(self.seconds / 10.0), self.planned.run.step_time_s.unwrap_or(self.seconds))
    }
}

/// The best slowdowns for all models but one.
fn fit(tangents: &[Tangent<'_>], left_out: Option<&str>) -> Result<Slowdowns> {
    let used = || tangents.iter().filter(|tangent| Some(tangent.planned.run.model.as_str()) != left_out);
    ensure!(used().count() >= KEYS.len(), "{} training runs cannot fix {} constants", used().count(), KEYS.len());
    let best =
        minimize(vec![1.5; 3], &[(1.0, SLOWEST); 3], |values| Ok(used().map(|tangent| tangent.loss(values)).sum()))?;
    Ok([best[0], best[1], best[2]])
}

/// Scores each run with rates that were fitted without its model.
pub(crate) fn run(folder: &Path) -> Result<Outcome> {
    // The result must not depend on the committed constants.
    let start = [1.5; 3];
    let all = runs::load(folder, &lines(start))?;

    let mut predicted: Vec<(&Planned, f64)> = Vec::new();
    for device in DEVICES {
        let timed: Vec<&Planned> = all.iter().filter(|one| one.run.is_timed() && one.run.device() == device).collect();
        let fitted: Vec<&Planned> = timed.iter().copied().filter(|one| one.run.suite == FITTED_SUITE).collect();
        let tangents = |at| on_all_cores(&fitted, |planned| Tangent::new(planned, at));
        let tangents = tangents(fit(&tangents(start)?, None)?)?;
        for model in timed.iter().map(|one| one.run.model.as_str()).collect::<BTreeSet<_>>() {
            let (lines, own) =
                (lines(fit(&tangents, Some(model))?), timed.iter().copied().filter(|one| one.run.model == model));
            predicted.extend(on_all_cores(&own.collect::<Vec<_>>(), |&one| Ok((one, one.seconds(&lines)?)))?);
        }
    }

    let mut table = TRAINING_HEADER.to_owned();
    let mut row = |name: &str, pairs: Vec<(f64, Option<f64>)>| {
        let ratios = pairs.into_iter().filter_map(|(predicted, measured)| Some(predicted / measured?));
        training_row(&mut table, name, ratios.collect())
    };
    let times = |suite: Option<&str>| {
        let rows = predicted.iter().filter(|(one, _)| suite.is_none_or(|suite| one.run.suite == suite));
        rows.map(|(one, seconds)| (*seconds, one.run.step_time_s)).collect()
    };
    let [median, ninetieth] = row("Step time, all", times(None));
    for suite in predicted.iter().map(|(one, _)| one.run.suite.as_str()).collect::<BTreeSet<_>>() {
        row(&format!("Step time, {suite}"), times(Some(suite)));
    }
    let with_peaks = || all.iter().filter(|one| one.run.peak_mem_gib.is_some());
    for suite in with_peaks().map(|one| one.run.suite.as_str()).collect::<BTreeSet<_>>() {
        let gib = |one: &Planned| (one.peak_bytes as f64 / f64::from(1 << 30), one.run.peak_mem_gib);
        row(&format!("Peak memory, {suite}"), with_peaks().filter(|one| one.run.suite == suite).map(gib).collect());
    }
    let share = |one: &Planned| 100.0 * one.peak_bytes as f64 / one.device_bytes as f64;
    let (fullest, over) = (all.iter().map(share).fold(0.0, f64::max), all.iter().filter(|one| share(one) > TARGETS[2]));
    table += &format!("the fullest of {} runs is predicted at {fullest:.0}% of its device's memory\n", all.len());
    over.for_each(|one| table += &format!("  over {}%: {} at {:.0}%\n", TARGETS[2], one.run, share(one)));
    Ok(Outcome {
        files: Vec::new(),
        table,
        is_met: [median, ninetieth, fullest].into_iter().zip(TARGETS).all(|(got, most)| got <= most),
    })
}
