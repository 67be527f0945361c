//! Whether Megatron and torchtitan accept what we export for them.

use std::process::Command;

use anyhow::Result;

use crate::shell::{root, run, target, workspace};

/// The versions that the exports are written for. They need Python 3.12, and pin other packages than the tests do.
const PACKAGES: &[&str] = &["megatron-core==0.21.0", "torchtitan==0.4.0", "triton"];

/// `python` makes the environment, if there is none yet.
pub(crate) fn check(python: &str) -> Result<()> {
    let folder = target().join("frameworks");
    let own = folder.join("bin/python");
    if !own.exists() {
        let is_recent = "import sys; sys.version_info >= (3, 12) or sys.exit('name a Python 3.12 or later, as in `exports python3.12`')";
        run(Command::new(python).args(["-c", is_recent]))?;
        run(Command::new(python).args(["-m", "venv"]).arg(&folder))?;
    }
    run(Command::new(&own).args(["-m", "pip", "install", "--quiet", "--no-compile"]).args(PACKAGES))?;
    run(workspace("build").args(["--bin", "shardwright"]))?;
    run(Command::new(&own).arg(root().join("xtask/src/exports/accept.py")).arg(target().join("debug/shardwright")))
}
