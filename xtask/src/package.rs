//! The Python package's tests, which run on its wheel.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::shell::{python, root, run, target};

pub(crate) const PACKAGES: &[&str] =
    &["accelerate", "jax", "maturin", "onnx", "peft", "pytest", "torch", "transformers"];

/// Installs the wheel into a folder for `PYTHONPATH`, and returns that.
pub(crate) fn unpack(wheel: &Path) -> Result<PathBuf> {
    let site = target().join("install/site");
    run(Command::new(python(&[])?).args("-m pip install --quiet --upgrade --target".split(' ')).arg(&site).arg(wheel))?;
    Ok(site)
}

/// `arguments` go to pytest.
pub(crate) fn test(wheel: &Path, arguments: &[&str]) -> Result<()> {
    let mut pytest = Command::new(python(PACKAGES)?);
    pytest.args(["-m", "pytest", "--quiet"]).args(arguments);
    run(pytest.env("PYTHONPATH", unpack(wheel)?).current_dir(root()))
}
