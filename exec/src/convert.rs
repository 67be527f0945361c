//! One rank's side of a change of layout.

use std::ops::Range;

use shardwright_ir::{Axis, Collective, DType, Layout, Mesh, Move, Reduction, Shard, Step, TensorType};
use shardwright_passes::{Action, Buffer, Instruction, Lane, Program};

use crate::communicator::{Communicator, Exchange, chunk};
use crate::copy::Transfer;
use crate::error::Halt;

/// A step that needs no peer.
pub(crate) enum Local {
    Copy(Transfer),
    /// Every rank of a group but the first holds zeros once a sum is deferred.
    Zero,
}

impl Local {
    pub(crate) fn new(ty: &TensorType, from: &Layout, step: &Step, mesh: &Mesh, rank: usize) -> Self {
        let first = step.axes.iter().all(|&axis| mesh.coordinate(rank, axis) == 0);
        if step.kind == Move::Defer && step.to.reduction() == Some(Reduction::Sum) && !first {
            return Self::Zero;
        }
        Self::Copy(Transfer::new(ty, &from.shard(ty, mesh, rank), &step.to.shard(ty, mesh, rank)))
    }

    pub(crate) fn run(&self, sizes: &[usize], input: &[u8], output: &mut [u8]) {
        match self {
            Self::Copy(transfer) => transfer.copy(sizes, input, output),
            Self::Zero => output.fill(0),
        }
    }
}

/// The pieces of one shard, one for each peer, and where they lie in a buffer at this run's sizes.
pub(crate) struct Pieces {
    /// Between the shard and each piece, in the direction that the data goes.
    pub(crate) transfers: Vec<Transfer>,
    outgoing: bool,
    /// Whether the buffer is a staging one, with the pieces end to end, rather than the shard itself.
    staged: bool,
    pub(crate) parts: Vec<Range<usize>>,
    element_bytes: usize,
}

impl Pieces {
    fn new(ty: &TensorType, own: &Shard, peers: impl Iterator<Item = Shard>, outgoing: bool, staged: bool) -> Self {
        let transfer = |peer: Shard| {
            let piece = own.intersect(&peer);
            if outgoing { Transfer::new(ty, own, &piece) } else { Transfer::new(ty, &piece, own) }
        };
        let transfers: Vec<Transfer> = peers.map(transfer).collect();
        Self { parts: vec![0..0; transfers.len()], transfers, outgoing, staged, element_bytes: ty.dtype().bytes() }
    }

    fn locate(&mut self, sizes: &[usize]) {
        let mut end = 0;
        for (transfer, part) in self.transfers.iter().zip(&mut self.parts) {
            let mut start = if self.staged { end } else { 0 };
            if !self.staged {
                let outgoing = self.outgoing;
                // The piece is one run of the shard, or nothing.
                transfer
                    .for_each(sizes, &mut |from, to, _| start = if outgoing { from } else { to } * self.element_bytes);
            }
            end = start + transfer.bytes(sizes);
            *part = start..end;
        }
    }

    /// Packs the shard into the staging buffer, or unpacks that into the shard.
    pub(crate) fn stage(&self, sizes: &[usize], from: &[u8], to: &mut [u8]) {
        for (transfer, part) in self.transfers.iter().zip(&self.parts) {
            if self.outgoing {
                transfer.copy(sizes, from, &mut to[part.clone()]);
            } else {
                transfer.copy(sizes, &from[part.clone()], to);
            }
        }
    }
}

/// A step that is a collective. A peer gets the elements that this rank has before and the peer holds after.
pub(crate) struct Remote {
    pub(crate) kind: Collective,
    pub(crate) reduction: Option<(Reduction, DType)>,
    pub(crate) group: Vec<usize>,
    pub(crate) position: usize,
    pub(crate) sent: Pieces,
    pub(crate) received: Pieces,
}

impl Remote {
    /// One rank's side of an instruction that is a collective.
    pub(crate) fn of(program: &Program, instruction: &Instruction, rank: usize) -> Self {
        let position = program.position_of(rank);
        if let Action::SumOverStages(stages) = &instruction.action {
            let group = stages.iter().map(|stage| stage * program.mesh().ranks() + position).collect();
            let term = &program.buffers()[instruction.inputs[0]];
            return Self::sum_of_equal_shards(&term.ty, &term.shard(program.mesh(), position), group, rank);
        }
        let mut remote = Self::within_a_mesh(program, instruction, position);
        for peer in &mut remote.group {
            *peer += rank - position;
        }
        remote
    }

    fn sum_of_equal_shards(ty: &TensorType, shard: &Shard, group: Vec<usize>, rank: usize) -> Self {
        let pieces = |outgoing| Pieces::new(ty, shard, group.iter().map(|_| shard.clone()), outgoing, false);
        Self {
            kind: Collective::AllReduce,
            reduction: Some((Reduction::Sum, ty.dtype())),
            position: group.partition_point(|&peer| peer < rank),
            sent: pieces(true),
            received: pieces(false),
            group,
        }
    }

    /// Here ranks are positions in one stage's mesh.
    fn within_a_mesh(program: &Program, instruction: &Instruction, rank: usize) -> Self {
        let (Action::Convert { step, pack, unpack, .. }, Some(kind)) = (&instruction.action, instruction.collective())
        else {
            unreachable!("only a collective has peers")
        };
        let input = &program.buffers()[instruction.inputs[0]];
        if instruction.lane() == Lane::Ring {
            return Self::round_a_ring(
                input,
                &program.buffers()[instruction.outputs[0]],
                step.axes[0],
                program.mesh(),
                rank,
            );
        }
        Self::new(kind, (&input.ty, &input.layout, step), [pack.is_some(), unpack.is_some()], program.mesh(), rank)
    }

    /// Sends a block on along an axis, and gets another from as far back.
    fn round_a_ring(input: &Buffer, output: &Buffer, axis: Axis, mesh: &Mesh, rank: usize) -> Self {
        let places = (output.places_travelled() + axis.size() - input.places_travelled()) % axis.size();
        let further = |places: usize| mesh.moved(rank, axis, (mesh.coordinate(rank, axis) + places) % axis.size());
        let mut group = vec![further(places), further(axis.size() - places)];
        group.dedup();
        let before = |rank: usize| input.shard(mesh, rank);
        let after = |rank: usize| output.shard(mesh, rank);
        Self {
            kind: Collective::Permute,
            reduction: None,
            position: 0,
            sent: Pieces::new(&input.ty, &before(rank), group.iter().copied().map(after), true, false),
            received: Pieces::new(&input.ty, &after(rank), group.iter().copied().map(before), false, false),
            group,
        }
    }

    /// `staged` says whether the program has a buffer to pack into, and one to unpack from.
    pub(crate) fn new(
        kind: Collective,
        (ty, from, step): (&TensorType, &Layout, &Step),
        staged: [bool; 2],
        mesh: &Mesh,
        rank: usize,
    ) -> Self {
        let group = match (kind, &step.axes[..]) {
            (Collective::Permute, &[a, b]) => {
                vec![mesh.moved(mesh.moved(rank, a, mesh.coordinate(rank, b)), b, mesh.coordinate(rank, a))]
            }
            _ => mesh.group(rank, &step.axes),
        };
        let (before, after) = (|rank| from.shard(ty, mesh, rank), |rank| step.to.shard(ty, mesh, rank));
        let reduces = matches!(kind, Collective::AllReduce | Collective::ReduceScatter);
        Self {
            kind,
            // A layout cannot be pending over half an axis, so a gradient that is summed over one shows no reduction.
            reduction: reduces.then(|| (from.reduction().unwrap_or(Reduction::Sum), ty.dtype())),
            position: group.iter().position(|&peer| peer == rank).unwrap_or(0),
            sent: Pieces::new(ty, &before(rank), group.iter().copied().map(after), true, staged[0]),
            received: Pieces::new(ty, &after(rank), group.iter().copied().map(before), false, staged[1]),
            group,
        }
    }

    /// Finds the pieces at these run-time sizes. It must come before the exchange.
    pub(crate) fn locate(&mut self, sizes: &[usize]) {
        self.sent.locate(sizes);
        self.received.locate(sizes);
    }

    /// The bytes that this rank needs from others, where an all-reduce is a reduce-scatter and an all-gather.
    pub(crate) fn bytes_taken(&self, rank: usize) -> u64 {
        let (count, parts) = (self.group.len(), &self.received.parts);
        if let (Collective::AllReduce, Some((_, dtype)), 3..) = (self.kind, self.reduction, count) {
            return (parts[0].len() + (count - 2) * chunk(parts[0].len(), dtype, count, self.position).len()) as u64;
        }
        self.group.iter().zip(parts).filter(|part| *part.0 != rank).map(|part| part.1.len() as u64).sum()
    }

    pub(crate) fn exchange(&self, peers: &mut dyn Communicator, send: &[u8], receive: &mut [u8]) -> Result<u64, Halt> {
        let Self { kind, reduction, position, .. } = *self;
        let (group, send_parts, receive_parts) = (&self.group, &self.sent.parts, &self.received.parts);
        peers.exchange(Exchange { kind, reduction, group, position, send, send_parts, receive, receive_parts })
    }
}
