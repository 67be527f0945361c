//! A plan as a JAX mesh and `PartitionSpec` rules. They fix the layouts, and XLA derives the collectives.

use std::collections::BTreeMap;

use shardwright_base::Error;
use shardwright_ir::{Layout, Op, Recompute, ValueId, layer_of};

use crate::PlanView;
use crate::python::{MATCHES, Patterns, literal, literals, purpose, tuple};

const HEAD: &str = r#""""A Shardwright plan as a JAX mesh and PartitionSpec rules.

Names and dims are those of the PyTorch checkpoint, in which a linear layer's weight is [out, in].

    mesh = make_mesh()
    params = jax.device_put(params, shardings(mesh, params))
    x = jax.lax.with_sharding_constraint(x, sharding(mesh, "lm_head", MODULE_INPUTS))
"""

from fnmatch import fnmatchcase

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
"#;

const FUNCTIONS: &str = r#"def make_mesh(devices=None):
    devices = np.array(jax.devices() if devices is None else devices)
    ranks = np.prod(list(MESH.values()))
    if devices.size != ranks:
        raise ValueError(f"the plan is for {ranks} devices, and there are {devices.size}")
    ordered = devices.ravel()[DEVICE_ORDER or slice(None)]
    return Mesh(ordered.reshape(tuple(MESH.values())), tuple(MESH))


def sharding(mesh, name, rules=PARAMETERS):
    for pattern, spec in rules.items():
        if _matches(name, pattern):
            return NamedSharding(mesh, spec)
    raise KeyError(f"the plan has no rule for {name!r}")


def shardings(mesh, tree, rules=PARAMETERS):
    """A sharding for each leaf of a tree, whose keys joined by dots are its name."""

    def of_leaf(path, _):
        return sharding(mesh, jax.tree_util.keystr(path, simple=True, separator="."), rules)

    return jax.tree_util.tree_map_with_path(of_leaf, tree)
"#;

type Rules<'a> = Vec<(&'a str, String)>;

pub(crate) fn module(planned: &PlanView<'_>) -> Result<String, Error> {
    let (graph, nodes, mesh) = (planned.graph, &planned.plan.stages[0].nodes, planned.program.mesh());
    let [mut weights, mut optimizer, mut caches, mut inputs] = [(); 4].map(|()| Rules::new());
    let mut reads: BTreeMap<&str, Vec<(ValueId, String)>> = BTreeMap::new();
    for (value, own) in graph.values().zip(nodes) {
        let node = graph.node(value);
        let entry = |layout: &Layout| Ok::<_, Error>((node.path(), spec(planned, value, layout)?));
        let is_weight = |&operand: &ValueId| *graph.node(operand).op() == Op::Parameter;
        match node.op() {
            Op::Parameter => {
                weights.push(entry(own.stored())?);
                optimizer.extend(own.gradient.as_ref().map(|gradient| entry(gradient.result.to())).transpose()?);
            }
            Op::State => caches.push(entry(own.stored())?),
            Op::Input => {
                let first = graph.users(value).last().map(|(user, port)| &nodes[user.index()].operands[port].from);
                inputs.push(entry(first.unwrap_or(&own.result.from))?);
            }
            _ => {
                spec(planned, value, &own.result.from.resolved())?;
                let mut read = node.operands().iter().zip(&own.operands).filter(|(operand, _)| !is_weight(operand));
                if let Some((&x, route)) = read.next().filter(|_| node.operands().iter().any(is_weight)) {
                    reads.entry(node.path()).or_default().push((value, spec(planned, x, route.to())?));
                }
            }
        }
    }
    // Only a module with one such op has an input to name.
    let mut reads: Vec<_> = reads.into_iter().filter(|(path, ops)| ops.len() == 1 && !path.is_empty()).collect();
    reads.sort_by_key(|(_, ops)| ops[0].0);
    let reads = reads.into_iter().map(|(path, mut ops)| (path, ops.swap_remove(0).1)).collect();

    let patterns = Patterns::new(graph);
    let table = |(name, comment, rules): (&str, &str, Rules<'_>)| {
        let rows =
            patterns.fold(rules).into_iter().map(|(pattern, spec)| format!("    {}: {spec},\n", literal(&pattern)));
        let rows: String = rows.collect();
        if rows.is_empty() && name != "PARAMETERS" { rows } else { format!("\n# {comment}\n{name} = {{\n{rows}}}\n") }
    };
    let tables = [
        ("PARAMETERS", "How the weights are stored.", weights),
        ("OPTIMIZER_STATE", "How each weight's moments, and its f32 master, are stored.", optimizer),
        ("CACHES", "The KV caches, as [batch, positions, heads, width].", caches),
        ("INPUTS", "The model's inputs.", inputs),
        ("MODULE_INPUTS", "How each module with a weight reads its input.", reads),
    ];
    let axes: Vec<String> = mesh.axes().map(|axis| format!("{}: {}", literal(&mesh.name(axis)), axis.size())).collect();
    let order: Vec<usize> = (0..mesh.ranks()).map(|rank| mesh.device(rank)).collect();
    let order = if order.is_sorted() { "None".to_owned() } else { format!("{order:?}") };
    Ok(format!(
        "{HEAD}\n{}MESH = {{{}}}\nDEVICE_ORDER = {order}\n{}{}\n\n{FUNCTIONS}\n\n{MATCHES}",
        purpose(planned),
        axes.join(", "),
        tables.map(table).concat(),
        step(planned, &patterns),
    ))
}

/// What a training step needs beside layouts.
fn step(PlanView { graph, plan, .. }: &PlanView<'_>, patterns: &Patterns<'_>) -> String {
    let Some(training) = plan.training else { return String::new() };
    let layers = |mode: Recompute| {
        let paths = graph.values().zip(&plan.stages[0].nodes).filter(|(_, own)| own.recompute == mode);
        let layer = |(value, _)| {
            let path = graph.node(value).path();
            layer_of(path).map(|(_, _, rest)| &path[..path.len() - rest.len()])
        };
        literals(patterns.of(paths.filter_map(layer)))
    };
    format!(
        "\nMICRO_BATCHES = {}\n# The layers to wrap in jax.checkpoint: with no policy, and with one that saves matmuls and \
         attention.\nRECOMPUTE = {{\"full\": [{}], \"selective\": [{}]}}\n",
        training.accumulation,
        layers(Recompute::Full),
        layers(Recompute::Selective),
    )
}

fn spec(planned: &PlanView<'_>, value: ValueId, layout: &Layout) -> Result<String, Error> {
    let (ty, mesh) = (planned.graph.ty(value), planned.program.mesh());
    let refuse = |why: &str| {
        let node = planned.graph.node(value);
        let (what, lies) = (format!("`{}` ({}, {ty})", node.path(), node.op()), layout.text(ty, mesh));
        Err(Error::bad(format!("JAX cannot express this plan, because {what} lies as {lies}\n  {why}")).help(
            "use a --mesh whose axes divide that dim, or its heads; or keep it whole with --style or --mark; \
             --recipe ddp keeps every weight whole",
        ))
    };
    if layout.reduction().is_some() {
        return refuse("a PartitionSpec cannot leave a sum pending");
    }
    let mut entries = Vec::new();
    for (dim, size) in ty.sizes().iter().enumerate() {
        let splits: Vec<_> = layout.splits().iter().filter(|split| split.dim == dim).collect();
        if splits.iter().any(|split| !split.axis.is_whole() || split.outer > 1) {
            return refuse("a PartitionSpec cuts a whole dim along whole axes");
        }
        let parts: usize = splits.iter().map(|split| split.axis.size()).product();
        if splits.iter().any(|split| split.unit > 1) || !size.bound().is_multiple_of(parts) {
            return refuse("all shards of a JAX array must be of one size");
        }
        let mut names = splits.iter().map(|split| literal(&mesh.name(split.axis)));
        entries.push(if splits.len() > 1 { tuple(names) } else { names.next().unwrap_or_else(|| "None".to_owned()) });
    }
    Ok(format!("P({})", entries.join(", ")))
}
