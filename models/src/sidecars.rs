//! The files beside a config with which other libraries change what the model computes.

use crate::error::{Error, Result};
use crate::files::Files;
use crate::json::Fields;
use crate::storage::{Format, of_side_file};

/// peft's, for a LoRA or another adapter.
const ADAPTER: &str = "adapter_config.json";
/// NVIDIA ModelOpt's, which leaves the config itself as it was in bf16.
const QUANTIZATION: &str = "hf_quant_config.json";
/// Our own, which `train --save` writes.
const CHECKPOINT: &str = "checkpoint.json";
const MERGE: &str = "merge it first: `peft.AutoPeftModelForCausalLM.from_pretrained(model).merge_and_unload().save_pretrained(folder)`, \
     and copy the base model's tokenizer files into that folder";

/// Downloads those that the model has, so that they are found now and later. It gives a note if it cannot.
pub(crate) fn fetch(files: &Files) -> Option<String> {
    let Files::Hub(repo) = files else { return None };
    repo.fetch_sidecars(&[QUANTIZATION, ADAPTER]).err().map(|_| {
        format!(
            "the Hub did not say whether the model has a {QUANTIZATION} or an adapter, so it is taken to have neither; \
             HF_HUB_OFFLINE=1 does not ask"
        )
    })
}

/// The format of the weights, if a file beside the config states it. It never waits for the network.
pub(crate) fn format(files: &Files) -> Result<Option<Format>> {
    files.local(QUANTIZATION).map(|path| of_side_file(QUANTIZATION, &Fields::read(&path)?)).transpose()
}

/// Some trainers leave the adapter beside weights into which they have already merged it.
pub(crate) fn note(files: &Files) -> Option<String> {
    files.local(ADAPTER).map(|_| format!("the adapter beside the weights is not applied; if they lack it, {MERGE}"))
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
