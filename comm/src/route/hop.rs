//! One step between two layouts: the bytes that it moves and the copies that it needs.

use shardwright_ir::{Axis, Collective, Layout, Move, Split, Step, TensorType};

/// A step of a route, with all that its cost depends on. What is pending plays no part in that.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Hop<'a> {
    /// The value's type.
    pub ty: &'a TensorType,
    /// What happens.
    pub kind: Move,
    /// The axes along which it happens.
    pub axes: &'a [Axis],
    /// The layout before.
    pub from: &'a Layout,
    /// The layout after.
    pub to: &'a Layout,
}

impl<'a> Hop<'a> {
    /// The hop that takes a value from `from` by `step`.
    pub fn new(ty: &'a TensorType, from: &'a Layout, step: &'a Step) -> Self {
        Self { ty, kind: step.kind, axes: &step.axes, from, to: &step.to }
    }

    /// The size of a collective's buffer on the fullest rank, as nccl-tests counts it: the gathered result, the input
    /// of a reduction, or all that one rank sends or gets in an all-to-all. A local step moves none.
    pub fn bytes(&self, sizes: &[usize]) -> u64 {
        match self.kind {
            Move::Collective(_) => self.from.local_bytes(self.ty, sizes).max(self.to.local_bytes(self.ty, sizes)),
            _ => 0,
        }
    }

    /// Whether a rank must first copy its shard into a piece for each peer.
    pub fn packs(&self) -> bool {
        match self.kind {
            Move::Collective(Collective::ReduceScatter) => !self.pieces_are_runs(self.from, self.to),
            kind => kind == Move::Collective(Collective::AllToAll),
        }
    }

    /// Whether a rank must copy the peers' pieces into place afterwards.
    pub fn unpacks(&self) -> bool {
        match self.kind {
            Move::Collective(Collective::AllGather) => !self.pieces_are_runs(self.to, self.from),
            kind => kind == Move::Collective(Collective::AllToAll),
        }
    }

    /// Whether each shard of `fine` is one run of memory within a shard of `coarse`.
    fn pieces_are_runs(&self, coarse: &Layout, fine: &Layout) -> bool {
        let differs = |&dim: &usize| {
            let on_dim = |split: &&Split| split.dim == dim;
            coarse.splits().iter().filter(on_dim).ne(fine.splits().iter().filter(on_dim))
        };
        let mut changed = (0..self.ty.dims()).filter(differs);
        let (Some(dim), None) = (changed.next(), changed.next()) else { return false };
        let is_one_run = |split: &Split| split.outer == 1 && (!split.is_zigzag || coarse.splits().contains(split));
        coarse.local_shape(self.ty, &[])[..dim].iter().all(|&length| length <= 1)
            && fine.splits_of(dim).iter().all(is_one_run)
    }
}
