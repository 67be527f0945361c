//! What templates take for granted of Python's values and of its Jinja, where minijinja lacks it or differs.

use std::fmt;
use std::sync::Arc;

use minijinja::value::{Enumerator, Object, ObjectRepr, ValueKind, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value};
use minijinja_contrib::pycompat;

use super::repr;

pub(crate) fn add_to(environment: &mut Environment<'static>) {
    environment.set_unknown_method_callback(method);
    environment.set_formatter(|out, _, value| Ok(out.write_str(&repr::str(value)?)?));
    // `None` is not iterable, and templates use that to ask whether there are tools.
    environment.add_test("iterable", |value: Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: Value| value.is_undefined() || value.len().is_some());
    environment.add_test("number", |value: Value| matches!(value.kind(), ValueKind::Number | ValueKind::Bool));
    environment.add_filter("tojson", repr::tojson);
    environment.add_filter("string", repr::str);
    for name in ["length", "count"] {
        environment.add_filter(name, |value: Value| match value.kind() {
            ValueKind::Undefined => Ok(0),
            _ => minijinja::filters::length(&value),
        });
    }
}

/// A template's variable. Its lists and dicts turn into Python's text wherever they become text, as under `~` or `join`.
pub(crate) fn variable(json: &serde_json::Value) -> Value {
    match json {
        serde_json::Value::Array(items) => {
            Value::from_object(Container { items: items.iter().map(variable).collect(), keys: None })
        }
        serde_json::Value::Object(fields) => Value::from_object(Container {
            items: fields.values().map(variable).collect(),
            keys: Some(fields.keys().map(Value::from).collect()),
        }),
        scalar => Value::from_serialize(scalar),
    }
}

/// A dict if it has keys, and otherwise a list.
#[derive(Debug)]
struct Container {
    items: Vec<Value>,
    keys: Option<Vec<Value>>,
}

impl Object for Container {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        if self.keys.is_some() { ObjectRepr::Map } else { ObjectRepr::Seq }
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let index = match &self.keys {
            Some(keys) => keys.iter().position(|known| known == key),
            None => key.as_usize(),
        };
        self.items.get(index?).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        self.keys.clone().map_or(Enumerator::Seq(self.items.len()), Enumerator::Values)
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&repr::str(&Value::from_dyn_object(self.clone())).map_err(|_| fmt::Error)?)
    }
}

/// The methods of a string that `pycompat` lacks, or counts in bytes, and then all that it has.
fn method(state: &State<'_, '_>, value: &Value, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    let (Some(text), Some(part)) = (value.as_str(), arguments.first().and_then(Value::as_str)) else {
        return pycompat::unknown_method_callback(state, value, name, arguments);
    };
    let characters_before = |byte: usize| Value::from(text[..byte].chars().count());
    let absent = || Error::new(ErrorKind::InvalidOperation, "substring not found");
    let around = |(before, after)| Value::from_iter([before, part, after]);
    Ok(match (name, arguments.len()) {
        ("find", 1) => text.find(part).map_or(Value::from(-1), characters_before),
        ("rfind", 1) => text.rfind(part).map_or(Value::from(-1), characters_before),
        ("index", 1) => characters_before(text.find(part).ok_or_else(absent)?),
        ("rindex", 1) => characters_before(text.rfind(part).ok_or_else(absent)?),
        ("removeprefix", 1) => text.strip_prefix(part).unwrap_or(text).into(),
        ("removesuffix", 1) => text.strip_suffix(part).unwrap_or(text).into(),
        ("partition", 1) => text.split_once(part).map_or(Value::from_iter([text, "", ""]), around),
        ("rpartition", 1) => text.rsplit_once(part).map_or(Value::from_iter(["", "", text]), around),
        ("rsplit", _) => {
            let (_, most_cuts): (&str, Option<i64>) = from_args(arguments)?;
            let most_pieces = most_cuts.and_then(|cuts| usize::try_from(cuts).ok()).map_or(usize::MAX, |cuts| cuts + 1);
            let pieces: Vec<&str> = text.rsplitn(most_pieces, part).collect();
            pieces.into_iter().rev().collect()
        }
        _ => pycompat::unknown_method_callback(state, value, name, arguments)?,
    })
}
