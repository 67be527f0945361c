//! What the workflows do differently as one rank of a job. Each function also serves a process that is alone.

use serde::Serialize;
use serde::de::DeserializeOwned;
use shardwright_comm::Cluster;
use shardwright_exec::Job;
use shardwright_models::{Checkpoint, Model};

use crate::{Error, ErrorKind, Options, PlanFile, Planned, machine};

/// Whether this process does what must be done once, such as writing a file that all ranks share.
pub(crate) fn is_first() -> Result<bool, Error> {
    Ok(Job::current()?.is_none_or(|job| job.rank() == 0))
}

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

/// Fails on every rank unless all have a value that prints the same.
pub(crate) fn agree(what: &str, value: impl std::fmt::Debug) -> Result<(), Error> {
    Ok(Job::current()?.map_or(Ok(()), |job| job.agree(what, format!("{value:?}").as_bytes()))?)
}

/// The value of every process, in order. If any has an error, all fail with the first, so that none waits for it.
pub(crate) fn gather<T: Serialize + DeserializeOwned>(what: &str, own: Result<T, Error>) -> Result<Vec<T>, Error> {
    const KINDS: [ErrorKind; 3] = [ErrorKind::Failed, ErrorKind::BadInput, ErrorKind::NoFit];
    let Some(job) = Job::current()? else { return own.map(|own| vec![own]) };
    let garbled = |error| Error::new(ErrorKind::Failed, format!("the ranks cannot share the {what}: {error}"));
    let own =
        own.map_err(|error| (KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or(0), error.to_string()));
    let all = job.all_gather(what, &serde_json::to_vec(&own).map_err(garbled)?)?;
    let read = |(rank, bytes): (usize, &Vec<u8>)| {
        serde_json::from_slice::<Result<T, (usize, String)>>(bytes).map_err(garbled)?.map_err(|(kind, cause)| {
            let error = Error::new(KINDS[kind % KINDS.len()], cause);
            if all.iter().all(|other| other == bytes) { error } else { error.within(format!("rank {rank} failed")) }
        })
    };
    all.iter().enumerate().map(read).collect()
}

/// Has the first process alone do `work`, and gives every process its outcome.
pub(crate) fn once<T: Serialize + DeserializeOwned + Default>(
    what: &str,
    work: impl FnOnce() -> Result<T, Error>,
) -> Result<T, Error> {
    Ok(gather(what, if is_first()? { work() } else { Ok(T::default()) })?.swap_remove(0))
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
    let text = once("search with a time limit", || Ok(search()?.to_file().to_json()))?;
    PlanFile::from_json(&text)?.for_model(model, checkpoint)
}
