//! The checks that only a release needs, and a change to the packaging or to a kernel.

use std::process::Command;

use anyhow::Result;

use crate::shell::{cargo, root, run, target};
use crate::steps::Steps;
use crate::{gpu, install};

pub(crate) fn check() -> Result<()> {
    std::env::set_current_dir(root())?;
    let packages = "--package shardwright-cli --package shardwright-examples --package shardwright-gpu-check";
    let example = |name: &String| run(&mut Command::new(target().join("release").join(name)));
    let mut steps = Steps::default();
    steps.run("the optimised build", || run(&mut cargo(&format!("build --locked --release {packages}"))))?;
    steps.run("the examples, optimised", || crate::examples()?.iter().try_for_each(example))?;
    steps.run("the benchmarks' build", || {
        run(&mut cargo("build --locked --release --package xtask --features bench"))
    })?;
    let gpu_check = steps.run("the size of gpu-check", gpu::measure)?;
    steps.run("the kernels under NVRTC 12", || gpu::compile_with_cuda_12(&gpu_check))?;
    steps.run("each way to install", install::check)
}
