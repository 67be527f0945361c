//! Hinted plans of a real model give transformers' tokens. They need SmolLM2, which is downloaded once.

use std::path::Path;

use serde::Deserialize;
use shardwright::{Generation, Model, Options, Progress, Report, generate};

#[derive(Deserialize)]
struct Reference {
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    prompt: String,
    greedy_ids: Vec<u32>,
}

/// Generates from the four prompts as one batch.
fn check(mut options: Options) -> Report {
    let Reference { cases } = serde_json::from_str(include_str!("../fixtures/hints_smollm2.json")).unwrap();
    let model = Model::open("HuggingFaceTB/SmolLM2-135M-Instruct", Progress::default()).unwrap();
    let mut generation = Generation::new(cases.iter().map(|case| &case.prompt));
    (generation.ignore_eos, options.max_new_tokens) = (true, Some(cases[0].greedy_ids.len()));
    let generated = generate(&model, &options, &generation, |_, _| {}).unwrap();
    assert_eq!(generated.sequences.len(), 4);
    for (sequence, case) in generated.sequences.iter().zip(&cases) {
        assert_eq!(sequence.ids, case.greedy_ids, "{}", case.prompt);
    }
    generated.plan
}

#[test]
#[ignore = "needs SmolLM2"]
fn megatron_hints_give_the_reference_tokens_on_two_and_three_ranks() {
    // Two ranks cannot share three KV groups evenly, and must not tear one.
    for (ranks, file, query) in [(2, "megatron.toml", "(tp@3x192, None)"), (3, "tp_plan.json", "(tp, None)")] {
        let mut options = Options::default();
        options.ranks = Some(ranks);
        options.hints.add_file(&Path::new("tests/fixtures").join(file)).unwrap();
        let plan = check(options);
        assert_eq!(plan.layouts["model.layers.29.self_attn.q_proj.weight"], query);
        assert_eq!((plan.collectives["all_reduce"], plan.collectives["all_gather"]), (2 * 30 + 1, 1));
    }
}

#[test]
#[ignore = "needs SmolLM2"]
fn marked_attention_outputs_give_the_reference_tokens_on_eight_ranks() {
    let mut options = Options::default();
    options.mesh = Some("dp=4,sp=1,tp=2".parse().unwrap());
    options.hints.mark_sharding("model.layers.*.self_attn", "(0, 1, 2)");
    assert_eq!(check(options).hints[0].matches.len(), 30);
}
