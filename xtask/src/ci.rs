//! The checks beyond `cargo xtask test`. They need the network, Python, Chromium and Open MPI.
//!
//! All that runs here comes from the one build of the tests. Only the few crates that have the feature `mpi` are built
//! a second time, and nothing is built for release.

use std::path::Path;
use std::process::Command;
use std::thread;

use anyhow::{Result, anyhow};

use crate::shell::{cargo, python, root, run, shared, target, workspace};
use crate::steps::Steps;
use crate::{gpu, guard, install, onnx, package, release};

const LINTERS: &[&str] = &["mypy", "ruff"];

/// Builds the tests and the programs. Meanwhile, it fetches the Python packages and exports the ONNX models.
pub(crate) fn prepare() -> Result<()> {
    let fetch = || {
        python(&[LINTERS, onnx::PACKAGES, package::PACKAGES, gpu::CUDA_13].concat())?;
        onnx::export(false)
    };
    side_by_side(|| run(workspace("build").args(["--bins", "--tests"])), fetch)
}

pub(crate) fn run_all() -> Result<()> {
    std::env::set_current_dir(root())?;
    let shared = shared("the real configs, the fitted constants' scores, and the solver against HiGHS");
    let mut steps = Steps::default();
    steps.run("what is not yet built or fetched", prepare)?;
    steps.run("rustfmt, ruff and mypy", || run(&mut cargo("fmt --all --check")).and_then(|()| lint_python()))?;
    let wheel = steps.run("the wheel", install::wheel)?;
    steps.run("the released interface", || guard::check(&wheel))?;
    // Each of these leaves a core idle for much of its time.
    side_by_side(
        || {
            steps.run("real models, ONNX and Chromium", || slow_tests(shared.as_deref()))?;
            steps.run("the examples", || crate::examples()?.iter().try_for_each(|name| run(&mut built(name))))
        },
        || single_threaded_checks(shared.as_deref()),
    )?;
    side_by_side(
        || {
            steps.run("the wheel without PyTorch", || install::check_wheel(&wheel))?;
            steps.run("pytest", || package::test(&wheel, &["-k", &format!("not {}", release::PYTHON_TESTS)]))
        },
        || Steps::default().run("clippy and rustdoc", || clippy().and_then(|()| document())),
    )?;
    // Last, since it replaces the command with one that has MPI.
    steps.run("jobs under MPI, and the README", jobs)
}

fn side_by_side(first: impl FnOnce() -> Result<()>, second: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    thread::scope(|scope| {
        let beside = scope.spawn(second);
        first()?;
        beside.join().map_err(|_| anyhow!("a check panicked"))?
    })
}

fn single_threaded_checks(shared: Option<&Path>) -> Result<()> {
    let mut steps = Steps::default();
    if let Some(shared) = shared {
        steps.run("the fits' scores", || check_fits(shared))?;
        steps.run("the solver against HiGHS's optima", || check_solver(shared))?;
    }
    steps.run("the kernels under NVRTC 13, for Hopper", || gpu::compile_with_cuda_13(gpu::HOPPER))
}

/// A program of the tests' build.
pub(crate) fn built(name: &str) -> Command {
    Command::new(target().join("debug").join(name))
}

fn clippy() -> Result<()> {
    run(&mut cargo("clippy --locked --workspace --all-features --all-targets -- --deny warnings"))
}

/// With clippy's features, so that no dependency is checked again.
fn document() -> Result<()> {
    run(cargo("doc --locked --workspace --all-features --no-deps --lib").env("RUSTDOCFLAGS", "--deny warnings"))
}

fn lint_python() -> Result<()> {
    let python = python(LINTERS)?;
    let tasks = ["ruff check .", "ruff format --check .", "mypy"];
    tasks.iter().try_for_each(|words| run(Command::new(&python).arg("-m").args(words.split(' '))))
}

fn slow_tests(shared: Option<&Path>) -> Result<()> {
    let mut tests = workspace("test");
    tests.args(["--tests", "--", "--ignored", "--skip", "readme_commands", "--skip", release::RUST_TESTS]);
    onnx::point_to_exports(&mut tests, false);
    tests.env("SHARDWRIGHT_PYTHON", python(&[])?);
    match shared {
        Some(folder) => run(tests.env("SHARDWRIGHT_SHARED", folder)),
        None => run(tests.args(["--skip", "real_configs"])),
    }
}

fn check_fits(shared: &Path) -> Result<()> {
    run(built("fit").arg("--check").arg(shared.join("measured")))?;
    run(built("fit").args(["--check", "--kinds"]).arg(shared.join("measured")))?;
    run(built("fit").args(["--check", "--serving"]).arg(shared.join("measured")))?;
    run(built("fit").args(["--check", "--training"]).arg(shared.join("measured")))
}

fn check_solver(shared: &Path) -> Result<()> {
    run(built("solve").arg("--optima").arg(root().join("xtask/highs-optima.json")).arg(shared.join("problems")))
}

fn jobs() -> Result<()> {
    let with_mpi = |words: &str| -> Result<()> {
        let mut tests = workspace("test");
        run(tests.args(["--features", "mpi"]).args(words.split(' ')).env("SHARDWRIGHT_PYTHON", python(&[])?))
    };
    // The emulator's other tests have run, and the feature changes nothing for them.
    with_mpi("--test processes --test readme -- --include-ignored --test-threads 3 --skip gpus::")?;
    with_mpi("--test processes -- gpus::jobs::mpirun")
}
