//! Gives every buffer its offset, so that a run allocates nothing and the predicted peak is the real one.
//!
//! A rank's memory is its weights, then its state, then one arena. Arena buffers are placed in turn, each at the
//! lowest offset that is free for its whole life. Largest first usually wastes nothing. Where it does, the buffers that
//! stick out go first in the next try, and other orders are tried too. Invariant: two buffers that are alive at once share no byte.

use std::ops::RangeInclusive;

use std::cmp::Reverse;

use shardwright_ir::Error;

use crate::{Program, Source};

/// A cache line, and the widest SIMD load.
const ALIGNMENT: u64 = 64;
/// How many placements are tried from each first order, until the waste is under one part in `SLACK`.
const TRIES: usize = 10;
const SLACK: u64 = 500;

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
    let (placed, live) = pack(&lives, &lives.iter().map(|life| padded(bytes[life.buffer])).collect::<Vec<_>>());
    for (life, offset) in lives.iter().zip(placed) {
        offsets[life.buffer] = memory.peak + offset;
        memory.arena = memory.arena.max(offset + padded(bytes[life.buffer]));
    }
    memory.live = live;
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

/// An offset for each life, and the most bytes that are alive at once.
fn pack(lives: &[Life], sizes: &[u64]) -> (Vec<u64>, u64) {
    let (mut neighbours, mut alive, mut live) = (vec![Vec::new(); lives.len()], Vec::<usize>::new(), 0);
    for (index, life) in lives.iter().enumerate() {
        alive.retain(|&other| lives[other].last >= life.first);
        alive.iter().for_each(|&other| neighbours[other].push(index));
        neighbours[index].clone_from(&alive);
        alive.push(index);
        live = live.max(alive.iter().map(|&other| sizes[other]).sum());
    }
    let length = |index: usize| (lives[index].last - lives[index].first + 1) as u64;
    let ranks: [&dyn Fn(usize) -> u64; 3] =
        [&|index| sizes[index], &|index| sizes[index].saturating_mul(length(index)), &|index| {
            (lives.len() - index) as u64
        }];
    let (mut best, mut lowest) = (Vec::new(), u64::MAX);
    for rank in ranks {
        let mut promotions = vec![0; lives.len()];
        for _ in 0..TRIES {
            let mut order: Vec<usize> = (0..lives.len()).collect();
            order.sort_by_cached_key(|&index| Reverse((promotions[index], rank(index))));
            let offsets = first_fit(&order, sizes, &neighbours);
            let ends = offsets.iter().zip(sizes).map(|(offset, size)| offset + size);
            ends.clone().zip(&mut promotions).for_each(|(end, promotions)| *promotions += usize::from(end > live));
            let top = ends.max().unwrap_or(0);
            if top < lowest {
                (best, lowest) = (offsets, top);
            }
            if lowest <= live + live / SLACK {
                return (best, live);
            }
        }
    }
    (best, live)
}

fn first_fit(order: &[usize], sizes: &[u64], neighbours: &[Vec<usize>]) -> Vec<u64> {
    let (mut offsets, mut taken) = (vec![None; sizes.len()], Vec::new());
    for &index in order {
        taken.clear();
        taken.extend(neighbours[index].iter().filter_map(|&other| offsets[other].map(|start| (start, sizes[other]))));
        taken.sort_unstable();
        let mut offset = 0;
        for &(start, size) in &taken {
            if offset + sizes[index] <= start {
                break;
            }
            offset = offset.max(start + size);
        }
        offsets[index] = Some(offset);
    }
    offsets.into_iter().flatten().collect()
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
