//! Makes a whole tensor of its shards, on every process of a job.

use std::ops::Range;

use shardwright_ir::{Layout, Mesh, TensorType};

use crate::copy::Transfer;
use crate::job::Job;
use crate::rank::is_first_holder;

/// The pieces of one tensor. It allocates only when the tensor is larger than ever before.
pub(crate) struct Assembly {
    job: &'static Job,
    /// How this rank's own shard goes into the whole, if it has one.
    own: Option<Transfer>,
    /// Each other rank that supplies a piece, how that goes into the whole, and where it lands first.
    pieces: Vec<(usize, Transfer, Range<usize>)>,
    /// The ranks that this one supplies.
    takers: Vec<usize>,
    landing: Vec<u8>,
}

impl Assembly {
    /// The tensor lies on the ranks of one pipeline stage.
    pub(crate) fn new(job: &'static Job, ty: &TensorType, layout: &Layout, mesh: &Mesh, stage: usize) -> Self {
        let whole = Layout::replicated().shard(ty, mesh, 0);
        let position = |rank: usize| (rank / mesh.ranks() == stage).then_some(rank % mesh.ranks());
        let shard = |rank: usize| position(rank).map(|position| layout.shard(ty, mesh, position));
        let transfer = |rank: usize| shard(rank).map(|shard| Transfer::new(ty, &shard, &whole));
        // Of the ranks that hold the same piece, the first supplies it, to all but the rest of them.
        let supplies = |rank: usize| position(rank).is_some_and(|position| is_first_holder(layout, mesh, position));
        let own = shard(job.rank());
        let strangers: Vec<usize> = job.peers().filter(|&peer| shard(peer) != own).collect();
        let suppliers = strangers.iter().copied().filter(|&peer| supplies(peer));
        let pieces = suppliers.filter_map(|peer| Some((peer, transfer(peer)?, 0..0))).collect();
        let takers = if supplies(job.rank()) { strangers } else { Vec::new() };
        Self { job, own: transfer(job.rank()), pieces, takers, landing: Vec::new() }
    }

    pub(crate) fn has_a_shard(&self) -> bool {
        self.own.is_some()
    }

    /// The same for rank 0 alone. The others get nothing, and give an empty whole.
    pub(crate) fn for_first(mut self) -> Self {
        self.takers.retain(|&rank| rank == 0);
        self.pieces.retain(|_| self.job.rank() == 0);
        self
    }

    /// Every rank gives its shard, and gets the whole.
    pub(crate) fn run(&mut self, sizes: &[usize], shard: &[u8], whole: &mut [u8]) {
        let sends = self.takers.iter().map(|&peer| (peer, 0..shard.len()));
        let others = &mut self.pieces;
        let mut end = 0;
        for (_, transfer, part) in others.iter_mut() {
            *part = end..end + transfer.bytes(sizes);
            end = part.end;
        }
        self.landing.resize(end.max(self.landing.len()), 0);
        let receives = others.iter().map(|(peer, _, part)| (*peer, part.clone()));
        self.job.transfer((shard, sends), (&mut self.landing, receives));
        if let Some(own) = self.own.as_ref().filter(|_| !whole.is_empty()) {
            own.copy(sizes, shard, whole);
        }
        others.iter().for_each(|(_, transfer, part)| transfer.copy(sizes, &self.landing[part.clone()], whole));
    }
}
