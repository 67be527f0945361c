//! The files beside a config with which other libraries change what the model computes.

use shardwright_base::ensure;

use crate::error::{Error, Result};
use crate::files::Files;

/// peft's, for a LoRA or another adapter.
const ADAPTER: &str = "adapter_config.json";
/// NVIDIA ModelOpt's, which leaves the config itself as it was in bf16.
const QUANTIZATION: &str = "hf_quant_config.json";
/// Our own, which `train --save` writes.
const CHECKPOINT: &str = "checkpoint.json";
const MERGE: &str = "merge it first: `peft.AutoPeftModelForCausalLM.from_pretrained(model).merge_and_unload().save_pretrained(folder)`, \
     and copy the base model's tokenizer files into that folder";

/// Downloads those that the model has, so that [`check`] finds them now and later. It gives a note if it cannot.
pub(crate) fn fetch(files: &Files) -> Option<String> {
    let Files::Hub(repo) = files else { return None };
    repo.fetch_sidecars(&[QUANTIZATION, ADAPTER]).err().map(|_| {
        format!(
            "the Hub did not say whether the model has a {QUANTIZATION} or an adapter, so it is taken to have neither; \
             HF_HUB_OFFLINE=1 does not ask"
        )
    })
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
        None if files.local(CHECKPOINT).is_some() => files.missing(
            &format!("{name}, but is a checkpoint of `train`"),
            "make a model of it: run `train` on the same model with --resume, its --steps and --export",
        ),
        None => files.missing(name, help),
    }
}
