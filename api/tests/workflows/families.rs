//! A tiny model of each family against transformers, on every small mesh and under every recipe.

use serde_json::Value;
use shardwright::ir::{DType, Tensor};
use shardwright::{Generator, Model, Options, Recipe, plan, plan_graph, verify};
use shardwright_fixtures::{fixture, likeliest, list, on_cpus, open};

fn matches_transformers(name: &str, ranks: &str, recipe: Option<Recipe>, weight_share: Option<f64>) {
    let context = format!("{name} on {ranks} under {recipe:?} and {weight_share:?}");
    generates_like_transformers(name, &context, |model, sizes| {
        let mut options = on_cpus(ranks, sizes);
        let whole = || plan(model, &on_cpus("1", sizes)).unwrap().report().unwrap().parameter_bytes;
        (options.recipe, options.param_memory) = (recipe, weight_share.map(|share| (share * whole() as f64) as u64));
        options
    });
}

/// What transformers computed for a fixture.
pub(super) fn expected_of(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(fixture(name) + "/expected.json").unwrap()).unwrap()
}

/// Three sequences start at different points of transformers' text, and each must predict the rest of it.
pub(super) fn generates_like_transformers(name: &str, context: &str, options: impl Fn(&Model, [usize; 3]) -> Options) {
    let expected = expected_of(name);
    let (prompt, logits): (Vec<u32>, Vec<f32>) = (list(&expected["ids"]), list(&expected["logits"]));
    let text = [prompt.clone(), list(&expected["greedy_ids"])].concat();
    let starts = [prompt.len(), prompt.len() - 5, prompt.len() + 1];
    let steps = text.len() - starts[2];

    // The plan has room for a longer prompt and one more sequence than it gets.
    let (model, sizes) = (open(&fixture(name)), [4, starts[2] + 3, steps]);
    let planned = plan(&model, &options(&model, sizes)).unwrap_or_else(|error| panic!("{context}: {error}"));
    let mut generator = Generator::new(&planned, &model.checkpoint().unwrap()).unwrap();
    // What an earlier prompt left in the cache must not show.
    generator.prefill(&vec![vec![5; sizes[1]]; 4]).unwrap();
    for step in 0..=steps {
        let rows = match step {
            0 => generator.prefill(&starts.map(|start| text[..start].to_vec())),
            _ => generator.decode(&starts.map(|start| text[start + step - 1])),
        };
        let rows: Vec<&[f32]> = rows.unwrap().chunks(model.vocabulary()).collect();
        assert_eq!(rows.len(), starts.len());
        for (row, length) in rows.into_iter().zip(starts.map(|start| start + step)) {
            if length == prompt.len() {
                assert!(row.iter().zip(&logits).all(|(a, b)| (a - b).abs() <= 1e-4), "{context}: {row:?}");
            }
            if (prompt.len()..text.len()).contains(&length) {
                assert_eq!(likeliest(row), text[length], "{context}, after {length} tokens");
            }
        }
    }
}

fn matches_transformers_everywhere(name: &str) {
    for (ranks, count) in [("1", 1.0), ("2", 2.0), ("3", 3.0), ("4", 4.0), ("5", 5.0), ("dp=2,tp=2", 4.0)] {
        // A model this small is split only if its weights do not fit.
        for share in [None, Some(1.25 / count)] {
            matches_transformers(name, ranks, None, share);
        }
        for &recipe in Recipe::ALL.iter().filter(|&&recipe| recipe != Recipe::FsdpTp || count == 4.0) {
            matches_transformers(name, ranks, Some(recipe), None);
        }
    }
    matches_transformers(name, "dp=3,tp=2", Some(Recipe::FsdpTp), None);
    matches_transformers(name, "dp=2,tp=4", Some(Recipe::FsdpTp), None);
}

#[test]
fn llama2() {
    matches_transformers_everywhere("llama2");
}

#[test]
fn llama3() {
    matches_transformers_everywhere("llama3");
}

#[test]
fn mistral() {
    matches_transformers_everywhere("mistral");
}

#[test]
fn qwen2() {
    matches_transformers_everywhere("qwen2");
}

#[test]
fn qwen3() {
    matches_transformers_everywhere("qwen3");
}

#[test]
fn gpt2() {
    matches_transformers_everywhere("gpt2");
}

#[test]
fn gpt2_with_bare_names_and_stored_masks() {
    matches_transformers_everywhere("gpt2_bare");
}

#[test]
fn loss_graphs_give_transformers_loss_under_every_recipe() {
    let expected: Value = serde_json::from_slice(&std::fs::read(fixture("training.json")).unwrap()).unwrap();
    let rows: Vec<Vec<i32>> = list(&expected["input_ids"]);
    let (batch, tokens) = (rows.len(), rows[0].len());
    let input = |element: &dyn Fn(&[i32], usize) -> i32| {
        let elements: Vec<i32> = rows.iter().flat_map(|row| (0..tokens).map(|token| element(row, token))).collect();
        Tensor::from_i32(&[batch, tokens], &elements).unwrap()
    };
    let (ids, positions) = (input(&|row, token| row[token]), input(&|_, token| token as i32));
    let labels = input(&|row, token| row.get(token + 1).copied().unwrap_or(-100));
    for (name, steps) in expected["steps"].as_object().unwrap() {
        let model = open(&fixture(name));
        let checkpoint = model.checkpoint().unwrap();
        let training = model.loss_graph(batch, tokens, DType::F32, Some(&checkpoint)).unwrap();
        for &recipe in Recipe::ALL {
            let (ranks, mut options) = (on_cpus("dp=3,tp=2", [1; 3]), Options::default());
            (options.cluster, options.mesh) = (ranks.cluster, ranks.mesh);
            let pins = training.pins(recipe, options.mesh.as_ref().unwrap()).unwrap();
            let planned = plan_graph(training.graph().clone(), &[], &pins, &options).unwrap();
            let mut session = planned.session(&checkpoint).unwrap();
            let outputs = session.run(&[("input_ids", &ids), ("positions", &positions), ("labels", &labels)]).unwrap();
            let mean = f64::from(outputs[0].to_f32()[0]) / (batch * (tokens - 1)) as f64;
            assert!((mean - steps[0]["loss"].as_f64().unwrap()).abs() <= 1e-4, "{name} under {recipe}: {mean}");
        }
    }
}

#[test]
fn sixteen_bit_plans_stay_close_to_one_rank() {
    for (dtype, tolerance) in [(DType::Bf16, 0.25), (DType::F16, 0.03)] {
        let mut options = on_cpus("dp=2,tp=2", [3, 9, 4]);
        (options.dtype, options.recipe) = (Some(dtype), Some(Recipe::FsdpTp));
        let verified = verify(&open(&fixture("qwen3")), &options, Some(tolerance)).unwrap();
        assert!(verified.matches, "{dtype}: {}", verified.max_abs_error);
    }
}
