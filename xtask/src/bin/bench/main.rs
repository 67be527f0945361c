//! Measures Shardwright beside its peers in one run, and compares the ratios with the targets.
#![expect(clippy::print_stdout, clippy::print_stderr, reason = "a program that reports on a terminal")]

mod command;
mod experts;
mod networks;
mod published;
mod run;
mod search;
#[expect(dead_code, reason = "the tasks use the rest")]
#[path = "../../shell.rs"]
mod shell;
mod size;
mod targets;
mod train;

use std::process::ExitCode;

use anyhow::{Result, bail, ensure};

use crate::targets::Targets;

fn main() -> ExitCode {
    bench().map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn bench() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let peers = !arguments.iter().any(|argument| argument == "--no-peers");
    let names: Vec<&str> = arguments.iter().map(String::as_str).filter(|&word| word != "--no-peers").collect();
    let mut targets = Targets::default();
    for &name in if names.is_empty() { &["search", "size", "run", "train"] } else { &names[..] } {
        match name {
            "run" => {
                run::bench(&mut targets, peers)?;
                experts::bench(&mut targets, peers)?;
                networks::bench(&mut targets, peers)?;
            }
            "experts" => experts::bench(&mut targets, peers)?,
            "networks" => networks::bench(&mut targets, peers)?,
            "search" => search::bench(&mut targets, peers)?,
            "size" => size::bench(&mut targets, peers)?,
            "train" => train::bench(&mut targets, peers)?,
            _ => bail!(
                "unknown benchmark `{name}`\nusage: cargo xtask bench [run|experts|networks|search|size|train] [--no-peers]"
            ),
        }
    }
    let missed = targets.report();
    ensure!(missed == 0, "{missed} targets were missed; on a busy machine, run it again");
    Ok(())
}
