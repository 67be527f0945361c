//! The `plan` workflow: what to search, on which meshes, and under which pins.

mod advice;
mod contest;
mod forward;
mod targeted;

use shardwright_comm::Cluster;
use shardwright_ir::{Demand, Graph, Mesh, Phase, Pin, Placement};
use shardwright_models::{Checkpoint, Decoder, Model, Recipe};
use shardwright_search::{Candidate, Limits, Search, ZeroPin, meshes};

pub(crate) use self::forward::{plan_beside, plan_forward};
use crate::hints::{Bound, Resolved};
use crate::planned::Subject;
use crate::workload::Workload;
use crate::{Error, Options, Planned, Target, TrainOptions, ZeroStage, torch};

/// Finds the fastest plan for one prefill and its decode steps, or for a training step if `options.train` is set; or
/// loads `options.plan`. A model that is no language model is planned for one forward pass. It reads no weights.
pub fn plan(model: &Model, options: &Options) -> Result<Planned, Error> {
    plan_stored(model, options, None)
}

/// As [`plan`], with the weights' types taken from a checkpoint rather than from the config.
pub(crate) fn plan_stored(model: &Model, options: &Options, checkpoint: Option<&Checkpoint>) -> Result<Planned, Error> {
    if !model.is_language_model() {
        return plan_forward(model, options, options.inputs.as_ref(), checkpoint);
    }
    targeted::plan(model, options, |model, options| plan_language(model, options, checkpoint))
}

fn plan_language(model: &Model, options: &Options, checkpoint: Option<&Checkpoint>) -> Result<Planned, Error> {
    if let Some(file) = &options.plan {
        options.check_beside(file)?;
        return file.for_model(model, checkpoint);
    }
    let cluster = options.devices()?;
    let whole = Workload::new(model, options, &cluster)?;
    let counts = options.train.as_ref().map_or(Ok(vec![1]), |train| train.counts(whole.batch, cluster.devices()))?;
    contest::run(options, &counts, |count| {
        let workload = Workload { micro_batches: whole.micro_batches.and(Some(count)), ..whole };
        let subject = subject(model.name(), Some(workload), cluster.clone(), workload.phases(), options);
        Ok(Round { built: Built::Model(workload.decoder(model, checkpoint)?), subject })
    })
}

/// Finds the fastest plan for a graph of your own, or loads `options.plan`.
///
/// A step is `phases`, or one run at the bounds if there are none. Pins name axes, so they need `options.mesh`.
/// They hold beside `options.hints`, which cannot override them.
///
/// With `options.train`, the graph is one micro-batch, its first output is that one's summed loss, and there must be no
/// `phases`. There is one micro-batch unless `accumulate` says otherwise.
pub fn plan_graph(graph: Graph, phases: &[Phase], pins: &[Pin], options: &Options) -> Result<Planned, Error> {
    let Options { batch, seq, max_new_tokens, dtype, recipe, .. } = options;
    if batch.or(*seq).or(*max_new_tokens).is_some() || dtype.is_some() || recipe.is_some() {
        return Err(Error::bad("batch, seq, max_new_tokens, dtype and recipe apply only to a model")
            .help("a graph has its own sizes and types, and takes pins in place of a recipe"));
    }
    if !options.dims.is_empty() || options.inputs.is_some() {
        return Err(Error::bad("dims and inputs apply only to a model").help("a graph has its own sizes"));
    }
    if options.target != Target::Native {
        return Err(torch::no_modules("a graph"));
    }
    if !pins.is_empty() && options.mesh.is_none() {
        return Err(Error::bad("pins need the mesh that they were made for").help("set `options.mesh`"));
    }
    if let Some(file) = &options.plan {
        options.check_beside(file)?;
        return file.for_graph(graph);
    }
    let count = options.train.as_ref().and_then(|train| train.accumulate).unwrap_or(1);
    let phases = match (&options.train, phases) {
        (Some(_), []) => vec![Phase::new(crate::workload::MICRO_BATCH, Vec::new(), count)],
        (Some(_), _) => {
            return Err(Error::bad("training conflicts with phases").help("give none, and set `accumulate`"));
        }
        (None, []) => one_run(),
        (None, _) => phases.to_vec(),
    };
    let subject = subject("graph", None, options.devices()?, phases, options);
    contest::run(options, &[count], |_| {
        Ok(Round { built: Built::Own(graph.clone(), pins.to_vec()), subject: subject.clone() })
    })
}

fn one_run() -> Vec<Phase> {
    vec![Phase::new("run", Vec::new(), 1)]
}

fn subject(name: &str, workload: Option<Workload>, cluster: Cluster, phases: Vec<Phase>, options: &Options) -> Subject {
    let (memory, param_memory) = (options.memory.unwrap_or(cluster.memory()), options.param_memory);
    let train = options.train.clone().map(|train| TrainOptions { zero: stage_of(options.recipe, train.zero), ..train });
    let (name, target) = (name.to_owned(), options.target);
    Subject { name, workload, forward: None, cluster, phases, memory, param_memory, train, target, description: None }
}

/// A recipe has a stage of its own, unless one is asked for.
fn stage_of(recipe: Option<Recipe>, asked: Option<ZeroStage>) -> Option<ZeroStage> {
    asked.or(recipe.map(|recipe| ZeroStage::new(if is_fully_sharded(recipe) { 3 } else { 0 })))
}

fn is_fully_sharded(recipe: Recipe) -> bool {
    matches!(recipe, Recipe::Fsdp | Recipe::FsdpTp)
}

/// The pins that hints may override: a recipe's, and those that make ZeRO's axis one of data parallelism.
pub(crate) fn base_pins(
    graph: &Graph,
    recipe: Option<(&Decoder, Recipe)>,
    zero: Option<&ZeroStage>,
    mesh: &Mesh,
    target: Target,
) -> Result<Vec<Pin>, Error> {
    let mut pins = recipe.map(|(decoder, recipe)| decoder.pins(recipe, mesh)).transpose()?.unwrap_or_default();
    if target == Target::Torch {
        torch::relax(&mut pins, graph, mesh);
    }
    let Some((zero, ZeroPin { stage, axis, .. })) =
        zero.map(|zero| zero.on(mesh).map(|pin| (zero, pin))).transpose()?
    else {
        return Ok(pins);
    };
    if let Some((_, recipe)) = recipe.filter(|recipe| is_fully_sharded(recipe.1) && stage != 3) {
        let other = if recipe == Recipe::Fsdp { "--recipe ddp" } else { "--recipe tp and a --mesh with dp and tp" };
        let cause = format!("--zero {zero} conflicts with the recipe {recipe}, which is stage 3");
        return Err(Error::bad(cause).help(format!("drop --zero, or use {other}")));
    }
    if stage == 3 {
        // What a recipe reads whole is now stored split.
        let is_carrier = |along| axis.is_none_or(|axis| axis == along);
        pins.retain(|pin| !matches!(pin.demand, Demand::Held(along, Placement::Replicate) if is_carrier(along)));
    }
    if let Some(axis) = axis.filter(|_| recipe.is_none()) {
        pins.extend(graph.parameters().map(|weight| Pin::new(weight, Demand::Read(axis, Placement::Replicate))));
        // A weight with several users could otherwise be stored split, and gathered by each of them.
        let whole = graph.parameters().filter(|&weight| stage < 3 && graph.users(weight).count() > 1);
        pins.extend(whole.map(|weight| Pin::new(weight, Demand::Held(axis, Placement::Replicate))));
    }
    Ok(pins)
}

enum Built {
    Model(Decoder),
    /// A graph of the user's own, with its pins.
    Own(Graph, Vec<Pin>),
}

/// One graph to search. Training has one for each number of micro-batches.
struct Round {
    built: Built,
    subject: Subject,
}

impl Round {
    fn graph(&self) -> &Graph {
        match &self.built {
            Built::Model(decoder) => decoder.graph(),
            Built::Own(graph, _) => graph,
        }
    }

    fn pins(&self) -> &[Pin] {
        if let Built::Own(_, pins) = &self.built { pins } else { &[] }
    }

    fn into_parts(self) -> (Graph, Subject) {
        match self.built {
            Built::Model(decoder) => (decoder.into_graph(), self.subject),
            Built::Own(graph, _) => (graph, self.subject),
        }
    }
}

struct Planner<'a> {
    round: &'a Round,
    hints: &'a Bound<'a>,
    options: &'a Options,
}

impl<'a> Planner<'a> {
    fn search<'c>(&self, cluster: &'c Cluster) -> Result<Search<'c>, Error>
    where
        'a: 'c,
    {
        Ok(self.round.subject.search(self.round.graph(), cluster)?.interruptible(self.options.interrupt.clone()))
    }

    fn limits(&self) -> Limits<'static> {
        let mut limits = Limits::default();
        (limits.memory, limits.param_memory) = (Some(self.round.subject.memory), self.round.subject.param_memory);
        limits.threads = self.options.threads;
        limits
    }

    fn meshes(&self, recipe: Option<Recipe>, cluster: &Cluster) -> Result<Vec<Mesh>, Error> {
        let flat = |name: &str| Mesh::new([(name, cluster.devices())]);
        Ok(match (&self.options.mesh, recipe) {
            (Some(mesh), _) => vec![mesh.clone()],
            (None, Some(Recipe::Ddp | Recipe::Fsdp)) => vec![flat("dp")?],
            (None, Some(Recipe::Tp)) => vec![flat("tp")?],
            (None, Some(_)) => two_axes(cluster)?,
            (None, None) if self.options.target == Target::Torch => torch::meshes(cluster, self.options)?,
            (None, None) => {
                let mut meshes = meshes(cluster);
                // In training one axis is nearly always data parallel. Styles need it under its other name.
                if self.options.train.is_some() && (self.options.hints.is_empty() || self.options.zero().is_some()) {
                    meshes[0] = flat(self.options.zero().and_then(|zero| zero.axis.as_deref()).unwrap_or("dp"))?;
                    meshes.retain(|mesh| {
                        self.options.zero().is_none_or(|zero| zero.on(mesh).is_ok() || mesh.axes().len() == 1)
                    });
                }
                meshes
            }
        })
    }

    fn recipe(&self, recipe: Option<Recipe>) -> Option<(&'a Decoder, Recipe)> {
        if let Built::Model(decoder) = &self.round.built { recipe.map(|recipe| (decoder, recipe)) } else { None }
    }

    /// A recipe alone, on each mesh that suits it.
    fn of_recipe(&self, recipe: Recipe, cluster: &Cluster) -> Result<Vec<Candidate>, Error> {
        let of_model = self.recipe(Some(recipe)).ok_or_else(|| Error::bad("only a model has recipes"))?;
        let zero = self.options.train.as_ref().and_then(|_| stage_of(Some(recipe), None));
        self.meshes(Some(recipe), cluster)?
            .into_iter()
            .map(|mesh| self.by_hand(Some(of_model), zero.as_ref(), mesh))
            .collect()
    }

    /// A mesh under a recipe and a stage, whatever the user asked for. A graph's own pins still hold.
    fn by_hand(
        &self,
        recipe: Option<(&Decoder, Recipe)>,
        zero: Option<&ZeroStage>,
        mesh: Mesh,
    ) -> Result<Candidate, Error> {
        let mut candidate = Candidate::new(mesh);
        let base = base_pins(self.round.graph(), recipe, zero, &candidate.mesh, self.round.subject.target)?;
        candidate.pins = [&base, self.round.pins()].concat();
        candidate.zero = zero.map(|zero| zero.on(&candidate.mesh)).transpose()?;
        Ok(candidate)
    }

    fn resolve(&self, mesh: &Mesh) -> Result<Resolved<'a>, Error> {
        let (recipe, zero) = (self.recipe(self.options.recipe), self.round.subject.zero());
        self.hints.resolve(mesh, base_pins(self.round.graph(), recipe, zero, mesh, self.round.subject.target)?)
    }

    /// The user's recipe and hints, on each mesh to search.
    fn resolved(&self, cluster: &Cluster) -> Result<Vec<Resolved<'a>>, Error> {
        let mut meshes = self.meshes(self.options.recipe, cluster)?;
        if self.options.mesh.is_none() {
            meshes = self.hints.meshes(meshes, self.options.recipe.is_some(), cluster)?;
        }
        meshes.iter().map(|mesh| self.resolve(mesh)).collect()
    }

    /// `keep` picks among the hints, by their place.
    fn candidate(&self, resolved: &Resolved<'_>, keep: impl Fn(usize) -> bool) -> Result<Candidate, Error> {
        self.round.subject.candidate(resolved.mesh(), [&resolved.pins(keep), self.round.pins()].concat())
    }

    fn candidates(&self, resolved: &[Resolved<'_>], keep: impl Fn(usize) -> bool) -> Result<Vec<Candidate>, Error> {
        let candidates =
            resolved.iter().map(|resolved| self.candidate(resolved, &keep)).collect::<Result<Vec<_>, _>>()?;
        if self.round.subject.target == Target::Native {
            return Ok(candidates);
        }
        Ok(candidates.into_iter().flat_map(|one| torch::at_each_stage(one, &self.round.subject)).collect())
    }
}

/// The meshes for FSDP over tensor parallelism, in which `tp` stays within a node as it does by hand.
fn two_axes(cluster: &Cluster) -> Result<Vec<Mesh>, Error> {
    let devices = cluster.devices();
    let minors = (2..devices.min(cluster.devices_per_node() + 1)).rev().filter(|&minor| devices.is_multiple_of(minor));
    let meshes =
        minors.map(|minor| Mesh::new([("dp", devices / minor), ("tp", minor)])).collect::<Result<Vec<_>, _>>()?;
    if meshes.is_empty() {
        let cause = format!("fsdp+tp needs two mesh axes, and {cluster} cannot be arranged so");
        return Err(Error::bad(cause).help("use --recipe tp or fsdp, or give a --mesh"));
    }
    Ok(meshes)
}
