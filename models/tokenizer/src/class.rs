//! The class that transformers loads a tokenizer as.
//!
//! Some classes take only the vocabulary from `tokenizer.json`, and have their own rules for splitting text. We keep the
//! file's rules, which the model was trained with, and say when the class's would give other tokens.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::{Value, json};
use shardwright_model_files::json::Fields;
use tokenizers::{NormalizerWrapper, PreTokenizerWrapper};

const END_OF_TEXT: &str = "<|endoftext|>";
const QWEN2_WORDS: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// It takes the file as it is.
    Generic,
    Llama,
    Qwen2,
    Gpt2,
    /// One whose rules we do not know, by its name.
    Other(String),
}

impl Class {
    /// The one that `AutoTokenizer` picks.
    pub(crate) fn of(model_config: &Fields, tokenizer_config: &Fields, file: &tokenizers::Tokenizer) -> Self {
        let declared = [tokenizer_config, model_config].iter().find_map(|config| config.get("tokenizer_class"));
        let declared = declared.and_then(Value::as_str).map(|name| name.trim_end_matches("Fast"));
        let is_byte_level = json!(file.get_pre_tokenizer()).to_string().contains("ByteLevel");
        match (model_config.get("model_type").and_then(Value::as_str), declared) {
            (Some("qwen2"), _) | (Some("qwen3"), None) => Self::Qwen2,
            (Some("gpt2"), None) => Self::Gpt2,
            (Some("mistral" | "ministral"), _) => Self::Generic,
            (_, None | Some("PreTrainedTokenizer" | "TokenizersBackend" | "PythonBackend")) => Self::Generic,
            (_, Some("LlamaTokenizer")) if is_byte_level => Self::Generic,
            (_, Some("LlamaTokenizer")) => Self::Llama,
            (_, Some("Qwen2Tokenizer")) => Self::Qwen2,
            (_, Some("GPT2Tokenizer")) => Self::Gpt2,
            (_, Some(name)) => Self::Other(name.to_owned()),
        }
    }

    /// The special tokens that it has where the config does not name them.
    pub(crate) fn default_tokens(&self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Llama => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
            Self::Qwen2 => &[("eos_token", END_OF_TEXT), ("unk_token", END_OF_TEXT), ("pad_token", END_OF_TEXT)],
            Self::Gpt2 => &[("bos_token", END_OF_TEXT), ("eos_token", END_OF_TEXT), ("unk_token", END_OF_TEXT)],
            Self::Generic | Self::Other(_) => &[],
        }
    }

    /// Its own rules, in the form that `tokenizer.json` would have them.
    fn rules(&self, config: &Fields) -> Option<Rules> {
        let flag = |key| config.get(key).and_then(Value::as_bool);
        let adds_space = flag("add_prefix_space").unwrap_or(*self == Self::Llama);
        let bytes = |splits_words: bool| {
            json!({
                "type": "ByteLevel", "add_prefix_space": adds_space,
                "trim_offsets": splits_words, "use_regex": splits_words,
            })
        };
        let (normalizer, pre_tokenizer) = match self {
            Self::Llama => {
                let scheme = match (adds_space, flag("legacy")) {
                    (false, _) => "never",
                    (true, Some(true)) => "always",
                    (true, _) => "first",
                };
                (
                    Value::Null,
                    json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false}),
                )
            }
            Self::Qwen2 => {
                let words = json!({"type": "Split", "pattern": {"Regex": QWEN2_WORDS}, "behavior": "Isolated", "invert": false});
                (json!({"type": "NFC"}), json!({"type": "Sequence", "pretokenizers": [words, bytes(false)]}))
            }
            Self::Gpt2 => (Value::Null, bytes(true)),
            Self::Generic | Self::Other(_) => return None,
        };
        Some(Rules { normalizer, pre_tokenizer })
    }
}

#[derive(PartialEq)]
struct Rules {
    normalizer: Value,
    pre_tokenizer: Value,
}

/// The tokenizer as its class would build it, which encodes each text too until the two disagree.
pub(crate) struct Rebuilt {
    tokenizer: tokenizers::Tokenizer,
    has_differed: AtomicBool,
}

impl Rebuilt {
    /// There is none if the class has the file's rules.
    pub(crate) fn new(
        class: &Class,
        config: &Fields,
        file: &tokenizers::Tokenizer,
    ) -> tokenizers::Result<Option<Self>> {
        let written =
            Rules { normalizer: json!(file.get_normalizer()), pre_tokenizer: json!(file.get_pre_tokenizer()) };
        let Some(rules) = class.rules(config).filter(|rules| *rules != written) else { return Ok(None) };
        let mut tokenizer = file.clone();
        tokenizer.with_normalizer(serde_json::from_value::<Option<NormalizerWrapper>>(rules.normalizer)?)?;
        tokenizer.with_pre_tokenizer(serde_json::from_value::<Option<PreTokenizerWrapper>>(rules.pre_tokenizer)?);
        Ok(Some(Self { tokenizer, has_differed: AtomicBool::new(false) }))
    }

    /// `ids` are what the file's own rules make of the text.
    pub(crate) fn compare(&self, text: &str, add_special: bool, ids: &[u32]) {
        let agrees = || {
            super::guarded(|| self.tokenizer.encode_fast(text, add_special)).is_ok_and(|theirs| theirs.get_ids() == ids)
        };
        if !self.has_differed() && !agrees() {
            self.has_differed.store(true, Relaxed);
        }
    }

    pub(crate) fn has_differed(&self) -> bool {
        self.has_differed.load(Relaxed)
    }
}
