//! Messages between the GPU ranks of two pipeline stages.
//!
//! A sender's main stream copies the tensors into its outbox, and goes on. Threads then copy from each other's outboxes.
//! Processes send from theirs through NCCL, on a stream for each direction.

use std::sync::Arc;

use shardwright_cuda::kernels::Address;
use shardwright_cuda::{Event, Gpu, Stream};
use shardwright_ir::Error;
use shardwright_passes::padded;
use shardwright_passes::stages::Outbox;

use super::nccl::Communicators;
use crate::board::Board;
use crate::courier::Link;
use crate::error::Halt;

/// One rank's side of a message, at this task's sizes and offsets.
pub(super) struct Message {
    pub(super) instruction: usize,
    pub(super) link: Link,
    /// The address and the bytes of each tensor.
    pub(super) tensors: Vec<(Address, usize)>,
}

/// Where a tensor of a message lies on this rank, and where in the sender's outbox.
struct Piece {
    own: Address,
    posted: Address,
    bytes: usize,
}

impl Message {
    pub(super) fn bytes(&self) -> u64 {
        self.tensors.iter().map(|&(_, bytes)| bytes as u64).sum()
    }

    fn pieces(&self, mut posted: Address) -> impl Iterator<Item = Piece> {
        self.tensors.iter().filter(|&&(_, bytes)| bytes > 0).map(move |&(own, bytes)| {
            let piece = Piece { own, posted, bytes };
            posted += padded(bytes as u64);
            piece
        })
    }

    fn post(&self, stream: &Stream, place: Address) -> Result<(), Error> {
        self.pieces(place).try_for_each(|piece| stream.copy((stream.gpu(), piece.own), piece.posted, piece.bytes))
    }
}

/// Both calls only put work on the rank's main stream, though they may wait for a peer to do the same.
pub(super) trait Courier: Send {
    fn send(&mut self, stream: &Stream, message: &Message) -> Result<(), Halt>;

    fn receive(&mut self, stream: &Stream, message: &Message) -> Result<(), Halt>;
}

/// The room of one message in an outbox.
struct Place {
    address: Address,
    filled: Event,
    emptied: Event,
}

/// An outbox, in a rank's memory.
pub(super) struct Places {
    gpu: &'static Gpu,
    places: Vec<Place>,
}

impl Places {
    /// `memory` is where the rank's offsets count from. A stream of `reader` empties it.
    pub(super) fn new(outbox: Outbox, memory: Address, gpu: &'static Gpu, reader: &'static Gpu) -> Result<Self, Error> {
        let place = |index: usize| {
            let address = memory + (outbox.offset + index * outbox.message_bytes) as Address;
            Ok(Place { address, filled: Event::new(gpu)?, emptied: Event::new(reader)? })
        };
        Ok(Self { gpu, places: (0..outbox.depth).map(place).collect::<Result<_, Error>>()? })
    }

    fn of(&self, number: usize) -> &Place {
        &self.places[number % self.places.len()]
    }

    fn fill(&self, number: usize, stream: &Stream, message: &Message) -> Result<&Place, Error> {
        let place = self.of(number);
        if number >= self.places.len() {
            stream.wait_for(&place.emptied)?;
        }
        message.post(stream, place.address)?;
        stream.record(&place.filled).map(|()| place)
    }
}

#[derive(Clone)]
pub(super) struct ThreadCourier {
    pub(super) board: Arc<Board>,
    /// By rank and direction.
    pub(super) outboxes: Arc<[[Places; 2]]>,
}

impl Courier for ThreadCourier {
    fn send(&mut self, stream: &Stream, message: &Message) -> Result<(), Halt> {
        let link = message.link;
        let outbox = &self.outboxes[link.sender][link.direction as usize];
        self.board
            .send(link.queue(), outbox.places.len(), |number| Ok(outbox.fill(number, stream, message).map(drop)?))
    }

    fn receive(&mut self, stream: &Stream, message: &Message) -> Result<(), Halt> {
        let link = message.link;
        let outbox = &self.outboxes[link.sender][link.direction as usize];
        self.board.receive(link.queue(), |number| {
            let place = outbox.of(number);
            stream.wait_for(&place.filled)?;
            for piece in message.pieces(place.address) {
                stream.copy((outbox.gpu, piece.posted), piece.own, piece.bytes)?;
            }
            Ok(stream.record(&place.emptied)?)
        })
    }
}

pub(super) struct NcclCourier {
    communicators: Communicators,
    lanes: Vec<Lane>,
}

/// The sends of one direction.
struct Lane {
    outbox: Places,
    stream: Stream,
    sent: usize,
}

/// The sender and the receiver in a channel's communicator.
pub(super) const SENDER: usize = 0;
pub(super) const RECEIVER: usize = 1;

impl NcclCourier {
    /// `senders` has the stream that sends in each direction.
    pub(super) fn new(communicators: Communicators, outboxes: [Places; 2], senders: [Stream; 2]) -> Self {
        let used = outboxes.iter().rposition(|outbox| !outbox.places.is_empty()).map_or(0, |last| last + 1);
        let lanes =
            outboxes.into_iter().zip(senders).take(used).map(|(outbox, stream)| Lane { stream, outbox, sent: 0 });
        Self { communicators, lanes: lanes.collect() }
    }
}

impl Courier for NcclCourier {
    fn send(&mut self, stream: &Stream, message: &Message) -> Result<(), Halt> {
        let lane = &mut self.lanes[message.link.direction as usize];
        let place = lane.outbox.fill(lane.sent, stream, message)?;
        lane.sent += 1;
        lane.stream.wait_for(&place.filled)?;
        if let Some((communicator, _)) = self.communicators.of(message.instruction) {
            communicator.group(&lane.stream, |calls| {
                message.pieces(place.address).try_for_each(|piece| calls.send(piece.posted, RECEIVER, piece.bytes))
            })?;
        }
        Ok(lane.stream.record(&place.emptied)?)
    }

    fn receive(&mut self, stream: &Stream, message: &Message) -> Result<(), Halt> {
        let Some((communicator, _)) = self.communicators.of(message.instruction) else { return Ok(()) };
        self.communicators.watched().mark(0, stream, message.instruction)?;
        communicator.group(stream, |calls| {
            message.pieces(0).try_for_each(|piece| calls.receive(SENDER, piece.own, piece.bytes))
        })?;
        Ok(self.communicators.watched().mark(0, stream, message.instruction)?)
    }
}
