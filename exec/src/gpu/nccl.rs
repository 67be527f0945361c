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
use shardwright_cuda::nccl::{self, Calls, Communicator, Id};
use shardwright_cuda::{Gpu, Stream};
use shardwright_ir::{Axis, Collective, Error};
use shardwright_passes::Program;

use super::status::SharedStatus;
use super::watch::{PROGRESS, TICK, Watch, Watched};
use super::{PROGRESS_EVERY, Peers, Trade};
use crate::error::Halt;
use crate::job::{Limits, TIMEOUT, named};
use crate::threads::Board;

/// The communicators that a program needs, in the order in which every rank joins them.
pub(super) struct Groups<'a> {
    program: &'a Program,
    /// The stream and the axes of each.
    all: Vec<(usize, &'a [Axis])>,
    /// That of each collective, by its instruction. A group of one rank has none.
    of: BTreeMap<usize, usize>,
}

impl<'a> Groups<'a> {
    pub(super) fn new(program: &'a Program) -> Self {
        let (mut all, mut of) = (Vec::new(), BTreeMap::new());
        for (index, one) in program.instructions().iter().enumerate() {
            let Some(hop) = one.collective().and(program.hop(one)) else { continue };
            if hop.axes.iter().any(|axis| axis.size() > 1) {
                let key = (one.lane() as usize, hop.axes);
                let place = all.iter().position(|other| *other == key).unwrap_or(all.len());
                all.extend((place == all.len()).then_some(key));
                of.insert(index, place);
            }
        }
        Self { program, all, of }
    }

    fn members(&self, group: usize, rank: usize) -> Vec<usize> {
        self.program.mesh().group(rank, self.all[group].1)
    }

    /// For one rank or for all, an id for each group. Only the first of a group's ranks has a real one.
    pub(super) fn ids(&self, only: Option<usize>) -> Result<Vec<Vec<Id>>, Error> {
        if !self.all.is_empty() {
            nccl::load()?;
        }
        let id = |rank, group| if self.members(group, rank)[0] == rank { nccl::new_id() } else { Ok([0; _]) };
        let ranks = only.map_or(0..self.program.mesh().ranks(), |rank| rank..rank + 1);
        ranks.map(|rank| (0..self.all.len()).map(|group| id(rank, group)).collect()).collect()
    }
}

pub(super) struct Nccl {
    rank: usize,
    of: BTreeMap<usize, usize>,
    watch: Watch,
    /// If the ranks are threads: their board, and all their numbers.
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
            let thread = thread::Builder::new().spawn(move || joined.send(Communicator::join(gpu, &id, place, count)));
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
        let communicators = (0..groups.all.len()).map(join).collect::<Result<_, Halt>>()?;
        let instructions = groups.program.instructions();
        let collectives =
            groups.of.iter().map(|(&index, &group)| (index, (super::tasks::describe(&instructions[index]), group)));
        let marks = |lane: usize| match lane {
            PROGRESS => instructions.len() / PROGRESS_EVERY + 1,
            _ => 2 * groups.of.values().filter(|&&group| groups.all[group].0 == lane).count(),
        };
        let watched = Watched::new((rank, gpu), communicators, collectives.collect(), std::array::from_fn(marks))?;
        let threads = status.job.is_none().then(|| (board.clone(), (0..board.ranks()).collect()));
        Ok(Self { rank, of: groups.of.clone(), watch: Watch::start(watched, status)?, threads })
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
        let (watched, group) = (self.watch.watched(), self.of.get(&trades[0].instruction));
        for trade in trades.iter().filter(|trade| group.is_none() || !trade.is_native()) {
            if let Some(own) = trade.remote.group.iter().position(|&peer| peer == self.rank) {
                let [(from, bytes), (to, _)] = trade.pieces(own);
                stream.copy((stream.gpu(), from), to, bytes)?;
            }
        }
        let Some((communicator, members)) = group.map(|&group| &watched.communicators[group]) else { return Ok(()) };
        // Threads share the driver's locks. One that went on could block in the driver behind its own collective, as when
        // cuBLAS loads a kernel or the stream is full, and keep a peer from launching its side of that.
        let meet = || self.threads.as_ref().map_or(Ok(()), |(board, all)| board.meet(self.rank, all));
        watched.mark(lane, stream, trades[0].instruction)?;
        meet()?;
        communicator
            .group(stream, |calls| trades.iter().try_for_each(|trade| trade.call(calls, self.rank, members)))?;
        meet()?;
        Ok(watched.mark(lane, stream, trades[0].instruction)?)
    }

    fn mark_progress(&mut self, stream: &Stream) -> Result<(), Error> {
        self.watch.watched().mark(PROGRESS, stream, 0)
    }

    fn set_running(&mut self, is_running: bool) {
        self.watch.watched().set_running(is_running);
    }
}
