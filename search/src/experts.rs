//! The search of each `ep`.
//!
//! The first search lets each layer split its experts along any axes of its mesh. But its meshes have the axes for only a few
//! values of `ep`, so its bounds say nothing of the others. And its relaxation mixes ways that cannot lie side by side in memory.
//!
//! What another `ep` chiefly saves is memory, and the gathers of weights in the background. So degrees are left out only by their
//! *work*, which counts neither. That is a rule of thumb and no proof, since `ep` also changes the experts' kernels.

use std::ops::RangeInclusive;

use shardwright_base::parallel;

use crate::choice::Rounds;
use crate::degrees::inner_degrees;
use crate::jobs::{MAX_AXES, wide_axes};
use crate::outer::{Outer, RoundSource};
use crate::task::{State, Task};
use crate::{Candidate, Search};

/// Meshes with more axes than this would take as long as all others, so most are tried only at the `ep` that wins without them.
const FEW_AXES: usize = 3;

/// Candidates that each hold all layers to one `ep`.
pub(crate) struct ExpertDegrees<'r, 'a> {
    rounds: &'r dyn Rounds<'a>,
    /// The pairs of `cp` and `tp` that could win.
    inner_degrees: Vec<[usize; 2]>,
    /// The values of `ep` that could win.
    expert_degrees: RangeInclusive<usize>,
    /// The `cp` and `tp` of the first search's plan. If there is one, meshes with many axes and other degrees are put off.
    leading_degrees: Option<[usize; 2]>,
    /// Whether these are the meshes that were put off.
    were_put_off: bool,
}

impl<'r, 'a> ExpertDegrees<'r, 'a> {
    /// Those that could take less than `to_beat`, by the tasks of a first search.
    pub(crate) fn new(rounds: &'r dyn Rounds<'a>, first: &Outer<'_, 'a>, to_beat: f64) -> Self {
        // All tasks have the same weights, and as many ranks.
        let has_room_for_the_state = first
            .tasks
            .first()
            .is_some_and(|task| task.search.least_state_bytes(task.job.candidate.mesh.ranks()) <= first.budgets.memory);
        let is_hopeful = |task: &&Task<'_, 'a>| {
            has_room_for_the_state
                && (task.round == 0 || rounds.fixes_micro_batches())
                && !matches!(task.state, State::Conflict(_))
                && task.work_bound() < to_beat
        };
        let hopeful: Vec<&Task<'_, 'a>> = first.tasks.iter().filter(is_hopeful).collect();
        let mut inner_degrees: Vec<[usize; 2]> = hopeful.iter().copied().map(degrees_of).collect();
        inner_degrees.dedup();
        let quickest = hopeful.iter().min_by(|a, b| a.work_bound().total_cmp(&b.work_bound()));
        let first_hopeless = quickest.and_then(|task| first_hopeless_ep(rounds, first, task, to_beat));
        Self {
            rounds,
            inner_degrees,
            expert_degrees: 1..=first_hopeless.map_or(usize::MAX, |ep| ep - 1),
            leading_degrees: first.leader().map(degrees_of),
            were_put_off: false,
        }
    }

    /// The meshes that it puts off, at the `ep` of a task.
    pub(crate) fn put_off(&self, best: &Task<'_, '_>) -> Self {
        let ep = ep_of(&best.job.candidate);
        Self { inner_degrees: self.inner_degrees.clone(), expert_degrees: ep..=ep, were_put_off: true, ..*self }
    }
}

fn degrees_of(task: &Task<'_, '_>) -> [usize; 2] {
    inner_degrees(&task.job.candidate.mesh)
}

fn ep_of(candidate: &Candidate) -> usize {
    candidate.settings.ep.unwrap_or(1)
}

/// The tokens' traffic grows with `ep`, and is least at the degrees of the task with the least work. So an `ep` that
/// it rules out there is left out everywhere.
fn first_hopeless_ep(
    rounds: &dyn Rounds<'_>,
    first: &Outer<'_, '_>,
    quickest: &Task<'_, '_>,
    to_beat: f64,
) -> Option<usize> {
    if first.timed_out || to_beat.is_infinite() {
        return None;
    }
    let mut candidates = rounds.at_each_expert_degree(quickest.round, &[degrees_of(quickest)]);
    candidates.retain(|candidate| wide_axes(&candidate.mesh).count() <= MAX_AXES);
    let jobs = quickest.search.jobs(&candidates, false).ok()?;
    let could_win = parallel::map(&jobs, first.limits.threads, |job| {
        quickest.search.begin(job).is_ok_and(|begun| begun.is_none_or(|begun| begun.work.seconds < to_beat))
    });
    let degrees = || jobs.iter().map(|job| ep_of(&job.candidate));
    let last_hopeful = degrees().zip(could_win).filter_map(|(ep, could_win)| could_win.then_some(ep)).max()?;
    degrees().filter(|&ep| ep > last_hopeful).min()
}

impl<'a> RoundSource<'a> for ExpertDegrees<'_, 'a> {
    fn count(&self) -> usize {
        self.rounds.count()
    }

    fn has_meshes_of_one_round(&self) -> bool {
        self.rounds.fixes_micro_batches()
    }

    fn search(&self, round: usize) -> Option<&Search<'a>> {
        self.rounds.search(round).ok()
    }

    fn micro_batches(&self, round: usize) -> usize {
        self.rounds.micro_batches(round)
    }

    fn candidates(&self, round: usize) -> Vec<Candidate> {
        let mut candidates = self.rounds.at_each_expert_degree(round, &self.inner_degrees);
        candidates.retain(|candidate| {
            let axes = wide_axes(&candidate.mesh).count();
            let has_other_degrees =
                self.leading_degrees.is_some_and(|leading| leading != inner_degrees(&candidate.mesh));
            let is_put_off = axes > FEW_AXES && has_other_degrees;
            self.expert_degrees.contains(&ep_of(candidate)) && axes <= MAX_AXES && is_put_off == self.were_put_off
        });
        candidates
    }
}
