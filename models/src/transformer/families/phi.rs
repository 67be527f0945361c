//! Phi-3 and Phi-4 are published with one weight for q, k and v, and one for the gate and up projections. The graph has the parts
//! apart, so that each can be split by its own heads.

use super::{Family, USUAL, Windows};
use crate::error::Result;
use crate::json::Fields;
use crate::rotary::{Rotary, RotaryDefaults};

pub(super) const PHI_3: Family = Family {
    model_type: "phi3",
    class: "Phi3ForCausalLM",
    end_token: Some(32000),
    was_remote_code: true,
    defaults: r#"{
        "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
        "original_max_position_embeddings": 4096, "pad_token_id": 32000, "resid_pdrop": 0, "partial_rotary_factor": 1
    }"#,
    attention_bias: Some(false),
    windows: Windows::Everywhere,
    rotary,
    adjust: |config, model| {
        model.heads.names = ["qkv_proj.q", "qkv_proj.k", "qkv_proj.v"];
        model.mlp.names = ["gate_up_proj.gate", "gate_up_proj.up"];
        model.residual_dropout = config.rate("resid_pdrop")?.unwrap_or(0.0);
        Ok(())
    },
    ..USUAL
};

/// Its first configs call LongRoPE `su` or `yarn`.
fn rotary(config: &Fields, defaults: RotaryDefaults) -> Result<Rotary> {
    let mut config = config.clone();
    for key in ["rope_scaling", "rope_parameters"] {
        let rope = config.object(key)?.unwrap_or_default();
        if matches!(rope.text("rope_type")?.or(rope.text("type")?), Some("su" | "yarn")) {
            config = config.with(key, rope.with("rope_type", "longrope"));
        }
    }
    Rotary::new(&config, defaults)
}
