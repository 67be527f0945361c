//! Tiny transformers as PyTorch's two exporters write them. `fixtures/export.py` makes them.

use std::path::{Path, PathBuf};

use shardwright::ir::{DType, Op};
use shardwright::{Model, Tensors, load_tensors};

use crate::{differences, forced, is_head_parallel, on_ranks, op_names, open, plan_for};

const NAMES: [&str; 4] = ["llama", "llama23", "gpt2", "bert"];

pub(crate) fn path(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(file)
}

/// A model, its inputs, and what PyTorch made of them.
pub(crate) fn exported(name: &str) -> (Model, Tensors, Tensors) {
    let tensors = load_tensors(&path(&format!("{name}.safetensors"))).unwrap();
    let (outputs, inputs) = tensors.into_iter().partition(|(name, _)| name == "y");
    (open(&path(&format!("{name}.onnx"))).unwrap(), inputs, outputs)
}

#[test]
fn they_match_pytorch_under_a_budget_that_splits_them() {
    for name in NAMES {
        let (model, inputs, expected) = exported(name);
        let whole = plan_for(&model, on_ranks(1), &inputs).unwrap().report().unwrap().parameter_bytes;
        for ranks in 1..=4 {
            let mut options = on_ranks(ranks);
            options.param_memory = Some(whole * 13 / 10 / ranks as u64);
            let ran = shardwright::run(&model, &options, &inputs).unwrap();
            assert_eq!(differences(&ran.outputs, &expected, 1e-4, 0.0), None, "{name} on {ranks} ranks");
        }
    }
}

#[test]
fn they_match_pytorch_under_every_strategy() {
    for name in NAMES {
        let (model, inputs, expected) = exported(name);
        let (planned, weights) = (plan_for(&model, on_ranks(1), &inputs).unwrap(), model.checkpoint().unwrap());
        for mesh in ["a=3", "a=2,b=2"] {
            for plan in forced::every_strategy(planned.graph(), &mesh.parse().unwrap()).iter().take(12) {
                let outputs = forced::run(planned.graph(), plan, &weights, &inputs).unwrap();
                assert_eq!(differences(&outputs, &expected, 1e-4, 0.0), None, "{name} on {mesh}");
            }
        }
    }
}

#[test]
fn norms_and_activations_are_single_ops_again() {
    for (name, norm, activation) in
        [("llama", "rms_norm", "silu"), ("gpt2", "layer_norm", "gelutanh"), ("bert", "layer_norm", "gelu")]
    {
        let (model, inputs, _) = exported(name);
        let ops = op_names(plan_for(&model, on_ranks(1), &inputs).unwrap().graph());
        let count = |wanted: &str| ops.iter().filter(|op| *op == wanted).count();
        assert_eq!([norm, activation, "sqrt", "pow"].map(count), [5, 2, 0, 0], "{name}: {ops:?}");
    }
}

#[test]
fn styles_find_their_modules_and_make_attention_head_parallel() {
    let cases = [
        ("llama", "m.model.layers.*.self_attn.[qkv]_proj", "m.model.layers.*.self_attn.o_proj"),
        ("llama23", "m.model.layers.*.self_attn.[qkv]_proj", "m.model.layers.*.self_attn.o_proj"),
        ("gpt2", "m.transformer.h.*.attn.c_attn", "m.transformer.h.*.attn.c_proj"),
        ("bert", "m.encoder.layer.*.attention.self.[qkv]*", "m.encoder.layer.*.attention.output.dense"),
    ];
    for (name, into_heads, out_of_heads) in cases {
        let ((model, inputs, expected), mut options) = (exported(name), on_ranks(3));
        options.hints.parallelize_module(into_heads, "colwise").parallelize_module(out_of_heads, "rowwise");
        let planned = plan_for(&model, options.clone(), &inputs).unwrap();
        let report = planned.report().unwrap();
        assert!(is_head_parallel(&planned), "{name}\n{report}");
        assert_eq!((report.collectives["all_reduce"], report.collectives["all_to_all"]), (2, 0), "{name}\n{report}");
        // Both exporters store a linear layer's weight as `[in, out]`, under a name of their own.
        assert_eq!(report.placements[&format!("{}.weight", out_of_heads.replace('*', "1"))], ["S0"]);
        let ran = shardwright::run(&model, &options, &inputs).unwrap();
        assert_eq!(differences(&ran.outputs, &expected, 1e-4, 0.0), None, "{name}");
    }
}

#[test]
fn a_tied_table_is_one_weight_that_is_never_transposed() {
    let (model, inputs, _) = exported("gpt2");
    let planned = plan_for(&model, on_ranks(1), &inputs).unwrap();
    let graph = planned.graph();
    let tables = graph.parameters().filter(|&weight| graph.ty(weight).shape(&[]).contains(&50));
    let users: Vec<_> = tables.flat_map(|table| graph.users(table)).map(|(user, _)| graph.node(user).op()).collect();
    assert!(users.len() == 2 && !users.iter().any(|op| matches!(op, Op::Transpose { .. })), "{users:?}");
}

#[test]
fn in_16_bits_the_weights_halve_and_the_outputs_keep_their_type() {
    for (name, dtype, tolerance) in [
        ("llama", DType::F16, 0.02),
        ("llama23", DType::F16, 0.02),
        ("bert", DType::F16, 0.02),
        ("gpt2", DType::Bf16, 0.1),
    ] {
        let ((model, inputs, expected), mut options) = (exported(name), on_ranks(2));
        options.dtype = Some(dtype);
        let ran = shardwright::run(&model, &options, &inputs).unwrap();
        assert_eq!(differences(&ran.outputs, &expected, tolerance, 0.0), None, "{name}");
        assert!(differences(&ran.outputs, &expected, 1e-4, 0.0).is_some(), "{name} ran in f32");
        assert!(ran.plan.parameter_bytes <= ran.plan.parameters * 21 / 10, "{name}");
    }
}

/// At this length the mask and the rotary tables are too large to fold, and are computed by the ranks.
#[test]
fn a_long_sequence_gives_the_same_start() {
    let (model, short, expected) = exported("llama");
    let lengthened = |(name, tensor): (String, shardwright::ir::Tensor)| {
        let row = [&tensor.to_i64()[..7], &[1; 293]].concat();
        (name, shardwright::ir::Tensor::from_i64(&[1, 300], &row).unwrap())
    };
    let ran = shardwright::run(&model, &on_ranks(2), &short.into_iter().map(lengthened).collect()).unwrap();
    let pairs = ran.outputs["y"].to_f32().into_iter().zip(expected["y"].to_f32()).take(7 * 50);
    assert!(pairs.into_iter().all(|(ours, theirs)| (ours - theirs).abs() < 1e-4));
}

#[test]
fn the_default_length_is_the_models_limit() {
    for name in ["gpt2", "bert"] {
        let (model, mut options) = (exported(name).0, on_ranks(1));
        assert!(shardwright::plan(&model, &options).unwrap().report().unwrap().to_string().contains("seq=64,"));
        options.seq = Some(65);
        assert!(shardwright::plan(&model, &options).is_err(), "{name}");
    }
}
