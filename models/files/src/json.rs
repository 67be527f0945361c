//! The fields of a model's JSON files.
//!
//! Spellings with one meaning are accepted (a byte order mark, `"4096"`, `4096.0`). Ambiguous ones are errors.

use std::path::Path;

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use shardwright_base::ensure;
use shardwright_base::files::read_model_text;

use crate::error::{Error, Result};

/// A JSON object. Its typed getters treat `null` as absent, and name the field when it has the wrong type.
#[derive(Clone, Debug, Default)]
pub struct Fields(Map<String, Value>);

impl Fields {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(read_model_text(path)?.as_bytes()).map_err(|error| error.within(path.display()))
    }

    pub fn parse(text: &[u8]) -> Result<Self> {
        ensure!(!text.trim_ascii().is_empty(), "it is empty");
        match serde_json::from_slice(text) {
            Ok(Unambiguous(Value::Object(fields))) => Ok(Self(fields)),
            Ok(_) => Err(Error::bad("it must be one JSON object, in braces")),
            Err(error) => {
                let line = text.split(|&byte| byte == b'\n').nth(error.line().saturating_sub(1)).unwrap_or_default();
                let line = shortened(String::from_utf8_lossy(line).trim());
                Err(Error::bad(format!("invalid JSON: {error}, in `{line}`")))
            }
        }
    }

    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.0.insert(key.to_owned(), value.into());
        self
    }

    pub fn without(mut self, key: &str) -> Self {
        self.0.remove(key);
        self
    }

    /// The same, with each default that is not `null` in place of an absent key.
    pub fn or(mut self, defaults: &Self) -> Self {
        for (key, value) in defaults.0.iter().filter(|(_, value)| !value.is_null()) {
            self.0.entry(key).or_insert_with(|| value.clone());
        }
        self
    }

    /// The object as the text of a file.
    pub fn to_text(&self) -> String {
        format!("{:#}\n", Value::Object(self.0.clone()))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value))
    }

    /// Whether the key is there, even as `null`.
    pub fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    pub fn is_null(&self, key: &str) -> bool {
        self.0.get(key).is_some_and(Value::is_null)
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    pub fn text(&self, key: &str) -> Result<Option<&str>> {
        self.typed(key, "a string", Value::as_str)
    }

    pub fn texts(&self, key: &str) -> Result<Option<Vec<&str>>> {
        self.typed(key, "a list of strings", |value| one_or_many(value).iter().map(Value::as_str).collect())
    }

    pub fn object(&self, key: &str) -> Result<Option<Self>> {
        self.typed(key, "an object", |value| value.as_object().cloned().map(Self))
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.typed(key, "true or false", |value| match value {
            Value::Bool(flag) => Some(*flag),
            Value::String(text) => text.trim().to_ascii_lowercase().parse().ok(),
            _ => whole(value).filter(|&number| number <= 1).map(|number| number == 1),
        })
    }

    /// A number above zero that f32 can hold.
    pub fn positive(&self, key: &str) -> Result<Option<f64>> {
        let fits = |number: &f64| *number > 0.0 && (*number as f32).is_normal();
        self.typed(key, "a number above 0, in the range of f32", |value| number(value).filter(fits))
    }

    pub fn number(&self, key: &str) -> Result<Option<f64>> {
        self.typed(key, "a number", |value| number(value).filter(|number| number.is_finite()))
    }

    pub fn positives(&self, key: &str) -> Result<Option<Vec<f32>>> {
        let positive = |value| Some(number(value)? as f32).filter(|number| number.is_normal() && *number > 0.0);
        self.typed(key, "a list of numbers above 0", |value| value.as_array()?.iter().map(positive).collect())
    }

    pub fn counts(&self, key: &str) -> Result<Option<Vec<usize>>> {
        self.typed(key, "a list of whole numbers", |value| one_or_many(value).iter().map(whole).collect())
    }

    /// The probability with which dropout zeroes an element.
    pub fn rate(&self, key: &str) -> Result<Option<f32>> {
        let rate = |value| Some(number(value)? as f32).filter(|rate| (0.0..1.0).contains(rate)).map(f32::abs);
        self.typed(key, "at least 0 and below 1", rate)
    }

    pub fn count(&self, key: &str, least: usize, most: usize) -> Result<Option<usize>> {
        let wanted = format!("a whole number from {least} to {most}");
        self.typed(key, &wanted, |value| whole(value).filter(|count| (least..=most).contains(count)))
    }

    /// One token id, or a list of them.
    pub fn ids(&self, key: &str) -> Result<Option<Vec<u32>>> {
        let id = |value| u32::try_from(whole(value)?).ok();
        self.typed(key, "a token id or a list of them", |value| one_or_many(value).iter().map(id).collect())
    }

    fn typed<'a, T>(&'a self, key: &str, wanted: &str, read: impl Fn(&'a Value) -> Option<T>) -> Result<Option<T>> {
        let wrong = |value| Error::bad(format!("`{key}` is {}, but must be {wanted}", brief(value)));
        self.get(key).map(|value| read(value).ok_or_else(|| wrong(value))).transpose()
    }
}

impl From<Fields> for Value {
    fn from(fields: Fields) -> Self {
        Self::Object(fields.0)
    }
}

/// A value as an error quotes it.
pub fn brief(value: &Value) -> String {
    shortened(&value.to_string())
}

fn shortened(text: &str) -> String {
    let shown: String = text.chars().take(60).map(|c| if c.is_control() { ' ' } else { c }).collect();
    if text.chars().nth(60).is_some() { shown + "..." } else { shown }
}

pub fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())
}

pub fn is_off(value: &Value) -> bool {
    match value {
        Value::Object(fields) => fields.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::String(text) => text.eq_ignore_ascii_case("false"),
        _ => *value == false || number(value) == Some(0.0),
    }
}

fn whole(value: &Value) -> Option<usize> {
    // As text, "32.000" is 32 to some people and 32000 to others.
    let grouped = value.as_str().and_then(|text| text.trim().rsplit_once('.')).is_some_and(|(_, end)| end.len() == 3);
    let exact = |number: &f64| number.fract() == 0.0 && (0.0..9e15).contains(number);
    number(value).filter(|number| exact(number) && !grouped).map(|number| number as usize)
}

fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// JSON in which no key has two different values. `serde_json` alone would keep the last in silence.
struct Unambiguous(Value);

impl<'de> Deserialize<'de> for Unambiguous {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(UnambiguousVisitor).map(Self)
    }
}

struct UnambiguousVisitor;

macro_rules! visit_scalars {
    ($($method:ident: $ty:ty),*) => {
        $(fn $method<E>(self, value: $ty) -> Result<Value, E> {
            Ok(value.into())
        })*
    };
}

impl<'de> Visitor<'de> for UnambiguousVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("JSON")
    }

    visit_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let mut list = Vec::new();
        while let Some(Unambiguous(item)) = items.next_element()? {
            list.push(item);
        }
        Ok(list.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut fields = Map::new();
        while let Some((key, Unambiguous(value))) = entries.next_entry::<String, _>()? {
            if let Some(first) = fields.get(&key).filter(|&first| *first != value) {
                return Err(de::Error::custom(format!("`{key}` is both {} and {}", brief(first), brief(&value))));
            }
            fields.insert(key, value);
        }
        Ok(fields.into())
    }
}
