//! The search of each `ep` for pipelines.
//!
//! The first meshes have the axes for only a few values of `ep`. The others are tried after them: first at the degrees that
//! have the least work, and then the best of them at all degrees that could win. That is a rule of thumb, and no proof.

use shardwright_search::StagedOutcome;

use super::{Searcher, Source};
use crate::stages::Arranged;

/// Each `ep` is tried at so many pairs of `cp` and `tp` for the best pipeline's number of stages, and at one for any other.
/// With one throughout, three of 90 seeded requests were 7 to 14% slower.
const DEGREES_TO_TRY: usize = 4;

impl Searcher<'_> {
    /// Adds the pipelines with other values of `ep` to the outcome of a source's search.
    pub(super) fn try_other_expert_degrees(&self, source: &Source<'_, '_>, outcome: &mut StagedOutcome) {
        let works = outcome.latest.works.clone();
        let winner = outcome.latest.winner;
        let stages = |position: usize| source.arrangements[position].stages;
        let mut hopeful: Vec<usize> = (0..works.len()).filter(|&one| works[one] < outcome.incumbent()).collect();
        hopeful.sort_by(|&a, &b| works[a].total_cmp(&works[b]));

        let mut first: Vec<usize> = Vec::new();
        for &one in &hopeful {
            let taken = first.iter().filter(|&&other| stages(other) == stages(one)).count();
            let most = if winner.is_some_and(|winner| stages(winner) == stages(one)) { DEGREES_TO_TRY } else { 1 };
            if taken < most || winner == Some(one) {
                first.push(one);
            }
        }
        let Some(best_ep) = self.try_at(source, &first, |_| true, outcome) else { return };
        hopeful.retain(|&one| works[one] < outcome.incumbent() && !first.contains(&one));
        self.try_at(source, &hopeful, |ep| (best_ep / 2..=best_ep * 2).contains(&ep), outcome);
    }

    /// Searches the degrees of the arrangements at some positions, with each wanted `ep` that needs a new mesh. Returns the
    /// `ep` that wins, if any does.
    fn try_at(
        &self,
        source: &Source<'_, '_>,
        positions: &[usize],
        is_wanted: impl Fn(usize) -> bool,
        outcome: &mut StagedOutcome,
    ) -> Option<usize> {
        let at_each_ep = |&position: &usize| self.planner.arranged_at_each_expert_degree(&source.arranged[position]);
        let mut arranged: Vec<Arranged> = positions.iter().flat_map(at_each_ep).collect();
        let is_new = |one: &Arranged| source.arranged.iter().all(|known| known.mesh != one.mesh);
        arranged.retain(|one| one.ep.is_some_and(|ep| ep > 1 && is_wanted(ep)) && is_new(one));
        if arranged.is_empty() {
            return None;
        }
        let further = source.with(arranged);
        // The user did not ask for these meshes, so their errors, such as too many axes, leave the outcome as it is.
        outcome.search(&further, self.limits).ok()?;
        further.arranged[outcome.latest.winner?].ep
    }
}
