//! Collectives between threads: each rank reads what it needs straight from its peers' buffers.
//!
//! A rank posts where its buffers are and meets its peers; it then reads, and meets them again.
//! Invariant: a rank writes to nothing that it has posted, and posts nothing new, until that second meeting
//! shows that every peer has finished reading. A rank that fails or is aborted runs no further instruction, and
//! the session keeps all memory until every rank has stopped.
#![expect(unsafe_code, reason = "peers read each other's arenas in place; a staging copy would double the traffic")]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use shardwright_cpu::Cpu;
use shardwright_ir::{Collective, DType, Error, Reduction};

use crate::board::Board;
use crate::communicator::{Communicator, Exchange, chunk, fold};
use crate::error::Halt;

/// One rank's place at the board.
pub(crate) struct Threads {
    board: Arc<Board>,
    rank: usize,
    cpu: Cpu,
}

impl Threads {
    pub(crate) fn new(board: Arc<Board>, rank: usize) -> Self {
        Self { board, rank, cpu: Cpu::best() }
    }

    fn meet(&self, group: &[usize]) -> Result<(), Halt> {
        self.board.meet(self.rank, group)
    }

    /// The bytes that a peer has posted for the rank at `position`.
    ///
    /// # Safety
    /// The caller has met the peer since it posted, and drops the slice before the meeting that ends the exchange.
    unsafe fn posted<'a>(&self, peer: usize, position: usize, expected: usize) -> Result<&'a [u8], Halt> {
        let post = &self.board.posts[peer];
        // SAFETY: the peer's parts are alive and unchanged, by the module's invariant.
        let parts = unsafe { std::slice::from_raw_parts(post.send_parts.load(Relaxed), post.parts.load(Relaxed)) };
        let part = parts.get(position).filter(|part| part.len() == expected);
        let part = part.ok_or_else(|| Error::new(format!("rank {peer} did not send the {expected} bytes expected")))?;
        // SAFETY: so is its buffer, and it checked before posting that every part lies within that.
        Ok(unsafe { std::slice::from_raw_parts(post.send.load(Relaxed).add(part.start), part.len()) })
    }

    /// Combines `range` of what every peer posted into `out`, in the group's order.
    ///
    /// # Safety
    /// As for [`posted`](Self::posted).
    unsafe fn reduce(&self, terms: &Terms<'_>, range: Range<usize>, out: &mut [u8]) -> Result<u64, Halt> {
        // SAFETY: the caller's promise.
        let term = |place: usize| unsafe { self.posted(terms.group[place], terms.position, terms.length) };
        let term = |place| Ok(&term(place)?[range.clone()]);
        fold(self.cpu, (terms.reduction, terms.dtype), terms.group.len(), term, out)?;
        Ok((range.len() * (terms.group.len() - 1)) as u64)
    }

    /// A reduce-scatter and then an all-gather, so that a rank reads twice the buffer whatever the group's size.
    ///
    /// # Safety
    /// As for [`posted`](Self::posted); and `receive` is this rank's posted buffer of `terms.length` bytes.
    unsafe fn all_reduce(&self, terms: &Terms<'_>, receive: *mut u8) -> Result<u64, Halt> {
        let chunk = |place| chunk(terms.length, terms.dtype, terms.group.len(), place);
        let own = chunk(terms.position);
        // SAFETY: the chunk lies within `receive`, and peers read it only after the next meeting.
        let mut taken = unsafe {
            self.reduce(terms, own.clone(), std::slice::from_raw_parts_mut(receive.add(own.start), own.len()))
        }?;
        self.meet(terms.group)?;
        for (place, &peer) in terms.group.iter().enumerate().filter(|&(place, _)| place != terms.position) {
            let (theirs, from) = (chunk(place), self.board.posts[peer].receive.load(Relaxed));
            // SAFETY: the peer's buffer is as long as the part that it posted, which `posted` compares with ours. It
            // has finished this chunk and now writes only the others, while peers read only our own chunk.
            unsafe {
                self.posted(peer, terms.position, terms.length)?;
                std::ptr::copy_nonoverlapping(from.add(theirs.start), receive.add(theirs.start), theirs.len());
            }
            taken += theirs.len() as u64;
        }
        Ok(taken)
    }
}

/// The terms of a reduction: one part of `length` bytes from each of the group.
struct Terms<'a> {
    group: &'a [usize],
    position: usize,
    length: usize,
    reduction: Reduction,
    dtype: DType,
}

impl Communicator for Threads {
    fn exchange(&mut self, exchange: Exchange<'_>) -> Result<u64, Halt> {
        let Exchange { kind, reduction, group, position, send, send_parts, receive, receive_parts } = exchange;
        let in_two_phases = kind == Collective::AllReduce && group.len() > 2;
        assert!(
            send_parts.iter().all(|part| part.end <= send.len() && (!in_two_phases || part.len() == receive.len()))
        );
        let (post, length) = (&self.board.posts[self.rank], receive.len());
        post.send.store(send.as_ptr().cast_mut(), Relaxed);
        post.send_parts.store(send_parts.as_ptr().cast_mut(), Relaxed);
        post.parts.store(send_parts.len(), Relaxed);
        let target = receive.as_mut_ptr();
        post.receive.store(target, Relaxed);
        self.meet(group)?;
        let mut taken = 0;
        match reduction.map(|(reduction, dtype)| Terms { group, position, length, reduction, dtype }) {
            // SAFETY: here and below, the group has just met, and no slice outlives the statement.
            Some(terms) if in_two_phases => taken = unsafe { self.all_reduce(&terms, target) }?,
            // SAFETY: as above.
            Some(terms) => taken = unsafe { self.reduce(&terms, 0..length, receive) }?,
            None => {
                for (&peer, part) in group.iter().zip(receive_parts).filter(|(_, part)| !part.is_empty()) {
                    // SAFETY: as above.
                    receive[part.clone()].copy_from_slice(unsafe { self.posted(peer, position, part.len()) }?);
                    taken += if peer == self.rank { 0 } else { part.len() as u64 };
                }
            }
        }
        self.meet(group)?;
        Ok(taken)
    }
}
