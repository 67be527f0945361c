//! Chat templates, rendered with the settings and helpers that transformers gives them.

use std::collections::BTreeMap;

use minijinja::{Environment, ErrorKind, context};
use serde_json::Value;

use shardwright_base::files::read_model_text;

use crate::error::{Error, Result};
use crate::files::Files;
use crate::json::Fields;

const TEMPLATE_FILE: &str = "chat_template.jinja";
const SPECIAL_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token"];
/// A real template takes a few hundred steps for one message.
const MAX_STEPS: u64 = 1_000_000;

/// The text of a conversation with one message from the user, up to where the answer starts.
pub(super) fn render(files: &Files, message: &str) -> Result<String> {
    let config = files.optional_fields("tokenizer_config.json")?;
    let template = template(files, &config)?;
    let mut tokens = BTreeMap::new();
    for name in SPECIAL_TOKENS.into_iter().filter(|name| template.contains(name)) {
        let older = if config.has(name) { None } else { Some(files.optional_fields("special_tokens_map.json")?) };
        let token = older.as_ref().unwrap_or(&config).get(name);
        if let Some(text) = token.and_then(|token| token.as_str().or_else(|| token["content"].as_str())) {
            tokens.insert(name, text.to_owned());
        }
    }
    let variables = context! {
        messages => vec![context! { role => "user", content => message }],
        add_generation_prompt => true,
        tools => (),
        documents => (),
        ..minijinja::Value::from(tokens)
    };
    environment().render_str(&plain_jinja(&template), variables).map_err(|error| {
        Error::bad(format!("the model's chat template failed: {error}"))
            .help("write the conversation in the model's format yourself, as a plain prompt")
    })
}

fn template(files: &Files, config: &Fields) -> Result<String> {
    let inline = config.get("chat_template").and_then(|template| match template {
        Value::Array(named) => named.iter().find(|one| one["name"] == "default")?["template"].as_str(),
        _ => template.as_str(),
    });
    // The file wins, as in transformers, but a model that already has a template is not worth a wait for the Hub.
    let file = if inline.is_some() { files.local(TEMPLATE_FILE) } else { files.optional(TEMPLATE_FILE)? };
    match (file, inline) {
        (Some(path), _) => Ok(read_model_text(&path)?),
        (None, Some(template)) => Ok(template.to_owned()),
        (None, None) => Err(files.missing("chat template", "give a plain prompt, or use the model's Instruct version")),
    }
}

/// Normalises line ends as Python's Jinja does, and defuses the `generation` block, which only marks training targets.
fn plain_jinja(template: &str) -> String {
    let statement = |piece: &str| {
        let word = piece.split_once("%}").map(|(tag, _)| tag.trim_matches(|c: char| c.is_whitespace() || c == '-'));
        match word {
            Some("generation") => piece.replacen("generation", "if true", 1),
            Some("endgeneration") => piece.replacen("endgeneration", "endif", 1),
            _ => piece.to_owned(),
        }
    };
    template.replace("\r\n", "\n").split("{%").map(statement).collect::<Vec<_>>().join("{%")
}

fn environment() -> Environment<'static> {
    let failure = |message: String| minijinja::Error::new(ErrorKind::InvalidOperation, message);
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_fuel(Some(MAX_STEPS));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    // In Python `None` is not iterable, and templates use that to ask whether there are tools.
    environment.add_test("iterable", |value: minijinja::Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_function("raise_exception", move |message: String| Err::<String, _>(failure(message)));
    environment.add_function("strftime_now", move |format: String| {
        jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(|error| failure(error.to_string()))
    });
    environment
}
