//! Reads a GPT-2 `config.json`, with transformers' defaults.

use shardwright_base::ensure;

use super::Gpt2;
use crate::config::{
    MAX_HEAD_WIDTH, MAX_LAYERS, MAX_VOCABULARY, MAX_WIDTH, activation, aliased, refuse_typos, size, stored_type,
};
use crate::error::Result;
use crate::json::Fields;
use crate::rotary::MAX_POSITIONS;

const KEYS: [&str; 17] = [
    "activation_function",
    "attn_pdrop",
    "embd_pdrop",
    "hidden_size",
    "layer_norm_epsilon",
    "max_position_embeddings",
    "n_embd",
    "n_head",
    "n_inner",
    "n_layer",
    "n_positions",
    "num_attention_heads",
    "num_hidden_layers",
    "reorder_and_upcast_attn",
    "resid_pdrop",
    "scale_attn_by_inverse_layer_idx",
    "scale_attn_weights",
];

impl Gpt2 {
    pub(crate) fn new(config: &Fields) -> Result<Self> {
        refuse_typos(config, &KEYS)?;
        let hidden = aliased(config, ["n_embd", "hidden_size"], 768, MAX_WIDTH)?;
        let heads = aliased(config, ["n_head", "num_attention_heads"], 12, MAX_WIDTH)?;
        ensure!(hidden.is_multiple_of(heads), "`n_head` ({heads}) must divide `n_embd` ({hidden})");
        let head_width = hidden / heads;
        ensure!(
            head_width <= MAX_HEAD_WIDTH,
            "a head is {head_width} wide, but `n_embd` / `n_head` must be at most {MAX_HEAD_WIDTH}"
        );
        let inner = config.count("n_inner", 1, MAX_WIDTH)?.unwrap_or(4 * hidden);
        ensure!(inner <= MAX_WIDTH, "the MLP is {inner} wide, but `n_inner` must be at most {MAX_WIDTH}");
        // Transformers ignores these keys of other families, so they must not be thought to have an effect.
        for (key, actual, source) in [
            ("intermediate_size", inner, "`n_inner`"),
            ("num_key_value_heads", heads, "`n_head`"),
            ("head_dim", head_width, "`n_embd` / `n_head`"),
        ] {
            let given = config.count(key, 1, MAX_WIDTH)?.unwrap_or(actual);
            ensure!(
                given == actual,
                "`{key}` is {given}, but a GPT-2 model takes it from {source}, which is {actual}";
                "remove `{key}`, or correct `model_type`"
            );
        }
        // It asks for attention scores in f32, which they always are.
        config.flag("reorder_and_upcast_attn")?;
        let flag = |key, default| -> Result<bool> {
            ensure!(!config.is_null(key), "`{key}` is null, but must be true or false");
            Ok(config.flag(key)?.unwrap_or(default))
        };
        let rate = |key| -> Result<f32> {
            ensure!(!config.is_null(key), "`{key}` is null, but must be a number"; "write 0 for no dropout");
            Ok(config.rate(key)?.unwrap_or(0.1))
        };
        Ok(Self {
            vocabulary: size(config, "vocab_size", MAX_VOCABULARY)?.unwrap_or(50257),
            max_positions: aliased(config, ["n_positions", "max_position_embeddings"], 1024, MAX_POSITIONS)?,
            layers: aliased(config, ["n_layer", "num_hidden_layers"], 12, MAX_LAYERS)?,
            heads,
            head_width,
            inner,
            activation: activation(config, "activation_function", "gelu_new")?,
            epsilon: config.positive("layer_norm_epsilon")?.unwrap_or(1e-5) as f32,
            scales_by_width: flag("scale_attn_weights", true)?,
            scales_by_depth: flag("scale_attn_by_inverse_layer_idx", false)?,
            embedding_dropout: rate("embd_pdrop")?,
            attention_dropout: rate("attn_pdrop")?,
            residual_dropout: rate("resid_pdrop")?,
            tied: flag("tie_word_embeddings", true)?,
            stored: stored_type(config)?,
        })
    }
}
