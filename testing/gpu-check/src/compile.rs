//! What NVIDIA's real libraries can check with no GPU: that every kernel compiles, and what it takes of a multiprocessor.

use anyhow::{Context, Result, ensure};
use shardwright_cuda::kernels::Module;
use shardwright_cuda::{Blas, nccl, nvrtc};

use crate::checks::line;

/// What ptxas says if it cannot let `wgmma` run beside other work.
const SERIALIZED: &str = "instructions are serialized";
/// A multiprocessor's registers.
const REGISTERS: usize = 65_536;
/// Its shared memory on Hopper, and the least that any other has from Ampere on.
const HOPPER_SHARED_BYTES: usize = 228 << 10;
const SHARED_BYTES: usize = 100 << 10;
/// What the driver keeps of that for each block.
const RESERVED_BYTES: usize = 1 << 10;
/// A thread's registers are given out in eights.
const REGISTER_UNIT: usize = 8;
/// NVRTC's own frames are deep.
const STACK_BYTES: usize = 16 << 20;

/// What ptxas reports of one kernel.
struct Usage {
    registers: usize,
    shared_bytes: usize,
    spilled_bytes: usize,
}

impl Usage {
    fn of(module: Module, kernel: &str, report: &str) -> Result<Self> {
        let mut entries = report.split("Compiling entry function '");
        let entry = entries.find(|entry| entry.starts_with(&format!("{kernel}'")));
        let entry = entry.context("ptxas reports no code for it")?;
        let before = |words: &str| -> Option<usize> { entry.split_once(words)?.0.rsplit(' ').next()?.parse().ok() };
        Ok(Self {
            registers: before(" registers").context("ptxas reports no registers")?,
            shared_bytes: before(" bytes smem").unwrap_or(0) + module.shared_bytes(),
            spilled_bytes: before(" bytes spill stores").context("ptxas does not say whether it spills")?,
        })
    }

    /// How many blocks a multiprocessor has room for.
    fn blocks(&self, threads: usize, architecture: u32) -> usize {
        let shared_bytes = if architecture == 90 { HOPPER_SHARED_BYTES } else { SHARED_BYTES };
        let by_registers = REGISTERS / (threads * self.registers.next_multiple_of(REGISTER_UNIT));
        by_registers.min(shared_bytes / (self.shared_bytes + RESERVED_BYTES))
    }
}

/// Compiles every kernel. Those for tensor cores must not spill, and must leave room for a second block.
fn compile_for(architecture: u32) -> Result<String> {
    let (mut kernels, mut registers, mut shared_bytes) = (0, 0, 0);
    for module in Module::all().filter(|module| module.runs_on(architecture)) {
        let (_, report) = nvrtc::compile_with_report(module, architecture)?;
        ensure!(!report.contains(SERIALIZED), "{} waits for each of its products: {report}", module.name());
        for kernel in module.kernels() {
            let name = format!("`{kernel}` of {}", module.name());
            let usage = Usage::of(module, kernel, &report).context(name.clone())?;
            kernels += 1;
            if module.uses_tensor_cores() {
                ensure!(usage.spilled_bytes == 0, "{name} spills {} bytes", usage.spilled_bytes);
                ensure!(usage.blocks(module.threads(), architecture) >= 2, "{name} leaves no room for a second block");
                registers = usage.registers.max(registers);
                shared_bytes = usage.shared_bytes.max(shared_bytes);
            }
        }
    }
    Ok(format!(
        "{kernels} kernels; on tensor cores no spills, and at most {registers} registers and {shared_bytes} shared bytes"
    ))
}

pub(crate) fn run(architectures: &[u32]) -> Result<()> {
    let [major, minor] = nvrtc::version()?;
    let mut outcomes = std::thread::scope(|scope| {
        let start = |&architecture: &u32| {
            std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, move || {
                (format!("NVRTC {major}.{minor} for sm_{architecture}"), compile_for(architecture))
            })
        };
        let threads = architectures.iter().map(start).collect::<Result<Vec<_>, _>>()?;
        anyhow::Ok(Vec::from_iter(threads.into_iter().map(|thread| thread.join().expect("compiling does not panic"))))
    })?;
    let loaded = Blas::load().and_then(|()| nccl::load()).map(|()| "have every function that is called".to_owned());
    outcomes.push(("cuBLAS and NCCL".to_owned(), loaded.map_err(Into::into)));
    for (name, outcome) in &outcomes {
        println!("{}", line(name, outcome));
    }
    let failed = outcomes.iter().filter(|(_, outcome)| outcome.is_err()).count();
    ensure!(failed == 0, "{failed} of {} checks failed", outcomes.len());
    Ok(())
}
