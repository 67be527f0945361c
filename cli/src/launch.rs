//! `shardwright launch`, and the relay that it starts for each rank.

use std::ffi::OsString;
use std::process::ExitCode;

use clap::Args;

use crate::Failure;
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
