//! The preference for a regular plan over one that is only slightly faster.

use std::sync::Arc;

use shardwright_base::{Error, deadline, parallel};
use shardwright_space::Chain;

use crate::Found;
use crate::jobs::wide_axes;
use crate::outer::{Outer, REGULAR_MARGIN};
use shardwright_fit::{Chooser, Finalist};

/// The preference for a regular plan never takes a gap past this share of the bound.
pub(crate) const LARGEST_GAP: f64 = 0.01;
/// Of the tasks with equally many axes, so many are searched for a regular plan.
const REGULAR_TASKS: usize = 3;
/// Of the regular plans that those propose, so many are lowered before the next number of axes gets its turn.
const REGULAR_TRIES: usize = 4;

/// Of the plans that are nearly as fast as any, a regular one with the fewest axes and then the least memory; or else the
/// fastest. It is no slower than the recipe.
pub(crate) fn preferred(outer: &Outer<'_, '_>, recipe: Option<&Arc<Found>>) -> Result<Option<Arc<Found>>, Error> {
    let Some(position) = outer.fastest_position() else { return Ok(None) };
    let (task, finalist) = &outer.finalists[position];
    let search = outer.tasks[*task].search;
    let fastest = recipe
        .filter(|recipe| recipe.step_seconds < finalist.found.step_seconds * (1.0 - 1e-9))
        .unwrap_or(&finalist.found);
    let mut most_seconds = outer.goal.to_beat.min(fastest.step_seconds * (1.0 + REGULAR_MARGIN));
    let largest_gap = outer.lower_bound() * (1.0 + LARGEST_GAP) * (1.0 - 1e-9);
    if fastest.step_seconds <= largest_gap {
        most_seconds = most_seconds.min(largest_gap);
    }
    most_seconds = most_seconds.min(recipe.map_or(f64::INFINITY, |recipe| recipe.step_seconds * (1.0 + 1e-9)));

    let lowered = outer.finalists.iter().map(|(_, finalist)| &finalist.found).chain(recipe);
    let known = lowered.filter(|found| found.step_seconds <= most_seconds && search.is_regular(&found.plan));
    // Of equals, the search's own comes before the recipe.
    let known = known.min_by_key(|found| (axes(found), found.memory.peak));
    let better = find_regular(outer, known.map(Arc::as_ref), most_seconds)?;
    Ok(Some(better.unwrap_or_else(|| Arc::clone(known.unwrap_or(fastest)))))
}

fn axes(found: &Found) -> usize {
    wide_axes(found.program.mesh()).count()
}

/// A regular plan that takes at most so many seconds, and is to be preferred to the one that is known.
fn find_regular(outer: &Outer<'_, '_>, known: Option<&Found>, most_seconds: f64) -> Result<Option<Arc<Found>>, Error> {
    let axes_of = |task: usize| wide_axes(&outer.tasks[task].job.candidate.mesh).count();
    let mut tasks: Vec<usize> = (0..outer.tasks.len()).collect();
    tasks.retain(|&task| outer.tasks[task].fit().is_some_and(|fit| fit.bound() <= most_seconds));
    tasks.retain(|&task| known.is_none_or(|known| axes_of(task) <= axes(known)));
    tasks.sort_by(|&a, &b| axes_of(a).cmp(&axes_of(b)).then(outer.tasks[a].bound().total_cmp(&outer.tasks[b].bound())));
    for level in tasks.chunk_by(|&a, &b| axes_of(a) == axes_of(b)) {
        if deadline::has_passed(outer.limits.deadline) {
            break;
        }
        let rival = known.filter(|known| axes(known) == axes_of(level[0]));
        let most_bytes = rival.map_or(u64::MAX, |rival| rival.memory.peak);
        if let Some(found) =
            smallest_regular(outer, &level[..level.len().min(REGULAR_TASKS)], most_seconds, most_bytes)?
        {
            return Ok(Some(found));
        }
    }
    Ok(None)
}

/// The regular plan of some tasks with the lowest peak, if that is below `most_bytes`.
fn smallest_regular(
    outer: &Outer<'_, '_>,
    tasks: &[usize],
    most_seconds: f64,
    most_bytes: u64,
) -> Result<Option<Arc<Found>>, Error> {
    let mut searches: Vec<(usize, Option<u8>)> = Vec::new();
    for &position in tasks {
        let task = &outer.tasks[position];
        let trains = task.fit().is_some_and(|fit| fit.space.training.is_some());
        let is_own =
            |(owner, finalist): &(usize, Finalist)| *owner == position && task.search.is_regular(&finalist.found.plan);
        if trains && task.job.candidate.zero.is_none() && wide_axes(&task.job.candidate.mesh).next().is_some() {
            searches.extend([3, 2, 1, 0].map(|stage| (position, Some(stage))));
        } else if !outer.finalists.iter().any(is_own) {
            searches.push((position, None));
        }
    }
    let choosers = |&(position, stage): &(usize, Option<u8>)| {
        let choosers =
            outer.tasks[position].fit().map_or(Ok(Vec::new()), |fit| fit.regular_choosers(stage, most_seconds))?;
        let proposals =
            choosers.into_iter().filter_map(|chooser: Chooser<'_>| Some((chooser.choose(outer.budgets)?, chooser)));
        let fitting = proposals.filter(|(proposal, _)| proposal.fits && proposal.seconds <= most_seconds);
        Ok::<_, Error>(
            fitting
                .min_by(|a, b| a.0.seconds.total_cmp(&b.0.seconds))
                .map(|(proposal, chooser)| (position, proposal, chooser)),
        )
    };
    let proposals = parallel::map(&searches, outer.limits.threads, choosers);
    let mut proposals: Vec<_> = proposals.into_iter().filter_map(Result::transpose).collect::<Result<_, _>>()?;
    proposals.sort_by_key(|(_, proposal, _)| proposal.peak);
    for (position, proposal, chooser) in proposals.into_iter().take(REGULAR_TRIES) {
        let task = &outer.tasks[position];
        let Some(fit) = task.fit().filter(|_| proposal.peak < most_bytes) else { break };
        let lower = |chain: &Chain| match outer
            .finalists
            .iter()
            .find(|(owner, finalist)| *owner == position && finalist.chain == *chain)
        {
            Some((_, finalist)) => Ok(Arc::clone(&finalist.found)),
            None => task.search.lower(&fit.space, &task.job, chain),
        };
        let found = chooser
            .realise(outer.budgets, most_seconds, &lower, &mut fit.attempts.afresh())?
            .map(|finalist| finalist.found);
        if let Some(found) = found.filter(|found| task.search.is_regular(&found.plan)) {
            return Ok((found.memory.peak < most_bytes).then_some(found));
        }
    }
    Ok(None)
}
