//! Chat templates, rendered with the settings and helpers that transformers gives them.

use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value};
use shardwright_base::files::{list, read_model_text};
use shardwright_model_files::error::{Error, Result};
use shardwright_model_files::files::Files;

use super::{Tokenizer, python};

const TEMPLATE_FILE: &str = "chat_template.jinja";
/// The templates other than the default one.
const NAMED_TEMPLATES: &str = "additional_chat_templates";
const TOOLS_TEMPLATE_FILE: &str = "additional_chat_templates/tool_use.jinja";
/// A real template takes a few hundred steps for each message.
const MAX_STEPS: u64 = 1_000_000;
/// The fields in which templates look for a message's reasoning. The first that is given counts.
const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// What a chat template is given.
#[derive(Clone, Debug, Default)]
pub struct Conversation {
    /// Objects, each with a `role` and usually a `content`.
    pub messages: Vec<Value>,
    /// The JSON schemas of the functions that the model may call.
    pub tools: Vec<Value>,
    /// Further variables, such as `enable_thinking`.
    pub variables: Map<String, Value>,
}

/// A model's chat template, compiled.
#[derive(Debug)]
pub struct ChatTemplate {
    environment: Environment<'static>,
    tokenizer: Tokenizer,
}

impl ChatTemplate {
    pub(crate) fn read(tokenizer: &Tokenizer, has_tools: bool) -> Result<Self> {
        let mut environment = environment();
        environment.add_template_owned("template", plain_jinja(&source(tokenizer, has_tools)?)).map_err(failure)?;
        Ok(Self { environment, tokenizer: tokenizer.clone() })
    }

    /// The ids of a conversation. With `add_generation_prompt`, they go on to where the next answer starts.
    pub fn encode(&self, conversation: &Conversation, add_generation_prompt: bool) -> Result<Vec<u32>, Error> {
        let special = self.tokenizer.settings.named.iter();
        let mut variables: Map<String, Value> =
            special.map(|(name, text)| (name.clone(), text.as_str().into())).collect();
        // Some templates describe their tools even when the list is empty.
        let tools = if conversation.tools.is_empty() { Value::Null } else { conversation.tools.clone().into() };
        variables.insert("tools".into(), tools);
        variables.insert("documents".into(), Value::Null);
        variables.extend(conversation.variables.clone());
        variables.insert("messages".into(), conversation.messages.iter().map(with_reasoning_aliases).collect());
        variables.insert("add_generation_prompt".into(), add_generation_prompt.into());
        let variables: minijinja::Value = variables.iter().map(|(name, json)| (name, python::variable(json))).collect();
        let text = self.environment.get_template("template").and_then(|template| template.render(variables));
        let help = "change the messages to suit it, or write the conversation out yourself, as plain text";
        // The template writes its own special tokens.
        self.tokenizer.ids(&text.map_err(|error| failure(error).help(help))?, false)
    }
}

/// The paths within the model, and the texts, of the templates other than the default one. A Hub is asked only for the
/// one that we use.
pub fn named_templates(files: &Files) -> Result<Vec<(String, String)>> {
    files.optional(TOOLS_TEMPLATE_FILE)?;
    let Some(folder) = files.local(NAMED_TEMPLATES) else { return Ok(Vec::new()) };
    let names = list(&folder).into_iter().filter(|name| name.ends_with(".jinja"));
    names.map(|name| Ok((format!("{NAMED_TEMPLATES}/{name}"), read_model_text(&folder.join(name))?))).collect()
}

fn failure(error: minijinja::Error) -> Error {
    Error::bad(format!("the model's chat template failed: {error}"))
        .help("write the conversation in the model's format yourself, as a plain prompt")
}

fn with_reasoning_aliases(message: &Value) -> Value {
    let mut message = message.clone();
    let reasoning =
        REASONING_FIELDS.iter().find_map(|field| message.get(field).filter(|text| !text.is_null())).cloned();
    if let Some((reasoning, fields)) = reasoning.zip(message.as_object_mut()) {
        fields.entry("thinking").or_insert_with(|| reasoning.clone());
        fields.insert("reasoning_content".into(), reasoning);
    }
    message
}

fn source(Tokenizer { files, settings, .. }: &Tokenizer, has_tools: bool) -> Result<String> {
    if has_tools && let Some(path) = files.optional(TOOLS_TEMPLATE_FILE)? {
        return Ok(read_model_text(&path)?);
    }
    let inline = settings.config.get("chat_template").and_then(|template| match template {
        Value::Array(named) => {
            let find = |name: &str| named.iter().find(|one| one["name"] == name);
            find("tool_use").filter(|_| has_tools).or_else(|| find("default"))?["template"].as_str()
        }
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
        let word = piece
            .split_once("%}")
            .map(|(tag, _)| tag.trim_matches(|c: char| c.is_whitespace() || c == '-' || c == '+'));
        match word {
            Some("generation") => piece.replacen("generation", "if true", 1),
            Some("endgeneration") => piece.replacen("endgeneration", "endif", 1),
            _ => piece.to_owned(),
        }
    };
    template.replace("\r\n", "\n").split("{%").map(statement).collect::<Vec<_>>().join("{%")
}

fn environment() -> Environment<'static> {
    let invalid = |message: String| minijinja::Error::new(ErrorKind::InvalidOperation, message);
    let mut environment = Environment::new();
    environment.set_auto_escape_callback(|_| minijinja::AutoEscape::None);
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_fuel(Some(MAX_STEPS));
    python::add_to(&mut environment);
    environment.add_function("raise_exception", move |message: String| Err::<String, _>(invalid(message)));
    environment.add_function("strftime_now", move |format: String| {
        jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(|error| invalid(error.to_string()))
    });
    environment
}
