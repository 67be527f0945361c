//! Why each collective is there: a producer leaves a value in one layout, and a consumer needs another.

use serde::Serialize;
use shardwright_comm::{Hop, Pricer};
use shardwright_ir::{Collective, Graph, Move, Op, Route, ValueId};

use super::names::{Group, axis_names, group, kind_of, value_name, within_layer};
use crate::report::layer_of;
use crate::{Error, Planned};

/// One collective, or the same one in several layers, with its cause.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct CollectiveCause {
    /// Its kind, as in [`Report::collectives`](crate::Report::collectives): `all_reduce`.
    pub kind: &'static str,
    /// The mesh axes that it runs over.
    pub axes: Vec<String>,
    /// How many there are in one run of the graph.
    pub count: usize,
    /// The largest buffer of one, as nccl-tests counts it.
    pub bytes: u64,
    /// The predicted seconds of them all in a step.
    pub seconds: f64,
    /// The weight that is converted, or the op and module whose result is.
    pub producer: String,
    /// The layout that the value has.
    pub has: String,
    /// What needs it otherwise. Paths in the producer's own layer are relative to that layer.
    pub consumers: Vec<String>,
    /// The layout that is needed.
    pub needs: String,
    /// Every step from the one layout to the other, this one included.
    pub route: Vec<String>,
}

/// All that must be equal for two collectives to be told as one.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Key<'a> {
    op: &'a Op,
    route: &'a Route,
    step: usize,
    kind: Collective,
    bytes: u64,
    consumers: Vec<String>,
}

pub(super) fn collectives(planned: &Planned) -> Result<Vec<CollectiveCause>, Error> {
    let Planned { graph, subject, program, .. } = planned;
    let mesh = program.mesh();
    let pricer = Pricer::new(&subject.cluster, mesh, &subject.phases)?;
    let mut items = Vec::new();
    for (value, route, consumers) in conversions(planned) {
        let node = graph.node(value);
        for (step, (from, to)) in route.hops().enumerate() {
            let (Move::Collective(kind), hop) = (to.kind, Hop::new(node.ty(), from, to)) else { continue };
            let key = Key { op: node.op(), route, step, kind, bytes: hop.bytes(&[]), consumers: consumers.clone() };
            items.push((node.path(), key, (value, pricer.hop(&hop))));
        }
    }
    let cause = |Group { path, key, items }: Group<Key<'_>, (ValueId, f64)>| {
        let (Key { op, route, step, kind, bytes, consumers }, ty) = (key, graph.ty(items[0].0));
        let steps = route.steps.iter().map(|step| format!("{} {}", step.kind, axis_names(&step.axes, mesh).join("+")));
        CollectiveCause {
            kind: kind.key(),
            axes: axis_names(&route.steps[step].axes, mesh),
            count: items.len(),
            bytes,
            seconds: items.iter().map(|item| item.1).sum(),
            producer: value_name(op, &path),
            has: route.from.text(ty, mesh),
            consumers,
            needs: route.to().text(ty, mesh),
            route: steps.collect(),
        }
    };
    let mut causes: Vec<_> = group(graph, items).into_iter().map(cause).collect();
    causes.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    Ok(causes)
}

/// Each route with any steps: the value that takes it, and those that it is taken for.
fn conversions(Planned { graph, plan, .. }: &Planned) -> Vec<(ValueId, &Route, Vec<String>)> {
    let stage = &plan.stages[0];
    let mut reads = vec![Vec::new(); stage.nodes.len()];
    for (user, node) in graph.values().zip(&stage.nodes) {
        for (&operand, route) in graph.node(user).operands().iter().zip(&node.operands) {
            reads[operand.index()].push((route, user_name(graph, user, operand)));
        }
    }
    for (output, route) in graph.outputs().iter().zip(&stage.outputs) {
        reads[output.value.index()].push((route, format!("the output {}", output.name)));
    }
    let mut conversions = Vec::new();
    for ((value, node), reads) in graph.values().zip(&stage.nodes).zip(reads) {
        // A conversion that all users share is there for those that take it as it is, if any do.
        let any_direct = reads.iter().any(|read| read.0.steps.is_empty());
        let served = reads.iter().filter(|read| !any_direct || read.0.steps.is_empty());
        let mut consumers: Vec<String> = served.map(|read| read.1.clone()).collect();
        consumers.dedup();
        conversions.push((value, &node.result, consumers));
        conversions.extend(reads.into_iter().map(|(route, user)| (value, route, vec![user])));
    }
    conversions.retain(|conversion| !conversion.1.steps.is_empty());
    conversions
}

/// A user as seen from the value that it reads, so that its name is the same in every layer.
fn user_name(graph: &Graph, user: ValueId, value: ValueId) -> String {
    let (op, path) = (graph.node(user).op(), graph.node(user).path());
    let distance = layer_of(path).zip(layer_of(graph.node(value).path())).filter(|(a, b)| a.0 == b.0);
    match (distance.and_then(|(a, b)| a.1.checked_sub(b.1)), within_layer(path)) {
        (Some(0), inner) => value_name(op, inner),
        (Some(1), "") => format!("{} in the next layer", kind_of(op)),
        (Some(1), inner) => format!("{} in the next layer's {inner}", kind_of(op)),
        _ => value_name(op, path),
    }
}
