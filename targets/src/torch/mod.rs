//! Plans that PyTorch can carry out.
//!
//! PyTorch runs a model's own Python code on each rank's shards, and can convert a value only in a hook on a module. So
//! a plan may split a `Linear` or an `Embedding` along `tp`, convert what enters or leaves one, and leave values split
//! only through code that does not mind. Every other axis splits the batch, under `fully_shard`.
//!
//! `sites` finds those places in a graph, and `rules` says what may happen at each. The search keeps to the rules, and
//! `applied` holds a finished plan to the same ones as it reads off the calls to make. `memory` says what PyTorch then holds.

mod applied;
mod calls;
mod export;
mod families;
mod helpers;
mod memory;
mod rules;
mod saved;
mod sites;
mod units;

use shardwright_base::Error;
use shardwright_ir::{Axis, Demand, Graph, Mesh, Op, Pin, Placement, ValueId};
use shardwright_search::{Candidate, TrainOptions, ZeroPin, ZeroStage};

pub use self::applied::Applied;
pub(crate) use self::applied::{Lies, Split, Styled};
pub use self::calls::Calls;
pub(crate) use self::export::module;
pub use self::memory::Footprint;
pub(crate) use self::sites::Site;
pub use self::sites::Sites;

/// What hints run into, for the errors that name them.
pub const LIMITS: &str = "PyTorch splits only Linear and Embedding modules, along `tp`, into equal numbers of \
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

/// The refusal of a model whose PyTorch modules are not known.
pub fn no_modules(name: &str) -> Error {
    Error::bad(format!("{name} is no transformers language model, so its PyTorch modules are not known"))
        .help("give the nn.Module and example inputs to `shardwright.plan` in Python")
}

/// A weight's name in PyTorch. The parts of a fused projection, such as `qkv_proj.q.weight`, are all `qkv_proj.weight` there.
pub fn weight_name(graph: &Graph, weight: ValueId) -> String {
    let name = graph.node(weight).path();
    let of_the_whole = |(reader, _): (ValueId, usize)| {
        let node = graph.node(reader);
        let (_, own) = name.strip_prefix(node.path())?.strip_prefix('.')?.split_once('.')?;
        let is_built_in = !graph.sizes().is_empty();
        (is_built_in && matches!(node.op(), Op::MatMul { .. })).then(|| format!("{}.{own}", node.path()))
    };
    graph.users(weight).next().and_then(of_the_whole).unwrap_or_else(|| name.to_owned())
}

/// Fails unless `fully_shard` can carry a ZeRO stage along the axis that it names.
pub fn check_zero_axis(zero: &ZeroStage, mesh: &Mesh) -> Result<(), Error> {
    let named = zero.on(mesh)?.axis.filter(|axis| axis.size() > 1);
    if zero.stage() > 0 && named.is_some_and(|axis| Some(axis) != Axes::of(mesh).shard()) {
        return Err(Error::bad(format!("PyTorch cannot carry --zero {zero} on the mesh {mesh}"))
            .help("`fully_shard` shards along the last axis that is not `tp`; name that one, as in --zero 3@fsdp"));
    }
    Ok(())
}

/// `fully_shard` gives all weights one ZeRO stage, so in training each stage is a candidate of its own.
pub fn at_each_zero_stage(candidate: Candidate, micro_batches: usize) -> Vec<Candidate> {
    if candidate.zero.is_some() || Axes::of(&candidate.mesh).data.is_empty() {
        return vec![candidate];
    }
    let has_several = micro_batches > 1;
    let stages = [2, 3].into_iter().chain(has_several.then_some(1)).chain([0]);
    let at = |stage| {
        let mut candidate = candidate.clone();
        candidate.zero = Some(ZeroPin::new(stage, None));
        candidate
    };
    stages.map(at).collect()
}

/// Leaves to the search the weights that a recipe would split in a way that PyTorch cannot.
pub fn relax(pins: &mut Vec<Pin>, graph: &Graph, mesh: &Mesh) {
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

/// The search does not see the optimizer's temporaries coming, so it is spared the candidates that they rule out, unless all are.
pub fn with_room_for_the_update(
    mut candidates: Vec<Candidate>,
    graph: &Graph,
    train: Option<&TrainOptions>,
    budget: u64,
) -> Vec<Candidate> {
    let trained = graph.parameters().filter(|&weight| !graph.node(weight).is_frozen());
    let elements: u64 = trained.map(|weight| graph.ty(weight).elements() as u64).sum();
    let moments = train.map_or(0, |train| train.optimizer.moments() as u64);
    // The weight, its gradient, the moments, and the root of the second.
    let bytes = elements.saturating_mul(saved::WIDE * (2 + moments + moments.min(1)));
    let has_room = |candidate: &Candidate| {
        let axes = Axes::of(&candidate.mesh);
        let shard = axes.shard().filter(|_| candidate.zero.is_some_and(|zero| zero.stage > 0));
        let ranks: usize = axes.tensor.into_iter().chain(shard).map(Axis::size).product();
        bytes / ranks as u64 <= budget
    };
    if candidates.iter().any(has_room) {
        candidates.retain(has_room);
    }
    candidates
}
