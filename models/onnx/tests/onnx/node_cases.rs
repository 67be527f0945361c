//! The standard's own node tests. What `docs/onnx.md` claims must pass, and all else must be refused.

use std::collections::BTreeSet;
use std::path::Path;

use serde::Deserialize;
use shardwright::load_tensors;

use crate::{differences, forced, on_ranks, open, plan_for, prepared, wire};

const DOCS: &str = include_str!("../../../../docs/onnx.md");

/// What the docs leave out of the ops that they list, as errors name it.
const LEFT_OUT: [&str; 11] = [
    "the element type ",
    "with `to` = ",
    "with `value` = a tensor of ",
    "an input that is not a tensor",
    "BatchNormalization with `training_mode` = 1",
    "of BatchNormalization",
    "Dropout in training mode",
    "output 1 of MaxPool",
    "Resize with ",
    "Attention with `softmax_precision` = 11",
    "before opset",
];

/// Cases whose stored outputs are not what onnxruntime computes either. The docs say why.
fn is_disputed(name: &str) -> bool {
    (name.starts_with("test_logsoftmax_small_log_probability_float32") && name.contains("_expanded"))
        || name == "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
}

#[derive(Deserialize)]
struct Case {
    name: String,
    ops: Vec<String>,
    rtol: f32,
    atol: f32,
}

/// The ops in the docs' table.
pub(crate) fn claimed() -> BTreeSet<&'static str> {
    let section = DOCS.split("## Ops").nth(1).unwrap().split("\n## ").next().unwrap();
    let rows = section.lines().filter(|line| line.starts_with('|')).skip(2);
    rows.flat_map(|row| row.split('|').nth(2).unwrap().split(',')).map(str::trim).collect()
}

/// Whether the case passed, or else was refused for a reason that the docs give.
fn check(case: &Case, folder: &Path, scratch: &Path) -> Result<bool, String> {
    let tensors = |name: &str| load_tensors(&folder.join(name)).map_err(|error| error.to_string());
    let is_left_out = |line: &str| LEFT_OUT.iter().any(|reason| line.contains(reason));
    let model = match open(&folder.join("model.onnx")).map_err(|error| error.to_string()) {
        Err(error) if error.lines().skip(1).all(|line| is_left_out(line) || line.starts_with("  help")) => {
            return if error.contains("not supported") { Ok(false) } else { Err(error) };
        }
        model => model?,
    };
    let (inputs, expected) = (tensors("input.safetensors")?, tensors("output.safetensors")?);
    let planned = match plan_for(&model, on_ranks(1), &inputs).map_err(|error| error.to_string()) {
        Err(error) if is_left_out(&error) => return Ok(false),
        planned => planned?,
    };
    let compare = |outputs, how: &str| match differences(&outputs, &expected, case.atol, case.rtol) {
        Some(difference) => Err(format!("{how}, {difference}")),
        None => Ok(()),
    };
    let searched = |model, ranks, inputs| shardwright::run(model, &on_ranks(ranks), inputs).map_err(|e| e.to_string());
    compare(searched(&model, 1, &inputs)?.outputs, "on one rank")?;
    compare(searched(&model, 2, &inputs)?.outputs, "on two ranks")?;
    let (graph, weights) = (planned.graph(), model.checkpoint().unwrap());
    for mesh in ["a=2", "a=3"] {
        for plan in forced::every_strategy(graph, &mesh.parse().unwrap()) {
            compare(forced::run(graph, &plan, &weights, &inputs)?, &format!("split on {mesh}"))?;
        }
    }
    // With its inputs stored in the file, the same case tests the weights and the folding of constants.
    let mut stored = std::fs::read(folder.join("model.onnx")).unwrap();
    stored.extend(wire::with_initializers(&inputs));
    std::fs::write(scratch, stored).unwrap();
    let (model, none) = (open(scratch).map_err(|error| error.to_string())?, Default::default());
    compare(searched(&model, 2, &none)?.outputs, "with constant inputs")?;
    Ok(true)
}

#[test]
#[ignore = "needs the onnx package's cases"]
fn the_standards_node_tests_pass() {
    let (folder, scratch) = (prepared("node"), tempfile::tempdir().unwrap());
    let cases: Vec<Case> = serde_json::from_slice(&std::fs::read(folder.join("cases.json")).unwrap()).unwrap();
    let (claimed, mut tested) = (claimed(), BTreeSet::new());
    let (mut passed, mut disputed, mut refused, mut failures) = (0, 0, 0, Vec::new());
    for case in &cases {
        let own = folder.join(&case.name);
        if let Some(op) = case.ops.iter().find(|op| !claimed.contains(op.as_str())) {
            let error = open(&own.join("model.onnx")).err().map(|error| error.to_string()).unwrap_or_default();
            failures.extend(
                (!error.contains(&format!("the op {op},"))).then(|| format!("{}: {op} is not refused", case.name)),
            );
            continue;
        }
        match check(case, &own, &scratch.path().join("model.onnx")) {
            Ok(true) => {
                passed += 1;
                tested.extend(case.ops.iter().map(String::as_str));
            }
            Ok(false) => refused += 1,
            Err(failure) if is_disputed(&case.name) && failure.starts_with("on one rank, y: element") => disputed += 1,
            Err(failure) => failures.push(format!("{}: {failure}", case.name)),
        }
    }
    let others = cases.len() - passed - disputed - refused;
    let counts = format!("| {} | {} | {passed} | {disputed} | {refused} | {others} |", claimed.len(), cases.len());
    assert!(failures.is_empty(), "beside {counts}, these fail:\n{}", failures.join("\n"));
    assert_eq!(tested, claimed, "every op needs a case that passes");
    assert!(DOCS.contains(&counts), "the docs should count {counts}");
}
