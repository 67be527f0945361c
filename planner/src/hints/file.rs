//! Hints files: our TOML, and a transformers `tp_plan` as JSON.

use std::fmt;
use std::path::Path;

use serde::Deserialize;
use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};
use toml::{Spanned, Table, Value};

use shardwright_base::Error;
use shardwright_base::files::read_text;

use super::{Hint, all_at_once, shortened};

const MAX_BYTES: u64 = 1 << 20;
const VERSION: i64 = 1;
const TOML_FORM: &str = "write each hint as a [[hint]] table, with a `pattern` and either a `style` or a `mark`";
const JSON_FORM: &str = r#"give a transformers tp_plan, such as {"layers.*.mlp.up_proj": "colwise"}"#;
/// The keys that stand for a style's options.
const OPTIONS: [&str; 3] = ["input", "output", "sequence_dim"];

/// The content tells the two formats apart, since no TOML document starts with a brace.
pub(super) fn read(path: &Path) -> Result<Vec<Hint>, Error> {
    // Old Mac editors end lines with a lone carriage return, which TOML forbids.
    let text = read_text(path, MAX_BYTES)?.replace("\r\n", "\n").replace('\r', "\n");
    let name = path.display().to_string();
    let is_json =
        text.trim_start().starts_with('{') || path.extension().is_some_and(|end| end.eq_ignore_ascii_case("json"));
    let hints = if is_json { tp_plan(&text, &name) } else { tables(&text, &name) }?;
    if hints.is_empty() {
        return Err(Error::bad(format!("{name} holds no hints")).help(if is_json { JSON_FORM } else { TOML_FORM }));
    }
    let faults = hints.iter().filter_map(|hint| hint.as_ref().err().cloned());
    all_at_once(faults.collect())?;
    Ok(hints.into_iter().flatten().collect())
}

fn tables(text: &str, name: &str) -> Result<Vec<Result<Hint, Error>>, Error> {
    #[derive(Deserialize)]
    struct Header {
        version: Option<i64>,
    }
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct File {
        #[serde(rename = "version")]
        _version: Option<IgnoredAny>,
        #[serde(default)]
        hint: Vec<Spanned<Table>>,
    }
    let ends: Vec<usize> = text.match_indices('\n').map(|(end, _)| end).collect();
    let place = |offset: usize| format!("{name}:{}", 1 + ends.partition_point(|&end| end < offset));
    let unreadable = |error: toml::de::Error| {
        let place = error.span().map_or_else(|| name.to_owned(), |span| place(span.start));
        Error::bad(format!("{place}: {}", shortened(error.message()))).help(TOML_FORM)
    };
    if let Some(version) = toml::from_str::<Header>(text).map_err(unreadable)?.version.filter(|&v| v != VERSION) {
        let cause = format!("{name} has version {version}, and this release reads version {VERSION}");
        return Err(Error::bad(cause).help("upgrade Shardwright, or correct the version"));
    }
    let hint = |table: Spanned<Table>| {
        let origin = place(table.span().start);
        let hint = one_table(table.get_ref()).map_err(|error| error.within(&origin))?;
        Ok(Hint { origin: Some(origin), ..hint })
    };
    Ok(toml::from_str::<File>(text).map_err(unreadable)?.hint.into_iter().map(hint).collect())
}

fn one_table(table: &Table) -> Result<Hint, Error> {
    let of_style = |key: &str| key == "axis" || OPTIONS.contains(&key);
    if let Some(key) = table.keys().find(|key| !of_style(key) && !["pattern", "style", "mark"].contains(&key.as_str()))
    {
        let help = format!("use pattern, with either mark, or style and any of axis, {}", OPTIONS.join(", "));
        return Err(Error::bad(format!("a hint has the unknown key `{}`", shortened(key))).help(help));
    }
    let get = |key: &str| {
        let unsuited = || Error::bad(format!("a hint's `{key}` must be text")).help("put it in quotes");
        let read = |value: &Value| if key == "pattern" { value.as_str().map(str::to_owned) } else { as_python(value) };
        table.get(key).map(|value| read(value).ok_or_else(unsuited)).transpose()
    };
    let pattern = get("pattern")?.ok_or_else(|| Error::bad("a hint has no `pattern`").help(TOML_FORM))?;
    let fault = |cause: &str| Error::bad(format!("the hint for `{}` {cause}", shortened(&pattern)));
    match (get("style")?, get("mark")?) {
        (None, None) => Err(fault("has neither a `style` nor a `mark`").help(TOML_FORM)),
        (Some(_), Some(_)) => Err(fault("has both a `style` and a `mark`").help("give each a [[hint]] of its own")),
        (None, Some(spec)) => match table.keys().find(|key| of_style(key)) {
            Some(key) => Err(fault(&format!("is a mark, which takes no `{key}`")).help("its spec names the axes")),
            None => Ok(Hint::new(&pattern, true, &spec)),
        },
        (Some(mut style), None) => {
            let mut options = Vec::new();
            for key in OPTIONS {
                options.extend(get(key)?.map(|value| format!("{key}={value}")));
            }
            let axis = get("axis")?;
            if (style.contains('(') && !options.is_empty()) || (style.contains('@') && axis.is_some()) {
                return Err(fault("has options both in its `style` and beside it").help("keep them in one place"));
            }
            style.extend((!options.is_empty()).then(|| format!("({})", options.join(", "))));
            style.extend(axis.map(|axis| format!("@{axis}")));
            Ok(Hint::new(&pattern, false, &style))
        }
    }
}

/// Text, a whole number or an array of them, as the flags would spell it.
fn as_python(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Integer(number) => Some(number.to_string()),
        Value::Array(items) => {
            Some(format!("({})", items.iter().map(as_python).collect::<Option<Vec<_>>>()?.join(", ")))
        }
        _ => None,
    }
}

/// A JSON value, as far as a plan needs it.
#[derive(Deserialize)]
#[serde(untagged)]
enum Json {
    Text(String),
    Object(Entries),
    Other(IgnoredAny),
}

/// An object's entries in order. A map would lose a repeated key, and with it the note that the later one wins.
struct Entries(Vec<(String, Json)>);

impl<'de> Deserialize<'de> for Entries {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Entries {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of patterns and styles")
    }

    fn visit_map<M: MapAccess<'de>>(mut self, mut map: M) -> Result<Self, M::Error> {
        while let Some(entry) = map.next_entry()? {
            self.0.push(entry);
        }
        Ok(self)
    }
}

/// Reads the plan itself, or a config that holds it.
fn tp_plan(text: &str, name: &str) -> Result<Vec<Result<Hint, Error>>, Error> {
    let unreadable = |error| Error::bad(format!("{name} is not a valid tp_plan: {error}")).help(JSON_FORM);
    let Entries(entries) = serde_json::from_str(text).map_err(unreadable)?;
    let plans = entries.iter().filter_map(|(key, value)| match (key.as_str(), value) {
        ("tp_plan" | "_tp_plan" | "base_model_tp_plan", Json::Object(Entries(plan))) => Some(plan),
        _ => None,
    });
    let mut plans: Vec<&Vec<_>> = plans.collect();
    let is_config = entries.iter().any(|(key, _)| key == "model_type");
    if plans.is_empty() && is_config {
        return Err(Error::bad(format!("{name} is a model's config, and holds no tp_plan"))
            .help("save one from Python: json.dump(model.config.base_model_tp_plan, file)"));
    }
    if let Some((key, _)) = entries.iter().find(|(key, _)| !plans.is_empty() && !is_config && !key.ends_with("tp_plan"))
    {
        return Err(Error::bad(format!("{name} has `{}` beside its tp_plan", shortened(key)))
            .help("move it inside, or drop it"));
    }
    if plans.is_empty() {
        plans.push(&entries);
    }
    let hint = |(pattern, style): &(String, Json)| match style {
        Json::Text(style) => {
            Ok(Hint { origin: Some(name.to_owned()), may_omit_base: true, ..Hint::new(pattern, false, style) })
        }
        _ => Err(Error::bad(format!("{name}: the style of `{}` is not text", shortened(pattern))).help(JSON_FORM)),
    };
    Ok(plans.into_iter().flatten().map(hint).collect())
}
