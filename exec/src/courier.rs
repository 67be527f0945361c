//! Messages between the CPU ranks of two pipeline stages.
//!
//! A sender copies its tensors into its outbox, end to end, and goes on. It waits only if that is full.

use std::sync::{Arc, Mutex};

use shardwright_passes::Program;
use shardwright_passes::stages::{Channel, Direction, Outbox};

use crate::board::{Board, Queue};
use crate::error::Halt;
use crate::job::Job;
use crate::panics::lock;

/// One rank's end of a channel.
#[derive(Clone, Copy)]
pub(crate) struct Link {
    pub(crate) direction: Direction,
    pub(crate) sender: usize,
    pub(crate) receiver: usize,
}

impl Link {
    pub(crate) fn new(program: &Program, channel: Channel, rank: usize) -> Self {
        let on = |stage: usize| stage * program.mesh().ranks() + program.position_of(rank);
        Self { direction: channel.direction, sender: on(channel.from), receiver: on(channel.to) }
    }

    pub(crate) fn queue(self) -> Queue {
        Queue { sender: self.sender, direction: self.direction }
    }
}

/// A rank's outboxes. Those of a program without stages are empty.
pub(crate) fn outboxes_of(program: &Program, rank: usize) -> [Outbox; 2] {
    program.stages().map(|stages| stages.stages[program.stage_of_rank(rank)].outboxes).unwrap_or_default()
}

fn empty_messages(outbox: Outbox) -> impl Iterator<Item = Vec<u8>> {
    (0..outbox.depth).map(move |_| Vec::with_capacity(outbox.message_bytes))
}

pub(crate) trait Courier: Send {
    /// Sends what `fill` appends to an empty message.
    fn send(&mut self, link: Link, fill: &dyn Fn(&mut Vec<u8>)) -> Result<(), Halt>;

    /// Waits for a message of so many bytes, and shows it to `read`.
    fn receive(&mut self, link: Link, bytes: usize, read: &mut dyn FnMut(&[u8])) -> Result<(), Halt>;

    /// Says that a run has ended.
    fn flush(&mut self) {}
}

type SharedOutbox = Vec<Mutex<Vec<u8>>>;

/// The outboxes of ranks that are threads. A receiver reads straight from its sender's.
#[derive(Clone)]
pub(crate) struct ThreadCourier {
    board: Arc<Board>,
    /// By rank and direction.
    outboxes: Arc<[[SharedOutbox; 2]]>,
}

impl ThreadCourier {
    pub(crate) fn new(program: &Program, board: &Arc<Board>) -> Self {
        let of_rank = |rank| outboxes_of(program, rank).map(|outbox| empty_messages(outbox).map(Mutex::new).collect());
        Self { board: board.clone(), outboxes: (0..board.ranks()).map(of_rank).collect() }
    }
}

impl Courier for ThreadCourier {
    fn send(&mut self, link: Link, fill: &dyn Fn(&mut Vec<u8>)) -> Result<(), Halt> {
        let outbox = &self.outboxes[link.sender][link.direction as usize];
        self.board.send(link.queue(), outbox.len(), |number| {
            let mut message = lock(&outbox[number % outbox.len()]);
            message.clear();
            fill(&mut message);
            Ok(())
        })
    }

    fn receive(&mut self, link: Link, _bytes: usize, read: &mut dyn FnMut(&[u8])) -> Result<(), Halt> {
        let outbox = &self.outboxes[link.sender][link.direction as usize];
        self.board.receive(link.queue(), |number| {
            read(&lock(&outbox[number % outbox.len()]));
            Ok(())
        })
    }
}

/// The outboxes of a rank that is a process.
pub(crate) struct JobCourier {
    job: &'static Job,
    /// By direction, the messages that are not on their way.
    spare: [Vec<Vec<u8>>; 2],
    inbox: Vec<u8>,
}

impl JobCourier {
    pub(crate) fn new(program: &Program, job: &'static Job) -> Self {
        let spare = outboxes_of(program, job.rank()).map(|outbox| empty_messages(outbox).collect());
        Self { job, spare, inbox: Vec::new() }
    }

    fn reclaim(&self, lane: usize) -> Option<Vec<u8>> {
        self.job.with_parcels(|parcels, wait| parcels.reclaim(lane, wait))
    }
}

impl Courier for JobCourier {
    fn send(&mut self, link: Link, fill: &dyn Fn(&mut Vec<u8>)) -> Result<(), Halt> {
        let lane = link.direction as usize;
        let mut message = self.spare[lane].pop().or_else(|| self.reclaim(lane)).unwrap_or_default();
        message.clear();
        fill(&mut message);
        self.job.with_parcels(|parcels, _| parcels.dispatch(link.receiver, lane, message));
        Ok(())
    }

    fn receive(&mut self, link: Link, bytes: usize, read: &mut dyn FnMut(&[u8])) -> Result<(), Halt> {
        self.inbox.resize(bytes, 0);
        let lane = link.direction as usize;
        self.job.with_parcels(|parcels, wait| parcels.collect(link.sender, lane, &mut self.inbox, wait));
        read(&self.inbox);
        Ok(())
    }

    fn flush(&mut self) {
        for lane in 0..self.spare.len() {
            while let Some(message) = self.reclaim(lane) {
                self.spare[lane].push(message);
            }
        }
    }
}
