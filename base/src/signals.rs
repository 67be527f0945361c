//! Holds back the signals that end a process, such as Ctrl-C, while it has a temporary file to remove.
//!
//! Only a signal that has its default action is held back, and only for that long. So a program that ignores or
//! handles one, as Python does SIGINT, sees no change, and any other still ends by the signal that it was sent.
#![cfg_attr(unix, expect(unsafe_code, reason = "signal-hook cannot give a signal its default action back"))]

use std::sync::Mutex;

use crate::parallel::lock;

/// How many deferrals there are, on all threads.
static DEFERRALS: Mutex<usize> = Mutex::new(0);

/// While one exists, signals wait. They take effect when the last is dropped.
#[must_use]
pub struct Deferral(());

impl Deferral {
    /// Make it before the temporary file, so that it is dropped after it.
    pub fn begin() -> Self {
        let mut count = lock(&DEFERRALS);
        *count += 1;
        #[cfg(unix)]
        if *count == 1 {
            unix::hold();
        }
        Self(())
    }
}

impl Drop for Deferral {
    fn drop(&mut self) {
        let mut count = lock(&DEFERRALS);
        *count -= 1;
        #[cfg(unix)]
        if *count == 0 {
            unix::release();
        }
    }
}

#[cfg(unix)]
mod unix {
    use std::ffi::c_int;
    use std::sync::atomic::AtomicI32;
    use std::sync::atomic::Ordering::SeqCst;

    use libc::{SIG_DFL, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU, SIGXFSZ, sighandler_t};

    /// Those that a terminal, a scheduler or a resource limit sends.
    const SIGNALS: [c_int; 8] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGXCPU, SIGXFSZ];
    /// The signal that is waiting, or 0.
    static PENDING: AtomicI32 = AtomicI32::new(0);

    pub(super) fn hold() {
        PENDING.store(0, SeqCst);
        for signal in SIGNALS.into_iter().filter(|&signal| handler(signal) == SIG_DFL) {
            // SAFETY: `remember` does only what a handler may.
            unsafe { libc::signal(signal, ours()) };
        }
    }

    pub(super) fn release() {
        SIGNALS.into_iter().filter(|&signal| handler(signal) == ours()).for_each(reset);
        match PENDING.swap(0, SeqCst) {
            0 => {}
            signal => raise(signal),
        }
    }

    extern "C" fn remember(signal: c_int) {
        PENDING.store(signal, SeqCst);
        // Another thread has just ended the deferral, and may have seen no signal.
        if handler(signal) == SIG_DFL {
            raise(signal);
        }
    }

    fn ours() -> sighandler_t {
        remember as extern "C" fn(c_int) as sighandler_t
    }

    fn handler(signal: c_int) -> sighandler_t {
        // SAFETY: an action is plain numbers, and with no new one the call only fills in the current one.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            action.sa_sigaction
        }
    }

    pub(super) fn reset(signal: c_int) {
        // SAFETY: the default action runs none of our code.
        unsafe { libc::signal(signal, SIG_DFL) };
    }

    pub(super) fn raise(signal: c_int) {
        // SAFETY: it touches no memory.
        unsafe { libc::kill(libc::getpid(), signal) };
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::io::Write;
    use std::os::unix::process::ExitStatusExt;
    use std::path::Path;
    use std::process::Command;
    use std::{env, fs};

    use super::unix;
    use crate::files::{list, replace};

    #[test]
    fn a_signal_during_a_write_ends_the_process_and_leaves_no_temporary_file() {
        if let Ok(signal) = env::var("SIGNAL_TO_RAISE") {
            let signal = signal.parse().unwrap();
            // A shell has the commands that it starts in the background ignore SIGINT.
            unix::reset(signal);
            let written = replace(Path::new("file"), |file| {
                file.write_all(b"new")?;
                unix::raise(signal);
                file.write_all(b" text")
            });
            return written.unwrap();
        }
        for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGUSR1] {
            let folder = tempfile::tempdir().unwrap();
            let mut child = Command::new(env::current_exe().unwrap());
            child.arg("a_signal_during_a_write").env("SIGNAL_TO_RAISE", signal.to_string()).current_dir(&folder);
            assert_eq!(child.output().unwrap().status.signal(), Some(signal));
            assert_eq!(list(folder.path()), ["file"]);
            assert_eq!(fs::read_to_string(folder.path().join("file")).unwrap(), "new text");
        }
    }
}
