//! The search of each `ep`.
//!
//! The first search lets each layer split its experts along any axes of its mesh. But its meshes have the axes for only a few
//! values of `ep`, so its bounds say nothing of the others. And its relaxation mixes ways that cannot lie side by side in memory.
//!
//! What another `ep` saves is memory, and the gathers of weights in the background. So degrees are ruled out only by their
//! *serial bound*, which counts neither.

use shardwright_base::parallel;

use crate::choice::Rounds;
use crate::degrees::inner_degrees;
use crate::outer::{Outer, RoundSource};
use crate::task::Task;
use crate::{Candidate, Search};

/// Meshes with more axes than this take three quarters of the time, and were seen to gain at most 2.5%.
const MOST_AXES: usize = 3;

/// Candidates that each hold all layers to one `ep`.
pub(crate) struct ExpertDegrees<'r, 'a> {
    rounds: &'r dyn Rounds<'a>,
    /// The pairs of `cp` and `tp` that could win.
    inner_degrees: Vec<[usize; 2]>,
    /// The pair of the first search's plan, whose meshes may have any number of axes.
    leading_degrees: Option<[usize; 2]>,
    /// No `ep` from this one on could.
    first_hopeless_ep: usize,
}

impl<'r, 'a> ExpertDegrees<'r, 'a> {
    /// Those that could take less than `to_beat`, by the tasks of a first search.
    pub(crate) fn new(rounds: &'r dyn Rounds<'a>, first: &Outer<'_, 'a>, to_beat: f64) -> Self {
        let first_rounds = first.tasks.iter().filter(|task| task.round == 0 || rounds.fixes_micro_batches());
        let could_fit =
            |task: &Task<'_, '_>| task.search.least_state_bytes(&task.job.candidate.mesh) <= first.budgets.memory;
        let hopeful: Vec<&Task<'_, 'a>> =
            first_rounds.filter(|task| task.serial_bound < to_beat && could_fit(task)).collect();
        let mut degrees: Vec<[usize; 2]> = hopeful.iter().map(|task| inner_degrees(&task.job.candidate.mesh)).collect();
        degrees.dedup();
        let plainest = hopeful.iter().min_by(|a, b| a.serial_bound.total_cmp(&b.serial_bound));
        let first_hopeless_ep = plainest.and_then(|task| first_hopeless_ep(rounds, first, task, to_beat));
        Self {
            rounds,
            inner_degrees: degrees,
            leading_degrees: first.leader().map(|task| inner_degrees(&task.job.candidate.mesh)),
            first_hopeless_ep: first_hopeless_ep.unwrap_or(usize::MAX),
        }
    }
}

/// The tokens' traffic grows with `ep`. Where that rules an `ep` out at the plainest task's degrees, it does at all others.
fn first_hopeless_ep(
    rounds: &dyn Rounds<'_>,
    first: &Outer<'_, '_>,
    plainest: &Task<'_, '_>,
    to_beat: f64,
) -> Option<usize> {
    if first.timed_out || to_beat.is_infinite() {
        return None;
    }
    let candidates = rounds.at_each_expert_degree(plainest.round, &[inner_degrees(&plainest.job.candidate.mesh)]);
    let jobs = plainest.search.jobs(&candidates, false).ok()?;
    let could_win = parallel::map(&jobs, first.limits.threads, |job| {
        let bound = plainest.search.open(job, first.budgets, None).and_then(|fit| fit.serial_bound());
        bound.is_ok_and(|bound| bound < to_beat)
    });
    let degrees = || jobs.iter().map(|job| job.candidate.settings.ep);
    let last_hopeful = degrees().zip(could_win).filter(|(_, could_win)| *could_win).map(|(ep, _)| ep).max()?;
    degrees().filter(|&ep| ep > last_hopeful).min()?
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
        candidates.retain(|Candidate { mesh, settings, .. }| {
            let is_leading = self.leading_degrees == Some(inner_degrees(mesh));
            settings.ep < Some(self.first_hopeless_ep) && (is_leading || mesh.axes().len() <= MOST_AXES)
        });
        candidates
    }
}
