//! The guard on the released flags, JSON fields and Python names. That on Rust's items is a test in `testing/released`.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::shell::{python, root, run, target};

/// Checks the command of the tests' build, and the Python package in this wheel, against every release.
pub(crate) fn check(wheel: &Path) -> Result<()> {
    let folder = root().join("testing/released");
    let mut script = Command::new(python(&[])?);
    script.arg(folder.join("interface.py")).arg("check").arg(target().join("debug/shardwright"));
    for release in fs::read_dir(folder.join("tests"))? {
        script.arg(release?.path().join("interface.txt"));
    }
    run(script.env("PYTHONPATH", crate::package::unpack(wheel)?))
}
