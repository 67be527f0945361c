//! Safetensors files, whole and damaged, and their match with a config.

use std::collections::BTreeMap;
use std::fs;

use crate::common::{Scratch, fixture, open};
use serde_json::{Map, Value, json};
use shardwright_ir::{DType, Graph, Tensor, Weights};
use shardwright_models::{DecoderShape, Error};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

type Tensors = BTreeMap<String, Tensor>;

fn graph(scratch: &Scratch) -> Result<Graph, Error> {
    let model = scratch.open()?;
    Ok(model.decoder(&DecoderShape::new(1, 2, 4, DType::F32), Some(&model.checkpoint()?))?.into_graph())
}

fn load(name: &str) -> Tensors {
    let (graph, checkpoint) = (graph(&Scratch::of(name)).unwrap(), open(fixture(name)).unwrap().checkpoint().unwrap());
    let read = |weight| {
        let name = graph.node(weight).path();
        let (dtype, shape) = checkpoint.describe(name).unwrap();
        let mut tensor = Tensor::zeros(dtype, &shape).unwrap();
        checkpoint.read(name, 0, tensor.bytes_mut()).unwrap();
        (name.to_owned(), tensor)
    };
    graph.parameters().map(read).collect()
}

fn file(header: Value, data: &[u8]) -> Vec<u8> {
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

fn save(tensors: &Tensors) -> Vec<u8> {
    let (mut header, mut data) = (Map::new(), Vec::new());
    for (name, tensor) in tensors {
        let (dtype, offsets) =
            (tensor.dtype().to_string().to_uppercase(), [data.len(), data.len() + tensor.bytes().len()]);
        header.insert(name.clone(), json!({"dtype": dtype, "shape": tensor.shape(), "data_offsets": offsets}));
        data.extend(tensor.bytes());
    }
    file(header.into(), &data)
}

/// The graph of the tied fixture after a change to its weights.
fn changed(change: impl FnOnce(&mut Tensors)) -> Result<Graph, Error> {
    let mut tensors = load("llama3");
    change(&mut tensors);
    graph(Scratch::of("llama3").write(SINGLE, save(&tensors)))
}

#[test]
fn gpt2s_weights_load_with_or_without_their_prefix() {
    let prefixed = load("gpt2");
    let strip = |(name, tensor): (&String, &Tensor)| (name.replace("transformer.", ""), tensor.clone());
    let mut bare: Tensors = prefixed.iter().map(strip).collect();
    let scratch = Scratch::of("gpt2");
    let expected = graph(&scratch).unwrap().to_string();
    assert_eq!(graph(scratch.write(SINGLE, save(&bare))).unwrap().to_string(), expected);

    let bias = "transformer.h.1.attn.c_attn.bias";
    bare.insert(bias.to_owned(), prefixed[bias].clone());
    let twice = scratch.refusal(graph(scratch.write(SINGLE, save(&bare))));
    assert!(twice.contains(&format!("has `{bias}` twice")), "{twice}");
}

#[test]
fn reads_give_the_stored_values_from_any_file() {
    // As PyTorch prints them.
    let tensors = load("mistral");
    assert_eq!(tensors[HEAD].to_f32()[..2], [-0.08935547, 0.41015625]);
    assert_eq!(tensors["model.norm.weight"].to_f32()[30..], [1.3203125, 1.1875]);

    let checkpoint = open(fixture("mistral")).unwrap().checkpoint().unwrap();
    std::thread::scope(|scope| {
        for (name, tensor) in &tensors {
            let checkpoint = &checkpoint;
            scope.spawn(move || {
                let (mut out, elements) = ([0; 10], tensor.bytes().len() / 2);
                for start in (0..=elements - 5).rev().step_by(7) {
                    checkpoint.read(name, start, &mut out).unwrap();
                    assert_eq!(out, tensor.bytes()[2 * start..][..10]);
                }
                assert!(checkpoint.read(name, elements - 4, &mut out).is_err());
                assert!(checkpoint.read(name, usize::MAX, &mut out).is_err());
            });
        }
    });
    assert!(checkpoint.describe("absent").is_err());
}

#[test]
fn a_tied_table_is_shared_unless_the_checkpoint_has_two_that_differ() {
    let uses = |change: fn(&mut Tensors)| {
        let graph = changed(change).unwrap();
        [EMBEDDING, HEAD].map(|name| graph.find(name).map_or(0, |weight| graph.users(weight).count()))
    };
    fn copy(tensors: &mut Tensors) -> &mut Tensor {
        let table = tensors[EMBEDDING].clone();
        tensors.entry(HEAD.to_owned()).or_insert(table)
    }
    assert_eq!(uses(|_| {}), [2, 0]);
    assert_eq!(uses(|tensors| _ = copy(tensors)), [2, 0]);
    assert_eq!(uses(|tensors| *copy(tensors) = tensors[EMBEDDING].cast(DType::F32).unwrap()), [2, 0]);
    assert_eq!(uses(|tensors| *copy(tensors).bytes_mut().last_mut().unwrap() ^= 1), [1, 1]);
    let renamed = |tensors: &mut Tensors| {
        copy(tensors);
        tensors.remove(EMBEDDING);
    };
    assert_eq!(uses(renamed), [0, 2]);
}

#[test]
fn the_checkpoint_decides_each_weights_type_and_may_hold_rotary_frequencies() {
    let graph = changed(|tensors| {
        tensors.insert("model.norm.weight".into(), Tensor::zeros(DType::F32, &[48]).unwrap());
        tensors.insert("model.layers.0.self_attn.rotary_emb.inv_freq".into(), Tensor::zeros(DType::F32, &[4]).unwrap());
    });
    let graph = graph.unwrap();
    let held = ["model.norm.weight", EMBEDDING].map(|name| graph.ty(graph.find(name).unwrap()).dtype());
    assert_eq!(held, [DType::F32, DType::Bf16]);
}

#[test]
fn every_mismatch_with_the_config_is_reported_at_once() {
    let scratch = Scratch::of("llama3");
    let config = json!({"tie_word_embeddings": false, "num_hidden_layers": 1, "intermediate_size": 38});
    let mut tensors = load("llama3");
    tensors.insert("model.norm.weight".into(), Tensor::zeros(DType::I32, &[48]).unwrap());
    let mixed = scratch.refusal(graph(scratch.set("config.json", config).write(SINGLE, save(&tensors))));
    let scratch = Scratch::of("llama2");
    let biases = scratch.refusal(graph(scratch.set("config.json", json!({"mlp_bias": false}))));
    insta::assert_snapshot!(format!("{mixed}\n{biases}"));
}

#[test]
fn a_damaged_file_is_refused_when_it_is_opened() {
    let whole = fs::read(fixture("qwen3").join(SINGLE)).unwrap();
    let entry = |dtype, shape: &[u64], a: u64, b: u64| json!({"dtype": dtype, "shape": shape, "data_offsets": [a, b]});
    let files = [
        Vec::new(),
        whole[..100].to_vec(),
        whole[..whole.len() - 1].to_vec(),
        [&whole[..], &[0]].concat(),
        b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n".to_vec(),
        b"<!DOCTYPE html><html>Sign in</html>".to_vec(),
        [&4u64.to_le_bytes()[..], b"{\"a\""].concat(),
        file(json!({"w": entry("F8_E4M3", &[4], 0, 4)}), &[0; 4]),
        file(json!({"w": entry("F32", &[2], 0, 4)}), &[0; 4]),
        file(json!({"w": entry("F32", &[1 << 40, 1 << 40], 0, 0)}), &[]),
        file(json!({"w": entry("F32", &[1], u64::MAX - 4, u64::MAX)}), &[]),
        file(json!({"v": entry("F32", &[2], 0, 8), "w": entry("F32", &[1], 4, 8)}), &[0; 8]),
        file(json!({"w": {"dtype": "F32"}}), &[]),
    ];
    let scratch = Scratch::of("qwen3");
    let refusal = |scratch: &Scratch| scratch.refusal(scratch.open().unwrap().checkpoint());
    let mut refusals = files.map(|bytes| refusal(scratch.write(SINGLE, bytes))).to_vec();
    refusals.push(refusal(scratch.remove(SINGLE)));

    let (scratch, second) = (Scratch::of("mistral"), "model-00002-of-00003.safetensors");
    refusals.push(refusal(scratch.write(second, fs::read(scratch.path("model-00001-of-00003.safetensors")).unwrap())));
    refusals.push(refusal(scratch.remove(second)));
    for map in [json!({"w": "../model.safetensors"}), json!({"w": "/model.safetensors"}), json!({})] {
        refusals.push(refusal(scratch.set(INDEX, json!({"weight_map": map}))));
    }
    insta::assert_snapshot!(refusals.join("\n"));
}

#[test]
fn a_file_cut_after_opening_fails_the_read() {
    let scratch = Scratch::of("qwen3");
    let checkpoint = scratch.open().unwrap().checkpoint().unwrap();
    scratch.write(SINGLE, "");
    let error = checkpoint.read(HEAD, 0, &mut [0; 2]).unwrap_err().to_string();
    assert!(error.contains(HEAD) && error.contains(SINGLE), "{error}");
}
