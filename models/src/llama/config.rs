//! Reads a `config.json`, with the defaults that transformers gives each family.

use shardwright_base::ensure;
use shardwright_ir::Mask;

use super::{Family, Llama};
use crate::config::{
    MAX_HEAD_WIDTH, MAX_LAYERS, MAX_VOCABULARY, MAX_WIDTH, activation, refuse_typos, size, stored_type,
};
use crate::error::{Error, Result};
use crate::json::{Fields, number};
use crate::rotary::{MAX_POSITIONS, Rotary};

const KEYS: [&str; 19] = [
    "attention_bias",
    "attention_dropout",
    "head_dim",
    "hidden_act",
    "hidden_size",
    "intermediate_size",
    "layer_types",
    "max_position_embeddings",
    "max_window_layers",
    "mlp_bias",
    "num_attention_heads",
    "num_hidden_layers",
    "num_key_value_heads",
    "rms_norm_eps",
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
    "sliding_window",
    "use_sliding_window",
];

impl Llama {
    pub(crate) fn new(config: &Fields, family: Family) -> Result<Self> {
        refuse_typos(config, &KEYS)?;
        let (vocabulary, inner, kv_heads, positions) = match family {
            Family::Llama => (32000, 11008, None, 2048),
            Family::Mistral => (32000, 14336, Some(8), 131072),
            Family::Qwen2 | Family::Qwen3 => (151936, 22016, Some(32), 32768),
        };
        let size = |key, default, most| size(config, key, most).map(|size| size.unwrap_or(default));
        let hidden = size("hidden_size", 4096, MAX_WIDTH)?;
        let heads = size("num_attention_heads", 32, MAX_WIDTH)?;
        let kv_heads = nullable(config, "num_key_value_heads", kv_heads, MAX_WIDTH)?.unwrap_or(heads);
        ensure!(
            heads.is_multiple_of(kv_heads),
            "`num_key_value_heads` ({kv_heads}) must divide `num_attention_heads` ({heads})"
        );
        let head_width = head_width(config, family, hidden, heads)?;
        let rotary = Rotary::new(config, head_width, size("max_position_embeddings", positions, MAX_POSITIONS)?)?;
        let [qkv_bias, output_bias, mlp_bias] = biases(config, family)?;
        let vocabulary = size("vocab_size", vocabulary, MAX_VOCABULARY)?;
        Ok(Self {
            family,
            vocabulary,
            max_positions: rotary.max_positions,
            hidden,
            inner: size("intermediate_size", inner, MAX_WIDTH)?,
            heads,
            kv_heads,
            head_width,
            masks: masks(config, family, size("num_hidden_layers", 32, MAX_LAYERS)?, rotary.max_positions)?,
            activation: activation(config, "hidden_act", "silu")?,
            epsilon: config.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32,
            attention_dropout: config.rate("attention_dropout")?.unwrap_or(0.0),
            rotary,
            qkv_bias,
            output_bias,
            mlp_bias,
            tied: config.flag("tie_word_embeddings")?.unwrap_or(false),
            padding_row: padding_row(config, vocabulary),
            stored: stored_type(config)?,
        })
    }

    pub(crate) fn default_end_token(&self) -> Option<u32> {
        matches!(self.family, Family::Llama | Family::Mistral).then_some(2)
    }
}

/// transformers makes `pad_token_id` the embedding's `padding_idx`, where a negative one counts from the end.
fn padding_row(config: &Fields, vocabulary: usize) -> Option<usize> {
    let id = number(config.get("pad_token_id")?)?;
    let row = if id < 0.0 { id + vocabulary as f64 } else { id };
    (0.0..vocabulary as f64).contains(&row).then_some(row as usize)
}

/// A count for which `null` means "none", while leaving it out means the family's default.
fn nullable(config: &Fields, key: &str, default: Option<usize>, most: usize) -> Result<Option<usize>> {
    if config.has(key) { config.count(key, 1, most) } else { Ok(default) }
}

fn head_width(config: &Fields, family: Family, hidden: usize, heads: usize) -> Result<usize> {
    let given = nullable(config, "head_dim", (family == Family::Qwen3).then_some(128), MAX_HEAD_WIDTH)?;
    ensure!(
        given.is_some() || hidden.is_multiple_of(heads),
        "`num_attention_heads` ({heads}) must divide `hidden_size` ({hidden}), unless `head_dim` is given"
    );
    let width = given.unwrap_or(hidden / heads);
    ensure!(
        width.is_multiple_of(2) && width <= MAX_HEAD_WIDTH,
        "a head is {width} wide, but `head_dim` must be even and at most {MAX_HEAD_WIDTH}"
    );
    ensure!(heads <= MAX_WIDTH / width, "{heads} heads of width {width} are over the limit of {MAX_WIDTH} in all");
    Ok(width)
}

/// Whether there are biases on the q, k and v projections, on the output projection, and in the MLP.
fn biases(config: &Fields, family: Family) -> Result<[bool; 3]> {
    let flag = |key, fixed: Option<bool>| -> Result<bool> {
        let value = config.flag(key)?.or(fixed).unwrap_or(false);
        ensure!(
            fixed.is_none_or(|fixed| fixed == value),
            "`{key}` is {value}, which a {family:?} model cannot be";
            "remove `{key}`, or correct `model_type`"
        );
        Ok(value)
    };
    let (attention, mlp) = match family {
        Family::Llama => (None, None),
        Family::Mistral => (Some(false), Some(false)),
        Family::Qwen2 => (Some(true), Some(false)),
        Family::Qwen3 => (None, Some(false)),
    };
    let attention = flag("attention_bias", attention)?;
    Ok([attention, attention && family != Family::Qwen2, flag("mlp_bias", mlp)?])
}

fn masks(config: &Fields, family: Family, layers: usize, max_positions: usize) -> Result<Vec<Mask>> {
    let window = |default| nullable(config, "sliding_window", default, MAX_POSITIONS);
    let (window, first) = match family {
        Family::Llama => {
            ensure!(
                window(None)?.is_none_or(|window| window >= max_positions),
                "`sliding_window` is set, but a Llama model has no window";
                "remove it, or make the model a mistral"
            );
            (None, 0)
        }
        Family::Mistral => (window(Some(4096))?, 0),
        Family::Qwen2 | Family::Qwen3 if config.flag("use_sliding_window")? == Some(true) => {
            (window(Some(4096))?, config.count("max_window_layers", 0, MAX_POSITIONS)?.unwrap_or(28))
        }
        Family::Qwen2 | Family::Qwen3 => (None, 0),
    };
    let Some(kinds) = config.texts("layer_types")? else {
        return Ok((0..layers)
            .map(|layer| window.filter(|_| layer >= first).map_or(Mask::Causal, Mask::Window))
            .collect());
    };
    ensure!(
        kinds.len() == layers,
        "the length of `layer_types` is {}, but `num_hidden_layers` is {layers}",
        kinds.len()
    );
    let mask = |kind| match (kind, window) {
        ("full_attention", _) => Ok(Mask::Causal),
        ("sliding_attention", Some(window)) => Ok(Mask::Window(window)),
        ("sliding_attention", None) => Err(Error::bad("`layer_types` has sliding layers, but the model has no window")
            .help("set `sliding_window`, and for Qwen `use_sliding_window` too")),
        _ => Err(Error::bad(format!("`layer_types` has `{kind}`, which is not supported"))
            .help("the supported layers are full_attention and sliding_attention")),
    };
    kinds.into_iter().map(mask).collect()
}
