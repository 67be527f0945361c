//! Names of models, and configs as people and tools write them.

use crate::common::{Scratch, fixture, open};
use serde_json::{Value, json};
use shardwright_ir::{DType, Graph, Op};
use shardwright_models::{DecoderShape, Error, Model};

fn from_text(text: impl AsRef<[u8]>) -> Result<Model, String> {
    let scratch = Scratch::empty();
    let opened = open(scratch.write("mine.json", text).path("mine.json"));
    opened.map_err(|error| scratch.refusal::<()>(Err(error)))
}

fn with(family: &str, mut fields: Value) -> Result<Model, String> {
    fields["model_type"] = family.into();
    from_text(fields.to_string())
}

fn graph(model: &Model) -> Graph {
    model.decoder(&DecoderShape::new(1, 2, 4, DType::F32), None).unwrap().into_graph()
}

fn windows(family: &str, mut fields: Value) -> Vec<usize> {
    fields["num_hidden_layers"] = 3.into();
    let graph = graph(&with(family, fields).unwrap());
    let window = |value| match graph.node(value).op() {
        Op::Attention { window, .. } => Some(window.unwrap_or(0)),
        _ => None,
    };
    graph.values().filter_map(window).collect()
}

#[test]
fn absent_fields_take_each_familys_defaults() {
    // The counts are those of transformers, for a config with nothing but `model_type`.
    let expected: [(_, usize, _, &[u32]); 5] = [
        ("llama", 6_738_415_616, 2048, &[2]),
        ("mistral", 7_241_732_096, 131_072, &[2]),
        ("qwen2", 12_049_846_272, 32_768, &[]),
        ("qwen3", 12_049_461_248, 32_768, &[]),
        ("gpt2", 124_439_808, 1024, &[50256]),
    ];
    for (family, parameters, positions, end) in expected {
        let model = with(family, json!({})).unwrap();
        let graph = graph(&model);
        assert_eq!(graph.parameters().map(|weight| graph.ty(weight).elements()).sum::<usize>(), parameters);
        assert_eq!((model.max_positions(), &model.end_tokens().unwrap()[..]), (positions, end));
    }
}

#[test]
fn windows_follow_each_familys_rules() {
    let kinds = ["sliding_attention", "full_attention", "sliding_attention"];
    assert_eq!(windows("mistral", json!({})), [4096; 3]);
    assert_eq!(windows("mistral", json!({"sliding_window": null})), [0; 3]);
    assert_eq!(windows("mistral", json!({"sliding_window": 5, "layer_types": kinds})), [5, 0, 5]);
    assert_eq!(windows("llama", json!({"sliding_window": 2048})), [0; 3]);
    for qwen in ["qwen2", "qwen3"] {
        assert_eq!(windows(qwen, json!({"sliding_window": 5, "max_window_layers": 0})), [0; 3]);
        assert_eq!(windows(qwen, json!({"use_sliding_window": true})), [0; 3]);
        assert_eq!(windows(qwen, json!({"use_sliding_window": true, "max_window_layers": 2})), [0, 0, 4096]);
        assert_eq!(windows(qwen, json!({"use_sliding_window": true, "layer_types": kinds})), [4096, 0, 4096]);
    }
}

#[test]
fn only_yarn_extends_the_limit_on_positions() {
    let limit = |kind| {
        let scaling = json!({"type": kind, "factor": 4.0, "original_max_position_embeddings": 32768});
        with("qwen2", json!({"rope_scaling": scaling})).unwrap().max_positions()
    };
    assert_eq!(["yarn", "linear", "dynamic"].map(limit), [131_072, 32_768, 32_768]);
}

#[test]
fn spellings_with_one_meaning_are_read_alike() {
    let plain = "{\n\"model_type\": \"llama\",\n\"hidden_size\": 640,\n\"tie_word_embeddings\": true\n}";
    let utf16 = |bytes: fn(u16) -> [u8; 2]| format!("\u{feff}{plain}").encode_utf16().flat_map(bytes).collect();
    let spellings: [Vec<u8>; 9] = [
        format!("\u{feff}{}", plain.replace('\n', "\r\n")).into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        plain.replace("640", "640.0").into(),
        plain.replace("640", "\"640\"").into(),
        plain.replace("640", "640, \"hidden_size\": 640").into(),
        plain.replace("true", "\"True\"").into(),
        plain
            .replace("true", "1, \"hidden_act\": \"SiLU\", \"rope_interleaved\": false, \"unsloth_fixed\": true")
            .into(),
        plain.replace("\"model_type\": \"llama\"", "\"architectures\": [\"LLaMAForCausalLM\"]").into(),
    ];
    let expected = graph(&from_text(plain).unwrap()).to_string();
    for spelling in spellings {
        assert!(graph(&from_text(&spelling).unwrap()).to_string() == expected, "{}", spelling.escape_ascii());
    }
}

#[test]
fn what_would_be_misread_is_refused_by_name() {
    let llama = |fields| with("llama", fields);
    let refused = [
        with("falcon", json!({})),
        with("llama4", json!({})),
        with("glm4_moe", json!({"head_dim": 128, "partial_rotary_factor": null})),
        with("deepseek_v3", json!({"rope_scaling": {"type": "linear", "factor": 2, "mscale_all_dim": 1}})),
        with("mixtral", json!({"num_local_experts": 2, "num_experts_per_tok": 3})),
        with("deepseek_v3", json!({"n_group": 7})),
        with("deepseek_v3", json!({"scoring_func": "softmax"})),
        with("qwen3_moe", json!({"num_experts": 8, "num_local_experts": 16})),
        with("qwen3", json!({"num_experts": 128})),
        with("mistral", json!({"attention_bias": true})),
        with("qwen2", json!({"num_hidden_layers": 1, "layer_types": ["sliding_attention"]})),
        with("qwen2", json!({"num_hidden_layers": 1, "layer_types": ["linear_attention"]})),
        with("qwen2", json!({"layer_types": ["full_attention"]})),
        llama(json!({"architectures": ["LlamaForSequenceClassification"]})),
        llama(json!({"auto_map": {"AutoModel": "mine.Model"}})),
        llama(json!({"quantization_config": {"quant_method": "bitsandbytes"}})),
        llama(json!({"quantization_config": {"quant_method": "gptq", "bits": 3}})),
        llama(json!({"quantization_config": {"quant_method": "fp8", "weight_block_size": [0, 128]}})),
        llama(json!({"quantization_config": {"quant_method": "fp8", "ignored_layers": ["re:("]}})),
        llama(json!({"partial_rotary_factor": 0.5})),
        llama(json!({"rope_interleaved": true})),
        llama(json!({"is_causal": false})),
        llama(json!({"hidden_act": "gelu"})),
        llama(json!({"sliding_window": 128})),
        llama(json!({"torch_dtype": "int8"})),
        llama(json!({"hiden_size": 64})),
        llama(json!({"rope_scaling": {"type": "longrope"}})),
        llama(json!({"rope_scaling": {"type": "linear"}})),
        llama(json!({"rope_scaling": {"type": "yarn", "factor": 2, "beta_fats": 3}})),
        llama(json!({"rope_parameters": {"partial_rotary_factor": 0.25}})),
        llama(json!({"rope_parameters": {"rope_theta": 100}, "rope_theta": 200})),
        llama(json!({"num_key_value_heads": 5})),
        llama(json!({"hidden_size": 100})),
        llama(json!({"head_dim": 7})),
        llama(json!({"hidden_size": null})),
        llama(json!({"hidden_size": 64.5})),
        llama(json!({"vocab_size": "32.000"})),
        llama(json!({"vocab_size": -1})),
        llama(json!({"num_attention_heads": 0})),
        llama(json!({"num_hidden_layers": u64::MAX})),
        llama(json!({"num_attention_heads": 1 << 20, "head_dim": 4096})),
        llama(json!({"rms_norm_eps": 1e300})),
        llama(json!({"tie_word_embeddings": "no"})),
        from_text("{\"model_type\": \"llama\",\n \"hidden_size\": 64,\n \"hidden_size\": 128\n}"),
        from_text("{\n // mine\n}"),
        from_text("{\"dim\": 4096}"),
        from_text("[]"),
        from_text(""),
        from_text(b"{\"a\": \"\xe9\"}"),
    ];
    let texts = refused.map(|opened| opened.unwrap_err().replace("MODEL/mine.json: ", ""));
    insta::assert_snapshot!(texts.join("\n"));
}

#[test]
fn a_gpt2_config_that_would_be_misread_is_refused_by_name() {
    let refused = [
        json!({"architectures": ["GPT2DoubleHeadsModel"]}),
        json!({"activation_function": "gelu"}),
        json!({"add_cross_attention": true}),
        json!({"pruned_heads": {"0": [1]}}),
        json!({"n_embd": 768, "hidden_size": 1536}),
        json!({"n_head": 7}),
        json!({"n_heads": 6}),
        json!({"n_layer": null}),
        json!({"n_inner": 0}),
        json!({"n_embd": 1 << 20, "n_head": 1}),
        json!({"n_embd": 1 << 20, "n_head": 1 << 10}),
        json!({"intermediate_size": 1000}),
        json!({"num_key_value_heads": 4}),
        json!({"attn_pdrop": 1}),
        json!({"resid_pdrop": -0.1}),
        json!({"embd_pdrop": null}),
        json!({"layer_norm_epsilon": 0}),
        json!({"scale_attn_weights": null}),
        json!({"reorder_and_upcast_attn": "maybe"}),
    ];
    let texts = refused.map(|fields| with("gpt2", fields).unwrap_err().replace("MODEL/mine.json: ", ""));
    insta::assert_snapshot!(texts.join("\n"));
}

#[test]
fn gpt2s_sizes_have_two_names() {
    let own = json!({"n_embd": 8192, "n_head": 64, "n_layer": 80, "n_positions": 65536, "n_ctx": 1024});
    let common = json!({"hidden_size": 8192, "num_attention_heads": 64, "num_hidden_layers": 80,
        "max_position_embeddings": 65536, "architectures": ["GPT2LMHeadModel"]});
    let (own, common) = (with("gpt2", own).unwrap(), from_text(common.to_string()).unwrap());
    let [own, common] = [own, common].map(|model| model.loss_graph(8, 65536, DType::Bf16, None).unwrap().into_graph());
    assert!(own.to_string() == common.to_string());
    assert_eq!(own.ty(own.find("transformer.h.79.attn.c_attn.weight").unwrap()).to_string(), "bf16[8192, 3x64x128]");
}

#[test]
fn the_largest_model_within_the_limits_builds() {
    let (wide, layers) = (1 << 20, 4096);
    let sizes = json!({"hidden_size": wide, "intermediate_size": wide, "num_attention_heads": wide / 128,
        "num_key_value_heads": wide / 128, "vocab_size": 1 << 24, "num_hidden_layers": layers, "attention_bias": true});
    let graph = graph(&with("qwen3", sizes).unwrap());
    let bytes = graph.parameters().try_fold(0usize, |sum, weight| sum.checked_add(16 * graph.ty(weight).elements()));
    assert!(bytes.unwrap() > 1 << 58);
}

#[test]
fn a_typo_in_a_name_gets_a_suggestion_and_no_download() {
    // Tests run in the crate's folder.
    let names = [
        "llama3.1-8b",
        "gpt-2",
        "opt",
        " ",
        "tests/fixture",
        "./tests/fixtures/qwen4",
        "tests/fixtures/qwen3/confg.json",
        "absent/config.json",
        "tests/fixtures",
        "tests/fixtures/qwen3/model.safetensors",
        "https://huggingface.co/org/name/tree/main",
        "org/name@../x",
    ];
    let refusal = |name| match open(name) {
        Err(Error::BadInput(error)) => error.to_string(),
        other => panic!("{name}: {other:?}"),
    };
    insta::assert_snapshot!(names.map(refusal).join("\n"));
}

#[test]
fn only_a_model_with_weights_has_files() {
    let bare = open(fixture("llama3").join("config.json")).unwrap();
    assert!(!bare.has_files());
    assert!(bare.checkpoint().unwrap_err().to_string().contains("has no weights"));
    assert!(bare.tokenizer().unwrap_err().to_string().contains("has no tokenizer"));

    let scratch = Scratch::of("llama3");
    assert!(scratch.open().unwrap().has_files());
    assert!(!scratch.remove("model.safetensors").open().unwrap().has_files());
    assert!(scratch.write("pytorch_model.bin", "").open().unwrap().has_files());
}

#[test]
fn end_tokens_come_from_the_generation_config_first() {
    let (scratch, file) = (Scratch::of("llama3"), "generation_config.json");
    let end = |scratch: &Scratch| scratch.open().unwrap().end_tokens();
    assert_eq!(end(scratch.set(file, json!({"eos_token_id": 7}))).unwrap(), [7]);
    assert_eq!(end(scratch.set(file, json!({"eos_token_id": null}))).unwrap(), [1, 2]);
    assert!(scratch.refusal(end(scratch.set(file, json!({"eos_token_id": ["</s>"]})))).contains("`eos_token_id`"));
    assert_eq!(end(scratch.remove(file)).unwrap(), [1, 2]);
}

#[test]
fn other_spellings_of_a_family_give_the_graph_that_transformers_builds() {
    let ops = |model_type, fields| {
        let graph = with(model_type, fields).unwrap().loss_graph(1, 8, DType::F32, None).unwrap().into_graph();
        Vec::from_iter(graph.values().map(|value| graph.node(value).op().clone()))
    };
    assert!(ops("gpt_oss", json!({"rope_parameters": null})) == ops("gpt_oss", json!({})));
    assert!(ops("gemma3", json!({"text_config": {"final_logit_softcapping": 3}})) == ops("gemma3", json!({})));
    let factors = vec![2; 48];
    let phi = |kind| json!({"rope_parameters": {"rope_type": kind, "short_factor": factors, "long_factor": factors}});
    assert!(ops("phi3", phi("yarn")) == ops("phi3", phi("longrope")));
}
