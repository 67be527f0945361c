//! Ranks on NVIDIA GPUs.
//!
//! A rank has one allocation, laid out as the program says, and three streams. Its thread only puts work on those, and
//! waits once, at the end of a run. With a GPU for each rank, collectives go through [NCCL](nccl). Ranks that share
//! GPUs, which NCCL refuses, [copy](copies) from each other.

mod card;
mod connect;
mod copies;
mod courier;
mod groups;
mod nccl;
mod order;
mod placement;
mod replay;
mod status;
mod tasks;
mod watch;

use std::sync::Arc;

use shardwright_cuda::kernels::Address;
use shardwright_cuda::{Gpu, Stream};
use shardwright_ir::{self as ir, Weights};
use shardwright_passes::Program;

use self::card::Card;
use self::connect::{Streams, connect};
use self::copies::{Copies, Posts};
use self::courier::{Courier, NcclCourier, Places, ThreadCourier};
use self::groups::Groups;
use self::nccl::Nccl;
pub use self::placement::{Gpus, local_gpus};
use self::status::SharedStatus;
use crate::board::Board;
use crate::convert::Remote;
use crate::courier::outboxes_of;
use crate::error::Halt;
use crate::job::{Job, Limits};

use crate::rank::{Frame, Rank};
use crate::spawn::on_every_rank;
use crate::{Error, load};

/// About a layer, so that a GPU that is slow can be told from one that is stuck.
const PROGRESS_EVERY: usize = 32;

/// The streams of a rank, by their lane.
type Lanes<T> = [T; shardwright_passes::Lane::COUNT];

/// One rank's side of a collective, at this run's sizes.
struct Trade {
    instruction: usize,
    remote: Remote,
    send: Address,
    receive: Address,
}

/// What carries out collectives. Every rank makes the same calls in the same order.
trait Peers: Send {
    /// Puts collectives over the same axes on a stream. None of them touches another's buffers.
    fn exchange(&mut self, lane: usize, stream: &Stream, trades: &[Trade]) -> Result<(), Halt>;

    /// Says that the main stream has been given [`PROGRESS_EVERY`] more instructions.
    fn mark_progress(&mut self, _stream: &Stream) -> Result<(), ir::Error> {
        Ok(())
    }

    /// Says that a run begins, or that it has ended.
    fn set_running(&mut self, _is_running: bool) {}
}

/// Connects the ranks that this process holds, and then loads them. `checked` says whether the weights will do.
///
/// NCCL has its buffers before any arena is allocated, so a GPU that is too full says so then, with the bytes that it lacks.
pub(crate) fn start(
    program: &Program,
    (weights, moments): (&dyn Weights, &[&dyn Weights]),
    checked: Result<(), ir::Error>,
    job: Option<&'static Job>,
    board: &Arc<Board>,
) -> Result<Vec<Rank>, Error> {
    let (limits, status, groups) =
        (Limits::from_environment()?, SharedStatus::new(job, board)?, Groups::new(program, job.is_some()));
    let load = |rank: usize, lanes| {
        let frame = Frame::new(program, rank);
        let card = Card::load((program, rank, &frame), lanes, load::slices(program, rank, weights, moments), &status)?;
        Ok::<_, ir::Error>((frame, card))
    };
    let finish = |rank, (frame, card): (Frame, Card), peers, courier: Box<dyn Courier>| {
        Rank::new(program, rank, frame, Box::new(card.joined(peers, courier)))
    };
    if let Some(job) = job {
        let gpu = placement::in_job(job)?;
        job.settle("weights", checked)?;
        let streams = job.settle("GPU", Streams::new(gpu)).map_err(Error::of_device)?;
        let own = job.settle("NCCL", groups.ids(Some(job.rank()))).map_err(Error::of_device)?;
        let ids = job.all_gather("NCCL's ids", own.concat().as_flattened())?;
        let id = |group: usize, leader: usize| ids[leader].as_chunks().0[group];
        let watching = job.watching();
        let connected = Nccl::join(&groups, (job.rank(), gpu), &id, (limits, &status), board)
            .and_then(|peers| connect(&groups, job.rank(), &peers.communicators, &streams, &status).map(|()| peers));
        let peers = match connected {
            Ok(peers) => peers,
            // The others are waiting for this rank inside NCCL.
            Err(Halt::Failed(cause) | Halt::Lost(_, cause)) => job.abort(1, &cause.to_string()),
            Err(Halt::Aborted) => job.abort(1, "NCCL did not start"),
        };
        drop(watching);
        let loaded = load(job.rank(), streams.lanes)
            .and_then(|loaded| Ok((outboxes(program, job.rank(), &loaded.1, gpu, [gpu; 2])?, loaded)));
        let (outboxes, loaded) = job.settle("GPU's memory", loaded).map_err(Error::of_device)?;
        let courier = NcclCourier::new(peers.communicators.clone(), outboxes, streams.senders);
        return Ok(vec![finish(job.rank(), loaded, Box::new(peers), Box::new(courier))]);
    }

    checked?;
    let (gpus, is_shared) = placement::as_threads(program).map_err(Error::Device)?;
    let ids = if is_shared { Vec::new() } else { groups.ids(None).map_err(Error::Device)? };
    let posts = is_shared.then(|| Posts::new(&gpus)).transpose().map_err(Error::Device)?;
    let connected = on_every_rank(board, |rank| {
        let streams = Streams::new(gpus[rank])?;
        let peers: Box<dyn Peers> = match &posts {
            Some(posts) => Box::new(Copies::new(posts, board, rank)?),
            None => {
                let id = |group: usize, leader: usize| ids[leader][group];
                let peers = Nccl::join(&groups, (rank, gpus[rank]), &id, (limits, &status), board);
                // A peer that has joined already is waiting in a collective.
                let peers = peers.map_err(|halt| status.share(rank, halt))?;
                connect(&groups, rank, &peers.communicators, &streams, &status)?;
                Box::new(peers)
            }
        };
        Ok((streams.lanes, peers))
    })?;
    let (lanes, peers): (Vec<_>, Vec<_>) = connected.into_iter().unzip();
    let loaded = on_every_rank(board, |rank| Ok(load(rank, lanes[rank].clone())?))?;
    let of_rank = |(rank, (_, card)): (usize, &(Frame, Card))| {
        let stride = program.mesh().ranks();
        let readers = [stride, gpus.len() - stride].map(|distance| gpus[(rank + distance) % gpus.len()]);
        outboxes(program, rank, card, gpus[rank], readers)
    };
    let outboxes = loaded.iter().enumerate().map(of_rank).collect::<Result<_, _>>().map_err(Error::Device)?;
    let courier = ThreadCourier { board: board.clone(), outboxes };
    let ranks = loaded.into_iter().zip(peers).enumerate();
    Ok(ranks.map(|(rank, (loaded, peers))| finish(rank, loaded, peers, Box::new(courier.clone()))).collect())
}

/// A rank's outboxes, which streams of `readers` empty: that of the next stage, and that of the one before.
fn outboxes(
    program: &Program,
    rank: usize,
    card: &Card,
    gpu: &'static Gpu,
    readers: [&'static Gpu; 2],
) -> Result<[Places; 2], ir::Error> {
    let [forward, backward] = outboxes_of(program, rank);
    Ok([
        Places::new(forward, card.buffers(), gpu, readers[0])?,
        Places::new(backward, card.buffers(), gpu, readers[1])?,
    ])
}
