//! DeepSeek has latent attention, and after its first layers shared experts beside the routed ones. V3 scores those by a sigmoid.
//! Kimi-K2 is a V3, and GLM-4.5 has V3's experts beside ordinary attention.

use shardwright_base::ensure;

use super::{Family, USUAL};
use crate::config::{MAX_EXPERTS, MAX_HEAD_WIDTH, MAX_LAYERS, MAX_WIDTH};
use crate::error::Result;
use crate::json::{Fields, is_off};
use crate::rotary::{Rotary, RotaryDefaults};
use crate::transformer::Transformer;
use crate::transformer::attention::HeadNorm;
use crate::transformer::config::needed;
use crate::transformer::latent::Latent;
use crate::transformer::mixture::Mixture;

pub(super) const DEEPSEEK_V2: Family = Family {
    model_type: "deepseek_v2",
    class: "DeepseekV2ForCausalLM",
    end_token: Some(2),
    was_remote_code: true,
    defaults: r#"{
        "vocab_size": 102400, "head_dim": 64, "qk_head_dim": null, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64, "v_head_dim": 128, "first_k_dense_replace": 0, "n_routed_experts": null, "num_experts": null,
        "n_shared_experts": 2, "num_experts_per_tok": null, "moe_intermediate_size": 1407, "routed_scaling_factor": 1,
        "topk_method": "greedy", "n_group": null, "topk_group": null, "norm_topk_prob": false
    }"#,
    mlp_bias: None,
    rotary,
    adjust: |config, model| {
        read_latent(config, model, true)?;
        let mixture = route(config, model, "num_experts", 64, "softmax")?;
        ensure!(
            !mixture.normalises,
            "`norm_topk_prob` is true, which DeepSeek-V2's own code honours and transformers does not";
            "set it to false, to get what transformers computes"
        );
        match config.text("topk_method")? {
            Some("group_limited_greedy") => mixture.read_groups(config, 1),
            _ => expect(config, "topk_method", "greedy"),
        }
    },
    ..USUAL
};

pub(super) const DEEPSEEK_V3: Family = Family {
    model_type: "deepseek_v3",
    class: "DeepseekV3ForCausalLM",
    end_token: Some(1),
    defaults: r#"{
        "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61, "num_attention_heads": 128,
        "max_position_embeddings": 4096, "head_dim": 64, "qk_head_dim": null, "q_lora_rank": 1536, "kv_lora_rank": 512,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "rope_interleave": true, "first_k_dense_replace": 3,
        "n_routed_experts": null, "num_local_experts": null, "n_shared_experts": 1, "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048, "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4, "norm_topk_prob": true
    }"#,
    mlp_bias: Some(false),
    adjust: |config, model| {
        read_latent(config, model, config.flag("rope_interleave")?.unwrap_or(false))?;
        route_by_sigmoid(config, model, 256)
    },
    ..DEEPSEEK_V2
};

pub(super) const KIMI_K2: Family = Family { model_type: "kimi_k2", ..DEEPSEEK_V3 };

pub(super) const GLM_4_MOE: Family = Family {
    model_type: "glm4_moe",
    class: "Glm4MoeForCausalLM",
    defaults: r#"{
        "vocab_size": 151552, "intermediate_size": 10944, "num_hidden_layers": 46, "num_attention_heads": 96, "num_key_value_heads": 8,
        "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5, "use_qk_norm": false,
        "first_k_dense_replace": 1, "n_routed_experts": null, "num_local_experts": null, "n_shared_experts": 1,
        "num_experts_per_tok": 8, "moe_intermediate_size": 1408, "routed_scaling_factor": 1, "n_group": 1, "topk_group": 1,
        "norm_topk_prob": true
    }"#,
    adjust: |config, model| {
        model.heads.output_bias = false;
        if config.flag("use_qk_norm")? == Some(true) {
            model.heads.norm = HeadNorm::EachHead;
        }
        route_by_sigmoid(config, model, 128)
    },
    ..USUAL
};

fn rotary(config: &Fields, defaults: RotaryDefaults) -> Result<Rotary> {
    let head_width = needed(config, "qk_rope_head_dim", MAX_HEAD_WIDTH)?;
    ensure!(head_width.is_multiple_of(2), "`qk_rope_head_dim` is {head_width}, but must be even");
    for key in ["rope_scaling", "rope_parameters"] {
        let rope = config.object(key)?.unwrap_or_default();
        let is_yarn = rope.text("rope_type")?.or(rope.text("type")?) == Some("yarn");
        ensure!(is_yarn || rope.get("mscale_all_dim").is_none_or(is_off), "`mscale_all_dim` is supported only under yarn scaling"; "remove it from `{key}`");
    }
    Rotary::new(config, RotaryDefaults { head_width, ..defaults })
}

fn read_latent(config: &Fields, model: &mut Transformer, is_interleaved: bool) -> Result<()> {
    let width = |key: &str| needed(config, key, MAX_HEAD_WIDTH);
    let latent = Latent {
        query_rank: config.count("q_lora_rank", 1, MAX_WIDTH)?,
        rank: width("kv_lora_rank")?,
        plain_width: width("qk_nope_head_dim")?,
        rotary_width: width("qk_rope_head_dim")?,
        value_width: width("v_head_dim")?,
        is_interleaved,
    };
    let heads = &mut model.heads;
    ensure!(
        heads.kv_count == heads.count,
        "under latent attention, `num_key_value_heads` must equal `num_attention_heads`"
    );
    heads.scale = (model.rotary.score_gain / ((latent.plain_width + latent.rotary_width) as f64).sqrt()) as f32;
    model.latent = Some(latent);
    Ok(())
}

fn route_by_sigmoid(config: &Fields, model: &mut Transformer, experts: usize) -> Result<()> {
    expect(config, "topk_method", "noaux_tc")?;
    model.has_spare_layers = true;
    let mixture = route(config, model, "num_local_experts", experts, "sigmoid")?;
    mixture.is_sigmoid = true;
    mixture.read_groups(config, 2)
}

fn route<'m>(
    config: &Fields,
    model: &'m mut Transformer,
    alias: &str,
    experts: usize,
    scoring: &str,
) -> Result<&'m mut Mixture> {
    expect(config, "scoring_func", scoring)?;
    let period = config.count("moe_layer_freq", 1, MAX_LAYERS)?.unwrap_or(1);
    ensure!(
        period == 1,
        "`moe_layer_freq` is {period}, but only a model whose later layers are all routed is supported"
    );
    model.route(config, ["n_routed_experts", alias], experts, "moe_intermediate_size")?;
    let dense = config.count("first_k_dense_replace", 0, MAX_LAYERS)?.unwrap_or(0);
    model.layers.iter_mut().take(dense).for_each(|layer| layer.is_routed = false);
    let mixture = model.mixture.as_mut().expect("it has just been routed");
    mixture.routes_in_f32 = true;
    mixture.scale = config.positive("routed_scaling_factor")?.unwrap_or(1.0) as f32;
    mixture.shared_inner = mixture.inner * config.count("n_shared_experts", 0, MAX_EXPERTS)?.unwrap_or(0);
    Ok(mixture)
}

/// transformers ignores these keys of the first configs, so they must not be thought to have an effect.
fn expect(config: &Fields, key: &str, usual: &str) -> Result<()> {
    let given = config.text(key)?.unwrap_or(usual);
    ensure!(given == usual, "`{key}` is `{given}`, but only `{usual}` is supported in this family"; "correct `{key}` or `model_type`");
    Ok(())
}
