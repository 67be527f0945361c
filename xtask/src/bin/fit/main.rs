//! Fits the constants of the cost models to published measurements, and scores them on rows that the fit never saw.
//!
//! Every prediction comes from the public functions of `shardwright-comm`: candidate constants reach them as a
//! cluster file that overrides a preset. So the fit has no copy of the model that could drift from the real one.

#![allow(clippy::print_stdout, reason = "a command's report is its output")]

mod constants;
mod frameworks;
mod kinds;
mod minimize;
mod plot;
mod programs;
mod rows;
mod score;
mod serving;
#[cfg(test)]
mod tests;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::constants::Constants;

/// Chooses the third of the rows that the committed constants were not fitted to.
const SEED: u64 = 1;
const CONSTANTS_FILE: &str = "comm/src/cluster/fitted.toml";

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
    /// Fit the constants of attention, of training and of the frameworks alone, on top of the others as they were built in
    #[arg(long, conflicts_with = "seed")]
    training: bool,
    /// Score our own programs' simulation on LLM Foundry's runs, at rates that are fitted to those; write nothing
    #[arg(long, conflicts_with_all = ["seed", "training", "kinds"])]
    programs: bool,
    /// Fit the constants of FP8 and grouped matmuls alone, to gemm_fp8.csv and moe.csv
    #[arg(long, conflicts_with = "training")]
    kinds: bool,
    /// Fit the constants of inference servers alone, to serving_runs.csv, attention.csv and custom_allreduce.csv
    #[arg(long, conflicts_with_all = ["seed", "training", "kinds", "programs"])]
    serving: bool,
}

/// What a fit on top of the other constants gives.
struct Outcome {
    /// The path and the text of each file that the library embeds.
    files: Vec<(&'static str, String)>,
    /// The scores, as a Markdown table.
    table: String,
    is_met: bool,
}

impl Outcome {
    /// Prints the scores, and writes the files or checks that they are current.
    fn settle(self, root: &Path, flag: &str, only_checks: bool) -> Result<()> {
        print!("{}", self.table);
        for (file, text) in self.files {
            if only_checks {
                ensure!(fs::read_to_string(root.join(file))? == text, "{file} is stale: run `cargo xtask fit {flag}`");
            } else {
                fs::write(root.join(file), text).with_context(|| format!("cannot write {file}"))?;
                println!("wrote {file}");
            }
        }
        ensure!(self.is_met, "`cargo xtask fit {flag}` misses its targets");
        Ok(())
    }
}

/// `work` of each item, in order.
fn on_all_cores<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> Result<R> + Sync) -> Result<Vec<R>> {
    shardwright_base::parallel::map(items, None, work).into_iter().collect()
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
        return frameworks::run(&folder)?.settle(root, "--training", arguments.check);
    }
    if arguments.serving {
        return serving::run(&folder)?.settle(root, "--serving", arguments.check);
    }
    if arguments.programs {
        return programs::run(&folder)?.settle(root, "--programs", arguments.check);
    }
    if arguments.kinds {
        let outcome = kinds::run(&folder, arguments.seed.unwrap_or(SEED))?;
        if arguments.seed.is_some() {
            print!("{}", outcome.table);
            return Ok(());
        }
        return outcome.settle(root, "--kinds", arguments.check);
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
