//! Hands a request's arrangements of stages to the search for pipelines.

mod experts;

use std::sync::OnceLock;

use shardwright_base::{Error, deadline, ensure};
use shardwright_ir::{self as ir, Phase};
use shardwright_search::{
    Arrangement, Candidate, Chosen, Found, Limits, Pipelines, Search, StageSettings, StagedOutcome, fastest_pipeline,
};

use crate::language::{BALANCE_LOSS_NEEDS_ONE_MICRO_BATCH, WITHOUT_MICRO_BATCHES};
use crate::meshes::Freedom;
use crate::planned::FasterPipeline;
use crate::round::{Planner, Round};
use crate::rounds::{Lazy, LazyRounds, Make};
use crate::stages::{Arranged, no_fit};

/// A pipeline is preferred to one stage only if it is faster by more than this share, since fewer tools can run it.
const STAGES_MARGIN: f64 = 5e-3;
/// A pipeline that was not asked for is reported if it is faster by more than this share.
const NOTABLE_GAIN: f64 = 0.03;
/// It is looked for only if the plan waits for the network for this share of its step. That is what stages save, and their own
/// bubble and recompute take some of it back. Looking takes two to three times as long as the plan did.
const NETWORK_SHARE_TO_LOOK: f64 = 0.15;

pub(crate) struct Searcher<'s> {
    /// That of a round with `first_count` micro-batches.
    pub(crate) planner: &'s Planner<'s>,
    pub(crate) first_count: usize,
    pub(crate) make: Make<'s>,
    pub(crate) limits: &'s Limits<'s>,
}

/// Some arrangements, as the search takes them.
struct Source<'r, 'a> {
    arranged: Vec<Arranged>,
    arrangements: Vec<Arrangement>,
    settings: &'r StageSettings,
    /// Every number of micro-batches of any arrangement, ascending, and the round of each.
    counts: &'r [usize],
    rounds: &'r LazyRounds<'a>,
}

impl<'a> Pipelines<'a> for Source<'_, 'a> {
    fn arrangements(&self) -> &[Arrangement] {
        &self.arrangements
    }

    fn settings(&self) -> &StageSettings {
        self.settings
    }

    fn round(&self, arrangement: usize, micro_batches: usize) -> Result<(&Search<'a>, Candidate), ir::Error> {
        self.candidate(arrangement, micro_batches).map_err(|error| ir::Error::new(error.to_string()))
    }
}

impl<'a> Source<'_, 'a> {
    /// The same rounds with other arrangements, whose numbers of micro-batches must be among `counts`.
    fn with(&self, arranged: Vec<Arranged>) -> Self {
        Self { arrangements: arranged.iter().map(|one| one.arrangement.clone()).collect(), arranged, ..*self }
    }

    fn candidate(&self, arrangement: usize, micro_batches: usize) -> Result<(&Search<'a>, Candidate), Error> {
        let (planner, search) = self.rounds.get(self.counts.partition_point(|&count| count < micro_batches))?;
        let Arranged { mesh, ep, .. } = &self.arranged[arrangement];
        let mut candidate = planner.candidate(&planner.resolve(mesh)?, Freedom::Roles, |_| true)?;
        candidate.settings.ep = ep.or(candidate.settings.ep);
        Ok((search, candidate))
    }
}

impl Searcher<'_> {
    /// Lends the arrangements, with rounds that are built once they are needed.
    fn with_source<T>(&self, search: impl FnOnce(&Source<'_, '_>) -> Result<T, Error>) -> Result<T, Error> {
        let request = self.planner.request;
        let arranged = self.planner.arrangements(self.first_count)?;
        if arranged.is_empty() {
            ensure!(!request.has_balance_loss, "{BALANCE_LOSS_NEEDS_ONE_MICRO_BATCH}"; "{WITHOUT_MICRO_BATCHES}");
            return Err(Error::bad("no mesh of a stage has dp x --micro-batch x --accumulate equal to the batch")
                .help("drop --micro-batch to have it searched"));
        }
        let arrangements: Vec<Arrangement> = arranged.iter().map(|one| one.arrangement.clone()).collect();
        if request.mesh.is_none() {
            self.planner.hints.check_axes_are_searched(&arranged[0].mesh)?;
        }
        let mut counts: Vec<usize> = arrangements.iter().flat_map(|one| &one.micro_batches).copied().collect();
        counts.sort_unstable();
        counts.dedup();
        let places: Vec<Lazy<Round>> = counts.iter().map(|_| OnceLock::new()).collect();
        let rounds = LazyRounds::new(request, &counts, self.make, &places);
        search(&Source { arranged, arrangements, settings: &request.stages.settings, counts: &counts, rounds: &rounds })
    }

    /// The fastest pipeline that takes less than `to_beat`.
    fn search(&self, source: &Source<'_, '_>, to_beat: f64) -> Result<StagedOutcome, Error> {
        let mut outcome = fastest_pipeline(source, self.limits, to_beat)?;
        self.try_other_expert_degrees(source, &mut outcome);
        Ok(outcome)
    }

    fn chosen(&self, best: Found) -> Chosen {
        let roles = self.planner.requested_roles(best.program.mesh(), Freedom::Roles);
        Chosen { best, roles, is_bound_for_one_ep: false, recipes: Vec::new() }
    }

    /// The fastest pipeline, where the user has asked for one.
    pub(crate) fn fastest(&self) -> Result<Chosen, Error> {
        self.with_source(|source| {
            let mut outcome = self.search(source, f64::INFINITY)?;
            if let Some(smallest) = outcome.or_smallest(source, self.limits)? {
                return Err(no_fit(&self.planner.round.task, &smallest.program));
            }
            let unmet =
                || Error::bad("no pipeline meets all the hints together").help("drop some of them, or drop --pp");
            let found = outcome.best.take().ok_or_else(unmet)?;
            Ok(self.chosen(outcome.bounded(found, f64::INFINITY)))
        })
    }

    /// The pipeline that `--pp auto` would return for this plan's request, if that is worth telling.
    pub(crate) fn much_faster_than(&self, plan: &Found) -> Option<FasterPipeline> {
        let task = &self.planner.round.task;
        if task.cluster.is_cpu() || deadline::has_passed(self.limits.deadline) {
            return None;
        }
        let repeats = plan.plan.training?.accumulation;
        let phase = Phase::new("step", Vec::new(), repeats);
        let waiting = plan.program.seconds_waiting_for_the_network(&task.cluster, &phase).ok()?;
        if waiting < NETWORK_SHARE_TO_LOOK * plan.step_seconds {
            return None;
        }
        let to_beat = plan.step_seconds / (1.0 + NOTABLE_GAIN);
        let found = self.with_source(|source| self.search(source, to_beat)).ok()?.best?;
        Some(FasterPipeline { stages: found.program.stage_count(), step_seconds: found.step_seconds })
    }

    /// The plan of one stage, unless a pipeline is faster or alone fits.
    ///
    /// A model that cannot be cut has no pipelines, which is an error only if the user has said more about them.
    pub(crate) fn beside(&self, one_stage: Option<Chosen>) -> Result<Option<Chosen>, Error> {
        let to_beat = one_stage.as_ref().map_or(f64::INFINITY, |one| one.best.step_seconds / (1.0 + STAGES_MARGIN));
        let asked = &self.planner.request.stages;
        let is_detailed =
            asked.degree.is_some() && (asked.settings.schedule.is_some() || asked.settings.virtual_stages.is_some());
        let mut outcome = match self.with_source(|source| self.search(source, to_beat)) {
            Err(_) if !is_detailed => return Ok(one_stage),
            searched => searched?,
        };
        let staged = outcome.best.take().map(|found| self.chosen(found));
        let bound = one_stage.as_ref().map_or(f64::INFINITY, |one| one.best.lower_bound);
        let chosen = match (staged, one_stage) {
            (Some(staged), Some(one_stage)) => Some(Chosen { best: staged.best, roles: staged.roles, ..one_stage }),
            (staged, one_stage) => staged.or(one_stage),
        };
        Ok(chosen.map(|chosen| Chosen { best: outcome.bounded(chosen.best, bound), ..chosen }))
    }
}
