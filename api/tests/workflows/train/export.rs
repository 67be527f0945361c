//! The exported folder is the trained model.

use std::fs;

use serde_json::Value;
use shardwright::ir::{DType, Weights};
use shardwright::{Generation, TrainSettings};
use shardwright_fixtures::{on_cpus, open};

use super::{Job, assert_close, figures, on};

#[test]
fn an_export_has_the_loss_that_the_next_step_would_have_had() {
    let newer =
        ["mixtral", "mixtral_fused", "deepseek_v3", "gpt_oss", "gemma3", "phi3"].map(|name| format!("families/{name}"));
    for model in ["llama3", "qwen3", "gpt2"].into_iter().chain(newer.iter().map(String::as_str)) {
        let (mut job, mut options) = (Job::new(model), on("dp=2,tp=2", 3, 1));
        // A batch is all the data, so each step sees the same.
        options.batch = Some(11);
        let third = figures(&job.run(&options, &job.settings(3))[2..]);
        let mut settings = job.settings(2);
        settings.export = Some(job.path("out/model"));
        job.run(&options, &settings);
        job.model = open(job.path("out/model").to_str().unwrap());
        assert_close(&job.run(&options, &job.settings(1)), &third, 1e-5, model);
    }
}

#[test]
fn an_export_generates_and_is_the_same_from_a_checkpoint_alone() {
    let (job, mut options) = (Job::new("llama3"), on("dp=2", 3, 1));
    options.dtype = Some(DType::Bf16);
    let mut settings = job.settings(2);
    (settings.save, settings.export) = (Some(job.path("saved")), Some(job.path("direct")));
    job.run(&options, &settings);
    let mut later = TrainSettings::new(2);
    (later.resume, later.export) = (settings.save, Some(job.path("later")));
    assert!(job.run(&on("1", 0, 1), &later).is_empty());
    let read = |name: &str| fs::read(job.path(name)).unwrap();
    assert!(read("direct/model.safetensors") == read("later/model.safetensors"));

    let config: Value = serde_json::from_slice(&read("later/config.json")).unwrap();
    assert_eq!([&config["dtype"], &config["torch_dtype"]], ["float32"; 2]);
    let exported = open(job.path("later").to_str().unwrap());
    let weights = exported.checkpoint().unwrap();
    assert_eq!(weights.describe("model.embed_tokens.weight").unwrap(), (DType::F32, vec![307, 48]));
    assert!(weights.describe("lm_head.weight").is_err());
    let mut generation = Generation::new(["the"]);
    (generation.chat, generation.ignore_eos) = (true, true);
    let generated = shardwright::generate(&exported, &on_cpus("2", [1, 64, 3]), &generation, |_, _| {}).unwrap();
    assert_eq!(generated.first.ids.len(), 3);
}

#[test]
fn an_export_replaces_only_an_export_of_the_same_model() {
    let (job, options) = (Job::new("llama3"), on("1", 0, 1));
    let mut settings = job.settings(1);
    settings.export = Some(job.path("out"));
    let weights = || fs::read(job.path("out/model.safetensors")).unwrap();
    // What a killed export leaves.
    fs::create_dir_all(job.path("out/.shardwright-partial")).unwrap();
    job.run(&options, &settings);
    let first = weights();
    settings.steps = 2;
    job.run(&options, &settings);
    let second = weights();
    assert!(first != second && !job.path("out/.shardwright-partial").exists());

    let refusal = Job::new("qwen3").refusal(&options, &settings);
    assert!(refusal.contains("is not from an export of") && weights() == second, "{refusal}");
    fs::copy(super::fixture("llama3/model.safetensors"), job.path("out/model.safetensors")).unwrap();
    assert!(job.refusal(&options, &settings).contains("give --export a new or empty folder"));
}
