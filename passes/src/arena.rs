//! Gives every buffer its offset, so that a run allocates nothing and the predicted peak is the real one.
//!
//! A rank's memory is its weights, then its state, then one arena. Arena buffers are placed largest first, each at the
//! lowest offset that is free for its whole life. Invariant: two buffers that are alive at once share no byte.

use std::ops::RangeInclusive;

use shardwright_ir::Error;

use crate::{Program, Source};

/// A cache line, and the widest SIMD load.
const ALIGNMENT: u64 = 64;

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
    /// The arena of inputs, activations, gathered weights and staging.
    pub arena: u64,
    /// The most bytes of the arena that are in use at once.
    pub live: u64,
    /// All that it allocates: the three, and their padding.
    pub peak: u64,
}

pub(crate) fn place(program: &mut Program) -> Result<Memory, Error> {
    let too_large = || Error::new("a rank would need more than 2^63 bytes");
    let bytes: Vec<u64> = program.buffers.iter().map(|buffer| buffer.layout.local_bytes(&buffer.ty, &[])).collect();
    bytes.iter().try_fold(0i64, |sum, &bytes| sum.checked_add_unsigned(padded(bytes))).ok_or_else(too_large)?;

    let mut memory = Memory::default();
    let mut offsets = vec![0; bytes.len()];
    for (index, buffer) in program.buffers.iter().enumerate() {
        match buffer.source {
            Some(Source::Parameter(_)) => memory.parameters += bytes[index],
            Some(Source::State) => memory.cache += bytes[index],
            _ => continue,
        }
        offsets[index] = memory.peak;
        memory.peak += padded(bytes[index]);
    }

    let lives = lives(program);
    let mut neighbours = vec![Vec::new(); bytes.len()];
    let mut alive: Vec<&Life> = Vec::new();
    // A buffer avoids only those placed before it: the larger ones, and the earlier among equals.
    let order = |buffer: usize| (std::cmp::Reverse(bytes[buffer]), buffer);
    for life in &lives {
        alive.retain(|other| other.last >= life.first);
        for other in &alive {
            let (a, b) = (life.buffer, other.buffer);
            if order(a) < order(b) { neighbours[b].push(a) } else { neighbours[a].push(b) }
        }
        alive.push(life);
        memory.live = memory.live.max(alive.iter().map(|life| padded(bytes[life.buffer])).sum());
    }
    let mut waiting: Vec<usize> = lives.iter().map(|life| life.buffer).collect();
    waiting.sort_unstable_by_key(|&buffer| order(buffer));
    for buffer in waiting {
        let (size, mut offset) = (padded(bytes[buffer]), memory.peak);
        neighbours[buffer].sort_unstable_by_key(|&other| offsets[other]);
        for &other in &neighbours[buffer] {
            if offset + size <= offsets[other] {
                break;
            }
            offset = offset.max(offsets[other] + padded(bytes[other]));
        }
        offsets[buffer] = offset;
        memory.arena = memory.arena.max(offset + size - memory.peak);
    }
    memory.peak += memory.arena;
    for buffer in &mut program.buffers {
        buffer.offset = usize::try_from(offsets[buffer.owner]).map_err(|_| too_large())?;
    }
    Ok(memory)
}

impl Program {
    /// Each buffer that owns bytes of the arena, with the instructions during which it is needed. An output's life
    /// ends one past the last instruction.
    pub fn lives(&self) -> impl Iterator<Item = (usize, RangeInclusive<usize>)> {
        lives(self).into_iter().map(|life| (life.buffer, life.first..=life.last))
    }
}

/// The first and last instruction during which an arena buffer is needed.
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
    for (index, buffer) in program.buffers.iter().enumerate() {
        if matches!(buffer.source, Some(Source::Input(_))) {
            touch(index, 0);
        }
    }
    for (time, instruction) in program.instructions.iter().enumerate() {
        instruction.touches().for_each(|buffer| touch(buffer, time));
    }
    program.outputs.iter().for_each(|&(_, buffer)| touch(buffer, program.instructions.len()));
    let lasting = |buffer: usize| matches!(program.buffers[buffer].source, Some(Source::Parameter(_) | Source::State));
    let life = |(buffer, span): (usize, Option<(usize, usize)>)| span.map(|(first, last)| Life { buffer, first, last });
    let mut lives: Vec<Life> = spans.into_iter().enumerate().filter_map(life).filter(|l| !lasting(l.buffer)).collect();
    lives.sort_by_key(|life| life.first);
    lives
}
