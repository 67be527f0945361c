//! The loss graph, and the files that go with trained weights.

use crate::common::{FIXTURES, Scratch, fixture, open};
use serde_json::json;
use shardwright_ir::{DType, Demand, Graph, Mesh, Op, Placement};
use shardwright_models::{DecoderShape, Recipe};

fn names(graph: &Graph, op: &Op) -> Vec<String> {
    let nodes = graph.values().map(|value| graph.node(value));
    nodes.filter(|node| node.op() == op).map(|node| node.path().to_owned()).collect()
}

/// The module and rate of everything that drops elements.
fn dropouts(graph: &Graph) -> Vec<(&str, f32)> {
    let rate = |value| match graph.node(value).op() {
        Op::Attention { dropout, .. } if dropout.get() == 0.0 => None,
        Op::Attention { dropout: rate, .. } | Op::Dropout { rate, .. } => Some((graph.node(value).path(), rate.get())),
        _ => None,
    };
    graph.values().filter_map(rate).collect()
}

#[test]
fn a_loss_graph_has_the_decoders_weights_in_the_compute_type() {
    for name in FIXTURES {
        let model = open(fixture(name)).unwrap();
        let checkpoint = model.checkpoint().unwrap();
        let decoder = model.decoder(&DecoderShape::new(4, 9, 9, DType::F32), Some(&checkpoint)).unwrap();
        for dtype in [DType::F32, DType::Bf16, DType::F16] {
            let graph = model.loss_graph(4, 9, dtype, Some(&checkpoint)).unwrap().into_graph();
            assert_eq!(names(&graph, &Op::Parameter), names(decoder.graph(), &Op::Parameter));
            assert!(graph.parameters().all(|weight| graph.ty(weight).dtype() == dtype), "{name} in {dtype}");
            assert_eq!(names(&graph, &Op::Input), ["input_ids", "positions", "labels"]);
            assert!(names(&graph, &Op::State).is_empty());
            assert_eq!(dropouts(&graph).is_empty(), name != "gpt2_bare");
            let ([size], [loss]) = (graph.sizes(), graph.outputs()) else { panic!("{graph}") };
            assert_eq!(
                format!("{} {} {} {}", size.name, size.bound, loss.name, graph.ty(loss.value)),
                "tokens 9 loss f32[]"
            );
        }
    }
}

#[test]
fn dropout_follows_the_config_in_training_alone() {
    let model = Scratch::of("llama3").set("config.json", json!({"attention_dropout": 0.25})).open().unwrap();
    let training = model.loss_graph(2, 5, DType::F32, None).unwrap();
    assert_eq!(dropouts(training.graph()), [("model.layers.0.self_attn", 0.25), ("model.layers.1.self_attn", 0.25)]);
    assert_eq!(dropouts(model.decoder(&DecoderShape::new(2, 5, 5, DType::F32), None).unwrap().graph()), []);
}

#[test]
fn each_of_gpt2s_rates_has_its_places() {
    let rates = json!({"n_layer": 1, "embd_pdrop": 0.5, "attn_pdrop": 0.25});
    let model = Scratch::of("gpt2_bare").set("config.json", rates).open().unwrap();
    let expected = [
        ("transformer.drop", 0.5),
        ("transformer.h.0.attn", 0.25),
        ("transformer.h.0.attn.resid_dropout", 0.1),
        ("transformer.h.0.mlp.dropout", 0.1),
    ];
    assert_eq!(dropouts(model.loss_graph(2, 5, DType::F32, None).unwrap().graph()), expected);
    assert_eq!(dropouts(model.decoder(&DecoderShape::new(2, 5, 5, DType::F32), None).unwrap().graph()), []);
}

#[test]
fn data_parallel_recipes_split_the_batch_through_the_loss() {
    let mesh: Mesh = "dp=2,tp=2".parse().unwrap();
    let split = Demand::Held(mesh.axis("dp").unwrap(), Placement::Split(0));
    let training = open(fixture("llama3")).unwrap().loss_graph(4, 9, DType::F32, None).unwrap();
    for &recipe in Recipe::ALL {
        let pins = training.pins(recipe, &mesh).unwrap();
        let pinned =
            pins.iter().any(|pin| *training.graph().node(pin.value).op() == Op::CrossEntropy && pin.demand == split);
        assert_eq!(pinned, recipe != Recipe::Tp, "{recipe}");
    }
}

#[test]
fn micro_batches_that_cannot_work_are_refused() {
    let model = open("smollm2-135m").unwrap();
    assert!(model.loss_graph(1, 8192, DType::F32, None).is_ok());
    for (batch, tokens, dtype, cause) in [
        (0, 1, DType::F32, "the batch is 0"),
        (1, 0, DType::F32, "at least 1 token"),
        (1, 8193, DType::F32, "8193 tokens is over the model's limit of 8192"),
        (1, 1, DType::I32, "cannot compute in i32"),
    ] {
        let error = model.loss_graph(batch, tokens, dtype, None).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn companion_files_open_as_the_same_model() {
    let all = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"];
    for (spec, count) in
        [(fixture("llama3"), 4), (fixture("llama3/config.json"), 1), ("smollm2-135m".into(), 1), ("gpt2".into(), 1)]
    {
        let (model, folder) = (open(spec).unwrap(), Scratch::empty());
        let files = model.companion_files().unwrap();
        assert_eq!(files.iter().map(|(name, _)| name).collect::<Vec<_>>(), all[..count]);
        for (name, bytes) in files {
            folder.write(&name, bytes);
        }
        let [before, after] = [model, folder.open().unwrap()]
            .map(|model| (model.loss_graph(1, 2, DType::F32, None).unwrap().graph().to_string(), model.end_tokens()));
        assert_eq!(before, after);
    }
}
