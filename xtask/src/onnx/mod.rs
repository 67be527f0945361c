//! The ONNX standard's node tests, and real models against onnxruntime.

use std::process::Command;

use anyhow::Result;

use crate::shell::{python, root, run, target};

/// The models that CI takes, and those that are slow to export.
const SMALL: &[&str] = &["resnet18-legacy", "resnet18-dynamo", "minilm-xenova"];
const LARGE: &[&str] = &["distilgpt2-dynamo", "vit-legacy", "vit-dynamo", "smollm2-dynamo"];
/// The docs count the cases of this version of onnx.
const PACKAGES: &[&str] =
    &["onnx==1.24.0", "onnxruntime", "onnxscript", "safetensors", "timm", "torch", "transformers"];

/// Writes the cases and the models that are not there yet, and tells a run of the ignored tests where they are.
pub(crate) fn prepare(tests: &mut Command, all: bool) -> Result<()> {
    let (python, folder) = (python(PACKAGES)?, target().join("onnx"));
    let script = |name: &str| {
        let mut command = Command::new(&python);
        command.arg(root().join("xtask/src/onnx").join(name));
        command
    };
    let models = [SMALL, if all { LARGE } else { &[] }].concat();
    run(script("node_cases.py").arg(folder.join("node")))?;
    run(script("real_models.py").arg(&folder).args(&models))?;
    tests.env("SHARDWRIGHT_ONNX", folder).env("SHARDWRIGHT_ONNX_MODELS", models.join(","));
    Ok(())
}
