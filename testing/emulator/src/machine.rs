//! The emulated machine: all its state, behind one lock, and what every call does first and last.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard};
use std::time::Duration;

use crate::blas::Blas;
use crate::driver::{Event, Function, Graph, Module};
use crate::failure::{Code, Failure, INVALID_CONTEXT, NOT_INITIALIZED, Result, require};
use crate::memory::Memory;
use crate::nccl::Communicator;
use crate::settings::{Effect, Settings};
use crate::streams::{Mark, Stream, Work};

/// Any opaque pointer of the libraries. None is used twice.
pub(crate) type Handle = usize;

/// How often a wait looks for word from other processes.
const POLL: Duration = Duration::from_micros(500);
const IDLE: Duration = Duration::from_millis(10);

/// A visible GPU, with its primary context.
pub(crate) struct Gpu {
    /// Its number on the machine, whatever `CUDA_VISIBLE_DEVICES` says.
    pub(crate) number: usize,
    pub(crate) context: Handle,
    pub(crate) retained: usize,
    pub(crate) legacy: Handle,
    /// Once work has failed, every call in the context does.
    pub(crate) error: Option<Code>,
}

pub(crate) struct Machine {
    pub(crate) settings: Settings,
    /// Empty until `cuInit`.
    pub(crate) gpus: Vec<Gpu>,
    pub(crate) memory: Memory,
    pub(crate) streams: BTreeMap<Handle, Stream>,
    pub(crate) events: BTreeMap<Handle, Event>,
    /// What each stream that is being captured has been given.
    pub(crate) captures: BTreeMap<Handle, Vec<Work>>,
    pub(crate) graphs: BTreeMap<Handle, Graph>,
    pub(crate) modules: BTreeMap<Handle, Module>,
    pub(crate) functions: BTreeMap<Handle, Function>,
    pub(crate) blas: BTreeMap<Handle, Blas>,
    pub(crate) communicators: BTreeMap<Handle, Communicator>,
    /// These grow whenever the host waits for more, and whenever a rank of NCCL may have said something.
    pub(crate) draws: u64,
    pub(crate) posts: u64,
    handles: Handle,
}

static MACHINE: LazyLock<Mutex<Machine>> = LazyLock::new(|| {
    std::thread::spawn(run_by_itself);
    Mutex::new(Machine {
        settings: Settings::from_environment(),
        gpus: Vec::new(),
        memory: Memory::new(),
        streams: BTreeMap::new(),
        events: BTreeMap::new(),
        captures: BTreeMap::new(),
        graphs: BTreeMap::new(),
        modules: BTreeMap::new(),
        functions: BTreeMap::new(),
        blas: BTreeMap::new(),
        communicators: BTreeMap::new(),
        draws: 0,
        posts: 0,
        handles: 0x1000,
    })
});
static MOVED: Condvar = Condvar::new();

thread_local! {
    /// The GPU whose context is current.
    pub(crate) static CURRENT: Cell<Option<usize>> = const { Cell::new(None) };
}

impl Machine {
    pub(crate) fn new_handle(&mut self) -> Handle {
        self.handles += 16;
        self.handles
    }

    pub(crate) fn strikes(&mut self, what: &'static str, gpu: Option<usize>) -> Option<Effect> {
        self.settings.strikes(what, gpu.map(|gpu| self.gpus[gpu].number))
    }

    pub(crate) fn check_initialised(&self) -> Result {
        require!(!self.gpus.is_empty(), NOT_INITIALIZED, "cuInit has not succeeded");
        Ok(())
    }

    /// The GPU of the calling thread's context, which must be alive and well.
    pub(crate) fn current(&self) -> Result<usize> {
        self.check_initialised()?;
        let gpu =
            CURRENT.get().ok_or_else(|| Failure::misuse(INVALID_CONTEXT, "this thread has no current context"))?;
        self.check_well(gpu).map(|()| gpu)
    }

    pub(crate) fn check_well(&self, gpu: usize) -> Result {
        self.gpus[gpu].error.map_or(Ok(()), |code| Err(Failure::befalls(code)))
    }
}

/// The machine, locked for a call.
pub(crate) struct Locked(Option<MutexGuard<'static, Machine>>);

impl Locked {
    pub(crate) fn new() -> Self {
        Self(Some(MACHINE.lock().expect("a panic in the emulator ends the process")))
    }

    /// Lets other threads in, until one of them has moved the machine on, or for a moment.
    fn pause(&mut self, longest: Duration) {
        self.0 = self.0.take().and_then(|guard| MOVED.wait_timeout(guard, longest).ok()).map(|(guard, _)| guard);
    }

    /// Runs whatever work is wanted and can run.
    pub(crate) fn run(&mut self) {
        if self.advance() {
            MOVED.notify_all();
        }
    }

    /// Keeps the machine running until this holds.
    pub(crate) fn wait_until(&mut self, mut holds: impl FnMut(&mut Machine) -> bool) {
        loop {
            self.run();
            if holds(self) {
                return;
            }
            self.pause(POLL);
        }
    }

    /// Runs this work, and what it waits for.
    pub(crate) fn finish(&mut self, marks: &[Mark]) {
        marks.iter().for_each(|&mark| _ = self.want(mark));
        self.wait_until(|machine| marks.iter().all(|&mark| machine.is_done(mark)));
    }
}

impl Deref for Locked {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        self.0.as_ref().expect("it is held except in a pause")
    }
}

impl DerefMut for Locked {
    fn deref_mut(&mut self) -> &mut Machine {
        self.0.as_mut().expect("it is held except in a pause")
    }
}

/// An entry point, unless a fault strikes it.
pub(crate) fn call(name: &'static str, body: impl FnOnce(&mut Locked) -> Result) -> Code {
    let mut machine = Locked::new();
    match machine.strikes(name, CURRENT.get()) {
        None => body(&mut machine).map_or_else(|failure| failure.report(name), |()| 0),
        Some(Effect::Skip) => 0,
        Some(Effect::Fail(code)) => code,
        Some(Effect::Stall) => loop {
            machine.pause(Duration::from_secs(1));
        },
    }
}

/// A GPU goes on while its host does something else. Here it does so only for work that a rank is waiting for.
fn run_by_itself() {
    let mut is_busy = false;
    loop {
        std::thread::sleep(if is_busy { 2 * POLL } else { IDLE });
        let mut machine = Locked::new();
        machine.answer_peers();
        machine.run();
        is_busy = machine.is_busy();
    }
}
