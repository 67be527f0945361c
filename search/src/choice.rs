//! The final choice of plan: among the search's finalists, the regular plans near them, and the recipes.
//!
//! The plan that is returned, and its lower bound, are settled here and nowhere above.

use std::ops::Range;
use std::sync::Arc;

use shardwright_base::{Error, parallel};

use crate::experts::ExpertDegrees;
use crate::outer::{Goal, Outer, REGULAR_MARGIN, RoundSource};
use crate::preference::{LARGEST_GAP, preferred};
use crate::recipes::{PricedRecipe, Recipes};
use crate::task::Task;
use crate::{AxisRole, Candidate, Found, Limits, Search};

/// A plan whose axes keep to their roles is preferred to one that is at most this share faster.
const FREEDOM_MARGIN: f64 = 9e-3;
/// Where a step takes at most this share more than its ops alone, dropping the roles was never seen to gain 1%.
const COLLECTIVES_TO_IGNORE: f64 = 0.02;
/// The same for a plan that has a use for all three roles.
const COLLECTIVES_TO_IGNORE_WITH_EVERY_ROLE: f64 = 0.25;

/// The plans that one branch and bound is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Those that meet the user's recipe, hints, degrees and ZeRO stage.
    Requested,
    /// The same with axes that may do anything, where the request has roles that the user did not ask for.
    WithoutRoles,
    /// Those of the recipe with this number.
    Recipe(usize),
}

/// The rounds of one request, by their number. A round need not be built until it is asked for.
pub trait Rounds<'a>: Sync {
    /// How many there are. Each has more micro-batches than the one before.
    fn count(&self) -> usize;

    /// A round's number of micro-batches.
    fn micro_batches(&self, round: usize) -> usize;

    /// Whether each requested mesh belongs to one round alone, as when the size of a replica's micro-batch is given.
    fn fixes_micro_batches(&self) -> bool;

    /// Whether axes that may do anything are worth trying even where a plan with roles fits.
    fn may_free_the_axes(&self) -> bool;

    /// How many recipes are priced beside the search.
    fn recipes(&self) -> usize;

    /// Whether the user has left the plan open, so that a plan of any scope may be returned.
    fn is_unconstrained(&self) -> bool;

    /// A round's search.
    fn search(&self, round: usize) -> Result<&Search<'a>, Error>;

    /// A round's meshes, each with its pins. There are none in a scope that does not apply.
    fn candidates(&self, round: usize, scope: Scope) -> Result<Vec<Candidate>, Error>;

    /// A round's requested candidates with some pairs of `cp` and `tp`, each held to one `ep`. There are none unless the request
    /// leaves that degree to be searched.
    fn at_each_expert_degree(&self, round: usize, inner_degrees: &[[usize; 2]]) -> Vec<Candidate>;

    /// The error for the user, when the requested pins contradict each other in the first round.
    fn explain(&self, conflict: Error) -> Error;
}

/// What the search settles on.
#[derive(Debug)]
pub struct Chosen {
    /// The fastest plan, or a regular one that is nearly as fast.
    pub best: Found,
    /// The roles that the axes of its mesh were searched with.
    pub roles: Vec<AxisRole>,
    /// Whether its bound holds only for plans that have one `ep` for all layers.
    pub is_bound_for_one_ep: bool,
    /// Each recipe that the meshes have the axes for.
    pub recipes: Vec<PricedRecipe>,
}

pub(crate) struct Scoped<'r, 'a> {
    rounds: &'r dyn Rounds<'a>,
    scope: Scope,
    /// The rounds that are searched, and the candidates of the first.
    range: Range<usize>,
    first_candidates: Vec<Candidate>,
}

impl<'r, 'a> Scoped<'r, 'a> {
    pub(crate) fn new(rounds: &'r dyn Rounds<'a>, scope: Scope, only_round: Option<usize>) -> Result<Self, Error> {
        let range = only_round.map_or(0..rounds.count(), |round| round..round + 1);
        rounds.search(range.start)?;
        Ok(Self { rounds, scope, first_candidates: rounds.candidates(range.start, scope)?, range })
    }
}

impl<'a> RoundSource<'a> for Scoped<'_, 'a> {
    fn count(&self) -> usize {
        self.range.len()
    }

    fn micro_batches(&self, round: usize) -> usize {
        self.rounds.micro_batches(self.range.start + round)
    }

    fn has_meshes_of_one_round(&self) -> bool {
        self.rounds.fixes_micro_batches()
    }

    fn search(&self, round: usize) -> Option<&Search<'a>> {
        self.rounds.search(self.range.start + round).ok()
    }

    fn candidates(&self, round: usize) -> Vec<Candidate> {
        if round == 0 {
            self.first_candidates.clone()
        } else {
            self.rounds.candidates(self.range.start + round, self.scope).unwrap_or_default()
        }
    }
}

/// The plan to return for a request, or none if nothing fits.
pub fn choose<'a>(rounds: &dyn Rounds<'a>, limits: &Limits<'_>) -> Result<Option<Chosen>, Error> {
    let recipes = Recipes::new(rounds, limits);
    let search = || {
        let best = best_of_any_scope(rounds, limits, &recipes);
        recipes.stop();
        best
    };
    let best = if limits.threads == Some(1) { search() } else { parallel::join(search, || recipes.price_ahead()).0 }?;
    let Some(Winner { found, roles, lower_bound, is_bound_for_one_ep, timed_out }) = best else { return Ok(None) };
    let recipes = recipes.into_priced();
    let best = Arc::unwrap_or_clone(found).bounded(lower_bound, timed_out);
    Ok(Some(Chosen { best, roles, is_bound_for_one_ep, recipes }))
}

/// The plan that one scope comes to, with the roles that its axes were searched with.
struct Winner {
    found: Arc<Found>,
    roles: Vec<AxisRole>,
    lower_bound: f64,
    is_bound_for_one_ep: bool,
    timed_out: bool,
}

impl Winner {
    fn of(outer: &Outer<'_, '_>, recipes: &Recipes<'_, '_>) -> Result<Option<Self>, Error> {
        if outer.finalists.is_empty() {
            return Ok(None);
        }
        let Some(found) = preferred(outer, recipes.fastest_eligible().as_ref())? else { return Ok(None) };
        let mut candidates = outer.tasks.iter().map(|task| &task.job.candidate);
        let candidate = candidates.find(|candidate| candidate.mesh == *found.program.mesh());
        let roles = candidate.map(|candidate| candidate.roles.clone()).unwrap_or_default();
        Ok(Some(Self {
            found,
            roles,
            lower_bound: outer.lower_bound(),
            is_bound_for_one_ep: false,
            timed_out: outer.timed_out,
        }))
    }
}

/// The requested scope's plan, unless one whose axes may do anything is clearly faster, or alone fits.
fn best_of_any_scope<'a>(
    rounds: &dyn Rounds<'a>,
    limits: &Limits<'_>,
    recipes: &Recipes<'_, '_>,
) -> Result<Option<Winner>, Error> {
    let requested = Scoped::new(rounds, Scope::Requested, None)?;
    let searched = Outer::run(&requested, limits);
    let winner = searched.as_ref().map_or(Ok(None), |outer| best_with_roles(rounds, outer, recipes))?;
    let to_beat = winner.as_ref().map_or(f64::INFINITY, |winner| winner.found.step_seconds / (1.0 + FREEDOM_MARGIN));
    let leader = searched.as_ref().ok().and_then(Outer::leader);
    let guess = searched.as_ref().ok().and_then(|outer| outer.guess.as_ref());
    let could_gain = |leader| rounds.may_free_the_axes() && could_gain_without_roles(leader, to_beat);
    if (winner.is_none() || leader.is_some_and(could_gain))
        && let Ok(without_roles) = Scoped::new(rounds, Scope::WithoutRoles, leader.map(|leader| leader.round))
        && let Ok(outer) = Outer::run_towards(
            &without_roles,
            &Limits { progress: None, ..*limits },
            Goal { to_beat, guess, ..Goal::FASTEST },
        )
        && let Some(mut free) = Winner::of(&outer, recipes)?
    {
        let bound_with_roles = searched.as_ref().map_or(f64::INFINITY, Outer::lower_bound);
        free.lower_bound = free.lower_bound.min(bound_with_roles);
        return Ok(Some(free));
    }
    searched.map(|_| winner).map_err(|conflict| rounds.explain(conflict.into()))
}

/// The first search's plan, unless one with one `ep` for all layers is faster. Where the first has a wide gap, a plan that is
/// nearly as fast is returned too, since its bound says more.
fn best_with_roles<'a>(
    rounds: &dyn Rounds<'a>,
    first: &Outer<'_, 'a>,
    recipes: &Recipes<'_, '_>,
) -> Result<Option<Winner>, Error> {
    let seconds = first.incumbent();
    let has_a_wide_gap = seconds > first.lower_bound() * (1.0 + LARGEST_GAP);
    let to_beat = if has_a_wide_gap { seconds * (1.0 + REGULAR_MARGIN) } else { seconds };
    let degrees = ExpertDegrees::new(rounds, first, to_beat);
    let limits = Limits { progress: None, ..first.limits };
    let goal = Goal { to_beat, guess: first.guess.as_ref(), ..Goal::FASTEST };
    // It fails where it has no candidate, or none that meets the pins.
    let Ok(second) = Outer::run_towards(&degrees, &limits, goal) else { return Winner::of(first, recipes) };
    let put_off = second.leader().map(|best| degrees.put_off(best));
    let goal = Goal { to_beat: second.incumbent() / (1.0 + REGULAR_MARGIN), guess: second.guess.as_ref(), ..goal };
    let third = put_off.as_ref().and_then(|degrees| Outer::run_towards(degrees, &limits, goal).ok());
    let fastest = third.as_ref().filter(|third| !third.finalists.is_empty()).unwrap_or(&second);
    let (winner, bound_of_the_first) = match Winner::of(fastest, recipes)? {
        // The bound is then on plans with one `ep`. Of the mixed ones, only the one that was found still counts.
        Some(winner) => (Some(Winner { is_bound_for_one_ep: true, ..winner }), seconds),
        None => (Winner::of(first, recipes)?, first.lower_bound()),
    };
    let with_one_ep = || [&second].into_iter().chain(&third);
    let bounds = with_one_ep().map(Outer::bound_of_its_tasks);
    let lower_bound = bounds.chain([fastest.incumbent()]).fold(bound_of_the_first, f64::min);
    let timed_out = first.timed_out || with_one_ep().any(|outer| outer.timed_out);
    Ok(winner.map(|winner| Winner { lower_bound, timed_out, ..winner }))
}

/// Where collectives take much of a step, it can pay for one axis to split the batch in some ops and the weights in others.
fn could_gain_without_roles(leader: &Task<'_, '_>, to_beat: f64) -> bool {
    let roles = &leader.job.candidate.roles;
    let has_every_role = [AxisRole::Data, AxisRole::Context, AxisRole::Tensor].iter().all(|role| roles.contains(role));
    let ignored = if has_every_role { COLLECTIVES_TO_IGNORE_WITH_EVERY_ROLE } else { COLLECTIVES_TO_IGNORE };
    to_beat > leader.compute_bound() * (1.0 + ignored)
}
