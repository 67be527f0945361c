//! Ranks on NVIDIA GPUs.
//!
//! A rank has one allocation, laid out as the program says, and three streams. Its thread only puts work on those, and
//! waits once, at the end of a run. With a GPU for each rank, collectives go through [NCCL](nccl). Ranks that share
//! GPUs, which NCCL refuses, [copy](copies) from each other.

mod card;
mod copies;
mod courier;
mod groups;
mod nccl;
mod order;
mod placement;
mod status;
mod tasks;
mod watch;

use std::sync::{Arc, Mutex};

use shardwright_cuda::kernels::Address;
use shardwright_cuda::{Gpu, Stream};
use shardwright_ir::{self as ir, Weights};
use shardwright_passes::Program;

use self::card::Card;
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
use crate::panics::lock;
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

/// Loads the ranks that this process holds, and then connects them. `checked` says whether the weights will do.
///
/// All load before any connects, since NCCL would wait for a rank that has run out of memory.
pub(crate) fn start(
    program: &Program,
    (weights, moments): (&dyn Weights, &[&dyn Weights]),
    checked: Result<(), ir::Error>,
    job: Option<&'static Job>,
    board: &Arc<Board>,
) -> Result<Vec<Rank>, Error> {
    let (limits, status, groups) =
        (Limits::from_environment()?, SharedStatus::new(job, board)?, Groups::new(program, job.is_some()));
    let load = |rank: usize, gpu| {
        let frame = Frame::new(program, rank);
        let card = Card::load((program, rank, &frame), gpu, load::slices(program, rank, weights, moments), &status)?;
        Ok::<_, ir::Error>((frame, card))
    };
    let finish = |rank, (frame, card): (Frame, Card), peers, courier: Box<dyn Courier>| {
        Rank::new(program, rank, frame, Box::new(card.joined(peers, courier)))
    };
    if let Some(job) = job {
        let gpu = placement::in_job(job)?;
        job.settle("weights", checked)?;
        let loaded = job.settle("GPU's memory", load(job.rank(), gpu)).map_err(Error::of_device)?;
        let own = job.settle("NCCL", groups.ids(Some(job.rank()))).map_err(Error::of_device)?;
        let ids = job.all_gather("NCCL's ids", own.concat().as_flattened())?;
        let id = |group: usize, leader: usize| ids[leader].as_chunks().0[group];
        let _watching = job.watching();
        let connect = || {
            let peers = Nccl::join(&groups, (job.rank(), gpu), &id, (limits, &status), board)?;
            let outboxes = outboxes(program, job.rank(), &loaded.1, gpu, [gpu; 2])?;
            let courier = NcclCourier::new(peers.communicators.clone(), outboxes)?;
            let (stream, scratch) = loaded.1.scratch();
            courier.connect(&groups, job.rank(), stream, scratch)?;
            Ok((courier, peers))
        };
        let (courier, peers) = match connect() {
            Ok(connected) => connected,
            // The others are waiting for this rank inside NCCL.
            Err(Halt::Failed(cause) | Halt::Lost(_, cause)) => job.abort(1, &cause.to_string()),
            Err(Halt::Aborted) => job.abort(1, "NCCL did not start"),
        };
        return Ok(vec![finish(job.rank(), loaded, Box::new(peers), Box::new(courier))]);
    }

    checked?;
    let (gpus, is_shared) = placement::as_threads(program).map_err(Error::Device)?;
    let ids = if is_shared { Vec::new() } else { groups.ids(None).map_err(Error::Device)? };
    let loaded = on_every_rank(board, |rank| Ok(load(rank, gpus[rank])?))?;
    let of_rank = |(rank, (_, card)): (usize, &(Frame, Card))| {
        let stride = program.mesh().ranks();
        let readers = [stride, gpus.len() - stride].map(|distance| gpus[(rank + distance) % gpus.len()]);
        outboxes(program, rank, card, gpus[rank], readers)
    };
    let outboxes = loaded.iter().enumerate().map(of_rank).collect::<Result<_, _>>().map_err(Error::Device)?;
    let courier = ThreadCourier { board: board.clone(), outboxes };
    let loaded: Vec<_> = loaded.into_iter().map(|one| Mutex::new(Some(one))).collect();
    let posts = is_shared.then(|| Posts::new(&gpus)).transpose().map_err(Error::Device)?;
    on_every_rank(board, |rank| {
        let peers: Box<dyn Peers> = match &posts {
            Some(posts) => Box::new(Copies::new(posts, board, rank)?),
            None => {
                let id = |group: usize, leader: usize| ids[leader][group];
                Box::new(Nccl::join(&groups, (rank, gpus[rank]), &id, (limits, &status), board)?)
            }
        };
        Ok(finish(rank, lock(&loaded[rank]).take().ok_or(Halt::Aborted)?, peers, Box::new(courier.clone())))
    })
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
