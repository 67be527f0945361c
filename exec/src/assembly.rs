//! Makes a whole tensor of its shards, on every process of a job.

use std::ops::Range;

use shardwright_ir::{Layout, Mesh, TensorType};

use crate::copy::Transfer;
use crate::job::Job;
use crate::rank::is_first_holder;

/// The pieces of one tensor. It allocates only when the tensor is larger than ever before.
pub(crate) struct Assembly {
    job: &'static Job,
    /// Each rank that supplies a piece, how that goes into the whole, and where it lands first.
    pieces: Vec<(usize, Transfer, Range<usize>)>,
    /// The ranks that this one supplies.
    takers: Vec<usize>,
    landing: Vec<u8>,
}

impl Assembly {
    pub(crate) fn new(job: &'static Job, ty: &TensorType, layout: &Layout, mesh: &Mesh) -> Self {
        let (whole, shard) = (Layout::replicated().shard(ty, mesh, 0), |rank| layout.shard(ty, mesh, rank));
        // Of the ranks that hold the same piece, the first supplies it, to all but the rest of them.
        let own = shard(job.rank());
        let strangers: Vec<usize> = job.peers().filter(|&peer| shard(peer) != own).collect();
        let suppliers = strangers.iter().copied().filter(|&peer| is_first_holder(layout, mesh, peer));
        let piece = |rank| (rank, Transfer::new(ty, &shard(rank), &whole), 0..0);
        let pieces = [job.rank()].into_iter().chain(suppliers).map(piece).collect();
        let takers = if is_first_holder(layout, mesh, job.rank()) { strangers } else { Vec::new() };
        Self { job, pieces, takers, landing: Vec::new() }
    }

    /// The same for rank 0 alone. The others get nothing, and need no room for the whole.
    pub(crate) fn for_first(mut self) -> Self {
        self.takers.retain(|&rank| rank == 0);
        self.pieces.retain(|_| self.job.rank() == 0);
        self
    }

    /// Every rank gives its shard, and gets the whole.
    pub(crate) fn run(&mut self, sizes: &[usize], shard: &[u8], whole: &mut [u8]) {
        let sends = self.takers.iter().map(|&peer| (peer, 0..shard.len()));
        let Some(((_, own, _), others)) = self.pieces.split_first_mut() else {
            return self.job.transfer((shard, sends), (&mut [], std::iter::empty()));
        };
        let mut end = 0;
        for (_, transfer, part) in others.iter_mut() {
            *part = end..end + transfer.bytes(sizes);
            end = part.end;
        }
        self.landing.resize(end.max(self.landing.len()), 0);
        let receives = others.iter().map(|(peer, _, part)| (*peer, part.clone()));
        self.job.transfer((shard, sends), (&mut self.landing, receives));
        own.copy(sizes, shard, whole);
        others.iter().for_each(|(_, transfer, part)| transfer.copy(sizes, &self.landing[part.clone()], whole));
    }
}
