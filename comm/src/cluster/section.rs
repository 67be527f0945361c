//! Typed access to one table of a cluster file, with errors that name the key.

use shardwright_base::units::{Quantity, parse_capacity};
use shardwright_ir::Error;
use toml::{Table, Value};

use super::{bad_count, check_count, suggest};

pub(super) struct Section<'a> {
    /// Empty at the top of the file.
    name: &'static str,
    table: Option<&'a Table>,
}

impl<'a> Section<'a> {
    pub(super) fn new(name: &'static str, table: &'a Table) -> Self {
        Self { name, table: Some(table) }
    }

    /// The section of this name. One that the file leaves out has no keys.
    pub(super) fn section(&self, name: &'static str) -> Result<Self, Error> {
        let table = self.get(name, |value| {
            value.as_table().ok_or_else(|| {
                let key = if name == "device" { "preset" } else { "kind" };
                let place = if name == "device" { "at the top of the file" } else { "in it" };
                Error::new(format!("expected a section, not {}", describe(value)))
                    .with_help(format!("start it with a line `[{name}]`; to name the hardware, set `{key}` {place}"))
            })
        })?;
        Ok(Self { name, table })
    }

    pub(super) fn is_given(&self) -> bool {
        self.table.is_some()
    }

    pub(super) fn has(&self, key: &str) -> bool {
        self.table.is_some_and(|table| table.contains_key(key))
    }

    /// Refuses every key but these.
    pub(super) fn allow(&self, known: &[&str]) -> Result<(), Error> {
        let Some(key) = self.table.into_iter().flat_map(Table::keys).find(|key| !known.contains(&key.as_str())) else {
            return Ok(());
        };
        // In TOML a key belongs to the last header above it, which surprises those who add a line at the end.
        let help = match (self.name.is_empty(), key.as_str()) {
            (false, "version" | "preset" | "devices" | "nodes" | "devices_per_node") => {
                format!("move `{key}` to the top of the file, above every [section]")
            }
            (true, "name" | "memory" | "memory_bandwidth" | "matmul_flops") => {
                format!("put `{key}` under a line `[device]`")
            }
            _ => suggest(key, known),
        };
        Err(Error::new(format!("unknown key `{}`", self.path(key))).with_help(help))
    }

    /// Refuses a section that lacks this key.
    pub(super) fn require(&self, key: &str, example: &str) -> Result<(), Error> {
        if self.has(key) {
            return Ok(());
        }
        let place = if self.name.is_empty() { "at the top".to_string() } else { format!("under [{}]", self.name) };
        Err(Error::new(format!("`{}` is missing", self.path(key)))
            .with_help(format!("add a line such as `{key} = {example}` {place}")))
    }

    pub(super) fn text(&self, key: &str) -> Result<Option<&'a str>, Error> {
        self.get(key, |value| {
            value
                .as_str()
                .map(str::trim)
                .filter(|text| !text.is_empty() && !text.contains(char::is_control))
                .ok_or_else(|| {
                    Error::new(format!("expected a name, not {}", describe(value)))
                        .with_help("write it on one line, in quotes")
                })
        })
    }

    pub(super) fn count(&self, key: &str) -> Result<Option<usize>, Error> {
        self.get(key, |value| {
            let text = scalar(value)?;
            check_count(text.trim().parse().map_err(|_| bad_count(&text))?)
        })
    }

    pub(super) fn capacity(&self, key: &str) -> Result<Option<u64>, Error> {
        self.get(key, |value| parse_capacity(&scalar(value)?))
    }

    pub(super) fn quantity(&self, key: &str, quantity: Quantity) -> Result<Option<f64>, Error> {
        self.get(key, |value| quantity.parse(&scalar(value)?))
    }

    /// Reads a key, if it is there, and names it in any error.
    pub(super) fn get<T>(
        &self,
        key: &str,
        read: impl FnOnce(&'a Value) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        let value = self.table.and_then(|table| table.get(key));
        value.map(read).transpose().map_err(|error| error.within(format!("`{}`", self.path(key))))
    }

    fn path(&self, key: &str) -> String {
        if self.name.is_empty() { key.into() } else { format!("{}.{key}", self.name) }
    }
}

/// A number or a string as text, so that `8`, `8.0` and `"8"` are read alike.
pub(super) fn scalar(value: &Value) -> Result<String, Error> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Integer(number) => Ok(number.to_string()),
        Value::Float(number) => Ok(number.to_string()),
        _ => Err(Error::new(format!("expected a number, not {}", describe(value)))
            .with_help("give one value; if it has a unit, put both in quotes, as in \"80 GiB\"")),
    }
}

fn describe(value: &Value) -> String {
    match value {
        Value::Table(_) => "a section".into(),
        Value::Array(_) => "a list".into(),
        _ => format!("`{value}`"),
    }
}
