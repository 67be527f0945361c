//! Builds the space of a job, and keeps what later jobs can use again.

use std::sync::{Arc, Mutex, OnceLock};

use shardwright_base::parallel::lock;
use shardwright_comm::Pricer;
use shardwright_fit::Work;
use shardwright_ir::{Axis, ContextComm, Error, Mesh, ValueId};
use shardwright_rules::{AxisRole, ContextSplit, Labels, RoleSettings, Roles};
use shardwright_space::{BufferMemo, Demands, Ends, Folded, Kind, PartialSpace, Setting, Space};

use crate::jobs::Job;
use crate::{Candidate, Search};

/// So many of the latest spaces are kept for the next search, such as that of a recipe on the same mesh.
const CACHED_SPACES: usize = 4;

#[derive(Default)]
pub(crate) struct Cache<'a> {
    folds: Mutex<Vec<Arc<Fold>>>,
    /// The latest first.
    spaces: Mutex<Vec<(SpaceKey, LazySpace<'a>)>>,
}

/// The first part of a job's space, with the bound that it gives.
pub(crate) struct Begun<'a> {
    partial: Box<PartialSpace<'a>>,
    pub(crate) work: Work,
}

/// The graph, folded for one way that pins tell its layers apart.
struct Fold {
    kinds: Vec<Kind>,
    has_stacks: bool,
    folded: Arc<Folded>,
    buffers: BufferMemo,
    /// Where the batch and the sequence lie in it.
    labels: OnceLock<[Labels; 2]>,
}

/// All that a space depends on. Only a restriction goes by the names of the axes.
#[derive(PartialEq)]
struct SpaceKey {
    axes: Vec<Axis>,
    /// The mesh, if it has a device order or there is a restriction.
    mesh: Option<Mesh>,
    kinds: Vec<Kind>,
    demands: Demands,
    roles: Vec<AxisRole>,
    settings: RoleSettings,
    ties: Vec<Option<bool>>,
}

type LazySpace<'a> = Arc<OnceLock<Result<Arc<Space<'a>>, Error>>>;

impl<'a> Cache<'a> {
    /// The place of a space, which may have been built already.
    fn place_of(&self, key: SpaceKey) -> LazySpace<'a> {
        let mut spaces = lock(&self.spaces);
        let known = spaces.iter().position(|(other, _)| *other == key);
        let entry = known.map_or_else(|| (key, Arc::default()), |position| spaces.remove(position));
        let place = Arc::clone(&entry.1);
        spaces.insert(0, entry);
        let evicted = (spaces.len() > CACHED_SPACES).then(|| spaces.pop());
        // Freeing a space takes a while, for which no other thread should wait.
        drop(spaces);
        drop(evicted);
        place
    }
}

impl<'a> Search<'a> {
    /// Builds a job's space only as far as it takes to bound its work. There is none where that would save nothing, as in
    /// inference, or where it would say little, since it knows nothing of pins. Fails if the job has no plan.
    pub(crate) fn begin(&self, job: &Job) -> Result<Option<Begun<'a>>, Error> {
        self.check_not_interrupted()?;
        if self.step_training().is_none() || self.restriction.is_some() || !job.candidate.pins.is_empty() {
            return Ok(None);
        }
        let demands = Demands::default();
        let fold = self.fold(&self.layers().kinds(self.graph, &demands), true);
        let Some(partial) = PartialSpace::new(&self.setting(job, &demands, &fold)?)? else { return Ok(None) };
        let allowed = partial.space().allowed(&job.candidate.mesh, &demands, None)?;
        let work = Work::of(partial.space(), &allowed)?;
        Ok(Some(Begun { partial: Box::new(partial), work }))
    }

    pub(crate) fn space(
        &self,
        job: &Job,
        demands: &Demands,
        begun: Option<Begun<'a>>,
    ) -> Result<Arc<Space<'a>>, Error> {
        let Candidate { mesh, roles, settings, .. } = &*job.candidate;
        let kinds = self.layers().kinds(self.graph, demands);
        let adding_options = demands.that_add_options(self.graph);
        let place = self.cache.place_of(SpaceKey {
            axes: mesh.axes().collect(),
            mesh: (self.restriction.is_some() || mesh.has_device_order()).then(|| mesh.clone()),
            kinds: kinds.clone(),
            demands: adding_options.clone(),
            roles: roles.clone(),
            settings: *settings,
            ties: job.ties.clone(),
        });
        let build = || {
            let fold = self.fold(&kinds, true);
            let setting = self.setting(job, &adding_options, &fold)?;
            let folded = begun.map_or_else(|| Space::new(&setting), |begun| begun.partial.complete(&setting))?;
            // A layer with too many options to be solved apart is left to the general solver, which bounds its tables.
            folded.map_or_else(|| self.unfolded_space(job, demands), Ok).map(Arc::new)
        };
        place.get_or_init(build).clone()
    }

    /// The space in which each layer is a block of its own.
    pub(crate) fn unfolded_space(&self, job: &Job, demands: &Demands) -> Result<Space<'a>, Error> {
        let fold = self.fold(&self.layers().kinds(self.graph, demands), false);
        let space = Space::new(&self.setting(job, &demands.that_add_options(self.graph), &fold)?)?;
        space.ok_or_else(|| Error::new("a graph with no stacks has no layer to solve apart"))
    }

    fn fold(&self, kinds: &[Kind], has_stacks: bool) -> Arc<Fold> {
        let mut folds = lock(&self.cache.folds);
        if let Some(fold) = folds.iter().find(|fold| fold.kinds == kinds && fold.has_stacks == has_stacks) {
            return Arc::clone(fold);
        }
        let ends = if self.step_training().is_some() { Ends::TRAINING } else { Ends::INFERENCE };
        let folded = Arc::new(Folded::new(self.graph, self.layers(), kinds, has_stacks.then_some(ends)));
        let fold = Arc::new(Fold {
            kinds: kinds.to_vec(),
            has_stacks,
            folded,
            buffers: BufferMemo::default(),
            labels: OnceLock::new(),
        });
        folds.push(Arc::clone(&fold));
        fold
    }

    fn setting<'s>(&'s self, job: &'s Job, demands: &'s Demands, fold: &'s Fold) -> Result<Setting<'s, 'a>, Error> {
        let candidate = &job.candidate;
        let label = |inputs: &[ValueId], dim: usize| {
            let inputs: Vec<ValueId> = inputs.iter().filter_map(|&input| fold.folded.find(input)).collect();
            Labels::new(&fold.folded.graph, &inputs, dim)
        };
        let has_roles = candidate.roles.iter().any(|&role| role != AxisRole::Free);
        let labels = has_roles
            .then(|| fold.labels.get_or_init(|| [label(&self.inputs.batch, 0), label(&self.inputs.sequence, 1)]));
        let settings = candidate.settings;
        let may_ring = self.restriction.is_none()
            && candidate.roles.contains(&AxisRole::Context)
            && settings.cp_comm != Some(ContextComm::AllToAll);
        let context = if may_ring { ContextSplit::best_for(&fold.folded.graph) } else { ContextSplit::Chunks };
        let training = self.step_training();
        Ok(Setting {
            folded: Arc::clone(&fold.folded),
            buffers: &fold.buffers,
            pricer: Pricer::new(self.cluster, &candidate.mesh, self.phases)?.training(training.is_some()),
            demands,
            roles: labels.map(|[batch, sequence]| Roles { axes: &candidate.roles, settings, context, batch, sequence }),
            ties: &job.ties,
            restriction: self.restriction.clone(),
            training,
            modes: self.modes(),
        })
    }
}
