//! The files beside a config with which other libraries change what the model computes.

use shardwright_base::ensure;

use crate::error::{Error, Result};
use crate::files::Files;

/// peft's, for a LoRA or another adapter.
const ADAPTER: &str = "adapter_config.json";
/// NVIDIA ModelOpt's, which leaves the config itself as it was in bf16.
const QUANTIZATION: &str = "hf_quant_config.json";
const MERGE: &str =
    "merge it first: `peft.AutoPeftModelForCausalLM.from_pretrained(model).merge_and_unload().save_pretrained(folder)`";

/// Downloads those that the model has, so that [`check`] finds them now and later.
pub(crate) fn fetch(files: &Files) -> Result<()> {
    [ADAPTER, QUANTIZATION].iter().try_for_each(|name| files.optional(name).map(drop))
}

/// Refuses quantized weights, and gives a note on an adapter. It never waits for the network.
pub(crate) fn check(files: &Files) -> Result<Option<String>> {
    ensure!(
        files.local(QUANTIZATION).is_none(),
        "{QUANTIZATION} says that the weights are quantized, and there is no support for that";
        "use the model's bf16, f16 or f32 release"
    );
    // Some trainers leave the adapter beside weights into which they have already merged it.
    Ok(files.local(ADAPTER).map(|_| format!("the adapter beside the weights is not applied; if they lack it, {MERGE}")))
}

/// The error for a missing config or file of weights.
pub(crate) fn missing(files: &Files, name: &str, help: &str) -> Error {
    match files.local(ADAPTER) {
        Some(_) => files.missing(&format!("{name}, but only an adapter"), MERGE),
        None => files.missing(name, help),
    }
}
