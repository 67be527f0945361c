//! The checks beyond `cargo xtask test`. They need the network, Python, Chromium and Open MPI.

use std::process::Command;

use anyhow::Result;

use crate::shell::{against_highs, cargo, python, root, run, shared, tool};

pub(crate) fn run_all() -> Result<()> {
    std::env::set_current_dir(root())?;
    run(&mut cargo("fmt --all --check"))?;
    run(&mut cargo("clippy --locked --workspace --all-targets --all-features -- --deny warnings"))?;
    run(cargo("doc --locked --no-deps --workspace --exclude xtask").env("RUSTDOCFLAGS", "--deny warnings"))?;
    let python = python(&["ruff", "mypy"])?;
    for words in ["ruff check .", "ruff format --check .", "mypy"] {
        run(Command::new(&python).arg("-m").args(words.split(' ')))?;
    }
    run(&mut cargo("test --locked --package xtask --features tools --bins"))?;

    let shared = shared("the real configs, the fitted constants' scores, and the solver against HiGHS");
    let mut slow = cargo("test --locked --workspace --tests -- --ignored --skip readme_commands");
    crate::onnx::prepare(&mut slow, false)?;
    slow.env("SHARDWRIGHT_PYTHON", &python);
    match &shared {
        Some(folder) => run(slow.env("SHARDWRIGHT_SHARED", folder))?,
        None => run(slow.args(["--skip", "real_configs"]))?,
    }
    // With the packages of `cargo xtask test`, so that only the crates that have the feature are built again.
    let mut jobs =
        cargo("test --locked --workspace --features mpi --test processes --test readme -- --include-ignored");
    run(jobs.args([
        "--test-threads",
        "3",
        "--skip",
        "torchrun",
        "--skip",
        "gpus::commands",
        "--skip",
        "gpus::failures",
    ]))?;
    crate::gpu::compile()?;
    crate::install::check()?;
    crate::package::test(&[])?;
    crate::examples()?.iter().try_for_each(|name| run(&mut crate::example_command(name)))?;
    if let Some(shared) = shared {
        run(tool("fit").arg("--check").arg(shared.join("measured")))?;
        run(tool("fit").args(["--check", "--training"]).arg(shared.join("measured")))?;
        run(against_highs(&shared, &shared.join("problems"))?.args(["--budgets", "10", "--highs-seconds", "10"]))?;
    }
    Ok(())
}
