//! From the tensors that a user gives to those that a planned graph takes.

use std::borrow::Cow;

use shardwright_ir::{DType, Op, Tensor};

use crate::{Error, Planned, Tensors};

const IDS: &str = "input_ids";
/// The most inputs, or elements of one, that a message lists.
const SHOWN: usize = 8;

/// Whether a forward pass is a language model's, the only kind whose length may vary from run to run.
pub(crate) fn is_language(planned: &Planned) -> bool {
    planned.subject.forward.is_some() && !planned.graph.sizes().is_empty()
}

/// The graph's inputs. Those given are checked against the plan, and converted where that loses nothing.
pub(crate) fn conform<'a>(planned: &'a Planned, given: &'a Tensors) -> Result<Vec<(&'a str, Cow<'a, Tensor>)>, Error> {
    if is_language(planned) {
        return of_language(planned, given);
    }
    let (graph, fixed) = (&planned.graph, planned.subject.forward.iter().flat_map(|shape| &shape.values));
    let inputs = || graph.values().map(|value| graph.node(value)).filter(|node| *node.op() == Op::Input);
    let text = |name: &str, dtype: DType, shape: &[usize]| format!("`{name}` {dtype}{shape:?}");
    let mut names: Vec<_> = inputs().map(|n| (n.path(), text(n.path(), n.ty().dtype(), &n.ty().shape(&[])))).collect();
    names.extend(fixed.clone().map(|(name, tensor)| (name.as_str(), text(name, tensor.dtype(), tensor.shape()))));
    check_names(given, &names)?;
    let again = "give inputs like those that it was made for, or plan or partition again with --input";
    for (name, planned_for) in fixed {
        let tensor = converted(name, &given[name], planned_for.dtype())?;
        if *tensor != *planned_for {
            let (ours, theirs) = (brief(planned_for), brief(&tensor));
            let cause = format!("the input `{name}` decides shapes: it is {theirs}, but the plan was made for {ours}");
            return Err(Error::bad(cause).help(again));
        }
    }
    let take = |node: &'a shardwright_ir::Node| {
        let (name, ty, shape) = (node.path(), node.ty(), given[node.path()].shape());
        let fits = |(size, &length): (&shardwright_ir::Size, &usize)| {
            length == size.bound() || size.symbol().is_some() && length < size.bound()
        };
        if shape.len() != ty.dims() || !ty.sizes().iter().zip(shape).all(fits) {
            let cause = format!("the input `{name}` has the shape {shape:?}, but the plan takes {:?}", ty.shape(&[]));
            return Err(Error::bad(cause).help(again));
        }
        Ok((name, converted(name, &given[name], ty.dtype())?))
    };
    inputs().map(take).collect()
}

/// Rows of zeros fill a batch that is smaller than the plan's.
fn of_language<'a>(planned: &Planned, given: &Tensors) -> Result<Vec<(&'a str, Cow<'a, Tensor>)>, Error> {
    let graph = &planned.graph;
    let shapes = graph.find(IDS).map(|ids| [ids, graph.outputs()[0].value].map(|value| graph.ty(value).shape(&[])));
    let Some([&[batch, most], &[_, _, vocabulary]]) = shapes.as_ref().map(|both| both.each_ref().map(|s| &s[..]))
    else {
        return Err(Error::bad("the plan is not for a language model's forward pass"));
    };
    let ids = token_ids(given, vocabulary)?;
    let (rows, tokens) = (ids.shape()[0], ids.shape()[1]);
    if rows > batch || tokens > most {
        let cause = format!("the input `{IDS}` is {rows} x {tokens} tokens, but the plan takes up to {batch} x {most}");
        return Err(Error::bad(cause).help("give fewer, or plan or partition again with a larger --batch or --seq"));
    }
    let mut padded = Tensor::zeros(DType::I32, &[batch, tokens])?;
    padded.bytes_mut()[..ids.bytes().len()].copy_from_slice(ids.bytes());
    let positions: Vec<i32> = (0..batch * tokens).map(|at| (at % tokens) as i32).collect();
    Ok(vec![(IDS, Cow::Owned(padded)), ("positions", Cow::Owned(Tensor::from_i32(&[batch, tokens], &positions)?))])
}

/// A language model's one input: i32 `[batch, tokens]`, not empty, and within the vocabulary.
pub(crate) fn token_ids(given: &Tensors, vocabulary: usize) -> Result<Cow<'_, Tensor>, Error> {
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
pub(super) fn check_names(given: &Tensors, wanted: &[(&str, String)]) -> Result<(), Error> {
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
    let slip = unknown.iter().find_map(|&name| Some((name, nearest(name, missing.iter().copied())?)));
    let slip = if let ([name], [meant]) = (&unknown[..], &missing[..]) { Some((*name, *meant)) } else { slip };
    let rename = slip.map(|(name, meant)| format!("rename `{name}` to `{meant}`; ")).unwrap_or_default();
    let all: Vec<String> = wanted.iter().map(|input| input.1.clone()).collect();
    let all = if all.is_empty() { "no input".to_owned() } else { listed(&all) };
    Err(Error::bad(lines.join(", and ")).help(format!("{rename}the model takes {all}")))
}

/// The tensor in another type, if every element is the same number there.
pub(super) fn converted<'a>(name: &str, tensor: &'a Tensor, dtype: DType) -> Result<Cow<'a, Tensor>, Error> {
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
pub(super) fn brief(tensor: &Tensor) -> String {
    let elements: Vec<String> = if tensor.dtype().is_float() {
        tensor.to_f32().iter().map(f32::to_string).collect()
    } else {
        tensor.to_i64().iter().map(i64::to_string).collect()
    };
    format!("[{}]", listed(&elements))
}

pub(super) fn listed(items: &[String]) -> String {
    let more = if items.len() > SHOWN { format!(" and {} more", items.len() - SHOWN) } else { String::new() };
    items[..items.len().min(SHOWN)].join(", ") + &more
}

/// The known name that a slip most resembles, if any does.
pub(super) fn nearest<'a>(typed: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let likeness = |name: &&str| strsim::jaro_winkler(&typed.to_lowercase(), &name.to_lowercase());
    known.max_by(|a, b| likeness(a).total_cmp(&likeness(b))).filter(|name| likeness(name) > 0.7)
}
