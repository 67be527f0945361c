//! The `shardwright` command: a thin wrapper around the library of the same name.
//!
//! Results go to stdout; progress, logs and errors go to stderr. In a job, only rank 0 prints.
//!
//! It is a library only so that the Python package can hold the same command, and has no stable interface.

mod args;
mod calibrate;
mod commands;
mod explain;
mod export;
mod hints;
mod job;
mod launch;
mod partition;
mod planning;
mod progress;
mod run;
mod size;
mod train;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::OnceLock;

use clap::{Args, CommandFactory, FromArgMatches};
use shardwright::{ErrorKind, Job, Options, SizeOptions};

use crate::args::{Cli, Command};
use crate::planning::Planning;

/// The file that starts this command.
static PROGRAM: OnceLock<PathBuf> = OnceLock::new();

/// Why a command did not finish, with its exit status.
struct Failure {
    status: u8,
    message: String,
}

impl Failure {
    fn bad_input(message: impl Into<String>) -> Self {
        Self { status: 2, message: message.into() }
    }
}

impl From<shardwright::Error> for Failure {
    fn from(error: shardwright::Error) -> Self {
        Self { status: if error.kind() == ErrorKind::BadInput { 2 } else { 1 }, message: error.to_string() }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self { status: 1, message: format!("cannot write the output: {error}") }
    }
}

/// Writes to stdout. A reader that has gone, as `head` does, has all that it wanted.
fn print(text: &str) -> io::Result<()> {
    if !job::is_first() {
        return Ok(());
    }
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => std::process::exit(0),
        other => other,
    }
}

/// Writes a line to stderr. If that fails, there is nowhere left to say so.
fn log(line: &str) {
    if job::is_first() {
        let _ = writeln!(io::stderr(), "{line}");
    }
}

/// Any rank may have to tell of a failure, but stdout is for rank 0 alone.
fn report(message: &str, json: bool) {
    let _ = io::stderr().write_all(format!("error: {message}\n").as_bytes());
    if json && job::is_first() {
        let _ = writeln!(io::stdout(), "{}", serde_json::json!({ "error": message }));
    }
}

/// The options that `shardwright plan` makes of these flags, or else its exit status and its error.
#[doc(hidden)]
pub fn options(flags: &[String]) -> Result<Options, (u8, String)> {
    parsed::<Planning>(&["plan", "MODEL"], flags)?.options().map_err(|Failure { status, message }| (status, message))
}

/// The same for `shardwright size`.
#[doc(hidden)]
pub fn size_options(flags: &[String]) -> Result<SizeOptions, (u8, String)> {
    parsed::<size::Question>(&["size"], flags)?.options().map_err(|Failure { status, message }| (status, message))
}

fn parsed<A: Args>(start: &[&'static str], flags: &[String]) -> Result<A, (u8, String)> {
    let words = start.iter().copied().chain(flags.iter().map(String::as_str));
    let matches = A::augment_args(clap::Command::new(start[0])).try_get_matches_from(words);
    matches.and_then(|matches| A::from_arg_matches(&matches)).map_err(|error| {
        // What follows a blank line is about how to type the command.
        (2, error.to_string().trim_start_matches("error: ").split("\n\n").next().unwrap_or_default().to_owned())
    })
}

/// Runs the command. `arguments` begin with its name, and `program` is what `launch` starts in its place.
#[doc(hidden)]
pub fn main(arguments: Vec<OsString>, program: Option<PathBuf>) -> ExitCode {
    program.map(|program| PROGRAM.get_or_init(|| program));
    let parsed = Cli::command()
        .try_get_matches_from(&arguments)
        .and_then(|matches| Ok((Cli::from_arg_matches(&matches)?, matches)));
    let json = parsed.as_ref().map_or_else(|_| arguments.iter().any(|word| word == "--json"), |(cli, _)| cli.json);
    Job::report_failure_with(move |message| report(message, json));
    let is_launcher = matches!(parsed, Ok((Cli { command: Command::Launch(_) | Command::Relay { .. }, .. }, _)));
    let outcome = match parsed {
        Ok((cli, _)) if is_launcher => commands::run(cli.command, json),
        Ok((cli, matches)) => job::join(&cli.command, matches.subcommand_name().unwrap_or_default())
            .and_then(|has_part| if has_part { commands::run(cli.command, json) } else { Ok(ExitCode::SUCCESS) }),
        Err(error) if error.use_stderr() && (json || Job::launched_rank().is_some()) => {
            Err(Failure::bad_input(error.to_string().trim_start_matches("error: ").trim_end()))
        }
        Err(_) if !job::is_first() => Ok(ExitCode::SUCCESS),
        Err(error) => error.exit(),
    };
    outcome.unwrap_or_else(|Failure { status, message }| {
        if !is_launcher && let Ok(Some(job)) = Job::current() {
            job.abort(status, &message);
        }
        report(&message, json);
        ExitCode::from(status)
    })
}
