//! Gemma has four norms in a layer, which multiply by `1 + weight`, and a scaled embedding. Gemma 2 caps attention's scores. Gemma 3
//! has a norm on each head of q and k, and another rotary base in its sliding layers.

use super::{Family, USUAL, Windows};
use crate::error::{Error, Result};
use crate::json::Fields;
use crate::rotary::{Rotary, RotaryDefaults};
use crate::transformer::Transformer;
use crate::transformer::attention::HeadNorm;

pub(super) const GEMMA_2: Family = Family {
    model_type: "gemma2",
    class: "Gemma2ForCausalLM",
    end_token: Some(1),
    defaults: r#"{
        "vocab_size": 256000, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
        "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 8192, "pad_token_id": 0, "tie_word_embeddings": true,
        "hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256, "sliding_window": 4096,
        "final_logit_softcapping": 30, "attn_logit_softcapping": 50
    }"#,
    activation_key: "hidden_activation",
    windows: Windows::AllButEvery { period: 2, key: None },
    reads_layer_types: true,
    adjust: |config, model| {
        model.heads.variant.cap = config.positive("attn_logit_softcapping")?.map(|cap| (cap as f32).into());
        adjust(config, model)
    },
    ..USUAL
};

pub(super) const GEMMA_3: Family = Family {
    model_type: "gemma3_text",
    class: "Gemma3ForCausalLM",
    wrapper: Some("gemma3"),
    defaults: r#"{
        "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
        "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072, "pad_token_id": 0, "tie_word_embeddings": true,
        "hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256, "sliding_window": 4096,
        "final_logit_softcapping": null, "sliding_window_pattern": null, "_sliding_window_pattern": null, "rope_local_base_freq": null
    }"#,
    windows: Windows::AllButEvery { period: 6, key: Some("sliding_window_pattern") },
    theta: 1e6,
    rotary: |config, defaults| Rotary::new(&for_layers(config, "full_attention")?, defaults),
    adjust: |config, model| {
        model.heads.norm = HeadNorm::EachHead;
        let theta = config.positive("rope_local_base_freq")?.unwrap_or(1e4);
        let defaults = RotaryDefaults {
            head_width: model.heads.width,
            max_positions: model.rotary.max_positions,
            theta,
            share: None,
        };
        let sliding = for_layers(config, "sliding_attention")?.without("rope_scaling").without("rope_theta");
        model.sliding_rotary = Some(Rotary::new(&sliding, defaults)?);
        adjust(config, model)
    },
    ..GEMMA_2
};

fn adjust(config: &Fields, model: &mut Transformer) -> Result<()> {
    model.norms.adds_one = true;
    model.norms.names = [
        [Some("input_layernorm"), Some("post_attention_layernorm")],
        [Some("pre_feedforward_layernorm"), Some("post_feedforward_layernorm")],
    ];
    model.scales_embedding = true;
    model.logit_cap = config.positive("final_logit_softcapping")?.map(|cap| cap as f32);
    let unset = |key: &str| Error::bad(format!("`{key}` is null")).help("remove it, for its default");
    let scalar = config.positive("query_pre_attn_scalar")?.ok_or_else(|| unset("query_pre_attn_scalar"))?;
    model.heads.scale = scalar.sqrt().recip() as f32;
    config.get("hidden_activation").map(drop).ok_or_else(|| unset("hidden_activation"))
}

/// The config, with the `rope_parameters` of one kind of layer.
fn for_layers(config: &Fields, kind: &str) -> Result<Fields> {
    let by_kind = config.object("rope_parameters")?.unwrap_or_default();
    if let Some((key, _)) = by_kind.iter().find(|(key, _)| !key.ends_with("_attention")) {
        return Err(Error::bad(format!(
            "`rope_parameters` has `{key}`, but Gemma 3 has settings for each kind of layer"
        ))
        .help("put them under `full_attention` and `sliding_attention`"));
    }
    Ok(config.clone().with("rope_parameters", by_kind.get(kind).cloned().unwrap_or_default()))
}
