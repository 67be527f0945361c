//! What the configs of all families share: limits, common fields, and the requests that a graph would leave out.

use serde_json::Value;
use shardwright_base::ensure;
use shardwright_ir::{DType, Unary};

use crate::checkpoint::{INDEX, SINGLE};
use crate::error::{Error, Result, nearest};
use crate::json::{Fields, brief, is_off, number};

// Within these limits a graph stays under the limit on nodes, and a model's bytes fit in 64 bits with room to spare.
pub(crate) const MAX_LAYERS: usize = 1 << 12;
pub(crate) const MAX_WIDTH: usize = 1 << 20;
pub(crate) const MAX_HEAD_WIDTH: usize = 1 << 12;
pub(crate) const MAX_EXPERTS: usize = 1 << 14;
pub(crate) const MAX_VOCABULARY: usize = 1 << 24;

/// The keys that every family reads.
const COMMON_KEYS: [&str; 6] =
    ["architectures", "eos_token_id", "model_type", "tie_word_embeddings", "torch_dtype", "vocab_size"];

/// Keys that change what a model computes: the one number that does not, if any, and the feature that they ask for.
const REFUSED: [(&str, Option<f64>, &str); 20] = [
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

/// A count that may be left out, but not `null`.
pub(crate) fn size(config: &Fields, key: &str, most: usize) -> Result<Option<usize>> {
    ensure!(!config.is_null(key), "`{key}` is null, but must be a whole number");
    config.count(key, 1, most)
}

/// A size that may be given under either of two names.
pub(crate) fn aliased(config: &Fields, [own, common]: [&str; 2], default: usize, most: usize) -> Result<usize> {
    let (first, second) = (size(config, own, most)?, size(config, common, most)?);
    if let (Some(first), Some(second)) = (first, second) {
        ensure!(first == second, "`{own}` is {first}, but its other name, `{common}`, is {second}"; "remove one");
    }
    Ok(first.or(second).unwrap_or(default))
}

pub(crate) fn activation(config: &Fields, key: &str, default: &str) -> Result<Unary> {
    match config.text(key)?.unwrap_or(default).trim().to_lowercase().as_str() {
        "silu" | "swish" => Ok(Unary::Silu),
        "relu" => Ok(Unary::Relu),
        "gelu_pytorch_tanh" | "gelu_new" | "gelu_fast" | "gelu_python_tanh" | "gelu_accurate" => Ok(Unary::GeluTanh),
        "sigmoid" => Ok(Unary::Sigmoid),
        "tanh" => Ok(Unary::Tanh),
        other => Err(Error::bad(format!("`{key}` is `{other}`, which is not supported"))
            .help("the supported activations are silu, relu, gelu_new (the tanh approximation), sigmoid and tanh")),
    }
}

pub(crate) fn stored_type(config: &Fields) -> Result<DType> {
    let key = if config.get("dtype").is_some() { "dtype" } else { "torch_dtype" };
    let text = config.text(key)?.unwrap_or("float32");
    let dtype = text.parse::<DType>().ok().filter(|dtype| dtype.is_float());
    dtype.ok_or_else(|| Error::bad(format!("`{key}` is `{text}`, but must be bfloat16, float16 or float32")))
}

/// `own_keys` are those that the family reads. With `own_class`, an `auto_map` may name that class, which transformers has too.
pub(crate) fn refuse_features(config: &Fields, own_keys: &[&str], own_class: Option<&str>) -> Result<()> {
    let names_own_class = |map: &Value| {
        let named = map["AutoModelForCausalLM"].as_str().and_then(|path| path.rsplit('.').next());
        named.is_some() && named == own_class
    };
    ensure!(
        config.get("auto_map").is_none_or(|map| is_off(map) || names_own_class(map)),
        "`auto_map` says that the model is defined by its own Python code, which cannot be run here";
        "if transformers runs the model correctly without `trust_remote_code`, remove `auto_map` from the config"
    );
    let weights = config.text("transformers_weights")?;
    ensure!(
        weights.is_none_or(|name| [SINGLE, INDEX].contains(&name)),
        "`transformers_weights` names a file of weights other than {SINGLE} and {INDEX}";
        "give that file one of these names, and remove `transformers_weights` from the config"
    );
    ensure!(config.flag("is_causal")? != Some(false), "`is_causal` is false, but only causal attention is supported");
    for (key, neutral, feature) in REFUSED.into_iter().filter(|(key, ..)| !own_keys.contains(key)) {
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

/// A near miss of a key that the family reads is a typo, which would otherwise select its default in silence.
///
/// Other unknown keys pass, as they do in transformers: real configs carry many notes from the tools that wrote them.
pub(crate) fn refuse_typos(config: &Fields, own: &[&str]) -> Result<()> {
    let keys = [own, &COMMON_KEYS].concat();
    // Real keys that happen to be close to ours, such as `bos_token_id` to `eos_token_id`.
    let is_real = |key: &str| keys.contains(&key) || key.ends_with("_token_id") || key == "use_bias";
    for (key, _) in config.iter().filter(|(key, _)| !is_real(key)) {
        if let Some(meant) = nearest(key, &keys, 2).filter(|meant| !config.has(meant)) {
            return Err(Error::bad(format!("unknown key `{key}`")).help(format!("did you mean `{meant}`?")));
        }
    }
    Ok(())
}
