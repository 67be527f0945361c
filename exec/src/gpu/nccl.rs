//! Collectives through NCCL, with a communicator for each set of mesh axes that the program uses, on each stream.
//!
//! NCCL's own all-gather and reduce-scatter take equal parts in order. Any other is made of sends and receives, or of a
//! reduce for each rank, in one group. Every rank of a group sees the same parts, and so chooses alike.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Instant;

use shardwright_cuda::kernels::Address;
use shardwright_cuda::nccl::{Calls, Communicator, Id};
use shardwright_cuda::{Gpu, Stream};
use shardwright_ir::{Collective, Error};

use super::groups::Groups;
use super::status::SharedStatus;
use super::watch::{PROGRESS, TICK, Watch, Watched};
use super::{PROGRESS_EVERY, Peers, Trade};
use crate::board::Board;
use crate::error::Halt;
use crate::job::{Limits, TIMEOUT, named};
use crate::spawn::STACK_BYTES;

/// A rank's communicators, by the instructions that use them.
#[derive(Clone)]
pub(super) struct Communicators {
    watched: Arc<Watched>,
    of: Arc<BTreeMap<usize, usize>>,
}

impl Communicators {
    pub(super) fn watched(&self) -> &Watched {
        &self.watched
    }

    /// An instruction's communicator with its ranks, unless it has no peers.
    pub(super) fn of(&self, instruction: usize) -> Option<&(Communicator, Vec<usize>)> {
        self.of.get(&instruction).map(|&position| &self.watched.communicators[position])
    }
}

pub(super) struct Nccl {
    rank: usize,
    pub(super) communicators: Communicators,
    /// It closes them as it is dropped.
    _watch: Watch,
    /// If the ranks are threads: their board, and the numbers of those on this rank's stage.
    threads: Option<(Arc<Board>, Vec<usize>)>,
}

impl Nccl {
    /// `id` gives that of a group, from its first rank.
    pub(super) fn join(
        groups: &Groups<'_>,
        (rank, gpu): (usize, &'static Gpu),
        id: &dyn Fn(usize, usize) -> Id,
        (limits, status): (Limits, &Arc<SharedStatus>),
        board: &Arc<Board>,
    ) -> Result<Self, Halt> {
        let join = |group: usize| {
            let members = groups.members(group, rank);
            let (id, place, count) = (id(group, members[0]), position(&members, rank), members.len());
            // NCCL waits for a missing rank for ever, so it does that on a thread that can be left behind.
            let ((joined, waiting), begun) = (mpsc::channel(), Instant::now());
            let thread = thread::Builder::new()
                .stack_size(STACK_BYTES)
                .spawn(move || joined.send(Communicator::join(gpu, &id, place, count)));
            thread.map_err(|error| Error::new(format!("a thread for NCCL did not start: {error}")))?;
            loop {
                match waiting.recv_timeout(TICK) {
                    Ok(communicator) => return Ok((communicator?, members)),
                    Err(_) if board.is_aborted() => return Err(Halt::Aborted),
                    Err(RecvTimeoutError::Timeout) if begun.elapsed() < limits.start() => {}
                    Err(_) => {
                        let cause = format!(
                            "NCCL did not connect {} within {} s",
                            named(&members),
                            limits.start().as_secs_f64()
                        );
                        let help = format!("NCCL_DEBUG=INFO makes NCCL say more; {TIMEOUT} times five is this limit");
                        return Err(Error::new(cause).with_help(help).into());
                    }
                }
            }
        };
        let program = groups.program;
        let stage = program.stage_of_rank(rank);
        let joined: Vec<usize> =
            (0..groups.kinds.len()).filter(|&kind| !groups.members(kind, rank).is_empty()).collect();
        let communicators = joined.iter().copied().map(join).collect::<Result<_, Halt>>()?;
        let own = groups.of.range(program.instructions_of(stage));
        let of: BTreeMap<usize, usize> =
            own.map(|(&index, kind)| (index, joined.partition_point(|other| other < kind))).collect();

        let instructions = program.instructions();
        let collectives =
            of.iter().map(|(&index, &group)| (index, (super::tasks::describe(&instructions[index]), group)));
        let marks = |lane: usize| match lane {
            PROGRESS => program.instructions_of(stage).len() / PROGRESS_EVERY + 1,
            _ => 2 * of.keys().filter(|&&index| instructions[index].lane() as usize == lane).count(),
        };
        let watched =
            Arc::new(Watched::new((rank, gpu), communicators, collectives.collect(), std::array::from_fn(marks))?);
        let first = rank - program.position_of(rank);
        let threads = status.job.is_none().then(|| (board.clone(), (first..first + program.mesh().ranks()).collect()));
        let watch = Watch::start(&watched, status)?;
        Ok(Self { rank, communicators: Communicators { watched, of: Arc::new(of) }, _watch: watch, threads })
    }
}

fn position(members: &[usize], rank: usize) -> usize {
    members.iter().position(|&member| member == rank).unwrap_or(0)
}

/// Whether the parts are as long as each other, and lie end to end.
fn are_even(parts: &[Range<usize>]) -> bool {
    parts.windows(2).all(|pair| pair[0].len() == pair[1].len() && pair[0].end == pair[1].start)
}

impl Trade {
    /// The address and the length of what goes to a place in the group, and of what comes from it.
    fn pieces(&self, place: usize) -> [(Address, usize); 2] {
        let ends = [(self.send, &self.remote.sent), (self.receive, &self.remote.received)];
        ends.map(|(start, pieces)| (start + pieces.parts[place].start as Address, pieces.parts[place].len()))
    }

    /// Whether NCCL also moves what this rank has for itself.
    fn is_native(&self) -> bool {
        self.remote.reduction.is_some()
            || self.remote.kind == Collective::AllGather && are_even(&self.remote.received.parts)
    }

    fn call(&self, calls: &Calls, rank: usize, members: &[usize]) -> Result<(), Error> {
        let (group, [(from, sent), (to, received)]) = (&self.remote.group, self.pieces(0));
        match (self.remote.reduction, self.remote.kind) {
            (Some(how), Collective::AllReduce) => calls.all_reduce(how, from, to, received),
            (Some(how), _) if are_even(&self.remote.sent.parts) => calls.reduce_scatter(how, from, to, sent),
            (Some(how), _) => (0..group.len()).try_for_each(|root| {
                let [(from, bytes), _] = self.pieces(root);
                calls.reduce(how, from, (root, to), bytes)
            }),
            (None, _) if self.is_native() => calls.all_gather(from, to, received),
            (None, _) => group.iter().enumerate().filter(|(_, peer)| **peer != rank).try_for_each(|(place, &peer)| {
                let ([(from, sent), (to, received)], peer) = (self.pieces(place), position(members, peer));
                calls.send(from, peer, sent).and_then(|()| calls.receive(peer, to, received))
            }),
        }
    }
}

impl Peers for Nccl {
    fn exchange(&mut self, lane: usize, stream: &Stream, trades: &[Trade]) -> Result<(), Halt> {
        let watched = self.communicators.watched();
        let group = self.communicators.of(trades[0].instruction);
        for trade in trades.iter().filter(|trade| group.is_none() || !trade.is_native()) {
            if let Some(own) = trade.remote.group.iter().position(|&peer| peer == self.rank) {
                let [(from, bytes), (to, _)] = trade.pieces(own);
                stream.copy((stream.gpu(), from), to, bytes)?;
            }
        }
        let Some((communicator, members)) = group else { return Ok(()) };
        // Threads share the driver's locks. One that went on could block in the driver behind its own collective, as when
        // cuBLAS loads a kernel or the stream is full, and keep a peer from launching its side of that.
        let meet = || {
            let Some((board, stage)) = &self.threads else { return Ok(()) };
            let stays_on_the_stage = members.iter().all(|member| stage.binary_search(member).is_ok());
            board.meet(self.rank, if stays_on_the_stage { stage } else { members })
        };
        watched.mark(lane, stream, trades[0].instruction)?;
        meet()?;
        communicator
            .group(stream, |calls| trades.iter().try_for_each(|trade| trade.call(calls, self.rank, members)))?;
        meet()?;
        Ok(watched.mark(lane, stream, trades[0].instruction)?)
    }

    fn mark_progress(&mut self, stream: &Stream) -> Result<(), Error> {
        self.communicators.watched().mark(PROGRESS, stream, 0)
    }

    fn set_running(&mut self, is_running: bool) {
        self.communicators.watched().set_running(is_running);
    }
}
