//! Reads the keys of a `config.json` that all families share. An absent one has the default that transformers gives the family.

use shardwright_base::ensure;
use shardwright_ir::{AttentionVariant, Mask};

use super::attention::{HeadNorm, Heads};
use super::families::{Family, Windows};
use super::{Layer, Mlp, Norms, Transformer};
use crate::config::{
    MAX_HEAD_WIDTH, MAX_LAYERS, MAX_VOCABULARY, MAX_WIDTH, activation, refuse_features, refuse_typos, size, stored_type,
};
use crate::error::{Error, Result};
use crate::json::{Fields, number};
use crate::rotary::{MAX_POSITIONS, RotaryDefaults};

/// Llama's defaults, which a family's own replace. Those that are `null` only make their keys known.
const DEFAULTS: &str = r#"{
    "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32,
    "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "num_key_value_heads": null, "head_dim": null,
    "attention_bias": null, "attention_dropout": null, "hidden_act": null, "layer_types": null, "max_window_layers": null,
    "mlp_bias": null, "rope_parameters": null, "rope_scaling": null, "rope_theta": null, "sliding_window": null,
    "use_sliding_window": null
}"#;

impl Transformer {
    pub(crate) fn new(given: &Fields, family: &'static Family) -> Result<Self> {
        let own_defaults = Fields::parse(family.defaults.as_bytes())?;
        let own_keys: Vec<&str> = own_defaults.iter().map(|(key, _)| key).collect();
        refuse_features(given, &own_keys, family.was_remote_code.then_some(family.class))?;
        let shared_defaults = Fields::parse(DEFAULTS.as_bytes())?;
        let known: Vec<&str> = shared_defaults.iter().map(|(key, _)| key).chain(own_keys).collect();
        refuse_typos(given, &known)?;
        // A part of each head may be given among the rotary settings too, so its default must not pass for the config's word.
        let defaults = own_defaults.clone().without("partial_rotary_factor").or(&shared_defaults);
        // Unlike any other key, this one takes its default in place of null too.
        let config =
            if given.is_null("rope_parameters") { given.clone().without("rope_parameters") } else { given.clone() };
        let config = &config.or(&defaults);

        let hidden = needed(config, "hidden_size", MAX_WIDTH)?;
        let heads = heads(config, family, hidden)?;
        let max_positions = needed(config, "max_position_embeddings", MAX_POSITIONS)?;
        let share = own_defaults.positive("partial_rotary_factor")?;
        let rotary = (family.rotary)(
            config,
            RotaryDefaults { head_width: heads.width, max_positions, theta: family.theta, share },
        )?;
        let vocabulary = needed(config, "vocab_size", MAX_VOCABULARY)?;
        let masks = masks(config, family, needed(config, "num_hidden_layers", MAX_LAYERS)?, rotary.max_positions)?;
        let epsilon =
            config.positive("rms_norm_eps")?.or(defaults.positive("rms_norm_eps")?).unwrap_or_default() as f32;
        let mut model = Self {
            family,
            vocabulary,
            hidden,
            layers: masks.into_iter().map(|mask| Layer { mask, is_routed: false }).collect(),
            norms: Norms {
                epsilon,
                adds_one: false,
                names: [[Some("input_layernorm"), None], [Some("post_attention_layernorm"), None]],
            },
            heads,
            latent: None,
            rotary,
            sliding_rotary: None,
            mlp: Mlp {
                inner: needed(config, "intermediate_size", MAX_WIDTH)?,
                activation: activation(config, family.activation_key, "silu")?,
                has_bias: bias(config, family, "mlp_bias", family.mlp_bias)?,
                names: ["gate_proj", "up_proj"],
            },
            mixture: None,
            residual_dropout: 0.0,
            scales_embedding: false,
            logit_cap: None,
            tied: config.flag("tie_word_embeddings")?.unwrap_or(false),
            padding_row: padding_row(config, vocabulary),
            has_spare_layers: false,
            stored: stored_type(config)?,
        };
        (family.adjust)(config, &mut model)?;
        Ok(model)
    }

    pub(crate) fn family(&self) -> &'static Family {
        self.family
    }
}

/// A count that is there, if only by its default.
pub(super) fn needed(config: &Fields, key: &str, most: usize) -> Result<usize> {
    size(config, key, most)?.ok_or_else(|| Error::bad(format!("`{key}` is missing")).help("add it to the config"))
}

/// transformers makes `pad_token_id` the embedding's `padding_idx`, where a negative one counts from the end.
fn padding_row(config: &Fields, vocabulary: usize) -> Option<usize> {
    let id = number(config.get("pad_token_id")?)?;
    let row = if id < 0.0 { id + vocabulary as f64 } else { id };
    (0.0..vocabulary as f64).contains(&row).then_some(row as usize)
}

fn heads(config: &Fields, family: &Family, hidden: usize) -> Result<Heads> {
    let count = needed(config, "num_attention_heads", MAX_WIDTH)?;
    let kv_count = config.count("num_key_value_heads", 1, MAX_WIDTH)?.unwrap_or(count);
    ensure!(
        count.is_multiple_of(kv_count),
        "`num_key_value_heads` ({kv_count}) must divide `num_attention_heads` ({count})"
    );
    let given = config.count("head_dim", 1, MAX_HEAD_WIDTH)?;
    ensure!(
        given.is_some() || hidden.is_multiple_of(count),
        "`num_attention_heads` ({count}) must divide `hidden_size` ({hidden}), unless `head_dim` is given"
    );
    let width = given.unwrap_or(hidden / count);
    ensure!(
        width.is_multiple_of(2) && width <= MAX_HEAD_WIDTH,
        "a head is {width} wide, but `head_dim` must be even and at most {MAX_HEAD_WIDTH}"
    );
    ensure!(count <= MAX_WIDTH / width, "{count} heads of width {width} are over the limit of {MAX_WIDTH} in all");
    let has_bias = bias(config, family, "attention_bias", family.attention_bias)?;
    Ok(Heads {
        count,
        kv_count,
        width,
        names: ["q_proj", "k_proj", "v_proj"],
        qkv_bias: has_bias,
        output_bias: has_bias,
        norm: HeadNorm::None,
        scale: (width as f64).sqrt().recip() as f32,
        dropout: config.rate("attention_dropout")?.unwrap_or(0.0),
        variant: AttentionVariant::default(),
    })
}

/// `fixed` is set if the family has the bias, or lacks it, whatever the config says.
fn bias(config: &Fields, family: &Family, key: &str, fixed: Option<bool>) -> Result<bool> {
    let value = config.flag(key)?.or(fixed).unwrap_or(false);
    ensure!(
        fixed.is_none_or(|fixed| fixed == value),
        "`{key}` is {value}, which a {} model cannot be", family.title();
        "remove `{key}`, or correct `model_type`"
    );
    Ok(value)
}

fn masks(config: &Fields, family: &Family, layers: usize, max_positions: usize) -> Result<Vec<Mask>> {
    let mut window = config.count("sliding_window", 1, MAX_POSITIONS);
    if matches!(family.windows, Windows::IfSwitchedOn { .. }) && config.flag("use_sliding_window")? != Some(true) {
        window = Ok(None);
    }
    let mut window = window?;
    let slides: Box<dyn Fn(usize) -> bool> = match family.windows {
        Windows::Never => {
            ensure!(
                window.take().is_none_or(|window| window >= max_positions),
                "`sliding_window` is set, but a {} model has no window", family.title();
                "remove it, or make the model a mistral"
            );
            Box::new(|_| false)
        }
        Windows::IfSwitchedOn { first: Some(key) } if window.is_some() => {
            let first = config.count(key, 0, MAX_POSITIONS)?.unwrap_or(28);
            Box::new(move |layer| layer >= first)
        }
        Windows::Everywhere | Windows::IfSwitchedOn { .. } => Box::new(|_| true),
        Windows::AllButEvery { period, key } => {
            let period = key.map(|key| config.count(key, 1, MAX_LAYERS)).transpose()?.flatten().unwrap_or(period);
            Box::new(move |layer| !(layer + 1).is_multiple_of(period))
        }
    };
    let usual: Vec<Mask> =
        (0..layers).map(|layer| window.filter(|_| slides(layer)).map_or(Mask::Causal, Mask::Window)).collect();
    let Some(kinds) = config.texts("layer_types")? else { return Ok(usual) };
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
    let listed = kinds.into_iter().map(mask).collect::<Result<Vec<_>>>()?;
    ensure!(
        family.reads_layer_types || listed == usual,
        "`layer_types` gives the layers other windows than a {} model has", family.title();
        "remove `layer_types`"
    );
    Ok(listed)
}
