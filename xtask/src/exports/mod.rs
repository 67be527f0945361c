//! Whether the frameworks and the inference servers accept what we export for them.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::shell::{root, run, target, workspace};

/// The versions that the exports are written for. They need Python 3.12, and pin other packages than the tests do.
const FRAMEWORKS: &[&str] = &["megatron-core==0.21.0", "torchtitan==0.4.0", "triton"];
const VLLM: &[&str] = &["vllm==0.35.0"];
/// SGLang's parser needs none of its kernels, and of its other packages vLLM brings all but one.
const SGLANG: &[&str] = &["--no-deps", "sglang==1.0.1", "meteorjson>=3.13,<4"];

/// `python` makes the environments, if there are none yet.
pub(crate) fn check(python: &str) -> Result<()> {
    run(workspace("build").args(["--bin", "shardwright"]))?;
    accept(&environment(python, "frameworks", &[FRAMEWORKS])?, "accept_frameworks.py")?;
    accept(&environment(python, "servers", &[VLLM, SGLANG])?, "accept_servers.py")
}

/// A Python of its own, after a call of pip with each list of arguments.
fn environment(python: &str, name: &str, installs: &[&[&str]]) -> Result<PathBuf> {
    let folder = target().join(name);
    let own = folder.join("bin/python");
    if !own.exists() {
        let is_recent = "import sys; sys.version_info >= (3, 12) or sys.exit('name a Python 3.12 or later, as in `exports python3.12`')";
        run(Command::new(python).args(["-c", is_recent]))?;
        run(Command::new(python).args(["-m", "venv"]).arg(&folder))?;
    }
    for arguments in installs {
        run(Command::new(&own).args(["-m", "pip", "install", "--quiet", "--no-compile"]).args(*arguments))?;
    }
    Ok(own)
}

fn accept(python: &Path, script: &str) -> Result<()> {
    run(Command::new(python).arg(root().join("xtask/src/exports").join(script)).arg(target().join("debug/shardwright")))
}
