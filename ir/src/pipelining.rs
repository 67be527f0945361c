//! What a plan says about its pipeline stages.

use std::str::FromStr;

use smallvec::SmallVec;

use crate::{Error, Graph, ValueId};

/// The order in which pipeline stages take the micro-batches of a training step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, strum::Display, strum::EnumMessage, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Schedule {
    /// Every forward pass, and then every backward pass.
    #[strum(serialize = "gpipe")]
    GPipe,
    /// One forward and one backward pass in turn, once the pipeline is full.
    #[default]
    #[strum(serialize = "1f1b")]
    OneForwardOneBackward,
    /// Megatron's 1F1B over several chunks of layers on each stage.
    Interleaved,
    /// ZB-H1: 1F1B in which the weights' gradients are put off, to fill the bubble.
    ZeroBubble,
}

impl FromStr for Schedule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        crate::names::parse("schedule", text)
    }
}

/// A graph cut into chunks, which are dealt out to pipeline stages in turn.
///
/// Each stage has devices of its own, laid out as the plan's mesh. Stage 0 has the first of them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pipelining {
    /// The number of stages, which is at least 2.
    pub stages: usize,
    /// The index of the node at which each chunk but the first begins, ascending.
    pub cuts: Vec<usize>,
    /// The order of a training step. Inference has one micro-batch, and ignores it.
    pub schedule: Schedule,
}

impl Pipelining {
    /// So many stages, with the graph cut before these nodes.
    pub fn new(stages: usize, cuts: Vec<usize>, schedule: Schedule) -> Self {
        Self { stages, cuts, schedule }
    }

    /// The number of chunks on each stage.
    pub fn virtual_stages(&self) -> usize {
        self.chunks() / self.stages.max(1)
    }
}

#[doc(hidden)]
impl Pipelining {
    pub fn chunks(&self) -> usize {
        self.cuts.len() + 1
    }

    /// The chunk that computes an op.
    pub fn chunk_of(&self, value: ValueId) -> usize {
        self.cuts.partition_point(|&cut| cut <= value.index())
    }

    pub fn stage_of_chunk(&self, chunk: usize) -> usize {
        chunk % self.stages
    }

    /// The chunks that read a value, ascending. The last reads the outputs. A value that none reads is where it was made.
    pub fn readers(&self, graph: &Graph, value: ValueId) -> SmallVec<[usize; 2]> {
        let mut chunks: SmallVec<[usize; 2]> = graph.users(value).map(|(user, _)| self.chunk_of(user)).collect();
        if graph.outputs().iter().any(|output| output.value == value) {
            chunks.push(self.cuts.len());
        }
        if chunks.is_empty() {
            chunks.push(self.chunk_of(value));
        }
        chunks.sort_unstable();
        chunks.dedup();
        chunks
    }
}
