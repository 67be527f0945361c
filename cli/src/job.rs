//! `shardwright launch`, and what every other command does differently as one of several processes.

use std::ffi::OsString;
use std::process::ExitCode;

use clap::Args;
use shardwright::Job;

use crate::Failure;
use crate::args::Command;
use crate::planning::positive;

#[derive(Args)]
pub(crate) struct Launch {
    /// The number of ranks
    #[arg(short = 'n', long, value_name = "N", value_parser = positive)]
    ranks: usize,
    /// How the ranks reach each other
    #[arg(long, value_name = "mpi|nccl", default_value = "mpi")]
    backend: String,
    /// Spread the ranks over these hosts, as in a,b or a:4,b:2 [default: this host, or a Slurm allocation]
    #[arg(long, value_name = "HOSTS", value_delimiter = ',')]
    hosts: Vec<String>,
    /// Leave rank 0's stdout unlabelled, and send the others' to stderr [default: for shardwright, and with --json]
    #[arg(long)]
    plain_stdout: bool,
    /// The program, and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[cfg(unix)]
impl Launch {
    pub(crate) fn run(self) -> Result<ExitCode, Failure> {
        let mut launch = shardwright::Launch::new(self.ranks, self.command);
        (launch.backend, launch.hosts) = (self.backend.parse()?, self.hosts);
        launch.plain_stdout |= self.plain_stdout;
        if let Some(this) = crate::PROGRAM.get() {
            // `shardwright` means this very build, which may not be the one on PATH.
            launch
                .command
                .first_mut()
                .filter(|name| *name == "shardwright")
                .into_iter()
                .for_each(|name| *name = this.clone().into());
            launch.relay[0] = this.into();
        }
        Ok(shardwright::launch(&launch)?.into())
    }
}

#[cfg(unix)]
pub(crate) fn relay(arguments: &[OsString]) -> Result<ExitCode, Failure> {
    Ok(shardwright::relay(arguments)?.into())
}

#[cfg(not(unix))]
impl Launch {
    pub(crate) fn run(self) -> Result<ExitCode, Failure> {
        relay(&[])
    }
}

#[cfg(not(unix))]
pub(crate) fn relay(_: &[OsString]) -> Result<ExitCode, Failure> {
    Err(Failure::bad_input("`launch` needs a Unix system"))
}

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
