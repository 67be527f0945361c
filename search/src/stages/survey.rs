//! Forecasts each arrangement with its smallest micro-batch, and then with those others that could win.

use shardwright_base::{deadline, parallel};
use shardwright_ir::Error;
use shardwright_rules::AxisRole;

use super::forecast::Forecast;
use super::place::{Placer, TrialForecast};
use super::{Staged, Trial, successes};

/// So many are forecast at once, each against the best of the earlier ones. The number is fixed, so that the result does not
/// depend on the threads.
const WAVE: usize = 4;
/// The same where there is a plan to beat from the start.
const WAVE_WITH_A_PLAN: usize = 12;
/// An arrangement whose estimates improve goes on to its next micro-batch while it is within this share of the best.
const WORTH_FOLLOWING: f64 = 0.1;

/// The forecasts of a search.
pub(super) struct Survey {
    pub(super) forecasts: Vec<(Trial, Forecast)>,
    /// What a trial must come near to matter.
    pub(super) best: Forecast,
    cutoff: Cutoff,
    /// The trials to come, each with an optimistic step, the lowest first.
    waiting: Vec<(f64, Trial)>,
    tried: Vec<Trial>,
    /// The least work of each kind of replica so far.
    works: Vec<(Replica, f64)>,
    /// Whether the deadline left trials waiting.
    pub(super) timed_out: bool,
}

/// What a trial's estimate is held against.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cutoff {
    /// The lowest estimate so far, though its pipeline may turn out not to fit.
    BestEstimate,
    /// Only the seconds to beat.
    Incumbent,
}

/// What one replica does. Fewer of the same replicas in more stages have the same work for each rank, and no more layouts.
struct Replica {
    /// The size of the outermost axis, which splits the batch.
    count: usize,
    /// The micro-batches of all of them.
    micro_batches: usize,
    inner_axes: Vec<(AxisRole, usize)>,
    ep: Option<usize>,
}

impl Replica {
    fn of(placer: &Placer<'_, '_>) -> Option<Self> {
        let candidate = &placer.job.candidate;
        let mut axes = candidate.roles.iter().zip(candidate.mesh.axes()).map(|(&role, axis)| (role, axis.size()));
        let (_, count) = axes.next().filter(|(role, _)| *role == AxisRole::Data)?;
        Some(Self {
            count,
            micro_batches: count * placer.search.micro_batches()?,
            inner_axes: axes.collect(),
            ep: candidate.settings.ep,
        })
    }

    fn covers(&self, other: &Self) -> bool {
        self.count >= other.count
            && self.micro_batches == other.micro_batches
            && self.inner_axes == other.inner_axes
            && self.ep == other.ep
    }
}

impl Survey {
    /// Fails if no trial can be made.
    pub(super) fn run(staged: &Staged<'_, '_>, to_beat: f64, cutoff: Cutoff) -> Result<Self, Error> {
        let mut waiting: Vec<(f64, Trial)> = staged.first_trials().into_iter().map(|trial| (0.0, trial)).collect();
        // The first are the likeliest to fit, and the last to be fast. A low estimate early on shortens all later forecasts.
        let first_wave = WAVE.min(waiting.len());
        waiting[first_wave..].reverse();
        let mut survey = Self {
            forecasts: Vec::new(),
            best: Forecast::of(to_beat),
            cutoff,
            waiting,
            tried: Vec::new(),
            works: Vec::new(),
            timed_out: false,
        };
        let width = if to_beat.is_finite() { WAVE_WITH_A_PLAN } else { WAVE };
        let mut outcomes = Vec::new();
        while let Some(wave) = survey.next_wave(staged, width) {
            let forecasts = parallel::map(&wave, staged.limits.threads, |&trial| survey.forecast(staged, trial));
            for (trial, outcome) in wave.into_iter().zip(forecasts) {
                outcomes.push(outcome.map(|(forecast, replica)| survey.add(trial, &forecast, replica)));
            }
        }
        successes(&survey.tried, outcomes)?;
        Ok(survey)
    }

    fn next_wave(&mut self, staged: &Staged<'_, '_>, width: usize) -> Option<Vec<Trial>> {
        self.waiting.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut wave = Vec::new();
        while wave.len() < width && !self.waiting.is_empty() {
            let (step, trial) = self.waiting.remove(0);
            if step < self.best.estimate && !self.tried.contains(&trial) {
                self.tried.push(trial);
                wave.push(trial);
            }
        }
        let is_late = self.best.estimate.is_finite() && deadline::has_passed(staged.limits.deadline);
        self.timed_out = is_late && !wave.is_empty();
        Some(wave).filter(|wave| !is_late && !wave.is_empty())
    }

    fn forecast(&self, staged: &Staged<'_, '_>, trial: Trial) -> Result<(TrialForecast, Option<Replica>), Error> {
        let placer = staged.placer(trial)?;
        let replica = Replica::of(&placer);
        let known = self.works.iter().filter(|(known, _)| replica.as_ref().is_some_and(|own| known.covers(own)));
        let work = known.map(|&(_, work)| work).reduce(f64::max);
        if let Some(work) = work.filter(|&work| work >= self.best.estimate) {
            return Ok((TrialForecast::ruled_out_by(work), None));
        }
        let later_counts = &staged.source.arrangements()[trial.arrangement].micro_batches[trial.round + 1..];
        Ok((placer.forecast(self.best, work, later_counts)?, replica))
    }

    fn add(&mut self, trial: Trial, own: &TrialForecast, replica: Option<Replica>) {
        let forecast = own.forecast;
        let estimate = forecast.least_estimate();
        let mut earlier = self.forecasts.iter().filter(|(other, _)| other.arrangement == trial.arrangement);
        let has_improved = earlier.all(|(_, earlier)| estimate < earlier.least_estimate());
        for (round, &step) in (trial.round + 1..).zip(&own.optimistic_steps) {
            // Larger kernels also run faster, which the optimistic step does not foresee.
            let is_followed = round == trial.round + 1 && has_improved;
            let step = if is_followed { step.min(estimate / (1.0 + WORTH_FOLLOWING)) } else { step };
            self.waiting.push((step, Trial { round, ..trial }));
        }
        self.works.extend(replica.map(|replica| (replica, forecast.work)));
        let best = self.best.least(forecast);
        self.best =
            if self.cutoff == Cutoff::BestEstimate { best } else { Forecast { bound: best.bound, ..self.best } };
        self.forecasts.push((trial, forecast));
    }
}
