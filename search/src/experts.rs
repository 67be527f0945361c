//! The search of each `ep`, at those degrees of dp x cp x tp that could win.
//!
//! The first search lets each layer split its experts along any axes of its mesh. But its meshes have the axes for only a few
//! values of `ep`. And its relaxation mixes ways that cannot lie side by side in memory, so its bound is weak.

use shardwright_ir::Mesh;

use crate::choice::Rounds;
use crate::degrees::inner_degrees;
use crate::outer::{Outer, REGULAR_MARGIN, RoundSource};
use crate::task::Task;
use crate::{Candidate, Search};

/// Candidates that each hold all layers to one `ep`.
pub(crate) struct ExpertDegrees<'r, 'a> {
    rounds: &'r dyn Rounds<'a>,
    families: Vec<Family>,
}

/// The candidates of one round that have the same dp, cp and tp.
struct Family {
    round: usize,
    mesh: Mesh,
    candidates: Vec<Candidate>,
}

impl<'r, 'a> ExpertDegrees<'r, 'a> {
    /// Those for the task of a first search's plan, and for the tasks that it could not rule out.
    pub(crate) fn new(rounds: &'r dyn Rounds<'a>, first: &Outer<'_, 'a>) -> Self {
        let mut degrees = Self { rounds, families: Vec::new() };
        let to_beat = first.incumbent() / (1.0 + REGULAR_MARGIN);
        let open = first.tasks.iter().filter(|task| task.fit().is_some_and(|fit| fit.bound() < to_beat));
        for task in first.leader().into_iter().chain(open) {
            if !degrees.covers(task) {
                let mesh = task.job.candidate.mesh.clone();
                let candidates = rounds.at_each_expert_degree(task.round, &mesh);
                degrees.families.push(Family { round: task.round, mesh, candidates });
            }
        }
        degrees.families.retain(|family| !family.candidates.is_empty());
        degrees
    }

    /// Whether they have the round and the degrees of a task of the first search.
    pub(crate) fn covers(&self, task: &Task<'_, '_>) -> bool {
        let degrees = inner_degrees(&task.job.candidate.mesh);
        self.families.iter().any(|family| family.round == task.round && inner_degrees(&family.mesh) == degrees)
    }
}

impl<'a> RoundSource<'a> for ExpertDegrees<'_, 'a> {
    fn count(&self) -> usize {
        self.families.len()
    }

    fn has_meshes_of_one_round(&self) -> bool {
        true
    }

    fn search(&self, family: usize) -> Option<&Search<'a>> {
        self.rounds.search(self.families.get(family)?.round).ok()
    }

    fn micro_batches(&self, family: usize) -> usize {
        self.rounds.micro_batches(self.families[family].round)
    }

    fn candidates(&self, family: usize) -> Vec<Candidate> {
        self.families[family].candidates.clone()
    }
}
