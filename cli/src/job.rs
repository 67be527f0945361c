//! What a command does differently as one of several processes.

use shardwright::Job;

use crate::Failure;
use crate::args::Command;

/// Joins the job, if there is one. Returns whether this process has any part in the command.
pub(crate) fn join(command: &Command, name: &str) -> Result<bool, Failure> {
    let Some(job) = Job::current().map_err(shardwright::Error::from)? else { return Ok(true) };
    job.agree("command", name.as_bytes()).map_err(shardwright::Error::from)?;
    // What runs no ranks is done once. `verify` and `calibrate` refuse.
    let needs_all = matches!(
        command,
        Command::Run(_)
            | Command::Generate { .. }
            | Command::Train(_)
            | Command::Verify { .. }
            | Command::Calibrate { .. }
    );
    Ok(needs_all || job.rank() == 0)
}

/// Whether this process prints results and progress, and writes the files that all ranks would.
pub(crate) fn is_first() -> bool {
    static IS_FIRST: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| Job::launched_rank().unwrap_or(0) == 0);
    *IS_FIRST
}

/// A download may use next to no processor time, or wait for another process to finish it.
pub(crate) fn keep_alive() {
    Job::current().ok().flatten().inspect(|job| job.keep_alive());
}
