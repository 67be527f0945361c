//! Quantised checkpoints are planned by their storage, and never run.

use std::fs;

use serde_json::{Value, json};
use shardwright::ir::{DType, Op, Precision};
use shardwright::{Cluster, Error, Model, Options, Planned, TrainOptions, plan};
use shardwright_fixtures::{fixture, open};
use shardwright_models::DecoderShape;
use tempfile::TempDir;

/// The elements of a layer's attention and of its MLP, and of all other weights.
const ATTENTION: f64 = 4.0 * 512.0 * 512.0;
const MLP: f64 = 3.0 * 512.0 * 1536.0;
const OTHERS: f64 = 2.0 * 1024.0 * 512.0 + 3.0 * 512.0;

fn on(cluster: &str) -> Options {
    let mut options = Options::default();
    options.cluster = Some(Cluster::preset(cluster).unwrap());
    (options.batch, options.seq, options.max_new_tokens) = (Some(8), Some(1024), Some(8));
    options
}

fn planned(quantization: Value, side_file: Option<Value>, options: &Options) -> Result<Planned, Error> {
    let config = json!({
        "model_type": "llama", "vocab_size": 1024, "hidden_size": 512, "num_hidden_layers": 1, "num_attention_heads": 4,
        "intermediate_size": 1536, "torch_dtype": "bfloat16", "quantization_config": quantization,
    });
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    if let Some(file) = side_file {
        fs::write(folder.path().join("hf_quant_config.json"), file.to_string()).unwrap();
    }
    plan(&Model::open(folder.path().join("config.json").to_str().unwrap(), Default::default())?, options)
}

#[track_caller]
fn assert_bytes(planned: Result<Planned, Error>, [attention, mlp]: [f64; 2]) {
    let bytes = planned.unwrap().report().unwrap().parameter_bytes as f64;
    let wanted = ATTENTION * attention + MLP * mlp + OTHERS * 2.0;
    assert!((bytes - wanted).abs() < 64.0, "{bytes}, not {wanted}");
}

fn in_blocks() -> Value {
    json!({ "quant_method": "fp8", "weight_block_size": [128, 128] })
}

#[test]
fn each_format_has_its_bytes_and_its_exceptions() {
    let int4 = json!({ "weights": { "num_bits": 4, "type": "int", "group_size": 32 }, "targets": ["Linear"] });
    let cases = [
        (in_blocks(), [1.0 + 4.0 / 16384.0; 2]),
        (json!({ "quant_method": "fp8", "ignored_layers": ["model.layers.0.self_attn"] }), [2.0, 1.0]),
        (json!({ "quant_method": "awq", "bits": 4, "modules_to_not_convert": ["mlp"] }), [0.5 + 2.5 / 128.0, 2.0]),
        (json!({ "quant_method": "awq", "w_bit": 4, "q_group_size": 32 }), [0.5 + 2.5 / 32.0; 2]),
        (json!({ "quant_method": "gptq", "bits": 8, "group_size": -1 }), [1.0; 2]),
        (
            json!({ "quant_method": "compressed-tensors", "config_groups": { "a": int4 }, "ignore": ["lm_head", "re:.*self_attn.*"] }),
            [2.0, 0.5 + 2.0 / 32.0],
        ),
    ];
    for (quantization, bytes) in cases {
        assert_bytes(planned(quantization, None, &on("h100:1")), bytes);
    }
    let nvfp4 = json!({ "quantization": { "quant_algo": "NVFP4", "exclude_modules": ["lm_head", "*.mlp*"] } });
    assert_bytes(planned(Value::Null, Some(nvfp4), &on("b200:1")), [0.5 + 1.0 / 16.0, 2.0]);
}

#[test]
fn sparse_weights_are_refused_unless_they_are_stored_dense() {
    let stored_as = |format: &str| {
        let groups = json!({ "a": { "weights": { "num_bits": 8, "type": "float" } } });
        let config = json!({
            "quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["lm_head"],
            "sparsity_config": { "format": format },
        });
        planned(config, None, &on("h100:1"))
    };
    assert_bytes(stored_as("dense"), [1.0; 2]);
    assert!(stored_as("sparse-24-bitmask").unwrap_err().to_string().contains("remove `sparsity_config`"));
}

#[test]
fn flags_suppose_another_storage() {
    let mut options = on("h100:1");
    let cache = |options: &Options| planned(Value::Null, None, options).unwrap().report().unwrap().cache_bytes;
    let wide_cache = cache(&options);
    (options.weight_dtype, options.kv_dtype) = (Some(Precision::Fp8), Some(Precision::Fp8));
    assert_bytes(planned(Value::Null, None, &options), [1.0; 2]);
    assert_eq!(2 * cache(&options), wide_cache);
    options.weight_dtype = Some(Precision::Bf16);
    assert_bytes(planned(in_blocks(), None, &options), [2.0; 2]);
}

#[test]
fn training_has_sixteen_bit_weights() {
    let mut options = on("h100:1");
    (options.max_new_tokens, options.train) = (None, Some(TrainOptions::default()));
    let figures = |quantization| {
        let report = planned(quantization, None, &options).unwrap().report().unwrap();
        (report.parameter_bytes, report.peak_bytes)
    };
    assert_eq!(figures(in_blocks()), figures(Value::Null));
}

#[test]
fn only_a_gpu_with_fp8_gains_its_arithmetic() {
    let gain = |cluster| {
        let mut options = on(cluster);
        options.batch = Some(64);
        let seconds = |quantization| planned(quantization, None, &options).unwrap().report().unwrap().phases[0].seconds;
        seconds(Value::Null) / seconds(in_blocks())
    };
    assert!(gain("h100:1") > 1.03 && gain("a100-80g:1") < 1.01);
    let mut options = on("a100-80g:1");
    options.matmul_dtype = Some(Precision::Fp8);
    assert!(planned(Value::Null, None, &options).unwrap_err().to_string().contains("FP8"));
}

#[test]
fn no_shard_cuts_a_block() {
    let with_tp = |ranks| {
        let mut options = on(&format!("h100:{ranks}"));
        options.tp = Some(ranks);
        planned(in_blocks(), None, &options)
    };
    let refusal = with_tp(5).unwrap_err().to_string();
    assert!(refusal.contains("blocks of 128 x 128, and tp=5 would cut those"), "{refusal}");
    for ranks in [2, 3, 4] {
        let planned = with_tp(ranks).unwrap();
        let (graph, stage) = (planned.graph(), &planned.plan().stages[0]);
        let mut split = 0;
        for value in graph.values().filter(|&value| *graph.node(value).op() == Op::Parameter) {
            let (ty, layout) = (graph.ty(value), stage.nodes[value.index()].result.to());
            if ty.quantization().is_some() {
                let shape = layout.local_shape(ty, &[]);
                assert!(shape.iter().all(|length| length % 128 == 0), "{shape:?} on {ranks} ranks");
                split += usize::from(shape != ty.shape(&[]));
            }
        }
        assert!(split > 0);
    }
}

#[test]
fn running_one_is_refused_by_name() {
    let mut options = on("h100:1");
    options.cluster = Some(Cluster::cpu(1, 1 << 30).unwrap());
    let planned = planned(in_blocks(), None, &options).unwrap();
    let refusal = planned.session(&std::collections::BTreeMap::new()).err().unwrap().to_string();
    assert!(refusal.contains("fp8"), "{refusal}");
}

/// The quantised weights of a tiny model, without their layers' prefixes.
fn quantized_weights(family: &str, targets: &str, ignored: &str) -> Vec<String> {
    let mut config: Value =
        serde_json::from_slice(&fs::read(fixture(&format!("families/{family}/config.json"))).unwrap()).unwrap();
    let group = json!({ "weights": { "num_bits": 8, "type": "int" }, "targets": [targets] });
    config["quantization_config"] = json!({ "quant_method": "compressed-tensors", "config_groups": { "a": group }, "ignore": ["lm_head", ignored] });
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let model = open(folder.path().to_str().unwrap());
    let graph = model.decoder(&DecoderShape::new(1, 2, 2, DType::Bf16), None).unwrap().into_graph();
    let weights = graph.parameters().filter(|&weight| graph.ty(weight).quantization().is_some());
    weights.filter_map(|weight| Some(graph.node(weight).path().strip_prefix("model.layers.0.")?.to_owned())).collect()
}

#[test]
fn lists_go_by_the_names_that_are_published() {
    assert_eq!(
        quantized_weights("mixtral", "re:.*block_sparse_moe.*w[123]$", "re:.*w2$"),
        ["mlp.experts.gate_up_proj"]
    );
    assert_eq!(quantized_weights("qwen3_moe", "re:.*mlp.*", "re:.*down_proj$"), ["mlp.experts.gate_up_proj"]);
    assert_eq!(quantized_weights("phi3", "re:.*(qkv|o)_proj$", "re:.*qkv_proj$"), ["self_attn.o_proj.weight"]);
    assert_eq!(quantized_weights("phi3", "re:.*gate_up_proj$", "re:.*gate$").len(), 2);
    assert_eq!(
        quantized_weights("gemma3", "re:language_model.*o_proj$", "re:vision_tower.*"),
        ["self_attn.o_proj.weight"]
    );
}

#[test]
fn a_flag_quantises_the_weights_of_a_checkpoint_that_has_only_an_fp8_cache() {
    let mut options = on("h100:1");
    options.weight_dtype = Some(Precision::Int8);
    let cache_alone =
        json!({ "quant_method": "compressed-tensors", "kv_cache_scheme": { "num_bits": 8, "type": "float" } });
    assert_bytes(planned(cache_alone, None, &options), [1.0; 2]);
}
