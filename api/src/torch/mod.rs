//! Plans that PyTorch can carry out.
//!
//! PyTorch runs a model's own Python code on each rank's shards, and can convert a value only in a hook on a module. So
//! a plan may split a `Linear` or an `Embedding` along `tp`, convert what enters or leaves one, and leave values split
//! only through code that does not mind. Every other axis splits the batch, under `fully_shard`.
//!
//! `sites` finds those places in a graph, and `rules` says what may happen at each. The search keeps to the rules, and
//! `applied` holds a finished plan to the same ones as it reads off the calls to make.

mod applied;
mod calls;
mod rules;
mod sites;
mod units;

use shardwright_comm::Cluster;
use shardwright_ir::{Axis, Demand, Graph, Mesh, Op, Pin, Placement};
use shardwright_models::Model;
use shardwright_search::{Candidate, ZeroPin};

pub(crate) use self::applied::{Applied, Lies, Split, Styled};
pub(crate) use self::calls::Calls;
pub(crate) use self::sites::{Site, Sites};
use crate::planned::Subject;
use crate::{Error, Options};

/// What hints run into, for the errors that name them.
pub(crate) const LIMITS: &str = "PyTorch splits only Linear and Embedding modules, along `tp`, into equal numbers of \
    whole heads. Where what follows needs a whole tensor, write colwise(output=R). --target native has no such limits";

/// The roles of a mesh's axes of more than one position.
#[derive(Clone, Debug)]
pub(crate) struct Axes {
    pub(crate) tensor: Option<Axis>,
    /// Weights are sharded along the last, and replicated along the one before.
    pub(crate) data: Vec<Axis>,
}

impl Axes {
    pub(crate) fn of(mesh: &Mesh) -> Self {
        let (tensor, data): (Vec<Axis>, _) =
            mesh.axes().filter(|axis| axis.size() > 1).partition(|&axis| mesh.name(axis) == "tp");
        Self { tensor: tensor.first().copied(), data }
    }

    pub(crate) fn shard(&self) -> Option<Axis> {
        self.data.last().copied()
    }

    pub(crate) fn replicas(&self) -> usize {
        self.data.iter().map(|axis| axis.size()).product()
    }
}

/// Fails unless the model is one whose PyTorch modules are known.
pub(crate) fn check_model(model: &Model) -> Result<(), Error> {
    if model.is_language_model() || model.is_traced() { Ok(()) } else { Err(no_modules(model.name())) }
}

pub(crate) fn no_modules(name: &str) -> Error {
    Error::bad(format!("{name} is no transformers language model, so its PyTorch modules are not known"))
        .help("give the nn.Module and example inputs to `shardwright.plan` in Python")
}

pub(crate) fn check_options(options: &Options) -> Result<(), Error> {
    if let Some((zero, mesh)) = options.zero().zip(options.mesh.as_ref()) {
        let (axes, named) = (Axes::of(mesh), zero.on(mesh)?.axis.filter(|axis| axis.size() > 1));
        if zero.stage > 0 && named.is_some_and(|axis| Some(axis) != axes.shard()) {
            return Err(Error::bad(format!("PyTorch cannot carry --zero {zero} on the mesh {mesh}")).help(
                "`fully_shard` shards along the last axis that is not `tp`; name that one, as in --zero 3@fsdp",
            ));
        }
    }
    Ok(())
}

/// The meshes to search. The axes have fixed roles, so a mesh and its mirror image differ.
pub(crate) fn meshes(cluster: &Cluster, options: &Options) -> Result<Vec<Mesh>, Error> {
    let (trains, zero) = (options.train.is_some(), options.zero());
    let (devices, node) = (cluster.devices(), cluster.devices_per_node());
    let mut meshes = shardwright_search::meshes(cluster);
    if devices > 1 {
        meshes.insert(
            usize::from(!trains),
            Mesh::new([(zero.and_then(|zero| zero.axis.as_deref()).unwrap_or("dp"), devices)])?,
        );
    }
    for minor in (2..devices).filter(|&minor| devices <= node && devices.is_multiple_of(minor)) {
        let mesh = Mesh::new([("dp", devices / minor), ("tp", minor)])?;
        meshes.extend((!meshes.contains(&mesh)).then_some(mesh));
    }
    if trains && node > 1 && devices > node && devices.is_multiple_of(node) {
        meshes.push(Mesh::new([("rep", devices / node), ("dp", node)])?);
    }
    // A stage needs a data axis to carry it.
    let carries =
        |mesh: &Mesh| zero.is_none_or(|zero| zero.on(mesh).is_ok_and(|pin| pin.axis.is_some() || pin.stage == 0));
    meshes.retain(|mesh| devices == 1 || carries(mesh));
    Ok(meshes)
}

/// `fully_shard` gives all weights one ZeRO stage, so each stage is a candidate of its own.
pub(crate) fn at_each_stage(candidate: Candidate, subject: &Subject) -> Vec<Candidate> {
    if subject.train.is_none() || candidate.zero.is_some() || Axes::of(&candidate.mesh).data.is_empty() {
        return vec![candidate];
    }
    let has_several = subject.phases.iter().any(|phase| phase.repeats > 1);
    let stages = [2, 3].into_iter().chain(has_several.then_some(1)).chain([0]);
    let at = |stage| {
        let mut candidate = candidate.clone();
        candidate.zero = Some(ZeroPin::new(stage, None));
        candidate
    };
    stages.map(at).collect()
}

/// Leaves to the search the weights that a recipe would split in a way that PyTorch cannot.
pub(crate) fn relax(pins: &mut Vec<Pin>, graph: &Graph, mesh: &Mesh) {
    let sites = sites::find(graph);
    pins.retain(|pin| {
        let (Demand::Held(axis, placement) | Demand::Read(axis, placement)) = pin.demand else { return true };
        if *graph.node(pin.value).op() != Op::Parameter || mesh.name(axis) != "tp" {
            return true;
        }
        match placement {
            Placement::Split(dim) => {
                graph.ty(pin.value).factors(dim)[0].is_multiple_of(axis.size())
                    && graph.users(pin.value).all(|(user, _)| sites[user.index()].splits_weights())
            }
            other => other == Placement::Replicate,
        }
    });
}
