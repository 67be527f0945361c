//! Builds, tests and benchmarks the workspace: `cargo xtask TASK`.
#![expect(clippy::print_stdout, clippy::print_stderr, reason = "a program that reports on a terminal")]

mod ci;
mod exports;
mod gpu;
mod guard;
mod install;
mod onnx;
mod package;
mod release;
mod shell;
mod steps;

use std::process::ExitCode;

use anyhow::{Result, bail};

use crate::shell::{cargo, root, run, workspace};

const USAGE: &str = "\
usage: cargo xtask TASK [ARGUMENTS]

  build              build the optimised `shardwright` command
  test               run the tests; they need no network and no files outside the checkout
  prepare            build the tests, and fetch what `ci` needs meanwhile
  ci                 the other checks: lints, docs, real models, examples, fitted constants, the solver, Python, MPI
  release-check      what only a release needs: the optimised build, NVRTC 12, and every way to install
  guard              check that the released Rust items, flags, JSON fields and Python names are all still there
  onnx [--all]       ONNX's node tests, and the small real models or all of them against onnxruntime
  gpu-check          build the program that compares GPUs with the CPU, and run it if there is one
  python             build the wheel, and test it with PyTorch, transformers and JAX; arguments go to pytest
  exports [PYTHON]   give our exports to the checks of Megatron, torchtitan, vLLM and SGLang, which need Python 3.12
  install            install with cargo and with pip, from a git URL and from here, and try each
  run-example NAME   build an example optimised, and run it
  bench [NAME]       measure run, networks, search, size or train beside the peers, and compare with the targets
  solve FILE         solve a problem file
  fit                fit the cost models to published measurements";

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    task(&arguments).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn task(arguments: &[&str]) -> Result<ExitCode> {
    match arguments {
        ["build", rest @ ..] => run(cargo("build --locked --release --package shardwright-cli").args(rest))?,
        ["test", rest @ ..] => run(workspace("test").args(rest))?,
        ["prepare"] => ci::prepare()?,
        ["ci"] => ci::run_all()?,
        ["release-check"] => release::check()?,
        ["guard"] => {
            run(workspace("build").args(["--test", "release_*", "--bin", "shardwright"]))?;
            guard::check(&install::wheel()?)?;
        }
        ["onnx"] | ["onnx", "--all"] => {
            let all = arguments.len() > 1;
            onnx::export(all)?;
            let mut tests = workspace("test");
            onnx::point_to_exports(tests.args(["--test", "onnx", "--", "--ignored"]), all);
            run(&mut tests)?;
        }
        ["gpu-check", rest @ ..] => return gpu::check(rest),
        ["python", rest @ ..] => package::test(&install::wheel()?, rest)?,
        ["exports"] => exports::check("python3")?,
        ["exports", python] => exports::check(python)?,
        ["install"] => install::check()?,
        ["run-example", rest @ ..] => return example(rest),
        ["bench", rest @ ..] => {
            task(&["build"])?;
            return forward(cargo("run --locked --release --package xtask --features bench --bin bench --"), rest);
        }
        [name @ ("solve" | "fit"), rest @ ..] => return forward(shell::tool(name), rest),
        [] | ["help" | "--help" | "-h"] => println!("{USAGE}"),
        _ => bail!("unknown task `{}`\n\n{USAGE}", arguments.join(" ")),
    }
    Ok(ExitCode::SUCCESS)
}

fn examples() -> Result<Vec<String>> {
    let files = std::fs::read_dir(root().join("examples/src/bin"))?.collect::<Result<Vec<_>, _>>()?;
    let mut names: Vec<String> =
        files.iter().filter_map(|file| Some(file.path().file_stem()?.to_str()?.into())).collect();
    names.sort();
    Ok(names)
}

fn example(arguments: &[&str]) -> Result<ExitCode> {
    let names = examples()?;
    match arguments {
        [name, rest @ ..] if names.iter().any(|known| known == name) => forward(
            cargo(&format!("run --locked --release --package shardwright-examples --bin {name} --")),
            rest.strip_prefix(&["--"]).unwrap_or(rest),
        ),
        _ => bail!("name an example: {}", names.join(", ")),
    }
}

/// Runs a program whose output and exit status are the task's own.
fn forward(mut command: std::process::Command, arguments: &[&str]) -> Result<ExitCode> {
    let status = command.args(arguments).status()?;
    Ok(ExitCode::from(status.code().and_then(|code| u8::try_from(code).ok()).unwrap_or(1)))
}
