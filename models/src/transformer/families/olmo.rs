//! OLMo 2 and OLMoE have one norm over all heads of q, and one over those of k. OLMo 2 has its other norms after each branch.

use super::{Family, USUAL};
use crate::transformer::attention::HeadNorm;

pub(super) const OLMO_2: Family = Family {
    model_type: "olmo2",
    class: "Olmo2ForCausalLM",
    end_token: Some(50279),
    defaults: r#"{"vocab_size": 50304, "rms_norm_eps": 1e-5, "pad_token_id": 1}"#,
    adjust: |_, model| {
        model.heads.norm = HeadNorm::AllHeads;
        model.norms.names = [[None, Some("post_attention_layernorm")], [None, Some("post_feedforward_layernorm")]];
        Ok(())
    },
    ..USUAL
};

pub(super) const OLMOE: Family = Family {
    model_type: "olmoe",
    class: "OlmoeForCausalLM",
    defaults: r#"{
        "vocab_size": 50304, "hidden_size": 2048, "intermediate_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 16,
        "max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "pad_token_id": 1, "num_experts": null, "num_local_experts": null,
        "num_experts_per_tok": 8, "norm_topk_prob": false, "output_router_logits": false, "router_aux_loss_coef": 0.01
    }"#,
    adjust: |config, model| {
        model.heads.norm = HeadNorm::AllHeads;
        model.route(config, ["num_experts", "num_local_experts"], 64, "intermediate_size")?.read_balance(config)
    },
    ..OLMO_2
};
