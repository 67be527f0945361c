//! How ranks that are threads wait for each other.
//!
//! Two ranks count their meetings with each other, apart from those with any third. So the stages of a pipeline, which make
//! different numbers of collectives, can never take one meeting for another.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

use shardwright_passes::stages::Direction;

use crate::error::Halt;
use crate::wait::Patience;

/// The counters that fill two cache lines, which a processor may fetch together.
const COUNTERS_IN_A_LINE: usize = 16;

/// Counters that one rank writes. They share no cache line with another's, so that waiting on one rank disturbs no other.
#[derive(Debug, Default)]
#[repr(align(128))]
struct Line([AtomicUsize; COUNTERS_IN_A_LINE]);

/// What one rank shows the others.
#[derive(Debug, Default)]
#[repr(align(128))]
pub(crate) struct Post {
    pub(crate) send: AtomicPtr<u8>,
    pub(crate) send_parts: AtomicPtr<Range<usize>>,
    pub(crate) parts: AtomicUsize,
    pub(crate) receive: AtomicPtr<u8>,
    /// By direction, the messages that it has put in its outbox, and those that have been taken out.
    sent: [AtomicUsize; 2],
    taken: [AtomicUsize; 2],
}

/// What the ranks of a session share.
#[derive(Debug)]
pub(crate) struct Board {
    pub(crate) posts: Vec<Post>,
    /// For each rank, how often it has come to meet each other one.
    meetings: Vec<Line>,
    aborted: AtomicBool,
    patience: Patience,
}

/// One rank's messages to another stage.
#[derive(Clone, Copy)]
pub(crate) struct Queue {
    pub(crate) sender: usize,
    pub(crate) direction: Direction,
}

impl Board {
    pub(crate) fn new(ranks: usize) -> Self {
        Self {
            posts: (0..ranks).map(|_| Post::default()).collect(),
            meetings: (0..ranks * ranks.div_ceil(COUNTERS_IN_A_LINE)).map(|_| Line::default()).collect(),
            aborted: AtomicBool::new(false),
            patience: Patience::new(ranks),
        }
    }

    pub(crate) fn ranks(&self) -> usize {
        self.posts.len()
    }

    /// Makes every rank that waits for a peer give up.
    pub(crate) fn abort(&self) {
        self.aborted.store(true, Release);
    }

    /// Readies the board for a run. No rank may be running. A run that was not aborted has left every count in step.
    pub(crate) fn reset(&self) {
        if self.aborted.swap(false, Relaxed) {
            let messages = self.posts.iter().flat_map(|post| post.sent.iter().chain(&post.taken));
            for counter in self.meetings.iter().flat_map(|line| &line.0).chain(messages) {
                counter.store(0, Relaxed);
            }
        }
    }

    pub(crate) fn is_aborted(&self) -> bool {
        self.aborted.load(Acquire)
    }

    fn meetings(&self, rank: usize, peer: usize) -> &AtomicUsize {
        let line = rank * self.ranks().div_ceil(COUNTERS_IN_A_LINE) + peer / COUNTERS_IN_A_LINE;
        &self.meetings[line].0[peer % COUNTERS_IN_A_LINE]
    }

    /// Waits until each of a group has come to meet this rank. Each must name this rank in its own group.
    pub(crate) fn meet(&self, rank: usize, group: &[usize]) -> Result<(), Halt> {
        for &peer in group {
            count(self.meetings(rank, peer));
        }
        for &peer in group {
            self.wait_for(self.meetings(peer, rank), self.meetings(rank, peer).load(Relaxed))?;
        }
        Ok(())
    }

    /// Waits for room in an outbox of so many messages, and has `write` fill it. That gets the message's number.
    pub(crate) fn send(
        &self,
        Queue { sender, direction }: Queue,
        depth: usize,
        write: impl FnOnce(usize) -> Result<(), Halt>,
    ) -> Result<(), Halt> {
        let Post { sent, taken, .. } = &self.posts[sender];
        let number = sent[direction as usize].load(Relaxed);
        self.wait_for(&taken[direction as usize], (number + 1).saturating_sub(depth))?;
        write(number)?;
        count(&sent[direction as usize]);
        Ok(())
    }

    /// Waits for the next message, and has `read` take it. That gets its number.
    pub(crate) fn receive(
        &self,
        Queue { sender, direction }: Queue,
        read: impl FnOnce(usize) -> Result<(), Halt>,
    ) -> Result<(), Halt> {
        let Post { sent, taken, .. } = &self.posts[sender];
        let number = taken[direction as usize].load(Relaxed);
        self.wait_for(&sent[direction as usize], number + 1)?;
        read(number)?;
        count(&taken[direction as usize]);
        Ok(())
    }

    fn wait_for(&self, counter: &AtomicUsize, least: usize) -> Result<(), Halt> {
        let has_come = || counter.load(Acquire) >= least;
        self.patience.until(|| has_come() || self.is_aborted());
        if has_come() { Ok(()) } else { Err(Halt::Aborted) }
    }
}

/// Only one thread writes any counter.
fn count(counter: &AtomicUsize) {
    counter.store(counter.load(Relaxed) + 1, Release);
}

#[cfg(test)]
mod tests {
    use super::Board;

    #[test]
    fn meetings_with_other_ranks_do_not_stand_in_for_one_with_this_rank() {
        let board = Board::new(3);
        std::thread::scope(|scope| {
            scope.spawn(|| (0..5).for_each(|_| assert!(board.meet(1, &[1, 2]).is_ok())));
            (0..5).for_each(|_| assert!(board.meet(2, &[1, 2]).is_ok()));
        });
        // Rank 1 has been to five meetings and rank 0 to none, but rank 1 has never come for rank 0.
        board.abort();
        assert!(board.meet(0, &[0, 1]).is_err());
    }
}
