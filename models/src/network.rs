//! Which family a config belongs to.

use shardwright_base::ensure;

use crate::config::{is_off, refuse_features, refuse_typos};
use crate::error::{Error, Result};
use crate::gpt2::{self, Gpt2};
use crate::json::{Fields, brief};
use crate::llama::{self, Family, Llama};
use crate::sequence::Task;
use crate::{Checkpoint, Decoder};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Llama(Family),
    Gpt2,
}

/// Each `model_type`, with the class of its causal language model.
const KINDS: [(Kind, &str, &str); 6] = [
    (Kind::Llama(Family::Llama), "llama", "LlamaForCausalLM"),
    (Kind::Llama(Family::Mistral), "mistral", "MistralForCausalLM"),
    (Kind::Llama(Family::Mistral), "ministral", "MinistralForCausalLM"),
    (Kind::Llama(Family::Qwen2), "qwen2", "Qwen2ForCausalLM"),
    (Kind::Llama(Family::Qwen3), "qwen3", "Qwen3ForCausalLM"),
    (Kind::Gpt2, "gpt2", "GPT2LMHeadModel"),
];
const SUPPORTED: &str =
    "the supported model types are llama, mistral, ministral, qwen2, qwen3 and gpt2, as dense causal language models";
const EXPERT_COUNTS: [&str; 4] = ["num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"];

/// A checked config whose graph we can build faithfully.
#[derive(Clone, Debug)]
pub(crate) enum Network {
    Llama(Llama),
    Gpt2(Gpt2),
}

impl Network {
    pub(crate) fn new(config: &Fields) -> Result<Self> {
        let (kind, _) = identify(config)?;
        refuse_features(config)?;
        match kind {
            Kind::Llama(family) => Llama::new(config, family).map(Self::Llama),
            Kind::Gpt2 => Gpt2::new(config).map(Self::Gpt2),
        }
    }

    pub(crate) fn vocabulary(&self) -> usize {
        let (Self::Llama(Llama { vocabulary, .. }) | Self::Gpt2(Gpt2 { vocabulary, .. })) = self;
        *vocabulary
    }

    pub(crate) fn max_positions(&self) -> usize {
        let (Self::Llama(Llama { max_positions, .. }) | Self::Gpt2(Gpt2 { max_positions, .. })) = self;
        *max_positions
    }

    /// What the config asks for and does not get, in transformers either.
    pub(crate) fn notes(&self) -> &[String] {
        match self {
            Self::Llama(llama) => &llama.rotary.notes,
            Self::Gpt2(_) => &[],
        }
    }

    /// The end token of a config that does not mention one.
    pub(crate) fn default_end_token(&self) -> Option<u32> {
        match self {
            Self::Llama(llama) => llama.default_end_token(),
            Self::Gpt2(_) => Some(gpt2::END_TOKEN),
        }
    }

    /// The graph's name for a stored tensor, or none if it is a buffer that the graph computes for itself.
    pub(crate) fn weight_name(&self, stored: &str) -> Option<String> {
        match self {
            Self::Llama(_) => llama::weight_name(stored),
            Self::Gpt2(_) => gpt2::weight_name(stored),
        }
    }

    pub(crate) fn graph(&self, task: Task<'_>, checkpoint: Option<&Checkpoint>) -> Result<Decoder> {
        match self {
            Self::Llama(llama) => llama.graph(task, checkpoint),
            Self::Gpt2(gpt2) => gpt2.graph(task, checkpoint),
        }
    }
}

/// The config's `model_type` as transformers spells it, even if it gives only `architectures`.
pub(crate) fn model_type(config: &Fields) -> Result<&'static str> {
    identify(config).map(|(_, name)| name)
}

fn identify(config: &Fields) -> Result<(Kind, &'static str)> {
    let classes = config.texts("architectures")?.unwrap_or_default();
    let named = config.text("model_type")?.or_else(|| classes.first()?.split("For").next());
    let Some(named) = named else {
        refuse_typos(config, &[])?;
        return Err(Error::bad("it has neither `model_type` nor `architectures`")
            .help("give the config.json that transformers saves with a model"));
    };
    for key in EXPERT_COUNTS {
        if let Some(experts) = config.get(key).filter(|&experts| !is_off(experts)) {
            let cause = format!("`{named}` is a mixture of experts (`{key}` is {})", brief(experts));
            return Err(Error::bad(format!("{cause}, which is not supported")).help(SUPPORTED));
        }
    }
    let same = |typed: &str, known: &str| typed.trim().eq_ignore_ascii_case(known);
    let Some(&(kind, name, class)) = KINDS.iter().find(|(_, name, class)| same(named, name) || same(named, class))
    else {
        return Err(Error::bad(format!("the architecture `{named}` is not supported")).help(SUPPORTED));
    };
    // transformers changes a Mistral with `layer_types` into a Ministral, and may keep the class. It also loads the weights
    // of a model that was saved without its head, if that is tied.
    let is_causal_or_bare = |given: &str| {
        let mut same_kind = KINDS.iter().filter(|(other, ..)| *other == kind).map(|(.., class)| *class);
        same_kind.any(|class| same(given, class) || same(given, &bare_class(class)))
    };
    ensure!(
        classes.is_empty() || classes.iter().any(|given| is_causal_or_bare(given)),
        "`architectures` is {}, but a {name} model is supported only as {class}", classes.join(", ");
        "{SUPPORTED}"
    );
    Ok((kind, name))
}

/// The class of a language model without its head.
fn bare_class(class: &str) -> String {
    class.replace("ForCausalLM", "Model").replace("LMHeadModel", "Model")
}
