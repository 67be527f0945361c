//! Simplifying a graph must not change what it computes, least of all where a formula only resembles a known one.
//!
//! Each graph is compared with itself under a `Max(v, v)` after every node, through which no rule sees.

use shardwright::Tensors;
use shardwright::ir::Tensor;

use crate::wire::Sketch;
use crate::{differences, on_ranks, op_names, open, plan_for};

fn numbers(shape: &[usize], seed: f32) -> Vec<f32> {
    (0..shape.iter().product::<usize>()).map(|index| 2.0 * (seed + 1.7 * (index * index % 31) as f32).sin()).collect()
}

/// The ops that are left of some nodes on `x`, which is `[2, 3, 4]`.
fn simplified(nodes: &str) -> String {
    let mut base = Sketch::new(13).input("x", 1, "2 3 4");
    let weights = [("w", &[4][..]), ("b", &[4]), ("column", &[3, 1]), ("m", &[4, 4]), ("fused", &[4, 12])];
    for (seed, (name, shape)) in weights.into_iter().enumerate() {
        base = base.floats(name, shape, &numbers(shape, seed as f32));
    }
    for (name, shape) in
        [("flat", &[6, 4][..]), ("own", &[2, 3, 4]), ("mixed", &[4, 6]), ("parts", &[5, 7]), ("all", &[-1])]
    {
        base = base.ints(name, shape);
    }
    let inputs: Tensors = [("x".to_owned(), Tensor::from_f32(&[2, 3, 4], &numbers(&[24], 9.0)).unwrap())].into();
    let fenced = |line: &str| {
        let (outputs, rest) = line.split_once('=').unwrap();
        let bare: String = outputs.split_whitespace().map(|name| format!("_{name} ")).collect();
        let fences: String = outputs.split_whitespace().map(|name| format!("; {name} = Max _{name} _{name}")).collect();
        format!("{bare} = {rest}{fences}")
    };
    let [(ops, ours), (_, plain)] =
        [nodes.to_owned(), nodes.split(';').map(fenced).collect::<Vec<_>>().join(";")].map(|nodes| {
            let folder = tempfile::tempdir().unwrap();
            let model = open(&base.clone().nodes(&nodes).save(folder.path())).unwrap();
            let ops = op_names(plan_for(&model, on_ranks(1), &inputs).unwrap().graph());
            (ops, shardwright::run(&model, &on_ranks(1), &inputs).unwrap().outputs)
        });
    assert_eq!(differences(&ours, &plain, 1e-5, 1e-5), None, "{nodes}");
    ops.join(" ")
}

/// A formula becomes `expected`; and with any one of the `near_misses` in it, something else that is still right.
fn check(nodes: &str, expected: &str, near_misses: &[(&str, &str)]) {
    assert_eq!(simplified(nodes), expected);
    for (from, to) in near_misses {
        assert!(nodes.contains(from), "{from}");
        assert_ne!(simplified(&nodes.replacen(from, to, 1)), expected, "with {to}");
    }
}

#[test]
fn activations() {
    let near_misses = [("1.4142135", "1.4"), ("0.5", "0.6"), ("e 1", "e 2"), ("Mul x", "Mul w"), ("Erf", "Tanh")];
    check("d = Div x 1.4142135; e = Erf d; g = Add e 1; p = Mul x g; y = Mul p 0.5", "gelu", &near_misses);
    check("h = Mul 0.5 x; d = Mul x 0.70710678; e = Erf d; g = Add 1 e; y = Mul g h", "gelu", &[]);
    check(
        "h = Mul x 0.5; c = Pow x 3; s = Mul c 0.044715; a = Add x s; u = Mul a 0.7978846; t = Tanh u; g = Add t 1; y = Mul h g",
        "gelutanh",
        &[("x 3", "x 2"), ("0.044715", "0.04"), ("Add x", "Add w"), ("0.7978846", "0.8")],
    );
    check("i = Mul x 1; s = Sigmoid i; y = Mul x s", "silu", &[("x 1", "x 1.702"), ("Mul x s", "Mul w s")]);
}

#[test]
fn norms() {
    check(
        "u = ReduceMean x axes:[-1]; d = Sub x u; q = Pow d 2; v = ReduceMean q axes:[2]; e = Add v 0.01; r = Sqrt e; \
         n = Div d r; s = Mul n w; y = Add s b",
        "layer_norm",
        &[
            ("[-1]", "[1]"),
            ("[2]", "[1,2]"),
            ("Sub x u", "Sub u x"),
            ("Div d", "Div x"),
            ("n w", "n column"),
            ("s b", "s column"),
        ],
    );
    check(
        "q = Mul x x; v = ReduceMean q axes:[-1]; e = Add v 0.01; r = Sqrt e; i = Div 1 r; n = Mul i x; y = Mul w n",
        "rms_norm",
        &[("Div 1", "Div 2"), ("ReduceMean", "ReduceMax"), ("i x", "i w")],
    );
}

#[test]
fn products() {
    check("p = MatMul x m; y = Add b p", "matmul", &[("Add b", "Add column"), ("Add b p", "Sub p b")]);
    check("t = Transpose m; s = Mul x 3; y = MatMul s t", "linear", &[("x 3", "x w")]);
    check("t = Transpose x perm:[0,2,1]; p = MatMul x t; y = Div p 8", "linear", &[("Div p 8", "Div 8 p")]);
    check("f = Reshape x flat; g = Gemm f m b transB:1; y = Reshape g own", "linear", &[("g own", "g mixed")]);
    assert_eq!(simplified("p = MatMul x m; a = Add p b; y = Mul a p"), "matmul add mul");
    assert_eq!(simplified("f = Reshape x flat; g = Gemm f m f; y = Reshape g own"), "reshape matmul reshape");
}

#[test]
fn views() {
    check("f = Reshape x flat; y = Reshape f own", "", &[("own", "mixed")]);
    check("t = Transpose x perm:[1,2,0]; y = Transpose t perm:[1,2,0]", "transpose[2, 0, 1]", &[]);
    check("f = Reshape x flat; t = Transpose f; y = Reshape t all", "transpose[2, 0, 1] reshape", &[("flat", "mixed")]);
    let parted = "matmul reshape slice[2, 0..1] reshape slice[2, 1..2] reshape mul";
    assert_eq!(simplified("p = MatMul x fused; q k = Split p axis:2; y = Mul q k"), parted);
    assert!(!simplified("p = MatMul x fused; q k = Split p parts axis:2; y = Concat k q axis:2").contains("reshape"));
}

/// 49 times the nearest number to 1/49 is below 1.
#[test]
fn a_quotient_stays_exact() {
    assert_eq!(simplified("r = Round x; p = Mul r 49; q = Div p 49; y = Floor q"), "round scale(49) div floor");
}
