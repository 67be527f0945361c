//! The checks that only a release needs, and a change to the packaging or to a kernel.

use std::process::Command;

use anyhow::Result;

use crate::shell::{cargo, root, run, shared, target, workspace};
use crate::steps::Steps;
use crate::{ci, gpu, install, package};

/// The tests with these words in their names train a real model under plans that CI tries on tiny ones, or sweep
/// plans and kernels that CI samples.
pub(crate) const RUST_TESTS: &str = "before_a_release";
pub(crate) const PYTHON_TESTS: &str = "(smollm2 or before_a_release)";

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
    steps.run("SmolLM2 under more plans, and more on the emulator", || {
        run(workspace("test").args(["--tests", "--", "--ignored", RUST_TESTS]))
    })?;
    steps.run("the kernels under NVRTC 13, for other GPUs", || gpu::compile_with_cuda_13(gpu::OTHERS))?;
    if let Some(shared) = shared("the scores of whole programs") {
        let measured = shared.join("measured");
        steps.run("the scores of whole programs", || run(ci::built("fit").arg("--programs").arg(&measured)))?;
    }
    steps.run("SmolLM2 and more plans in PyTorch", || package::test(&install::wheel()?, &["-k", PYTHON_TESTS]))?;
    steps.run("each way to install", install::check)
}
