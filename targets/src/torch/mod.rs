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
mod export;
mod helpers;
mod rules;
mod sites;
mod units;

use shardwright_base::Error;
use shardwright_ir::{Axis, Demand, Graph, Mesh, Op, Pin, Placement};
use shardwright_search::{Candidate, ZeroPin, ZeroStage};

pub use self::applied::Applied;
pub(crate) use self::applied::{Lies, Split, Styled};
pub use self::calls::Calls;
pub(crate) use self::export::module;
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
