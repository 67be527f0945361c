//! One graph to search, and its candidates: which meshes, under which pins.

use shardwright_base::Error;
use shardwright_comm::Cluster;
use shardwright_ir::{Graph, Mesh, Pin};
use shardwright_models::{Decoder, Recipe};
use shardwright_search::{Candidate, Limits, MeshChoice, MeshFamily, Search, ZeroStage};
use shardwright_targets::{Target, torch};

use crate::hints::{BoundHints, Resolved};
use crate::pins::{base_pins, zero_stage_of};
use crate::request::Request;
use crate::task::Task;

pub(crate) enum Built {
    Model(Decoder),
    /// A graph of the user's own, with its pins.
    Own(Graph, Vec<Pin>),
}

/// One graph to search. Training has one for each number of micro-batches.
pub(crate) struct Round {
    pub(crate) built: Built,
    pub(crate) task: Task,
}

impl Round {
    pub(crate) fn graph(&self) -> &Graph {
        match &self.built {
            Built::Model(decoder) => decoder.graph(),
            Built::Own(graph, _) => graph,
        }
    }

    fn pins(&self) -> &[Pin] {
        if let Built::Own(_, pins) = &self.built { pins } else { &[] }
    }

    pub(crate) fn into_parts(self) -> (Graph, Task) {
        match self.built {
            Built::Model(decoder) => (decoder.into_graph(), self.task),
            Built::Own(graph, _) => (graph, self.task),
        }
    }
}

/// Turns the request into one round's candidates.
pub(crate) struct Planner<'a> {
    pub(crate) round: &'a Round,
    pub(crate) hints: &'a BoundHints<'a>,
    pub(crate) request: &'a Request,
}

impl<'a> Planner<'a> {
    pub(crate) fn search<'c>(&self, cluster: &'c Cluster) -> Result<Search<'c>, Error>
    where
        'a: 'c,
    {
        Ok(self.round.task.search(self.round.graph(), cluster)?.interruptible(self.request.effort.interrupt.clone()))
    }

    pub(crate) fn limits(&self) -> Limits<'static> {
        let mut limits = self.round.task.limits();
        limits.threads = self.request.effort.threads;
        limits
    }

    fn mesh_choice<'c>(&'c self, recipe: Option<Recipe>, cluster: &'c Cluster) -> MeshChoice<'c> {
        let Request { train, hints, target, .. } = self.request;
        let family = match recipe {
            Some(Recipe::Ddp | Recipe::Fsdp) => MeshFamily::DataParallel,
            Some(Recipe::Tp) => MeshFamily::TensorParallel,
            Some(_) => MeshFamily::DataOverTensor,
            None if *target == Target::Torch => MeshFamily::FixedRoles,
            None => MeshFamily::Free,
        };
        MeshChoice { cluster, family, trains: train.is_some(), zero: self.request.zero(), has_hints: !hints.is_empty() }
    }

    /// The user's mesh, or else those that suit a recipe or none.
    fn meshes(&self, recipe: Option<Recipe>) -> Result<Vec<Mesh>, Error> {
        match &self.request.mesh {
            Some(mesh) => Ok(vec![mesh.clone()]),
            None => Ok(self.mesh_choice(recipe, &self.round.task.cluster).meshes()?),
        }
    }

    fn recipe(&self, recipe: Option<Recipe>) -> Option<(&'a Decoder, Recipe)> {
        if let Built::Model(decoder) = &self.round.built { recipe.map(|recipe| (decoder, recipe)) } else { None }
    }

    /// A recipe alone, on each mesh that suits it.
    pub(crate) fn of_recipe(&self, recipe: Recipe) -> Result<Vec<Candidate>, Error> {
        let of_model = self.recipe(Some(recipe)).ok_or_else(|| Error::bad("only a model has recipes"))?;
        let zero = self.request.train.is_some().then(|| zero_stage_of(recipe));
        self.meshes(Some(recipe))?.into_iter().map(|mesh| self.by_hand(Some(of_model), zero.as_ref(), mesh)).collect()
    }

    /// A ZeRO stage alone, on each of the usual meshes.
    pub(crate) fn of_zero_stage(&self, stage: u8) -> Result<Vec<Candidate>, Error> {
        let zero = ZeroStage::new(stage);
        self.meshes(None)?.into_iter().map(|mesh| self.by_hand(None, Some(&zero), mesh)).collect()
    }

    /// A mesh under a recipe and a stage, whatever the user asked for. A graph's own pins still hold.
    fn by_hand(
        &self,
        recipe: Option<(&Decoder, Recipe)>,
        zero: Option<&ZeroStage>,
        mesh: Mesh,
    ) -> Result<Candidate, Error> {
        let mut candidate = Candidate::new(mesh);
        let base = base_pins(self.round.graph(), recipe, zero, &candidate.mesh, self.round.task.target)?;
        candidate.pins = [&base, self.round.pins()].concat();
        candidate.zero = zero.map(|zero| zero.on(&candidate.mesh)).transpose()?;
        Ok(candidate)
    }

    pub(crate) fn resolve(&self, mesh: &Mesh) -> Result<Resolved<'a>, Error> {
        let (recipe, zero) = (self.recipe(self.request.recipe), self.round.task.zero());
        self.hints.resolve(mesh, base_pins(self.round.graph(), recipe, zero, mesh, self.round.task.target)?)
    }

    /// The user's recipe and hints, on each mesh to search.
    pub(crate) fn resolved(&self, cluster: &Cluster) -> Result<Vec<Resolved<'a>>, Error> {
        if let Some(mesh) = &self.request.mesh {
            return Ok(vec![self.resolve(mesh)?]);
        }
        let meshes = self.mesh_choice(self.request.recipe, cluster).meshes_with_axes(&self.hints.axes())?;
        self.hints.check_axes_are_searched(&meshes[0])?;
        meshes.iter().map(|mesh| self.resolve(mesh)).collect()
    }

    /// `keep` picks among the hints, by their place.
    pub(crate) fn candidate(&self, resolved: &Resolved<'_>, keep: impl Fn(usize) -> bool) -> Result<Candidate, Error> {
        self.round.task.candidate(resolved.mesh(), [&resolved.pins(keep), self.round.pins()].concat())
    }

    pub(crate) fn candidates(
        &self,
        resolved: &[Resolved<'_>],
        keep: impl Fn(usize) -> bool,
    ) -> Result<Vec<Candidate>, Error> {
        let candidates =
            resolved.iter().map(|resolved| self.candidate(resolved, &keep)).collect::<Result<Vec<_>, _>>()?;
        let task = &self.round.task;
        Ok(match task.micro_batches().filter(|_| task.target == Target::Torch) {
            Some(count) => candidates.into_iter().flat_map(|one| torch::at_each_zero_stage(one, count)).collect(),
            None => candidates,
        })
    }
}
