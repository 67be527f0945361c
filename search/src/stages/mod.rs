//! The search for pipelines.
//!
//! 1. The `survey` gives each *arrangement*, which is a number of stages and their mesh, a bound and an estimate. Its `forecast`
//!    relaxes the whole graph on that mesh, at the prices that the `model` makes of each schedule.
//! 2. The most promising are placed: the relaxations' layouts are measured between the possible `cuts`, and for each schedule
//!    the stages are `balance`d.
//! 3. The best of those are lowered, and count only on their programs' true peaks and simulated steps.

mod balance;
mod costs;
mod cuts;
mod forecast;
mod model;
mod place;
mod survey;

use shardwright_base::{deadline, parallel};
use shardwright_fit::ROUNDING;
use shardwright_ir::{Error, Schedule};

pub use self::cuts::matching_cuts;
use self::forecast::{ESTIMATES_ERROR, Forecast, rank};
use self::place::Placer;
use self::survey::{Cutoff, Survey};
use crate::{Candidate, Found, Limits, Search};

/// So many are placed at once. The number is fixed, so that the result does not depend on the threads.
const WAVE: usize = 2;
/// So many are placed at most: once one fits, and until then.
const MOST_PLACED: usize = 6;
const MOST_PLACED_TO_FIT: usize = 16;
/// The smallest plans of so many arrangements are the last resort.
const LAST_RESORTS: usize = 4;

/// What the user has fixed about the stages, beside their number.
#[derive(Clone, Debug, Default)]
pub struct StageSettings {
    /// The schedule, unless it is searched.
    pub schedule: Option<Schedule>,
    /// The chunks on each stage, unless those are searched.
    pub virtual_stages: Option<usize>,
    /// The only nodes at which a chunk may begin.
    pub cuts: Option<Vec<usize>>,
}

/// A number of stages with one mesh, which the source knows by the arrangement's position.
#[derive(Clone, Debug)]
pub struct Arrangement {
    /// The number of stages.
    pub stages: usize,
    /// The numbers of micro-batches that suit it, descending. Inference has just 1.
    pub micro_batches: Vec<usize>,
}

/// What the search for pipelines is over.
pub trait Pipelines<'a>: Sync {
    /// Those that are likeliest to need the least memory come first.
    fn arrangements(&self) -> &[Arrangement];

    /// What holds for all of them.
    fn settings(&self) -> &StageSettings;

    /// The search of the graph for so many micro-batches, and an arrangement's mesh with its pins on that graph.
    fn round(&self, arrangement: usize, micro_batches: usize) -> Result<(&Search<'a>, Candidate), Error>;
}

/// What the search for pipelines comes to.
#[derive(Debug)]
pub struct StagedOutcome {
    /// The fastest that fits and beats what it had to.
    pub best: Option<Found>,
    /// No pipeline that fits takes less, of the arrangements and numbers of micro-batches that were tried, if its equal layers
    /// have equal layouts and the chunks of each stage as many of them, and at least one.
    pub lower_bound: f64,
    /// No pipeline of those does, whatever its chunks and its layouts.
    least_work: f64,
    /// Whether the deadline cut the search short.
    pub timed_out: bool,
    /// The least seconds of the ops alone in any of them, shared out evenly.
    least_ops: f64,
    to_beat: f64,
    /// What the latest source came to.
    pub latest: Searched,
}

/// What the search of one source says of its arrangements, by their positions.
#[derive(Debug, Default)]
pub struct Searched {
    /// The arrangement of the best pipeline, if that is one of these.
    pub winner: Option<usize>,
    /// For each, the least seconds of its passes with any micro-batch that was tried, shared out evenly.
    pub works: Vec<f64>,
}

/// An arrangement with one of its numbers of micro-batches, by their positions.
#[derive(Clone, Copy, PartialEq)]
struct Trial {
    arrangement: usize,
    round: usize,
}

struct Staged<'s, 'a> {
    source: &'s dyn Pipelines<'a>,
    limits: &'s Limits<'s>,
}

/// The fastest pipeline that takes less than `to_beat`. Fails if no arrangement can be searched at all.
pub fn fastest_pipeline(source: &dyn Pipelines<'_>, limits: &Limits<'_>, to_beat: f64) -> Result<StagedOutcome, Error> {
    let mut outcome = StagedOutcome {
        best: None,
        lower_bound: f64::INFINITY,
        least_work: f64::INFINITY,
        least_ops: f64::INFINITY,
        to_beat,
        timed_out: false,
        latest: Searched::default(),
    };
    outcome.search(source, limits)?;
    Ok(outcome)
}

/// The pipeline with the lowest peak that is found, with the position of its arrangement. It need not fit.
pub(crate) fn smallest_pipeline(
    source: &dyn Pipelines<'_>,
    limits: &Limits<'_>,
) -> Result<Option<(usize, Found)>, Error> {
    let staged = Staged { source, limits };
    let trials: Vec<Trial> = staged.first_trials().into_iter().take(LAST_RESORTS).collect();
    let smallest = parallel::map(&trials, limits.threads, |&trial| staged.placer(trial)?.smallest());
    let least_parameters = limits.param_memory.unwrap_or(u64::MAX);
    let size =
        |(_, found): &(usize, Found)| (found.program.most_parameter_bytes().max(least_parameters), found.memory.peak);
    let found =
        successes(&trials, smallest)?.into_iter().filter_map(|(trial, found)| Some((trial.arrangement, found?)));
    Ok(found.min_by_key(size))
}

/// Fails with the first error if all have one. Otherwise a trial that cannot be made is left out.
fn successes<T>(trials: &[Trial], outcomes: Vec<Result<T, Error>>) -> Result<Vec<(Trial, T)>, Error> {
    if let Some(Err(error)) = outcomes.first().filter(|_| outcomes.iter().all(Result::is_err)) {
        return Err(error.clone());
    }
    Ok(trials.iter().zip(outcomes).filter_map(|(&trial, outcome)| Some((trial, outcome.ok()?))).collect())
}

impl<'s, 'a> Staged<'s, 'a> {
    fn first_trials(&self) -> Vec<Trial> {
        (0..self.source.arrangements().len()).map(|arrangement| Trial { arrangement, round: 0 }).collect()
    }

    /// A trial's number of micro-batches, and then its arrangement's smaller ones.
    fn counts_from(&self, trial: Trial) -> &[usize] {
        &self.source.arrangements()[trial.arrangement].micro_batches[trial.round..]
    }

    fn placer(&self, trial: Trial) -> Result<Placer<'s, 'a>, Error> {
        let Arrangement { stages, micro_batches } = &self.source.arrangements()[trial.arrangement];
        let (search, candidate) = self.source.round(trial.arrangement, micro_batches[trial.round])?;
        let job = search.jobs(&[candidate], true)?.swap_remove(0);
        Ok(Placer {
            search,
            job,
            stages: *stages,
            settings: self.source.settings(),
            budgets: search.budgets(self.limits),
        })
    }

    /// Places some trials, of which the most promising come first, and returns those.
    fn place(&self, forecasts: &[(Trial, Forecast)], outcome: &mut StagedOutcome) -> Result<Vec<Trial>, Error> {
        let mut waiting = forecasts.iter();
        let mut placed = Vec::new();
        loop {
            let to_beat = outcome.incumbent();
            let could_win =
                |(_, forecast): &&(Trial, Forecast)| forecast.least_estimate() < to_beat * (1.0 + ESTIMATES_ERROR);
            let trials: Vec<&(Trial, Forecast)> = waiting.by_ref().filter(could_win).take(WAVE).collect();
            let most = if to_beat.is_finite() { MOST_PLACED } else { MOST_PLACED_TO_FIT };
            if trials.is_empty() || placed.len() >= most {
                return Ok(placed);
            }
            if to_beat.is_finite() && deadline::has_passed(self.limits.deadline) {
                outcome.timed_out = true;
                return Ok(placed);
            }
            let fastest =
                |&&(trial, forecast): &&(Trial, Forecast)| self.placer(trial)?.fastest(forecast.work, to_beat);
            for (&&(trial, _), found) in trials.iter().zip(parallel::map(&trials, self.limits.threads, fastest)) {
                placed.push(trial);
                if let Some(found) = found?.filter(|found| found.step_seconds < outcome.incumbent()) {
                    outcome.best = Some(found);
                    outcome.latest.winner = Some(trial.arrangement);
                }
            }
        }
    }
}

/// The pipelines of one graph, with one number of stages.
pub(crate) struct OneGraph<'o, 'a> {
    pub(crate) search: &'o Search<'a>,
    pub(crate) candidates: &'o [Candidate],
    pub(crate) arrangements: Vec<Arrangement>,
    pub(crate) settings: &'o StageSettings,
}

impl<'a> Pipelines<'a> for OneGraph<'_, 'a> {
    fn arrangements(&self) -> &[Arrangement] {
        &self.arrangements
    }

    fn settings(&self) -> &StageSettings {
        self.settings
    }

    fn round(&self, arrangement: usize, _: usize) -> Result<(&Search<'a>, Candidate), Error> {
        Ok((self.search, self.candidates[arrangement].clone()))
    }
}

impl StagedOutcome {
    /// The seconds that a further pipeline must beat.
    pub fn incumbent(&self) -> f64 {
        self.best.as_ref().map_or(self.to_beat, |found| found.step_seconds)
    }

    /// Searches a source for a faster pipeline. Fails if none of its arrangements can be searched at all.
    pub fn search(&mut self, source: &dyn Pipelines<'_>, limits: &Limits<'_>) -> Result<(), Error> {
        let staged = Staged { source, limits };
        self.latest = Searched { winner: None, works: vec![f64::INFINITY; source.arrangements().len()] };
        let mut placed = Vec::new();
        for cutoff in [Cutoff::BestEstimate, Cutoff::Incumbent] {
            let mut survey = Survey::run(&staged, self.incumbent(), self.least_ops, cutoff)?;
            self.take_bounds(&staged, &survey)?;
            survey.forecasts.retain(|(trial, _)| !placed.contains(trial));
            rank(&mut survey.forecasts, |&(_, forecast)| forecast);
            placed.extend(staged.place(&survey.forecasts, self)?);
            // Where the best estimate does not come true, what it ruled out gets another chance.
            let has_come_true = self.incumbent() <= survey.best.estimate * (1.0 + ESTIMATES_ERROR);
            if has_come_true || (self.best.is_some() && self.timed_out) {
                break;
            }
        }
        Ok(())
    }

    fn take_bounds(&mut self, staged: &Staged<'_, '_>, survey: &Survey) -> Result<(), Error> {
        let mut least = Forecast::of(f64::INFINITY);
        for &(trial, forecast) in &survey.forecasts {
            least = least.least(forecast);
            let work = &mut self.latest.works[trial.arrangement];
            *work = work.min(forecast.work);
        }
        if survey.timed_out {
            // All arrangements have as many ranks, so one rough bound serves for those that were skipped.
            let trial = survey.forecasts.first().map_or(Trial { arrangement: 0, round: 0 }, |&(trial, _)| trial);
            least = Forecast::of(staged.placer(trial)?.rough_bound());
        }
        self.lower_bound = self.lower_bound.min(least.bound);
        self.least_work = self.least_work.min(least.work);
        self.least_ops = survey.least_ops;
        self.timed_out |= survey.timed_out;
        Ok(())
    }

    /// Where nothing was found, the smallest pipeline may still fit. Returns that one if it does not.
    pub fn or_smallest(&mut self, source: &dyn Pipelines<'_>, limits: &Limits<'_>) -> Result<Option<Found>, Error> {
        if self.best.is_some() {
            return Ok(None);
        }
        let Some((arrangement, found)) = smallest_pipeline(source, limits)? else { return Ok(None) };
        let (search, _) = source.round(arrangement, source.arrangements()[arrangement].micro_batches[0])?;
        if !search.budgets(limits).hold(&found) {
            return Ok(Some(found));
        }
        self.best = Some(found);
        Ok(None)
    }

    /// A plan, with the bound that holds over its own search and over the pipelines.
    pub fn bounded(&self, mut found: Found, other_bound: f64) -> Found {
        // Uneven chunks are tried too, and could win by more than the bound has to spare.
        let beats_the_bound =
            found.program.stage_count() > 1 && found.step_seconds < self.lower_bound * (1.0 - ROUNDING);
        let bound = if beats_the_bound { self.least_work } else { self.lower_bound };
        found.lower_bound = bound.min(other_bound).min(found.step_seconds);
        found.timed_out |= self.timed_out;
        found
    }
}
