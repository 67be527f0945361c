//! Which modules and tensors a hint selects, and which value is a module's output.

use serde_json::{Value, json};
use shardwright::ir::{Builder, DType, Unary};
use shardwright::{Model, Progress};

use crate::{held, options, plan};

#[test]
fn hints_select_pytorchs_modules_or_fail_together_with_the_nearest_paths() {
    let reference: Value = serde_json::from_str(include_str!("../../../ir/tests/fixtures/wildcards.json")).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let config = json!({"model_type": "llama", "num_hidden_layers": 12, "hidden_size": 8, "intermediate_size": 8,
        "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 8, "max_position_embeddings": 64});
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let model = Model::open(folder.path().to_str().unwrap(), Progress::default()).unwrap();
    let sorted = |mut paths: Vec<String>| {
        paths.sort();
        paths
    };

    let mut unmatched = options("tp=2", &[]);
    for case in reference["cases"].as_array().unwrap() {
        let pattern = case["pattern"].as_str().unwrap();
        let wanted: Vec<String> = serde_json::from_value(case["matches"].clone()).unwrap();
        if wanted.is_empty() {
            unmatched.hints.parallelize_module(pattern, "colwise");
            continue;
        }
        let planned = |style| shardwright::plan(&model, &options("tp=2", &[&format!("{pattern}={style}")]));
        let selected = planned("replicate").unwrap().report().unwrap().hints.remove(0).matches;
        assert_eq!(sorted(selected), sorted(wanted), "{pattern}");
        assert_eq!(planned("colwise").is_err(), case.get("colwise_error").is_some(), "{pattern}");
    }
    unmatched.hints.parallelize_module("model.layers.*.mlp.up_prj", "colwise");
    insta::assert_snapshot!("unmatched", shardwright::plan(&model, &unmatched).unwrap_err());
}

#[test]
fn a_mark_reaches_the_real_output_of_a_module_and_any_named_tensor() {
    let cases = [
        ("model.layers.1.self_attn", "model.layers.1.self_attn.o_proj", "(None, tp, dp)"),
        ("model.layers.0", "model.layers.0", "(None, (tp, dp), None)"),
        ("model.layers.0.mlp.act_fn", "model.layers.0.mlp.act_fn", "(tp, dp, None)"),
        ("model", "model.norm", "(tp, dp)"),
        ("lm_head", "lm_head", "(None, (tp, dp))"),
        ("logits", "lm_head", "(tp, dp)"),
        ("input_ids", "input_ids", "(tp, dp)"),
        // The head is tied.
        ("lm_head.weight", "model.embed_tokens.weight", "(tp, dp)"),
        ("...1.self_attn.key_cache", "model.layers.1.self_attn.key_cache", "(tp, None, None, None)"),
    ];
    for (pattern, node, spec) in cases {
        assert_eq!(held(&plan("dp=2,tp=2", &[&format!("{pattern}={spec}")]).unwrap(), node), spec, "{pattern}");
    }
}

#[test]
fn a_modules_outputs_are_what_leaves_each_call() {
    let mut b = Builder::new();
    let x = b.input("x", DType::F32, [4]).unwrap();
    let mut call = |x| {
        b.module("outer.inner", |b| {
            let kept = b.unary(Unary::Tanh, x).unwrap();
            b.unary(Unary::Neg, kept).unwrap();
            kept
        })
    };
    let once = call(x);
    let twice = call(once);
    b.output("y", twice).unwrap();
    let modules = b.finish().unwrap().modules();
    let edges: Vec<_> = modules.iter().map(|module| (&*module.path, &module.inputs[..], &module.outputs[..])).collect();
    let whole = (&[x][..], &[twice][..]);
    assert_eq!(
        edges,
        [("", whole.0, whole.1), ("outer", whole.0, whole.1), ("outer.inner", &[x, once], &[once, twice])]
    );
}
