//! Running other programs, and finding what they need. The benchmarks share this file.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

pub(crate) fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is a folder of the workspace")
}

pub(crate) fn target() -> PathBuf {
    std::env::var_os("CARGO_TARGET_DIR").map_or_else(|| root().join("target"), PathBuf::from)
}

/// The folder of reference problems, measurements and peers' drivers, which is not part of the repository.
pub(crate) fn shared(needed_for: &str) -> Option<PathBuf> {
    let folder = std::env::var_os("SHARDWRIGHT_SHARED").map_or_else(|| root().join("../shared"), PathBuf::from);
    let found = folder.canonicalize().ok();
    if found.is_none() {
        println!("skipped {needed_for}: there is no folder {}; SHARDWRIGHT_SHARED names another", folder.display());
    }
    found
}

/// Cargo with these words. It keeps the caller's folder, so that relative paths in arguments still hold.
pub(crate) fn cargo(words: &str) -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.args(words.split_whitespace());
    command
}

/// A cargo task on the whole workspace. Every build of the tests has these packages and features, so all share one.
pub(crate) fn workspace(task: &str) -> Command {
    cargo(&format!("{task} --locked --workspace --features xtask/tools"))
}

/// One of the programs in `src/bin`, optimised.
pub(crate) fn tool(name: &str) -> Command {
    cargo(&format!("run --locked --release --package xtask --features tools --bin {name} --"))
}

pub(crate) fn run(command: &mut Command) -> Result<()> {
    let words: Vec<_> =
        [command.get_program()].into_iter().chain(command.get_args()).map(|w| w.to_string_lossy()).collect();
    let line = words.join(" ");
    // Without its bytecode, each process that imports PyTorch and transformers would compile them anew, for 12 s.
    command.env_remove("PYTHONDONTWRITEBYTECODE");
    let status = command.status().with_context(|| format!("cannot start `{line}`"))?;
    ensure!(status.success(), "`{line}` ended with {status}");
    Ok(())
}

/// A Python with these packages: `SHARDWRIGHT_PYTHON` as it is, or else one in `target/` that gets them from pip.
pub(crate) fn python(packages: &[&str]) -> Result<PathBuf> {
    if let Some(python) = std::env::var_os("SHARDWRIGHT_PYTHON") {
        return Ok(python.into());
    }
    let (folder, python) = (target().join("python"), target().join("python/bin/python"));
    if !python.exists() {
        run(Command::new("python3").args(["-m", "venv"]).arg(&folder))?;
    }
    if !packages.is_empty() {
        // Python compiles the few modules that are used as it meets them.
        run(Command::new(&python).args(["-m", "pip", "install", "--quiet", "--no-compile"]).args(packages))?;
    }
    Ok(python)
}
