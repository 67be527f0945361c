//! How the ranks find each other: all greet rank 0, which tells them where the others listen.
//!
//! Every other rank listens only on the address from which it reached rank 0, and no rank listens once all have met.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use shardwright_ir::Error;

use super::handshake::{Credentials, Greeting, SECRET, Stranger};
use super::place::{PORT, Place};
use crate::{TIMEOUT, named};

/// How long a listener sleeps when no one calls, and a caller before it tries again.
const POLL: Duration = Duration::from_millis(2);
const PAUSE: Duration = Duration::from_millis(10);
/// How long one attempt to connect may take.
const ATTEMPT: Duration = Duration::from_secs(5);
/// How many more callers than ranks may be waiting to be admitted. Each takes an open file.
const SPARE_STRANGERS: usize = 64;
/// An entry of rank 0's answer: an IPv6 address, and a port.
const ENTRY: usize = 16 + 2;

/// A socket to each rank but this one.
pub(super) fn meet(
    place: &Place,
    credentials: &Credentials,
    rank: usize,
    ranks: usize,
    limit: Duration,
) -> Result<BTreeMap<usize, TcpStream>, Error> {
    if rank >= ranks {
        return Err(Error::new(format!("this process is rank {rank}, of only {ranks}")));
    }
    let meeting = Meeting { credentials, rank, ranks, begun: Instant::now(), limit };
    let outcome = if rank == 0 { meeting.lead(place) } else { meeting.follow(place) };
    outcome.map_err(|error| {
        Error::new(format!("the ranks did not meet at {place}: {error}")).with_help(format!(
            "check MASTER_ADDR and {SECRET}; {PORT} names another port; {TIMEOUT} times five is the time to join"
        ))
    })
}

struct Meeting<'a> {
    credentials: &'a Credentials,
    rank: usize,
    ranks: usize,
    begun: Instant,
    limit: Duration,
}

struct Caller {
    socket: TcpStream,
    listens: SocketAddr,
}

impl Meeting<'_> {
    fn lead(&self, place: &Place) -> io::Result<BTreeMap<usize, TcpStream>> {
        let callers = self.admit(&place.listen()?, &Vec::from_iter(1..self.ranks))?;
        let table: Vec<u8> = callers.values().flat_map(|caller| encode(caller.listens)).collect();
        let mut sockets = BTreeMap::new();
        for (peer, mut caller) in callers {
            caller.socket.write_all(&table)?;
            sockets.insert(peer, caller.socket);
        }
        Ok(sockets)
    }

    fn follow(&self, place: &Place) -> io::Result<BTreeMap<usize, TcpStream>> {
        let mut listener = None;
        let mut leader = self.call(0, place.address()?, |own_address| {
            let bound = listener.insert(TcpListener::bind(SocketAddr::new(own_address, 0))?);
            Ok(bound.local_addr()?.port())
        })?;
        let listener = listener.expect("rank 0 was told its port");

        // Rank 0 knows who is missing, so it gets to give up first.
        leader.set_read_timeout(self.limit.checked_add(ATTEMPT))?;
        let mut table = vec![0; ENTRY * (self.ranks - 1)];
        leader.read_exact(&mut table).map_err(|_| io::Error::other("rank 0 gave up"))?;
        let addresses: BTreeMap<usize, SocketAddr> = (1..).zip(table.as_chunks().0.iter().map(decode)).collect();

        let mut sockets = BTreeMap::from([(0, leader)]);
        let mut order = calling_order(&addresses).into_iter();
        for peer in order.by_ref().take_while(|&peer| peer != self.rank) {
            sockets.insert(peer, self.call(peer, addresses[&peer], |_| Ok(0))?);
        }
        let callers = self.admit(&listener, order.as_slice())?;
        sockets.extend(callers.into_iter().map(|(peer, caller)| (peer, caller.socket)));
        Ok(sockets)
    }

    /// Connects to a peer. `own_port` is given the address of this end, and returns the port to tell the peer.
    fn call(
        &self,
        peer: usize,
        address: SocketAddr,
        mut own_port: impl FnMut(IpAddr) -> io::Result<u16>,
    ) -> io::Result<TcpStream> {
        loop {
            let failure = match connect(address) {
                Ok(mut socket) => {
                    let port = own_port(socket.local_addr()?.ip())?;
                    socket.set_read_timeout(Some(self.limit.saturating_sub(self.begun.elapsed()).max(PAUSE)))?;
                    match self.credentials.greet(&mut socket, Greeting { caller: self.rank, listener: peer, port }) {
                        Ok(Ok(())) => return Ok(socket),
                        Ok(Err(mismatch)) => {
                            return Err(io::Error::other(format!("what listens for rank {peer} {mismatch}")));
                        }
                        // A listener with too many callers hangs up on some.
                        Err(error) => error,
                    }
                }
                Err(error) => error,
            };
            if self.begun.elapsed() > self.limit {
                return Err(io::Error::other(format!("rank {peer} did not answer within {}: {failure}", self.time())));
            }
            thread::sleep(PAUSE);
        }
    }

    /// Waits for these ranks to call. All callers are heard at once, so none can hold up another.
    fn admit(&self, listener: &TcpListener, expected: &[usize]) -> io::Result<BTreeMap<usize, Caller>> {
        listener.set_nonblocking(true)?;
        let mut callers = BTreeMap::new();
        let mut strangers = VecDeque::new();
        let mut last_mismatch = None;
        while callers.len() < expected.len() {
            if self.begun.elapsed() > self.limit {
                let mut missing: Vec<usize> =
                    expected.iter().copied().filter(|rank| !callers.contains_key(rank)).collect();
                missing.sort_unstable();
                let refused = last_mismatch.map(|mismatch| format!(", and a caller was refused that {mismatch}"));
                let refused = refused.unwrap_or_default();
                let cause = format!("{} did not join the job within {}{refused}", named(&missing), self.time());
                return Err(io::Error::other(cause));
            }
            match listener.accept() {
                Ok((socket, from)) => strangers.extend(Stranger::challenge(socket).map(|stranger| (stranger, from))),
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::ConnectionAborted) => {
                    thread::sleep(POLL);
                }
                // Hanging up on a stranger frees an open file.
                Err(error) => drop(strangers.pop_front().ok_or(error)?),
            }
            if strangers.len() > expected.len() + SPARE_STRANGERS {
                strangers.pop_front();
            }
            for (mut stranger, from) in std::mem::take(&mut strangers) {
                match stranger.hear(self.credentials, self.rank) {
                    Ok(Ok(Greeting { caller: rank, port, .. })) => {
                        let caller = Caller { socket: stranger.socket, listens: SocketAddr::new(from.ip(), port) };
                        if !expected.contains(&rank) || callers.insert(rank, caller).is_some() {
                            return Err(io::Error::other(format!("two processes say that they are rank {rank}")));
                        }
                    }
                    Ok(Err(mismatch)) => last_mismatch = Some(mismatch),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => strangers.push_back((stranger, from)),
                    Err(_) => {}
                }
            }
        }
        Ok(callers)
    }

    fn time(&self) -> String {
        format!("{} s", self.limit.as_secs_f64())
    }
}

fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = TcpStream::connect_timeout(&address, ATTEMPT)?;
    // With no listener yet, the system may pick that very port for this end, and join the two.
    if socket.local_addr()? == address {
        return Err(ErrorKind::ConnectionRefused.into());
    }
    Ok(socket)
}

/// The ranks after 0, in an order in which each calls those before it.
///
/// Those that reached rank 0 over loopback come last. They can call other hosts, but other hosts cannot call them.
fn calling_order(addresses: &BTreeMap<usize, SocketAddr>) -> Vec<usize> {
    let mut order: Vec<usize> = addresses.keys().copied().collect();
    order.sort_by_key(|rank| addresses[rank].ip().is_loopback());
    order
}

fn encode(address: SocketAddr) -> Vec<u8> {
    let host = match address.ip() {
        IpAddr::V4(host) => host.to_ipv6_mapped(),
        IpAddr::V6(host) => host,
    };
    [&host.octets()[..], &address.port().to_le_bytes()].concat()
}

fn decode(&[ref host @ .., low, high]: &[u8; ENTRY]) -> SocketAddr {
    SocketAddr::new(Ipv6Addr::from(*host).to_canonical(), u16::from_le_bytes([low, high]))
}

#[cfg(test)]
mod tests;
