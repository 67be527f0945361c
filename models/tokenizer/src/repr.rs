//! Values as Python writes them. A model was trained on that very text, so a space or a quote more is another token.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind};
use serde_json::Value;

/// The arguments of `json.dumps`.
struct Style {
    write_scalar: fn(&Value) -> String,
    indent: Option<String>,
    after_item: String,
    after_key: String,
    sorts_keys: bool,
}

impl Style {
    fn on_one_line(write_scalar: fn(&Value) -> String) -> Self {
        Self { write_scalar, indent: None, after_item: ", ".into(), after_key: ": ".into(), sorts_keys: false }
    }

    fn write(&self, value: &Value, depth: usize) -> String {
        let (open, items, close): (char, Vec<String>, char) = match value {
            Value::Array(items) => ('[', items.iter().map(|item| self.write(item, depth + 1)).collect(), ']'),
            Value::Object(fields) => {
                let mut fields = Vec::from_iter(fields);
                if self.sorts_keys {
                    fields.sort_by_key(|(key, _)| *key);
                }
                let field = |(key, item): (&String, &Value)| {
                    (self.write_scalar)(&key.as_str().into()) + &self.after_key + &self.write(item, depth + 1)
                };
                ('{', fields.into_iter().map(field).collect(), '}')
            }
            scalar => return (self.write_scalar)(scalar),
        };
        let indent = self.indent.as_ref().filter(|_| !items.is_empty());
        let new_line = |depth| indent.map(|indent| format!("\n{}", indent.repeat(depth))).unwrap_or_default();
        let items = items.join(&format!("{}{}", self.after_item, new_line(depth + 1)));
        format!("{open}{}{items}{}{close}", new_line(depth + 1), new_line(depth))
    }
}

/// transformers' filter, which is `json.dumps` with `ensure_ascii` off by default.
pub(crate) fn tojson(value: &minijinja::Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let is_ascii = options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii) == Some(true);
    let mut style = Style::on_one_line(if is_ascii { ascii_json_scalar } else { json_scalar });
    if let Some(indent) = options.get::<Option<minijinja::Value>>("indent")? {
        let spaces = || u8::try_from(indent.clone()).map(|count| " ".repeat(count.into()));
        style.indent = Some(indent.as_str().map_or_else(spaces, |text| Ok(text.to_owned()))?);
        style.after_item = ",".into();
    }
    if let Some(separators) = options.get::<Option<minijinja::Value>>("separators")? {
        style.after_item = separators.get_item_by_index(0)?.to_string();
        style.after_key = separators.get_item_by_index(1)?.to_string();
    }
    style.sorts_keys = options.get::<Option<bool>>("sort_keys")? == Some(true);
    options.assert_all_used()?;
    Ok(style.write(&plain(value)?, 0))
}

/// Python's `str`.
pub(crate) fn str(value: &minijinja::Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::Map | ValueKind::Seq | ValueKind::Number => {
            Ok(Style::on_one_line(repr_scalar).write(&plain(value)?, 0))
        }
        _ => Ok(value.to_string()),
    }
}

fn plain(value: &minijinja::Value) -> Result<Value, Error> {
    serde_json::to_value(value).map_err(|error| Error::new(ErrorKind::BadSerialization, error.to_string()))
}

fn json_scalar(value: &Value) -> String {
    let Some(float) = value.as_f64().filter(|_| value.is_f64()) else { return value.to_string() };
    // Rust turns to an exponent at the same sizes, but gives it no sign and no second digit.
    let text = format!("{float:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

fn ascii_json_scalar(value: &Value) -> String {
    let escaped = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..=b'~') => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    json_scalar(value).encode_utf16().map(escaped).collect()
}

fn repr_scalar(value: &Value) -> String {
    let Value::String(text) = value else {
        return json_scalar(value).replace("null", "None").replace("true", "True").replace("false", "False");
    };
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let escaped = |character: char| match character {
        '\n' | '\r' | '\t' | '\\' => character.escape_default().to_string(),
        _ if character == quote => format!("\\{quote}"),
        _ if character.is_control() || character == '\u{a0}' => format!("\\x{:02x}", u32::from(character)),
        _ => character.to_string(),
    };
    format!("{quote}{}{quote}", text.chars().map(escaped).collect::<String>())
}
