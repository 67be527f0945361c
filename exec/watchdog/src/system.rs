//! What a job asks of the operating system.
#![cfg_attr(unix, expect(unsafe_code, reason = "std has no exit handlers and no clocks of processor time"))]

use std::fs;
use std::sync::OnceLock;
use std::time::Duration;

/// The processor time that all threads but the caller's have used, where the system says.
pub(super) fn time_of_other_threads() -> Option<Duration> {
    #[cfg(unix)]
    {
        let read = |clock| {
            let mut time = std::mem::MaybeUninit::<libc::timespec>::uninit();
            // SAFETY: the call fills `time` if it returns 0.
            let time = unsafe { (libc::clock_gettime(clock, time.as_mut_ptr()) == 0).then(|| time.assume_init()) }?;
            Some(Duration::new(time.tv_sec.try_into().ok()?, time.tv_nsec.try_into().ok()?))
        };
        let own = read(libc::CLOCK_THREAD_CPUTIME_ID)?;
        Some(read(libc::CLOCK_PROCESS_CPUTIME_ID)?.saturating_sub(own))
    }
    #[cfg(not(unix))]
    None
}

/// Whether a thread of this process is waiting for a disk, as it may for minutes after writing a checkpoint.
pub(super) fn waits_for_disk() -> bool {
    let waits = |task: fs::DirEntry| {
        let text = fs::read_to_string(task.path().join("stat")).unwrap_or_default();
        text.rsplit_once(") ").is_some_and(|(_name, state)| state.starts_with('D'))
    };
    fs::read_dir("/proc/self/task").is_ok_and(|tasks| tasks.flatten().any(waits))
}

/// Has `handler` called as the process exits, with the status. Only glibc tells it; elsewhere it is given as 0.
pub fn at_exit(handler: fn(i32)) {
    static HANDLER: OnceLock<fn(i32)> = OnceLock::new();
    let _ = HANDLER.set(handler);
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        use std::ffi::{c_int, c_void};
        unsafe extern "C" {
            fn on_exit(function: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
        }
        extern "C" fn call(status: c_int, _: *mut c_void) {
            HANDLER.get().inspect(|handler| handler(status));
        }
        // SAFETY: `call` lasts as long as the process, and ignores its argument.
        unsafe { on_exit(call, std::ptr::null_mut()) };
    }
    #[cfg(all(unix, not(all(target_os = "linux", target_env = "gnu"))))]
    {
        extern "C" fn call() {
            HANDLER.get().inspect(|handler| handler(0));
        }
        // SAFETY: `call` lasts as long as the process.
        unsafe { libc::atexit(call) };
    }
}

/// Ends the process without its exit handlers, which would wait for the other ranks.
pub(super) fn exit_now(status: u8) -> ! {
    #[cfg(unix)]
    // SAFETY: it may be called at any time, from any thread.
    unsafe {
        libc::_exit(status.into())
    }
    #[cfg(not(unix))]
    std::process::exit(status.into())
}
