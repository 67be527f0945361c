//! The checks beyond `cargo xtask test`. They need the network, Python, Chromium and Open MPI.

use std::process::Command;

use anyhow::Result;

use crate::shell::{against_highs, cargo, python, root, run, shared, target};

pub(crate) fn run_all() -> Result<()> {
    std::env::set_current_dir(root())?;
    run(&mut cargo("fmt --all --check"))?;
    run(&mut cargo("clippy --locked --workspace --all-targets --all-features -- --deny warnings"))?;
    run(cargo("doc --locked --no-deps --workspace --exclude xtask").env("RUSTDOCFLAGS", "--deny warnings"))?;
    let python = python(&["ruff", "mypy"])?;
    for words in ["ruff check .", "ruff format --check .", "mypy"] {
        run(Command::new(&python).arg("-m").args(words.split(' ')))?;
    }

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
    // The emulator's other tests have run, and the feature changes nothing for them.
    run(jobs.args("--test-threads 3 --skip gpus::".split(' ')))?;
    run(&mut cargo("test --locked --workspace --features mpi --test processes -- gpus::jobs::mpirun"))?;
    crate::gpu::compile()?;
    crate::install::check()?;
    crate::package::test(&[])?;

    // One selection of packages for all that is optimised, since each other would build the libraries anew.
    let optimised = |task: &str| cargo(&format!("{task} --locked --release --workspace --features xtask/bench"));
    let built = |name: &str| Command::new(target().join("release").join(name));
    run(optimised("build").args(["--bins", "--examples"]))?;
    run(optimised("test").args(["--bin", "fit", "--bin", "solve"]))?;
    crate::gpu::measure()?;
    crate::examples()?.iter().try_for_each(|name| run(&mut built(name)))?;
    if let Some(shared) = shared {
        run(built("fit").arg("--check").arg(shared.join("measured")))?;
        run(built("fit").args(["--check", "--training"]).arg(shared.join("measured")))?;
        let mut highs = against_highs(built("solve"), &shared, &shared.join("problems"))?;
        run(highs.args(["--budgets", "10", "--highs-seconds", "10"]))?;
    }
    Ok(())
}
