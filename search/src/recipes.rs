//! The recipes' prices. A helper finds them beside the search, which joins in from the other end once it needs them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use shardwright_base::parallel::{self, lock};
use shardwright_ir::Mesh;

use crate::choice::{Rounds, Scope, Scoped};
use crate::outer::{Goal, OneRound, Outer, RoundSource};
use crate::preference::preferred;
use crate::{Found, Limits};

/// A training step takes about three forward passes of the heavy ops. A recipe that takes over so many is priced by the first of
/// its plans that fits. For Llama 3.1 405B on 4,096 GPUs, refining those took several lowerings, and gained nothing.
const FORWARD_PASSES_TO_MATTER: f64 = 15.0;

/// What a recipe's best plan takes, within the budgets or else beyond them.
#[derive(Debug)]
pub struct PricedRecipe {
    /// Its number.
    pub recipe: usize,
    /// The plan's mesh.
    pub mesh: Mesh,
    /// The predicted seconds of a step.
    pub step_seconds: f64,
    /// The bytes of the fullest rank.
    pub peak_bytes: u64,
    /// Whether the plan fits.
    pub fits: bool,
}

/// A recipe's best plan, which has no bound.
struct RecipePlan {
    recipe: usize,
    found: Arc<Found>,
    fits: bool,
}

pub(crate) struct Recipes<'r, 'a> {
    rounds: &'r dyn Rounds<'a>,
    limits: Limits<'r>,
    priced: Vec<OnceLock<Option<PricedRecipe>>>,
    /// The fastest plan so far that may be returned. No other is kept, since programs are large.
    fastest: Mutex<Option<RecipePlan>>,
    is_stopped: AtomicBool,
}

impl<'r, 'a> Recipes<'r, 'a> {
    pub(crate) fn new(rounds: &'r dyn Rounds<'a>, limits: &Limits<'r>) -> Self {
        Self {
            rounds,
            limits: Limits { progress: None, ..*limits },
            priced: (0..rounds.recipes()).map(|_| OnceLock::new()).collect(),
            fastest: Mutex::default(),
            is_stopped: AtomicBool::new(false),
        }
    }

    /// Returns once the recipe has been priced, on this thread or on another.
    fn price(&self, recipe: usize) {
        self.priced[recipe].get_or_init(|| {
            let plan = best_plan(self.rounds, recipe, &self.limits)?;
            let priced = PricedRecipe {
                recipe,
                mesh: plan.found.program.mesh().clone(),
                step_seconds: plan.found.step_seconds,
                peak_bytes: plan.found.memory.peak,
                fits: plan.fits,
            };
            self.keep_if_fastest(plan);
            Some(priced)
        });
    }

    fn keep_if_fastest(&self, plan: RecipePlan) {
        // Recipes are priced without the user's constraints, so that they show what those gain or cost, and may well break them.
        if !plan.fits || !self.rounds.is_unconstrained() {
            return;
        }
        // Of equals, the earlier recipe wins, whichever thread is first.
        let rank = |plan: &RecipePlan| (plan.found.step_seconds, plan.recipe);
        let mut fastest = lock(&self.fastest);
        if fastest.as_ref().is_none_or(|fastest| rank(&plan) < rank(fastest)) {
            *fastest = Some(plan);
        }
    }

    /// The helper's part, on all threads but the search's own. Later recipes have more axes and take longer, so they start first.
    pub(crate) fn price_ahead(&self) {
        let threads = self.limits.threads.unwrap_or_else(parallel::cores).saturating_sub(1);
        let recipes: Vec<usize> = (0..self.priced.len()).rev().collect();
        parallel::map(&recipes, Some(threads), |&recipe| {
            if !self.is_stopped.load(Ordering::Relaxed) {
                self.price(recipe);
            }
        });
    }

    /// Without a plan, nobody reads the prices.
    pub(crate) fn stop(&self) {
        self.is_stopped.store(true, Ordering::Relaxed);
    }

    /// Prices all that are left, and gives the fastest plan that may be returned. That could beat the search's own, since a
    /// recipe may lie outside the roles, or be missed by a search that is cut short.
    pub(crate) fn fastest_eligible(&self) -> Option<Arc<Found>> {
        for recipe in 0..self.priced.len() {
            self.price(recipe);
        }
        lock(&self.fastest).as_ref().map(|plan| Arc::clone(&plan.found))
    }

    pub(crate) fn into_priced(self) -> Vec<PricedRecipe> {
        self.priced.into_iter().filter_map(|priced| priced.into_inner().flatten()).collect()
    }
}

/// A recipe that the mesh has no axes for has no plan.
fn best_plan(rounds: &dyn Rounds<'_>, recipe: usize, limits: &Limits<'_>) -> Option<RecipePlan> {
    let scoped = Scoped::new(rounds, Scope::Recipe(recipe), None).ok()?;
    let (round, candidates) =
        (0..scoped.count()).map(|round| (round, scoped.candidates(round))).find(|pair| !pair.1.is_empty())?;
    let search = scoped.search(round)?;
    let mut goal = Goal::FASTEST;
    if search.micro_batches().is_some() && !search.cluster.is_cpu() {
        goal.too_slow_to_matter = FORWARD_PASSES_TO_MATTER * search.rough_bound(&candidates[0].mesh);
    }
    let outer = Outer::run_towards(&scoped, limits, goal).ok()?;
    if let Some(found) =
        if outer.has_settled_for_any() { outer.fastest().map(Arc::new) } else { preferred(&outer, None).ok()? }
    {
        return Some(RecipePlan { recipe, found, fits: true });
    }
    let unlimited = Limits { memory: Some(u64::MAX), param_memory: None, ..*limits };
    let first_round = OneRound { search, candidates: &candidates };
    let found = Outer::run(&first_round, &unlimited).ok()?.fastest()?;
    Some(RecipePlan { recipe, found: Arc::new(found), fits: false })
}
