//! How the ranks find each other: all greet rank 0, which tells them where the others listen.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};
use std::{env, thread};

use shardwright_ir::Error;

use crate::job::{Fingerprint, TIMEOUT, named};

/// The variable by which `shardwright launch` marks its ranks.
pub(in crate::job) const JOB: &str = "SHARDWRIGHT_JOB";
const PORT: &str = "SHARDWRIGHT_PORT";
/// From PyTorch's port to ours. The ports of jobs that share a host are often neighbours, or round numbers.
const OFFSET: u16 = 137;
const PAUSE: Duration = Duration::from_millis(10);
/// How long one attempt to connect may take, and a caller to say who it is.
const ATTEMPT: Duration = Duration::from_secs(5);
/// A greeting: a hash of the job's names and size, the rank, and the port that it listens on.
const GREETING: usize = 8 + 4 + 2;
/// An entry of rank 0's answer: an IPv6 address, and a port.
const ENTRY: usize = 16 + 2;

/// Where rank 0 listens.
pub(in crate::job) struct Place {
    host: String,
    port: u16,
    /// Whether all ranks are on this host, so that nothing need listen beyond loopback.
    is_local: bool,
}

struct Caller {
    socket: TcpStream,
    listens: SocketAddr,
}

impl Place {
    /// None unless the environment names a host and a port, as PyTorch's launchers do.
    pub(in crate::job) fn from_environment() -> Option<Result<Self, Error>> {
        let variable =
            |name: &str| env::var(name).ok().map(|text| text.trim().to_owned()).filter(|text| !text.is_empty());
        let host = variable("MASTER_ADDR")?.trim_matches(['[', ']']).to_owned();
        // PyTorch's own store has MASTER_PORT.
        let (name, offset) = if variable(PORT).is_some() { (PORT, 0) } else { ("MASTER_PORT", OFFSET) };
        let text = variable(name)?;
        let port = text.parse::<u16>().ok().filter(|&port| port > 0).and_then(|port| port.checked_add(offset));
        let is_local = host == "localhost"
            || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
            || variable("LOCAL_WORLD_SIZE").is_some_and(|local| Some(local) == variable("WORLD_SIZE"));
        let wrong = || {
            Error::new(format!("{name} is `{text}`")).with_help(format!("give a port from 1 to {}", u16::MAX - offset))
        };
        Some(port.map(|port| Self { host, port, is_local }).ok_or_else(wrong))
    }

    /// A socket to each rank but this one.
    pub(super) fn meet(&self, rank: usize, ranks: usize, limit: Duration) -> Result<Vec<Option<TcpStream>>, Error> {
        let Self { host, port, .. } = self;
        let names = [JOB, "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "SLURM_JOB_ID"].map(env::var_os);
        let job = Fingerprint::default().shown((env!("CARGO_PKG_VERSION"), names, ranks)).finish();
        let meeting = Meeting { job, rank, ranks, begun: Instant::now(), limit };
        let help = format!("check MASTER_ADDR; {PORT} names another port; {TIMEOUT} times five is the time to join");
        let outcome = match self.first() {
            _ if rank >= ranks => return Err(Error::new(format!("this process is rank {rank}, of only {ranks}"))),
            Ok(first) if rank == 0 => meeting.lead(self.listen(first, *port)),
            Ok(first) => meeting.follow(first, self.listen(first, 0)),
            Err(error) => Err(error),
        };
        outcome.map_err(|error| {
            Error::new(format!("the ranks did not meet at port {port} of {host}: {error}")).with_help(help)
        })
    }

    fn first(&self) -> io::Result<SocketAddr> {
        if self.is_local {
            return Ok((Ipv4Addr::LOCALHOST, self.port).into());
        }
        let all = (&*self.host, self.port).to_socket_addrs()?;
        all.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| io::Error::other("the host has no address"))
    }

    fn listen(&self, first: SocketAddr, port: u16) -> io::Result<TcpListener> {
        let address: IpAddr = match first {
            _ if self.is_local => first.ip(),
            SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let listener = TcpListener::bind((address, port))?;
        listener.set_nonblocking(true).map(|()| listener)
    }
}

struct Meeting {
    job: u64,
    rank: usize,
    ranks: usize,
    begun: Instant,
    limit: Duration,
}

impl Meeting {
    fn lead(&self, listener: io::Result<TcpListener>) -> io::Result<Vec<Option<TcpStream>>> {
        let mut callers = self.admit(&listener?)?;
        let entry = |Caller { listens, .. }: &Caller| {
            let address = match listens.ip() {
                IpAddr::V4(address) => address.to_ipv6_mapped(),
                IpAddr::V6(address) => address,
            };
            [&address.octets()[..], &listens.port().to_le_bytes()].concat()
        };
        let table: Vec<u8> = callers.iter().flat_map(entry).collect();
        callers.iter_mut().try_for_each(|caller| caller.socket.write_all(&table))?;
        Ok([None].into_iter().chain(callers.into_iter().map(|caller| Some(caller.socket))).collect())
    }

    /// A rank calls those before it, and is called by those after.
    fn follow(&self, first: SocketAddr, listener: io::Result<TcpListener>) -> io::Result<Vec<Option<TcpStream>>> {
        let listener = listener?;
        let port = listener.local_addr()?.port();
        let (mut leader, mut table) = (self.call(0, first, port)?, vec![0; ENTRY * (self.ranks - 1)]);
        // Rank 0 knows who is missing, so it gets to give up first.
        leader.set_read_timeout(self.limit.checked_add(ATTEMPT))?;
        leader.read_exact(&mut table).map_err(|_| io::Error::other("rank 0 gave up, or belongs to another job"))?;
        let mut sockets = vec![Some(leader)];
        for (peer, entry) in (1..self.rank).zip(table.as_chunks::<ENTRY>().0) {
            let [address @ .., low, high] = *entry;
            // A rank that reached rank 0 over loopback shares its host.
            let address = Some(Ipv6Addr::from(address).to_canonical()).filter(|address| !address.is_loopback());
            let address = (address.unwrap_or(first.ip()), u16::from_le_bytes([low, high]));
            sockets.push(Some(self.call(peer, address.into(), port)?));
        }
        sockets.push(None);
        sockets.extend(self.admit(&listener)?.into_iter().map(|caller| Some(caller.socket)));
        Ok(sockets)
    }

    fn call(&self, peer: usize, address: SocketAddr, port: u16) -> io::Result<TcpStream> {
        let greeting = [&self.job.to_le_bytes()[..], &(self.rank as u32).to_le_bytes(), &port.to_le_bytes()].concat();
        loop {
            match TcpStream::connect_timeout(&address, ATTEMPT) {
                // With no listener yet, the system may pick that very port for this end, and join the two.
                Ok(socket) if socket.local_addr()? == address => {}
                Ok(mut socket) => return socket.write_all(&greeting).map(|()| socket),
                Err(error) if self.begun.elapsed() > self.limit => {
                    return Err(io::Error::other(format!(
                        "rank {peer} did not answer within {}: {error}",
                        self.time()
                    )));
                }
                Err(_) => thread::sleep(PAUSE),
            }
        }
    }

    /// The ranks after this one, in order. Any other caller is dropped.
    fn admit(&self, listener: &TcpListener) -> io::Result<Vec<Caller>> {
        let mut callers: Vec<Option<Caller>> = (self.rank + 1..self.ranks).map(|_| None).collect();
        while callers.iter().any(Option::is_none) {
            if self.begun.elapsed() > self.limit {
                let missing: Vec<usize> =
                    (self.rank + 1..).zip(&callers).filter(|one| one.1.is_none()).map(|one| one.0).collect();
                return Err(io::Error::other(format!(
                    "{} did not join the job within {}",
                    named(&missing),
                    self.time()
                )));
            }
            match listener.accept() {
                Ok((socket, address)) => {
                    let Some((rank, caller)) = self.greeted(socket, address) else { continue };
                    let place = rank.checked_sub(self.rank + 1).and_then(|place| callers.get_mut(place));
                    if place.is_none_or(|place| place.replace(caller).is_some()) {
                        return Err(io::Error::other(format!("two processes say that they are rank {rank}")));
                    }
                }
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::ConnectionAborted) => {
                    thread::sleep(PAUSE)
                }
                Err(error) => return Err(error),
            }
        }
        Ok(callers.into_iter().flatten().collect())
    }

    fn greeted(&self, mut socket: TcpStream, address: SocketAddr) -> Option<(usize, Caller)> {
        let mut greeting = [0; GREETING];
        socket.set_nonblocking(false).and_then(|()| socket.set_read_timeout(Some(ATTEMPT))).ok()?;
        socket.read_exact(&mut greeting).ok()?;
        let [job @ .., a, b, c, d, low, high] = greeting;
        let listens = SocketAddr::new(address.ip(), u16::from_le_bytes([low, high]));
        (u64::from_le_bytes(job) == self.job)
            .then_some((u32::from_le_bytes([a, b, c, d]) as usize, Caller { socket, listens }))
    }

    fn time(&self) -> String {
        format!("{} s", self.limit.as_secs_f64())
    }
}
