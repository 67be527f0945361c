//! The modules that `fully_shard` wraps. Each gathers its weights, and reduces their gradients, in one call.

use std::collections::BTreeSet;

use shardwright_ir::{Plan, ValueId};
use shardwright_search::Restriction;

use super::sites::layer;
use super::{Axes, Sites};

pub(crate) struct Unit<'a> {
    /// The root's is empty.
    pub(crate) path: &'a str,
    /// Whether it frees its gathered weights after the forward pass.
    pub(crate) reshards: bool,
    /// The bytes of those weights, and of those among them that are trained.
    pub(super) bytes: u64,
    pub(super) trained_bytes: u64,
    pub(super) weights: Vec<ValueId>,
}

#[derive(Default)]
pub(crate) struct Units<'a> {
    /// Those with any weights, in the order that they run. In inference there may be none.
    pub(crate) list: Vec<Unit<'a>>,
    /// The ZeRO stage that they carry. In inference it is 3.
    pub(crate) stage: u8,
    /// In inference, the weights that stay whole.
    pub(crate) whole: Vec<ValueId>,
}

/// A weight that `fully_shard` cannot keep as the plan says, and why.
pub(super) struct Refusal(pub(super) ValueId, pub(super) &'static str);

impl<'a> Units<'a> {
    pub(super) fn new(sites: &Sites<'a>, plan: &Plan) -> Result<Self, Refusal> {
        let graph = sites.graph;
        let flow = sites.flow.as_ref();
        let axes = Axes::of(plan.mesh());
        let mut units = Self { stage: if flow.is_some() { stage(sites, plan, &axes)? } else { 3 }, ..Self::default() };
        let sharing = sharing(sites);
        for weight in graph.parameters() {
            let node = graph.node(weight);
            let Some((reader, port)) = graph.users(weight).next() else { continue };
            if flow.is_none() && !axes.shard().is_some_and(|axis| plan.node(weight).stored().is_split_on(axis)) {
                units.whole.push(weight);
                continue;
            }
            if node.ty().dims() == 0 {
                return Err(Refusal(weight, "`fully_shard` takes no scalar weight; give it the shape (1,)"));
            }
            let path = Some(owner(sites, weight)).filter(|path| !sharing.contains(path)).unwrap_or_default();
            let is_last = |flow: &shardwright_passes::Flow<'_>| flow.block_of(reader) + 1 == flow.blocks();
            // With nothing to gather, a unit still copies its weights. Freeing that copy costs no collective.
            let is_free = units.stage == 0;
            let reshards = flow.is_none_or(|flow| (units.stage == 3 || is_free) && !path.is_empty() && !is_last(flow));
            let position = units.list.iter().rposition(|unit| unit.path == path).unwrap_or(units.list.len());
            if position == units.list.len() {
                units.list.push(Unit { path, reshards, bytes: 0, trained_bytes: 0, weights: Vec::new() });
            }
            let unit = &mut units.list[position];
            let bytes = plan.node(reader).operands[port].to().local_bytes(node.ty(), &[]);
            unit.bytes += bytes;
            unit.trained_bytes += if flow.is_some_and(|flow| flow.flows(weight)) { bytes } else { 0 };
            unit.weights.push(weight);
        }
        Ok(units)
    }
}

/// The modules that hold or read a weight of the root's. `fully_shard` does not look inside a unit, so they are none.
fn sharing<'a>(sites: &Sites<'a>) -> BTreeSet<&'a str> {
    let graph = sites.graph;
    let at_root = graph.parameters().filter(|&weight| owner(sites, weight).is_empty());
    let places = at_root.flat_map(|weight| graph.users(weight).map(|(user, _)| user).chain([weight]));
    let with_parents = |path: &'a str| path.match_indices('.').map(|(end, _)| &path[..end]).chain([path]);
    places.map(|value| graph.node(value).path()).flat_map(with_parents).collect()
}

/// The layer that has a weight to itself, or else such a Linear or Embedding, or else the root.
fn owner<'a>(sites: &Sites<'a>, weight: ValueId) -> &'a str {
    let graph = sites.graph;
    let (name, mut users) = (graph.node(weight).path(), graph.users(weight).map(|(user, _)| user));
    if let Some(own) = layer(name).filter(|own| sites.layers.contains(own)) {
        return if users.all(|user| layer(graph.node(user).path()) == Some(own)) { own } else { "" };
    }
    let module = name.rsplit_once('.').map_or("", |(module, _)| module);
    if users.all(|user| sites.site(user).splits_weights() && graph.node(user).path() == module) { module } else { "" }
}

/// The one stage of all weights that are large enough to have any.
fn stage(sites: &Sites<'_>, plan: &Plan, axes: &Axes) -> Result<u8, Refusal> {
    let graph = sites.graph;
    let mut stage = None;
    for weight in graph.parameters() {
        let Some(gradient) = &plan.node(weight).gradient else { continue };
        let (state, read) = (gradient.result.to(), gradient.result.from.resolved());
        sites.may_hold(weight, state, axes).map_err(|why| Refusal(weight, why))?;
        if !sites.shards(&read, state, plan.mesh()) {
            return Err(Refusal(weight, "`fully_shard` cannot shard along `tp`"));
        }
        let own = gradient.zero.as_ref().map_or(0, |zero| zero.stage);
        let is_large = read.local_shape(graph.ty(weight), &[]).first().is_some_and(|&rows| rows > 1);
        if is_large && *stage.get_or_insert(own) != own {
            return Err(Refusal(weight, "all weights must have one ZeRO stage"));
        }
    }
    Ok(stage.unwrap_or(0))
}
