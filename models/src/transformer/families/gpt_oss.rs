//! gpt-oss has a sink for each head, a window in every other layer, and experts with biases and a clamped activation.

use shardwright_ir::Gating;

use super::{Family, USUAL, Windows};

pub(super) const GPT_OSS: Family = Family {
    model_type: "gpt_oss",
    class: "GptOssForCausalLM",
    defaults: r#"{
        "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36, "num_attention_heads": 64,
        "num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "sliding_window": 128,
        "attention_bias": true, "num_local_experts": null, "num_experts": null, "num_experts_per_tok": 4, "swiglu_alpha": null,
        "swiglu_limit": null, "output_router_logits": false, "router_aux_loss_coef": 0.001,
        "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096}
    }"#,
    windows: Windows::AllButEvery { period: 2, key: None },
    reads_layer_types: true,
    theta: 1.5e5,
    adjust: |config, model| {
        model.heads.variant.has_sinks = true;
        let mixture = model.route(config, ["num_local_experts", "num_experts"], 128, "intermediate_size")?;
        mixture.router = "router";
        mixture.has_biases = true;
        // Its softmax over the chosen experts is that over all of them, scaled to add up to 1.
        mixture.normalises = true;
        let alpha = config.positive("swiglu_alpha")?.unwrap_or(1.702) as f32;
        let limit = config.positive("swiglu_limit")?.unwrap_or(7.0) as f32;
        mixture.gating = Gating::Clamped { alpha: alpha.into(), limit: limit.into() };
        mixture.read_balance(config)
    },
    ..USUAL
};
