//! The families. Each is a table of what transformers' config and modules have that Llama's do not.

mod deepseek;
mod gemma;
mod gpt_oss;
mod llama;
mod olmo;
mod phi;
mod qwen;

use super::Transformer;
use crate::error::Result;
use crate::json::Fields;
use crate::rotary::{Rotary, RotaryDefaults};

pub(crate) static FAMILIES: [&Family; 17] = [
    &llama::LLAMA,
    &llama::MISTRAL,
    &llama::MINISTRAL,
    &llama::MIXTRAL,
    &qwen::QWEN_2,
    &qwen::QWEN_3,
    &qwen::QWEN_3_MOE,
    &olmo::OLMO_2,
    &olmo::OLMOE,
    &gemma::GEMMA_2,
    &gemma::GEMMA_3,
    &phi::PHI_3,
    &deepseek::DEEPSEEK_V2,
    &deepseek::DEEPSEEK_V3,
    &deepseek::KIMI_K2,
    &deepseek::GLM_4_MOE,
    &gpt_oss::GPT_OSS,
];

#[derive(Debug)]
pub(crate) struct Family {
    pub(crate) model_type: &'static str,
    /// The class of its causal language model.
    pub(crate) class: &'static str,
    /// The `model_type` of a model that also takes images, and has this one as its `text_config`.
    pub(crate) wrapper: Option<&'static str>,
    /// The end token of a config that does not mention one.
    pub(crate) end_token: Option<u32>,

    /// Whether it was published with code of its own, which its configs still name, before transformers had it.
    pub(super) was_remote_code: bool,
    /// As JSON: its own keys, and those of the shared ones whose defaults differ from Llama's.
    pub(super) defaults: &'static str,
    pub(super) activation_key: &'static str,
    /// Set if it has the bias, or lacks it, whatever the config says.
    pub(super) attention_bias: Option<bool>,
    pub(super) mlp_bias: Option<bool>,
    pub(super) windows: Windows,
    pub(super) reads_layer_types: bool,
    /// The rotary base of a config that gives none.
    pub(super) theta: f64,
    pub(super) rotary: fn(&Fields, RotaryDefaults) -> Result<Rotary>,
    /// Reads its own keys, once the shared ones are read.
    pub(super) adjust: fn(&Fields, &mut Transformer) -> Result<()>,
}

/// The layers that have the `sliding_window`, unless `layer_types` lists them.
#[derive(Clone, Copy, Debug)]
pub(super) enum Windows {
    Never,
    Everywhere,
    /// Only under `use_sliding_window`, and from the layer on that any key gives.
    IfSwitchedOn {
        first: Option<&'static str>,
    },
    /// All but the last of each period, which a key may give.
    AllButEvery {
        period: usize,
        key: Option<&'static str>,
    },
}

/// What a family has unless its table says otherwise.
const USUAL: Family = Family {
    model_type: "",
    class: "",
    wrapper: None,
    end_token: None,
    was_remote_code: false,
    defaults: "{}",
    activation_key: "hidden_act",
    attention_bias: None,
    mlp_bias: Some(false),
    windows: Windows::Never,
    reads_layer_types: false,
    theta: 1e4,
    rotary: Rotary::new,
    adjust: |_, _| Ok(()),
};

impl Family {
    /// Whether a key is one of its own.
    pub(crate) fn reads(&self, key: &str) -> bool {
        Fields::parse(self.defaults.as_bytes()).is_ok_and(|defaults| defaults.has(key))
    }

    /// Its name in an error.
    pub(crate) fn title(&self) -> &'static str {
        self.class.trim_end_matches("ForCausalLM")
    }
}
