//! Fits the constants of the cost models to published measurements, and scores them on rows that the fit never saw.
//!
//! Every prediction comes from the public functions of `shardwright-comm`: candidate constants reach them as a
//! cluster file that overrides a preset. So the fit has no copy of the model that could drift from the real one.

#![allow(clippy::print_stdout, reason = "a command's report is its output")]

mod constants;
mod minimize;
mod plot;
mod rows;
mod runs;
mod score;
#[cfg(test)]
mod tests;
mod training;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::constants::Constants;

/// Chooses the third of the rows that the committed constants were not fitted to.
const SEED: u64 = 1;
const CONSTANTS_FILE: &str = "comm/src/cluster/fitted.toml";
const TRAINING_FILE: &str = "comm/src/cluster/fitted-training.toml";
const PLOT_FILE: &str = "docs/cost-model.svg";

/// Fits the cost models, and writes their constants and the plot of predicted against measured times.
#[derive(Parser)]
#[command(name = "fit", bin_name = "cargo xtask fit")]
struct Arguments {
    /// The folder with collectives.csv, gemm.csv, training_runs.csv and models.csv [default: ../shared/measured, from the repository's root]
    measured: Option<PathBuf>,
    /// Score the committed constants and fail if they miss a target; write nothing
    #[arg(long)]
    check: bool,
    /// Fit and score with another third of the rows left out; write nothing
    #[arg(long, conflicts_with = "check")]
    seed: Option<u64>,
    /// Fit the training constants alone, on top of the others as they were built in
    #[arg(long, conflicts_with = "seed")]
    training: bool,
}

fn main() -> Result<()> {
    run(Arguments::parse())
}

fn run(arguments: Arguments) -> Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().context("xtask lies inside the repository")?;
    let folder = arguments.measured.unwrap_or_else(|| root.join("../shared/measured"));
    if !folder.exists() {
        let skipped =
            if arguments.check { "scoring the cost models" } else { "fitting the cost models and their plot" };
        println!("skipped {skipped}: there is no folder {}", folder.display());
        println!("  help: give the folder that holds collectives.csv and gemm.csv as an argument");
        return Ok(());
    }

    if arguments.training {
        let (outcome, file) = (training::run(&folder)?, root.join(TRAINING_FILE));
        print!("{}", outcome.table);
        if arguments.check {
            ensure!(
                fs::read_to_string(file)? == outcome.constants,
                "{TRAINING_FILE} is stale: run `cargo xtask fit --training`"
            );
        } else {
            fs::write(file, outcome.constants).with_context(|| format!("cannot write {TRAINING_FILE}"))?;
            println!("wrote {TRAINING_FILE}");
        }
        ensure!(outcome.is_met, "the training runs miss their targets");
        return Ok(());
    }

    let measured = rows::load(&folder, arguments.seed.unwrap_or(SEED))?;
    let constants = if arguments.check { Constants::committed() } else { Constants::fit(&measured.rows)? };
    let points = score::predict(&measured.rows, &constants)?;
    let scores = score::score(&points)?;
    print!("{}", score::table(&scores));
    println!("{} rows of the L40S host are excluded as outliers", measured.excluded);

    if !arguments.check && arguments.seed.is_none() {
        for (file, text) in [(CONSTANTS_FILE, constants.to_toml()), (PLOT_FILE, plot::svg(&points, &scores)?)] {
            fs::write(root.join(file), text).with_context(|| format!("cannot write {file}"))?;
            println!("wrote {file}");
        }
    }
    let missed: Vec<_> = scores.iter().filter(|score| !score.is_met()).map(|score| score.class.name()).collect();
    ensure!(missed.is_empty(), "the cost models miss their targets on: {}", missed.join("; "));
    Ok(())
}
