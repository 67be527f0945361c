//! Gives every buffer its offset, so that a run allocates nothing and the predicted peak is the real one.
//!
//! A rank's memory is its weights, then its state, then one arena. In training, the many buffers that are saved for the
//! backward pass are simply stacked, with the first to die on top. The others are packed above them.
//!
//! Invariant: two buffers that are alive at once share no byte.

mod pack;
mod stages;

use std::cmp::Reverse;
use std::ops::{Range, RangeInclusive};

use shardwright_ir::Error;

use self::pack::{Room, pack};
pub(crate) use self::stages::place_stages;
use crate::{Program, Source};

/// A cache line, and the widest SIMD load.
const ALIGNMENT: u64 = 64;
/// How many placements are tried from each first order.
const TRIES: usize = 10;
const TRIES_IN_TRAINING: usize = 2;

/// The room that a buffer of so many bytes takes.
pub fn padded(bytes: u64) -> u64 {
    bytes.next_multiple_of(ALIGNMENT)
}

/// The bytes of the fullest rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Memory {
    /// Its shards of the weights.
    pub parameters: u64,
    /// Its shards of the state that lasts between runs, such as the KV cache.
    pub cache: u64,
    /// Its shards of the weights' gradients.
    pub gradients: u64,
    /// Its shards of the optimizer's moments and of the f32 master weights.
    pub optimizer: u64,
    /// The arena of inputs, activations, gathered weights and staging.
    pub arena: u64,
    /// The most bytes of the arena that are in use at once.
    pub live: u64,
    /// All that it allocates: the parts above, and their padding.
    pub peak: u64,
}

fn too_large() -> Error {
    Error::new("a rank would need more than 2^63 bytes")
}

/// The bytes of each buffer on the fullest rank. No sum of them overflows.
fn bytes_of_buffers(program: &Program) -> Result<Vec<u64>, Error> {
    let bytes: Vec<u64> = program.buffers.iter().map(|buffer| buffer.layout.local_bytes(&buffer.ty, &[])).collect();
    bytes.iter().try_fold(0i64, |sum, &bytes| sum.checked_add_unsigned(padded(bytes))).ok_or_else(too_large)?;
    Ok(bytes)
}

/// Lays those of some buffers that last end to end, and returns a memory with no arena yet.
fn place_persistent(program: &Program, buffers: Range<usize>, bytes: &[u64], offsets: &mut [u64]) -> Memory {
    let mut memory = Memory::default();
    for index in buffers {
        match program.buffers[index].source {
            Some(Source::Parameter(_)) => memory.parameters += bytes[index],
            Some(Source::State) => memory.cache += bytes[index],
            Some(Source::Gradient) => memory.gradients += bytes[index],
            Some(Source::Master(_) | Source::Moment) => memory.optimizer += bytes[index],
            _ => continue,
        }
        offsets[index] = memory.peak;
        memory.peak += padded(bytes[index]);
    }
    memory
}

/// Gives each buffer its offset, from that of its owner.
fn set_offsets(program: &mut Program, offsets: &[u64]) -> Result<(), Error> {
    for buffer in &mut program.buffers {
        buffer.offset = usize::try_from(offsets[buffer.owner]).map_err(|_| too_large())? + buffer.within;
    }
    Ok(())
}

pub(crate) fn place(program: &mut Program) -> Result<Memory, Error> {
    let bytes = bytes_of_buffers(program)?;
    let mut offsets = vec![0; bytes.len()];
    let mut memory = place_persistent(program, 0..bytes.len(), &bytes, &mut offsets);

    let size = |life: &Life| padded(bytes[life.buffer]);
    let (lives, backward_start) = (lives(program), program.step.as_ref().map_or(0, |step| step.backward_start));
    memory.live = most_alive(&lives, size);
    let (mut saved, brief): (Vec<Life>, Vec<Life>) =
        lives.iter().partition(|l| l.first < backward_start && backward_start <= l.last);
    // Inputs go to the bottom: the labels die first, but on top they would raise the stack from the very start.
    saved.sort_by_key(|life| (program.buffers[life.buffer].source.is_none(), Reverse(life.last)));
    // The top of the stack at each instruction: it only rises before the backward pass, and only falls in it.
    let mut tops = vec![0; program.instructions.len() + 1];
    for life in &saved {
        offsets[life.buffer] = memory.peak + memory.arena;
        memory.arena += size(life);
        (tops[life.first], tops[life.last]) = (memory.arena, memory.arena);
    }
    (1..backward_start).for_each(|time| tops[time] = tops[time].max(tops[time - 1]));
    (backward_start + 1..tops.len()).rev().for_each(|time| tops[time - 1] = tops[time - 1].max(tops[time]));
    let room = |life: &Life| Room {
        first: life.first,
        last: life.last,
        size: size(life),
        floor: tops[life.first].max(tops[life.last]),
    };
    let rooms: Vec<Room> = brief.iter().map(room).collect();
    let tries = if saved.is_empty() { TRIES } else { TRIES_IN_TRAINING };
    for (life, offset) in brief.iter().zip(pack(&rooms, memory.live, tries)) {
        offsets[life.buffer] = memory.peak + offset;
        memory.arena = memory.arena.max(offset + size(life));
    }
    memory.peak += memory.arena;
    set_offsets(program, &offsets)?;
    Ok(memory)
}

impl Program {
    /// Each buffer that owns bytes of the arena, with the instructions during which it is needed. An output's life
    /// ends one past the last instruction.
    pub fn lives(&self) -> impl Iterator<Item = (usize, RangeInclusive<usize>)> {
        lives(self).into_iter().map(|life| (life.buffer, life.first..=life.last))
    }

    /// The most bytes of the arena that are in use at once.
    pub(crate) fn most_alive(&self) -> u64 {
        let size = |life: &Life| {
            let buffer = &self.buffers[life.buffer];
            padded(buffer.layout.local_bytes(&buffer.ty, &[]))
        };
        most_alive(&lives(self), size)
    }
}

fn most_alive(lives: &[Life], size: impl Fn(&Life) -> u64) -> u64 {
    let mut changes = vec![(0, 0); lives.iter().map(|life| life.last + 1).max().unwrap_or(0)];
    for life in lives {
        changes[life.first].0 += size(life);
        changes[life.last].1 += size(life);
    }
    changes.iter().fold((0, 0), |(most, alive), (born, dead)| (u64::max(most, alive + born), alive + born - dead)).0
}

/// The first and last instruction during which an arena buffer is needed.
#[derive(Clone, Copy)]
struct Life {
    buffer: usize,
    first: usize,
    last: usize,
}

/// The lives of the arena's buffers, by their start.
fn lives(program: &Program) -> Vec<Life> {
    let mut spans = vec![None; program.buffers.len()];
    let mut touch = |buffer: usize, time: usize| {
        let (first, last) = spans[program.buffers[buffer].owner].get_or_insert((time, time));
        (*first, *last) = (time.min(*first), time.max(*last));
    };
    for (time, instruction) in program.instructions.iter().enumerate() {
        instruction.touches().for_each(|buffer| touch(buffer, time));
    }
    let inputs = |buffers: Range<usize>| {
        buffers.filter(|&buffer| matches!(program.buffers[buffer].source, Some(Source::Input(_))))
    };
    let outputs = program.outputs.iter().map(|&(_, buffer)| buffer);
    // The gradients' norm is read after the step, like an output. In a pipeline, both are read as their section ends.
    if let Some(stages) = &program.stages {
        for chunk in &stages.chunks {
            inputs(chunk.buffers.clone()).for_each(|input| touch(input, chunk.forward.start));
        }
        outputs.for_each(|output| touch(output, stages.chunks[stages.chunks.len() - 1].forward.end - 1));
        for stage in &stages.stages {
            stage.squares.into_iter().for_each(|squares| touch(squares, stage.update.end - 1));
        }
    } else {
        inputs(0..program.buffers.len()).for_each(|input| touch(input, 0));
        let squares = program.step.as_ref().map(|step| step.squares);
        outputs.chain(squares).for_each(|buffer| touch(buffer, program.instructions.len()));
    }
    let persistent = |buffer: usize| program.buffers[buffer].source.as_ref().is_some_and(Source::lasts);
    let life = |(buffer, span): (usize, Option<(usize, usize)>)| span.map(|(first, last)| Life { buffer, first, last });
    let mut lives: Vec<Life> =
        spans.into_iter().enumerate().filter_map(life).filter(|l| !persistent(l.buffer)).collect();
    lives.sort_by_key(|life| life.first);
    lives
}
