//! The ONNX standard's node tests, and real models against onnxruntime.

use std::process::Command;

use anyhow::Result;

use crate::shell::{python, root, run, target};

/// The models that CI takes, and those that are slow to export.
const SMALL: &[&str] = &["resnet18-legacy", "resnet18-dynamo", "minilm-xenova"];
const LARGE: &[&str] = &["distilgpt2-dynamo", "vit-legacy", "vit-dynamo", "smollm2-dynamo"];
/// The docs count the cases of this version of onnx.
pub(crate) const PACKAGES: &[&str] =
    &["onnx==1.24.0", "onnxruntime", "onnxscript", "safetensors", "timm", "torch", "transformers"];

fn models(all: bool) -> Vec<&'static str> {
    [SMALL, if all { LARGE } else { &[] }].concat()
}

/// Writes the cases and the models that are not there yet.
pub(crate) fn export(all: bool) -> Result<()> {
    let python = python(PACKAGES)?;
    let script = |name: &str| {
        let mut command = Command::new(&python);
        command.arg(root().join("xtask/src/onnx").join(name));
        command
    };
    run(script("node_cases.py").arg(target().join("onnx/node")))?;
    run(script("real_models.py").arg(target().join("onnx")).args(models(all)))
}

/// Tells a run of the ignored tests where they are.
pub(crate) fn point_to_exports(tests: &mut Command, all: bool) {
    tests.env("SHARDWRIGHT_ONNX", target().join("onnx")).env("SHARDWRIGHT_ONNX_MODELS", models(all).join(","));
}
