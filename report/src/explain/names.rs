//! How values and modules are named, and gathered across repeated layers.

use std::collections::HashMap;
use std::hash::Hash;

use shardwright_ir::{Axis, Graph, Mesh, NodePlan, Op, TensorType, ValueId, layer_of};
use shardwright_planner::fold::fold;

/// Items whose paths differ only in their layer's number, and whose keys are equal.
pub(crate) struct Group<K, T> {
    pub(crate) path: String,
    pub(crate) key: K,
    pub(crate) items: Vec<T>,
}

/// The groups, in the order in which each first appears.
pub(crate) fn group<'a, K: Hash + Eq + Clone, T>(
    graph: &'a Graph,
    items: impl IntoIterator<Item = (&'a str, K, T)>,
) -> Vec<Group<K, T>> {
    let (mut groups, mut places, mut rows) = (Vec::new(), HashMap::new(), Vec::new());
    for (path, key, item) in items {
        let around = layer_of(path).map_or((path, None), |(prefix, _, suffix)| (prefix, Some(suffix)));
        let place = *places.entry((around, key.clone())).or_insert(groups.len());
        if place == groups.len() {
            groups.push(Group { path: String::new(), key, items: Vec::new() });
        }
        groups[place].items.push(item);
        rows.push((path, place));
    }
    for folded in fold(rows.into_iter(), graph.values().map(|value| graph.node(value).path())) {
        groups[folded.row].path = folded.path;
    }
    groups
}

/// The module that makes a value, or owns it if it is a weight, state or input.
pub(crate) fn module_of(graph: &Graph, value: ValueId) -> &str {
    let node = graph.node(value);
    if node.op().is_source() { node.path().rsplit_once('.').map_or("", |cut| cut.0) } else { node.path() }
}

/// A path up to the end of its layer's number: `model.layers.3`.
pub(crate) fn layer_path(path: &str) -> Option<&str> {
    layer_of(path).map(|(_, _, suffix)| &path[..path.len() - suffix.len()])
}

/// A path within its layer: `mlp.up_proj`. One in no layer stays whole.
pub(crate) fn within_layer(path: &str) -> &str {
    layer_of(path).map_or(path, |(_, _, suffix)| suffix.trim_start_matches('.'))
}

/// A module's path in a table, where the root's empty one would look like a mistake.
pub(crate) fn or_root(path: &str) -> &str {
    if path.is_empty() { "(root)" } else { path }
}

/// An op's name without its attributes, so that `scale(0.5)` and `scale(2)` are one kind.
pub(crate) fn kind_of(op: &Op) -> String {
    op.to_string().chars().take_while(|c| !matches!(c, '[' | '(')).collect()
}

/// A source by its name, and any other value by its op and module.
pub(crate) fn value_name(op: &Op, path: &str) -> String {
    match path {
        _ if op.is_source() => path.to_owned(),
        "" => kind_of(op),
        _ => format!("{} in {path}", kind_of(op)),
    }
}

/// How a weight or cache is stored, with the ZeRO stage of one that is trained: `(None, tp) ZeRO 2 over dp`.
pub(crate) fn storage_text(plan: &NodePlan, ty: &TensorType, mesh: &Mesh) -> String {
    let layout = plan.stored().text(ty, mesh);
    match plan.gradient.as_ref().map(|gradient| &gradient.zero) {
        None => layout,
        Some(None) => format!("{layout} ZeRO 0"),
        Some(Some(zero)) => {
            let carries = |&axis: &Axis| zero.gather.from.is_split_on(axis) && !zero.gather.to().is_split_on(axis);
            let carriers: Vec<Axis> = mesh.axes().filter(carries).collect();
            format!("{layout} ZeRO {} over {}", zero.stage, axis_names(&carriers, mesh).join("+"))
        }
    }
}

pub(crate) fn axis_names(axes: &[Axis], mesh: &Mesh) -> Vec<String> {
    axes.iter().map(|&axis| mesh.name(axis)).collect()
}
