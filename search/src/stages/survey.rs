//! Forecasts each arrangement with its smallest micro-batch, and then with those others that could win.

use shardwright_base::{deadline, parallel};
use shardwright_fit::Work;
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
    /// The least seconds of one rank's ops in any trial, which is the one with the largest kernels.
    pub(super) least_ops: f64,
    waiting: Vec<Waiting>,
    tried: Vec<Trial>,
    /// The least work of each kind of replica so far.
    works: Vec<(Replica, Work)>,
    /// Whether the deadline left trials waiting.
    pub(super) timed_out: bool,
}

/// A trial to come, with what one that has more micro-batches says of it.
struct Waiting {
    trial: Trial,
    /// An optimistic step, if its kernels were as efficient as those of the earlier trial.
    step: f64,
    /// The earlier trial's own optimistic step. This one is tried only if it could take less.
    earlier_step: f64,
    earlier_work: Work,
    /// Its micro-batches, as a share of the earlier trial's.
    share: f64,
}

impl Waiting {
    /// Its optimistic step. What the earlier trial's ops take beyond the least is put down to small kernels, and taken to be
    /// paid once for each micro-batch.
    fn optimistic_step(&self, least_ops: f64) -> f64 {
        let Work { of_the_ops, seconds } = self.earlier_work;
        let saving = (of_the_ops - least_ops).max(0.0) * (1.0 - self.share);
        let step = self.step * (1.0 - saving / seconds.max(f64::MIN_POSITIVE));
        if step < self.earlier_step { step } else { f64::INFINITY }
    }

    /// One that is to be tried if it could take less than so many seconds, whatever the kernels.
    fn at(trial: Trial, step: f64) -> Self {
        Self { trial, step, earlier_step: f64::INFINITY, earlier_work: Work::default(), share: 1.0 }
    }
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
    pub(super) fn run(staged: &Staged<'_, '_>, to_beat: f64, least_ops: f64, cutoff: Cutoff) -> Result<Self, Error> {
        let mut waiting: Vec<Waiting> =
            staged.first_trials().into_iter().map(|trial| Waiting::at(trial, 0.0)).collect();
        // The first are the likeliest to fit, and the last to be fast. A low estimate early on shortens all later forecasts.
        let first_wave = WAVE.min(waiting.len());
        waiting[first_wave..].reverse();
        let mut survey = Self {
            forecasts: Vec::new(),
            best: Forecast::of(to_beat),
            cutoff,
            least_ops,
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
                outcomes.push(outcome.map(|(forecast, replica)| survey.add(staged, trial, &forecast, replica)));
            }
        }
        successes(&survey.tried, outcomes)?;
        Ok(survey)
    }

    fn next_wave(&mut self, staged: &Staged<'_, '_>, width: usize) -> Option<Vec<Trial>> {
        let step = |waiting: &Waiting| waiting.optimistic_step(self.least_ops);
        self.waiting.sort_by(|a, b| step(a).total_cmp(&step(b)));
        let mut wave = Vec::new();
        for waiting in self.waiting.iter().take_while(|waiting| step(waiting) < self.best.estimate) {
            if wave.len() < width && !self.tried.contains(&waiting.trial) {
                self.tried.push(waiting.trial);
                wave.push(waiting.trial);
            }
        }
        self.waiting.retain(|waiting| !wave.contains(&waiting.trial));
        let is_late = self.best.estimate.is_finite() && deadline::has_passed(staged.limits.deadline);
        self.timed_out = is_late && !wave.is_empty();
        Some(wave).filter(|wave| !is_late && !wave.is_empty())
    }

    fn forecast(&self, staged: &Staged<'_, '_>, trial: Trial) -> Result<(TrialForecast, Option<Replica>), Error> {
        let placer = staged.placer(trial)?;
        let replica = Replica::of(&placer);
        let known = self.works.iter().filter(|(known, _)| replica.as_ref().is_some_and(|own| known.covers(own)));
        let work = known.map(|&(_, work)| work).max_by(|a, b| a.seconds.total_cmp(&b.seconds));
        Ok((placer.forecast(self.best, work, staged.counts_from(trial))?, replica))
    }

    fn add(&mut self, staged: &Staged<'_, '_>, trial: Trial, own: &TrialForecast, replica: Option<Replica>) {
        let forecast = own.forecast;
        let estimate = forecast.least_estimate();
        let counts = staged.counts_from(trial);
        for (later, (&step, &count)) in own.optimistic_steps.iter().zip(counts).enumerate().skip(1) {
            self.waiting.push(Waiting {
                trial: Trial { round: trial.round + later, ..trial },
                step,
                earlier_step: own.optimistic_steps[0],
                earlier_work: own.work,
                share: count as f64 / counts[0] as f64,
            });
        }
        let mut earlier = self.forecasts.iter().filter(|(other, _)| other.arrangement == trial.arrangement);
        if counts.len() > 1 && earlier.all(|(_, earlier)| estimate < earlier.least_estimate()) {
            self.waiting
                .push(Waiting::at(Trial { round: trial.round + 1, ..trial }, estimate / (1.0 + WORTH_FOLLOWING)));
        }
        self.least_ops = self.least_ops.min(own.work.of_the_ops);
        self.works.extend(replica.map(|replica| (replica, own.work)));
        let best = self.best.least(forecast);
        self.best =
            if self.cutoff == Cutoff::BestEstimate { best } else { Forecast { bound: best.bound, ..self.best } };
        self.forecasts.push((trial, forecast));
    }
}
