//! `gpu-check`, and what NVIDIA's real libraries can check without a GPU.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};

use crate::shell::{cargo, python, run, target};

const MOST_BYTES: u64 = 50 << 20;
pub(crate) const CUDA_13: &[&str] = &["nvidia-cuda-nvrtc==13.*", "nvidia-cublas==13.*", "nvidia-nccl-cu13"];
/// The architecture that has every kernel, and the others that they are checked on.
pub(crate) const HOPPER: &str = "90";
pub(crate) const OTHERS: &str = "80,100";
const NVRTC_12: &str = "nvidia-cuda-nvrtc-cu12";

/// Builds the program, and runs it if this machine has NVIDIA's driver.
pub(crate) fn check(arguments: &[&str]) -> Result<ExitCode> {
    run(&mut cargo("build --locked --release --package shardwright-gpu-check"))?;
    let program = measure()?;
    if arguments.is_empty() && !["/dev/nvidiactl", "/dev/dxg"].iter().any(|device| Path::new(device).exists()) {
        println!(
            "this machine has no NVIDIA GPU, so nothing was checked; copy the program to one that has, and run it"
        );
        return Ok(ExitCode::SUCCESS);
    }
    crate::forward(Command::new(program), arguments)
}

/// The optimised program, unless it has grown too large.
pub(crate) fn measure() -> Result<PathBuf> {
    let program = target().join("release/gpu-check");
    let bytes = program.metadata()?.len();
    ensure!(bytes < MOST_BYTES, "{} has {bytes} bytes, and must stay under {MOST_BYTES}", program.display());
    println!("built {}, of {:.0} MiB", program.display(), bytes as f64 / f64::from(1 << 20));
    Ok(program)
}

fn compile(program: &Path, architectures: &str) -> Command {
    let mut command = Command::new(program);
    command.args(["--compile", architectures]);
    command
}

/// Compiles every kernel with the real NVRTC of CUDA 13, and the program of the tests' build.
pub(crate) fn compile_with_cuda_13(architectures: &str) -> Result<()> {
    let python = python(CUDA_13)?;
    // As a user's are found: through the environment's own packages.
    let environment = python.parent().and_then(Path::parent).context("this Python is in no environment")?;
    run(compile(&target().join("debug/gpu-check"), architectures).env("VIRTUAL_ENV", environment))
}

/// The same with that of CUDA 12, which is named outright.
pub(crate) fn compile_with_cuda_12(program: &Path) -> Result<()> {
    let python = python(&[CUDA_13, &[NVRTC_12]].concat())?;
    let packages = Command::new(&python).args(["-c", "import site; print(site.getsitepackages()[0])"]).output()?.stdout;
    let packages = PathBuf::from(String::from_utf8(packages)?.trim());
    let folders = ["cuda_nvrtc", "cu13", "nccl"].map(|wheel| packages.join("nvidia").join(wheel).join("lib"));
    run(compile(program, &format!("{HOPPER},{OTHERS}"))
        .env("SHARDWRIGHT_CUDA_LIBRARIES", std::env::join_paths(folders)?))
}
