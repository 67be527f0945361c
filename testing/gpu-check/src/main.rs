//! One program that checks the CUDA back end on a machine with GPUs. It needs no network, toolchain or model file.
#![expect(clippy::print_stdout, clippy::print_stderr, reason = "a program that reports on a terminal")]

mod catalogue;
mod collectives;
mod kernels;
mod llama;
mod tally;
mod timing;

use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use shardwright_cuda::kernels::Module;
use shardwright_cuda::{Blas, Gpu, nccl, nvrtc};

use crate::tally::Tally;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    Kernels,
    Collectives,
    Llama,
    Timing,
}

/// Compares every kernel, every collective and a seeded Llama with the CPU, and then times a Llama beside PyTorch.
#[derive(Parser)]
struct Arguments {
    /// The parts to run [default: all]
    parts: Vec<Part>,
    /// Time the small Llama of the comparison, and not one of a billion parameters
    #[arg(long)]
    small: bool,
    /// The Python that has PyTorch
    #[arg(long, default_value = "python3")]
    python: String,
    /// With no GPU: only compile every kernel for these architectures, as in 80,90, and load cuBLAS and NCCL
    #[arg(long, value_name = "SM", value_delimiter = ',', conflicts_with = "parts")]
    compile: Vec<u32>,
}

fn main() -> ExitCode {
    let (arguments, mut tally) = (Arguments::parse(), Tally::default());
    let outcome = if arguments.compile.is_empty() {
        check(&arguments, &mut tally)
    } else {
        compile(&arguments.compile, &mut tally)
    };
    match outcome.and_then(|()| tally.result()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn check(arguments: &Arguments, tally: &mut Tally) -> Result<()> {
    let (gpus, [major, minor]) = (Gpu::all()?, nvrtc::version()?);
    for gpu in gpus {
        println!("{gpu}: sm_{}, {}", gpu.architecture(), shardwright::format_bytes(gpu.memory()));
    }
    let (begun, modules) = (Instant::now(), Vec::from_iter(Module::all()));
    gpus[0].prepare(&modules);
    println!("NVRTC {major}.{minor} had the kernels ready in {:.1} s", begun.elapsed().as_secs_f64());
    if gpus.len() == 1 {
        println!("With one GPU, ranks share it through copies, and NCCL is not checked.");
    }
    let wants = |part| arguments.parts.is_empty() || arguments.parts.contains(&part);
    if wants(Part::Kernels) {
        kernels::check(tally);
    }
    if wants(Part::Collectives) {
        collectives::check(gpus.len(), tally);
    }
    if wants(Part::Llama) {
        llama::check(gpus.len(), tally)?;
    }
    if wants(Part::Timing) && tally.verdict_so_far().is_ok() {
        timing::run(gpus.len(), arguments.small, &arguments.python, tally)?;
    }
    Ok(())
}

fn compile(architectures: &[u32], tally: &mut Tally) -> Result<()> {
    let [major, minor] = nvrtc::version()?;
    let compile = |module: Module, architecture: u32| -> Result<()> {
        let cubin = nvrtc::compile(module.name(), &module.source(), architecture)?;
        let has = |name: &str| cubin.windows(name.len() + 7).any(|text| text == format!(".text.{name}\0").as_bytes());
        module
            .kernels()
            .try_for_each(|name| if has(name) { Ok(()) } else { Err(anyhow::anyhow!("`{name}` has no code")) })
    };
    std::thread::scope(|scope| {
        let all = |&architecture: &u32| {
            let thread = std::thread::Builder::new().stack_size(16 << 20);
            thread.spawn_scoped(scope, move || Module::all().try_for_each(|module| compile(module, architecture)))
        };
        let count = Module::all().flat_map(Module::kernels).count();
        for (architecture, thread) in architectures.iter().zip(architectures.iter().map(all).collect::<Vec<_>>()) {
            let outcome =
                thread.map_err(anyhow::Error::from).and_then(|thread| thread.join().expect("compiling does not panic"));
            tally.add(
                &format!("NVRTC {major}.{minor} for sm_{architecture}"),
                outcome.map(|()| format!("{count} kernels")),
            );
        }
    });
    let loaded = Blas::load().and_then(|()| nccl::load()).map(|()| "have every function that is called".to_owned());
    tally.add("cuBLAS and NCCL", loaded.map_err(Into::into));
    Ok(())
}
