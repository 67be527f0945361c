//! What each of a rank's buffers holds, whose it is, and when it is alive.
//!
//! Invariant: each buffer that owns bytes is listed exactly once. Of a pipeline, only the fullest stage is listed.

use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;

use shardwright_ir::{Graph, Op, ValueId};
use shardwright_passes::stages::Stages;
use shardwright_passes::{Action, Buffer, Part, Program, Source, padded};
use shardwright_planner::Planned;

/// What an instruction writes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Content {
    /// Weights or cache, in any layout and type.
    Weight,
    Activation,
    Gradient,
}

/// A kind of memory, in the order in which they are listed and stacked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Weights,
    Cache,
    Gradients,
    Optimizer,
    Saved,
    Activations,
    InFlight,
    Copies,
    Staging,
}

/// The name of each [`Kind`].
pub(crate) const KINDS: [&str; 9] = [
    "weights",
    "KV cache",
    "gradients",
    "optimizer state",
    "kept activations",
    "activations",
    "gradients in flight",
    "weight copies",
    "staging",
];
/// The kinds from here on lie in the arena.
pub(crate) const FIRST_TRANSIENT: usize = Kind::Saved as usize;

/// The bytes of each [`Kind`].
pub(crate) type Bytes = [u64; KINDS.len()];

pub(crate) struct Holding {
    pub(crate) value: ValueId,
    pub(crate) kind: Kind,
    pub(crate) bytes: u64,
    /// Instructions, where one past the last is the end of the run.
    pub(crate) life: RangeInclusive<usize>,
}

fn bytes(buffer: &Buffer) -> u64 {
    buffer.layout.local_bytes(&buffer.ty, &[])
}

/// What each instruction writes.
///
/// The backward pass converts gradients, saved values and weights alike, so a conversion has the content of what it
/// reads. That is followed by address, which sees through views and into buckets.
pub(crate) fn contents(Planned { graph, program, .. }: &Planned) -> Vec<Content> {
    (0..program.stage_count()).flat_map(|stage| contents_of_a_stage(graph, program, stage)).collect()
}

fn contents_of_a_stage(graph: &Graph, program: &Program, stage: usize) -> Vec<Content> {
    let mut memory = BTreeMap::new();
    let write = |memory: &mut BTreeMap<usize, Content>, buffer: &Buffer, content| {
        let range = buffer.offset..buffer.offset + bytes(buffer) as usize;
        while let Some((&stale, _)) = memory.range(range.clone()).next() {
            memory.remove(&stale);
        }
        memory.extend((!range.is_empty()).then_some((range.start, content)));
    };
    for buffer in &program.buffers()[program.buffers_of(stage)] {
        match buffer.source {
            Some(Source::Input(_)) => write(&mut memory, buffer, Content::Activation),
            Some(Source::Parameter(_) | Source::Master(_) | Source::State) => {
                write(&mut memory, buffer, Content::Weight);
            }
            _ => {}
        }
    }
    let mut contents = Vec::new();
    for one in &program.instructions()[program.instructions_of(stage)] {
        let content = match one.action {
            Action::Convert { .. } | Action::Compute(Op::Cast(_)) => {
                let read = memory.range(..=program.buffers()[one.inputs[0]].offset).next_back();
                read.map_or(Content::Activation, |read| *read.1)
            }
            Action::AttendBlock { .. } => Content::Activation,
            Action::Receive(_) if one.part == Part::Forward => Content::Activation,
            Action::Compute(_) if !graph.is_persistent(one.value) => Content::Activation,
            Action::Compute(_) | Action::Update { .. } => Content::Weight,
            _ => Content::Gradient,
        };
        one.outputs.iter().for_each(|&output| write(&mut memory, &program.buffers()[output], content));
        contents.push(content);
    }
    contents
}

fn fullest_stage(program: &Program) -> usize {
    program.stages().map_or(0, Stages::fullest)
}

pub(crate) fn holdings(planned: &Planned, contents: &[Content]) -> Vec<Holding> {
    persistent(planned).chain(transients(planned, contents)).collect()
}

fn persistent(Planned { graph, plan, program, .. }: &Planned) -> impl Iterator<Item = Holding> {
    let life = 0..=program.instructions().len();
    let stage = fullest_stage(program);
    let mut all = Vec::new();
    for value in graph.values() {
        let kind = match graph.node(value).op() {
            Op::Parameter => Kind::Weights,
            Op::State => Kind::Cache,
            _ => continue,
        };
        if plan.stage_holds(stage, graph, value) {
            all.push((value, kind, plan.node(value).stored().local_bytes(graph.ty(value), &[])));
        }
    }
    // The update may read only a shard of the gradient that lasts, through a view that starts where it does.
    let weights: HashMap<&str, ValueId> = graph.parameters().map(|value| (graph.node(value).path(), value)).collect();
    let mut owners = HashMap::new();
    for trained in program.trained_on(stage) {
        let buffers = trained.moments.iter().chain([&trained.weight, &trained.gradient]);
        let buffers = buffers.map(|&buffer| &program.buffers()[buffer]).filter(|buffer| bytes(buffer) > 0);
        owners.extend(buffers.filter_map(|buffer| Some((buffer.offset, *weights.get(&*trained.name)?))));
    }
    for buffer in &program.buffers()[program.buffers_of(stage)] {
        let kind = match buffer.source {
            Some(Source::Gradient) => Kind::Gradients,
            Some(Source::Master(_) | Source::Moment) => Kind::Optimizer,
            _ => continue,
        };
        all.extend(owners.get(&buffer.offset).map(|&value| (value, kind, bytes(buffer))));
    }
    all.into_iter().map(move |(value, kind, bytes)| Holding { value, kind, bytes, life: life.clone() })
}

fn transients(Planned { graph, program, .. }: &Planned, contents: &[Content]) -> impl Iterator<Item = Holding> {
    let instructions = program.instructions();
    let own = program.buffers_of(fullest_stage(program));
    let is_forward = |time: usize| instructions.get(time).is_none_or(|one| one.part == Part::Forward);
    program.lives().filter(move |(index, _)| own.contains(index)).filter_map(move |(index, life)| {
        let buffer = &program.buffers()[index];
        let outlasts_the_step = program.training().is_some() && *life.end() == instructions.len();
        let is_saved = is_forward(*life.start()) && (outlasts_the_step || !is_forward(*life.end()));
        let activation = if is_saved { Kind::Saved } else { Kind::Activations };
        let (value, kind) = if let Some(Source::Input(name)) = &buffer.source {
            (graph.find(name)?, activation)
        } else {
            let first = instructions.get(*life.start())?;
            let kind = match (&first.action, contents[*life.start()]) {
                (Action::Convert { pack, unpack, .. }, _) if [*pack, *unpack].contains(&Some(index)) => Kind::Staging,
                (_, Content::Weight) => Kind::Copies,
                (_, Content::Activation) => activation,
                (_, Content::Gradient) => Kind::InFlight,
            };
            (first.value, kind)
        };
        Some(Holding { value, kind, bytes: padded(bytes(buffer)), life })
    })
}
