//! Before a GPU's tensor cores are trusted with attention, their kernels must give what the plain ones do.
//!
//! So a layout that was misread from NVIDIA's manual costs speed, and never a result.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use shardwright_ir::Error;

use crate::Stream;
use crate::kernels::{Address, Compared, Launch, Tiling};

/// The share of a result's largest element by which the two may differ: a few roundings of bf16.
const TOLERANCE: f32 = 0.03;

/// Whether a tiling may be used on the stream's GPU. The first to ask for it there runs the trial, and says so if that fails.
///
/// The addresses are those of a [`Script`](crate::kernels::Script), and no work that uses them may be under way.
pub fn trusts(stream: &Stream, [workspace, fault]: [Address; 2], tiling: Tiling, trains: bool) -> Result<bool, Error> {
    type Verdicts = BTreeMap<(usize, Tiling, bool), Arc<OnceLock<bool>>>;
    static VERDICTS: Mutex<Verdicts> = Mutex::new(BTreeMap::new());
    let gpu = stream.gpu();
    if !tiling.runs_on(gpu.architecture()) {
        return Ok(false);
    }
    let mut verdicts = VERDICTS.lock().unwrap_or_else(PoisonError::into_inner);
    let verdict = verdicts.entry((gpu.index(), tiling, trains)).or_default().clone();
    drop(verdicts);
    let has_passed = *verdict.get_or_init(|| {
        let Err(why) = run(stream, workspace, fault, tiling, trains) else { return true };
        gpu.warn(format_args!("runs attention {}: {why}", tiling.fallback()));
        false
    });
    // A kernel that has faulted leaves the GPU unable to go on.
    stream.synchronize().map(|()| has_passed)
}

fn run(stream: &Stream, workspace: Address, fault: Address, tiling: Tiling, trains: bool) -> Result<(), Error> {
    let gpu = stream.gpu();
    let trial = tiling.trial(workspace, fault, trains)?;
    for (address, tensor) in &trial.inputs {
        stream.upload(tensor.bytes(), *address)?;
    }
    let kernels = || trial.launches.iter().filter_map(Launch::kernel);
    gpu.prepare(&Vec::from_iter(kernels().map(|kernel| kernel.module)));
    for kernel in kernels() {
        stream.launch(gpu.function(kernel.module, kernel.name)?, kernel)?;
    }
    for Compared { like: mut result, addresses } in trial.results {
        let [plain, fused] =
            addresses.map(|address| stream.download(address, result.bytes_mut()).map(|()| result.to_f32()));
        let plain = plain?;
        let largest = plain.iter().fold(0.0, |most: f32, element| most.max(element.abs()));
        if !plain.iter().zip(fused?).all(|(plain, fused)| (plain - fused).abs() < TOLERANCE * largest) {
            return Err(Error::new(format!("the kernels for {tiling} differ from the plain ones in a trial")));
        }
    }
    Ok(())
}
