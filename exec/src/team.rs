//! The ranks of a program and their threads, which inference and training share.
//!
//! The calling thread is rank 0, and every other rank has a thread that lasts as long as the team. A rank is locked by
//! its thread during a run, and by the caller between runs. In a [`Job`], the team is this process's rank alone, and the
//! calling thread runs it.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};

use shardwright_ir::{self as ir, RunTimeSize, Tensor, TensorType, Weights};
use shardwright_passes::{Program, Source};

use crate::assembly::Assembly;
use crate::board::Board;
use crate::communicator::Communicator;
use crate::courier::{Courier, JobCourier, ThreadCourier};
use crate::error::Halt;
use crate::job::{Fingerprint, Job};
use crate::panics::{lock, panicked};
use crate::processes::Processes;
use crate::rank::{Frame, Host, MicroBatch, Rank};
use crate::spawn::{STACK_BYTES, no_thread, on_every_rank};
use crate::threads::Threads;
use crate::wait::Patience;
use crate::{Error, gpu, load};

/// The most ranks that run as threads of one process.
pub(crate) const MAX_THREADS: usize = 512;
/// The run number that tells the threads to end.
const CLOSED: u64 = u64::MAX;

struct Shared {
    ranks: Vec<Mutex<Rank>>,
    board: Arc<Board>,
    /// The number of the latest run.
    started: AtomicU64,
    running: AtomicUsize,
    failure: Mutex<Option<Error>>,
    patience: Patience,
}

/// Every rank of a program, loaded and waiting for a run.
pub(crate) struct Team {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    pub(crate) job: Option<&'static Job>,
    /// In a job, the program's fingerprint.
    identity: u64,
    declared: Vec<RunTimeSize>,
    inputs: Vec<(String, TensorType)>,
    /// The run-time sizes of the inputs that were bound last.
    pub(crate) sizes: Vec<usize>,
    /// For each of `inputs`, its place among those of the current call.
    places: Vec<usize>,
}

impl Team {
    /// Starts the ranks. Each reads only its own slices of the weights, and of the optimizer's moments if there are any.
    pub(crate) fn new(program: &Program, weights: &dyn Weights, moments: &[&dyn Weights]) -> Result<Self, Error> {
        load::check_not_quantized(program)?;
        let job = Job::current()?;
        let identity = job.map_or(Ok(0), |job| enlist(job, program))?;
        let count = if job.is_some() { 1 } else { program.ranks() };
        if count > MAX_THREADS {
            return Err(
                ir::Error::new(format!("{count} ranks are more than the limit of {MAX_THREADS} threads")).into()
            );
        }
        let (checked, board) = (check(program, weights), Arc::new(Board::new(count)));
        let load = |rank, peers: Box<dyn Communicator + Send>, courier: Box<dyn Courier>| {
            let frame = Frame::new(program, rank);
            let host =
                Host::load((program, rank, &frame), load::slices(program, rank, weights, moments), peers, courier)?;
            Ok::<_, ir::Error>(Rank::new(program, rank, frame, Box::new(host)))
        };
        let ranks = match job {
            _ if !program.is_for_cpu() => gpu::start(program, (weights, moments), checked, job, &board)?,
            Some(job) => {
                job.check_carries_tensors()?;
                let own = |()| load(job.rank(), Box::new(Processes::new(job)), Box::new(JobCourier::new(program, job)));
                vec![job.settle("weights", checked.and_then(own))?]
            }
            None => {
                checked?;
                let courier = ThreadCourier::new(program, &board);
                on_every_rank(&board, |rank| {
                    Ok(load(rank, Box::new(Threads::new(board.clone(), rank)), Box::new(courier.clone()))?)
                })?
            }
        };
        let ranks: Vec<_> = ranks.into_iter().map(Mutex::new).collect();
        let (count, (started, running, failure)) = (ranks.len(), Default::default());
        let mut team = Self {
            shared: Arc::new(Shared { ranks, board, started, running, failure, patience: Patience::new(count) }),
            threads: Vec::new(),
            job,
            identity,
            declared: program.sizes().to_vec(),
            inputs: program.inputs().to_vec(),
            sizes: vec![0; program.sizes().len()],
            places: vec![0; program.inputs().len()],
        };
        for rank in 1..count {
            let shared = team.shared.clone();
            let thread = thread::Builder::new()
                .name(format!("rank {rank}"))
                .stack_size(STACK_BYTES)
                .spawn(move || shared.serve(rank));
            team.threads.push(thread.map_err(|error| no_thread(rank, error))?);
        }
        Ok(team)
    }

    /// Gives the ranks the inputs that were just bound.
    pub(crate) fn feed(&self, inputs: &[(&str, &Tensor)], micro_batch: Option<MicroBatch>) -> Result<(), Error> {
        let input = |input: usize| inputs[self.places[input]].1;
        self.or_abort(self.ranks().try_for_each(|mut rank| rank.feed(&self.sizes, input, micro_batch)))
    }

    /// Runs the program on what was fed. If a rank fails, the others stop.
    pub(crate) fn run(&self) -> Result<(), Error> {
        let shared = &*self.shared;
        shared.board.reset();
        shared.running.store(shared.ranks.len(), Release);
        shared.started.fetch_add(1, AcqRel);
        self.threads.iter().for_each(|thread| thread.thread().unpark());
        shared.run(0);
        shared.patience.until(|| shared.running.load(Acquire) == 0);
        self.or_abort(lock(&shared.failure).take().map_or(Ok(()), Err))
    }

    /// In a job, a failure of this rank ends the job: its peers are in a collective, which cannot be called off.
    pub(crate) fn or_abort<T>(&self, outcome: Result<T, Error>) -> Result<T, Error> {
        match (outcome, self.job) {
            (Err(Error::Rank { cause, .. }), Some(job)) => job.abort(1, &cause.to_string()),
            (outcome, _) => outcome,
        }
    }

    /// Lends a rank's shard of a buffer.
    pub(crate) fn with_shard<T>(&self, rank: usize, buffer: usize, read: impl FnOnce(&[u8]) -> T) -> Result<T, Error> {
        self.or_abort(lock(&self.shared.ranks[rank - self.held().start]).shard(buffer).map(read))
    }

    /// Assembles a buffer in a job. A rank of another stage has no shard of it to give.
    pub(crate) fn assemble(
        &self,
        assembly: &mut Assembly,
        buffer: usize,
        sizes: &[usize],
        whole: &mut [u8],
    ) -> Result<(), Error> {
        if assembly.has_a_shard() {
            return self.with_shard(self.held().start, buffer, |shard| assembly.run(sizes, shard, whole));
        }
        assembly.run(sizes, &[], whole);
        Ok(())
    }

    /// The ranks that this process holds.
    pub(crate) fn held(&self) -> Range<usize> {
        self.job.map_or(0..self.shared.ranks.len(), |job| job.rank()..job.rank() + 1)
    }

    /// In a job, fails on all ranks unless all have come with this program and the same `value`.
    pub(crate) fn agree(&self, what: &str, value: impl FnOnce(Fingerprint) -> Fingerprint) -> Result<(), ir::Error> {
        self.job.map_or(Ok(()), |job| job.agree_on(what, value(Fingerprint::default().shown(self.identity)).finish()))
    }

    pub(crate) fn ranks(&self) -> impl ExactSizeIterator<Item = MutexGuard<'_, Rank>> {
        self.shared.ranks.iter().map(lock)
    }

    /// Matches the given inputs with the graph's, and reads the run-time sizes off their shapes.
    pub(crate) fn bind(&mut self, given: &[(&str, &Tensor)]) -> Result<(), ir::Error> {
        let of_input = |(name, tensor): &(&str, &Tensor)| {
            Fingerprint::default().shown((name, tensor.dtype(), tensor.shape())).bytes(tensor.bytes()).finish()
        };
        self.agree("input", |all| all.shown(given.iter().map(of_input).fold(0, u64::wrapping_add)))?;
        let names = || self.inputs.iter().map(|input| input.0.as_str()).collect::<Vec<_>>().join(", ");
        let bad = |cause: String| ir::Error::new(cause).with_help(format!("give each of these once: {}", names()));
        for (place, (name, _)) in given.iter().enumerate() {
            if !self.inputs.iter().any(|input| input.0 == *name) || given[..place].iter().any(|other| other.0 == *name)
            {
                return Err(bad(format!("the input `{name}` is unknown, or given twice")));
            }
        }
        const UNSET: usize = usize::MAX;
        self.sizes.fill(UNSET);
        for ((name, ty), place) in self.inputs.iter().zip(&mut self.places) {
            let found = given.iter().position(|input| input.0 == name);
            *place = found.ok_or_else(|| bad(format!("the input `{name}` is missing")))?;
            let (dtype, shape) = (given[*place].1.dtype(), given[*place].1.shape());
            let wrong = |why: String| ir::Error::new(format!("the input `{name}` is {dtype}{shape:?}, but {why}"));
            let fits = |(size, &length): (&ir::Size, &usize)| {
                if size.symbol().is_some() { length <= size.bound() } else { length == size.bound() }
            };
            if dtype != ty.dtype() || shape.len() != ty.dims() || !ty.sizes().iter().zip(shape).all(fits) {
                return Err(wrong(format!("the graph takes {ty}")));
            }
            for (symbol, &length) in ty.sizes().iter().zip(shape).filter_map(|(size, n)| Some((size.symbol()?, n))) {
                let before = std::mem::replace(&mut self.sizes[symbol], length);
                if before != UNSET && before != length {
                    return Err(wrong(format!("`{}` is {before} elsewhere", self.declared[symbol].name)));
                }
            }
        }
        self.sizes.iter_mut().zip(&self.declared).for_each(|(size, declared)| *size = declared.bound.min(*size));
        Ok(())
    }
}

impl Shared {
    fn serve(&self, rank: usize) {
        for run in 1.. {
            self.patience.until_unparked(|| self.started.load(Acquire) >= run);
            if self.started.load(Acquire) == CLOSED {
                return;
            }
            self.run(rank);
        }
    }

    fn run(&self, rank: usize) {
        let outcome = catch_unwind(AssertUnwindSafe(|| lock(&self.ranks[rank]).run()));
        let failure = match outcome.unwrap_or_else(|panic| Err(panicked(&*panic).into())) {
            Err(Halt::Failed(cause)) => Some(Error::Rank { rank, cause }),
            Err(Halt::Lost(rank, cause)) => Some(Error::Rank { rank, cause }),
            Ok(()) | Err(Halt::Aborted) => None,
        };
        if let Some(failure) = failure {
            lock(&self.failure).get_or_insert(failure);
            self.board.abort();
        }
        self.running.fetch_sub(1, AcqRel);
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        self.shared.started.store(CLOSED, Release);
        for thread in self.threads.drain(..) {
            thread.thread().unpark();
            // A rank's panics are caught and reported by the run, so there is nothing to learn here.
            let _ = thread.join();
        }
    }
}

/// Fails on all ranks unless the job can run the program, and every rank has the same. Returns its fingerprint.
fn enlist(job: &Job, program: &Program) -> Result<u64, ir::Error> {
    let ends = (program.is_for_cpu(), program.mesh(), program.sizes(), program.inputs(), program.outputs());
    let fingerprint = Fingerprint::default().shown(ends).shown(program.buffers());
    let steps =
        program.instructions().iter().map(|step| (step.value, &step.action, &step.inputs, &step.outputs, step.when));
    let training = program.training().map(|step| (step.training, step.scales_loss));
    let timetable = program.stages().map(|stages| stages.timetable.shape);
    let fingerprint = steps.fold(fingerprint.shown((training, timetable)), Fingerprint::shown).finish();
    let help = "give every rank the same model and options, or one saved plan";
    job.agree_on("plan", fingerprint).map_err(|error| error.with_help(help))?;
    let (planned, started) = (program.ranks(), job.ranks());
    if planned != started {
        let error = ir::Error::new(format!("the job has {started} ranks, but the plan is for {planned}"));
        return Err(error.with_help(format!("plan for {started} ranks, or launch with -n {planned}")));
    }
    Ok(fingerprint)
}

fn check(program: &Program, weights: &dyn Weights) -> Result<(), ir::Error> {
    program.buffers().iter().try_for_each(|buffer| match &buffer.source {
        Some(Source::Parameter(name)) => load::check(weights, name, &buffer.ty),
        _ => Ok(()),
    })
}
