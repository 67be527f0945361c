//! Which family a config belongs to, and whether it asks for anything that the family's graph would leave out.

use serde_json::Value;

use crate::error::{Error, Result, ensure, nearest};
use crate::json::{Fields, brief, number};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
}

const FAMILIES: [(Family, &str); 4] =
    [(Family::Llama, "llama"), (Family::Mistral, "mistral"), (Family::Qwen2, "qwen2"), (Family::Qwen3, "qwen3")];
const SUPPORTED: &str =
    "the supported model types are llama, mistral, qwen2 and qwen3, as dense causal language models";
const EXPERT_COUNTS: [&str; 4] = ["num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"];

/// The keys that we read. A near miss of one is a slip, which would otherwise select its default in silence.
const KEYS: [&str; 25] = [
    "architectures",
    "attention_bias",
    "attention_dropout",
    "eos_token_id",
    "head_dim",
    "hidden_act",
    "hidden_size",
    "intermediate_size",
    "layer_types",
    "max_position_embeddings",
    "max_window_layers",
    "mlp_bias",
    "model_type",
    "num_attention_heads",
    "num_hidden_layers",
    "num_key_value_heads",
    "rms_norm_eps",
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
    "sliding_window",
    "tie_word_embeddings",
    "torch_dtype",
    "use_sliding_window",
    "vocab_size",
];

/// Keys that change what a model computes: the one number that does not, if any, and the feature that they ask for.
const REFUSED: [(&str, Option<f64>, &str); 21] = [
    ("quantization_config", None, "quantized weights"),
    ("quantization", None, "quantized weights"),
    ("compression_config", None, "compressed weights"),
    ("partial_rotary_factor", Some(1.0), "rotating part of each head"),
    ("rotary_pct", Some(1.0), "rotating part of each head"),
    ("rope_interleaved", None, "interleaved rotary pairs"),
    ("rope_traditional", None, "interleaved rotary pairs"),
    ("no_rope_layers", None, "layers without rotary positions"),
    ("per_layer_config", None, "layers with settings of their own"),
    ("attention_chunk_size", None, "chunked attention"),
    ("dual_chunk_attention_config", None, "chunked attention"),
    ("use_bidirectional_attention", None, "bidirectional attention"),
    ("add_cross_attention", None, "cross-attention"),
    ("is_encoder_decoder", None, "an encoder"),
    ("pruned_heads", None, "pruned heads"),
    ("clip_qkv", None, "clipped queries, keys and values"),
    ("attn_logit_softcapping", None, "capped attention scores"),
    ("final_logit_softcapping", None, "capped logits"),
    ("embedding_multiplier", Some(1.0), "a scaled embedding"),
    ("residual_multiplier", Some(1.0), "scaled residuals"),
    ("logits_scaling", Some(1.0), "scaled logits"),
];

impl Family {
    /// The family of a config whose graph we can build faithfully.
    pub(super) fn of(config: &Fields) -> Result<Self> {
        let classes = config.texts("architectures")?.unwrap_or_default();
        let named = config.text("model_type")?.or_else(|| classes.first()?.split("For").next());
        let Some(named) = named else {
            refuse_slips(config)?;
            return Err(Error::bad("it has neither `model_type` nor `architectures`")
                .help("give the config.json that transformers saves with a model"));
        };
        for key in EXPERT_COUNTS {
            if let Some(experts) = config.get(key).filter(|&experts| !is_off(experts)) {
                let cause = format!("`{named}` is a mixture of experts (`{key}` is {})", brief(experts));
                return Err(Error::bad(format!("{cause}, which is not supported")).help(SUPPORTED));
            }
        }
        let Some(&(family, name)) = FAMILIES.iter().find(|(_, name)| name.eq_ignore_ascii_case(named.trim())) else {
            return Err(Error::bad(format!("the architecture `{named}` is not supported")).help(SUPPORTED));
        };
        let expected = format!("{family:?}ForCausalLM");
        ensure!(
            classes.is_empty() || classes.iter().any(|class| class.trim().eq_ignore_ascii_case(&expected)),
            "`architectures` is {}, but a {name} model is supported only as {expected}", classes.join(", ");
            "{SUPPORTED}"
        );
        refuse_features(config)?;
        refuse_slips(config)?;
        Ok(family)
    }
}

fn refuse_features(config: &Fields) -> Result<()> {
    ensure!(
        config.get("auto_map").is_none_or(is_off),
        "`auto_map` says that the model is defined by its own Python code, which cannot be run here";
        "if transformers runs the model correctly without `trust_remote_code`, remove `auto_map` from the config"
    );
    ensure!(config.flag("is_causal")? != Some(false), "`is_causal` is false, but only causal attention is supported");
    for (key, neutral, feature) in REFUSED {
        let harmless = |value| neutral.map_or_else(|| is_off(value), |neutral| number(value) == Some(neutral));
        if let Some(value) = config.get(key).filter(|&value| !harmless(value)) {
            let help = if feature.ends_with("weights") {
                "use the model's bf16, f16 or f32 release"
            } else {
                "use a model without it"
            };
            let cause = format!("`{key}` is {}, but there is no support for {feature}", brief(value));
            return Err(Error::bad(cause).help(help));
        }
    }
    Ok(())
}

/// Other unknown keys pass, as they do in transformers: real configs carry many notes from the tools that wrote them.
fn refuse_slips(config: &Fields) -> Result<()> {
    // Real keys that happen to be close to ours, such as `bos_token_id` to `eos_token_id`.
    let is_real = |key: &str| KEYS.contains(&key) || key.ends_with("_token_id") || key == "use_bias";
    for (key, _) in config.iter().filter(|(key, _)| !is_real(key)) {
        if let Some(meant) = nearest(key, KEYS, 2).filter(|meant| !config.has(meant)) {
            return Err(Error::bad(format!("unknown key `{key}`")).help(format!("did you mean `{meant}`?")));
        }
    }
    Ok(())
}

fn is_off(value: &Value) -> bool {
    match value {
        Value::Object(fields) => fields.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::String(text) => text.eq_ignore_ascii_case("false"),
        _ => *value == false || number(value) == Some(0.0),
    }
}
