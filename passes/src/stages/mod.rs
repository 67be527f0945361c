//! Pipeline stages: a plan's graph cut into chunks, and the order in which each stage runs its chunks.
//!
//! The program of a pipeline lists the stages one after another, each with its own instructions and its own memory. A
//! stage's instructions are cut into *sections*: for each chunk its forward and its backward pass, and then the update. The
//! `timetable` says which section runs next, on which micro-batch. The checker, the simulator and the runtime all read it.

pub(crate) mod chunk;
mod lower;
mod profile;
mod simulate;
mod timeline;
mod timetable;

use std::ops::Range;

pub(crate) use self::lower::lower;
pub use self::profile::{Once, Segment, profile};
pub use self::timeline::{Timed, Timeline, Timing};
pub use self::timetable::{Channel, Direction, MAX_TASKS, Shape, Task, Timetable, Work};
use crate::{Memory, Program, Trained};

/// What makes a program a pipeline.
#[derive(Clone, Debug)]
pub struct Stages {
    /// The tasks of each stage.
    pub timetable: Timetable,
    /// The code of each chunk, in the graph's order.
    pub chunks: Vec<ChunkCode>,
    /// The code of each stage.
    pub stages: Vec<StageCode>,
}

/// The sections of one chunk. One that it does not have is empty.
#[derive(Clone, Debug, Default)]
pub struct ChunkCode {
    /// Its forward pass.
    pub forward: Range<usize>,
    /// Its backward pass, with any recompute.
    pub backward: Range<usize>,
    /// Under a zero-bubble schedule, its weights' gradients.
    pub weight_gradients: Range<usize>,
    /// The buffers that those use.
    pub buffers: Range<usize>,
    /// Those of them that pass from one section to another. Each micro-batch in flight has its own, in an activation slot.
    pub in_slot: Vec<usize>,
}

/// One stage's part of a program.
#[derive(Clone, Debug, Default)]
pub struct StageCode {
    /// All its instructions.
    pub instructions: Range<usize>,
    /// The last of them, which are its update.
    pub update: Range<usize>,
    /// All its buffers.
    pub buffers: Range<usize>,
    /// The weights that it trains.
    pub trained: Vec<Trained>,
    /// In training, the buffer of the sum of all stages' squared gradients.
    pub squares: Option<usize>,
    /// The memory of its fullest rank. The arena includes the slots and the outboxes.
    pub memory: Memory,
    /// For each activation slot, what is added to the offset of a buffer that lies in it.
    pub slot_offsets: Vec<usize>,
    /// By [`Direction`], where its messages wait until they are received. They are the end of its memory.
    pub outboxes: [Outbox; 2],
}

/// Room for the messages of one channel, end to end.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outbox {
    /// Its first byte.
    pub offset: usize,
    /// The room of one message, whose tensors are padded.
    pub message_bytes: usize,
    /// The number of messages.
    pub depth: usize,
}

impl Stages {
    /// The instructions of a task.
    pub fn section(&self, task: &Task) -> Range<usize> {
        match task.work {
            Work::Forward => self.chunks[task.chunk].forward.clone(),
            Work::Backward => self.chunks[task.chunk].backward.clone(),
            Work::WeightGradients => self.chunks[task.chunk].weight_gradients.clone(),
            Work::Update => self.stages[task.chunk % self.stages.len()].update.clone(),
        }
    }

    /// The chunks of a stage, each with its number.
    pub fn chunks_of(&self, stage: usize) -> impl Iterator<Item = (usize, &ChunkCode)> {
        self.chunks.iter().enumerate().skip(stage).step_by(self.stages.len())
    }

    /// The stage with the highest peak.
    pub fn fullest(&self) -> usize {
        (0..self.stages.len()).rev().max_by_key(|&stage| self.stages[stage].memory.peak).unwrap_or(0)
    }
}

impl Program {
    /// The number of ranks: those of the mesh, for each pipeline stage.
    pub fn ranks(&self) -> usize {
        self.mesh.ranks() * self.stage_count()
    }
}

/// A program without a pipeline is one stage with one section.
#[doc(hidden)]
impl Program {
    pub fn stages(&self) -> Option<&Stages> {
        self.stages.as_ref()
    }

    pub fn stage_count(&self) -> usize {
        self.stages.as_ref().map_or(1, |stages| stages.stages.len())
    }

    pub fn stage_of_rank(&self, rank: usize) -> usize {
        rank / self.mesh.ranks()
    }

    /// A rank's position in its stage's mesh.
    pub fn position_of(&self, rank: usize) -> usize {
        rank % self.mesh.ranks()
    }

    pub fn stage_of_buffer(&self, buffer: usize) -> usize {
        self.stages.as_ref().map_or(0, |stages| stages.stages.partition_point(|stage| stage.buffers.end <= buffer))
    }

    pub fn instructions_of(&self, stage: usize) -> Range<usize> {
        self.stages.as_ref().map_or(0..self.instructions.len(), |stages| stages.stages[stage].instructions.clone())
    }

    pub fn buffers_of(&self, stage: usize) -> Range<usize> {
        self.stages.as_ref().map_or(0..self.buffers.len(), |stages| stages.stages[stage].buffers.clone())
    }

    pub fn memory_of(&self, stage: usize) -> Memory {
        self.stages.as_ref().map_or(self.memory, |stages| stages.stages[stage].memory)
    }

    /// The most bytes of weights on any rank. The stage with the highest peak need not be the one.
    pub fn most_parameter_bytes(&self) -> u64 {
        (0..self.stage_count()).map(|stage| self.memory_of(stage).parameters).max().unwrap_or(0)
    }

    pub fn trained_on(&self, stage: usize) -> &[Trained] {
        match (&self.stages, &self.step) {
            (Some(stages), _) => &stages.stages[stage].trained,
            (None, Some(step)) => &step.weights,
            (None, None) => &[],
        }
    }

    /// A stage's sections that are not empty, in the order of their instructions.
    pub fn sections_of(&self, stage: usize) -> Vec<Range<usize>> {
        let Some(stages) = &self.stages else { return vec![self.instructions_of(stage)] };
        let of_chunks =
            stages.chunks_of(stage).flat_map(|(_, chunk)| [&chunk.forward, &chunk.backward, &chunk.weight_gradients]);
        of_chunks.chain([&stages.stages[stage].update]).filter(|section| !section.is_empty()).cloned().collect()
    }
}
