//! The outer loop: a branch and bound over numbers of micro-batches and meshes, and the final choice of plan.
//!
//! A round is one graph: training has one for each number of micro-batches, and inference has just one. The plan that is
//! returned, and its lower bound, are settled here and nowhere above.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use shardwright_base::{Error, deadline};
use shardwright_ir::Mesh;

use crate::incumbents::{Incumbents, OpenJobs};
use crate::{Candidate, Found, Limits, Search};

/// More micro-batches are not tried on a mesh where they could gain less than this share of the objective.
const LEAST_GAIN: f64 = 1e-3;

/// Above this share of background work in the objective, compute overlaps too little for the objective to be trusted.
const MOST_NON_OVERLAPPED: f64 = 0.15;

/// The plans that one branch and bound is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Those that meet the user's recipe, hints and ZeRO stage.
    Requested,
    /// Those with this ZeRO stage for every weight.
    ZeroStage(u8),
    /// Those of the recipe with this number.
    Recipe(usize),
}

/// The rounds of one request, by their number. A round need not be built until it is asked for.
pub trait Rounds<'a>: Sync {
    /// How many there are. Each has more micro-batches than the one before.
    fn count(&self) -> usize;

    /// How many recipes are priced beside the search.
    fn recipes(&self) -> usize;

    /// Whether the user has left the plan open, so that a plan of any scope may be returned.
    fn is_unconstrained(&self) -> bool;

    /// A round's search.
    fn search(&self, round: usize) -> Result<&Search<'a>, Error>;

    /// A round's meshes, each with its pins.
    fn candidates(&self, round: usize, scope: Scope) -> Result<Vec<Candidate>, Error>;

    /// The error for the user, when the requested pins contradict each other in the first round.
    fn explain(&self, conflict: Error) -> Error;
}

/// A recipe's best plan within the budgets, or else beyond them.
#[derive(Debug)]
pub struct PricedRecipe {
    /// Its number.
    pub recipe: usize,
    /// The plan.
    pub found: Found,
    /// Whether that fits.
    pub fits: bool,
}

/// What the outer loop settles on.
#[derive(Debug)]
pub struct Chosen {
    /// The fastest plan.
    pub best: Found,
    /// Each recipe that the meshes have the axes for.
    pub recipes: Vec<PricedRecipe>,
}

/// The fastest plan of any round, or none if nothing fits.
pub fn choose<'a>(rounds: &dyn Rounds<'a>, limits: &Limits<'_>) -> Result<Option<Chosen>, Error> {
    let requested = OuterLoop { rounds, limits: *limits };
    let silent = OuterLoop { rounds, limits: Limits { progress: None, ..*limits } };
    // A helper prices one recipe after another beside the search, which joins in once it is done.
    let recipes: Vec<OnceLock<Option<PricedRecipe>>> = (0..rounds.recipes()).map(|_| OnceLock::new()).collect();
    let next_recipe = AtomicUsize::new(0);
    let price_recipes = || loop {
        let recipe = next_recipe.fetch_add(1, Ordering::Relaxed);
        let Some(price) = recipes.get(recipe) else { break };
        price.get_or_init(|| silent.price(recipe));
    };
    let (searched, mut alternatives) = thread::scope(|scope| {
        if limits.threads != Some(1) {
            // A thread that cannot start leaves its work to this one.
            let _ = thread::Builder::new().spawn_scoped(scope, price_recipes);
        }
        let searched = requested.branch_and_bound(Scope::Requested);
        let mut alternatives = Vec::new();
        match &searched {
            Ok(Some(found)) if rounds.is_unconstrained() => alternatives = silent.at_fixed_zero_stages(found),
            Ok(Some(_)) => {}
            // Without a plan, nobody reads the recipes' prices.
            Ok(None) | Err(_) => next_recipe.store(recipes.len(), Ordering::Relaxed),
        }
        price_recipes();
        (searched, alternatives)
    });
    let Some(mut best) = searched? else { return Ok(None) };
    let recipes: Vec<PricedRecipe> = recipes.into_iter().filter_map(|price| price.into_inner().flatten()).collect();

    // A search that is cut short or bounded may miss a plan that a recipe finds. But recipes are priced without the
    // hints and the ZeRO stage, so that they show what those gain or cost, and may well break them.
    let is_eligible = |priced: &&PricedRecipe| priced.fits && rounds.is_unconstrained();
    let may_win = |found: &&Found| found.step_seconds < best.step_seconds;
    alternatives.extend(recipes.iter().filter(is_eligible).map(|priced| &priced.found).filter(may_win).cloned());
    for found in alternatives {
        if found.step_seconds < best.step_seconds * (1.0 - 1e-9) {
            best = Found { lower_bound: best.lower_bound.min(found.objective), timed_out: best.timed_out, ..found };
        }
    }
    Ok(Some(Chosen { best, recipes }))
}

struct OuterLoop<'r, 'a> {
    rounds: &'r dyn Rounds<'a>,
    limits: Limits<'r>,
}

/// A round whose meshes have had their relaxations solved.
struct OpenRound {
    round: usize,
    jobs: OpenJobs,
}

/// What a mesh's objective is at least in any later round, with the gain that would make one worth opening.
struct Floor {
    mesh: Mesh,
    objective: f64,
}

impl OuterLoop<'_, '_> {
    /// It always does what has the lowest bound: to fit a mesh of some round into the budget, or to open the next round.
    fn branch_and_bound(&self, scope: Scope) -> Result<Option<Found>, Error> {
        let mut incumbents = Incumbents::default();
        let mut open: Vec<OpenRound> = Vec::new();
        let mut next = 0;
        loop {
            let best = incumbents.objective().unwrap_or(f64::INFINITY);
            let floors = open.last().map(OpenRound::floors).unwrap_or_default();
            let floor = floors.iter().map(|floor| floor.objective).reduce(f64::min).unwrap_or(0.0);
            let bounded = open.iter_mut().filter_map(|open| Some((open.jobs.bound(&incumbents)?, open)));
            let likeliest = bounded.min_by(|a, b| a.0.total_cmp(&b.0));
            // Out of time, any plan comes before a better one.
            let hurries = deadline::has_passed(self.limits.deadline) && (likeliest.is_some() || best.is_finite());
            let has_more = next < self.rounds.count();
            let could_gain = has_more && floor < likeliest.as_ref().map_or(best, |(bound, _)| *bound);
            if could_gain && !hurries {
                let is_promising =
                    |mesh: &Mesh| floors.iter().any(|floor| floor.mesh == *mesh && floor.objective < best);
                open.extend(self.open(next, scope, &mut incumbents, |mesh| next == 0 || is_promising(mesh))?);
                next += 1;
            } else if let Some((_, OpenRound { round, jobs })) = likeliest {
                self.rounds.search(*round)?.fit_next(&mut incumbents, jobs, &self.limits)?;
            } else {
                let Some(mut found) = incumbents.into_best() else { return Ok(None) };
                let unopened_bound = floor / (1.0 + LEAST_GAIN);
                if has_more && unopened_bound < found.lower_bound * (1.0 - 1e-9) {
                    found.lower_bound = unopened_bound;
                }
                found.timed_out |= could_gain;
                return Ok(Some(found));
            }
        }
    }

    /// Solves the relaxation of each of a round's meshes that `is_wanted`.
    fn open(
        &self,
        round: usize,
        scope: Scope,
        incumbents: &mut Incumbents,
        is_wanted: impl Fn(&Mesh) -> bool,
    ) -> Result<Option<OpenRound>, Error> {
        let search = self.rounds.search(round)?;
        let jobs = self.rounds.candidates(round, scope).and_then(|mut candidates| {
            candidates.retain(|candidate| is_wanted(&candidate.mesh));
            search.relax(incumbents, candidates, &self.limits).map_err(|conflict| match (round, scope) {
                (0, Scope::Requested) => self.rounds.explain(conflict.into()),
                _ => conflict.into(),
            })
        });
        match jobs {
            Ok(jobs) => Ok(Some(OpenRound { round, jobs })),
            Err(error) if round == 0 => Err(error),
            // A mark may suit one size of micro-batch and not another.
            Err(_) => Ok(None),
        }
    }

    /// Where collectives outweigh compute, the objective misjudges how much of them overlaps. So the plans of fixed ZeRO
    /// stages, which keep one axis for data parallelism, get their chance at the shortest step too.
    fn at_fixed_zero_stages(&self, searched: &Found) -> Vec<Found> {
        let program = &searched.program;
        let overlaps_little = program.training().is_some_and(|step| step.exposure > MOST_NON_OVERLAPPED);
        // A plan that fills its budget has had to give up what those stages keep, and they would be slow to rule out.
        let has_room = self.limits.memory.is_none_or(|memory| program.memory().peak < memory - memory / 20);
        if program.is_for_cpu() || !overlaps_little || !has_room || deadline::has_passed(self.limits.deadline) {
            return Vec::new();
        }
        // Stage 1 differs from 2 only over several micro-batches, and the recipes stand for stage 3.
        let has_several = searched.plan.training.is_some_and(|training| training.accumulation > 1);
        let stages: &[u8] = if has_several { &[2, 1] } else { &[2] };
        stages.iter().filter_map(|&stage| self.branch_and_bound(Scope::ZeroStage(stage)).ok().flatten()).collect()
    }

    /// A recipe that the mesh has no axes for has no price.
    fn price(&self, recipe: usize) -> Option<PricedRecipe> {
        if let Some(found) = self.branch_and_bound(Scope::Recipe(recipe)).ok()? {
            return Some(PricedRecipe { recipe, found, fits: true });
        }
        let unlimited = Limits { memory: Some(u64::MAX), param_memory: None, ..self.limits };
        let candidates = self.rounds.candidates(0, Scope::Recipe(recipe)).ok()?;
        let found = self.rounds.search(0).ok()?.best(&candidates, &unlimited).ok()?;
        Some(PricedRecipe { recipe, found, fits: false })
    }
}

impl OpenRound {
    fn floors(&self) -> Vec<Floor> {
        let floor = |(candidate, bound): (&Candidate, f64)| Floor {
            mesh: candidate.mesh.clone(),
            objective: bound * (1.0 + LEAST_GAIN),
        };
        self.jobs.floors().map(floor).collect()
    }
}
