//! Waiting for another rank: spin while that is likely to pay, then give the core away.

use std::thread;
use std::time::{Duration, Instant};

/// Spins before the first yield: some tens of microseconds, more than a balanced step's ranks differ by.
const SPINS: u32 = 2000;
/// How long to yield before sleeping. Sleep adds up to `NAP` to a wait, which is small beside this.
const YIELDING: Duration = Duration::from_millis(5);
const NAP: Duration = Duration::from_micros(100);

/// How eagerly ranks wait.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Patience {
    spins: u32,
}

impl Patience {
    /// When ranks outnumber cores, the rank that is waited for may need this very core, so nothing spins.
    pub(crate) fn new(ranks: usize) -> Self {
        Self { spins: if ranks <= shardwright_base::parallel::cores() { SPINS } else { 0 } }
    }

    /// Waits for work in progress on another rank.
    pub(crate) fn until(self, done: impl Fn() -> bool) {
        self.wait(done, || thread::sleep(NAP));
    }

    /// Waits for what may never come. Whoever makes `done` true must unpark this thread.
    pub(crate) fn until_unparked(self, done: impl Fn() -> bool) {
        self.wait(done, thread::park);
    }

    fn wait(self, done: impl Fn() -> bool, rest: impl Fn()) {
        for _ in 0..self.spins {
            if done() {
                return;
            }
            std::hint::spin_loop();
        }
        let start = Instant::now();
        while !done() {
            if start.elapsed() < YIELDING { thread::yield_now() } else { rest() }
        }
    }
}
