//! Why each collective is there: a producer leaves a value in one layout, and a consumer needs another.
//!
//! The program says which collectives run and what they cost, and the plan's routes say what each is for.
//!
//! Invariant: each of the program's collectives is told exactly once.

use std::collections::{BTreeSet, HashSet};

use serde::Serialize;
use shardwright_base::Error;
use shardwright_ir::{Collective, Graph, Op, Route, Step, TensorType, ValueId, layer_of};
use shardwright_passes::{Action, Flow, Instruction, Lane, Part, When, is_bucketed};
use shardwright_planner::Planned;

use super::holdings::Content;
use super::ledger::{Ledger, PARTS, part_of};
use super::names::{Group, axis_names, group, kind_of, value_name, within_layer};

/// One collective, or the same one in several layers, with its cause.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct CollectiveCause {
    /// Its kind, as in [`Report::collectives`](crate::Report::collectives): `all_reduce`.
    pub kind: &'static str,
    /// The mesh axes that it runs over.
    pub axes: Vec<String>,
    /// `forward`, and in training also `recompute`, `backward` or `update`.
    pub part: &'static str,
    /// `activations` or `weights`, which includes the cache. In training also `activations' gradients`,
    /// `weights' gradients`, `updated weights` or `the gradients' norm`.
    pub carries: &'static str,
    /// How many there are in one run of the graph, counted as [`Report::collectives`](crate::Report::collectives) does.
    pub count: usize,
    /// How many there are in a whole step.
    pub step_count: usize,
    /// The largest buffer of one, as nccl-tests counts it.
    pub bytes: u64,
    /// The predicted seconds that they all add to a step.
    pub seconds: f64,
    /// The further seconds for which they run behind compute.
    pub hidden_seconds: f64,
    /// The weight that is converted, or the op and module whose result is, or the gradient of either.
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

/// What is converted.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Producer {
    Value,
    /// The value's gradient: one user's term of it, or all of it.
    Gradient(Option<String>),
    /// The value's shards, as ZeRO holds them at this stage.
    Shards(u8),
    /// Something that is no one value's.
    Other(&'static str),
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Conversion {
    producer: Producer,
    route: Route,
    consumers: Vec<String>,
}

/// All that must be equal for two collectives to be told as one.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Key<'a> {
    op: &'a Op,
    conversion: Conversion,
    step: usize,
    kind: Collective,
    bytes: u64,
    part: usize,
    carries: &'static str,
}

struct Tracer<'a> {
    planned: &'a Planned,
    flow: Option<Flow<'a>>,
    /// The steps that an instruction has been traced to, so that users with equal routes are each named once.
    taken: HashSet<(ValueId, Part, bool, usize, usize)>,
}

pub(super) fn collectives(ledger: &Ledger<'_>) -> Result<Vec<CollectiveCause>, Error> {
    let planned @ Planned { graph, task, plan, program, .. } = ledger.planned;
    let (mesh, flow) = (program.mesh(), plan.training.map(|_| Flow::new(graph)).transpose()?);
    let (mut tracer, mut items) = (Tracer { planned, flow, taken: HashSet::new() }, Vec::new());
    for (index, one) in program.instructions().iter().enumerate() {
        let (Some(kind), Some(hop), Action::Convert { step, .. }) = (one.collective(), program.hop(one), &one.action)
        else {
            continue;
        };
        let (node, content) = (graph.node(one.value), ledger.contents[index]);
        let carries = match content {
            Content::Gradient if one.part == Part::Update => "the gradients' norm",
            Content::Gradient if *node.op() == Op::Parameter => "weights' gradients",
            Content::Gradient => "activations' gradients",
            Content::Weight if one.part == Part::Update || one.when == When::First => "updated weights",
            Content::Weight => "weights",
            Content::Activation => "activations",
        };
        let (conversion, step) = tracer.trace(one, step, content == Content::Gradient);
        let (path, op) = match conversion.producer {
            Producer::Other(_) => ("", &Op::Input),
            _ => (node.path(), node.op()),
        };
        let key = Key { op, conversion, step, kind, bytes: hop.bytes(&[]), part: part_of(one), carries };
        items.push((path, key, (index, &program.buffers()[one.inputs[0]].ty)));
    }
    let cause = |Group { path, key, items }: Group<Key<'_>, (usize, &TensorType)>| {
        let (Conversion { producer, route, consumers }, ty) = (key.conversion, items[0].1);
        let steps = route.steps.iter().map(|step| format!("{} {}", step.kind, axis_names(&step.axes, mesh).join("+")));
        let runs =
            |index: usize| task.phases.iter().map(move |phase| program.instructions()[index].when.times(phase.repeats));
        let name = value_name(key.op, &path);
        CollectiveCause {
            kind: key.kind.key(),
            axes: axis_names(&route.steps[key.step].axes, mesh),
            part: PARTS[key.part],
            carries: key.carries,
            count: items.len(),
            step_count: items.iter().flat_map(|item| runs(item.0)).fold(0, usize::saturating_add),
            bytes: key.bytes,
            seconds: items.iter().map(|item| ledger.seconds(item.0)).sum(),
            hidden_seconds: items.iter().map(|item| ledger.overlapped[item.0]).sum(),
            producer: match producer {
                Producer::Value => name,
                Producer::Gradient(None) => format!("the gradient of {name}"),
                Producer::Gradient(Some(user)) => format!("the gradient of {name}, through {user}"),
                Producer::Shards(stage) => format!("{name}, split by ZeRO {stage}"),
                Producer::Other(what) => what.to_owned(),
            },
            has: route.from.text(ty, mesh),
            consumers,
            needs: route.to().text(ty, mesh),
            route: steps.collect(),
        }
    };
    let mut causes: Vec<_> = group(graph, items).into_iter().map(cause).collect();
    causes.sort_by(|a, b| (b.seconds + b.hidden_seconds).total_cmp(&(a.seconds + a.hidden_seconds)));
    Ok(causes)
}

impl Tracer<'_> {
    /// The conversion that an instruction belongs to, and its place among that one's steps.
    fn trace(&mut self, one: &Instruction, step: &Step, is_gradient: bool) -> (Conversion, usize) {
        let Planned { graph, program, .. } = self.planned;
        let from = &program.buffers()[one.inputs[0]].layout;
        let alone = |producer, consumer: &str| {
            let route = Route::new(from.clone(), vec![step.clone()]);
            (Conversion { producer, route, consumers: vec![consumer.to_owned()] }, 0)
        };
        if one.lane() == Lane::Ring {
            let what =
                if is_gradient { "the gradient of a block of keys or values" } else { "a block of keys or values" };
            return alone(Producer::Other(what), "the next rank in attention's ring");
        }
        let is_small = is_bucketed(graph.ty(one.value)) && one.collective() == Some(Collective::AllReduce);
        let conversions = match (is_gradient, one.background) {
            (true, _) if one.part == Part::Update => {
                return alone(Producer::Other("the squares of each rank's gradients"), "the gradients' norm");
            }
            (true, true) if is_small => return alone(Producer::Other("a bucket of small gradients"), "the update"),
            (true, _) => self.of_gradient(one.value, one.background),
            (false, true) => self.of_shards(one.value, one.part).into_iter().collect(),
            (false, false) => self.of_value(one.value, one.part),
        };
        for (place, conversion) in conversions.into_iter().enumerate() {
            // ZeRO 3 takes its one route once for each block that reads the weight.
            let is_open =
                |&at: &usize| one.background || self.taken.insert((one.value, one.part, is_gradient, place, at));
            let at = conversion.route.hops().position(|hop| hop == (from, step));
            if let Some(at) = at.filter(is_open) {
                return (conversion, at);
            }
        }
        // The plan has no route for a sum over part of an axis, which the backward pass finishes on the spot.
        alone(if is_gradient { Producer::Gradient(None) } else { Producer::Value }, "the backward pass")
    }

    /// The routes that a value takes in one part of the step, in the order that they run.
    fn of_value(&self, value: ValueId, part: Part) -> Vec<Conversion> {
        let (graph, stage) = (&self.planned.graph, &self.planned.plan.stages[0]);
        let is_read = |&(user, port): &(ValueId, usize)| match (&self.flow, part) {
            (Some(flow), Part::Recompute) => flow.rereads(user, port, stage.nodes[user.index()].recompute),
            (Some(flow), Part::Backward) => flow.converts_again(user, port),
            _ => true,
        };
        let read = |(user, port): (ValueId, usize)| {
            let prefix = if part == Part::Backward { "the backward of " } else { "" };
            (&stage.nodes[user.index()].operands[port], format!("{prefix}{}", user_name(graph, user, value)))
        };
        let outputs =
            graph.outputs().iter().zip(&stage.outputs).filter(|pair| pair.0.value == value && part == Part::Forward);
        let outputs = outputs.map(|(output, route)| (route, format!("the output {}", output.name)));
        let mut reads: Vec<_> = users(graph, value).filter(is_read).map(read).chain(outputs).collect();

        // A conversion that all users share is there for those that take it as it is, if any do.
        let any_direct = reads.iter().any(|read| read.0.steps.is_empty());
        let served = reads.iter().filter(|read| !any_direct || read.0.steps.is_empty());
        let mut consumers: Vec<String> = served.map(|read| read.1.clone()).collect();
        consumers.dedup();
        if part == Part::Backward {
            reads.reverse();
        } else if part == Part::Recompute && consumers.is_empty() {
            consumers.push("the backward pass".to_owned());
        }
        let own = &stage.nodes[value.index()];
        let regathers = own.gradient.as_ref().is_some_and(|gradient| gradient.regathers);
        let shared = (part != Part::Backward || regathers).then_some((&own.result, consumers));
        let all = shared.into_iter().chain(reads.into_iter().map(|(route, user)| (route, vec![user])));
        all.map(|(route, consumers)| Conversion { producer: Producer::Value, route: route.clone(), consumers })
            .collect()
    }

    /// The routes that its gradient takes: each user's term, and then their sum. A weight's sum goes in the background.
    fn of_gradient(&self, value: ValueId, background: bool) -> Vec<Conversion> {
        let (graph, nodes) = (&self.planned.graph, &self.planned.plan.stages[0].nodes);
        let term = |(user, port): (ValueId, usize)| {
            Some((Some(user_name(graph, user, value)), nodes[user.index()].gradient.as_ref()?.operands[port].as_ref()?))
        };
        let mut terms: Vec<_> = users(graph, value).filter(|_| !background).filter_map(term).collect();
        terms.reverse();
        let (is_weight, is_shared) = (*graph.node(value).op() == Op::Parameter, terms.len() > 1);
        let sum = nodes[value.index()].gradient.as_ref().map(|gradient| (None, &gradient.result));
        let conversion = |(user, route): (Option<String>, &Route)| {
            let consumer = match user {
                Some(_) if is_shared => "the sum over its users".to_owned(),
                _ if is_weight => "the update".to_owned(),
                _ => format!("the backward of {}", user_name(graph, value, value)),
            };
            let producer = Producer::Gradient(user.filter(|_| is_shared));
            Conversion { producer, route: route.clone(), consumers: vec![consumer] }
        };
        terms.into_iter().chain(sum).map(conversion).collect()
    }

    fn of_shards(&self, weight: ValueId, part: Part) -> Option<Conversion> {
        let (graph, nodes) = (&self.planned.graph, &self.planned.plan.stages[0].nodes);
        let zero = nodes[weight.index()].gradient.as_ref()?.zero.as_ref()?;
        let consumer = |(user, _)| match part {
            Part::Backward => format!("the backward of {}", user_name(graph, user, weight)),
            Part::Update => "the next step".to_owned(),
            _ => user_name(graph, user, weight),
        };
        let mut consumers: Vec<String> = users(graph, weight).map(consumer).collect();
        consumers.dedup();
        Some(Conversion { producer: Producer::Shards(zero.stage), route: zero.gather.clone(), consumers })
    }
}

/// The ops that read a value, each with the operand's position, in the order that the forward pass runs them.
fn users(graph: &Graph, value: ValueId) -> impl Iterator<Item = (ValueId, usize)> {
    BTreeSet::from_iter(graph.users(value)).into_iter()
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
