//! ONNX models: exported ones, ones written here, and damaged ones.
//!
//! The ignored tests read what `cargo xtask onnx` prepares: the standard's node tests, and real models.

mod attention;
mod edges;
mod exported;
mod files;
mod forced;
mod mutations;
mod node_cases;
mod real;
mod rewrites;
mod wire;

use std::path::{Path, PathBuf};

use shardwright::ir::{DType, Graph, Op, Tensor};
use shardwright::{Cluster, Error, Model, Options, Planned, Progress, Tensors};

fn open(path: &Path) -> Result<Model, Error> {
    Ok(Model::open(path.to_str().unwrap(), Progress::default())?)
}

fn on_ranks(ranks: usize) -> Options {
    let mut options = Options::default();
    options.cluster = Some(Cluster::cpu(ranks, 4 << 30).unwrap());
    options
}

/// A plan for the shapes of these inputs.
fn plan_for(model: &Model, mut options: Options, inputs: &Tensors) -> Result<Planned, Error> {
    options.inputs = Some(inputs.clone());
    shardwright::plan(model, &options)
}

/// A folder inside the one that `cargo xtask onnx` fills.
fn prepared(name: &str) -> PathBuf {
    Path::new(&std::env::var_os("SHARDWRIGHT_ONNX").expect("run this through `cargo xtask onnx`")).join(name)
}

/// The first element at which two tensors differ by more than `absolute + relative * expected`.
fn difference(ours: &Tensor, expected: &Tensor, absolute: f32, relative: f32) -> Option<String> {
    let ty = |tensor: &Tensor| format!("{}{:?}", tensor.dtype(), tensor.shape());
    if ty(ours) != ty(expected) {
        return Some(format!("it is {}, and not {}", ty(ours), ty(expected)));
    }
    if !ours.dtype().is_float() {
        return (ours != expected).then(|| format!("it is {:?}, and not {:?}", ours.to_i64(), expected.to_i64()));
    }
    // The standard's own runner allows bfloat16 two of its steps.
    let relative = if ours.dtype() == DType::Bf16 { relative.max(1.0 / 64.0) } else { relative };
    let is_close = |a: f32, b: f32| {
        a == b || (a.is_nan() && b.is_nan()) || (b.is_finite() && (a - b).abs() <= absolute + relative * b.abs())
    };
    let mut pairs = ours.to_f32().into_iter().zip(expected.to_f32()).enumerate();
    pairs.find(|(_, (a, b))| !is_close(*a, *b)).map(|(at, (a, b))| format!("element {at} is {a}, and not {b}"))
}

fn differences(ours: &Tensors, expected: &Tensors, absolute: f32, relative: f32) -> Option<String> {
    assert!(ours.keys().eq(expected.keys()), "the outputs are {:?}", ours.keys());
    ours.iter()
        .find_map(|(name, own)| Some(format!("{name}: {}", difference(own, &expected[name], absolute, relative)?)))
}

/// The ops that compute, by name.
fn op_names(graph: &Graph) -> Vec<String> {
    let ops = graph.values().map(|value| graph.node(value).op());
    ops.filter(|op| !op.is_source() && !matches!(op, Op::Constant(_))).map(ToString::to_string).collect()
}

/// Whether every softmax of `[batch, heads, tokens, tokens]` is split by its heads.
fn is_head_parallel(planned: &Planned) -> bool {
    let graph = planned.graph();
    let softmaxes: Vec<_> =
        graph.values().filter(|&value| matches!(graph.node(value).op(), Op::Softmax { .. })).collect();
    let by_heads = |value: &shardwright::ir::ValueId| {
        planned.plan().stages[0].nodes[value.index()].result.from.splits().iter().any(|split| split.dim == 1)
    };
    !softmaxes.is_empty() && softmaxes.iter().all(by_heads)
}
