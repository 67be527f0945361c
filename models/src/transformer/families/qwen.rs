//! Qwen2 has biases on q, k and v. Qwen3 has a norm on each head of q and k.

use super::{Family, USUAL, Windows};
use crate::config::MAX_LAYERS;
use crate::transformer::attention::HeadNorm;
use crate::transformer::config::needed;

pub(super) const QWEN_2: Family = Family {
    model_type: "qwen2",
    class: "Qwen2ForCausalLM",
    defaults: r#"{
        "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "max_position_embeddings": 32768,
        "sliding_window": 4096
    }"#,
    attention_bias: Some(true),
    windows: Windows::IfSwitchedOn { first: Some("max_window_layers") },
    reads_layer_types: true,
    adjust: |_, model| {
        model.heads.output_bias = false;
        Ok(())
    },
    ..USUAL
};

pub(super) const QWEN_3: Family = Family {
    model_type: "qwen3",
    class: "Qwen3ForCausalLM",
    defaults: r#"{
        "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "max_position_embeddings": 32768,
        "sliding_window": 4096, "head_dim": 128
    }"#,
    attention_bias: None,
    adjust: |_, model| {
        model.heads.norm = HeadNorm::EachHead;
        Ok(())
    },
    ..QWEN_2
};

pub(super) const QWEN_3_MOE: Family = Family {
    model_type: "qwen3_moe",
    class: "Qwen3MoeForCausalLM",
    defaults: r#"{
        "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24, "num_key_value_heads": 4,
        "max_position_embeddings": 32768, "sliding_window": 4096, "num_experts": null, "num_local_experts": null,
        "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": false, "decoder_sparse_step": 1,
        "mlp_only_layers": null, "output_router_logits": false, "router_aux_loss_coef": 0.001
    }"#,
    windows: Windows::IfSwitchedOn { first: None },
    adjust: |config, model| {
        model.heads.norm = HeadNorm::EachHead;
        model
            .route(config, ["num_experts", "num_local_experts"], 128, "moe_intermediate_size")?
            .read_balance(config)?;
        let step = needed(config, "decoder_sparse_step", MAX_LAYERS)?;
        let dense = config.counts("mlp_only_layers")?.unwrap_or_default();
        for (index, layer) in model.layers.iter_mut().enumerate() {
            layer.is_routed = (index + 1).is_multiple_of(step) && !dense.contains(&index);
        }
        Ok(())
    },
    ..USUAL
};
