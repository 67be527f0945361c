//! Losses and gradient norms against PyTorch's.

use serde_json::{Value, json};
use shardwright::ir::{ContextComm, Schedule};
use shardwright::{PipelineDegree, TrainSettings};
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
fn smollm2_matches_transformers_under_zero() {
    smollm2_matches_transformers(|ranks, zero| matches!((ranks, zero), (2, 1) | (4, 3)));
}

#[test]
#[ignore = "needs SmolLM2"]
fn before_a_release_smollm2_matches_transformers_in_every_other_pairing() {
    smollm2_matches_transformers(|ranks, zero| !matches!((ranks, zero), (2, 1) | (4, 3)));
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

#[test]
#[ignore = "needs SmolLM2"]
fn smollm2_matches_transformers_with_its_context_split() {
    smollm2_matches_with_context_split(|degrees, comm| degrees == comm);
}

#[test]
#[ignore = "needs SmolLM2"]
fn before_a_release_smollm2_matches_transformers_with_its_context_split_in_every_other_way() {
    smollm2_matches_with_context_split(|degrees, comm| degrees != comm);
}

/// As dp, cp and tp.
const DEGREES: [[usize; 3]; 7] = [[1, 4, 1], [1, 2, 1], [1, 3, 1], [1, 3, 2], [2, 4, 1], [1, 2, 2], [2, 2, 2]];
const WAYS: [ContextComm; 3] = [ContextComm::Ring, ContextComm::AllGather, ContextComm::AllToAll];

/// `is_tried` gets a position among the degrees, and one among the ways.
fn smollm2_matches_with_context_split(is_tried: fn(usize, usize) -> bool) {
    let reference: Value = serde_json::from_str(include_str!("../../fixtures/smollm2_train.json")).unwrap();
    let job = job("HuggingFaceTB/SmolLM2-135M-Instruct", &reference["ids"]);
    let expected = expected(&reference["steps"]);
    let pairings = (0..DEGREES.len()).flat_map(|degrees| (0..WAYS.len()).map(move |comm| (degrees, comm)));
    for (degrees, comm) in pairings.filter(|&(degrees, comm)| is_tried(degrees, comm)) {
        let [dp, cp, tp] = DEGREES[degrees];
        let mut options = on(&(dp * cp * tp).to_string(), 3, 1);
        (options.dp, options.cp, options.tp, options.cp_comm) = (Some(dp), Some(cp), Some(tp), Some(WAYS[comm]));
        // The second step already shows the first one's update.
        let count = if degrees == 0 { expected.len() } else { 2 };
        let steps = figures(&job.run(&options, &settings(&job, &reference, count)));
        let close = steps.as_flattened().iter().zip(expected.as_flattened()).all(|(a, b)| (a - b).abs() <= 1e-3);
        assert!(
            close && steps.len() == count,
            "{} on dp {dp} x cp {cp} x tp {tp}: {steps:?}, not {expected:?}",
            WAYS[comm]
        );
    }
}

#[test]
#[ignore = "needs SmolLM2"]
fn smollm2_matches_transformers_in_stages() {
    smollm2_matches_in_stages(|degrees, schedule| degrees == schedule);
}

#[test]
#[ignore = "needs SmolLM2"]
fn before_a_release_smollm2_matches_transformers_in_stages_under_every_other_schedule() {
    smollm2_matches_in_stages(|degrees, schedule| degrees != schedule);
}

/// As pp, dp and tp.
const STAGED_DEGREES: [[usize; 3]; 5] = [[3, 1, 1], [2, 1, 2], [2, 2, 1], [4, 1, 1], [2, 1, 1]];
const SCHEDULES: [Schedule; 4] =
    [Schedule::GPipe, Schedule::OneForwardOneBackward, Schedule::Interleaved, Schedule::ZeroBubble];

/// `is_tried` gets a position among the degrees, and one among the schedules.
fn smollm2_matches_in_stages(is_tried: fn(usize, usize) -> bool) {
    let reference: Value = serde_json::from_str(include_str!("../../fixtures/smollm2_train.json")).unwrap();
    let job = job("HuggingFaceTB/SmolLM2-135M-Instruct", &reference["ids"]);
    let expected = expected(&reference["steps"]);
    let pairings =
        (0..STAGED_DEGREES.len()).flat_map(|degrees| (0..SCHEDULES.len()).map(move |schedule| (degrees, schedule)));
    for (degrees, schedule) in pairings.filter(|&(degrees, schedule)| is_tried(degrees, schedule)) {
        let [pp, dp, tp] = STAGED_DEGREES[degrees];
        let mut options = on(&(pp * dp * tp).to_string(), 1, 4 / dp);
        (options.pp, options.dp, options.tp) = (Some(PipelineDegree::Exactly(pp)), Some(dp), Some(tp));
        options.schedule = Some(SCHEDULES[schedule]);
        // The second step already shows the first one's update.
        let steps = figures(&job.run(&options, &settings(&job, &reference, 2)));
        let close = steps.as_flattened().iter().zip(expected.as_flattened()).all(|(a, b)| (a - b).abs() <= 1e-3);
        assert!(close && steps.len() == 2, "{} on pp {pp} x dp {dp} x tp {tp}: {steps:?}", SCHEDULES[schedule]);
    }
}
