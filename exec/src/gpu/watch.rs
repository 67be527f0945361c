//! Finds the rank whose GPU holds the others up, and frees those.
//!
//! A rank marks its streams before and after each collective and now and then between, and a thread of its own looks at how far they have come.
//! It cannot be the rank's thread, which the driver blocks once a stream is full. A rank that is stuck outside any
//! collective is at fault, and says so when the time is up. One that is stuck inside may only be waiting for it, and
//! so speaks a little later. Then every communicator is aborted, which ends NCCL's kernels.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use shardwright_cuda::nccl::Communicator;
use shardwright_cuda::{Event, Gpu, Stream};
use shardwright_ir::Error;
use shardwright_passes::Lane;

use super::status::{SharedStatus, TIMEOUT};
use crate::job::named;
use crate::spawn::STACK_BYTES;
use crate::wait::Patience;

pub(super) const TICK: Duration = Duration::from_millis(50);
/// How much longer a rank waits inside a collective than outside.
const GRACE: Duration = Duration::from_secs(3);
/// How long a rank that is dropped waits for its communicators to close.
const CLOSING: Duration = Duration::from_secs(5);
/// The marks of the main stream's progress, after those of each stream's collectives.
pub(super) const PROGRESS: usize = Lane::COUNT;
const KINDS_OF_MARKS: usize = PROGRESS + 1;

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
    marks: Vec<Marks>,
    /// Counts the starts and the ends of runs, and so is odd during one.
    turns: AtomicU64,
}

impl Watched {
    /// `counts` has the most marks of each kind in a run.
    pub(super) fn new(
        (rank, gpu): (usize, &'static Gpu),
        communicators: Vec<(Communicator, Vec<usize>)>,
        collectives: BTreeMap<usize, (String, usize)>,
        counts: [usize; KINDS_OF_MARKS],
    ) -> Result<Self, Error> {
        let marks = counts.map(|count| {
            let events = (0..count).map(|_| Ok((Event::new(gpu)?, AtomicUsize::new(0))));
            Ok::<_, Error>(Marks { events: events.collect::<Result<_, Error>>()?, recorded: AtomicUsize::new(0) })
        });
        let marks = marks.into_iter().collect::<Result<_, _>>()?;
        Ok(Self { rank, gpu, communicators, collectives, marks, turns: AtomicU64::new(0) })
    }

    pub(super) fn set_running(&self, is_running: bool) {
        self.marks.iter().filter(|_| is_running).for_each(|marks| marks.recorded.store(0, Release));
        self.turns.fetch_add(1, Release);
    }

    pub(super) fn mark(&self, lane: usize, stream: &Stream, instruction: usize) -> Result<(), Error> {
        // Between runs, work is only recorded for a graph, in which an event could not be asked about.
        if self.turns.load(Acquire).is_multiple_of(2) {
            return Ok(());
        }
        let Marks { events, recorded } = &self.marks[lane];
        let (event, about) = &events[recorded.load(Relaxed)];
        stream.record(event)?;
        about.store(instruction, Relaxed);
        recorded.fetch_add(1, Release);
        Ok(())
    }

    /// Returns the failure of this rank, or nothing once another has failed or the rank is dropped.
    fn watch(&self, status: &SharedStatus) -> Result<(), Error> {
        let (limit, mut turn, mut reached, mut still) = (status.limit, 0, [0; KINDS_OF_MARKS], Duration::ZERO);
        while status.goes_on() {
            let begun = Instant::now();
            thread::park_timeout(TICK);
            let before = (turn, reached);
            turn = self.turns.load(Acquire);
            reached = if turn == before.0 { reached } else { [0; KINDS_OF_MARKS] };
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
            let inside = (0..Lane::COUNT).find(|&lane| reached[lane] % 2 == 1);
            if still >= limit.saturating_add(if inside.is_some() { GRACE } else { Duration::ZERO }) {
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
            None => format!("{} is stalled: it has made no progress for {seconds} s", self.gpu),
        };
        Error::new(cause)
            .with_help(format!("{TIMEOUT} sets this limit, in seconds; NCCL_DEBUG=INFO makes NCCL say more"))
    }

    fn close(&self, has_failed: bool) {
        // Closing one may wait for the GPU's other communicators.
        thread::scope(|scope| {
            for (communicator, _) in &self.communicators {
                let close = move || if has_failed { communicator.abort() } else { communicator.close() };
                let _ = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, close);
            }
        });
    }
}

/// A rank's watchdog, which closes the rank's communicators as it ends.
pub(super) struct Watch {
    status: Arc<SharedStatus>,
    thread: Option<JoinHandle<()>>,
}

impl Watch {
    /// A rank with no peers is not watched.
    pub(super) fn start(watched: &Arc<Watched>, status: &Arc<SharedStatus>) -> Result<Self, Error> {
        let (own, shared) = (watched.clone(), status.clone());
        let watch = move || {
            if let Err(cause) = own.watch(&shared) {
                shared.job.inspect(|job| job.abort(1, &cause.to_string()));
                shared.pass(own.rank, cause);
            }
            own.close(shared.has_failed());
        };
        let thread = (!watched.communicators.is_empty())
            .then(|| thread::Builder::new().name("NCCL watchdog".into()).spawn(watch));
        let thread =
            thread.transpose().map_err(|error| Error::new(format!("the watchdog's thread did not start: {error}")))?;
        thread.iter().for_each(|thread| status.enrol(thread.thread().clone()));
        Ok(Self { status: status.clone(), thread })
    }
}

impl Drop for Watch {
    /// NCCL may wait for the other processes of the host to close theirs, and those may never.
    fn drop(&mut self) {
        self.status.close();
        let (begun, patience) = (Instant::now(), Patience::new(usize::MAX));
        patience.until(|| self.thread.as_ref().is_none_or(JoinHandle::is_finished) || begun.elapsed() > CLOSING);
    }
}
