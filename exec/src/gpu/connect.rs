//! A first use of each of a rank's communicators, before its arena is allocated.
//!
//! NCCL takes a link's buffers only when that is first used, and a communicator with sends has been seen to take 3.3 GB. A
//! first send also waits for its receiver, which a schedule's sends must never do.

use std::sync::Arc;

use shardwright_cuda::kernels::Address;
use shardwright_cuda::nccl::Calls;
use shardwright_cuda::{Gpu, Stream};
use shardwright_ir::{Collective, DType, Error, Reduction};

use super::Lanes;
use super::courier::{RECEIVER, SENDER};
use super::groups::{Groups, Kind};
use super::nccl::Communicators;
use super::status::SharedStatus;
use crate::error::Halt;
use crate::wait::Patience;

/// The streams of a rank: those of its lanes, and those that send to the next stage and to the one before.
pub(super) struct Streams {
    pub(super) lanes: Lanes<Arc<Stream>>,
    pub(super) senders: [Stream; 2],
}

impl Streams {
    pub(super) fn new(gpu: &'static Gpu) -> Result<Self, Error> {
        let stream = || Stream::new(gpu);
        Ok(Self { lanes: [stream()?, stream()?, stream()?].map(Arc::new), senders: [stream()?, stream()?] })
    }
}

/// A failure ends all ranks, whose peers may be waiting for it.
pub(super) fn connect(
    groups: &Groups<'_>,
    rank: usize,
    communicators: &Communicators,
    streams: &Streams,
    status: &SharedStatus,
) -> Result<(), Halt> {
    let program = groups.program;
    let stage = program.stage_of_rank(rank);
    if groups.kinds.is_empty() {
        return Ok(());
    }
    let gpu = streams.lanes[0].gpu();
    // A byte to send, and one to receive from each peer.
    let scratch = gpu.allocate(1 + program.ranks()).map_err(|cause| status.pass(rank, cause))?;
    let from = scratch.address();
    let use_each = || {
        streams.lanes[0].upload(&[0], from)?;
        for (index, kind) in groups.kinds.iter().enumerate() {
            let own = groups.of.range(program.instructions_of(stage));
            let users: Vec<usize> = own.filter(|&(_, &other)| other == index).map(|(&user, _)| user).collect();
            let Some((communicator, members)) = users.first().and_then(|&user| communicators.of(user)) else {
                continue;
            };
            let stream = match *kind {
                Kind::Channel(channel) if channel.from == stage => &streams.senders[channel.direction as usize],
                _ => &streams.lanes[program.instructions()[users[0]].lane() as usize],
            };
            communicator.group(stream, |calls| match *kind {
                Kind::Channel(channel) if channel.from == stage => calls.send(from, RECEIVER, 1),
                Kind::Channel(_) => calls.receive(SENDER, from + 1, 1),
                Kind::Along(..) if users.iter().any(|&user| has_sends(groups, user)) => {
                    greet_each(calls, rank, members, from)
                }
                _ => calls.all_reduce((Reduction::Max, DType::U8), from, from + 1, 1),
            })?;
            Patience::new(program.ranks()).until(|| stream.is_idle() != Ok(false) || status.has_failed());
            status.check()?;
            stream.synchronize()?;
        }
        Ok(())
    };
    communicators.watched().set_running(true);
    let outcome = use_each().map_err(|halt| status.share(rank, halt));
    communicators.watched().set_running(false);
    if outcome.is_err() {
        // Freeing waits for all of the GPU's work.
        std::mem::forget(scratch);
    }
    outcome
}

/// Whether a collective may be made of sends and receives. All ranks find the same, whatever their own shards are.
fn has_sends(groups: &Groups<'_>, instruction: usize) -> bool {
    let program = groups.program;
    let instruction = &program.instructions()[instruction];
    let input = &program.buffers()[instruction.inputs[0]];
    let largest_shard: usize = input.layout.local_shape(&input.ty, &[]).iter().product();
    let parts: usize = input.layout.splits().iter().map(|split| split.axis.size()).product();
    let may_shrink = input.layout.splits().iter().any(|split| input.ty.sizes()[split.dim].symbol().is_some());
    match instruction.collective() {
        Some(Collective::AllReduce | Collective::ReduceScatter) => false,
        Some(Collective::AllGather) => may_shrink || largest_shard * parts != input.ty.elements(),
        _ => true,
    }
}

fn greet_each(calls: &Calls, rank: usize, members: &[usize], from: Address) -> Result<(), Error> {
    for (peer, _) in members.iter().enumerate().filter(|&(_, &member)| member != rank) {
        calls.send(from, peer, 1)?;
        calls.receive(peer, from + 1 + peer as Address, 1)?;
    }
    Ok(())
}
