//! The modules that `fully_shard` wraps. Each gathers its weights, and reduces their gradients, in one call.

use std::collections::BTreeSet;

use shardwright_base::Error;
use shardwright_ir::ValueId;
use shardwright_search::Restriction;

use super::Applied;
use super::sites::layer;

pub(crate) struct Unit<'a> {
    /// The root's is empty.
    pub(crate) path: &'a str,
    /// Whether it frees its gathered weights after the forward pass.
    pub(crate) reshards: bool,
    /// The bytes of those weights.
    pub(super) bytes: u64,
}

#[derive(Default)]
pub(crate) struct Units<'a> {
    /// Those with any weights, in the order that they run. In inference there may be none.
    pub(crate) list: Vec<Unit<'a>>,
    /// The ZeRO stage that they carry. In inference it is 3.
    pub(crate) stage: u8,
    /// In inference, the weights that stay whole.
    pub(crate) whole: Vec<&'a str>,
}

impl<'a> Units<'a> {
    pub(super) fn new(applied: &Applied<'a>) -> Result<Self, Error> {
        let (graph, flow) = (applied.planned.graph, applied.sites.flow.as_ref());
        let mut units = Self { stage: if flow.is_some() { stage(applied)? } else { 3 }, ..Self::default() };
        let sharing = sharing(applied);
        for weight in graph.parameters() {
            let (node, own) = (graph.node(weight), applied.node(weight));
            let Some((reader, port)) = graph.users(weight).next() else { continue };
            if flow.is_none() && !applied.axes.shard().is_some_and(|axis| own.stored().is_split_on(axis)) {
                units.whole.push(node.path());
                continue;
            }
            if node.ty().dims() == 0 {
                return Err(applied.refusal(weight, "`fully_shard` takes no scalar weight; give it the shape (1,)"));
            }
            let path = Some(owner(applied, weight)).filter(|path| !sharing.contains(path)).unwrap_or_default();
            let is_last = |flow: &shardwright_passes::Flow<'_>| flow.block_of(reader) + 1 == flow.blocks();
            // With nothing to gather, a unit still copies its weights. Freeing that copy costs no collective.
            let is_free = units.stage == 0;
            let reshards = flow.is_none_or(|flow| (units.stage == 3 || is_free) && !path.is_empty() && !is_last(flow));
            let bytes = applied.node(reader).operands[port].to().local_bytes(node.ty(), &[]);
            match units.list.iter_mut().rfind(|unit| unit.path == path) {
                Some(unit) => unit.bytes += bytes,
                None => units.list.push(Unit { path, reshards, bytes }),
            }
        }
        Ok(units)
    }
}

/// The modules that hold or read a weight of the root's. `fully_shard` does not look inside a unit, so they are none.
fn sharing<'a>(applied: &Applied<'a>) -> BTreeSet<&'a str> {
    let graph = applied.planned.graph;
    let at_root = graph.parameters().filter(|&weight| owner(applied, weight).is_empty());
    let places = at_root.flat_map(|weight| graph.users(weight).map(|(user, _)| user).chain([weight]));
    let with_parents = |path: &'a str| path.match_indices('.').map(|(end, _)| &path[..end]).chain([path]);
    places.map(|value| graph.node(value).path()).flat_map(with_parents).collect()
}

/// The layer that has a weight to itself, or else such a Linear or Embedding, or else the root.
fn owner<'a>(applied: &Applied<'a>, weight: ValueId) -> &'a str {
    let (graph, sites) = (applied.planned.graph, &applied.sites);
    let (name, mut users) = (graph.node(weight).path(), graph.users(weight).map(|(user, _)| user));
    if let Some(own) = layer(name).filter(|own| sites.layers.contains(own)) {
        return if users.all(|user| layer(graph.node(user).path()) == Some(own)) { own } else { "" };
    }
    let module = name.rsplit_once('.').map_or("", |(module, _)| module);
    if users.all(|user| sites.site(user).splits_weights() && graph.node(user).path() == module) { module } else { "" }
}

/// The one stage of all weights that are large enough to have any.
fn stage(applied: &Applied<'_>) -> Result<u8, Error> {
    let (graph, mut stage) = (applied.planned.graph, None);
    for weight in graph.parameters() {
        let Some(gradient) = &applied.node(weight).gradient else { continue };
        let (state, read) = (gradient.result.to(), gradient.result.from.resolved());
        applied.sites.may_hold(weight, state, &applied.axes).map_err(|why| applied.refusal(weight, why))?;
        if !applied.sites.shards(&read, state, applied.planned.program.mesh()) {
            return Err(applied.refusal(weight, "`fully_shard` cannot shard along `tp`"));
        }
        let own = gradient.zero.as_ref().map_or(0, |zero| zero.stage);
        let is_large = read.local_shape(graph.ty(weight), &[]).first().is_some_and(|&rows| rows > 1);
        if is_large && *stage.get_or_insert(own) != own {
            return Err(applied.refusal(weight, "all weights must have one ZeRO stage"));
        }
    }
    Ok(stage.unwrap_or(0))
}
