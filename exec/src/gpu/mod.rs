//! Ranks on NVIDIA GPUs.
//!
//! A rank has one allocation, laid out as the program says, and three streams. Its thread only puts work on those, and
//! waits once, at the end of a run. With a GPU for each rank, collectives go through [NCCL](nccl). Ranks that share
//! GPUs, which NCCL refuses, [copy](copies) from each other.

mod card;
mod copies;
mod nccl;
mod order;
mod placement;
mod status;
mod tasks;
mod watch;

use std::sync::Arc;

use shardwright_cuda::Stream;
use shardwright_cuda::kernels::Address;
use shardwright_ir::{self as ir, Weights};
use shardwright_passes::Program;

use self::card::Card;
use self::copies::{Copies, Posts};
use self::nccl::{Groups, Nccl};
pub use self::placement::{Gpus, local_gpus};
use self::status::SharedStatus;
use crate::convert::Remote;
use crate::error::Halt;
use crate::job::{Job, Limits};
use crate::panics::lock;
use crate::rank::{Frame, Rank};
use crate::spawn::on_every_rank;
use crate::threads::Board;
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
    let (limits, status, groups) = (Limits::from_environment()?, SharedStatus::new(job, board)?, Groups::new(program));
    let load = |rank: usize, gpu| {
        let frame = Frame::new(program, rank);
        let card = Card::load((program, rank, &frame), gpu, load::slices(program, rank, weights, moments), &status)?;
        Ok::<_, ir::Error>((frame, card))
    };
    let finish =
        |rank, (frame, card): (Frame, Card), peers| Rank::new(program, rank, frame, Box::new(card.joined(peers)));
    if let Some(job) = job {
        let gpu = placement::in_job(job)?;
        job.settle("weights", checked)?;
        let loaded = job.settle("GPU's memory", load(job.rank(), gpu)).map_err(Error::of_device)?;
        let own = job.settle("NCCL", groups.ids(Some(job.rank()))).map_err(Error::of_device)?;
        let ids = job.all_gather("NCCL's ids", own.concat().as_flattened())?;
        let id = |group: usize, leader: usize| ids[leader].as_chunks().0[group];
        let _watching = job.watching();
        let peers = match Nccl::join(&groups, (job.rank(), gpu), &id, (limits, &status), board) {
            Ok(peers) => peers,
            // The others are waiting for this rank inside NCCL.
            Err(Halt::Failed(cause) | Halt::Lost(_, cause)) => job.abort(1, &cause.to_string()),
            Err(Halt::Aborted) => job.abort(1, "NCCL did not start"),
        };
        return Ok(vec![finish(job.rank(), loaded, Box::new(peers))]);
    }

    checked?;
    let (gpus, is_shared) = placement::as_threads(program.mesh()).map_err(Error::Device)?;
    let ids = if is_shared { Vec::new() } else { groups.ids(None).map_err(Error::Device)? };
    let loaded = on_every_rank(board, |rank| Ok(std::sync::Mutex::new(Some(load(rank, gpus[rank])?))))?;
    let posts = is_shared.then(|| Posts::new(&gpus)).transpose().map_err(Error::Device)?;
    on_every_rank(board, |rank| {
        let peers: Box<dyn Peers> = match &posts {
            Some(posts) => Box::new(Copies::new(posts, board, rank)?),
            None => {
                let id = |group: usize, leader: usize| ids[leader][group];
                Box::new(Nccl::join(&groups, (rank, gpus[rank]), &id, (limits, &status), board)?)
            }
        };
        Ok(finish(rank, lock(&loaded[rank]).take().ok_or(Halt::Aborted)?, peers))
    })
}
