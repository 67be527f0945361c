//! One program that checks the CUDA back end on a machine with GPUs. It needs no network, toolchain or model file.
#![expect(clippy::print_stdout, clippy::print_stderr, reason = "a program that reports on a terminal")]

mod catalogue;
mod checks;
mod collectives;
mod compile;
mod decoding;
mod kernels;
mod large;
mod llama;
mod machine;
mod processes;
mod timing;
mod visit;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use shardwright_cuda::Gpu;

use crate::checks::Checks;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    Machine,
    Kernels,
    Collectives,
    Llama,
    Processes,
    Large,
    Attention,
    Timing,
}

/// The sizes of the parts `large`, `attention` and `timing`.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Scale {
    /// For a GPU of 32 GiB or more
    Full,
    /// For one of 16 GiB
    Small,
    /// For the emulator
    Tiny,
}

/// Compares every kernel, every collective and a seeded Llama with the CPU, and then times them beside PyTorch.
#[derive(Parser)]
struct Arguments {
    /// The parts to run [default: all]
    parts: Vec<Part>,
    /// The sizes of the parts `large`, `attention` and `timing`
    #[arg(long, default_value = "full", default_value_if("small", "true", "small"))]
    scale: Scale,
    /// The same as --scale small
    #[arg(long)]
    small: bool,
    /// The Python that has PyTorch
    #[arg(long, default_value = "python3")]
    python: String,
    /// The file that gets all that is printed
    #[arg(long, default_value = "gpu-check.txt")]
    output: PathBuf,
    /// Give a check up once it has printed nothing for so many seconds
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    patience: u64,
    /// With no GPU: only compile every kernel for these architectures, as in 80,90, and load cuBLAS and NCCL
    #[arg(long, value_name = "SM", value_delimiter = ',', conflicts_with = "parts")]
    compile: Vec<u32>,
    /// Run the parts in this process, from the check of this number on
    #[arg(long, hide = true)]
    from: Option<usize>,
    /// Be one rank of this case of the part `processes`
    #[arg(long, hide = true)]
    rank_of: Option<String>,
    /// Start such a rank, and pass its output on
    #[arg(long, hide = true, num_args = 1.., allow_hyphen_values = true)]
    relay: Vec<OsString>,
}

fn main() -> ExitCode {
    run(&Arguments::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(arguments: &Arguments) -> Result<ExitCode> {
    if !arguments.relay.is_empty() {
        return Ok(shardwright::relay(&arguments.relay)?.into());
    }
    if let Some(case) = &arguments.rank_of {
        processes::run_rank(case, &arguments.output)?;
    } else if let Some(first) = arguments.from {
        arguments.parts.iter().try_for_each(|&part| check(part, arguments, &mut Checks::from(first)))?;
    } else if arguments.compile.is_empty() {
        visit::run(arguments)?;
    } else {
        compile::run(&arguments.compile)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn check(part: Part, arguments: &Arguments, checks: &mut Checks) -> Result<()> {
    let gpus = Gpu::all()?.len();
    match part {
        Part::Machine => machine::check(checks)?,
        Part::Kernels => kernels::check(checks),
        Part::Collectives => collectives::check(gpus, checks),
        Part::Llama => llama::check(gpus, checks)?,
        Part::Processes => processes::check(gpus, checks)?,
        Part::Large => large::check(arguments.scale, checks)?,
        Part::Attention => timing::attention::run(arguments.scale, &arguments.python, checks)?,
        Part::Timing => timing::llama::run(gpus, arguments.scale, &arguments.python, checks)?,
    }
    Ok(())
}
