//! What the workflows do differently as one rank of a job. Each function also serves a process that is alone.

use shardwright_comm::Cluster;
use shardwright_exec::{Job, together};
use shardwright_models::{Checkpoint, Model};

use crate::{Error, Options, PlanFile, Planned, machine};

/// Fails in a job, for work that is made of threads.
pub(crate) fn check_alone(work: &str) -> Result<(), Error> {
    let Some(job) = Job::current()? else { return Ok(()) };
    let cause = format!("{work} runs its ranks as threads, and cannot be one of {} processes", job.ranks());
    Err(Error::bad(cause).help(format!("start it once, with no launcher, and with --ranks {}", job.ranks())))
}

/// Fails unless there are such ranks here, and a job has as many, before anything is fetched or searched for.
pub(crate) fn check_ranks(cluster: &Cluster) -> Result<(), Error> {
    match Job::current()? {
        _ if !cluster.is_cpu() => drop(machine::gpus(None)?),
        Some(job) => job.check_carries_tensors()?,
        None => {}
    }
    let planned = cluster.devices();
    let Some(started) = Job::current()?.map(Job::ranks).filter(|&started| started != planned) else { return Ok(()) };
    Err(Error::bad(format!("the job has {started} ranks, but the plan is for {planned}"))
        .help(format!("plan for {started} ranks, or launch with -n {planned}")))
}

/// The plan that `search` finds, which must be the same on every rank.
///
/// A search always is, unless a time limit cuts it short. Then only the first rank searches.
pub(crate) fn common_plan(
    model: &Model,
    options: &Options,
    checkpoint: Option<&Checkpoint>,
    search: impl FnOnce() -> Result<Planned, Error>,
) -> Result<Planned, Error> {
    if options.time_limit.is_none() || Job::current()?.is_none() {
        return search();
    }
    let text = together::once("search with a time limit", || Ok(search()?.to_file().to_json()))?;
    PlanFile::from_json(&text)?.for_model(model, checkpoint)
}
