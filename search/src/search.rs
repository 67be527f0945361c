//! The search for one graph on one cluster.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use shardwright_base::parallel;
use shardwright_comm::{Cluster, Pricer};
use shardwright_fit::{Budgets, Finalist, Fit};
use shardwright_ir::{DType, Error, Graph, Layout, Mesh, Phase, Plan, Recompute, Training, ValueId};
use shardwright_passes::{Flow, Memory, Program, node_cost};
use shardwright_rules::AxisRole;
use shardwright_space::{Chain, Demands, Layers, Space, ZeroRule};

use crate::jobs::{self, Job};
use crate::outer::{OneRound, Outer};
use crate::spaces::{Begun, Cache};
use crate::stages::{Arrangement, OneGraph, StageSettings, fastest_pipeline, smallest_pipeline};
use crate::{Candidate, Found, Limits, Problem, Restriction, SearchError};

/// Searches for plans of one graph on one cluster. Later searches reuse the tables of earlier ones.
pub struct Search<'a> {
    pub(crate) graph: &'a Graph,
    pub(crate) cluster: &'a Cluster,
    pub(crate) phases: &'a [Phase],
    step: Option<Step<'a>>,
    /// Set if its plans are pipelines of so many stages.
    stages: Option<(usize, StageSettings)>,
    pub(crate) restriction: Option<Arc<dyn Restriction + 'a>>,
    interrupt: Option<Arc<AtomicBool>>,
    pub(crate) inputs: LabelledInputs,
    layers: OnceLock<Layers>,
    pub(crate) cache: Cache<'a>,
}

/// What training adds to a search.
struct Step<'a> {
    flow: Flow<'a>,
    training: Training,
    /// The modes that a layer may take.
    modes: Vec<Recompute>,
}

/// The inputs that the roles of a mesh's axes go by.
#[doc(hidden)]
#[derive(Clone, Debug, Default)]
pub struct LabelledInputs {
    /// Those whose dim 0 is the batch.
    pub batch: Vec<ValueId>,
    /// Those whose dim 1 is the sequence.
    pub sequence: Vec<ValueId>,
}

impl<'a> Search<'a> {
    /// A search for the least total time over `phases`.
    pub fn new(graph: &'a Graph, cluster: &'a Cluster, phases: &'a [Phase]) -> Self {
        Self {
            graph,
            cluster,
            phases,
            step: None,
            stages: None,
            restriction: None,
            interrupt: None,
            inputs: LabelledInputs::default(),
            layers: OnceLock::new(),
            cache: Cache::default(),
        }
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
        let flow = Flow::new(graph)?;
        let repeats = training.accumulation;
        if !matches!(phases, [phase] if phase.repeats == repeats && repeats > 0) {
            return Err(Error::new(format!("a step of {repeats} micro-batches needs one phase that repeats as often")));
        }
        let has_layers = || graph.values().any(|value| flow.is_in_layer(value));
        if let Some(mode) = recompute.filter(|&mode| mode != Recompute::None && !has_layers()) {
            let cause = format!("{mode} recompute needs layers, and the graph has none");
            return Err(
                Error::new(cause).with_help("a layer is a module with a number in its path, such as `layers.3`")
            );
        }
        let modes = recompute.map_or(Recompute::ALL.to_vec(), |mode| vec![mode]);
        Ok(Self { step: Some(Step { flow, training, modes }), ..Self::new(graph, cluster, phases) })
    }

    /// The same search, among the plans that a restriction allows. It must not have run yet.
    #[doc(hidden)]
    #[must_use]
    pub fn restricted(mut self, restriction: impl Restriction + 'a) -> Self {
        if let Some(step) = &mut self.step {
            step.modes.retain(|&mode| restriction.recomputes(mode));
        }
        Self { restriction: Some(Arc::new(restriction)), ..self }
    }

    /// The same search, in which the axes of a candidate may have roles. It must not have run yet.
    #[doc(hidden)]
    #[must_use]
    pub fn labelled(self, inputs: LabelledInputs) -> Self {
        Self { inputs, ..self }
    }

    /// The same search, for a pipeline of so many stages. Each has the candidate's mesh.
    #[doc(hidden)]
    #[must_use]
    pub fn in_stages(self, stages: usize, settings: StageSettings) -> Self {
        Self { stages: Some((stages, settings)), ..self }
    }

    /// The same search, which fails once the flag is set.
    #[doc(hidden)]
    #[must_use]
    pub fn interruptible(self, interrupt: Option<Arc<AtomicBool>>) -> Self {
        Self { interrupt, ..self }
    }

    /// The fastest plan on any of the candidates. Of equals, the one found first wins.
    pub fn best(&self, candidates: &[Candidate], limits: &Limits<'_>) -> Result<Found, SearchError> {
        if let Some(pipelines) = self.pipelines(candidates) {
            let mut outcome = fastest_pipeline(&pipelines, limits, f64::INFINITY)?;
            outcome.or_smallest(&pipelines, limits)?;
            let found = outcome.best.take().ok_or(SearchError::NoFit)?;
            return Ok(outcome.bounded(found, f64::INFINITY));
        }
        let round = OneRound { search: self, candidates };
        Outer::run(&round, limits)?.fastest().ok_or(SearchError::NoFit)
    }

    /// The memory of the plan with the lowest peak that is found, within `limits.param_memory` if any plan is. A search
    /// with its peak and weights as the budgets succeeds.
    pub fn smallest(&self, candidates: &[Candidate], limits: &Limits<'_>) -> Result<Memory, SearchError> {
        if let Some(pipelines) = self.pipelines(candidates) {
            let (_, found) = smallest_pipeline(&pipelines, limits)?.ok_or(SearchError::NoFit)?;
            return Ok(found.memory);
        }
        let budgets = self.budgets(limits);
        let smallest = |job: &Job| {
            let fit = self.open(job, None, budgets, None).ok()?;
            let finalist = fit.smallest(budgets.parameters, &|chain| self.lower(&fit.space, job, chain)).ok()??;
            let mut memory = finalist.found.memory;
            // That budget counts the weights in the compute type, whatever a framework keeps them in.
            if limits.param_memory.is_some() {
                memory.parameters = finalist.found.program.memory().parameters;
            }
            Some(memory)
        };
        let over = |jobs: Vec<Job>| {
            let found = parallel::map(&jobs, limits.threads, smallest).into_iter().flatten();
            found.min_by_key(|memory| (memory.parameters.max(budgets.parameters), memory.peak))
        };
        let tied = self.jobs(candidates, false)?;
        let is_tied = tied.iter().any(Job::is_tied);
        let untied = || self.jobs(candidates, true).ok().filter(|_| is_tied).and_then(over);
        over(tied).or_else(untied).ok_or(SearchError::NoFit)
    }

    /// The problem of a candidate as the general solver takes it: costs in seconds, with work in the background at its full
    /// time, and the bytes of weights and state.
    pub fn problem(&self, candidate: &Candidate) -> Result<Problem, SearchError> {
        let fit = self.open_unfolded(candidate)?;
        Ok(shardwright_fit::problem(&fit.space, &fit.allowed)?)
    }

    /// Every plan that the search could return for a candidate, unless there are more than so many ways to choose. A test
    /// compares the search with the best of them.
    #[doc(hidden)]
    pub fn every_plan(&self, candidate: &Candidate, most: usize) -> Result<Option<Vec<Plan>>, Error> {
        let job = self.jobs(std::slice::from_ref(candidate), true)?.swap_remove(0);
        let fit = self.open(&job, None, self.budgets(&Limits::default()), None)?;
        let plan = |chain: &Chain| fit.space.plan(self.graph, self.layers(), &candidate.mesh, chain);
        fit.space.every_chain(&fit.allowed, most).map(|chains| chains.iter().map(plan).collect()).transpose()
    }

    fn open_unfolded(&self, candidate: &Candidate) -> Result<Fit<'a>, Error> {
        let job = self.jobs(std::slice::from_ref(candidate), false)?.swap_remove(0);
        let demands = Demands::new(self.graph, &candidate.pins);
        let space = self.unfolded_space(&job, &demands)?;
        self.fit(Arc::new(space), &job, &demands, self.budgets(&Limits::default()), None)
    }
}

impl<'a> Search<'a> {
    pub(crate) fn budgets(&self, limits: &Limits<'_>) -> Budgets {
        Budgets {
            memory: limits.memory.unwrap_or(self.cluster.memory()),
            parameters: limits.param_memory.unwrap_or(u64::MAX),
        }
    }

    fn pipelines<'o>(&'o self, candidates: &'o [Candidate]) -> Option<OneGraph<'o, 'a>> {
        let (stages, settings) = self.stages.as_ref()?;
        let arrangement = Arrangement { stages: *stages, micro_batches: vec![self.micro_batches().unwrap_or(1)] };
        Some(OneGraph { search: self, candidates, arrangements: vec![arrangement; candidates.len()], settings })
    }

    /// Set if it trains.
    pub(crate) fn step_training(&self) -> Option<Training> {
        self.step.as_ref().map(|step| step.training)
    }

    /// Set if it trains.
    pub(crate) fn micro_batches(&self) -> Option<usize> {
        self.step_training().map(|training| training.accumulation)
    }

    /// The modes of recompute that a layer may take, from the fastest to the smallest.
    pub(crate) fn modes(&self) -> &[Recompute] {
        self.step.as_ref().map_or(&[Recompute::None], |step| &step.modes)
    }

    /// With `is_untied`, as many axes stay free as can at all.
    pub(crate) fn jobs(&self, candidates: &[Candidate], is_untied: bool) -> Result<Vec<Job>, Error> {
        if candidates.is_empty() {
            return Err(Error::new("there is no mesh to search"));
        }
        let free_axes = match (&self.restriction, &self.step) {
            (Some(_), _) => usize::MAX,
            (None, Some(_)) if !is_untied => jobs::FREE_AXES_IN_TRAINING,
            (None, _) => jobs::FREE_AXES,
        };
        let mut all = Vec::new();
        for candidate in candidates {
            Pricer::new(self.cluster, &candidate.mesh, self.phases)?;
            jobs::check(self.graph, candidate)?;
            all.extend(jobs::of(candidate, free_axes));
        }
        Ok(all)
    }

    pub(crate) fn check_not_interrupted(&self) -> Result<(), Error> {
        let is_interrupted = self.interrupt.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed));
        if is_interrupted { Err(Error::new("the search was interrupted")) } else { Ok(()) }
    }

    /// Starts on a job, from what has been [begun](Self::begin) of its space. Fails if its pins cannot be met.
    pub(crate) fn open(
        &self,
        job: &Job,
        begun: Option<Begun<'a>>,
        budgets: Budgets,
        next_micro_batches: Option<usize>,
    ) -> Result<Fit<'a>, Error> {
        self.check_not_interrupted()?;
        let candidate = &job.candidate;
        self.restriction.iter().try_for_each(|restriction| restriction.admits(&candidate.mesh))?;
        let demands = Demands::new(self.graph, &candidate.pins);
        self.fit(self.space(job, &demands, begun)?, job, &demands, budgets, next_micro_batches)
    }

    fn fit(
        &self,
        space: Arc<Space<'a>>,
        job: &Job,
        demands: &Demands,
        budgets: Budgets,
        next_micro_batches: Option<usize>,
    ) -> Result<Fit<'a>, Error> {
        let candidate = &job.candidate;
        // A fixed `ep` cuts the data axis in two, and ZeRO is still over both.
        let carries =
            |role: AxisRole| role == AxisRole::Context || (role == AxisRole::Data && candidate.settings.ep > Some(1));
        let also_along =
            candidate.roles.iter().enumerate().filter(|(_, role)| carries(**role)).map(|(axis, _)| 1 << axis).sum();
        let zero = candidate.zero.filter(|_| self.step.is_some()).map(|pin| ZeroRule { pin, also_along });
        let allowed = space.allowed(&candidate.mesh, demands, zero)?;
        Ok(Fit::new(space, allowed, budgets, next_micro_batches))
    }

    /// The program of a chain, with its time and no bound yet.
    pub(crate) fn lower(&self, space: &Space<'_>, job: &Job, chain: &Chain) -> Result<Arc<Found>, Error> {
        let plan = space.plan(self.graph, self.layers(), &job.candidate.mesh, chain)?;
        let program = Program::new(self.graph, &plan, self.cluster)?;
        let step_seconds = program.step_seconds(self.cluster, self.phases)?;
        let mut found = Found::new(plan, program, step_seconds);
        found.memory = self.restriction.as_ref().and_then(|limit| limit.memory(&found.plan)).unwrap_or(found.memory);
        Ok(Arc::new(found))
    }

    /// A job's smallest plan, if that fits.
    pub(crate) fn last_resort(&self, fit: &Fit<'_>, job: &Job, budgets: Budgets) -> Result<Option<Finalist>, Error> {
        let mut parameter_budgets = vec![budgets.parameters, u64::MAX];
        parameter_budgets.dedup();
        for parameters in parameter_budgets {
            let smallest = fit.smallest(parameters, &|chain| self.lower(&fit.space, job, chain))?;
            if let Some(finalist) = smallest.filter(|finalist| budgets.hold(&finalist.found)) {
                return Ok(Some(finalist));
            }
        }
        Ok(None)
    }

    /// No plan on so many ranks takes less, since even shares of the heavy ops' forward pass do not.
    pub(crate) fn rough_bound(&self, mesh: &Mesh) -> f64 {
        let Ok(pricer) = Pricer::new(self.cluster, mesh, self.phases) else { return 0.0 };
        let whole = |value: ValueId| {
            let operands = vec![Default::default(); self.graph.node(value).operands().len()];
            node_cost(&pricer, self.graph, value, &operands, &Default::default()).seconds
        };
        let heavy = self.graph.values().filter(|&value| self.graph.node(value).op().is_heavy());
        heavy.map(whole).sum::<f64>() / mesh.ranks() as f64
    }

    /// The fullest of so many ranks holds at least an even share of the weights, of their gradients, and of the optimizer's
    /// state in f32. A framework may keep less, so under a restriction only the weights and the moments count.
    #[doc(hidden)]
    pub fn least_state_bytes(&self, ranks: usize) -> u64 {
        let bytes = |weight: ValueId| {
            let ty = self.graph.ty(weight);
            let own = Layout::replicated().local_bytes(ty, &[]);
            let Some(step) = self.step.as_ref().filter(|step| step.flow.flows(weight)) else { return own };
            let one_copy_in_f32 = 4 * ty.elements() as u64;
            let moments = step.training.optimizer.moments() as u64 * one_copy_in_f32;
            let master = if ty.dtype() == DType::F32 { 0 } else { one_copy_in_f32 };
            let gradient_and_master = if self.restriction.is_some() { 0 } else { own + master };
            own + moments + gradient_and_master
        };
        self.graph.parameters().map(bytes).sum::<u64>() / ranks as u64
    }

    /// Whether a plan's equal layers have equal layouts, its weights one ZeRO stage, and its layers that compute again are
    /// a run.
    #[doc(hidden)]
    pub fn is_regular(&self, plan: &Plan) -> bool {
        crate::regularity::is_regular(self.graph, self.layers(), plan)
    }

    pub(crate) fn layers(&self) -> &Layers {
        let flow = self.step.as_ref().map(|step| &step.flow);
        self.layers.get_or_init(|| Layers::new(self.graph, flow, self.restriction.as_deref()))
    }
}
