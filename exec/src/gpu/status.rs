//! What the GPU ranks of one process know together: whether one has failed, and whether they are being dropped.
//!
//! The driver may never return to a thread whose GPU is stuck, and nothing can call such a thread back. So one thread
//! that makes no call to the driver ends the process, with the cause, if a run outlasts its failure.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread::{self, Thread};
use std::time::Duration;

use shardwright_ir::Error;

use crate::board::Board;
use crate::error::Halt;
use crate::job::{Job, die, seconds};
use crate::panics::lock;

pub(super) const TIMEOUT: &str = "SHARDWRIGHT_GPU_TIMEOUT";
/// How long ranks have to return once one has failed.
const LAST_RESORT: Duration = Duration::from_secs(10);
const TICK: Duration = Duration::from_millis(250);

pub(super) struct SharedStatus {
    pub(super) job: Option<&'static Job>,
    /// How long a GPU may make no progress.
    pub(super) limit: Duration,
    board: Arc<Board>,
    /// The first failure that leaves the ranks unable to go on.
    failure: OnceLock<(usize, Error)>,
    is_closed: AtomicBool,
    running: AtomicUsize,
    /// The ranks' watchdogs, and whether any has looked at its GPU lately.
    watchdogs: Mutex<Vec<Thread>>,
    has_looked: AtomicBool,
}

impl SharedStatus {
    pub(super) fn new(job: Option<&'static Job>, board: &Arc<Board>) -> Result<Arc<Self>, Error> {
        let (failure, is_closed, running, watchdogs, has_looked) = Default::default();
        let (limit, board) = (seconds(TIMEOUT, 600)?, board.clone());
        let status = Arc::new(Self { job, limit, board, failure, is_closed, running, watchdogs, has_looked });
        let weak = Arc::downgrade(&status);
        // Without its thread, only a stuck driver goes unnoticed.
        let _ = thread::Builder::new().name("last resort".into()).spawn(move || Self::stand_by(&weak));
        Ok(status)
    }

    fn stand_by(status: &Weak<Self>) {
        let (mut overdue, mut silent) = (Duration::ZERO, Duration::ZERO);
        while let Some(own) = status.upgrade() {
            let is_running = own.running.load(Acquire) > 0;
            let is_silent = !own.has_looked.swap(false, Relaxed) && !lock(&own.watchdogs).is_empty();
            silent = if is_running && is_silent { silent + TICK } else { Duration::ZERO };
            overdue = if is_running && own.failure.get().is_some() { overdue + TICK } else { Duration::ZERO };
            let (rank, cause) = match own.failure.get() {
                Some((rank, cause)) if overdue >= LAST_RESORT => (*rank, cause.to_string()),
                _ if silent >= own.limit.max(LAST_RESORT) => {
                    (0, format!("NVIDIA's driver has not answered for {} s", silent.as_secs()))
                }
                _ => {
                    drop(own);
                    thread::sleep(TICK);
                    continue;
                }
            };
            own.job.inspect(|job| job.abort(1, &cause));
            die(&format!("rank {rank} failed: {cause}"));
        }
    }

    /// Records a failure, and returns the first.
    pub(super) fn pass(&self, rank: usize, cause: Error) -> Halt {
        let (rank, cause) = self.failure.get_or_init(|| (rank, cause)).clone();
        self.board.abort();
        Halt::Lost(rank, cause)
    }

    /// The same for a halt, if it is this rank's own failure.
    pub(super) fn share(&self, rank: usize, halt: Halt) -> Halt {
        if let Halt::Failed(cause) = halt { self.pass(rank, cause) } else { halt }
    }

    pub(super) fn check(&self) -> Result<(), Halt> {
        self.failure.get().map_or(Ok(()), |(rank, cause)| Err(Halt::Lost(*rank, cause.clone())))
    }

    /// Whether any rank's work may have been left under way.
    pub(super) fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }

    /// Fails for any use of the ranks after a failure, since work that waits for the failed one may never end.
    pub(super) fn check_usable(&self) -> Result<(), Error> {
        let Some((rank, _)) = self.failure.get() else { return Ok(()) };
        Err(Error::new(format!("its GPU work was called off when rank {rank} failed"))
            .with_help("start the program anew"))
    }

    pub(super) fn set_running(&self, is_running: bool) {
        let _ = if is_running { self.running.fetch_add(1, Release) } else { self.running.fetch_sub(1, Release) };
    }

    pub(super) fn enrol(&self, watchdog: Thread) {
        lock(&self.watchdogs).push(watchdog);
    }

    /// Whether a watchdog should look again. Asking shows that it is alive.
    pub(super) fn goes_on(&self) -> bool {
        self.has_looked.store(true, Relaxed);
        !self.is_closed.load(Acquire) && self.failure.get().is_none()
    }

    /// Has every watchdog close its rank's communicators. They do so at once, since each may wait for the others.
    pub(super) fn close(&self) {
        self.is_closed.store(true, Release);
        lock(&self.watchdogs).iter().for_each(Thread::unpark);
    }
}
