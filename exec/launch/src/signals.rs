//! Catching signals, and sending them to a child and all that it has started.
#![expect(unsafe_code, reason = "std can send only SIGKILL, and only to one process")]

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

pub(crate) use libc::{SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGPIPE, SIGTERM, SIGUSR1, SIGUSR2};

/// How often a child and the signals are looked at.
pub(crate) const POLL: Duration = Duration::from_millis(20);

#[derive(Clone, Default)]
pub(crate) struct Flags {
    /// The latest signal that was caught and not yet taken, or 0.
    latest: Arc<AtomicUsize>,
    taken: Arc<AtomicBool>,
}

impl Flags {
    pub(crate) fn catch(signals: &[i32]) -> io::Result<Self> {
        let flags = Self::default();
        // Under `nohup` a hang-up is ignored, and must stay so.
        for &signal in signals.iter().filter(|&&signal| signal != SIGHUP || !is_ignored(signal)) {
            signal_hook::flag::register_usize(signal, flags.latest.clone(), signal as usize)?;
        }
        Ok(flags)
    }

    pub(crate) fn raise(&self, signal: i32) {
        self.latest.store(signal as usize, SeqCst);
    }

    pub(crate) fn take(&self) -> Option<i32> {
        let signal = Some(self.latest.swap(0, SeqCst) as i32).filter(|&signal| signal != 0);
        signal.inspect(|_| self.taken.store(true, SeqCst))
    }

    pub(crate) fn has_caught(&self) -> bool {
        self.taken.load(SeqCst)
    }
}

fn is_ignored(signal: i32) -> bool {
    // SAFETY: an action is plain numbers, and with no new one the call only fills in the current one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// A child that leads a process group of its own.
pub(crate) struct Group {
    pub(crate) child: Child,
}

impl Group {
    /// On Linux, the child gets the signal `if_orphaned` should this thread end first, even by SIGKILL.
    pub(crate) fn start(command: &mut Command, if_orphaned: i32) -> io::Result<Self> {
        #[cfg(target_os = "linux")]
        // SAFETY: between fork and exec it makes one system call, which takes no lock and allocates nothing.
        unsafe {
            command.pre_exec(move || {
                libc::prctl(libc::PR_SET_PDEATHSIG, if_orphaned as libc::c_ulong);
                Ok(())
            })
        };
        #[cfg(not(target_os = "linux"))]
        let _ = if_orphaned;
        command.process_group(0).spawn().map(|child| Self { child })
    }

    pub(crate) fn signal(&self, signal: i32) {
        send(-(self.child.id() as i32), signal);
    }

    pub(crate) fn signal_leader(&self, signal: i32) {
        send(self.child.id() as i32, signal);
    }
}

fn send(target: i32, signal: i32) {
    // SAFETY: it touches no memory. It fails only if the target has ended, which is as good.
    unsafe { libc::kill(target, signal) };
}

/// An exit status as a shell gives it.
pub(crate) fn code(status: ExitStatus) -> u8 {
    status.signal().map_or_else(|| status.code().unwrap_or(1) as u8, code_of)
}

pub(crate) fn code_of(signal: i32) -> u8 {
    128 | signal as u8
}

pub(crate) fn name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal).map_or_else(|| format!("signal {signal}"), str::to_owned)
}
