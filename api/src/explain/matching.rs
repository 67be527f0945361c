//! The tensors that a question is about.

use std::collections::BTreeMap;

use shardwright_ir::{Graph, Op, Pattern, ValueId};

use super::names::{Group, group, module_of, or_root};
use crate::Error;

/// A path, and before it each module that it lies in, outermost first.
fn lineage(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('.').map(|dot| &path[..dot.0]).chain([path])
}

/// The tensors that a pattern stands for, by name, with repeated layers together.
pub(super) fn matching(graph: &Graph, pattern: &Pattern) -> Result<Vec<(String, Vec<ValueId>)>, Error> {
    let mut matched: BTreeMap<&str, Vec<ValueId>> = BTreeMap::new();
    for value in graph.values().filter(|&value| *graph.node(value).op() != Op::Input) {
        let path = lineage(graph.node(value).path()).find(|path| !path.is_empty() && pattern.matches(path));
        path.into_iter().for_each(|path| matched.entry(path).or_default().push(value));
    }
    let mut tensors = BTreeMap::new();
    for (module, values) in &matched {
        // Operands too, since a tied weight bears the name of only one of its modules.
        let near = values.iter().flat_map(|value| graph.node(*value).operands().iter().chain([value]));
        let stored = near.filter(|&&value| matches!(graph.node(value).op(), Op::Parameter | Op::State));
        let stored: Vec<_> = stored.map(|&value| (value, graph.node(value).path())).collect();
        tensors.extend(values.last().filter(|_| stored.is_empty()).map(|&output| (output, *module)));
        tensors.extend(stored);
    }
    if tensors.is_empty() {
        let weight = graph.parameters().nth(graph.parameters().count() / 2);
        let module = weight.or(graph.values().next_back()).map(|value| module_of(graph, value));
        let example = module.filter(|path| !path.is_empty()).or(weight.map(|weight| graph.node(weight).path()));
        let help = example.map_or("this graph has no named modules or weights".to_owned(), |path| {
            format!("give a whole path such as `{path}`; `*` stands for one segment, and `...` for any number")
        });
        return Err(Error::bad(format!("the pattern `{pattern}` matches no module or weight")).help(help));
    }
    let keyed = tensors.into_iter().map(|(value, path)| (path, (graph.node(value).op(), graph.ty(value)), value));
    let named = |Group { path, key: (op, _), items }: Group<(&Op, _), ValueId>| {
        (if op.is_source() { path } else { format!("the output of {}", or_root(&path)) }, items)
    };
    Ok(group(graph, keyed).into_iter().map(named).collect())
}
