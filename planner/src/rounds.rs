//! Hands a request's rounds to the search's outer loop, and makes a [`Planned`] of what that chooses.

use std::sync::OnceLock;
use std::time::Instant;

use shardwright_base::Error;
use shardwright_ir::Mesh;
use shardwright_models::Recipe;
use shardwright_search::{Candidate, Chosen, Found, Parallelism, PricedRecipe, Rounds, Scope, Search};

use crate::hints::BoundHints;
use crate::meshes::{Freedom, has_roles_by_name};
use crate::planned::{FasterPipeline, Planned, RecipeReport, Roles, SearchResult};
use crate::request::{Campaign, Request};
use crate::round::{Planner, Round};
use crate::{PipelineDegree, advice, pipelines, stages};

pub(crate) type Lazy<T> = OnceLock<Result<T, Error>>;

/// Builds the round of so many micro-batches.
pub(crate) type Make<'m> = &'m (dyn Fn(usize) -> Result<Round, Error> + Sync);

struct Outcome {
    chosen: Chosen,
    faster_pipeline: Option<FasterPipeline>,
}

/// A round for each number of micro-batches, and its search. Each is made once it is needed.
pub(crate) struct LazyRounds<'a> {
    request: &'a Request,
    counts: &'a [usize],
    make: Make<'a>,
    rounds: &'a [Lazy<Round>],
    searches: Vec<Lazy<(BoundHints<'a>, Search<'a>)>>,
}

impl<'a> LazyRounds<'a> {
    /// `rounds` has a place for each of `counts`.
    pub(crate) fn new(request: &'a Request, counts: &'a [usize], make: Make<'a>, rounds: &'a [Lazy<Round>]) -> Self {
        Self { request, counts, make, rounds, searches: counts.iter().map(|_| OnceLock::new()).collect() }
    }

    pub(crate) fn get(&self, index: usize) -> Result<(Planner<'_>, &Search<'a>), Error> {
        let made = self.rounds[index].get_or_init(|| (self.make)(self.counts[index]));
        let round = made.as_ref().map_err(Clone::clone)?;
        let start = || {
            let hints = BoundHints::new(&self.request.hints, round.graph())?;
            let search = round.task.search(round.graph(), &round.task.cluster)?;
            Ok((hints, search.interruptible(self.request.effort.interrupt.clone())))
        };
        let (hints, search) = self.searches[index].get_or_init(start).as_ref().map_err(Clone::clone)?;
        Ok((Planner { round, is_first_round: index == 0, hints, request: self.request }, search))
    }

    /// Fails unless some mesh has as many replicas as a given size of micro-batch calls for.
    fn check_micro_batch(&self) -> Result<(), Error> {
        let Some(sequences) = self.request.micro_batch() else { return Ok(()) };
        for round in 0..self.counts.len() {
            if !self.get(round)?.0.requested_meshes(&self.request.cluster, Freedom::Roles)?.is_empty() {
                return Ok(());
            }
        }
        let batch = self.get(0)?.0.round.task.workload.batch_of_one_run().unwrap_or(1) * self.counts[0];
        let cause =
            format!("--micro-batch {sequences} x dp x --accumulate is not the batch of {batch} on any mesh here");
        Err(Error::bad(cause).help("drop --micro-batch to have it searched"))
    }

    fn choose(&self) -> Result<Option<Outcome>, Error> {
        let request = self.request;
        let deadline = request.effort.time_limit.and_then(|limit| Instant::now().checked_add(limit));
        let progress = |done, total| request.effort.progress.report(done, total);
        let (planner, _) = self.get(0)?;
        planner.check_experts()?;
        planner.check_stages()?;
        let is_auto = request.stages.degree == Some(PipelineDegree::Auto);
        let has_stages = !planner.stage_counts().is_empty();
        let suits_one_stage = || {
            request.degrees.check(request.cluster.devices())?;
            planner.check_degrees()?;
            self.check_micro_batch()
        };
        let needs_stages = request.stages.fixed().is_some() || (is_auto && has_stages && suits_one_stage().is_err());
        if needs_stages { planner.check_degrees() } else { suits_one_stage() }?;
        let mut limits = planner.limits();
        limits.deadline = deadline;
        limits.progress = Some(&progress);
        let pipelines =
            pipelines::Searcher { planner: &planner, first_count: self.counts[0], make: self.make, limits: &limits };
        if needs_stages {
            return Ok(Some(Outcome { chosen: pipelines.fastest()?, faster_pipeline: None }));
        }
        let without_stages = shardwright_search::choose(self, &limits)?;
        // Hints, a recipe and degrees that were written for one stage would mean something else in a pipeline.
        let is_last_resort = without_stages.is_none() && request.leaves_the_plan_open();
        if has_stages && (is_auto || is_last_resort) {
            return Ok(pipelines.beside(without_stages)?.map(|chosen| Outcome { chosen, faster_pipeline: None }));
        }
        let Some(chosen) = without_stages else { return Ok(None) };
        let may_advise = has_stages && request.leaves_the_plan_open();
        let faster_pipeline = may_advise.then(|| pipelines.much_faster_than(&chosen.best)).flatten();
        Ok(Some(Outcome { chosen, faster_pipeline }))
    }
}

impl<'a> Rounds<'a> for LazyRounds<'a> {
    fn count(&self) -> usize {
        self.counts.len()
    }

    fn micro_batches(&self, round: usize) -> usize {
        self.counts[round]
    }

    fn fixes_micro_batches(&self) -> bool {
        self.request.micro_batch().is_some()
    }

    /// With experts, free axes take five times as long to search as all roles do, and the roles already let any axis split those.
    fn may_free_the_axes(&self) -> bool {
        let has_experts = self.get(0).is_ok_and(|(planner, _)| planner.round.experts().is_some());
        !has_experts && !self.request.mesh.as_ref().is_some_and(has_roles_by_name)
    }

    fn recipes(&self) -> usize {
        Recipe::ALL.len()
    }

    fn is_unconstrained(&self) -> bool {
        let request = self.request;
        let names_roles = request.mesh.as_ref().is_some_and(has_roles_by_name)
            && self.get(0).is_ok_and(|(planner, _)| planner.assumes_roles());
        request.leaves_the_plan_open() && !names_roles
    }

    fn search(&self, round: usize) -> Result<&Search<'a>, Error> {
        Ok(self.get(round)?.1)
    }

    fn candidates(&self, round: usize, scope: Scope) -> Result<Vec<Candidate>, Error> {
        let (planner, _) = self.get(round)?;
        let cluster = &planner.round.task.cluster;
        match scope {
            Scope::Requested => planner.requested(cluster, Freedom::Roles),
            Scope::WithoutRoles if planner.assumes_roles() => planner.requested(cluster, Freedom::AnyAxisAnything),
            Scope::WithoutRoles => Ok(Vec::new()),
            Scope::Recipe(recipe) => planner.of_recipe(Recipe::ALL[recipe]),
        }
    }

    fn at_each_expert_degree(&self, round: usize, inner_degrees: &[[usize; 2]]) -> Vec<Candidate> {
        self.get(round).map(|(planner, _)| planner.at_each_expert_degree(inner_degrees)).unwrap_or_default()
    }

    fn explain(&self, conflict: Error) -> Error {
        self.get(0).map_or_else(|error| error, |(planner, _)| planner.failure(Some(conflict)))
    }
}

/// Plans with whichever of `counts` of micro-batches is fastest. `make` builds the round of one count.
pub(crate) fn plan(
    request: &Request,
    counts: &[usize],
    make: impl Fn(usize) -> Result<Round, Error> + Sync,
) -> Result<Planned, Error> {
    let mut rounds: Vec<Lazy<Round>> = counts.iter().map(|_| OnceLock::new()).collect();
    let is_staged = |mesh: &Mesh| mesh.axis(stages::AXIS).is_ok() || request.stages.degree.is_some();
    let staged = if request.mesh.as_ref().is_some_and(is_staged) && request.stages.settings.cuts.is_none() {
        LazyRounds::new(request, counts, &make, &rounds).get(0)?.0.with_stages_of_the_mesh()?
    } else {
        None
    };
    let request = staged.as_ref().unwrap_or(request);
    let outcome = LazyRounds::new(request, counts, &make, &rounds).choose();
    if request.effort.is_interrupted() {
        return Err(Error::failed("the search was interrupted"));
    }
    let Some(Outcome { chosen, faster_pipeline }) = outcome? else {
        return Err(advice::no_plan(request, counts, make));
    };
    let Chosen { mut best, roles: best_roles, is_bound_for_one_ep, recipes } = chosen;
    let recipes = recipes.into_iter().map(|priced| recipe_report(&priced, &best)).collect();

    let count = best.plan.training.map_or(1, |training| training.accumulation);
    let made = counts.iter().position(|&other| other == count).and_then(|index| rounds[index].take());
    let round = made.unwrap_or_else(|| make(count))?;
    let hints = BoundHints::new(&request.hints, round.graph())?;
    let planner = Planner { round: &round, is_first_round: true, hints: &hints, request };
    if request.mesh.is_none() && request.leaves_the_plan_open() && planner.assumes_roles() && best_roles.is_empty() {
        name_axes_by_their_work(&mut best, &round);
    }
    let resolved = planner.resolve(best.program.mesh())?;
    resolved.check(&best.plan)?;
    planner.check_degrees_of(&best.plan)?;
    let pins = planner.candidate(&resolved, Freedom::Roles, |_| true)?.pins;
    let roles = Roles { axes: best_roles, settings: planner.settings_on(best.program.mesh()) };
    let result = SearchResult {
        objective: best.objective,
        step_seconds: best.step_seconds,
        lower_bound: best.lower_bound,
        is_bound_for_one_ep,
        timed_out: best.timed_out,
        native_step_seconds: None,
        faster_pipeline,
        recipe: request.recipe.map(|recipe| recipe.to_string()),
        recipes,
        hints: hints.as_applied(),
        outcomes: resolved.outcomes(),
    };
    let (graph, task) = round.into_parts();
    Ok(Planned {
        graph,
        task,
        pins,
        roles,
        plan: best.plan,
        program: best.program,
        result,
        campaign: Campaign::default(),
    })
}

/// Axes that were free to do anything were named before it was known what they would do.
fn name_axes_by_their_work(found: &mut Found, round: &Round) {
    if let Some(mesh) = Parallelism::of(round.graph(), &found.plan, &round.task.inputs).named(found.program.mesh()) {
        found.program.rename_axes(&mesh);
        found.plan.stages[0].mesh = mesh;
    }
}

fn recipe_report(priced: &PricedRecipe, best: &Found) -> RecipeReport {
    // Where the plan is a recipe's, the two sums differ only by the order of their terms.
    let is_the_plan = (priced.step_seconds - best.step_seconds).abs() <= 1e-9 * best.step_seconds;
    let step_seconds = if is_the_plan { best.step_seconds } else { priced.step_seconds };
    RecipeReport {
        name: Recipe::ALL[priced.recipe].to_string(),
        mesh: priced.mesh.to_string(),
        fits: priced.fits,
        objective: step_seconds,
        step_seconds,
        peak_bytes: priced.peak_bytes,
    }
}
