//! The `launch` workflow: one program, started as several ranks.
//!
//! ```text
//! launch ──► mpirun ──► relay ──► program
//! ```
//!
//! Open MPI's `mpirun` reaches the hosts and lets the ranks find each other. It starts a [`relay`] for each rank, which
//! passes the program's output back and signals on, and says how it ended.

mod mpirun;
mod output;
mod relay;
mod signals;

use std::ffi::OsString;
use std::io::{self, BufReader, IsTerminal, Write};
use std::process::Stdio;
use std::str::FromStr;
use std::thread;
use std::time::{Duration, Instant};

use shardwright_exec::{HOW_TO_GET_MPI, Job};

use self::output::Output;
pub use self::relay::relay;
use self::signals::{Flags, Group, POLL, SIGHUP, SIGINT, SIGKILL, SIGTERM, SIGUSR1, SIGUSR2};
use crate::{Error, ErrorKind};

/// The most ranks of a job, and of one that stays on this host.
const MAX_RANKS: usize = 65_536;
const MAX_LOCAL_RANKS: usize = 512;
/// How long ranks have to end by themselves after a signal, and then `mpirun` to end them.
const GRACE: Duration = Duration::from_secs(5);

/// How the ranks of a job reach each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// CPU ranks, through Open MPI.
    #[default]
    Mpi,
    /// GPU ranks, which this release cannot run.
    Nccl,
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.trim().to_ascii_lowercase().as_str() {
            "mpi" => Ok(Self::Mpi),
            "nccl" => Ok(Self::Nccl),
            _ => Err(Error::bad("the back ends are `mpi` and `nccl`")),
        }
    }
}

/// What to launch. Make one with [`new`](Self::new), and set what you need.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Launch {
    /// The number of processes.
    pub ranks: usize,
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// How the ranks reach each other.
    pub backend: Backend,
    /// Each as `NAME` or `NAME:RANKS`. Those without a count share the other ranks evenly. With none, the job stays on
    /// this host, or spreads over a Slurm allocation of several.
    pub hosts: Vec<String>,
    /// Whether rank 0's stdout is the job's result. It then passes unlabelled, and other ranks' goes to stderr.
    /// The default is true for the `shardwright` command, and for any with `--json` among its arguments.
    pub plain_stdout: bool,
    /// A command that calls [`relay`] with the arguments that follow it. The default is `shardwright relay`.
    pub relay: Vec<OsString>,
}

impl Launch {
    /// So many ranks of this program with its arguments, on this host.
    pub fn new(ranks: usize, command: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        let command: Vec<OsString> = command.into_iter().map(Into::into).collect();
        let name = command.first().and_then(|program| std::path::Path::new(program).file_name());
        let plain_stdout = name.is_some_and(|name| name == "shardwright") || wants_json(&command);
        let relay = vec!["shardwright".into(), "relay".into()];
        Self { ranks, command, backend: Backend::default(), hosts: Vec::new(), plain_stdout, relay }
    }

    fn check(&self) -> Result<(), Error> {
        if self.backend == Backend::Nccl {
            return Err(Error::bad("this release has no CUDA back end, and so no NCCL").help("use --backend mpi"));
        }
        if !cfg!(feature = "mpi") {
            return Err(Error::bad("this build has no MPI").help(HOW_TO_GET_MPI));
        }
        if !(1..=MAX_RANKS).contains(&self.ranks) {
            return Err(Error::bad(format!("a job has 1 to {MAX_RANKS} ranks, not {}", self.ranks)));
        }
        if self.command.is_empty() || self.relay.is_empty() {
            return Err(Error::bad("there is no program to launch").help("name one after `--`"));
        }
        if Job::launched_rank().is_some() {
            return Err(Error::bad("`launch` was itself started as one of several processes")
                .help("start it once, or give the program straight to mpirun or srun"));
        }
        Ok(())
    }
}

/// Runs a program as a job, and returns 0 if every rank did, or else the status of the first to fail.
///
/// Each line that a rank prints gets a label such as `[2]`. When one rank fails, the others are ended. From this call
/// on, SIGINT, SIGTERM and SIGHUP no longer end the caller: they go to the ranks, which are killed if they have not
/// ended 5 seconds later, and the status is then 128 plus the signal's number.
pub fn launch(launch: &Launch) -> Result<u8, Error> {
    launch.check()?;
    let mut command = mpirun::command(launch)?;
    let failed = |error: io::Error| Error::new(ErrorKind::Failed, format!("cannot run mpirun: {error}"));
    let flags = Flags::catch(&[SIGINT, SIGTERM, SIGHUP]).map_err(failed)?;
    // In a group of its own, so that Ctrl-C reaches it only through us; and such a group may not read the terminal.
    if io::stdin().is_terminal() {
        command.stdin(Stdio::null());
    }
    let mut mpirun = Group::start(command.stderr(Stdio::piped()), SIGTERM).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => {
            failed(error).help("install Open MPI (on Debian: apt install openmpi-bin), or put its mpirun on PATH")
        }
        _ => failed(error),
    })?;
    let (from, is_plain, raised) = (mpirun.child.stderr.take(), launch.plain_stdout, flags.clone());
    let copier = thread::spawn(move || from.map(|from| Output::copy(BufReader::new(from), is_plain, &raised)));
    let status = supervise(&mut mpirun, &flags).map_err(failed)?;
    // Whatever mpirun has left behind, such as an ssh, would keep its stderr open.
    mpirun.signal(SIGKILL);
    let output = copier.join().ok().flatten().unwrap_or_default();
    if status != 0 && is_plain && !output.has_result && wants_json(&launch.command) {
        let error = output.failure.or(output.error).unwrap_or_else(|| format!("the job ended with status {status}"));
        let _ = writeln!(io::stdout(), "{}", serde_json::json!({ "error": error }));
    }
    Ok(status)
}

fn wants_json(command: &[OsString]) -> bool {
    command.iter().any(|word| word == "--json")
}

/// Waits for `mpirun`, and passes signals on. A second Ctrl-C cuts the ranks' time short.
fn supervise(mpirun: &mut Group, flags: &Flags) -> io::Result<u8> {
    let (mut caught, mut deadline, mut harsher) = (None, None, [SIGTERM, SIGKILL].into_iter());
    loop {
        if let Some(status) = mpirun.child.try_wait()? {
            return Ok(caught.map_or_else(|| signals::code(status), signals::code_of));
        }
        let signal = flags.take();
        if let Some(signal) = signal.filter(|_| caught.is_none()) {
            // mpirun would turn either into a SIGTERM with SIGKILL close behind. These two it passes on to the relays.
            mpirun.signal_leader(if signal == SIGINT { SIGUSR1 } else { SIGUSR2 });
            (caught, deadline) = (Some(signal), Some(Instant::now() + GRACE));
        } else if deadline.is_some_and(|deadline| Instant::now() >= deadline)
            || signal == Some(SIGINT) && harsher.len() > 1
        {
            harsher.next().into_iter().for_each(|signal| mpirun.signal_leader(signal));
            deadline = Some(Instant::now() + GRACE);
        }
        thread::sleep(POLL);
    }
}
