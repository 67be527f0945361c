//! The errors of the predictions, and the targets that they must meet.

use std::collections::{BTreeMap, BTreeSet};

use super::Prediction;
use crate::Outcome;
use crate::score::{TRAINING_HEADER, training_row};

/// The most that the median and the 90th percentile of the step's error may be, in percent: for dense models, and with experts.
const STEP_TARGETS: [[f64; 2]; 2] = [[8.0, 20.0], [18.0, 40.0]];
const MEMORY_TARGET: f64 = 5.0;
/// The layout that is predicted fastest may be so many times slower than the best of its sweep, in all sweeps but one.
const RANKING_TARGET: f64 = 1.05;
/// The suite whose rows state every flag and each rank's allocated bytes.
const MEMORY_SUITE: &str = "simumax";

impl Prediction<'_> {
    fn measured(&self) -> f64 {
        self.run.record.step_time_s.unwrap_or(f64::NAN)
    }

    fn has_experts(&self) -> bool {
        self.run.job.model.experts().is_some()
    }
}

pub(super) fn of(predictions: &[Prediction<'_>]) -> Outcome {
    let mut table = TRAINING_HEADER.to_owned();
    let mut steps = |name: &str, keep: &dyn Fn(&Prediction<'_>) -> bool| {
        let ratios =
            predictions.iter().filter(|one| keep(one)).map(|one| one.priced.estimate.seconds() / one.measured());
        training_row(&mut table, &format!("Step, {name}"), ratios.collect())
    };
    let mut is_met = true;
    for ((name, has_experts), targets) in [("dense", false), ("with experts", true)].into_iter().zip(STEP_TARGETS) {
        let is_of_kind = |one: &Prediction<'_>| one.has_experts() == has_experts;
        let errors = steps(name, &|one| is_of_kind(one) && !one.run.record.is_derived());
        is_met &= errors[0] <= targets[0] && errors[1] <= targets[1];
        for (framework, is_torchtitan) in [("Megatron", false), ("torchtitan", true)] {
            let is_own =
                |one: &Prediction<'_>| one.run.record.is_torchtitan() == is_torchtitan && !one.run.record.is_derived();
            steps(&format!("{name}, {framework}"), &|one| is_of_kind(one) && is_own(one));
        }
        steps(&format!("{name}, derived from a rate of FLOPs"), &|one| is_of_kind(one) && one.run.record.is_derived());
    }
    let with_peaks = || predictions.iter().filter_map(|one| Some((one, one.run.record.peak_mem_gib?)));
    for suite in with_peaks().map(|(one, _)| one.run.record.suite.as_str()).collect::<BTreeSet<_>>() {
        let own = with_peaks().filter(|(one, _)| one.run.record.suite == suite);
        let ratios = own.map(|(one, gib)| one.priced.peak() as f64 / f64::from(1 << 30) / gib);
        let [median, _] = training_row(&mut table, &format!("Peak memory, {suite}"), ratios.collect());
        is_met &= suite != MEMORY_SUITE || median <= MEMORY_TARGET;
    }
    is_met &= all_fit(predictions, &mut table);
    is_met &= sweeps_are_ranked(predictions, &mut table);
    Outcome { files: Vec::new(), table, is_met }
}

/// Whether every run that states its recompute is predicted to fit its device.
fn all_fit(predictions: &[Prediction<'_>], table: &mut String) -> bool {
    let stated = || predictions.iter().filter(|one| one.run.record.states_its_recompute());
    let share = |one: &Prediction<'_>| 100.0 * one.priced.peak() as f64 / one.run.job.cluster.memory() as f64;
    let fullest = stated().map(share).fold(0.0, f64::max);
    *table += &format!(
        "the fullest of {} runs that state their recompute is predicted at {fullest:.0}% of its device\n",
        stated().count()
    );
    for one in stated().filter(|one| share(one) > 100.0) {
        *table += &format!("  does not fit: {} at {:.0}%\n", one.run.record, share(one));
    }
    fullest <= 100.0
}

/// Whether the layout that is predicted fastest is nearly the best measured, in the sweeps whose degrees differ.
fn sweeps_are_ranked(predictions: &[Prediction<'_>], table: &mut String) -> bool {
    let mut sweeps: BTreeMap<&str, Vec<&Prediction<'_>>> = BTreeMap::new();
    for one in predictions {
        sweeps.entry(&one.run.record.sweep).or_default().push(one);
    }
    let degrees = |one: &Prediction<'_>| (one.priced.setup.mesh_text(), one.priced.setup.ep);
    sweeps.retain(|_, runs| runs.iter().any(|one| degrees(one) != degrees(runs[0])));
    let mut missed = String::new();
    for (sweep, runs) in &sweeps {
        let best = runs.iter().map(|one| one.measured()).fold(f64::INFINITY, f64::min);
        let picked = runs.iter().min_by(|a, b| a.priced.estimate.seconds().total_cmp(&b.priced.estimate.seconds()));
        if let Some(ratio) = picked.map(|one| one.measured() / best).filter(|&ratio| ratio > RANKING_TARGET) {
            missed += &format!("  missed: {sweep} by {:.0}%\n", 100.0 * (ratio - 1.0));
        }
    }
    let misses = missed.lines().count();
    *table += &format!(
        "the predicted best is within 5% of the measured best in {} of {} sweeps\n{missed}",
        sweeps.len() - misses,
        sweeps.len()
    );
    misses <= 1
}
