//! What NCCL must be told through the environment, before its first communicator. A user's own value is always kept.

use std::env;
use std::ops::Range;

/// This version hangs at random with communicators that do not block (pytorch/pytorch#154055). Its wheels for CUDA 12.2 would also
/// keep an order of launches only by running a GPU's communicators one at a time, as any version does on an older driver.
const NCCL_2_26: Range<i32> = 22_600..22_700;
const OVERLAPPING_DRIVER: i32 = 12_030;

/// Two communicators of a GPU may deadlock, unless their kernels start in one order on all ranks.
pub(super) fn order_launches(nccl: i32, driver: i32) {
    if nccl >= NCCL_2_26.end && driver >= OVERLAPPING_DRIVER {
        set_default("NCCL_LAUNCH_ORDER_IMPLICIT", "1");
    }
}

/// The version is as the library gives it.
pub(super) fn apply(nccl: i32) {
    if NCCL_2_26.contains(&nccl) {
        set_default("NCCL_COMM_BLOCKING", "1");
    }
    // A ring or a tree would otherwise take its buffers when a message of its size first comes, after the arena has the memory.
    set_default("NCCL_RUNTIME_CONNECT", "0");
    if env::var_os("NCCL_DEBUG").is_some() {
        // Its log would go to stdout, among the results. It empties the file that it opens, so that must not be the user's.
        let is_a_file = std::fs::metadata("/dev/stderr").is_ok_and(|stderr| stderr.is_file());
        set_default("NCCL_DEBUG_FILE", if is_a_file { "nccl.%h.%p.log" } else { "/dev/stderr" });
    }
}

fn set_default(name: &str, value: &str) {
    if env::var_os(name).is_none() {
        // SAFETY: NCCL takes these in no other way. Rust's own reads of the environment hold a lock, and this comes before the
        // process has a communicator, whose threads would read it from C.
        unsafe { env::set_var(name, value) };
    }
}
