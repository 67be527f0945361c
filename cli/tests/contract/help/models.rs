//! Models: their names, configs, weights and inputs.

use serde_json::{Value, json};

use crate::Folder;

const GENERATE: &str = "generate llama3 --ranks 1 --prompt a --max-new-tokens 1";
const CONFIG: &str = "llama3/config.json";

#[test]
fn on_names() {
    let folder = Folder::with_onnx();
    for file in ["two/a.onnx", "two/b.onnx"] {
        folder.write(file, folder.read("bert.onnx"));
    }
    folder.follow_flags(
        "plan --ranks 1 --seq 8",
        &[
            ["smolm2-135m", "did you mean smollm2-135m", "smollm2-135m"],
            ["llama3/model.safetensors", "give a model folder", "llama3"],
            ["two", "as in two/a.onnx", "two/a.onnx"],
        ],
    );
    folder.follow_flags(
        "generate --ranks 1 --prompt a --max-new-tokens 1",
        &[["llama3/config.json", "a model's folder", "llama3"], ["org/name", "give a model folder", "llama3"]],
    );
}

/// The config with these keys set, or removed where they are null.
fn changed(config: &Value, changes: &Value) -> String {
    let mut fields = config.as_object().unwrap().clone();
    fields.extend(changes.as_object().unwrap().clone());
    fields.retain(|_, value| !value.is_null());
    Value::from(fields).to_string()
}

#[test]
fn on_configs() {
    let folder = Folder::new();
    let config: Value = serde_json::from_slice(&folder.read(CONFIG)).unwrap();
    let mistral = json!({"sliding_window": 4, "model_type": "mistral", "architectures": ["MistralForCausalLM"]});
    for (wrong, advice, right) in [
        (json!({"auto_map": {"AutoModel": "own.Model"}}), "remove `auto_map`", json!({})),
        (json!({"transformers_weights": "own.safetensors"}), "remove `transformers_weights`", json!({})),
        (json!({"quantization_config": {"quant_method": "awq"}}), "bf16, f16 or f32 release", json!({})),
        (json!({"hidden_size": null, "hiden_size": 48}), "did you mean `hidden_size`", json!({})),
        (json!({"hidden_act": "mish"}), "are silu, relu", json!({"hidden_act": "relu"})),
        (json!({"sliding_window": 4}), "make the model a mistral", mistral),
        (json!({"rope_theta": 5.0}), "put all rotary settings in `rope_parameters`", json!({})),
        (json!({"model_type": null, "architectures": null}), "the config.json that transformers saves", json!({})),
        (json!({"intermediate_size": 40}), "the config.json that was saved with these weights", json!({})),
    ] {
        folder.follow_texts(GENERATE, CONFIG, &[[&changed(&config, &wrong), advice, &changed(&config, &right)]]);
    }
    let quantization = "llama3/hf_quant_config.json";
    folder.write(quantization, r#"{"quantization": {"quant_algo": "FP8"}}"#);
    folder.follow(GENERATE, "bf16, f16 or f32 release", || folder.rename(quantization, "aside"));

    let mut qwen: Value = serde_json::from_slice(&folder.read("qwen3/config.json")).unwrap();
    qwen["layer_types"][0] = json!("sliding_attention");
    let windowless = changed(&qwen, &json!({"use_sliding_window": false}));
    let windowed = changed(&qwen, &json!({"use_sliding_window": true, "sliding_window": 4}));
    let advice = "set `sliding_window`, and for Qwen `use_sliding_window` too";
    folder.follow_texts("plan qwen3 --ranks 1 --seq 8", "qwen3/config.json", &[[&windowless, advice, &windowed]]);
}

#[test]
fn on_files_that_are_damaged_or_missing() {
    let folder = Folder::with_onnx();
    for (line, file, advice) in [
        (GENERATE, "llama3/model.safetensors", "download or copy it again"),
        (GENERATE, "llama3/tokenizer.json", "download or copy it again"),
        ("plan bert.onnx --ranks 1", "bert.onnx", "download or export it again"),
    ] {
        let whole = folder.read(file);
        let inside_a_character = whole.iter().rposition(|&byte| byte >= 0xc0).unwrap() + 1;
        for length in [10, inside_a_character.min(whole.len() - 1)] {
            folder.write(file, &whole[..length]);
            folder.follow(line, advice, || folder.write(file, &whole));
        }
    }
    folder.rename(CONFIG, "aside");
    folder.follow(GENERATE, "the format that transformers saves", || folder.rename("aside", CONFIG));
    folder.write("llama3/tokenizer_config.json", "{}");
    folder.follow_flags(GENERATE, &[["--chat", "give a plain prompt", ""]]);
}

#[test]
fn on_the_flags_of_an_onnx_file() {
    let folder = Folder::with_onnx();
    folder.follow_flags(
        "plan bert.onnx --mesh tp=2",
        &[
            ["--dim length=4", "use a name above", "--dim seq=4"],
            ["--dim seq=4 --dim seq=5", "drop one", "--dim seq=4"],
            ["--dim seq=4 --seq 5", "drop --dim", "--seq 5"],
            ["--recipe tp", "drop --recipe", ""],
        ],
    );
    folder.follow_flags("plan bert.onnx --ranks 2 --batch 2", &[["--recipe tp", "use ddp or fsdp", "--recipe fsdp"]]);
}

#[test]
fn on_inputs() {
    let folder = Folder::with_onnx();
    let mask = ("attention_mask", &[1, 1][..]);
    folder.write_inputs("right", &[("input_ids", &[3, 4]), mask]);
    folder.write_inputs("misnamed", &[("inputs_ids", &[3, 4]), mask]);
    folder.write_inputs("uneven", &[("input_ids", &[3, 4, 5]), mask]);
    folder.follow_flags(
        "run bert.onnx --ranks 1 -o out --input",
        &[["misnamed", "`input_ids`", "right"], ["uneven", "make them agree", "right"]],
    );
    folder.follow_flags("run bert.onnx --ranks 1 --input right -o", &[["right", "give --output another file", "out"]]);
    folder.advises("generate bert.onnx --prompt a", "use `run`");

    folder.write_inputs("ids", &[("input_ids", &[3, 4])]);
    folder.write_inputs("foreign", &[("input_ids", &[3, 4000])]);
    folder.follow_flags("run llama3 --ranks 1 -o out --input", &[["foreign", "the model's own tokenizer", "ids"]]);
}
