//! The cores and memory of this machine.

use std::fs;

use shardwright_comm::Cluster;

use crate::Error;

/// Assumed where the system does not say.
const UNKNOWN_MEMORY: u64 = 64 << 30;

pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The machine's memory, or its container's limit if that is less.
pub(crate) fn memory() -> u64 {
    let total = fs::read_to_string("/proc/meminfo").ok().and_then(|text| {
        let kib = text.lines().find_map(|line| line.strip_prefix("MemTotal:"))?.split_whitespace().next()?;
        kib.parse::<u64>().ok()?.checked_mul(1024)
    });
    let limits = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    let limits = limits.into_iter().filter_map(|path| fs::read_to_string(path).ok()?.trim().parse().ok());
    limits.fold(total.unwrap_or(UNKNOWN_MEMORY), u64::min)
}

/// So many ranks on this machine, which share its memory equally.
pub(crate) fn cluster(ranks: usize) -> Result<Cluster, Error> {
    Ok(Cluster::cpu(ranks, (memory() / ranks.max(1) as u64).max(1))?)
}
