//! The job: this process as one rank among several that a launcher started.
//!
//! A job knows who its ranks are, that they agree, and when one of them has failed. It moves bytes through a
//! [`Wire`], and nothing else here knows what that is.
//!
//! Invariant: whatever ranks do together begins with a [meeting](Job::meet), in which each says what it has come for.
//! So ranks that take different paths get an error that names them, and never each other's data or a deadlock.

mod meeting;

use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use shardwright_base::host_memory;
use shardwright_ir as ir;
pub(crate) use shardwright_watchdog::{Limits, die, seconds};
use shardwright_watchdog::{Roll, Watchdog};
pub use shardwright_wire::HOW_TO_GET_MPI;
pub(crate) use shardwright_wire::{Fingerprint, TIMEOUT, named};
use shardwright_wire::{Launcher, Parcels, Part, Wait, Wire};

use crate::Error;
use crate::panics::{lock, panicked};
use crate::wait::Patience;

/// Whether this build has the feature `mpi`.
#[doc(hidden)]
pub const HAS_MPI: bool = cfg!(feature = "mpi");

static CURRENT: OnceLock<Result<Option<Job>, Error>> = OnceLock::new();

/// This process as one rank of several, started by `mpirun`, `srun`, `torchrun` or `shardwright launch`.
///
/// Every rank runs the same code. A [`Session`](crate::Session) or a [`Trainer`](crate::Trainer) joins the job by
/// itself, holds this process's rank alone, and gives every rank the whole outputs. All ranks must make the same calls
/// to them, and to [`agree`](Self::agree) and [`all_gather`](Self::all_gather), in the same order.
///
/// A rank that panics, exits early or stalls ends the whole job, with a line on stderr that names it.
///
/// ```
/// # use shardwright_exec::Job;
/// let job = Job::current()?;
/// if job.is_none_or(|job| job.rank() == 0) {
///     println!("{} processes", job.map_or(1, Job::ranks));
/// }
/// # Ok::<(), shardwright_exec::Error>(())
/// ```
pub struct Job {
    wire: Arc<dyn Wire>,
    watchdog: Arc<Watchdog>,
    patience: Patience,
    /// The ranks on this host, ascending.
    neighbours: Vec<usize>,
    memory_per_rank: u64,
    /// What each rank said at the latest meeting.
    cards: Mutex<Vec<meeting::Card>>,
}

impl Job {
    /// The job that this process is part of, or `None` if it is alone.
    ///
    /// The first call joins the job, and waits for all ranks to do so. Make it before any slow work: until then
    /// a rank that is busy cannot be told from one that is stuck.
    ///
    /// # Errors
    /// If a launcher started several processes, but they cannot connect, as in a build without the feature `mpi`.
    pub fn current() -> Result<Option<&'static Self>, Error> {
        CURRENT.get_or_init(Self::join).as_ref().map(Option::as_ref).map_err(Clone::clone)
    }

    fn join() -> Result<Option<Self>, Error> {
        let Some(launcher) = Launcher::of_this_process() else { return Ok(None) };
        let limits = Limits::from_environment()?;
        let roll = Roll::call(&launcher, limits.start());
        let wire = launcher.connect(limits.start())?;
        drop(roll);
        if wire.ranks() == 1 {
            wire.close();
            return Ok(None);
        }

        let (ranks, watchdog) = (wire.ranks(), Watchdog::start(wire.clone(), limits)?);
        let (patience, cards) = (Patience::new(usize::MAX), Mutex::new(vec![meeting::BLANK; ranks]));
        let mut job = Self { wire, watchdog, patience, neighbours: Vec::new(), memory_per_rank: 0, cards };
        let own = [&host_memory().to_le_bytes(), job.wire.host().as_bytes()].concat();
        let hosts = job.all_gather("start", &own)?;
        let hosts: Vec<_> = hosts.iter().filter_map(|host| host.split_first_chunk()).collect();
        let on = |name: &[u8]| (0..ranks).filter(|&rank| hosts[rank].1 == name).collect::<Vec<_>>();
        let shares = hosts.iter().map(|&(&memory, name)| u64::from_le_bytes(memory) / on(name).len() as u64);
        (job.memory_per_rank, job.neighbours) = (shares.min().unwrap_or(0).max(1), on(hosts[job.rank()].1));
        job.patience = Patience::new(job.neighbours.len());

        let (earlier, watchdog) = (std::panic::take_hook(), job.watchdog.clone());
        std::panic::set_hook(Box::new(move |panic| {
            earlier(panic);
            watchdog.fail(1, &panicked(panic.payload()).to_string());
        }));
        shardwright_watchdog::at_exit(Self::leave);
        Ok(Some(job))
    }

    /// Runs as the process exits. A launcher takes a rank that leaves without closing the wire for one that crashed.
    fn leave(status: i32) {
        let Some(Ok(Some(job))) = CURRENT.get() else { return };
        if status != 0 {
            job.abort(u8::try_from(status).unwrap_or(1), &format!("it exited with status {status}"));
        }
        if job.agree("exit", &[]).is_err() {
            job.abort(1, "it exited while other ranks went on");
        }
        job.watchdog.close();
    }

    /// This process's rank, from 0.
    pub fn rank(&self) -> usize {
        self.wire.rank()
    }

    /// The number of ranks, which is 2 or more.
    pub fn ranks(&self) -> usize {
        self.wire.ranks()
    }

    /// The ranks on this host, ascending. This one is among them.
    pub fn local_ranks(&self) -> &[usize] {
        &self.neighbours
    }

    /// The bytes that every rank can have, if each host shares its memory equally. It is the same on all ranks.
    pub fn memory_per_rank(&self) -> u64 {
        self.memory_per_rank
    }

    /// Says that this rank is not stalled, while it waits for something else and so uses no processor time.
    pub fn keep_alive(&self) {
        self.watchdog.keep_alive();
    }

    /// Ends every rank with this exit status, and has the cause reported once.
    ///
    /// The report names this rank, unless all ranks give the same cause.
    pub fn abort(&self, status: u8, cause: &str) -> ! {
        self.watchdog.fail(status.max(1), cause)
    }

    /// Has the failure that ends a job told to `report`, and not printed on stderr. Only the first call counts.
    ///
    /// It runs on rank 0, unless that one is lost.
    pub fn report_failure_with(report: impl Fn(&str) + Send + Sync + 'static) {
        shardwright_watchdog::report_failure_with(report);
    }

    /// The rank that a launcher gave this process, if it started several. It does not join the job.
    pub fn launched_rank() -> Option<usize> {
        Launcher::of_this_process().map(|launcher| launcher.rank)
    }

    /// Sends parts of one buffer and receives parts of another, all at once. See [`Wire::transfer`].
    pub(crate) fn transfer(
        &self,
        (send, sends): (&[u8], impl Iterator<Item = Part> + Clone),
        (receive, receives): (&mut [u8], impl Iterator<Item = Part> + Clone),
    ) {
        /// The most bytes in one message: MPI counts in an `int`, and the watchdog has no turn while one is copied.
        const MESSAGE: usize = 64 << 20;
        let longest = sends.clone().chain(receives.clone()).map(|(_, part)| part.len()).max().unwrap_or(0);

        for start in (0..longest).step_by(MESSAGE) {
            let cut = |(peer, part): Part| Some((peer, window(&part, start, MESSAGE))).filter(|cut| !cut.1.is_empty());
            let (mut sends, mut receives) = (sends.clone().filter_map(cut), receives.clone().filter_map(cut));
            self.on_the_wire(|wait| self.wire.transfer((send, &mut sends), (receive, &mut receives), wait));
        }
    }

    /// Makes a call for the stages of a pipeline on CPUs. A peer that is lost ends the job.
    pub(crate) fn with_parcels<T>(&self, call: impl FnOnce(&dyn Parcels, Wait<'_>) -> Result<T, (usize, String)>) -> T {
        let parcels = self.wire.parcels().expect("CPU ranks start only on a wire that carries tensors");
        self.on_the_wire(|wait| call(parcels, wait))
    }

    fn on_the_wire<T>(&self, call: impl FnOnce(Wait<'_>) -> Result<T, (usize, String)>) -> T {
        let wait = |peer: usize, done: &dyn Fn() -> bool| {
            let _waiting = self.watchdog.waiting_for(peer);
            self.patience.until(done);
        };
        call(&wait).unwrap_or_else(|(peer, cause)| {
            self.watchdog.blame(peer, &format!("rank {} lost its connection to it: {cause}", self.rank()))
        })
    }

    /// Fails unless the ranks are joined by MPI, which the collectives of CPU ranks need.
    #[doc(hidden)]
    pub fn check_carries_tensors(&self) -> Result<(), ir::Error> {
        if self.wire.parcels().is_some() {
            return Ok(());
        }
        let cause = format!(
            "the {} processes of this job have no MPI between them, so they can run only GPU ranks",
            self.ranks()
        );
        let help = if cfg!(feature = "mpi") {
            "start them with `shardwright launch`, mpirun or `srun --mpi=pmix`"
        } else {
            HOW_TO_GET_MPI
        };
        Err(ir::Error::new(cause).with_help(format!("add --device cuda. For CPU ranks, {help}")))
    }

    /// Has the watchdog look after the next rank while this one waits for its GPU, which does not say for whom.
    pub(crate) fn watching(&self) -> impl Drop {
        self.watchdog.waiting_for((self.rank() + 1) % self.ranks())
    }

    /// The other ranks.
    pub(crate) fn peers(&self) -> impl Iterator<Item = usize> + Clone {
        let (rank, ranks) = (self.rank(), self.ranks());
        (1..ranks).map(move |distance| (rank + distance) % ranks)
    }

    /// Fails on every rank if it failed on any, naming the first.
    pub(crate) fn settle<T>(&self, what: &str, outcome: Result<T, ir::Error>) -> Result<T, Error> {
        let cause = outcome.as_ref().err().map(ToString::to_string).unwrap_or_default();
        let causes = self.all_gather(what, cause.as_bytes())?;
        match causes.iter().position(|cause| !cause.is_empty()) {
            Some(rank) if causes.iter().any(|cause| *cause != causes[rank]) => {
                Err(Error::Rank { rank, cause: ir::Error::new(String::from_utf8_lossy(&causes[rank])) })
            }
            _ => Ok(outcome?),
        }
    }

    fn cards(&self) -> std::sync::MutexGuard<'_, Vec<meeting::Card>> {
        lock(&self.cards)
    }
}

/// At most `length` bytes of a part, from `start` bytes into it.
pub(crate) fn window(part: &Range<usize>, start: usize, length: usize) -> Range<usize> {
    (part.start + start).min(part.end)..(part.start + start + length).min(part.end)
}

impl std::fmt::Debug for Job {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Job").field("rank", &self.rank()).field("ranks", &self.ranks()).finish_non_exhaustive()
    }
}
