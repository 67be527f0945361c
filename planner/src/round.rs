//! One graph to search, and its candidates: which meshes, under which pins.

use shardwright_base::Error;
use shardwright_comm::Cluster;
use shardwright_ir::{Graph, Mesh, Op, Pin};
use shardwright_models::{Decoder, Recipe};
use shardwright_search::{Candidate, Limits, RoleSettings, Search, data_degree};
use shardwright_targets::{Target, torch};

use crate::hints::{BoundHints, Resolved};
use crate::meshes::Freedom;
use crate::pins::{base_pins, zero_stage_of};
use crate::request::Request;
use crate::task::Task;

enum Built {
    Model(Decoder),
    /// A graph of the user's own, with its pins.
    Own(Graph, Vec<Pin>),
}

/// One graph to search. Training has one for each number of micro-batches.
pub(crate) struct Round {
    built: Built,
    pub(crate) task: Task,
}

impl Round {
    pub(crate) fn of_model(decoder: Decoder, task: Task) -> Self {
        Self { task: task.labelled_by(&decoder), built: Built::Model(decoder) }
    }

    pub(crate) fn of_graph(graph: Graph, pins: Vec<Pin>, task: Task) -> Self {
        Self { built: Built::Own(graph, pins), task }
    }

    pub(crate) fn graph(&self) -> &Graph {
        match &self.built {
            Built::Model(decoder) => decoder.graph(),
            Built::Own(graph, _) => graph,
        }
    }

    /// The experts of a routed layer, if the graph has one.
    pub(crate) fn experts(&self) -> Option<usize> {
        let graph = self.graph();
        let gates = graph.values().find(|&value| matches!(graph.node(value).op(), Op::Route(_)))?;
        graph.ty(gates).shape(&[]).last().copied()
    }

    pub(crate) fn pins(&self) -> &[Pin] {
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
    /// Whether no round has fewer micro-batches.
    pub(crate) is_first_round: bool,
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

    fn recipe(&self, recipe: Option<Recipe>) -> Option<(&'a Decoder, Recipe)> {
        if let Built::Model(decoder) = &self.round.built { recipe.map(|recipe| (decoder, recipe)) } else { None }
    }

    /// A recipe alone, on each mesh that suits it. A graph's own pins still hold, and so does the size of a micro-batch.
    pub(crate) fn of_recipe(&self, recipe: Recipe) -> Result<Vec<Candidate>, Error> {
        let of_model = self.recipe(Some(recipe)).ok_or_else(|| Error::bad("only a model has recipes"))?;
        // The recipe that the user follows is priced at the user's own stage.
        let own_stage = self.round.task.zero().filter(|_| self.request.recipe == Some(recipe)).cloned();
        let zero = self.request.train.is_some().then(|| own_stage.unwrap_or(zero_stage_of(recipe)));
        let mut candidates = Vec::new();
        for mesh in self.recipe_meshes(recipe)? {
            let micro_batch = self.request.micro_batch().map(|sequences| sequences.saturating_mul(data_degree(&mesh)));
            if micro_batch.is_some() && micro_batch != self.round.task.workload.batch_of_one_run() {
                continue;
            }
            let mut candidate = Candidate::new(mesh);
            let mesh = &candidate.mesh;
            candidate.pins =
                base_pins(self.round.graph(), Some(of_model), zero.as_ref(), mesh, self.round.task.target)?;
            candidate.zero = zero.as_ref().map(|zero| zero.on(mesh)).transpose()?;
            candidate.roles = self.recipe_roles(recipe, mesh);
            candidates.push(candidate);
        }
        Ok(candidates)
    }

    pub(crate) fn resolve(&self, mesh: &Mesh) -> Result<Resolved<'a>, Error> {
        let recipe = self.recipe(self.request.recipe);
        let task = &self.round.task;
        self.hints.resolve(mesh, base_pins(self.round.graph(), recipe, task.zero(), mesh, task.target)?)
    }

    /// The user's recipe and hints, on each mesh to search.
    pub(crate) fn resolved(&self, cluster: &Cluster, freedom: Freedom) -> Result<Vec<Resolved<'a>>, Error> {
        let meshes = self.requested_meshes(cluster, freedom)?;
        if let Some(first) = meshes.first().filter(|_| self.request.mesh.is_none()) {
            self.hints.check_axes_are_searched(first)?;
        }
        meshes.iter().map(|mesh| self.resolve(mesh)).collect()
    }

    /// What the user has fixed about the roles. An axis `ep` of the mesh fixes that degree too.
    pub(crate) fn settings_on(&self, mesh: &Mesh) -> RoleSettings {
        let settings = self.request.degrees.settings;
        let by_mesh = mesh.axis("ep").ok().filter(|_| self.round.experts().is_some()).map(|axis| axis.size());
        RoleSettings { ep: settings.ep.or(by_mesh), ..settings }
    }

    /// `keep` picks among the hints, by their place.
    pub(crate) fn candidate(
        &self,
        resolved: &Resolved<'_>,
        freedom: Freedom,
        keep: impl Fn(usize) -> bool,
    ) -> Result<Candidate, Error> {
        let mut candidate =
            self.round.task.candidate(resolved.mesh(), [&resolved.pins(keep), self.round.pins()].concat())?;
        candidate.roles = self.requested_roles(resolved.mesh(), freedom);
        candidate.settings = self.settings_on(resolved.mesh());
        Ok(candidate)
    }

    pub(crate) fn candidates(
        &self,
        resolved: &[Resolved<'_>],
        freedom: Freedom,
        keep: impl Fn(usize) -> bool,
    ) -> Result<Vec<Candidate>, Error> {
        let candidates = resolved.iter().map(|resolved| self.candidate(resolved, freedom, &keep));
        let candidates = candidates.collect::<Result<Vec<_>, _>>()?;
        let task = &self.round.task;
        let Some(count) = task.micro_batches().filter(|_| task.target == Target::Torch) else { return Ok(candidates) };
        let candidates = candidates.into_iter().flat_map(|one| torch::at_each_zero_stage(one, count));
        Ok(torch::with_room_for_the_update(candidates.collect(), self.round.graph(), task.train.as_ref(), task.memory))
    }

    /// What the user has asked for, with every hint.
    pub(crate) fn requested(&self, cluster: &Cluster, freedom: Freedom) -> Result<Vec<Candidate>, Error> {
        self.candidates(&self.resolved(cluster, freedom)?, freedom, |_| true)
    }
}
