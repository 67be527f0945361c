//! The `shardwright` command: a thin wrapper around the library of the same name.
//!
//! Results go to stdout; progress, logs and errors go to stderr.

mod args;
mod commands;
mod explain;
mod hints;
mod partition;
mod planning;
mod progress;
mod run;
mod train;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;
use shardwright::ErrorKind;

use crate::args::Cli;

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
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => std::process::exit(0),
        other => other,
    }
}

/// Writes a line to stderr. If that fails, there is nowhere left to say so.
fn log(line: &str) {
    let _ = writeln!(io::stderr(), "{line}");
}

fn main() -> ExitCode {
    let (json, outcome) = match Cli::try_parse() {
        Ok(cli) => (cli.json, commands::run(cli.command, cli.json)),
        Err(error) if error.use_stderr() && std::env::args_os().any(|argument| argument == "--json") => {
            let message = error.to_string();
            (true, Err(Failure::bad_input(message.trim_start_matches("error: ").trim_end())))
        }
        Err(error) => error.exit(),
    };
    outcome.unwrap_or_else(|Failure { status, message }| {
        log(&format!("error: {message}"));
        if json {
            let _ = print(&format!("{}\n", serde_json::json!({ "error": message })));
        }
        ExitCode::from(status)
    })
}
