//! One op or one step on every rank, with the kernels and collectives of a planned run.

use std::sync::{Arc, Mutex, PoisonError};

use shardwright_comm::Hop;
use shardwright_cpu::{Call, Cpu, Extent, Scratch, View};
use shardwright_ir::{DType, Layout, Mesh, Move, Op, Step, Tensor, TensorType};

use super::DistributedTensor;
use crate::Error;
use crate::board::Board;
use crate::convert::{Local, Remote};
use crate::panics::lock;
use crate::spawn::on_every_rank;
use crate::threads::Threads;

/// One rank's side of a collective.
struct Side {
    remote: Remote,
    packed: Option<Tensor>,
    unpacked: Option<Tensor>,
    output: Tensor,
}

pub(super) fn convert(tensor: &DistributedTensor, step: &Step) -> Result<Vec<Tensor>, Error> {
    let (ty, from, mesh) = (&tensor.ty, &tensor.layout, tensor.world.mesh());
    let (hop, board) = (Hop::new(ty, from, step), Arc::new(Board::new(mesh.ranks())));
    let output = |rank| Tensor::zeros(ty.dtype(), &step.to.shard(ty, mesh, rank).shape());
    let Move::Collective(kind) = step.kind else {
        return on_every_rank(&board, |rank| {
            let mut output = output(rank)?;
            Local::new(ty, from, step, mesh, rank).run(&[], tensor.shards[rank].bytes(), output.bytes_mut());
            Ok(output)
        });
    };
    // The buffers outlive the threads, since a rank that fails may still be read by its peers.
    let sides = on_every_rank(&board, |rank| {
        let remote = Remote::new(kind, (ty, from, step), [hop.packs(), hop.unpacks()], mesh, rank);
        let (packed, unpacked) =
            (hop.packs().then(|| tensor.shards[rank].clone()), hop.unpacks().then(|| output(rank)));
        Ok(Mutex::new(Side { remote, packed, unpacked: unpacked.transpose()?, output: output(rank)? }))
    })?;
    on_every_rank(&board, |rank| {
        let (Side { remote, packed, unpacked, output }, input) = (&mut *lock(&sides[rank]), &tensor.shards[rank]);
        remote.locate(&[]);
        packed.iter_mut().for_each(|packed| remote.sent.stage(&[], input.bytes(), packed.bytes_mut()));
        let (send, receive) = (packed.as_ref().unwrap_or(input), unpacked.as_mut().unwrap_or(output));
        remote.exchange(&mut Threads::new(board.clone(), rank), send.bytes(), receive.bytes_mut())?;
        unpacked.iter().for_each(|unpacked| remote.received.stage(&[], unpacked.bytes(), output.bytes_mut()));
        Ok(())
    })?;
    Ok(sides.into_iter().map(|side| side.into_inner().unwrap_or_else(PoisonError::into_inner).output).collect())
}

pub(super) fn compute(
    mesh: &Mesh,
    op: &Op,
    operands: &[DistributedTensor],
    ty: &TensorType,
    layout: &Layout,
) -> Result<Vec<Tensor>, Error> {
    on_every_rank(&Board::new(mesh.ranks()), |rank| {
        let shard = layout.shard(ty, mesh, rank);
        if *op == Op::Reshape {
            return Ok(Tensor::from_bytes(ty.dtype(), &shard.shape(), operands[0].shards[rank].bytes())?);
        }
        let mut inputs = Vec::new();
        for (index, DistributedTensor { ty, layout, shards, .. }) in operands.iter().enumerate() {
            let widened =
                op.is_widened_on_cpu(Some(index), ty.dtype()).then(|| shards[rank].cast(DType::F32)).transpose()?;
            inputs.push((widened, Extent::new(ty, &layout.shard(ty, mesh, rank))));
        }
        let operand = |index: usize| {
            let (widened, extent) = &inputs[index];
            let local = widened.as_ref().unwrap_or(&operands[index].shards[rank]);
            View { bytes: local.bytes(), dtype: local.dtype(), shape: local.shape(), extent, sizes: &[] }
        };
        let dtype = if op.is_widened_on_cpu(None, ty.dtype()) { DType::F32 } else { ty.dtype() };
        let (mut output, extent) = (Tensor::zeros(dtype, &shard.shape())?, Extent::new(ty, &shard));
        let shape = shard.shape();
        let result = View { bytes: &[], dtype, shape: &shape, extent: &extent, sizes: &[] };
        let call = Call { op, operands: operands.len(), operand: &operand, result, draw: None };
        Cpu::best().run(&call, output.bytes_mut(), &mut Scratch::new()).map_err(|error| error.within(op))?;
        Ok(if dtype == ty.dtype() { output } else { output.cast(ty.dtype())? })
    })
}
