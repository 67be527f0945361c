//! The `launch` workflow: one program, started as several ranks.
//!
//! ```text
//! launch ──► mpirun ──► relay ──► program
//! ```
//!
//! Open MPI's `mpirun` reaches the hosts and lets the ranks find each other. It starts a [`relay`] for each rank, which
//! passes the program's output back and signals on, and says how it ended. GPU ranks on this host need no MPI, so for
//! those the relays are started directly.
//!
//! This crate is internal. Its items are promised only as `shardwright` exports them.
#![cfg(unix)]

mod direct;
mod mpirun;
mod output;
mod relay;
mod secret;
mod signals;

use std::ffi::OsString;
use std::io::{self, BufReader, IsTerminal, Write};
use std::process::Stdio;
use std::str::FromStr;
use std::thread;
use std::time::{Duration, Instant};

use shardwright_base::{Error, ErrorKind, deadline};
use shardwright_exec::{HAS_MPI, HOW_TO_GET_MPI, Job};

use self::output::Output;
use self::relay::LAST_WORDS;
pub use self::relay::relay;
use self::signals::{Flags, Group, POLL, SIGHUP, SIGINT, SIGKILL, SIGTERM, SIGUSR1, SIGUSR2};

/// The most ranks of a job, and of one that stays on this host.
const MAX_RANKS: usize = 65_536;
const MAX_LOCAL_RANKS: usize = 512;
/// How long ranks have to end by themselves after a signal, and then to be ended.
const GRACE: Duration = Duration::from_secs(5);

/// How the ranks of a job reach each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::EnumMessage, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Backend {
    /// Through Open MPI, on any hosts. The collectives of GPU ranks still go through NCCL.
    #[default]
    Mpi,
    /// GPU ranks on this host, with no MPI. Each gets the variables that `torchrun` sets.
    Nccl,
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        shardwright_ir::names::find(text).ok_or_else(|| Error::bad("the back ends are `mpi` and `nccl`"))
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
        if self.backend == Backend::Nccl && !self.hosts.is_empty() {
            return Err(Error::bad("--backend nccl starts ranks on this host alone, and conflicts with --hosts")
                .help("use --backend mpi, torchrun or srun: GPU ranks use NCCL under each"));
        }
        if self.backend == Backend::Mpi && !HAS_MPI {
            return Err(Error::bad("this build has no MPI")
                .help(format!("{HOW_TO_GET_MPI}. GPU ranks need none: use --backend nccl")));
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
    let is_direct = launch.backend == Backend::Nccl;
    let commands = if is_direct { direct::commands(launch)? } else { vec![mpirun::command(launch)?] };
    let starter = if is_direct { "a rank's relay" } else { "mpirun" };
    let failed = |error: io::Error| Error::new(ErrorKind::Failed, format!("cannot run {starter}: {error}"));
    let (flags, (from, to)) = (Flags::catch(&[SIGINT, SIGTERM, SIGHUP]).map_err(failed)?, io::pipe().map_err(failed)?);
    let mut children = Vec::new();
    for mut command in commands {
        // In a group of its own, so that Ctrl-C reaches it only through us; and such a group may not read the terminal.
        if io::stdin().is_terminal() {
            command.stdin(Stdio::null());
        }
        let started = to.try_clone().and_then(|to| Group::start(command.stderr(to), SIGTERM));
        children.push(started.map_err(|error| {
            children.iter().for_each(|child: &Group| child.signal_leader(SIGTERM));
            match error.kind() {
                io::ErrorKind::NotFound if !is_direct => failed(error)
                    .help("install Open MPI (on Debian: apt install openmpi-bin), or put its mpirun on PATH"),
                _ => failed(error),
            }
        })?);
    }
    drop(to);
    let (is_plain, raised) = (launch.plain_stdout, flags.clone());
    let copier = thread::spawn(move || Output::copy(BufReader::new(from), is_plain, &raised));
    let status = supervise(children, &flags).map_err(failed)?;
    let output = copier.join().unwrap_or_default();
    if status != 0 && is_plain && !output.has_result && wants_json(&launch.command) {
        let error = output.failure.or(output.error).unwrap_or_else(|| format!("the job ended with status {status}"));
        let _ = writeln!(io::stdout(), "{}", serde_json::json!({ "error": error }));
    }
    Ok(status)
}

fn wants_json(command: &[OsString]) -> bool {
    command.iter().any(|word| word == "--json")
}

/// Waits for `mpirun` or for the relays, and passes signals on. A second Ctrl-C cuts the ranks' time short.
fn supervise(mut children: Vec<Group>, flags: &Flags) -> io::Result<u8> {
    let (mut caught, mut deadline, mut harsher, mut first) = (None, None, [SIGTERM, SIGKILL].into_iter(), 0);
    loop {
        for mut child in std::mem::take(&mut children) {
            let Some(status) = child.child.try_wait()?.map(signals::code) else {
                children.push(child);
                continue;
            };
            // Whatever it has left behind, such as an ssh, would keep its stderr open.
            child.signal(SIGKILL);
            if first == 0 && status != 0 {
                first = status;
                deadline.get_or_insert(Instant::now() + LAST_WORDS);
            }
        }
        if children.is_empty() {
            return Ok(caught.map_or(first, signals::code_of));
        }
        let (signal, send) = (flags.take(), |signal| children.iter().for_each(|child| child.signal_leader(signal)));
        if let Some(signal) = signal.filter(|_| caught.is_none()) {
            // mpirun would turn either into a SIGTERM with SIGKILL close behind. These two it passes on to the relays.
            send(if signal == SIGINT { SIGUSR1 } else { SIGUSR2 });
            (caught, deadline) = (Some(signal), Some(Instant::now() + GRACE));
        } else if deadline::has_passed(deadline) || signal == Some(SIGINT) && harsher.len() > 1 {
            harsher.next().into_iter().for_each(send);
            deadline = Some(Instant::now() + GRACE);
        }
        thread::sleep(POLL);
    }
}
