//! The search over the meshes of one graph.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Instant;

use shardwright_base::{deadline, parallel};
use shardwright_comm::{Cluster, Pricer};
use shardwright_ir::{Axis, Demand, Error, Graph, Mesh, Phase, Pin, Recompute, Training};
use shardwright_passes::{Flow, Memory};

use crate::budget::{Budgets, Fit, Fitter, Outcome};
use crate::incumbents::{Incumbents, JobResult, OpenJobs};
use crate::space::{PinnedStep, Space};
use crate::step_budget::{CLOSE, StepFitter};
use crate::{Candidate, Found, Limits, Problem, Restriction, SearchError};

/// The most axes of more than one position that a mesh may have in a search.
const MAX_AXES: usize = 4;
/// The most ranks in a search. Pricing a collective, and checking one, visit every rank of its group.
const MAX_RANKS: usize = 1 << 16;
/// With more such axes than this, they are tied into two groups, in every way, to keep the tables small.
const FREE_AXES: usize = 3;
/// The same in training, where each option comes once for each mode of recompute.
const FREE_AXES_IN_TRAINING: usize = 2;
/// So many meshes are solved at once when the best so far is what they must beat. The number is fixed, so that the
/// result does not depend on the threads.
const WAVE: usize = 2;

/// What a space depends on: the mesh but for its names, the pins that add options, and the ties. A
/// restriction may go by the names too.
type SpaceKey = (Vec<Axis>, Vec<usize>, Vec<Pin>, Option<Vec<bool>>, Option<Mesh>);

/// Searches for plans of one graph on one cluster. Later searches reuse the tables of earlier ones.
pub struct Search<'a> {
    graph: &'a Graph,
    cluster: &'a Cluster,
    phases: &'a [Phase],
    /// In training: the backward pass, the step, and the modes that a layer may take.
    step: Option<(Flow<'a>, Training, Vec<Recompute>)>,
    restriction: Option<Arc<dyn Restriction + 'a>>,
    interrupt: Option<Arc<AtomicBool>>,
    spaces: Mutex<Vec<(SpaceKey, LazySpace<'a>)>>,
}

type LazySpace<'a> = Arc<OnceLock<Result<Space<'a>, Error>>>;

struct Job<'c> {
    /// The candidate, and its place among those given.
    place: usize,
    candidate: &'c Candidate,
    ties: Option<Vec<bool>>,
}

impl<'a> Search<'a> {
    /// A search for the least total time over `phases`.
    pub fn new(graph: &'a Graph, cluster: &'a Cluster, phases: &'a [Phase]) -> Self {
        Self { graph, cluster, phases, step: None, restriction: None, interrupt: None, spaces: Mutex::default() }
    }

    /// A search for a training step, whose phases repeat once for each micro-batch. The graph is one micro-batch, and its
    /// first output the loss. Without `recompute`, each layer takes its own mode.
    pub fn training(
        graph: &'a Graph,
        cluster: &'a Cluster,
        phases: &'a [Phase],
        training: Training,
        recompute: Option<Recompute>,
    ) -> Result<Self, Error> {
        let (flow, repeats) = (Flow::new(graph)?, training.accumulation);
        if !matches!(phases, [phase] if phase.repeats == repeats && repeats > 0) {
            return Err(Error::new(format!("a step of {repeats} micro-batches needs one phase that repeats as often")));
        }
        if let Some(mode) =
            recompute.filter(|&mode| mode != Recompute::None && !graph.values().any(|value| flow.is_in_layer(value)))
        {
            let cause = format!("{mode} recompute needs layers, and the graph has none");
            return Err(
                Error::new(cause).with_help("a layer is a module with a number in its path, such as `layers.3`")
            );
        }
        let modes = recompute.map_or(Recompute::ALL.to_vec(), |mode| vec![mode]);
        Ok(Self { step: Some((flow, training, modes)), ..Self::new(graph, cluster, phases) })
    }

    /// The same search, among the plans that a restriction allows.
    #[doc(hidden)]
    #[must_use]
    pub fn restricted(mut self, restriction: impl Restriction + 'a) -> Self {
        self.step.iter_mut().for_each(|step| step.2.retain(|&mode| restriction.recomputes(mode)));
        Self { restriction: Some(Arc::new(restriction)), spaces: Mutex::default(), ..self }
    }

    /// The same search, which tries no further mesh once the flag is set. What it returns then means nothing.
    #[doc(hidden)]
    #[must_use]
    pub fn interruptible(self, interrupt: Option<Arc<AtomicBool>>) -> Self {
        Self { interrupt, ..self }
    }

    /// The fastest plan on any of the candidates. Of equals, the one found first wins.
    ///
    /// Every mesh gets one solve, which settles it unless its fastest plan overshoots the budget. Those that are left
    /// are then fitted in the order of their bounds, for as long as a bound can win.
    pub fn best(&self, candidates: &[Candidate], limits: &Limits<'_>) -> Result<Found, SearchError> {
        let mut incumbents = Incumbents::default();
        let mut open_jobs = self.relax(&mut incumbents, candidates.to_vec(), limits)?;
        while open_jobs.bound(&incumbents).is_some() {
            self.fit_next(&mut incumbents, &mut open_jobs, limits)?;
        }
        incumbents.into_best().ok_or(SearchError::NoFit)
    }

    /// Gives each candidate its one solve, against incumbents that other searches may have found for the same work.
    pub(crate) fn relax(
        &self,
        incumbents: &mut Incumbents,
        candidates: Vec<Candidate>,
        limits: &Limits<'_>,
    ) -> Result<OpenJobs, Error> {
        let jobs = self.jobs(&candidates)?;
        let (first_job, mut floors) = (incumbents.open(jobs.len()), vec![f64::INFINITY; candidates.len()]);
        let (mut conflicts, mut open, done) = (Vec::new(), Vec::new(), AtomicUsize::new(0));
        let places: Vec<usize> = (0..jobs.len()).collect();
        let (first, rest) = places.split_at(jobs.len().min(WAVE));
        for wave in [first, rest] {
            let relax = |&job: &usize| {
                let mut closer = 0.0;
                // Another way to tie a mesh's axes has given its bound, and has a plan or may have one.
                let is_spare =
                    |other: &usize| jobs[*other].place == jobs[job].place && floors[jobs[job].place].is_finite();
                if first.iter().any(is_spare) && deadline::has_passed(limits.deadline) {
                    return Ok((JobResult { outcome: Outcome::TooLarge, untied: None, late: true }, closer));
                }
                let result = self.attempt(&jobs[job], limits, incumbents.cutoff(), |fit, budgets, cutoff| {
                    let outcome = fit.glance(budgets, cutoff)?;
                    if matches!(outcome, Outcome::Bound(bound) if cutoff.is_none_or(|cutoff| bound < cutoff)) {
                        closer = fit.bound(budgets, cutoff)?;
                    }
                    Ok(outcome)
                });
                let done = done.fetch_add(1, Ordering::Relaxed) + 1;
                limits.progress.inspect(|progress| progress(done, jobs.len()));
                result.map(|result| (result, closer))
            };
            for (&job, result) in wave.iter().zip(parallel::map(wave, limits.threads, relax)) {
                let Ok((mut result, closer)) = result.map_err(|conflict| conflicts.push(conflict)) else { continue };
                floors[jobs[job].place] = floors[jobs[job].place].min(result.outcome.bound());
                if let Outcome::Bound(bound) = result.outcome {
                    result.outcome = Outcome::of_bound(bound.max(closer));
                    open.push((bound.max(closer), job));
                }
                incumbents.record(first_job + job, result);
            }
        }
        if conflicts.len() == jobs.len() {
            let untied: Vec<Candidate> =
                candidates.iter().map(|one| Candidate { untied: true, ..one.clone() }).collect();
            let is_other = self.jobs(&untied)?.len() != jobs.len();
            return if is_other { self.relax(incumbents, untied, limits) } else { Err(conflicts.swap_remove(0)) };
        }
        open.sort_by(|a, b| a.0.total_cmp(&b.0));
        Ok(OpenJobs {
            candidates,
            floors,
            open,
            fitted: 0,
            first_job,
            margin: if self.step.is_some() { CLOSE } else { 0.0 },
        })
    }

    /// Fits the likeliest of the open jobs into the budgets. The very first goes alone, since it usually rules the others
    /// out.
    pub(crate) fn fit_next(
        &self,
        incumbents: &mut Incumbents,
        open_jobs: &mut OpenJobs,
        limits: &Limits<'_>,
    ) -> Result<(), Error> {
        let (jobs, left) = (self.jobs(&open_jobs.candidates)?, open_jobs.unpruned(incumbents));
        limits
            .progress
            .inspect(|progress| progress(jobs.len() + open_jobs.fitted, jobs.len() + open_jobs.fitted + left.len()));
        let wave = &left[..left.len().min(if open_jobs.fitted == 0 { 1 } else { WAVE })];
        let fit = |&(_, job): &(f64, usize)| {
            self.attempt(&jobs[job], limits, incumbents.cutoff(), |fit, b, cutoff| fit.fastest(b, cutoff))
        };
        for (&(_, job), result) in wave.iter().zip(parallel::map(wave, limits.threads, fit)) {
            incumbents.record(open_jobs.first_job + job, result?);
        }
        open_jobs.fitted += wave.len();
        if open_jobs.bound(incumbents).is_none() {
            limits.progress.inspect(|progress| progress(jobs.len() + open_jobs.fitted, jobs.len() + open_jobs.fitted));
        }
        Ok(())
    }

    /// The memory of the plan with the lowest peak that is found, within `limits.param_memory` if any plan is. A search
    /// with its peak and weights as the budgets succeeds.
    pub fn smallest(&self, candidates: &[Candidate], limits: &Limits<'_>) -> Result<Memory, SearchError> {
        let weights = self.budgets(limits)[1];
        let smallest = |job: &Job<'_>| {
            self.with_space(job, |space| {
                // Pins may hold the weights above the least that any one of them could be.
                let fitter = fitter(space, job.candidate, None)?;
                let found =
                    fitter.smallest(weights)?.map_or_else(|| fitter.smallest(u64::MAX), |found| Ok(Some(found)))?;
                Ok(found.map(|found| found.program.memory()))
            })
        };
        let found = parallel::map(&self.jobs(candidates)?, limits.threads, smallest);
        let found = found.into_iter().filter_map(|found| found.ok().flatten());
        found.min_by_key(|memory| (memory.parameters.max(weights), memory.peak)).ok_or(SearchError::NoFit)
    }

    /// The problem that the solver is given for a candidate: costs in seconds, and the bytes of weights and state.
    pub fn problem(&self, candidate: &Candidate) -> Result<Problem, SearchError> {
        let jobs = self.jobs(std::slice::from_ref(candidate))?;
        Ok(self.with_space(&jobs[0], |space| fitter(space, candidate, None)?.problem())?)
    }

    fn attempt(
        &self,
        job: &Job<'_>,
        limits: &Limits<'_>,
        cutoff: Option<f64>,
        fit: impl FnOnce(&dyn Fit, Budgets, Option<f64>) -> Result<Outcome, Error>,
    ) -> Result<JobResult, Error> {
        self.with_space(job, |space| {
            let bound = space.compute_bound();
            let late = deadline::has_passed(limits.deadline);
            if let Some(cutoff) = cutoff.filter(|&cutoff| late || bound >= cutoff) {
                return Ok(JobResult { outcome: Outcome::Bound(bound), untied: None, late: bound < cutoff });
            }
            let outcome = fit(&*fitter(space, job.candidate, limits.deadline)?, self.budgets(limits), cutoff)?;
            Ok(JobResult { outcome, untied: job.ties.is_some().then_some(bound), late: false })
        })
    }

    fn budgets(&self, limits: &Limits<'_>) -> Budgets {
        [limits.memory.unwrap_or(self.cluster.memory()), limits.param_memory.unwrap_or(u64::MAX)]
    }

    fn with_space<R>(&self, job: &Job<'_>, work: impl FnOnce(&Space<'a>) -> Result<R, Error>) -> Result<R, Error> {
        let Candidate { mesh, pins, .. } = job.candidate;
        if self.interrupt.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed)) {
            return Err(Error::new("the search was interrupted"));
        }
        self.restriction.iter().try_for_each(|restriction| restriction.admits(mesh))?;
        let pricer = Pricer::new(self.cluster, mesh, self.phases)?.training(self.step.is_some());
        let shaping: Vec<Pin> = pins.iter().filter(|pin| Space::is_shaped_by(self.graph, pin)).cloned().collect();
        let devices = (0..mesh.ranks()).map(|rank| mesh.device(rank)).collect();
        let named = self.restriction.as_ref().map(|_| mesh.clone());
        let key = (mesh.axes().collect(), devices, shaping.clone(), job.ties.clone(), named);
        let cell = {
            let mut spaces = self.spaces.lock().unwrap_or_else(PoisonError::into_inner);
            let place = spaces.iter().position(|(known, _)| *known == key).unwrap_or(spaces.len());
            if place == spaces.len() {
                spaces.push((key, Arc::default()));
            }
            spaces[place].1.clone()
        };
        let build = || {
            let (ties, restriction) = (job.ties.clone(), self.restriction.clone());
            let mut space = Space::new(self.graph, pricer, mesh, &shaping, ties, restriction, self.step.is_some());
            self.step.iter().try_for_each(|(flow, training, modes)| space.train(flow, *training, modes))?;
            Ok(space)
        };
        work(cell.get_or_init(build).as_ref().map_err(Clone::clone)?)
    }

    fn jobs<'c>(&self, candidates: &'c [Candidate]) -> Result<Vec<Job<'c>>, Error> {
        if candidates.is_empty() {
            return Err(Error::new("there is no mesh to search"));
        }
        let mut jobs = Vec::new();
        for (place, candidate) in candidates.iter().enumerate() {
            let mesh = &candidate.mesh;
            Pricer::new(self.cluster, mesh, self.phases)?;
            if mesh.ranks() > MAX_RANKS {
                let cause = format!("{} ranks are more than the limit of {MAX_RANKS} in a search", mesh.ranks());
                return Err(Error::new(cause).with_help("plan for one replica's share of the devices"));
            }
            candidate.pins.iter().try_for_each(|pin| self.check(pin, mesh))?;
            if candidate.zero.is_some_and(|zero| zero.stage > 3 || zero.axis.is_some_and(|axis| !mesh.contains(axis))) {
                return Err(Error::new(format!("ZeRO needs a stage from 0 to 3, and an axis of {mesh}")));
            }
            let wide: Vec<Axis> = mesh.axes().filter(|axis| axis.size() > 1).collect();
            if wide.len() > MAX_AXES {
                let cause =
                    format!("the mesh {mesh} has {} axes above size 1, and the limit is {MAX_AXES}", wide.len());
                return Err(Error::new(cause).with_help("merge axes that play one role"));
            }
            let free = if self.step.is_some() && !candidate.untied { FREE_AXES_IN_TRAINING } else { FREE_AXES };
            if wide.len() <= free || self.restriction.is_some() {
                jobs.push(Job { place, candidate, ties: None });
                continue;
            }
            for set in 1..1usize << (wide.len() - 1) {
                let group = |axis| wide.iter().position(|&other| other == axis).is_some_and(|at| set >> at & 1 == 1);
                jobs.push(Job { place, candidate, ties: Some(mesh.axes().map(group).collect()) });
            }
        }
        Ok(jobs)
    }

    fn check(&self, pin: &Pin, mesh: &Mesh) -> Result<(), Error> {
        if pin.value.index() >= self.graph.values().len() {
            return Err(Error::new("a pin names a value of another graph"));
        }
        let suits = match &pin.demand {
            Demand::Layout(layout) => layout.suits(self.graph.ty(pin.value), mesh),
            Demand::Held(axis, _) | Demand::Reached(axis, _) | Demand::Read(axis, _) | Demand::Chunked(axis, _) => {
                mesh.contains(*axis) && axis.is_whole()
            }
            _ => false,
        };
        let foreign = || format!("the pin on {} was not made for its shape on {mesh}", self.graph.describe(pin.value));
        if suits { Ok(()) } else { Err(Error::new(foreign())) }
    }
}

fn fitter<'s>(
    space: &'s Space<'_>,
    candidate: &'s Candidate,
    deadline: Option<Instant>,
) -> Result<Box<dyn Fit + 's>, Error> {
    let pinned = space.pinned(&candidate.mesh, &candidate.pins)?;
    Ok(match &space.step {
        Some(step) => {
            Box::new(StepFitter { pinned: PinnedStep::new(pinned, step, &candidate.pins, candidate.zero)?, deadline })
        }
        None => Box::new(Fitter { pinned, deadline }),
    })
}
