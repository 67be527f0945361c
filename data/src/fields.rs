//! The fields of one record. Each is taken out as it is used, so what is left has been passed over.

use serde_json::{Map, Value};
use shardwright_base::Error;

/// A null counts as absent, since a table has every column in every row.
pub(crate) struct Fields(Map<String, Value>);

impl Fields {
    pub(crate) fn new(mut fields: Map<String, Value>) -> Self {
        fields.retain(|_, value| !value.is_null());
        Self(fields)
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub(crate) fn take(&mut self, name: &str) -> Option<Value> {
        self.0.shift_remove(name)
    }

    pub(crate) fn left(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub(crate) fn integers(&mut self, name: &str) -> Result<Option<Vec<i64>>, Error> {
        let Some(value) = self.take(name) else { return Ok(None) };
        let wrong = |what: &str, value| {
            Error::bad(format!("`{name}` {what} {}", brief(value))).help("give a flat list of whole numbers")
        };
        // A column that has passed through floats is written as 12.0, and a mask may be written as booleans.
        let whole = |item: &Value| {
            let float = item.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i64);
            let flag = item.as_bool().filter(|_| name.contains("mask")).map(i64::from);
            item.as_i64().or(float).or(flag)
        };
        let items = value.as_array().ok_or_else(|| wrong("is", &value))?;
        let integers = items.iter().map(|item| whole(item).ok_or_else(|| wrong("holds", item)));
        integers.collect::<Result<_, _>>().map(Some)
    }
}

/// A value as an error quotes it.
pub(crate) fn brief(value: &Value) -> String {
    let text = value.to_string();
    let shown = text.floor_char_boundary(30);
    format!("{}{}", &text[..shown], if shown < text.len() { "..." } else { "" })
}
