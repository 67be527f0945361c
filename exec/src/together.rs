//! What the processes of a job decide together. Each function also serves a process that is alone.

use serde::Serialize;
use serde::de::DeserializeOwned;
use shardwright_base::{Error, ErrorKind};

use crate::Job;

/// Whether this process does what must be done once, such as writing a file that all ranks share.
pub fn is_first() -> Result<bool, Error> {
    Ok(Job::current()?.is_none_or(|job| job.rank() == 0))
}

/// Fails on every rank unless all have a value that prints the same.
pub fn agree(what: &str, value: impl std::fmt::Debug) -> Result<(), Error> {
    Ok(Job::current()?.map_or(Ok(()), |job| job.agree(what, format!("{value:?}").as_bytes()))?)
}

/// The value of every process, in order. If any has an error, all fail with the first, so that none waits for it.
pub fn gather<T: Serialize + DeserializeOwned>(what: &str, own: Result<T, Error>) -> Result<Vec<T>, Error> {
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
pub fn once<T: Serialize + DeserializeOwned + Default>(
    what: &str,
    work: impl FnOnce() -> Result<T, Error>,
) -> Result<T, Error> {
    Ok(gather(what, if is_first()? { work() } else { Ok(T::default()) })?.swap_remove(0))
}
