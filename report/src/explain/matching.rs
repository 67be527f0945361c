//! The tensors that a question is about.

use std::collections::BTreeMap;

use shardwright_base::Error;
use shardwright_ir::{Graph, Op, Pattern, ValueId};

use super::names::{Group, group, module_of, or_root};

/// The tensors that a pattern stands for, by name, with repeated layers together.
pub(super) fn matching(graph: &Graph, pattern: &Pattern) -> Result<Vec<(String, Vec<ValueId>)>, Error> {
    let is_stored = |value: &ValueId| matches!(graph.node(*value).op(), Op::Parameter | Op::State);
    let by_name = |value: ValueId| (value, graph.node(value).path());
    let mut tensors: BTreeMap<ValueId, &str> =
        graph.values().filter(is_stored).map(by_name).filter(|named| pattern.matches(named.1)).collect();
    let modules = graph.modules();
    for module in modules.iter().filter(|module| pattern.matches(&module.path)) {
        let read = module.ops.iter().flat_map(|&op| graph.node(op).operands());
        let stored: Vec<ValueId> = read.chain(&module.parameters).copied().filter(is_stored).collect();
        tensors.extend(module.outputs.last().filter(|_| stored.is_empty()).map(|&output| (output, &*module.path)));
        tensors.extend(stored.into_iter().map(by_name));
    }
    if tensors.is_empty() {
        let ends_so = |path: &str| path.ends_with(&format!(".{pattern}"));
        if modules.iter().any(|module| ends_so(&module.path)) || graph.parameters().any(|one| ends_so(by_name(one).1)) {
            let cause =
                format!("the pattern `{pattern}` matches no module or weight, since it must match a whole path");
            return Err(Error::bad(cause).help(format!("write `...{pattern}`")));
        }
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
