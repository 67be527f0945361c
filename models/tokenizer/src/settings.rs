//! What `tokenizer_config.json`, and the two older files beside it, add to `tokenizer.json`.

use std::collections::BTreeMap;

use serde_json::Value;
use shardwright_model_files::error::Result;
use shardwright_model_files::files::Files;
use shardwright_model_files::json::{Fields, is_off};
use tokenizers::AddedToken;

use super::class::Class;

const CONFIG: &str = "tokenizer_config.json";
/// Each is a list of special tokens, or an object that names them.
const GROUPS: [&str; 3] = ["additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens"];
/// How SentencePiece and byte-level vocabularies write a space.
const SPACES: [char; 2] = ['▁', 'Ġ'];

pub(crate) struct Settings {
    pub(crate) config: Fields,
    pub(crate) class: Class,
    /// The special tokens that have a name, such as `eos_token`.
    pub(crate) named: BTreeMap<String, String>,
    /// The tokens that the config lists with their options, which replace those of `tokenizer.json`.
    listed: Vec<AddedToken>,
    /// The other tokens that are never split, in the order in which they get their ids.
    added: Vec<AddedToken>,
}

impl Settings {
    pub(crate) fn read(files: &Files, model_config: &Fields, file: &tokenizers::Tokenizer) -> Result<Self> {
        let config = files.optional_fields(CONFIG)?;
        let class = Class::of(model_config, &config, file);
        let mut special = config.clone();
        let mut listed: BTreeMap<u64, AddedToken> = BTreeMap::new();
        let mut added: BTreeMap<u64, AddedToken> = BTreeMap::new();
        if let Some(tokens) = config.object("added_tokens_decoder").map_err(|error| error.within(CONFIG))? {
            listed.extend(tokens.iter().filter_map(|(id, token)| Some((id.parse().ok()?, added_token(token, false)?))));
        } else {
            let tokens = files.optional_fields("added_tokens.json")?;
            added.extend(tokens.iter().filter_map(|(text, id)| Some((id.as_u64()?, AddedToken::from(text, false)))));
            for (name, token) in files.optional_fields("special_tokens_map.json")?.iter() {
                special = special.with(name, token.clone());
            }
        }
        for &(name, text) in class.default_tokens() {
            if !special.has(name) {
                special = special.with(name, text);
            }
        }
        let mut settings = Self {
            config,
            class,
            named: BTreeMap::new(),
            listed: listed.into_values().collect(),
            added: added.into_values().collect(),
        };
        settings.add_special(&special);
        Ok(settings)
    }

    fn add_special(&mut self, fields: &Fields) {
        for (name, token) in fields.iter().filter(|(name, _)| name.ends_with("_token")) {
            self.add_named(name, token);
        }
        for group in GROUPS.iter().filter_map(|key| fields.get(key)) {
            for (name, token) in group.as_object().into_iter().flatten() {
                self.add_named(name, token);
            }
            self.added.extend(group.as_array().into_iter().flatten().filter_map(|token| added_token(token, true)));
        }
    }

    fn add_named(&mut self, name: &str, token: &Value) {
        if let Some(token) = added_token(token, true) {
            self.named.insert(name.to_owned(), token.content.clone());
            self.added.push(token);
        }
    }

    /// Adds the tokens that `tokenizer.json` lacks or has with other options, as transformers does on loading.
    pub(crate) fn apply(&self, tokenizer: &mut tokenizers::Tokenizer) -> tokenizers::Result<()> {
        if !self.listed.is_empty() {
            tokenizer.add_tokens(self.listed.clone())?;
        }
        let known = tokenizer.get_added_vocabulary().get_vocab();
        let missing: Vec<AddedToken> =
            self.added.iter().filter(|token| !known.contains_key(&token.content)).cloned().collect();
        if !missing.is_empty() {
            tokenizer.add_tokens(missing)?;
        }
        tokenizer.set_encode_special_tokens(self.flag("split_special_tokens") == Some(true));
        Ok(())
    }

    /// Names the settings whose effect in transformers we do not work out.
    pub(crate) fn note(&self, tokenizer: &tokenizers::Tokenizer) -> Option<String> {
        let adds_space = || {
            let encoding = super::guarded(|| tokenizer.encode("a", false));
            encoding.is_ok_and(|encoding| encoding.get_tokens().iter().any(|token| token.starts_with(SPACES)))
        };
        let mut contradicted = Vec::new();
        match &self.class {
            Class::Other(name) => contradicted.push(format!("the class `{}`", name.escape_debug())),
            Class::Generic if self.flag("add_prefix_space").is_some_and(|wanted| wanted != adds_space()) => {
                contradicted.push("`add_prefix_space`".to_owned());
            }
            _ => {}
        }
        if self.config.get("auto_map").is_some_and(|code| !is_off(code)) {
            contradicted.push("the Python code of `auto_map`".to_owned());
        }
        let contradicted = contradicted.join(" or ");
        (!contradicted.is_empty())
            .then(|| format!("text is split as tokenizer.json says, and not by {contradicted} in {CONFIG}"))
    }

    fn flag(&self, key: &str) -> Option<bool> {
        self.config.get(key)?.as_bool()
    }
}

/// A token is written as its text, or as an object with its options.
fn added_token(token: &Value, is_special: bool) -> Option<AddedToken> {
    let text = token.as_str().or_else(|| token["content"].as_str()).filter(|text| !text.is_empty())?;
    let flag = |key: &str, default: bool| token[key].as_bool().unwrap_or(default);
    let is_special = is_special || flag("special", false);
    let token = AddedToken::from(text, is_special).normalized(flag("normalized", !is_special));
    Some(token.lstrip(flag("lstrip", false)).rstrip(flag("rstrip", false)).single_word(flag("single_word", false)))
}
