//! The search and the recipes beside it, over every number of micro-batches. Inference has one round.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Instant;

use shardwright_base::deadline;
use shardwright_ir::Mesh;
use shardwright_models::Recipe;
use shardwright_search::{Candidate, Found, Heat, Limits, Race, Search};

use super::{Planner, Round};
use crate::hints::Bound;
use crate::planned::Verdict;
use crate::{Error, ErrorKind, Options, Planned, RecipeReport, ZeroStage};

/// More micro-batches are not tried on a mesh where they could gain less than this share of the objective.
const WORTH: f64 = 1e-3;

/// Above this share of background work in the objective, compute hides too little for the objective to be trusted.
const EXPOSED: f64 = 0.15;

type Lazy<T> = OnceLock<Result<T, Error>>;

/// A round for each number of micro-batches, and its search. Each is made once any entrant needs it.
struct Rounds<'a> {
    options: &'a Options,
    counts: &'a [usize],
    make: &'a (dyn Fn(usize) -> Result<Round, Error> + Sync),
    rounds: &'a [Lazy<Round>],
    searches: Vec<Lazy<(Bound<'a>, Search<'a>)>>,
    deadline: Option<Instant>,
}

impl<'a> Rounds<'a> {
    fn get(&self, index: usize) -> Result<(Planner<'_>, &Search<'a>), Error> {
        let round =
            self.rounds[index].get_or_init(|| (self.make)(self.counts[index])).as_ref().map_err(Clone::clone)?;
        let (graph, subject) = (round.graph(), &round.subject);
        let search = || {
            subject.search(graph, &subject.cluster).map(|search| search.interruptible(self.options.interrupt.clone()))
        };
        let start = || Ok((Bound::new(&self.options.hints, graph)?, search()?));
        let (hints, search) = self.searches[index].get_or_init(start).as_ref().map_err(Clone::clone)?;
        Ok((Planner { round, hints, options: self.options }, search))
    }

    /// The best plan of one entrant: the search itself, or a recipe.
    ///
    /// It always does what has the lowest bound: to fit a mesh of some round into the budget, or to open the next round.
    fn race(
        &self,
        limits: &Limits<'_>,
        candidates: impl Fn(&Planner<'_>) -> Result<Vec<Candidate>, Error>,
        explain: impl Fn(&Planner<'_>, Error) -> Error,
    ) -> Result<Option<Found>, Error> {
        let (mut race, mut heats, mut next) = (Race::default(), Vec::<(usize, Heat)>::new(), 0);
        loop {
            let best = race.objective().unwrap_or(f64::INFINITY);
            let floors = heats.last().into_iter().flat_map(|heat| heat.1.floors());
            let floors: Vec<(Mesh, f64)> =
                floors.map(|(one, floor)| (one.mesh.clone(), floor * (1.0 + WORTH))).collect();
            let floor = floors.iter().map(|floor| floor.1).reduce(f64::min).unwrap_or(0.0);
            let open = heats.iter_mut().filter_map(|(index, heat)| Some((heat.bound(&race)?, *index, heat)));
            let likeliest = open.min_by(|a, b| a.0.total_cmp(&b.0));
            // Out of time, any plan comes before a better one.
            let is_late = deadline::has_passed(self.deadline);
            let hurries = is_late && (likeliest.is_some() || best.is_finite());
            let could_gain =
                next < self.counts.len() && floor < likeliest.as_ref().map_or(best, |likeliest| likeliest.0);
            if could_gain && !hurries {
                let (planner, search) = self.get(next)?;
                let heat = candidates(&planner).and_then(|mut candidates| {
                    candidates.retain(|one| {
                        next == 0 || floors.iter().any(|(mesh, floor)| *mesh == one.mesh && *floor < best)
                    });
                    let explained = |conflict| if next == 0 { explain(&planner, conflict) } else { conflict };
                    search.scout(&mut race, candidates, limits).map_err(|conflict| explained(conflict.into()))
                });
                match heat {
                    Ok(heat) => heats.push((next, heat)),
                    Err(error) if next == 0 => return Err(error),
                    // A mark may suit one size of micro-batch and not another.
                    Err(_) => {}
                }
                next += 1;
            } else if let Some((_, index, heat)) = likeliest {
                self.get(index)?.1.advance(&mut race, heat, limits)?;
            } else {
                let mut winner = race.winner();
                for found in winner.iter_mut().filter(|_| next < self.counts.len()) {
                    let untried = Some(floor / (1.0 + WORTH)).filter(|&floor| floor < found.lower_bound * (1.0 - 1e-9));
                    (found.lower_bound, found.timed_out) =
                        (untried.unwrap_or(found.lower_bound), found.timed_out || could_gain);
                }
                return Ok(winner);
            }
        }
    }

    fn limits(&self) -> Result<Limits<'static>, Error> {
        let mut limits = self.get(0)?.0.limits();
        limits.deadline = self.deadline;
        Ok(limits)
    }

    fn searched(&self) -> Result<Option<Found>, Error> {
        let progress = |done, total| self.options.progress.report(done, total);
        let mut limits = self.limits()?;
        limits.progress = Some(&progress);
        let candidates =
            |planner: &Planner<'_>| planner.candidates(&planner.resolved(&planner.round.subject.cluster)?, |_| true);
        self.race(&limits, candidates, |planner, conflict| planner.failure(Some(conflict)))
    }

    /// Where collectives outweigh compute, the objective misjudges how much of them hides. So the plans of fixed ZeRO
    /// stages, which keep one axis for data parallelism, get their chance at the shortest step too.
    fn rivals(&self, searched: &Found) -> Vec<Found> {
        let is_exposed =
            !searched.program.is_for_cpu() && searched.program.training().is_some_and(|step| step.exposure > EXPOSED);
        let is_late = deadline::has_passed(self.deadline);
        // A plan that fills its budget has had to give up what those stages keep, and they would be slow to rule out.
        let has_room = |limits: &Limits<'_>| {
            limits.memory.is_none_or(|memory| searched.program.memory().peak < memory - memory / 20)
        };
        let Some(limits) = self.limits().ok().filter(|limits| is_exposed && !is_late && has_room(limits)) else {
            return Vec::new();
        };
        let at_stage = |stage: u8| {
            let candidates = |planner: &Planner<'_>| {
                let meshes = planner.meshes(None, &planner.round.subject.cluster)?;
                meshes.into_iter().map(|mesh| planner.by_hand(None, Some(&ZeroStage::new(stage)), mesh)).collect()
            };
            self.race(&limits, candidates, |_, conflict| conflict).ok().flatten()
        };
        // Stage 1 differs from 2 only over several micro-batches, and the recipes stand for stage 3.
        let has_several = searched.plan.training.is_some_and(|training| training.accumulation > 1);
        [2].into_iter().chain(has_several.then_some(1)).filter_map(at_stage).collect()
    }

    /// A recipe's best plan within the budgets, or else beyond them; and whether it fits. One that the mesh has no axes
    /// for has none.
    fn of_recipe(&self, recipe: Recipe) -> Option<(Recipe, Found, bool)> {
        let candidates = |planner: &Planner<'_>| planner.of_recipe(recipe, &planner.round.subject.cluster);
        let mut limits = self.limits().ok()?;
        if let Some(found) = self.race(&limits, candidates, |_, conflict| conflict).ok()? {
            return Some((recipe, found, true));
        }
        (limits.memory, limits.param_memory) = (Some(u64::MAX), None);
        let (planner, search) = self.get(0).ok()?;
        Some((recipe, search.best(&candidates(&planner).ok()?, &limits).ok()?, false))
    }
}

/// Plans with whichever of `counts` of micro-batches is fastest.
pub(super) fn run(
    options: &Options,
    counts: &[usize],
    round: impl Fn(usize) -> Result<Round, Error> + Sync,
) -> Result<Planned, Error> {
    let mut made: Vec<Lazy<Round>> = counts.iter().map(|_| OnceLock::new()).collect();
    let deadline = options.time_limit.and_then(|limit| Instant::now().checked_add(limit));
    let searches = counts.iter().map(|_| OnceLock::new()).collect();
    let rounds = Rounds { options, counts, make: &round, rounds: &made, searches, deadline };
    // Whichever thread is free takes the next recipe.
    let (recipes, taken) = (Recipe::ALL.iter().map(|_| OnceLock::new()).collect::<Vec<_>>(), AtomicUsize::new(0));
    let price_recipes = || {
        for index in
            std::iter::repeat_with(|| taken.fetch_add(1, Ordering::Relaxed)).take_while(|&index| index < recipes.len())
        {
            recipes[index].get_or_init(|| rounds.of_recipe(Recipe::ALL[index]));
        }
    };
    // A search that is cut short or bounded may miss a plan that a recipe finds. But these recipes are priced without
    // the hints and the ZeRO stage, so that they show what those gain or cost, and may well break them.
    let is_free = options.hints.is_empty() && options.recipe.is_none() && options.zero().is_none();
    let (searched, mut rivals) = thread::scope(|scope| {
        // A thread that cannot start leaves its work to this one.
        let _ = (options.threads != Some(1)).then(|| thread::Builder::new().spawn_scoped(scope, price_recipes));
        let searched = rounds.searched();
        if !matches!(searched, Ok(Some(_))) {
            taken.store(recipes.len(), Ordering::Relaxed);
        }
        let rivals =
            searched.iter().flatten().filter(|_| is_free).flat_map(|found| rounds.rivals(found)).collect::<Vec<_>>();
        price_recipes();
        if options.interrupt.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed)) {
            return Err(Error::new(ErrorKind::Failed, "the search was interrupted"));
        }
        searched.map(|searched| (searched, rivals))
    })?;
    drop(rounds);

    let Some(mut best) = searched else { return Err(super::advice::no_plan(options, counts, round)) };
    let mut reports = Vec::new();
    for (recipe, found, fits) in recipes.into_iter().filter_map(|recipe| recipe.into_inner().flatten()) {
        reports.push(RecipeReport::new(recipe, &found, fits));
        rivals.extend((fits && is_free).then_some(found));
    }
    for found in rivals {
        if found.step_seconds < best.step_seconds * (1.0 - 1e-9) {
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
    let made = counts.iter().position(|&other| other == count).and_then(|index| made[index].take());
    let round = made.unwrap_or_else(|| round(count))?;
    let hints = Bound::new(&options.hints, round.graph())?;
    let planner = Planner { round: &round, hints: &hints, options };
    let chosen = planner.resolve(program.mesh())?;
    chosen.check(&plan)?;
    let (recipe, pins) = (options.recipe.map(|recipe| recipe.to_string()), planner.candidate(&chosen, |_| true)?.pins);
    let (hints, outcomes, recipes) = (hints.as_applied(), chosen.outcomes(), reports);
    let native_step_seconds = None;
    let verdict = Verdict {
        objective,
        step_seconds,
        lower_bound,
        timed_out,
        native_step_seconds,
        recipe,
        recipes,
        hints,
        outcomes,
    };
    let (graph, subject) = round.into_parts();
    Ok(Planned { graph, subject, pins, plan, program, verdict })
}
