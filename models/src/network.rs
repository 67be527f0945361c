//! Which family a config belongs to.

use shardwright_base::ensure;
use shardwright_ir::Architecture;

use crate::checkpoint::Regrouping;
use crate::config::{refuse_features, refuse_typos};
use crate::error::{Error, Result};
use crate::gpt2::{self, Gpt2};
use crate::json::{Fields, brief, is_off};
use crate::net::Types;
use crate::sequence::Task;
use crate::storage::Storage;
use crate::transformer::{FAMILIES, Family, Transformer};
use crate::{Checkpoint, Decoder};

const GPT_2: [&str; 2] = ["gpt2", "GPT2LMHeadModel"];
const EXPERT_COUNTS: [&str; 4] = ["num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"];
/// What the model around a `text_config` settles for it.
const OUTER_KEYS: [&str; 5] = ["dtype", "torch_dtype", "eos_token_id", "quantization_config", "tie_word_embeddings"];
/// The starts of well-known `model_type`s that are not supported, and what each would need.
const NEEDS: [(&str, &str); 5] = [
    ("llama4", "attention in chunks, and layers without rotary positions"),
    ("qwen3_5", "linear attention"),
    ("qwen3_next", "linear attention"),
    ("glm_moe_dsa", "sparse attention, with an indexer that picks the keys"),
    ("deepseek_v32", "sparse attention, with an indexer that picks the keys"),
];

/// A checked config whose graph we can build faithfully.
#[derive(Clone, Debug)]
pub(crate) enum Network {
    Transformer(Box<Transformer>),
    Gpt2(Gpt2),
}

impl Network {
    pub(crate) fn new(config: &Fields) -> Result<Self> {
        let family = identify(config)?;
        let has_experts = |key: &&str| config.get(key).is_some_and(|experts| !is_off(experts));
        let reads = |key: &&str| family.is_some_and(|family| family.reads(key));
        if let Some(key) = EXPERT_COUNTS.into_iter().find(has_experts).filter(|key| !reads(key)) {
            let name = family.map_or(GPT_2[0], |family| family.model_type);
            let count = config.get(key).map(brief).unwrap_or_default();
            return Err(Error::bad(format!("`{key}` is {count}, but a {name} model takes no experts from that key"))
                .help(format!("remove `{key}`, or correct `model_type`")));
        }
        match family {
            Some(family) => Ok(Self::Transformer(Transformer::new(config, family)?.into())),
            None => refuse_features(config, &[], None).and_then(|()| Gpt2::new(config).map(Self::Gpt2)),
        }
    }

    fn transformer(&self) -> Option<&Transformer> {
        if let Self::Transformer(transformer) = self { Some(transformer) } else { None }
    }

    /// Its `model_type` as transformers spells it, even if the config gives only `architectures`.
    pub(crate) fn model_type(&self) -> &'static str {
        self.transformer().map_or(GPT_2[0], |transformer| transformer.family().model_type)
    }

    pub(crate) fn architecture(&self) -> Architecture {
        match self {
            Self::Transformer(transformer) => transformer.architecture(),
            Self::Gpt2(gpt2) => gpt2.architecture(),
        }
    }

    pub(crate) fn balances_experts(&self) -> bool {
        self.transformer().is_some_and(Transformer::balances_experts)
    }

    pub(crate) fn vocabulary(&self) -> usize {
        match self {
            Self::Transformer(transformer) => transformer.vocabulary,
            Self::Gpt2(gpt2) => gpt2.vocabulary,
        }
    }

    pub(crate) fn max_positions(&self) -> usize {
        match self {
            Self::Transformer(transformer) => transformer.rotary.max_positions,
            Self::Gpt2(gpt2) => gpt2.max_positions,
        }
    }

    /// What the config asks for and does not get, in transformers either.
    pub(crate) fn notes(&self) -> &[String] {
        self.transformer().map_or(&[], |transformer| &transformer.rotary.notes)
    }

    /// The end token of a config that does not mention one.
    pub(crate) fn default_end_token(&self) -> Option<u32> {
        self.transformer().map_or(Some(gpt2::END_TOKEN), |transformer| transformer.family().end_token)
    }

    /// The graph's name for a stored tensor, or none if the graph has no use for it.
    pub(crate) fn weight_name(&self, stored: &str) -> Option<String> {
        self.transformer().map_or_else(|| gpt2::weight_name(stored), |transformer| transformer.weight_name(stored))
    }

    pub(crate) fn regroupings(&self) -> impl Iterator<Item = Regrouping> {
        self.transformer().into_iter().flat_map(Transformer::regroupings)
    }

    pub(crate) fn graph(&self, task: Task<'_>, checkpoint: Option<&Checkpoint>, storage: &Storage) -> Result<Decoder> {
        let types = |declared| Types { checkpoint, declared, task, storage };
        match self {
            Self::Transformer(transformer) => transformer.graph(types(transformer.stored)),
            Self::Gpt2(gpt2) => gpt2.graph(types(gpt2.stored)),
        }
    }
}

/// The config of the text model, if this is that of a model which also takes images.
pub(crate) fn text_model(config: &Fields) -> Result<Option<Fields>> {
    let named = config.text("model_type")?;
    let Some(family) = FAMILIES.iter().find(|family| family.wrapper.is_some() && family.wrapper == named) else {
        return Ok(None);
    };
    // The model around it has a head of its own, with no cap.
    let mut text = config.object("text_config")?.unwrap_or_default().without("final_logit_softcapping");
    for key in OUTER_KEYS {
        if let Some(value) = config.get(key) {
            text = text.with(key, value.clone());
        }
    }
    Ok(Some(text.with("model_type", family.model_type).with("architectures", vec![family.class])))
}

/// Its family, unless it is GPT-2.
fn identify(config: &Fields) -> Result<Option<&'static Family>> {
    let classes = config.texts("architectures")?.unwrap_or_default();
    let named = config.text("model_type")?.or(classes.first().copied());
    let Some(named) = named else {
        refuse_typos(config, &[])?;
        return Err(Error::bad("it has neither `model_type` nor `architectures`")
            .help("give the config.json that transformers saves with a model"));
    };
    let same = |typed: &str, known: &str| typed.trim().eq_ignore_ascii_case(known);
    let stem = named.split("For").next().unwrap_or(named);
    let is_named = |[name, class]: [&str; 2]| same(stem, name) || same(stem, class.trim_end_matches("ForCausalLM"));
    let family = FAMILIES.iter().copied().find(|family| is_named([family.model_type, family.class]));
    if family.is_none() && !is_named(GPT_2) {
        let need = NEEDS.iter().find(|(start, _)| named.starts_with(start));
        let reason = need.map(|(_, need)| format!(": it needs {need}")).unwrap_or_default();
        return Err(Error::bad(format!("the architecture `{stem}` is not supported{reason}")).help(supported()));
    }
    let [name, class] = family.map_or(GPT_2, |family| [family.model_type, family.class]);
    // transformers changes a Mistral with `layer_types` into a Ministral, and may keep the class. It also loads the weights
    // of a model that was saved without its head, if that is tied.
    let as_mistral = |class: &str| class.replace("Ministral", "Mistral");
    let is_causal_or_bare = |given: &str| {
        let given = as_mistral(given).replace("TextModel", "Model");
        same(&given, &as_mistral(class)) || same(&given, &bare_class(&as_mistral(class)))
    };
    let supported = supported();
    ensure!(
        classes.is_empty() || classes.iter().any(|given| is_causal_or_bare(given)),
        "`architectures` is {}, but a {name} model is supported only as {class}", classes.join(", ");
        "{supported}"
    );
    Ok(family)
}

fn supported() -> String {
    let names: Vec<&str> = FAMILIES.iter().map(|family| family.model_type).collect();
    format!("the supported model types are {} and {}, as causal language models", names.join(", "), GPT_2[0])
}

/// The class of a language model without its head.
fn bare_class(class: &str) -> String {
    class.replace("ForCausalLM", "Model").replace("LMHeadModel", "Model")
}
