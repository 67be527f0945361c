//! Faults with routing that users of other systems reported, on one-layer models whose weights are set by hand.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use shardwright::ir::{DType, Op, Tensor};
use shardwright::{Generator, Model, Options, Planned, plan};
use shardwright_fixtures::open;
use tempfile::TempDir;

use super::newer_families::{ONE, Split, step};

/// It has two tokens and a width of two.
fn model(mut config: Value) -> (Model, TempDir) {
    let sizes = json!({
        "vocab_size": 2, "hidden_size": 2, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2,
        "head_dim": 4, "intermediate_size": 2, "moe_intermediate_size": 2, "rms_norm_eps": 1e-12,
    });
    config.as_object_mut().unwrap().extend(sizes.as_object().unwrap().clone());
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    (open(folder.path().join("config.json").to_str().unwrap()), folder)
}

/// Each token is a unit vector, which reaches the router as it is. Weights that are not given are zero.
fn weights(planned: &Planned, given: &[(&str, Vec<f32>)]) -> BTreeMap<String, Tensor> {
    let graph = planned.graph();
    let weight = |value| {
        let (name, ty) = (graph.node(value).path().to_owned(), graph.ty(value));
        let shape = ty.shape(&[]);
        let elements = match given.iter().find(|(suffix, _)| name.ends_with(suffix)) {
            Some((_, elements)) => elements.clone(),
            None if name.contains("embed_tokens") => vec![1.0, 0.0, 0.0, 1.0],
            None if name.contains("norm") => vec![std::f32::consts::FRAC_1_SQRT_2; 2],
            None => vec![0.0; shape.iter().product()],
        };
        (name, Tensor::from_f32(&shape, &elements).unwrap().cast(ty.dtype()).unwrap())
    };
    graph.values().filter(|&value| *graph.node(value).op() == Op::Parameter).map(weight).collect()
}

/// The balance loss where the first token has the probabilities (0.9, 0.1), and the second (0.1, 0.9).
fn balance_loss(split: Split, rows: &[Vec<i32>]) -> f32 {
    let (model, _folder) = balanced_model();
    let planned = plan(&model, &split.training([rows.len(), rows[0].len()], 1)).unwrap();
    let router = [0.9f32, 0.1, 0.1, 0.9].map(f32::ln).to_vec();
    let mut trainer = planned.trainer(&weights(&planned, &[("mlp.gate.weight", router)])).unwrap();
    // All logits are zero.
    step(&planned, &mut trainer, rows) - 2f32.ln()
}

fn balanced_model() -> (Model, TempDir) {
    model(json!({
        "model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 1,
        "output_router_logits": true, "router_aux_loss_coef": 1.0,
    }))
}

#[test]
fn the_balance_loss_is_that_of_the_whole_batch() {
    for split in [ONE, Split { dp: 2, ..ONE }, Split { dp: 2, ep: Some(2), ..ONE }] {
        let loss = balance_loss(split, &[vec![0, 0], vec![1, 1]]);
        assert!((loss - 1.0).abs() < 1e-5, "{loss} under {split:?}");
    }
    let refusal = plan(&balanced_model().0, &ONE.training([2, 2], 2)).unwrap_err().to_string();
    assert!(refusal.contains("output_router_logits"), "{refusal}");
}

#[test]
fn the_balance_loss_leaves_padding_out() {
    let loss = balance_loss(Split { dp: 2, ..ONE }, &[vec![0, 1, 0, 1], vec![0, 1]]);
    assert!((loss - 1.0).abs() < 1e-5, "{loss}");
}

/// What the MLP gives for the first token, where each expert gives a constant and the shared one gives two terms.
fn mixture(options: &Options, top: usize, [scores, bias, outputs]: [&[f32]; 3], shared: [f32; 2]) -> f32 {
    let (model, _folder) = model(json!({
        "model_type": "glm4_moe", "n_routed_experts": scores.len(), "num_experts_per_tok": top,
        "n_shared_experts": 1, "first_k_dense_replace": 0, "norm_topk_prob": true,
    }));
    let planned = plan(&model, options).unwrap();
    // silu(16) is 16 to the last bit, so each inner unit is 1.
    let (gate, up) = ([16.0, 0.0].repeat(2), [0.0625, 0.0].repeat(2));
    let given = [
        ("mlp.gate.weight", scores.iter().flat_map(|score| [(score / (1.0 - score)).ln(), 0.0]).collect()),
        ("e_score_correction_bias", bias.to_vec()),
        ("mlp.experts.gate_up_proj", [gate.clone(), up.clone()].concat().repeat(scores.len())),
        ("mlp.experts.down_proj", outputs.iter().flat_map(|output| [0.0, 0.0, output / 2.0, output / 2.0]).collect()),
        ("shared_experts.gate_proj.weight", gate),
        ("shared_experts.up_proj.weight", up),
        ("shared_experts.down_proj.weight", vec![0.0, 0.0, shared[0], shared[1]]),
        ("lm_head.weight", vec![1.0, 0.0, 0.0, 1.0]),
    ];
    let mut generator = Generator::new(&planned, &weights(&planned, &given)).unwrap();
    // The residual stream ends as (1, the MLP's result), and the last norm keeps that ratio.
    let logits = generator.prefill(&[vec![0]]).unwrap();
    logits[1] / logits[0]
}

#[test]
fn a_shared_expert_is_added_once() {
    for split in [ONE, Split { tp: 2, ep: Some(1), ..ONE }, Split { tp: 2, ep: Some(2), ..ONE }] {
        // Each gate is a half.
        let sum = mixture(&split.options([1, 1, 1]), 2, [&[0.5; 2], &[0.0; 2], &[2.0, 4.0]], [10.0, 20.0]);
        assert!((sum - 33.0).abs() < 1e-3, "{sum} under {split:?}");
    }
}

#[test]
fn the_bias_chooses_the_experts_and_stays_out_of_their_gates() {
    let sum = mixture(&ONE.options([1, 1, 1]), 2, [&[0.6, 0.5, 0.2], &[0.0, 0.0, 0.5], &[1.0, 2.0, 3.0]], [0.0; 2]);
    assert!((sum - 1.5).abs() < 1e-4, "{sum}");
}

#[test]
fn the_bias_stays_in_f32_under_bf16() {
    let mut options = ONE.options([1, 1, 1]);
    options.dtype = Some(DType::Bf16);
    let chosen = mixture(&options, 1, [&[0.505, 0.5], &[7.0, 7.01], &[0.0, 1.0]], [0.0; 2]);
    assert!((chosen - 1.0).abs() < 0.05, "{chosen}");
}
