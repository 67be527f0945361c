//! Ranks as threads, on loopback.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::{ATTEMPT, Credentials, Place, SPARE_STRANGERS, calling_order, connect, meet};
use crate::environment::Environment;
use crate::sockets::Hosts;

const SECRET: &str = "correct-horse-battery-staple";
const LONG: Duration = Duration::from_secs(30);

type Met = Result<BTreeMap<usize, TcpStream>, String>;

#[derive(Clone, Copy)]
struct Job {
    name: &'static str,
    secret: &'static str,
    ranks: usize,
    port: u16,
    limit: Duration,
}

impl Job {
    fn new(ranks: usize) -> Self {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        Self { name: "job", secret: SECRET, ranks, port, limit: LONG }
    }

    fn start(self, rank: usize) -> JoinHandle<Met> {
        let Self { name, secret, ranks, port, limit } = self;
        let variables = format!("MASTER_ADDR=127.0.0.1 SHARDWRIGHT_PORT={port} SHARDWRIGHT_SECRET={secret}");
        let environment = Environment::parse(&variables);
        let place = Place::read(&environment, Hosts::One).unwrap().unwrap();
        let credentials = Credentials::new(&environment, &[Some(name)], ranks);
        thread::spawn(move || meet(&place, &credentials, rank, ranks, limit).map_err(|error| error.to_string()))
    }

    fn failure(self, rank: usize) -> String {
        self.start(rank).join().unwrap().unwrap_err()
    }

    /// A socket to rank 0, once that listens.
    fn call(self) -> TcpStream {
        let begun = Instant::now();
        loop {
            match connect(([127, 0, 0, 1], self.port).into()) {
                Ok(socket) => return socket,
                Err(error) => assert!(begun.elapsed() < LONG, "{error}"),
            }
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// Starts the other ranks, and checks that each pair of ranks has the two ends of one socket.
    fn complete(self, leader: JoinHandle<Met>) {
        let started: Vec<_> = [leader].into_iter().chain((1..self.ranks).map(|rank| self.start(rank))).collect();
        let met: Vec<_> = started.into_iter().map(|rank| rank.join().unwrap().unwrap()).collect();
        for (rank, sockets) in met.iter().enumerate() {
            assert_eq!(sockets.len(), self.ranks - 1);
            for (&peer, socket) in sockets {
                assert_eq!(socket.peer_addr().unwrap(), met[peer][&rank].local_addr().unwrap());
            }
        }
    }
}

/// Copies one direction of a socket to another until it ends, and returns all that passed.
fn record(from: &TcpStream, to: &TcpStream) -> JoinHandle<Vec<u8>> {
    let [mut from, mut to] = [from, to].map(|socket| socket.try_clone().unwrap());
    thread::spawn(move || {
        let mut passed = Vec::new();
        let mut buffer = [0; 256];
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            passed.extend(&buffer[..count]);
            to.write_all(&buffer[..count]).unwrap();
        }
        let _ = to.shutdown(Shutdown::Write);
        passed
    })
}

#[test]
fn every_pair_of_ranks_is_joined_with_a_secret_or_without() {
    for secret in [SECRET, ""] {
        let job = Job { secret, ..Job::new(5) };
        job.complete(job.start(0));
    }
}

#[test]
fn callers_that_are_silent_or_stop_halfway_hold_no_one_up() {
    let job = Job::new(3);
    let leader = job.start(0);
    let mut callers: Vec<TcpStream> = (0..SPARE_STRANGERS + 20).map(|_| job.call()).collect();
    callers.last_mut().unwrap().write_all(b"GET / HTTP/1.1\r\n").unwrap();
    let begun = Instant::now();
    job.complete(leader);
    assert!(begun.elapsed() < ATTEMPT);
}

#[test]
fn a_rank_with_another_secret_or_of_another_job_is_refused_and_the_job_goes_on() {
    let job = Job::new(3);
    let leader = job.start(0);
    for secret in ["wrong", ""] {
        let failure = Job { secret, ..job }.failure(1);
        assert!(failure.contains("rank 0 does not have the same SHARDWRIGHT_SECRET"), "{failure}");
    }
    for other in [Job { name: "other", ..job }, Job { ranks: 2, ..job }] {
        let failure = other.failure(1);
        assert!(failure.contains("rank 0 belongs to another job"), "{failure}");
    }
    job.complete(leader);
}

#[test]
fn rank_0_says_why_it_refused_a_rank_that_is_missing() {
    let job = Job { limit: Duration::from_secs(1), ..Job::new(2) };
    let follower = Job { secret: "", ..job }.start(1);
    let failure = job.failure(0);
    assert!(
        failure.contains("rank 1 did not join") && failure.contains("not have the same SHARDWRIGHT_SECRET"),
        "{failure}"
    );
    assert!(!failure.contains(SECRET) && follower.join().unwrap().is_err());
}

#[test]
fn the_secret_is_never_sent_and_a_recorded_handshake_is_of_no_use() {
    let job = Job::new(2);
    let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
    let proxied = Job { port: proxy.local_addr().unwrap().port(), ..job };
    let ranks = [job.start(0), proxied.start(1)];
    let near = proxy.accept().unwrap().0;
    let far = job.call();
    let recordings = [record(&near, &far), record(&far, &near)];
    for rank in ranks {
        rank.join().unwrap().unwrap();
    }
    let [from_caller, from_listener] = recordings.map(|recording| recording.join().unwrap());
    for bytes in [&from_caller, &from_listener] {
        assert!(!bytes.is_empty() && !bytes.windows(4).any(|part| SECRET.contains(&*String::from_utf8_lossy(part))));
    }

    let job = Job::new(2);
    let leader = job.start(0);
    let mut caller = job.call();
    caller.write_all(&from_caller).unwrap();
    caller.read_to_end(&mut Vec::new()).unwrap();
    job.complete(leader);

    let follower = proxied.start(1);
    let mut listener = proxy.accept().unwrap().0;
    listener.write_all(&from_listener).unwrap();
    let failure = follower.join().unwrap().unwrap_err();
    assert!(failure.contains("does not have the same SHARDWRIGHT_SECRET"), "{failure}");
}

#[test]
fn a_listener_that_is_silent_is_given_up_on() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let job = Job { port: silent.local_addr().unwrap().port(), limit: Duration::from_millis(100), ..Job::new(2) };
    let failure = job.failure(1);
    assert!(failure.contains("rank 0 did not answer within 0.1 s"), "{failure}");
}

#[test]
fn no_rank_on_another_host_calls_one_that_listens_on_loopback() {
    let addresses = ["127.0.0.1:1", "192.0.2.2:1", "[::1]:1", "192.0.2.3:1"].map(|address| address.parse().unwrap());
    assert_eq!(calling_order(&(1..).zip(addresses).collect()), [2, 4, 1, 3]);
}
