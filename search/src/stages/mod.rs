//! The search for pipelines.
//!
//! 1. Each *arrangement*, which is a number of stages and their mesh, gets a bound and an estimate from relaxations of the whole
//!    graph on that mesh. It starts from its smallest micro-batch, and goes on to larger ones while those look better.
//! 2. The most promising are placed: the relaxation's layouts are measured between the possible `cuts`, and for each schedule
//!    the stages are `balance`d.
//! 3. The best of those are lowered, and count only on their programs' true peaks and simulated steps.

mod balance;
mod costs;
mod cuts;
mod place;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use shardwright_base::{deadline, parallel};
use shardwright_ir::{Error, Schedule};

pub use self::cuts::matching_cuts;
use self::place::{Placer, Promise};
use crate::{Candidate, Found, Limits, Search};

/// An arrangement goes on to a larger micro-batch only while its estimate is within this share of the best.
const WORTH_FOLLOWING: f64 = 0.1;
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
    /// The fastest that fits and beats what it had to, with the position of its arrangement.
    pub best: Option<(usize, Found)>,
    /// No pipeline that fits takes less, of the arrangements and numbers of micro-batches that were tried.
    pub lower_bound: f64,
    /// Whether the deadline cut the search short.
    pub timed_out: bool,
}

/// An arrangement with one of its numbers of micro-batches, by their positions.
#[derive(Clone, Copy)]
struct Trial {
    arrangement: usize,
    round: usize,
}

struct Staged<'s, 'a> {
    source: &'s dyn Pipelines<'a>,
    limits: &'s Limits<'s>,
    timed_out: bool,
}

/// The fastest pipeline that takes less than `to_beat`. Fails if no arrangement can be searched at all.
pub fn fastest_pipeline(source: &dyn Pipelines<'_>, limits: &Limits<'_>, to_beat: f64) -> Result<StagedOutcome, Error> {
    let mut staged = Staged { source, limits, timed_out: false };
    let mut promises = staged.promises()?;
    let lower_bound = promises.iter().map(|(_, promise)| promise.bound).fold(f64::INFINITY, f64::min);
    promises.retain(|(_, promise)| promise.estimate < to_beat);
    promises.sort_by(|a, b| a.1.estimate.total_cmp(&b.1.estimate));
    let best = staged.place(&promises, to_beat)?;
    Ok(StagedOutcome { best, lower_bound, timed_out: staged.timed_out })
}

/// The pipeline with the lowest peak that is found, with the position of its arrangement. It need not fit.
pub(crate) fn smallest_pipeline(
    source: &dyn Pipelines<'_>,
    limits: &Limits<'_>,
) -> Result<Option<(usize, Found)>, Error> {
    let staged = Staged { source, limits, timed_out: false };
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

    fn promises(&mut self) -> Result<Vec<(Trial, Promise)>, Error> {
        let mut all: Vec<(Trial, Promise)> = Vec::new();
        let mut trials = self.first_trials();
        let has_estimate = AtomicBool::new(false);
        while !trials.is_empty() {
            let promise = |&trial: &Trial| {
                if has_estimate.load(Relaxed) && deadline::has_passed(self.limits.deadline) {
                    return Ok(None);
                }
                let promise = self.placer(trial)?.promise()?;
                has_estimate.fetch_or(promise.estimate.is_finite(), Relaxed);
                Ok(Some(promise))
            };
            let latest = match successes(&trials, parallel::map(&trials, self.limits.threads, promise)) {
                Err(error) if all.is_empty() => return Err(error),
                outcomes => outcomes.unwrap_or_default(),
            };
            self.timed_out |= latest.iter().any(|(_, promise)| promise.is_none());
            // All arrangements have as many ranks, so one rough bound serves for those that were skipped.
            let solved = latest.iter().find(|(_, promise)| promise.is_some()).map(|&(trial, _)| trial);
            let solved = solved.or(all.first().map(|&(trial, _)| trial)).filter(|_| self.timed_out);
            let bound = solved.map_or(Ok(0.0), |trial| self.placer(trial).map(|placer| placer.rough_bound()))?;
            let unknown = Promise { bound, estimate: f64::INFINITY };
            let known = all.len();
            all.extend(latest.into_iter().map(|(trial, promise)| (trial, promise.unwrap_or(unknown))));
            trials = self.successors(&all, known);
        }
        Ok(all)
    }

    /// The next trials of those from `latest` on that have improved on their arrangement, and are near the best.
    fn successors(&self, all: &[(Trial, Promise)], latest: usize) -> Vec<Trial> {
        let best = all.iter().map(|(_, promise)| promise.estimate).fold(f64::INFINITY, f64::min);
        let successor = |&(trial, promise): &(Trial, Promise)| {
            let mut earlier = all[..latest].iter().filter(|(other, _)| other.arrangement == trial.arrangement);
            let has_improved = earlier.all(|(_, earlier)| promise.estimate < earlier.estimate);
            let has_next = trial.round + 1 < self.source.arrangements()[trial.arrangement].micro_batches.len();
            let is_worth_it = has_improved && promise.estimate < best * (1.0 + WORTH_FOLLOWING);
            (has_next && is_worth_it).then_some(Trial { round: trial.round + 1, ..trial })
        };
        all[latest..].iter().filter_map(successor).collect()
    }

    /// The promises come by their estimates.
    fn place(&mut self, promises: &[(Trial, Promise)], mut to_beat: f64) -> Result<Option<(usize, Found)>, Error> {
        let mut best = None;
        for (wave, promises) in promises.chunks(WAVE).enumerate() {
            let trials: Vec<Trial> =
                promises.iter().filter(|(_, promise)| promise.estimate < to_beat).map(|&(trial, _)| trial).collect();
            if trials.is_empty() || wave * WAVE >= if to_beat.is_finite() { MOST_PLACED } else { MOST_PLACED_TO_FIT } {
                break;
            }
            if to_beat.is_finite() && deadline::has_passed(self.limits.deadline) {
                self.timed_out = true;
                break;
            }
            let placed = parallel::map(&trials, self.limits.threads, |&trial| self.placer(trial)?.fastest(to_beat));
            for (trial, found) in trials.into_iter().zip(placed) {
                if let Some(found) = found?.filter(|found| found.step_seconds < to_beat) {
                    to_beat = found.step_seconds;
                    best = Some((trial.arrangement, found));
                }
            }
        }
        Ok(best)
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
        self.best = Some((arrangement, found));
        Ok(None)
    }

    /// A plan, with the bound that holds over its own search and over the pipelines.
    pub fn bounded(&self, mut found: Found, other_bound: f64) -> Found {
        found.lower_bound = self.lower_bound.min(other_bound).min(found.step_seconds);
        found.timed_out |= self.timed_out;
        found
    }
}
