//! How the ranks of a communicator talk, whether they are threads or processes: each appends to a file that all read.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// The rank has joined. `count` is the number of ranks, and `peer` its GPU.
    Hello,
    Send,
    Recv,
    AllReduce,
    AllGather,
    ReduceScatter,
    Reduce,
}

const KINDS: [Kind; 7] =
    [Kind::Hello, Kind::Send, Kind::Recv, Kind::AllReduce, Kind::AllGather, Kind::ReduceScatter, Kind::Reduce];

/// What ranks must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Terms {
    pub(super) kind: Kind,
    pub(super) count: usize,
    pub(super) dtype: usize,
    pub(super) reduction: usize,
    /// The other end, or the root.
    pub(super) peer: usize,
}

/// A rank's word that it has begun an operation, with what it puts in.
#[derive(Debug)]
pub(super) struct Message {
    pub(super) terms: Terms,
    pub(super) payload: Vec<u8>,
}

const HEADER: usize = size_of::<[usize; 6]>();

/// What one rank has begun that concerns the reader, and that the reader has not yet finished with.
#[derive(Debug, Default)]
pub(super) struct Inbox {
    /// The hello is the first.
    pub(super) collectives: VecDeque<Message>,
    pub(super) sends: VecDeque<Message>,
    pub(super) receives: VecDeque<Message>,
    file: Option<File>,
    unread: Vec<u8>,
}

impl Inbox {
    pub(super) fn queue(&mut self, kind: Kind) -> &mut VecDeque<Message> {
        match kind {
            Kind::Send => &mut self.sends,
            Kind::Recv => &mut self.receives,
            _ => &mut self.collectives,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.collectives.is_empty() && self.sends.is_empty() && self.receives.is_empty()
    }
}

#[derive(Debug)]
pub(super) struct Wire {
    pub(super) rank: usize,
    pub(super) inboxes: Vec<Inbox>,
    stem: PathBuf,
    own: File,
}

impl Wire {
    /// Fails if this rank has joined before.
    pub(super) fn join(folder: &Path, id: &str, rank: usize, ranks: usize) -> std::io::Result<Self> {
        let stem = folder.join(id);
        let own = File::create_new(stem.with_extension(rank.to_string()))?;
        Ok(Self { rank, inboxes: (0..ranks).map(|_| Inbox::default()).collect(), stem, own })
    }

    pub(super) fn post(&mut self, Terms { kind, count, dtype, reduction, peer }: Terms, payload: &[u8]) {
        let header = [kind as usize, count, dtype, reduction, peer, payload.len()];
        self.own.write_all(&[bytemuck::cast_slice(&header), payload].concat()).expect("the disk has room");
    }

    /// Takes in all whole messages.
    pub(super) fn poll(&mut self) {
        for (rank, inbox) in self.inboxes.iter_mut().enumerate() {
            if inbox.file.is_none() {
                inbox.file = File::open(self.stem.with_extension(rank.to_string())).ok();
            }
            if let Some(file) = &mut inbox.file {
                file.take(u64::MAX).read_to_end(&mut inbox.unread).expect("a rank's file can be read");
            }
            let mut at = 0;
            while let Some(header) = inbox.unread.get(at..at + HEADER) {
                let [kind, count, dtype, reduction, peer, length] = bytemuck::pod_read_unaligned::<[usize; 6]>(header);
                let Some(payload) = inbox.unread.get(at + HEADER..at + HEADER + length) else { break };
                let terms = Terms { kind: KINDS[kind], count, dtype, reduction, peer };
                if !matches!(terms.kind, Kind::Send | Kind::Recv) || peer == self.rank {
                    let message = Message { terms, payload: payload.to_vec() };
                    inbox.queue(terms.kind).push_back(message);
                }
                at += HEADER + length;
            }
            inbox.unread.drain(..at);
        }
    }
}
