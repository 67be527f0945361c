//! Losses and gradient norms against PyTorch's.

use serde_json::{Value, json};
use shardwright::TrainSettings;
use shardwright_fixtures::{fixture, list};

use super::{Job, assert_close, figures, on};

fn job(model: &str, rows: &Value) -> Job {
    Job::on(model, list::<Value>(rows).into_iter().map(|ids| json!({ "input_ids": ids })))
}

/// The references leave all but the learning rate at PyTorch's defaults, so they test ours too.
fn settings(job: &Job, reference: &Value, steps: usize) -> TrainSettings {
    let mut settings = job.settings(steps as u64);
    settings.learning_rate = reference["adamw"]["lr"].as_f64().map(|rate| rate as f32);
    settings
}

fn expected(steps: &Value) -> Vec<[f32; 2]> {
    let figure = |step: &Value, field| step[field].as_f64().unwrap() as f32;
    list::<Value>(steps).iter().map(|step| [figure(step, "loss"), figure(step, "grad_norm")]).collect()
}

#[test]
fn tiny_models_match_transformers() {
    let reference: Value = serde_json::from_slice(&std::fs::read(fixture("training.json")).unwrap()).unwrap();
    for model in ["llama3", "qwen3", "gpt2"] {
        let (job, expected) = (job(&fixture(model), &reference["input_ids"]), expected(&reference["steps"][model]));
        for (ranks, zero) in [("1", 0), ("3", 3)] {
            let steps = job.run(&on(ranks, zero, 1), &settings(&job, &reference, expected.len()));
            assert_close(&steps, &expected, 2e-4, &format!("{model} on {ranks}"));
        }
    }
}

#[test]
#[ignore = "needs SmolLM2"]
fn smollm2_matches_transformers_on_each_rank_count_and_at_each_stage() {
    smollm2_matches_transformers(|ranks, zero| ranks == zero + 1);
}

#[test]
#[ignore = "needs SmolLM2"]
fn before_a_release_smollm2_matches_transformers_in_every_other_pairing() {
    smollm2_matches_transformers(|ranks, zero| ranks != zero + 1);
}

fn smollm2_matches_transformers(is_tried: fn(u8, u8) -> bool) {
    let reference: Value = serde_json::from_str(include_str!("../../fixtures/smollm2_train.json")).unwrap();
    let (job, expected) =
        (job("HuggingFaceTB/SmolLM2-135M-Instruct", &reference["ids"]), expected(&reference["steps"]));
    let pairings = (1..=4).flat_map(|ranks| (0..=3).map(move |zero| (ranks, zero)));
    for (ranks, zero) in pairings.filter(|&(ranks, zero)| is_tried(ranks, zero)) {
        // The second step already shows the first one's update. Each rank count and each stage runs them all once.
        let count = if ranks == zero + 1 { expected.len() } else { 2 };
        let steps = figures(&job.run(&on(&ranks.to_string(), zero, 1), &settings(&job, &reference, count)));
        let close = steps.as_flattened().iter().zip(expected.as_flattened()).all(|(a, b)| (a - b).abs() <= 1e-3);
        assert!(close && steps.len() == count, "on {ranks} ranks at ZeRO {zero}: {steps:?}, not {expected:?}");
    }
}
