//! From the tensors that a user gives to those that a planned graph takes.

use std::borrow::Cow;

use shardwright_ir::{DType, Op, Tensor};
use shardwright_planner::Planned;
use shardwright_planner::inputs::{IDS, brief, check_names, converted, token_ids};

use crate::{Error, Tensors};

/// Whether a forward pass is a language model's, the only kind whose length may vary from run to run.
pub(crate) fn is_language(planned: &Planned) -> bool {
    planned.task.workload.forward().is_some() && !planned.graph.sizes().is_empty()
}

/// The graph's inputs. Those given are checked against the plan, and converted where that loses nothing.
pub(crate) fn conform<'a>(planned: &'a Planned, given: &'a Tensors) -> Result<Vec<(&'a str, Cow<'a, Tensor>)>, Error> {
    if is_language(planned) {
        return of_language(planned, given);
    }
    let (graph, fixed) = (&planned.graph, planned.task.workload.forward().into_iter().flat_map(|shape| &shape.values));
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
