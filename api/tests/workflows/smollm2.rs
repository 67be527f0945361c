//! SmolLM2-135M against transformers. These download the model unless it is cached:
//! `cargo xtask test --test workflows -- --ignored smollm2`.

use serde_json::Value;
use shardwright::{Generation, Generator, Planned, Recipe, generate, plan};
use shardwright_fixtures::{likeliest, list, on_cpus, open};

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const STEPS: usize = 24;

fn cases() -> Vec<Value> {
    list(&serde_json::from_str::<Value>(include_str!("../fixtures/smollm2.json")).unwrap()["cases"])
}

/// Runs all the prompts as one ragged batch, or one by one, and returns the plan.
fn matches_transformers(ranks: &str, recipe: Option<Recipe>, batch: usize) -> Planned {
    let (model, cases) = (open(MODEL), cases());
    let prompt = |case: &Value| list::<u32>(&case["ids"]);
    let mut options = on_cpus(ranks, [batch, cases.iter().map(|case| prompt(case).len()).max().unwrap(), STEPS]);
    options.recipe = recipe;
    let planned = plan(&model, &options).unwrap();
    let mut generator = Generator::new(&planned, &model.checkpoint().unwrap()).unwrap();
    for cases in cases.chunks(batch) {
        let mut logits = generator.prefill(&cases.iter().map(prompt).collect::<Vec<_>>()).unwrap();
        for (case, row) in cases.iter().zip(logits.chunks(model.vocabulary())) {
            for (id, logit) in list::<usize>(&case["top5_ids"]).into_iter().zip(list::<f32>(&case["top5_logits"])) {
                assert!((row[id] - logit).abs() <= 1e-3, "on {ranks}, token {id} has {} and not {logit}", row[id]);
            }
        }
        for step in 0..STEPS {
            let tokens: Vec<u32> = logits.chunks(model.vocabulary()).map(likeliest).collect();
            let expected: Vec<u32> = cases.iter().map(|case| list(&case["greedy_ids"])[step]).collect();
            assert_eq!(tokens, expected, "on {ranks}, at step {step}");
            logits = generator.decode(&tokens).unwrap();
        }
    }
    planned
}

#[test]
#[ignore = "needs SmolLM2"]
fn searched_plans_match_transformers() {
    matches_transformers("3", None, 1);
    matches_transformers("pp=4", None, 1);
    matches_transformers("dp=2,tp=2", None, 3);
}

#[test]
#[ignore = "needs SmolLM2"]
fn before_a_release_searched_plans_match_transformers_on_other_ranks() {
    for ranks in ["1", "4", "5", "8", "dp=2,tp=2"] {
        matches_transformers(ranks, None, 1);
    }
}

#[test]
#[ignore = "needs SmolLM2"]
fn two_ranks_halve_the_weights_and_keep_the_embedding_tied() {
    let report = matches_transformers("2", None, 1).report().unwrap();
    assert_eq!(report.parameters, 134_515_008);
    assert!(report.placements.contains_key("model.embed_tokens.weight"));
    assert!(!report.placements.contains_key("lm_head.weight"));
    assert!(report.parameter_bytes as f64 <= 0.55 * 2.0 * report.parameters as f64, "{report}");
}

#[test]
#[ignore = "needs SmolLM2"]
fn tensor_parallelism_splits_nine_heads_as_six_and_three() {
    let planned = matches_transformers("2", Some(Recipe::Tp), 1);
    let (graph, stage) = (planned.graph(), &planned.plan().stages[0]);
    let weight = graph.find("model.layers.0.self_attn.q_proj.weight").unwrap();
    let rows = |rank| stage.nodes[weight.index()].result.from.shard(graph.ty(weight), &stage.mesh, rank).shape()[0];
    assert_eq!([0, 1].map(rows), [6 * 64, 3 * 64]);
}

#[test]
#[ignore = "needs SmolLM2"]
fn text_becomes_transformers_tokens() {
    let (case, mut options) = (&cases()[1], on_cpus("2", [1, 5, STEPS]));
    options.seq = None;
    let generation = Generation::new(case["prompt"].as_str());
    let generated = generate(&open(MODEL), &options, &generation, |_, _| {}).unwrap();
    assert_eq!(generated.first.ids, list::<u32>(&case["greedy_ids"]));
    assert!(generated.first.text.starts_with(" Paris. Paris is the largest city"), "{}", generated.first.text);
}
