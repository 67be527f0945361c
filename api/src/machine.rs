//! The cores and memory of this machine.

use shardwright_comm::Cluster;
use shardwright_exec::Job;
pub(crate) use shardwright_exec::host_memory as memory;

use crate::Error;

pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// So many ranks on this machine, which share its memory equally.
pub fn cluster(ranks: usize) -> Result<Cluster, Error> {
    Ok(Cluster::cpu(ranks, (memory() / ranks.max(1) as u64).max(1))?)
}

/// The ranks that a plan is for, unless it is given a cluster: by default those of the job, or else one a core.
pub(crate) fn ranks(count: Option<usize>) -> Result<Cluster, Error> {
    match Job::current()? {
        Some(job) => Ok(Cluster::cpu(count.unwrap_or(job.ranks()), job.memory_per_rank())?),
        None => cluster(count.unwrap_or_else(cores)),
    }
}
