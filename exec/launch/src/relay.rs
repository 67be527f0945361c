//! The process between `mpirun`, or `launch` itself, and one rank's program.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{ExitStatusExt, parent_id};
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use shardwright_base::{Error, ErrorKind, deadline};

use crate::Launch;
use crate::output::{EXITED, KILLED, PIECE, STDERR, STDOUT, send};
use crate::signals::{self, Flags, Group, POLL, SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGTERM, SIGUSR1, SIGUSR2};

/// Goes before each word of the command, since `mpirun` takes some for its own wherever they are, such as `:`.
const QUOTE: &[u8] = b"+";
/// How long a program has to end once another rank has failed. `mpirun` kills the relay itself after a second.
pub(crate) const LAST_WORDS: Duration = Duration::from_millis(500);
/// How long output may stay open after the program has ended: a process that left its group could hold it for ever.
const DRAINING: Duration = Duration::from_secs(10);

pub(crate) fn arguments(launch: &Launch) -> impl Iterator<Item = OsString> {
    let quoted = |word: &OsString| OsStr::from_bytes(&[QUOTE, word.as_bytes()].concat()).to_owned();
    launch.command.iter().map(quoted)
}

/// Runs one rank's program for [`launch`](super::launch), which makes the arguments. Returns the status to exit with.
///
/// It passes the program's output and signals on, and ends all that the program has started.
pub fn relay(arguments: &[OsString]) -> Result<u8, Error> {
    let misused = || Error::bad("`relay` is started by `launch`").help("use `shardwright launch`");
    let is_direct = std::env::var_os(super::direct::JOB).is_some();
    let variable = if is_direct { "RANK" } else { "OMPI_COMM_WORLD_RANK" };
    let rank: u16 = std::env::var(variable).ok().and_then(|rank| rank.parse().ok()).ok_or_else(misused)?;
    let words = arguments.iter().map(|word| word.as_bytes().strip_prefix(QUOTE).map(OsStr::from_bytes));
    let words: Vec<&OsStr> = words.collect::<Option<_>>().ok_or_else(misused)?;
    let (program, words) = words.split_first().ok_or_else(misused)?;
    let failed = |error: io::Error| {
        Error::new(ErrorKind::Failed, format!("rank {rank} cannot run `{}`: {error}", program.display()))
    };

    let parent = parent_id();
    let flags = Flags::catch(&[SIGUSR1, SIGUSR2, SIGTERM, SIGINT, SIGHUP]).map_err(failed)?;
    let mut command = Command::new(program);
    let mut group =
        Group::start(command.args(words).stdout(Stdio::piped()).stderr(Stdio::piped()), SIGKILL).map_err(failed)?;
    let (stdout, stderr) = (group.child.stdout.take(), group.child.stderr.take());
    let copiers = [stdout.map(|from| copy(from, rank, STDOUT)), stderr.map(|from| copy(from, rank, STDERR))];

    let (mut is_asked, mut deadline) = (false, None);
    let status = loop {
        if let Some(status) = group.child.try_wait().map_err(failed)? {
            break status;
        }
        let orphaned = (parent_id() != parent && deadline.is_none()).then_some(SIGTERM);
        if let Some(signal) = flags.take().or(orphaned) {
            group.signal(if signal == SIGUSR1 { SIGINT } else { SIGTERM });
            group.signal(SIGCONT);
            is_asked = true;
            if ![SIGUSR1, SIGUSR2].contains(&signal) {
                deadline.get_or_insert(Instant::now() + LAST_WORDS);
            }
        }
        if deadline::has_passed(deadline) {
            group.signal(SIGKILL);
        }
        thread::sleep(POLL);
    };
    group.signal(SIGKILL);
    let ended = Instant::now();
    while copiers.iter().flatten().any(|copier| !copier.is_finished()) && ended.elapsed() < DRAINING {
        thread::sleep(POLL / 10);
    }
    // mpirun kills all relays as soon as one ends, and the others may not yet have ended their programs' children.
    if let Some(deadline) = deadline.filter(|_| !is_direct) {
        thread::sleep((deadline + LAST_WORDS).saturating_duration_since(Instant::now()));
    }
    // A rank that was told to end has not failed. If it said so, mpirun would cut the others' last words short.
    if is_asked {
        return Ok(if deadline.is_some() { signals::code(status) } else { 0 });
    }
    match status.signal() {
        Some(signal) => send(rank, KILLED, format!("was killed by {}", signals::name(signal)).as_bytes()),
        None if status.success() => {}
        None => send(rank, EXITED, format!("exited with status {}", signals::code(status)).as_bytes()),
    }
    Ok(signals::code(status))
}

fn copy(mut from: impl Read + Send + 'static, rank: u16, kind: u8) -> thread::JoinHandle<()> {
    thread::spawn(move || {
        let mut piece = [0; PIECE];
        while let Ok(count @ 1..) = from.read(&mut piece) {
            send(rank, kind, &piece[..count]);
        }
    })
}
