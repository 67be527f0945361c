//! How GPT-2's fused projection is split, and the real models against transformers.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use shardwright::ir::{Builder, DType, Layout, Mesh, Tensor};
use shardwright::{Cluster, Generation, Generator, Options, Planned, Recipe, generate, plan, plan_graph, verify};
use shardwright_fixtures::{fixture, likeliest, list, on_cpus, open};

#[track_caller]
fn assert_held(planned: &Planned, module: &str, expected: &str) {
    let (graph, stage) = (planned.graph(), &planned.plan().stages[0]);
    let weight = graph.find(&format!("transformer.h.1.{module}.weight")).unwrap();
    let (ty, found) = (graph.ty(weight), &stage.nodes[weight.index()].result.from);
    let same = *found == Layout::parse(expected, ty, &stage.mesh).unwrap();
    assert!(same, "on {}, {module} is {}, not {expected}", stage.mesh, found.text(ty, &stage.mesh));
}

/// Beside the layers' all-reduces, a split vocabulary takes one for the embedding and one gather of the logits.
fn assert_megatron(planned: &Planned, layers: usize) {
    let report = planned.report().unwrap();
    let mut others = report.collectives.clone();
    let all_reduces = others.remove("all_reduce").unwrap();
    assert!((2 * layers..=2 * layers + 1).contains(&all_reduces), "{report}");
    assert!(others.values().sum::<usize>() <= 1, "{report}");
}

fn hinted(mesh: &str, hints: &[(&str, &str)]) -> Options {
    let mut options = on_cpus(mesh, [2, 6, 2]);
    for &(pattern, style) in hints {
        options.hints.parallelize_module(pattern, style);
    }
    options
}

/// If each of two ranks cut its plain chunk of the fused output 1 to 6 in three, the queries would be 1 and 4.
#[test]
fn a_fused_projection_keeps_its_parts_apart() {
    let mut b = Builder::new();
    let x = b.input("x", DType::F32, [1, 1]).unwrap();
    let fused = b.module("qkv", |b| b.parameter("weight", DType::F32, [1, 6]).and_then(|weight| b.matmul(x, weight)));
    let parts = b.reshape(fused.unwrap(), [1, 3, 2, 1]).unwrap();
    for (index, name) in ["q", "k", "v"].into_iter().enumerate() {
        let part = b.slice(parts, 1, index..index + 1).unwrap();
        b.output(name, part).unwrap();
    }
    let graph = b.finish().unwrap();
    let weight = Tensor::from_f32(&[1, 6], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]).unwrap();
    let (weights, x) =
        (BTreeMap::from([("qkv.weight".to_owned(), weight)]), Tensor::from_f32(&[1, 1], &[1.0]).unwrap());
    for layout in ["(None, tp@3x2x1)", "(None, tp@3x2)", "(None, tp)"] {
        let mut options = Options::default();
        (options.cluster, options.mesh) = (Some(Cluster::cpu(2, 1 << 30).unwrap()), "tp=2".parse().ok());
        options.hints.mark_sharding("qkv.weight", layout).mark_sharding("qkv", layout);
        let mut session = plan_graph(graph.clone(), &[], &[], &options).unwrap().session(&weights).unwrap();
        let parts: Vec<_> = session.run(&[("x", &x)]).unwrap().iter().map(Tensor::to_f32).collect();
        assert_eq!(parts, [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]], "{layout}");
    }
}

#[test]
fn tensor_parallelism_splits_five_heads_as_three_and_two_in_each_part() {
    let mut options = on_cpus("tp=2", [2, 6, 2]);
    options.recipe = Some(Recipe::Tp);
    let planned = plan(&open(&fixture("gpt2")), &options).unwrap();
    let (graph, stage) = (planned.graph(), &planned.plan().stages[0]);
    let weight = graph.find("transformer.h.1.attn.c_attn.weight").unwrap();
    let shard = |rank| stage.nodes[weight.index()].result.from.shard(graph.ty(weight), &stage.mesh, rank);
    assert_eq!(shard(0).ranges(1), [0..24, 40..64, 80..104]);
    assert_eq!(shard(1).ranges(1), [24..40, 64..80, 104..120]);
}

#[test]
fn the_recipes_give_megatrons_plan_whether_or_not_the_heads_divide() {
    // With one token to a replica, no all-reduce can become the two halves of sequence parallelism.
    for ranks in [2, 4, 5, 8] {
        let mut options = on_cpus(&format!("tp={ranks}"), [1, 1, 8]);
        options.recipe = Some(Recipe::Tp);
        let planned = plan(&open("gpt2"), &options).unwrap();
        assert_held(&planned, "attn.c_attn", "(None, tp@3x12x64)");
        assert_megatron(&planned, 12);

        let mut options = on_cpus(&format!("dp=2,tp={ranks}"), [2, 1, 8]);
        options.recipe = Some(Recipe::FsdpTp);
        let planned = plan(&open("gpt2"), &options).unwrap();
        let report = planned.report().unwrap();
        assert_held(&planned, "attn.c_attn", "(dp, tp@3x12x64)");
        assert_eq!((report.collectives["all_reduce"], report.collectives["all_to_all"]), (25, 0), "{report}");
    }
}

#[test]
fn with_long_sequences_and_dropout_the_recipes_still_compute_by_heads() {
    let training = open("gpt2").loss_graph(4, 1024, DType::F32, None).unwrap();
    let graph = training.graph();
    let weight = graph.find("transformer.h.1.attn.c_attn.weight").unwrap();
    let (projection, operand) = graph.users(weight).next().unwrap();
    for (recipe, mesh) in [(Recipe::Tp, "tp=4"), (Recipe::Tp, "tp=5"), (Recipe::FsdpTp, "dp=2,tp=5")] {
        let (mesh, mut options) = (mesh.parse::<Mesh>().unwrap(), Options::default());
        (options.cluster, options.mesh) = (Some(Cluster::cpu(mesh.ranks(), 64 << 30).unwrap()), Some(mesh.clone()));
        let planned = plan_graph(graph.clone(), &[], &training.pins(recipe, &mesh).unwrap(), &options).unwrap();
        let read = planned.plan().stages[0].nodes[projection.index()].operands[operand].to();
        assert_eq!(*read, Layout::parse("(None, tp@3x12x64)", graph.ty(weight), &mesh).unwrap(), "{recipe} on {mesh}");
    }
}

#[test]
fn the_search_finds_megatrons_plan() {
    for ranks in ["tp=2", "tp=3", "tp=4"] {
        let planned = plan(&open("gpt2"), &on_cpus(ranks, [1, 16, 64])).unwrap();
        assert_held(&planned, "attn.c_attn", "(None, tp@3x12x64)");
        assert_megatron(&planned, 12);
    }
}

#[test]
fn styles_follow_a_weights_inputs_and_outputs_and_a_fused_ones_heads() {
    let model = open(&fixture("gpt2"));
    for (mesh, module, style, weight) in [
        ("tp=2", "attn.c_attn", "colwise", "(None, tp@3x5x8)"),
        ("tp=2", "attn.c_attn", "colwise(output=S2)", "(None, tp@3x5x8)"),
        ("tp=2", "attn.c_attn", "colwise_gather_output", "(None, tp@3x5x8)"),
        ("dp=2,tp=2", "attn.c_attn", "colwise", "(None, tp@3x5x8)"),
        ("dp=2,tp=3", "attn.c_attn", "colwise(output=R)", "(None, tp@3x5x8)"),
        ("tp=2", "attn.c_attn", "rowwise", "(tp, None)"),
        ("tp=2", "attn.c_proj", "rowwise", "(tp@5x8, None)"),
        ("tp=2", "mlp.c_fc", "colwise", "(None, tp)"),
    ] {
        let options = hinted(mesh, &[(&format!("...{module}"), style)]);
        assert_held(&plan(&model, &options).unwrap(), module, weight);
        assert!(verify(&model, &options, None).unwrap().matches, "{module}={style} on {mesh}");
    }
    let megatron = [("...c_attn", "colwise"), ("...c_fc", "colwise"), ("...c_proj", "rowwise")];
    assert_megatron(&plan(&model, &hinted("tp=2", &megatron)).unwrap(), 2);
}

#[test]
fn a_plan_from_the_config_alone_runs_on_either_kind_of_checkpoint() {
    for name in ["gpt2", "gpt2_bare"] {
        let mut options = on_cpus("tp=2", [1, 21, 1]);
        options.recipe = Some(Recipe::Tp);
        let mut saved = Options::default();
        saved.plan = Some(plan(&open(&(fixture(name) + "/config.json")), &options).unwrap().to_file());
        let model = open(&fixture(name));
        let mut generator = Generator::new(&plan(&model, &saved).unwrap(), &model.checkpoint().unwrap()).unwrap();
        let expected: Value =
            serde_json::from_slice(&std::fs::read(fixture(name) + "/expected.json").unwrap()).unwrap();
        assert_eq!(likeliest(generator.prefill(&[list(&expected["ids"])]).unwrap()), expected["greedy_ids"][0]);
    }
}

#[test]
fn seeded_weights_verify_at_the_default_tolerance() {
    let mut options = on_cpus("dp=2,tp=3", [2, 9, 2]);
    options.recipe = Some(Recipe::FsdpTp);
    let verified = verify(&open(&(fixture("gpt2") + "/config.json")), &options, None).unwrap();
    assert!(verified.matches, "{}", verified.max_abs_error);
}

#[test]
fn the_recipes_work_with_one_head_and_with_heads_of_one_element() {
    let folder = tempfile::tempdir().unwrap();
    for heads in [1, 2, 6] {
        let path = folder.path().join("config.json");
        let config = json!({"model_type": "gpt2", "n_layer": 1, "n_embd": 6, "n_head": heads, "vocab_size": 11});
        std::fs::write(&path, config.to_string()).unwrap();
        for mesh in ["dp=2,tp=2", "dp=3,tp=3", "dp=1,tp=6"] {
            let mut options = on_cpus(mesh, [3, 4, 2]);
            options.recipe = Some(Recipe::FsdpTp);
            let verified = verify(&open(path.to_str().unwrap()), &options, None);
            assert!(verified.unwrap_or_else(|error| panic!("{heads} heads on {mesh}: {error}")).matches);
        }
    }
}

#[test]
#[ignore = "needs GPT-2 and DistilGPT2"]
fn the_real_models_generate_transformers_tokens_on_three_ranks() {
    for case in serde_json::from_str::<Vec<Value>>(include_str!("../fixtures/gpt2.json")).unwrap() {
        let (model, ids) = (open(case["model"].as_str().unwrap()), list::<u32>(&case["greedy_ids"]));
        for recipe in [None, Some(Recipe::Tp)] {
            let mut options = on_cpus("3", [1, 1, ids.len()]);
            (options.seq, options.recipe) = (None, recipe);
            let generated = generate(&model, &options, &Generation::new(case["prompt"].as_str()), |_, _| {}).unwrap();
            assert_eq!(generated.first.ids, ids, "{} under {recipe:?}", model.name());
            assert_eq!(generated.first.text, case["text"]);
        }
    }
}
