//! What a rank needs from its peers.

use std::ops::Range;

use shardwright_ir::{Collective, DType, Reduction};

use crate::error::Halt;

/// One rank's side of a collective, on flat buffers. Parts may be uneven or empty, as in MPI's `v` collectives.
pub(crate) struct Exchange<'a> {
    pub(crate) kind: Collective,
    /// How the parts received combine, for an all-reduce or a reduce-scatter.
    pub(crate) reduction: Option<(Reduction, DType)>,
    /// The ranks that take part, in the same order on each. For a permute, the partner alone.
    pub(crate) group: &'a [usize],
    /// Which of a peer's `send_parts` is this rank's.
    pub(crate) position: usize,
    pub(crate) send: &'a [u8],
    /// For each of the group, the bytes of `send` that go to it.
    pub(crate) send_parts: &'a [Range<usize>],
    pub(crate) receive: &'a mut [u8],
    /// For each of the group, where its bytes land in `receive`.
    pub(crate) receive_parts: &'a [Range<usize>],
}

/// Carries out collectives. Every rank makes the same calls in the same order, each with its own group.
pub(crate) trait Communicator {
    /// Returns once `receive` is complete and `send` may be overwritten, with the bytes taken from other ranks.
    ///
    /// Terms combine in the group's order, so every rank gets the same bits.
    fn exchange(&mut self, exchange: Exchange<'_>) -> Result<u64, Halt>;
}
