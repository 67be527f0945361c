//! One line of JSON Lines.

use serde::Deserialize;
use serde_json::Value;

use shardwright_base::Error;

use crate::IGNORED;

const FORM: &str = r#"give one object a line, such as {"text": "..."} or {"input_ids": [1, 2, 3]}"#;
/// transformers' label for a token that is not a target.
const NO_TARGET: i64 = -100;

pub(crate) enum Record {
    Text(String),
    /// Each label is that of the token in the same place, as in transformers.
    Tokens {
        ids: Vec<u32>,
        labels: Option<Vec<u32>>,
    },
}

/// Other fields are passed over, and a null counts as absent.
#[derive(Deserialize)]
struct Fields {
    text: Option<Value>,
    input_ids: Option<Value>,
    labels: Option<Value>,
    attention_mask: Option<Value>,
}

impl Record {
    pub(crate) fn parse(line: &str, vocabulary: usize) -> Result<Self, Error> {
        let Fields { text, input_ids, labels, attention_mask } = fields(line)?;
        let Some(ids) = input_ids else {
            return match text {
                Some(Value::String(text)) => Ok(Self::Text(text)),
                Some(other) => Err(Error::bad(format!("`text` is {}, not a string", brief(&other))).help(FORM)),
                None => Err(Error::bad("there is neither `text` nor `input_ids`").help(FORM)),
            };
        };
        let ids = integers("input_ids", &ids)?;
        let beside = |field: &str, value: Option<Value>| match value.map(|value| integers(field, &value)).transpose()? {
            Some(list) if list.len() != ids.len() => {
                let cause = format!("`{field}` has {} entries, and `input_ids` has {}", list.len(), ids.len());
                Err(Error::bad(cause).help("give one for each token, in the same place and not shifted"))
            }
            list => Ok(list),
        };
        let labels = beside("labels", labels)?;
        let real = beside("attention_mask", attention_mask)?.map_or(Ok(0..ids.len()), |mask| unpadded(&mask))?;
        if real.len() < 2 {
            return Err(Error::bad(format!("`input_ids` needs at least 2 tokens, and has {}", real.len()))
                .help("remove the line: a token's target is the one after it"));
        }
        let token = |field: &str, id: i64| {
            u32::try_from(id).ok().filter(|&id| (id as usize) < vocabulary).ok_or_else(|| {
                Error::bad(format!("the token {id} in `{field}` is outside the vocabulary of {vocabulary}"))
                    .help("tokenize with this model's tokenizer; only `labels` may hold -100")
            })
        };
        let label = |&id: &i64| if id == NO_TARGET { Ok(IGNORED) } else { token("labels", id) };
        Ok(Self::Tokens {
            ids: ids[real.clone()].iter().map(|&id| token("input_ids", id)).collect::<Result<_, _>>()?,
            labels: labels.map(|labels| labels[real].iter().map(label).collect()).transpose()?,
        })
    }

    /// Whether a line is meant as a record, be it a valid one or not.
    pub(crate) fn is_meant(line: &str) -> bool {
        let line = line.trim_start().trim_start_matches('[').trim_start();
        line.starts_with('{') && ["\"text\"", "\"input_ids\""].iter().any(|field| line.contains(field))
    }
}

fn fields(line: &str) -> Result<Fields, Error> {
    let line = line.trim_end();
    if !line.trim_start().starts_with('{') {
        let help = format!("{FORM}; `jq -c '.[]'` converts a JSON array, and plain text belongs in a .txt file");
        return Err(Error::bad("this is not a JSON object").help(help));
    }
    serde_json::from_str(line).map_err(|error| {
        let cause = error.to_string().replace(" at line 1 column ", " at column ");
        Error::bad(format!("this is not valid JSON: {cause}")).help(FORM)
    })
}

fn integers(field: &str, value: &Value) -> Result<Vec<i64>, Error> {
    let wrong = |what: &str, value| {
        Error::bad(format!("`{field}` {what} {}", brief(value))).help("give a flat list of whole numbers")
    };
    // A column that has passed through floats is written as 12.0.
    let whole = |item: &Value| item.as_i64().or(item.as_f64().filter(|x| x.fract() == 0.0).map(|x| x as i64));
    let items = value.as_array().ok_or_else(|| wrong("is", value))?;
    items.iter().map(|item| whole(item).ok_or_else(|| wrong("holds", item))).collect()
}

/// The tokens between the padding on either side.
fn unpadded(mask: &[i64]) -> Result<std::ops::Range<usize>, Error> {
    let start = mask.iter().take_while(|&&bit| bit == 0).count();
    let end = start + mask[start..].iter().take_while(|&&bit| bit == 1).count();
    if mask[end..].iter().any(|&bit| bit != 0) {
        return Err(Error::bad("`attention_mask` is not one run of ones between zeros")
            .help("only padding can be masked; use `labels` of -100 to leave tokens out of the loss"));
    }
    Ok(start..end)
}

fn brief(value: &Value) -> String {
    let text = value.to_string();
    let shown = text.floor_char_boundary(30);
    format!("{}{}", &text[..shown], if shown < text.len() { "..." } else { "" })
}
