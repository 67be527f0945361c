//! The wire over TCP, for GPU ranks whose launcher has no MPI. Their collectives go through NCCL, so it carries only
//! meetings, NCCL's ids, the watchdog's notes and the pieces of outputs.
//!
//! Each pair of ranks has one socket, which never blocks. Whoever holds its lock moves its bytes along in both
//! directions, so notes pass while a transfer waits.

mod handshake;
mod place;
mod rendezvous;

use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::Mutex;
use std::time::Duration;

use shardwright_ir::Error;

pub(super) use self::handshake::Credentials;
pub(super) use self::place::{Hosts, Place};
use crate::wire::{Parcels, Part, Wait, Wire};
use shardwright_base::parallel::lock;

const DATA: usize = 0;
const NOTE: usize = 1;
/// A message starts with its kind, and its length in four bytes.
const HEAD: usize = 5;

pub(super) struct Sockets {
    rank: usize,
    host: String,
    /// For each rank but this one.
    links: Vec<Option<Mutex<Link>>>,
}

struct Link {
    socket: TcpStream,
    outgoing: VecDeque<u8>,
    /// The start of the next message, and the whole ones of each kind.
    incoming: Vec<u8>,
    messages: [VecDeque<Vec<u8>>; 2],
    lost: Option<String>,
}

impl Link {
    fn post(&mut self, kind: usize, bytes: &[u8]) {
        self.outgoing.push_back(kind as u8);
        self.outgoing.extend((bytes.len() as u32).to_le_bytes());
        self.outgoing.extend(bytes);
        self.send();
    }

    fn send(&mut self) {
        while !self.outgoing.is_empty() && self.lost.is_none() {
            match self.socket.write(self.outgoing.as_slices().0) {
                Ok(count) => drop(self.outgoing.drain(..count)),
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => return,
                Err(error) => self.lost = Some(error.to_string()),
            }
        }
    }

    fn pump(&mut self) {
        self.send();
        match self.socket.read_to_end(&mut self.incoming) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => self.lost = Some(error.to_string()),
            Ok(_) => self.lost = Some("its process has ended".to_owned()),
        }
        while let Some((&[kind, a, b, c, d], rest)) = self.incoming.split_first_chunk()
            && let Some(message) = rest.get(..u32::from_le_bytes([a, b, c, d]) as usize).map(<[u8]>::to_vec)
        {
            self.incoming.drain(..HEAD + message.len());
            self.messages[usize::from(kind).min(NOTE)].push_back(message);
        }
    }
}

impl Sockets {
    /// Waits for all ranks, but no longer than the limit.
    pub(super) fn join(
        place: &Place,
        credentials: &Credentials,
        rank: usize,
        ranks: usize,
        limit: Duration,
    ) -> Result<Self, Error> {
        let link = |socket: TcpStream| {
            socket.set_nodelay(true).and_then(|()| socket.set_nonblocking(true))?;
            let (outgoing, incoming, messages, lost) = Default::default();
            Ok(Mutex::new(Link { socket, outgoing, incoming, messages, lost }))
        };
        let mut sockets = rendezvous::meet(place, credentials, rank, ranks, limit)?;
        let links = (0..ranks).map(|peer| sockets.remove(&peer).map(link).transpose());
        let links =
            links.collect::<std::io::Result<_>>().map_err(|error| Error::new(format!("a socket failed: {error}")))?;
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        Ok(Self { rank, host, links })
    }

    fn link(&self, peer: usize) -> std::sync::MutexGuard<'_, Link> {
        lock(self.links[peer].as_ref().expect("no rank is its own peer"))
    }
}

impl Wire for Sockets {
    fn rank(&self) -> usize {
        self.rank
    }

    fn ranks(&self) -> usize {
        self.links.len()
    }

    fn host(&self) -> &str {
        &self.host
    }

    fn parcels(&self) -> Option<&dyn Parcels> {
        None
    }

    fn transfer(
        &self,
        (send, sends): (&[u8], &mut dyn Iterator<Item = Part>),
        (receive, receives): (&mut [u8], &mut dyn Iterator<Item = Part>),
        wait: Wait<'_>,
    ) -> Result<(), (usize, String)> {
        let post = |(peer, part): Part| {
            self.link(peer).post(DATA, &send[part]);
            peer
        };
        let takers: Vec<usize> = sends.map(post).collect();
        let until = |peer: usize, holds: fn(&Link) -> bool| {
            wait(peer, &|| {
                takers.iter().for_each(|&taker| self.link(taker).send());
                let mut link = self.link(peer);
                link.pump();
                holds(&link) || link.lost.is_some()
            });
            let link = self.link(peer);
            if holds(&link) { Ok(link) } else { Err((peer, link.lost.clone().unwrap_or_default())) }
        };
        for (peer, part) in receives {
            let message = until(peer, |link| !link.messages[DATA].is_empty())?.messages[DATA].pop_front();
            let message = message.filter(|message| message.len() == part.len());
            let message =
                message.ok_or_else(|| (peer, format!("it did not send the {} bytes expected", part.len())))?;
            receive[part].copy_from_slice(&message);
        }
        // A peer that is lost by now may only have left, and is blamed by whoever needs something of it.
        takers
            .iter()
            .try_for_each(|&peer| until(peer, |link| link.outgoing.is_empty() || link.lost.is_some()).map(drop))
    }

    fn has_lost(&self, peer: usize) -> bool {
        self.links.get(peer).into_iter().flatten().any(|link| lock(link).lost.is_some())
    }

    fn post_note(&self, peer: usize, note: Vec<u8>) {
        self.links.get(peer).into_iter().flatten().for_each(|link| lock(link).post(NOTE, &note));
    }

    fn take_note(&self) -> Option<(usize, Vec<u8>)> {
        self.links.iter().enumerate().find_map(|(peer, link)| {
            let mut link = lock(link.as_ref()?);
            link.pump();
            Some((peer, link.messages[NOTE].pop_front()?))
        })
    }

    fn abort(&self, _status: u8, farewell: &[u8]) {
        // Told so, the others end without a word. Otherwise each would report that it had lost this rank.
        (0..self.ranks()).for_each(|peer| self.post_note(peer, farewell.to_vec()));
    }

    /// The system closes the sockets, and delivers what they still hold.
    fn close(&self) {}
}
