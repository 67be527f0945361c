//! Finds the rank that holds a job up, and ends a job that has failed.
//!
//! Each rank has a thread for this. When its rank has waited a while for a peer, it asks that peer's thread how long
//! the peer has been idle. A peer that is computing, or is itself waiting for a third, is not idle. So of a chain of
//! waiting ranks only the last is blamed, and only if it is silent or does nothing: a slow rank is left alone.
//!
//! Failures go to rank 0, which reports one and ends the job. If it does not, the rank that saw the failure does.
//!
//! This crate is internal, and may change in any release.

mod roll;
mod system;

use std::io::Write;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use shardwright_base::parallel::lock;
use shardwright_ir::Error;
use shardwright_wire::{TIMEOUT, Wire};

pub use self::roll::Roll;
pub use self::system::at_exit;

const BUSY_TIMEOUT: &str = "SHARDWRIGHT_BUSY_TIMEOUT";
const TICK: Duration = Duration::from_millis(50);
/// How long rank 0 listens for more failures, to learn whether all ranks have the same.
const HEARING: Duration = Duration::from_secs(1);
/// How long a rank leaves it to another to end the job.
const GRACE: Duration = Duration::from_secs(3);
const NOBODY: usize = usize::MAX;

type Reporter = Box<dyn Fn(&str) + Send + Sync>;
static REPORTER: OnceLock<Reporter> = OnceLock::new();

/// Has the failure that ends a job told to `report`, and not printed on stderr. Only the first call counts.
pub fn report_failure_with(report: impl Fn(&str) + Send + Sync + 'static) {
    let _ = REPORTER.set(Box::new(report));
}

fn report(message: &str) {
    match REPORTER.get() {
        Some(report) => report(message),
        // The process is about to end, so there is no caller to return an error to.
        None => drop(std::io::stderr().write_all(format!("error: {message}\n").as_bytes())),
    }
}

/// Reports a failure, and ends a process that is alone and cannot return it.
pub fn die(message: &str) -> ! {
    report(message);
    system::exit_now(1)
}

/// The limit that an environment variable sets.
pub fn seconds(name: &str, default: u64) -> Result<Duration, Error> {
    let text = std::env::var_os(name).unwrap_or_default().to_string_lossy().trim().to_owned();
    match text.trim_end_matches('s').parse::<f64>() {
        _ if text.is_empty() => Ok(Duration::from_secs(default)),
        Ok(0.0) => Ok(Duration::MAX),
        Ok(seconds @ 1.0..) => Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
        _ => Err(Error::new(format!("{name} is `{text}`")).with_help("give 1 or more seconds, or 0 for no limit")),
    }
}

/// How long a rank waits for a peer that is silent or idle, and for one that is busy.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    stalled: Duration,
    busy: Duration,
}

impl Limits {
    /// Fails if a variable is set to something that is no number of seconds.
    pub fn from_environment() -> Result<Self, Error> {
        Ok(Self { stalled: seconds(TIMEOUT, 60)?, busy: seconds(BUSY_TIMEOUT, 6 * 3600)? })
    }

    /// A rank that has not joined cannot say that it is busy, and many hosts take a while to start.
    pub fn start(self) -> Duration {
        self.stalled.saturating_mul(5)
    }
}

#[derive(Clone, Debug)]
struct Failure {
    rank: usize,
    status: u8,
    cause: String,
}

enum Note {
    Question,
    /// How long the rank has done nothing, and whether it is waiting for another.
    Answer(Duration, bool),
    Failed(Failure),
    /// The failure has been reported, and the job ends with this status.
    Farewell(u8),
}

impl Note {
    /// A byte for the kind, one more, a number, and any text.
    fn encode(&self) -> Vec<u8> {
        let (head, number, text) = match self {
            Self::Question => ([0, 0], 0, ""),
            Self::Answer(idle, waits) => ([1, u8::from(*waits)], idle.as_millis() as u64, ""),
            Self::Failed(Failure { rank, status, cause }) => ([2, *status], *rank as u64, cause.as_str()),
            Self::Farewell(status) => ([3, *status], 0, ""),
        };
        [&head[..], &number.to_le_bytes(), text.as_bytes()].concat()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (&[kind, byte], rest) = bytes.split_first_chunk()?;
        let (number, text) = rest.split_first_chunk().map(|(number, text)| (u64::from_le_bytes(*number), text))?;
        Some(match kind {
            0 => Self::Question,
            1 => Self::Answer(Duration::from_millis(number), byte != 0),
            3 => Self::Farewell(byte),
            _ => Self::Failed(Failure {
                rank: number as usize,
                status: byte,
                cause: String::from_utf8_lossy(text).into(),
            }),
        })
    }
}

/// One rank's watch over the others.
pub struct Watchdog {
    wire: Arc<dyn Wire>,
    limits: Limits,
    /// The peer that this rank is waiting for, and the number of waits so far.
    awaited: AtomicUsize,
    waits: AtomicU64,
    alive: AtomicBool,
    failures: Mutex<Vec<Failure>>,
    closed: AtomicBool,
}

/// A wait, which ends when this is dropped.
pub struct Waiting<'a>(&'a Watchdog);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.awaited.store(NOBODY, Relaxed);
    }
}

/// One wait, with times on the watchdog's clock.
#[derive(Clone, Copy, Default)]
struct Vigil {
    wait: u64,
    began: Duration,
    asked: Duration,
    answered: Duration,
    /// When the peer last said that it was waiting too.
    excused: Duration,
    idle: Duration,
    /// When the wire last still reached the peer.
    connected: Duration,
}

impl Watchdog {
    /// Starts its thread.
    pub fn start(wire: Arc<dyn Wire>, limits: Limits) -> Result<Arc<Self>, Error> {
        let (waits, alive, failures, closed) = Default::default();
        let watchdog = Arc::new(Self { wire, limits, awaited: NOBODY.into(), waits, alive, failures, closed });
        let own = watchdog.clone();
        let thread = thread::Builder::new().name("watchdog".into()).spawn(move || own.watch());
        thread.map(|_| watchdog).map_err(|error| Error::new(format!("the watchdog's thread did not start: {error}")))
    }

    /// Has it look after a peer for as long as this rank waits for that one.
    pub fn waiting_for(&self, peer: usize) -> Waiting<'_> {
        self.waits.fetch_add(1, Relaxed);
        self.awaited.store(peer, Relaxed);
        Waiting(self)
    }

    /// Says that this rank is not stalled, though it uses no processor time.
    pub fn keep_alive(&self) {
        self.alive.store(true, Relaxed);
    }

    /// Ends the job for a failure of this rank.
    pub fn fail(&self, status: u8, cause: &str) -> ! {
        self.give_up(Failure { rank: self.wire.rank(), status, cause: cause.to_owned() })
    }

    /// Ends the job for a failure of another.
    pub fn blame(&self, rank: usize, cause: &str) -> ! {
        self.give_up(Failure { rank, status: 1, cause: cause.to_owned() })
    }

    fn give_up(&self, failure: Failure) -> ! {
        let status = failure.status;
        lock(&self.failures).push(failure);
        // The watchdog's thread ends the process well before this, unless the failure is its own.
        thread::sleep(4 * GRACE);
        system::exit_now(status)
    }

    /// Leaves the job, once every rank has come to do so.
    pub fn close(&self) {
        self.closed.store(true, Relaxed);
        self.wire.close();
    }

    fn watch(&self) {
        let (mut now, mut last) = (Duration::ZERO, Instant::now());
        let (mut vigil, mut worked, mut used) = (Vigil::default(), now, Duration::ZERO);
        let (mut failed, mut closed) = (None, None);
        loop {
            thread::sleep(TICK);
            // The clock skips the time in which this process did not run, so a whole job can be suspended.
            now += std::mem::replace(&mut last, Instant::now()).elapsed().min(4 * TICK);
            if self.closed.load(Relaxed) {
                if now - *closed.get_or_insert(now) > self.limits.start() {
                    report("the work is done, but some rank did not leave the job");
                    system::exit_now(1);
                }
                continue;
            }
            let (peer, wait) = (self.awaited.load(Relaxed), self.waits.load(Relaxed));
            // A thread that only wakes to look at something uses less than a thousandth of a core.
            let time = system::time_of_other_threads();
            let computes = time.is_none_or(|time| time.saturating_sub(used) >= self.limits.stalled / 1000);
            let is_busy = computes || now - worked >= self.limits.stalled / 4 && system::waits_for_disk();
            if self.alive.swap(false, Relaxed) || is_busy || peer != NOBODY || wait != vigil.wait {
                (worked, used) = (now, time.unwrap_or_default());
            }
            if peer == NOBODY || wait != vigil.wait {
                vigil = Vigil {
                    wait,
                    began: now,
                    asked: now,
                    answered: now,
                    excused: now,
                    idle: Duration::ZERO,
                    connected: now,
                };
            }
            if !self.wire.has_lost(peer) {
                vigil.connected = now;
            }
            while let Some((from, note)) = self.wire.take_note() {
                match Note::decode(&note) {
                    Some(Note::Question) => self.post(from, &Note::Answer(now - worked, peer != NOBODY)),
                    Some(Note::Answer(idle, waits)) if from == peer => {
                        (vigil.answered, vigil.idle) = (now, idle);
                        vigil.excused = if waits { now } else { vigil.excused };
                    }
                    Some(Note::Failed(failure)) => lock(&self.failures).push(failure),
                    Some(Note::Farewell(status)) => {
                        // A launcher names the first rank to end, which should be the one that gave the cause.
                        thread::sleep(6 * TICK);
                        system::exit_now(status)
                    }
                    _ => {}
                }
            }
            if failed.is_none() {
                if now - vigil.asked >= (self.limits.stalled.min(self.limits.busy) / 10).min(Duration::from_secs(1)) {
                    vigil.asked = now;
                    self.post(peer, &Note::Question);
                }
                let stall = self.stall(&vigil, now).map(|cause| Failure { rank: peer, status: 1, cause });
                lock(&self.failures).extend(stall);
            }
            self.conclude(&mut failed, now);
        }
    }

    fn post(&self, peer: usize, note: &Note) {
        self.wire.post_note(peer, note.encode());
    }

    /// Why the peer has failed, if it has.
    fn stall(&self, vigil: &Vigil, now: Duration) -> Option<String> {
        // A peer that has only left the job has sent all that is waited for, and so is not waited for this long.
        if now - vigil.connected >= HEARING {
            return Some("its process has ended, or is cut off".to_owned());
        }
        let Limits { stalled, busy } = self.limits;
        let (what, limit, variable) = if now - vigil.answered >= stalled {
            ("it is stopped, dead or cut off: it has not answered", stalled, TIMEOUT)
        } else if vigil.idle.min(now - vigil.began) >= stalled {
            ("it is stalled: it has done nothing", stalled, TIMEOUT)
        } else if now - vigil.excused >= busy {
            ("it is too slow: it has been busy", busy, BUSY_TIMEOUT)
        } else {
            return None;
        };
        let seconds = limit.as_secs_f64();
        Some(format!(
            "{what} for {seconds} s while others waited for it\n  help: {variable} sets this limit, in seconds"
        ))
    }

    /// Ends the job if it is time to. `failed` is when the first failure became known.
    fn conclude(&self, failed: &mut Option<Duration>, now: Duration) {
        let (failures, rank, ranks) = (lock(&self.failures).clone(), self.wire.rank(), self.wire.ranks());
        let Some(first) = failures.first() else { return };
        if failed.is_none() && rank != 0 {
            self.post(0, &Note::Failed(first.clone()));
        }
        let shares = |rank| failures.iter().any(|failure| failure.rank == rank && failure.cause == first.cause);
        let is_common = (0..ranks).all(shares);
        if !is_common && now - *failed.get_or_insert(now) < if rank == 0 { HEARING } else { GRACE } {
            return;
        }
        let who = if is_common { String::new() } else { format!("rank {} failed: ", first.rank) };
        report(&format!("{who}{}", first.cause));
        // The launcher gets time to pass that on, before its own notice. It may also be gone, and never end this rank.
        thread::sleep(2 * TICK);
        let status = first.status;
        let _ = thread::Builder::new().spawn(move || {
            thread::sleep(GRACE);
            system::exit_now(status)
        });
        self.wire.abort(status, &Note::Farewell(status).encode());
        system::exit_now(status)
    }
}
