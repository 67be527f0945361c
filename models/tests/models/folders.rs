//! What else real folders hold: adapters, quantization, and the settings of the tokenizer.

use serde_json::json;
use shardwright_ir::DType;

use crate::common::Scratch;

#[test]
fn an_adapter_is_noted_beside_weights_and_refused_alone() {
    let scratch = Scratch::of("llama3");
    assert!(scratch.open().unwrap().notes().is_empty());
    scratch.write("adapter_config.json", "{}").write("adapter_model.safetensors", "");
    assert!(scratch.open().unwrap().notes()[0].contains("the adapter beside the weights is not applied"));
    let without_weights = scratch.refusal(scratch.remove("model.safetensors").open().unwrap().checkpoint());
    let alone = scratch.refusal(scratch.remove("config.json").open());
    for refusal in [without_weights, alone] {
        assert!(refusal.contains("but only an adapter") && refusal.contains("merge_and_unload"), "{refusal}");
    }
}

#[test]
fn weights_that_a_file_beside_the_config_quantizes_are_not_read() {
    let scratch = Scratch::of("llama3");
    scratch.write("hf_quant_config.json", r#"{"quantization": {"quant_algo": "FP8"}}"#);
    for opened in [scratch.open(), crate::common::open(scratch.path("config.json"))] {
        let refusal = opened.unwrap().checkpoint().err().unwrap().to_string();
        assert!(refusal.contains("hf_quant_config.json"), "{refusal}");
    }
}

#[test]
fn the_pad_token_is_the_padding_row_of_a_llama_alone() {
    let rows = |name: &str, id: i32| {
        let model = Scratch::of(name).set("config.json", json!({ "pad_token_id": id })).open().unwrap();
        let graph = model.loss_graph(1, 2, DType::F32, None).unwrap().into_graph();
        Vec::from_iter(graph.values().filter_map(|value| graph.node(value).padding_row()))
    };
    assert_eq!([rows("llama3", 2), rows("llama3", -1)], [[2], [306]]);
    assert_eq!([rows("llama3", 307), rows("gpt2", 2)], [[0; 0]; 2]);
}

#[test]
fn settings_that_contradict_the_tokenizer_are_noted() {
    let scratch = Scratch::of("llama3");
    let note = |wanted: bool| {
        scratch
            .set("tokenizer_config.json", json!({ "add_prefix_space": wanted }))
            .open()
            .unwrap()
            .tokenizer()
            .unwrap()
            .note()
    };
    assert_eq!(note(false), None);
    assert!(note(true).unwrap().contains("not by `add_prefix_space`"));
}

#[test]
fn an_end_token_that_transformers_would_not_stop_at_is_noted() {
    let scratch = Scratch::of("llama3");
    scratch.set("config.json", json!({"eos_token_id": 3}));
    let notes = |settings: &str| scratch.write("generation_config.json", settings).open().unwrap().generation_notes();
    assert!(notes(r#"{"eos_token_id": 4}"#).unwrap().is_empty());
    assert!(notes("{}").unwrap()[0].contains("names no end token"));
}
