//! The search and the recipes beside it, over every number of micro-batches. Inference has one round.

use std::thread;
use std::time::Instant;

use shardwright_ir::Mesh;
use shardwright_models::Recipe;
use shardwright_search::{Candidate, Found, Limits, Race, Search};

use super::{Planner, Round};
use crate::hints::Bound;
use crate::planned::Verdict;
use crate::{Error, Options, Planned, RecipeReport};

/// More micro-batches are not tried on a mesh where they could gain less than this share of the objective.
const WORTH: f64 = 1e-3;

/// The search itself, or one recipe.
#[derive(Default)]
struct Entrant {
    race: Race,
    /// The meshes on which no later round can win.
    beaten: Vec<Mesh>,
    is_done: bool,
    /// A recipe's plan with no budget, which is reported if none fits.
    unlimited: Option<Found>,
}

impl Entrant {
    fn run(&mut self, search: &Search<'_>, mut candidates: Vec<Candidate>, limits: &Limits<'_>) -> Result<(), Error> {
        candidates.retain(|candidate| !self.beaten.contains(&candidate.mesh));
        self.is_done = true;
        for (floor, candidate) in search.enter(&mut self.race, &candidates, limits)?.into_iter().zip(candidates) {
            if floor * (1.0 + WORTH) < self.race.objective().unwrap_or(f64::INFINITY) {
                self.is_done = false;
            } else {
                self.beaten.push(candidate.mesh);
            }
        }
        Ok(())
    }
}

/// Plans a round for each of `counts` in turn, for as long as one may give a faster plan.
pub(super) fn run(
    options: &Options,
    counts: &[usize],
    round: impl Fn(usize) -> Result<Round, Error>,
) -> Result<Planned, Error> {
    let deadline = options.time_limit.and_then(|limit| Instant::now().checked_add(limit));
    let (mut rounds, mut main) = (Vec::new(), Entrant::default());
    let mut recipes: Vec<(Recipe, Entrant)> = Recipe::ALL.iter().map(|&recipe| (recipe, Entrant::default())).collect();
    for &count in counts {
        if main.is_done && recipes.iter().all(|recipe| recipe.1.is_done) {
            break;
        }
        rounds.push((count, round(count)?));
        let round = &rounds[rounds.len() - 1].1;
        let hints = Bound::new(&options.hints, round.graph())?;
        let planner = Planner { round, hints: &hints, options };
        let (search, cluster, mut limits) =
            (planner.search(&round.subject.cluster)?, &round.subject.cluster, planner.limits());
        limits.deadline = deadline;
        let (planner, search, is_first) = (&planner, &search, rounds.len() == 1);
        let mut run_recipes = || {
            for (recipe, entrant) in recipes.iter_mut().filter(|recipe| !recipe.1.is_done) {
                // A recipe that the mesh has no axes for is left out.
                entrant.is_done = true;
                let Ok(candidates) = planner.of_recipe(*recipe, cluster) else { continue };
                if entrant.run(search, candidates.clone(), &limits).is_ok()
                    && is_first
                    && entrant.race.objective().is_none()
                {
                    let mut unlimited = limits;
                    (unlimited.memory, unlimited.param_memory) = (Some(u64::MAX), None);
                    entrant.unlimited = search.best(&candidates, &unlimited).ok();
                }
            }
        };
        let mut run_main = || {
            let (progress, mut watched) = (|done, total| options.progress.report(done, total), limits);
            watched.progress = Some(&progress);
            let candidates = planner.candidates(&planner.resolved(cluster)?, |_| true)?;
            let conflict = (!main.is_done).then(|| main.run(search, candidates, &watched).err()).flatten();
            conflict.map_or(Ok(()), |conflict| Err(planner.failure(Some(conflict))))
        };
        let (outcome, is_beside) = thread::scope(|scope| {
            let beside =
                (options.threads != Some(1)).then(|| thread::Builder::new().spawn_scoped(scope, &mut run_recipes));
            (run_main(), matches!(beside, Some(Ok(_))))
        });
        // A mark may suit one size of micro-batch and not another, so only the first round's conflict is an error.
        outcome.or_else(|error: Error| if is_first { Err(error) } else { Ok(()) })?;
        if !is_beside {
            run_recipes();
        }
    }

    let Some(mut best) = main.race.winner() else { return Err(super::advice::no_plan(options, counts, round)) };
    // A search that is cut short or bounded may miss a plan that a recipe finds. But these recipes are priced without
    // the hints and the ZeRO stage, so that they show what those gain or cost, and may well break them.
    let is_free = options.hints.is_empty() && options.recipe.is_none() && options.zero().is_none();
    let mut reports = Vec::new();
    for (recipe, Entrant { race, unlimited, .. }) in recipes {
        let Some((found, fits)) = race.winner().map(|found| (found, true)).or(unlimited.map(|found| (found, false)))
        else {
            continue;
        };
        reports.push(RecipeReport::new(recipe, &found, fits));
        if fits && is_free && found.step_seconds < best.step_seconds * (1.0 - 1e-9) {
            let (lower_bound, timed_out) = (best.lower_bound.min(found.objective), best.timed_out);
            best = found;
            (best.lower_bound, best.timed_out) = (lower_bound, timed_out);
        }
    }
    let Found { plan, program, objective, step_seconds, lower_bound, timed_out, .. } = best;
    // Where the plan is a recipe's, the two sums differ only by the order of their terms.
    for report in reports.iter_mut().filter(|report| (report.step_seconds - step_seconds).abs() <= 1e-9 * step_seconds)
    {
        report.step_seconds = step_seconds;
        report.objective =
            if (report.objective - objective).abs() <= 1e-9 * objective { objective } else { report.objective };
    }

    let count = plan.training.map_or(1, |training| training.accumulation);
    let round = rounds.into_iter().find(|round| round.0 == count).map_or_else(|| round(count), |round| Ok(round.1))?;
    let hints = Bound::new(&options.hints, round.graph())?;
    let planner = Planner { round: &round, hints: &hints, options };
    let chosen = planner.resolve(program.mesh())?;
    chosen.check(&plan)?;
    let (recipe, pins) = (options.recipe.map(|recipe| recipe.to_string()), planner.candidate(&chosen, |_| true)?.pins);
    let (hints, outcomes, recipes) = (hints.as_applied(), chosen.outcomes(), reports);
    let verdict = Verdict { objective, step_seconds, lower_bound, timed_out, recipe, recipes, hints, outcomes };
    let (graph, subject) = round.into_parts();
    Ok(Planned { graph, subject, pins, plan, program, verdict })
}
