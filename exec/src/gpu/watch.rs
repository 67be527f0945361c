//! Finds the rank whose GPU holds the others up, and frees those.
//!
//! A rank marks its streams before and after each collective, and a thread of its own looks at how far they have come.
//! It cannot be the rank's thread, which the driver blocks once a stream is full. A rank that is stuck outside any
//! collective is at fault, and says so when the time is up. One that is stuck inside may only be waiting for it, and
//! so speaks a little later. Then every communicator is aborted, which ends NCCL's kernels.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use shardwright_cuda::nccl::Communicator;
use shardwright_cuda::{Event, Gpu, Stream};
use shardwright_ir::Error;

use super::Lanes;
use crate::error::Halt;
use crate::job::{Job, TIMEOUT, named};

pub(super) const TICK: Duration = Duration::from_millis(50);
/// How much longer a rank waits inside a collective than outside.
const GRACE: Duration = Duration::from_secs(3);

/// The first failure that leaves the ranks of this process unable to go on.
pub(super) struct Verdict {
    pub(super) job: Option<&'static Job>,
    failure: OnceLock<(usize, Error)>,
    /// Whether some GPU may never finish its work.
    is_stuck: AtomicBool,
}

impl Verdict {
    pub(super) fn new(job: Option<&'static Job>) -> Self {
        Self { job, failure: OnceLock::new(), is_stuck: AtomicBool::new(false) }
    }

    /// Records a failure, and returns the first.
    pub(super) fn pass(&self, rank: usize, cause: Error) -> Halt {
        let (rank, cause) = self.failure.get_or_init(|| (rank, cause)).clone();
        Halt::Lost(rank, cause)
    }

    pub(super) fn check(&self) -> Result<(), Halt> {
        self.failure.get().map_or(Ok(()), |(rank, cause)| Err(Halt::Lost(*rank, cause.clone())))
    }

    pub(super) fn is_stuck(&self) -> bool {
        self.is_stuck.load(Acquire)
    }

    /// The error for any later use of the ranks.
    pub(super) fn epitaph(&self) -> Error {
        let rank = self.failure.get().map_or(0, |failure| failure.0);
        Error::new(format!("its GPU work was called off when rank {rank} failed")).with_help("load the ranks anew")
    }
}

/// One stream's marks: before its first collective, after it, before the second, and so on.
struct Marks {
    /// Each with the instruction that it was last recorded for.
    events: Vec<(Event, AtomicUsize)>,
    recorded: AtomicUsize,
}

pub(super) struct Watched {
    rank: usize,
    gpu: &'static Gpu,
    /// Each with its ranks.
    pub(super) communicators: Vec<(Communicator, Vec<usize>)>,
    /// The name and the communicator of each, by its instruction.
    collectives: BTreeMap<usize, (String, usize)>,
    marks: Lanes<Marks>,
    /// Counts the starts and the ends of runs, and so is odd during one.
    turns: AtomicU64,
    is_closed: AtomicBool,
}

impl Watched {
    /// `counts` has the most collectives in a run.
    pub(super) fn new(
        (rank, gpu): (usize, &'static Gpu),
        communicators: Vec<(Communicator, Vec<usize>)>,
        collectives: BTreeMap<usize, (String, usize)>,
        counts: Lanes<usize>,
    ) -> Result<Self, Error> {
        let [main, second] = counts.map(|count| {
            let events = (0..2 * count).map(|_| Ok((Event::new(gpu)?, AtomicUsize::new(0))));
            Ok::<_, Error>(Marks { events: events.collect::<Result<_, Error>>()?, recorded: AtomicUsize::new(0) })
        });
        let (turns, is_closed) = Default::default();
        Ok(Self { rank, gpu, communicators, collectives, marks: [main?, second?], turns, is_closed })
    }

    pub(super) fn set_running(&self, is_running: bool) {
        self.marks.iter().filter(|_| is_running).for_each(|marks| marks.recorded.store(0, Release));
        self.turns.fetch_add(1, Release);
    }

    pub(super) fn mark(&self, lane: usize, stream: &Stream, instruction: usize) -> Result<(), Error> {
        let Marks { events, recorded } = &self.marks[lane];
        let (event, about) = &events[recorded.load(Relaxed)];
        stream.record(event)?;
        about.store(instruction, Relaxed);
        recorded.fetch_add(1, Release);
        Ok(())
    }

    /// Returns the failure of this rank, or nothing once another has failed or the rank is dropped.
    fn watch(&self, limit: Duration, verdict: &Verdict) -> Result<(), Error> {
        let (mut turn, mut reached, mut still) = (0, [0; 2], Duration::ZERO);
        while !self.is_closed.load(Acquire) && verdict.check().is_ok() {
            let begun = Instant::now();
            thread::park_timeout(TICK);
            let before = (turn, reached);
            turn = self.turns.load(Acquire);
            reached = if turn == before.0 { reached } else { [0; 2] };
            // Most runs are over by the next look, and are never disturbed.
            if turn != before.0 || turn % 2 == 0 {
                still = Duration::ZERO;
                continue;
            }
            for (reached, Marks { events, recorded }) in reached.iter_mut().zip(&self.marks) {
                while *reached < recorded.load(Acquire) && events[*reached].0.is_reached()? {
                    *reached += 1;
                }
            }
            self.communicators.iter().try_for_each(|communicator| communicator.0.check())?;
            // The clock skips the time in which this process did not run, so a whole job can be suspended.
            still = if reached == before.1 { still + begun.elapsed().min(4 * TICK) } else { Duration::ZERO };
            let inside = (0..2).find(|&lane| reached[lane] % 2 == 1);
            if still >= limit.saturating_add(if inside.is_some() { GRACE } else { Duration::ZERO }) {
                verdict.is_stuck.fetch_or(inside.is_none(), Release);
                return Err(self.timed_out(inside.map(|lane| &self.marks[lane].events[reached[lane] - 1].1), limit));
            }
        }
        Ok(())
    }

    fn timed_out(&self, inside: Option<&AtomicUsize>, limit: Duration) -> Error {
        let seconds = limit.as_secs_f64();
        let cause = match inside.and_then(|instruction| self.collectives.get(&instruction.load(Relaxed))) {
            Some((name, group)) => {
                format!(
                    "NCCL timed out: {name} between {} has not ended after {seconds} s",
                    named(&self.communicators[*group].1)
                )
            }
            None => format!("{} is stalled: it has come to no collective for {seconds} s", self.gpu),
        };
        Error::new(cause)
            .with_help(format!("{TIMEOUT} sets this limit, in seconds; NCCL_DEBUG=INFO makes NCCL say more"))
    }

    fn abort(&self) {
        // An abort may wait for the GPU's other communicators.
        thread::scope(|scope| {
            for (communicator, _) in &self.communicators {
                let _ = thread::Builder::new().spawn_scoped(scope, || communicator.abort());
            }
        });
    }
}

/// A rank's watchdog, which ends when this is dropped.
pub(super) struct Watch {
    watched: Arc<Watched>,
    thread: Option<JoinHandle<()>>,
}

impl Watch {
    /// A rank with no peers is not watched.
    pub(super) fn start(watched: Watched, limit: Duration, verdict: &Arc<Verdict>) -> Result<Self, Error> {
        let watched = Arc::new(watched);
        let (own, verdict) = (watched.clone(), verdict.clone());
        let watch = move || {
            if let Err(cause) = own.watch(limit, &verdict) {
                verdict.job.inspect(|job| job.abort(1, &cause.to_string()));
                verdict.pass(own.rank, cause);
            }
            if verdict.check().is_err() {
                own.abort();
            }
        };
        let thread = (!watched.communicators.is_empty())
            .then(|| thread::Builder::new().name("NCCL watchdog".into()).spawn(watch));
        let thread =
            thread.transpose().map_err(|error| Error::new(format!("the watchdog's thread did not start: {error}")))?;
        Ok(Self { watched, thread })
    }

    pub(super) fn watched(&self) -> &Watched {
        &self.watched
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.watched.is_closed.store(true, Release);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}
