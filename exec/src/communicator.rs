//! What a rank needs from its peers.

use std::ops::Range;

use shardwright_cpu::Cpu;
use shardwright_ir::{Collective, DType, Reduction};

use crate::error::Halt;

/// One rank's side of a collective, on flat buffers. Parts may be uneven or empty, as in MPI's `v` collectives.
pub(crate) struct Exchange<'a> {
    pub(crate) kind: Collective,
    /// How the parts received combine, for an all-reduce or a reduce-scatter.
    pub(crate) reduction: Option<(Reduction, DType)>,
    /// The ranks that take part, in the same order on each. For a permute, the rank that is sent to, and then
    /// the one that is received from, if that is another.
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

/// Combines `count` terms into `out`, in their order. Each is at least as long as `out`.
pub(crate) fn fold<'a>(
    cpu: Cpu,
    (reduction, dtype): (Reduction, DType),
    count: usize,
    term: impl Fn(usize) -> Result<&'a [u8], Halt>,
    out: &mut [u8],
) -> Result<(), Halt> {
    // Blocks that stay in the first-level cache, and in f32 until the last term, so that 16-bit sums round once.
    let mut sum = [0.0; 1024];
    let block = sum.len() * dtype.bytes();
    for (index, out) in out.chunks_mut(block).enumerate() {
        let sum = &mut sum[..out.len() / dtype.bytes()];
        for place in 0..count {
            let term = &term(place)?[index * block..][..out.len()];
            if place == 0 { dtype.widen(term, sum) } else { cpu.combine(reduction, dtype, term, sum) }
        }
        dtype.narrow(sum, out);
    }
    Ok(())
}

/// The bytes of an all-reduce of `length` that the rank at `place` combines, in a group of `count`.
pub(crate) fn chunk(length: usize, dtype: DType, count: usize, place: usize) -> Range<usize> {
    let size = (length / dtype.bytes()).div_ceil(count) * dtype.bytes();
    (place * size).min(length)..((place + 1) * size).min(length)
}
