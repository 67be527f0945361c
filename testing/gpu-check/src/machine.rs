//! The GPUs, and the version and file of each of NVIDIA's libraries.

use std::time::Instant;

use anyhow::Result;
use shardwright::format_bytes;
use shardwright::ir::DType;
use shardwright_cuda::kernels::Module;
use shardwright_cuda::{Blas, Gpu, driver_version, loaded_files, nccl, nvrtc};

use crate::checks::Checks;

/// bf16, or f16 before Ampere, whose cuBLAS has no other.
pub(crate) fn narrow_type() -> Result<DType> {
    Ok(if has_tensor_cores()? { DType::Bf16 } else { DType::F16 })
}

/// Those that our attention needs.
pub(crate) fn has_tensor_cores() -> Result<bool> {
    Ok(Gpu::all()?[0].architecture() >= 80)
}

/// Where the library that was loaded last lies. The system says so for one that it has found itself.
fn last_file() -> String {
    let Some((_, file)) = loaded_files().pop() else { return String::new() };
    let mapped = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let stem = file.split(".so").next().map(|stem| format!("/{stem}.so")).unwrap_or_default();
    let mut paths = mapped.lines().filter_map(|line| line.find('/').map(|start| &line[start..]));
    paths.find(|path| !file.contains('/') && path.contains(&stem)).map_or(file, str::to_owned)
}

pub(crate) fn check(checks: &mut Checks) -> Result<()> {
    let gpus = Gpu::all()?;
    checks.run("NVIDIA's driver", || {
        let version = driver_version()?;
        Ok(format!("for CUDA {}.{}, {}", version / 1000, version % 1000 / 10, last_file()))
    });
    for gpu in gpus {
        checks.run(&gpu.to_string(), || {
            let [free, all] = [gpu.free_memory()?, gpu.memory()].map(format_bytes);
            Ok(format!("sm_{}, {free} free of {all}", gpu.architecture()))
        });
    }
    for (name, version) in [("NVRTC", nvrtc::version as fn() -> _), ("cuBLAS", Blas::version)] {
        checks.run(name, || {
            let [major, minor] = version()?;
            Ok(format!("{name} {major}.{minor}, {}", last_file()))
        });
    }
    checks.run("NCCL", || {
        let version = nccl::version()?;
        Ok(format!("NCCL {}.{}.{}, {}", version / 10_000, version / 100 % 100, version % 100, last_file()))
    });
    checks.run("the kernels compile", || {
        let begun = Instant::now();
        let modules = Vec::from_iter(Module::all().filter(|module| module.runs_on(gpus[0].architecture())));
        gpus[0].prepare(&modules);
        for module in modules {
            module.kernels().try_for_each(|name| gpus[0].function(module, name).map(drop))?;
        }
        Ok(format!("in {:.1} s, or from the cache", begun.elapsed().as_secs_f64()))
    });
    Ok(())
}
