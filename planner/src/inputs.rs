//! Checks of the tensors that a user gives as a model's inputs.

use std::borrow::Cow;
use std::collections::BTreeMap;

use shardwright_base::Error;
use shardwright_ir::{DType, Tensor};

/// Tensors by name: the inputs or the outputs of a run.
pub type Tensors = BTreeMap<String, Tensor>;

/// The name of a language model's one input.
pub const IDS: &str = "input_ids";
/// The most inputs, or elements of one, that a message lists.
const SHOWN: usize = 8;

/// A language model's one input: i32 `[batch, tokens]`, not empty, and within the vocabulary.
pub fn token_ids(given: &Tensors, vocabulary: usize) -> Result<Cow<'_, Tensor>, Error> {
    check_names(given, &[(IDS, format!("`{IDS}` [batch, tokens]"))])?;
    let ids = converted(IDS, &given[IDS], DType::I32)?;
    if ids.shape().len() != 2 || ids.elements() == 0 {
        let cause = format!("the input `{IDS}` has the shape {:?}, but must be [batch, tokens]", ids.shape());
        return Err(Error::bad(cause).help("give at least one row of at least one token"));
    }
    if let Some(id) = ids.to_i64().into_iter().find(|&id| !(0..vocabulary as i64).contains(&id)) {
        let cause = format!("the input `{IDS}` holds {id}, but the model's ids are 0 to {}", vocabulary.max(1) - 1);
        return Err(Error::bad(cause).help("use the model's own tokenizer"));
    }
    Ok(ids)
}

/// Fails unless exactly the wanted inputs are given. Each of those comes with its description.
pub fn check_names(given: &Tensors, wanted: &[(&str, String)]) -> Result<(), Error> {
    let missing: Vec<&str> = wanted.iter().map(|input| input.0).filter(|&name| !given.contains_key(name)).collect();
    let unknown: Vec<&str> =
        given.keys().map(String::as_str).filter(|name| !wanted.iter().any(|input| input.0 == *name)).collect();
    let line = |names: &[&str], fault: &str| {
        let quoted: Vec<String> = names.iter().map(|name| format!("`{name}`")).collect();
        match names.len() {
            0 => None,
            1 => Some(format!("the input {} is {fault}", quoted[0])),
            _ => Some(format!("the inputs {} are {fault}", listed(&quoted))),
        }
    };
    let lines: Vec<String> = [line(&missing, "missing"), line(&unknown, "unknown")].into_iter().flatten().collect();
    if lines.is_empty() {
        return Ok(());
    }
    let typo = unknown.iter().find_map(|&name| Some((name, nearest(name, missing.iter().copied())?)));
    let typo = if let ([name], [meant]) = (&unknown[..], &missing[..]) { Some((*name, *meant)) } else { typo };
    let rename = typo.map(|(name, meant)| format!("rename `{name}` to `{meant}`; ")).unwrap_or_default();
    let all: Vec<String> = wanted.iter().map(|input| input.1.clone()).collect();
    let all = if all.is_empty() { "no input".to_owned() } else { listed(&all) };
    Err(Error::bad(lines.join(", and ")).help(format!("{rename}the model takes {all}")))
}

/// The tensor in another type, if every element is the same number there.
pub fn converted<'a>(name: &str, tensor: &'a Tensor, dtype: DType) -> Result<Cow<'a, Tensor>, Error> {
    if tensor.dtype() == dtype {
        return Ok(Cow::Borrowed(tensor));
    }
    let (from, cast) = (tensor.dtype(), tensor.cast(dtype)?);
    // Wide enough for every i64, so that no saturation or rounding can hide on the way back.
    let whole = |float: f32, integer: i64| float.fract() == 0.0 && float as i128 == i128::from(integer);
    let same = match (from.is_float(), dtype.is_float()) {
        (true, true) => tensor.to_f32().iter().zip(cast.to_f32()).all(|(&a, b)| a == b || a.is_nan() && b.is_nan()),
        (true, false) => tensor.to_f32().iter().zip(cast.to_i64()).all(|(&a, b)| whole(a, b)),
        (false, true) => tensor.to_i64().iter().zip(cast.to_f32()).all(|(&a, b)| whole(b, a)),
        (false, false) => tensor.to_i64() == cast.to_i64(),
    };
    if same {
        return Ok(Cow::Owned(cast));
    }
    let cause = format!("the input `{name}` is {from}, and the model's {dtype} would change some of its elements");
    Err(Error::bad(cause).help(format!("save it as {dtype}")))
}

/// A tensor's first elements.
pub fn brief(tensor: &Tensor) -> String {
    let elements: Vec<String> = if tensor.dtype().is_float() {
        tensor.to_f32().iter().map(f32::to_string).collect()
    } else {
        tensor.to_i64().iter().map(i64::to_string).collect()
    };
    format!("[{}]", listed(&elements))
}

pub(crate) fn listed(items: &[String]) -> String {
    let more = if items.len() > SHOWN { format!(" and {} more", items.len() - SHOWN) } else { String::new() };
    items[..items.len().min(SHOWN)].join(", ") + &more
}

/// The known name that a typo most resembles, if any does.
pub(crate) fn nearest<'a>(typed: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let likeness = |name: &&str| strsim::jaro_winkler(&typed.to_lowercase(), &name.to_lowercase());
    known.max_by(|a, b| likeness(a).total_cmp(&likeness(b))).filter(|name| likeness(name) > 0.7)
}
