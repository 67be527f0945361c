//! Llama, Mistral and Mixtral.

use shardwright_base::ensure;

use super::{Family, USUAL, Windows};

pub(super) const LLAMA: Family =
    Family { model_type: "llama", class: "LlamaForCausalLM", end_token: Some(2), mlp_bias: None, ..USUAL };

pub(super) const MISTRAL: Family = Family {
    model_type: "mistral",
    class: "MistralForCausalLM",
    defaults: r#"{"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}"#,
    attention_bias: Some(false),
    mlp_bias: Some(false),
    windows: Windows::Everywhere,
    reads_layer_types: true,
    ..LLAMA
};

pub(super) const MINISTRAL: Family = Family { model_type: "ministral", class: "MinistralForCausalLM", ..MISTRAL };

pub(super) const MIXTRAL: Family = Family {
    model_type: "mixtral",
    class: "MixtralForCausalLM",
    end_token: Some(2),
    defaults: r#"{
        "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
        "num_local_experts": null, "num_experts": null, "num_experts_per_tok": 2, "output_router_logits": false,
        "router_aux_loss_coef": 0.001, "router_jitter_noise": 0
    }"#,
    attention_bias: Some(false),
    windows: Windows::Everywhere,
    theta: 1e6,
    adjust: |config, model| {
        ensure!(
            config.number("router_jitter_noise")?.is_none_or(|noise| noise == 0.0),
            "`router_jitter_noise` asks for noise in training, which is not supported";
            "set it to 0"
        );
        let mixture = model.route(config, ["num_local_experts", "num_experts"], 8, "intermediate_size")?;
        mixture.normalises = true;
        mixture.published_names = ["block_sparse_moe", "w1", "w3", "w2"];
        mixture.read_balance(config)
    },
    ..USUAL
};
