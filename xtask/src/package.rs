//! The Python package's tests, which run on its wheel.

use std::process::Command;

use anyhow::Result;

use crate::shell::{python, root, run, target};

const PACKAGES: &[&str] = &["accelerate", "jax", "pytest", "torch", "transformers"];

/// `arguments` go to pytest.
pub(crate) fn test(arguments: &[&str]) -> Result<()> {
    let (wheel, python, site) = (crate::install::wheel()?, python(PACKAGES)?, target().join("install/site"));
    run(Command::new(&python).args("-m pip install --quiet --upgrade --target".split(' ')).arg(&site).arg(wheel))?;
    run(Command::new(&python)
        .args(["-m", "pytest", "--quiet"])
        .args(arguments)
        .env("PYTHONPATH", site)
        .current_dir(root()))
}
