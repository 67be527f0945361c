//! Plans that the release 880ff6a found. They go on opening, and today's search matches them.
//!
//! The fixtures are never made anew. They are what that release wrote, less the white space.

use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::Folder;

/// The fixture, its model, and the flags that it was planned with, other than its cluster and its budget.
const PLANS: &[[&str; 3]] = &[
    ["8b-one-node", "llama-3.1-8b", "--batch 4"],
    ["8b-tight", "llama-3.1-8b", "--mesh dp=8,tp=8 --batch 64"],
    ["70b-three-axes", "llama-3.1-70b", "--mesh dp=2,cp=2,tp=4 --batch 16"],
    ["qwen3-six-gpus", "qwen3-8b", "--batch 4"],
    ["8b-train", "llama-3.1-8b", "--train --batch 16 --seq 8192"],
    ["8b-train-tight", "llama-3.1-8b", "--train --mesh dp=8 --batch 16 --seq 8192"],
    ["70b-train", "llama-3.1-70b", "--train --batch 128 --seq 8192"],
    ["qwen2-train-pcie", "qwen2.5-7b", "--train --mesh tp=4 --batch 4 --seq 4096"],
    ["1b-train-torch", "llama-3.2-1b", "--train --target torch --batch 16 --seq 2048"],
    ["onnx-bert", "bert.onnx", "--batch 4 --seq 16"],
    ["onnx-gpt2", "gpt2.onnx", "--batch 2 --seq 16"],
    ["onnx-llama", "llama.onnx", "--batch 4 --seq 16"],
];

#[test]
fn each_opens_and_no_plan_of_today_is_over_a_hundredth_slower() {
    let folder = Folder::new();
    let here = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut slower = Vec::new();
    for [name, model, flags] in PLANS {
        if model.contains(".onnx") {
            fs::copy(here.join("../models/onnx/tests/fixtures").join(model), folder.path(model)).unwrap();
        }
        let text = fs::read_to_string(here.join(format!("tests/fixtures/880ff6a/{name}.json"))).unwrap();
        fs::write(folder.path("old.json"), &text).unwrap();
        let stored: Value = serde_json::from_str(&text).unwrap();
        let cluster: Vec<&str> = stored["cluster"].as_array().unwrap().iter().filter_map(Value::as_str).collect();
        fs::write(folder.path("cluster.toml"), cluster.join("\n")).unwrap();

        let old = folder.json(&format!("plan {model} --plan old.json"));
        assert_eq!(old["budget_bytes"], stored["memory"], "{name}");
        // That release left out much of what PyTorch holds.
        let memory = old["peak_bytes"].as_u64().max(stored["memory"].as_u64()).unwrap();
        let new = folder.json(&format!("plan {model} {flags} --cluster cluster.toml --memory {memory}"));
        let ratio = new["step_seconds"].as_f64().unwrap() / old["step_seconds"].as_f64().unwrap();
        if ratio > 1.01 {
            slower.push((name, ratio));
        }
    }
    assert!(slower.is_empty(), "{slower:?}");
}
