//! The forms of a record, which are those that TRL's `SFTTrainer` takes.

use serde_json::{Map, Value};
use shardwright_base::Error;
use shardwright_models::Conversation;

use crate::fields::{Fields, brief};
use crate::tokenized::{self, Sequence};

/// A record has at least one of these.
pub(crate) const CONTENT_FIELDS: [&str; 5] = ["input_ids", "text", "completion", "messages", "conversations"];
pub(crate) const FORMS: &str = "a record needs `text`, `messages`, `prompt` and `completion`, or `input_ids`";
const MOST_NAMED: usize = 8;

pub(crate) enum Record {
    Tokens(Vec<Sequence>),
    Text(String),
    Completion {
        prompt: String,
        completion: String,
    },
    /// The first `prompt_messages` are not learnt.
    Chat {
        conversation: Conversation,
        prompt_messages: usize,
    },
}

impl Record {
    /// Takes out the fields that it uses. The first form that is there counts.
    pub(crate) fn take(fields: &mut Fields, vocabulary: usize) -> Result<Self, Error> {
        if let Some(ids) = fields.integers("input_ids")? {
            return tokenized::sequences(&ids, fields, vocabulary).map(Self::Tokens);
        }
        if fields.has("prompt")
            && let Some(completion) = fields.take("completion")
        {
            return Self::completion(fields, completion);
        }
        if let Some(text) = fields.take("text") {
            return string("text", text).map(Self::Text);
        }
        for name in ["messages", "conversations"] {
            if let Some(listed) = fields.take(name) {
                return Ok(Self::Chat {
                    conversation: conversation(messages(name, listed)?, fields)?,
                    prompt_messages: 0,
                });
            }
        }
        Err(unknown_form(fields))
    }

    fn completion(fields: &mut Fields, completion: Value) -> Result<Self, Error> {
        if fields.take("label").is_some_and(|label| label == false || label.as_f64() == Some(0.0)) {
            return Err(Error::bad("`label` is false, so this completion is one to avoid")
                .help("remove such records: only supervised training is supported"));
        }
        let prompt = fields.take("prompt").unwrap_or_default();
        if !prompt.is_array() {
            return Ok(Self::Completion {
                prompt: string("prompt", prompt)?,
                completion: string("completion", completion)?,
            });
        }
        let mut all = messages("prompt", prompt)?;
        let prompt_messages = all.len();
        all.extend(messages("completion", completion)?);
        Ok(Self::Chat { conversation: conversation(all, fields)?, prompt_messages })
    }
}

fn unknown_form(fields: &mut Fields) -> Error {
    if let Some(chosen) = fields.take("chosen") {
        // A list of messages beside a prompt that is no list is the whole conversation.
        let is_completion = fields.take("prompt").is_some_and(|prompt| prompt.is_array() == chosen.is_array());
        let name = match (is_completion, chosen.is_array()) {
            (true, _) => "completion",
            (false, true) => "messages",
            (false, false) => "text",
        };
        return Error::bad("this is preference data, and only supervised training is supported")
            .help(format!("to learn the chosen answers, rename `chosen` to `{name}`"));
    }
    let names: Vec<String> = fields.left().take(MOST_NAMED).map(|name| format!("`{}`", name.escape_debug())).collect();
    let found = if names.is_empty() { "no field".to_owned() } else { format!("only {}", names.join(", ")) };
    Error::bad(format!("there is nothing to train on in a record that has {found}, not counting nulls"))
        .help(format!("rename or join the fields: {FORMS}; to train on the JSON itself, end its name in .txt"))
}

fn string(name: &str, value: Value) -> Result<String, Error> {
    match value {
        Value::String(text) => Ok(text),
        other => Err(Error::bad(format!("`{name}` is {}, not a string", brief(&other))).help(FORMS)),
    }
}

fn conversation(messages: Vec<Value>, fields: &mut Fields) -> Result<Conversation, Error> {
    // Schemas differ in shape, so tables often hold them as text.
    let tools = match fields.take("tools") {
        Some(Value::String(text)) => serde_json::from_str(&text),
        other => serde_json::from_value::<Option<Vec<Value>>>(other.unwrap_or_default()),
    };
    let tools = tools
        .map_err(|error| Error::bad(format!("`tools` is not a list: {error}")).help("give a list of JSON schemas"))?;
    let variables = match fields.take("chat_template_kwargs") {
        None => Map::new(),
        Some(Value::Object(variables)) => variables,
        Some(other) => {
            return Err(Error::bad(format!("`chat_template_kwargs` is {}", brief(&other)))
                .help(r#"give an object, such as {"enable_thinking": false}"#));
        }
    };
    Ok(Conversation { messages, tools: tools.unwrap_or_default(), variables })
}

fn messages(name: &str, listed: Value) -> Result<Vec<Value>, Error> {
    let wrong = |what: &str, value: &Value| {
        Error::bad(format!("`{name}` {what} {}", brief(value)))
            .help(r#"give a list of messages of text, such as [{"role": "user", "content": "..."}]"#)
    };
    let items = listed.as_array().filter(|items| !items.is_empty()).ok_or_else(|| wrong("is", &listed))?;
    items.iter().map(|item| message(item).ok_or_else(|| wrong("holds", item))).collect()
}

/// A message under the names that templates read, or none if it is not one of text. ShareGPT has names of its own.
fn message(given: &Value) -> Option<Value> {
    let mut message = Map::new();
    for (name, value) in given.as_object()?.iter().filter(|(_, value)| !value.is_null()) {
        let (name, value) = match (name.as_str(), value.as_str()) {
            ("from", Some("human")) => ("role", "user".into()),
            ("from", Some("gpt")) => ("role", "assistant".into()),
            ("from", _) => ("role", value.clone()),
            ("value", _) => ("content", value.clone()),
            (name, _) => (name, value.clone()),
        };
        message.insert(name.to_owned(), value);
    }
    let is_text = match message.get("content") {
        Some(Value::Array(parts)) => parts.iter().all(|part| part["text"].is_string()),
        Some(content) => content.is_string(),
        None => message.contains_key("tool_calls"),
    };
    (is_text && message.get("role")?.is_string()).then_some(message.into())
}
