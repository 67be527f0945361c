//! Ops that read a shape, make a tensor of one, or give the same elements another.

use shardwright_base::{Error, Result, ensure};
use shardwright_ir::{DType, MAX_DIMS, Tensor, TensorType, ValueId};

use super::Takes::{Float, Floats, Int, Ints, OneOf, Text};
use super::{Call, FLAG, Rule, Takes, dims, lengths, op};
use crate::node::Attribute;

const BLOCKS: &[(&str, Takes)] = &[("blocksize", Int), ("mode", Text(&["DCR", "CRD"]))];

pub(super) const RULES: &[Rule] = &[
    // Its value is taken for an initializer when the file is opened.
    op("Constant", 11, 0, |c| c.x()).takes(&[
        ("value", Takes::Tensor),
        ("value_float", Float),
        ("value_floats", Floats),
        ("value_int", Int),
        ("value_ints", Ints),
    ]),
    op("ConstantOfShape", 9, 1, constant_of_shape).takes(&[("value", Takes::Tensor)]).knowing(&[0]),
    op("Range", 11, 3, range).takes(&[("stash_type", OneOf(&[1]))]).knowing(&[0, 1, 2]),
    op("Shape", 1, 1, shape).takes(&[("start", Int), ("end", Int)]),
    op("Size", 1, 1, |c| c.constant(Tensor::from_i64(&[], &[c.shape(c.x()?).iter().product::<usize>() as i64])?)),
    op("Reshape", 5, 2, reshape).takes(&[("allowzero", FLAG)]).knowing(&[1]),
    op("Flatten", 11, 1, flatten).takes(&[("axis", Int)]),
    op("Squeeze", 11, 2, squeeze).takes(&[("axes", Ints)]).knowing(&[1]),
    op("Unsqueeze", 11, 2, unsqueeze).takes(&[("axes", Ints)]).knowing(&[1]),
    op("Transpose", 1, 1, transpose).takes(&[("perm", Ints)]),
    op("Expand", 8, 2, expand).knowing(&[1]),
    op("Tile", 6, 2, tile).knowing(&[1]),
    op("DepthToSpace", 11, 1, depth_to_space).takes(BLOCKS),
    op("SpaceToDepth", 1, 1, space_to_depth).takes(BLOCKS),
];

fn constant_of_shape(c: &Call<'_>) -> Result<ValueId> {
    let element = match c.node.attribute("value") {
        Some(Attribute::Tensor(stored)) => c.load(stored)?,
        _ => Tensor::zeros(DType::F32, &[])?,
    };
    c.expand(c.reshape(c.constant(element)?, &[])?, &lengths(&c.required_ints(0)?)?)
}

fn range(c: &Call<'_>) -> Result<ValueId> {
    let dtype = c.dtype(c.x()?);
    let number = |index| {
        let known = c.fixed(index)?.filter(|known| known.tensor().elements() == 1);
        known.ok_or_else(|| Error::bad(format!("its input {index} must be one number")))
    };
    let given = [number(0)?, number(1)?, number(2)?];
    let ([start, limit, step], floats) =
        (given.each_ref().map(|one| one.tensor().to_i64()[0]), given.map(|one| f64::from(one.tensor().to_f32()[0])));
    ensure!(floats[2] != 0.0, "its step is zero");
    let list = if dtype.is_float() {
        let [start, limit, step] = floats;
        c.float_list(((limit - start) / step).ceil() as usize, |index| (start + index as f64 * step) as f32)?
    } else {
        c.list(steps(start, limit, step), |index| start.wrapping_add(index.wrapping_mul(step)))?
    };
    c.cast(list, dtype)
}

/// How many steps from `start` stay short of `end`.
pub(super) fn steps(start: i64, end: i64, step: i64) -> usize {
    if (end > start) == (step > 0) { end.abs_diff(start).div_ceil(step.unsigned_abs()) as usize } else { 0 }
}

fn shape(c: &Call<'_>) -> Result<ValueId> {
    let shape = c.shape(c.x()?);
    let count = shape.len() as i64;
    let clamped = |at: i64| if at < 0 { at + count } else { at }.clamp(0, count);
    let (start, end) = (clamped(c.int("start").unwrap_or(0)), clamped(c.int("end").unwrap_or(count)));
    c.list(steps(start, end, 1), |index| shape[(start + index) as usize] as i64)
}

fn reshape(c: &Call<'_>) -> Result<ValueId> {
    let (own, mut asked) = (c.shape(c.x()?), c.required_ints(1)?);
    ensure!(asked.len() <= MAX_DIMS, "it asks for {} dims, and the limit is {MAX_DIMS}", asked.len());
    let misfit = Error::bad(format!("{own:?} cannot be reshaped to {asked:?}"));
    for (dim, length) in asked.iter_mut().enumerate().filter(|(_, length)| **length == 0 && !c.flag("allowzero")) {
        *length = *own.get(dim).ok_or_else(|| misfit.clone())? as i64;
    }
    let open = asked.iter().position(|&length| length == -1);
    open.into_iter().for_each(|open| asked[open] = 1);
    let mut shape = lengths(&asked).map_err(|_| misfit.clone())?;
    let (elements, rest) = (own.iter().product::<usize>(), TensorType::new(DType::F32, shape.clone())?.elements());
    match open {
        Some(open) if rest > 0 && elements.is_multiple_of(rest) => shape[open] = elements / rest,
        None if rest == elements => {}
        _ => return Err(misfit),
    }
    c.reshape(c.x()?, &shape)
}

fn flatten(c: &Call<'_>) -> Result<ValueId> {
    let shape = c.shape(c.x()?);
    let at = if c.int("axis").unwrap_or(1) == shape.len() as i64 { shape.len() } else { c.axis(1)? };
    c.reshape(c.x()?, &[shape[..at].iter().product(), shape[at..].iter().product()])
}

fn squeeze(c: &Call<'_>) -> Result<ValueId> {
    let shape = c.shape(c.x()?);
    let dropped = match c.listed("axes", 1)?.filter(|axes| !axes.is_empty()) {
        Some(axes) => dims(&axes, shape.len())?,
        None => (0..shape.len()).filter(|&dim| shape[dim] == 1).collect(),
    };
    ensure!(dropped.iter().all(|&dim| shape[dim] == 1), "the dims {dropped:?} of {shape:?} are not all 1");
    c.reshape(c.x()?, &without(&shape, &dropped))
}

/// A shape less some of its dims.
pub(super) fn without(shape: &[usize], dropped: &[usize]) -> Vec<usize> {
    (0..shape.len()).filter(|dim| !dropped.contains(dim)).map(|dim| shape[dim]).collect()
}

fn unsqueeze(c: &Call<'_>) -> Result<ValueId> {
    let (mut shape, axes) = (c.shape(c.x()?), c.listed("axes", 1)?.ok_or_else(|| Error::bad("it has no axes"))?);
    ensure!(axes.len() <= MAX_DIMS, "it adds {} dims, and the limit is {MAX_DIMS}", axes.len());
    let mut added = dims(&axes, shape.len() + axes.len())?;
    added.sort_unstable();
    added.into_iter().for_each(|dim| shape.insert(dim, 1));
    c.reshape(c.x()?, &shape)
}

fn transpose(c: &Call<'_>) -> Result<ValueId> {
    let reversed = || Ok((0..c.shape(c.x()?).len()).rev().collect());
    c.transpose(c.x()?, &c.ints("perm").map_or_else(reversed, lengths)?)
}

/// The shape that is asked for broadcasts too.
fn expand(c: &Call<'_>) -> Result<ValueId> {
    let (own, mut shape) = (c.shape(c.x()?), lengths(&c.required_ints(1)?)?);
    shape.splice(0..0, vec![1; own.len().saturating_sub(shape.len())]);
    for (length, &own) in shape.iter_mut().rev().zip(own.iter().rev()).filter(|(length, _)| **length == 1) {
        *length = own;
    }
    c.expand(c.x()?, &shape)
}

fn tile(c: &Call<'_>) -> Result<ValueId> {
    let (mut x, repeats) = (c.x()?, lengths(&c.required_ints(1)?)?);
    ensure!(repeats.len() == c.shape(x).len(), "it needs a count of repeats for each dim");
    for (dim, &times) in repeats.iter().enumerate().filter(|(_, times)| **times != 1) {
        let shape = c.shape(x);
        let around = |middle: &[usize]| [&shape[..dim], middle, &shape[dim + 1..]].concat();
        let copies = c.expand(c.reshape(x, &around(&[1, shape[dim]]))?, &around(&[times, shape[dim]]))?;
        x = c.reshape(copies, &around(&[times * shape[dim]]))?;
    }
    Ok(x)
}

/// The shape of an image, and the side of its blocks.
fn blocks(c: &Call<'_>) -> Result<([usize; 4], usize)> {
    let shape = c.shape(c.x()?).try_into().map_err(|_| Error::bad("it needs [batch, channels, height, width]"))?;
    let side = c.required("blocksize")?;
    ensure!((1..1 << 10).contains(&side), "its blocksize is {side}, and must be from 1 to 1023");
    Ok((shape, side as usize))
}

fn depth_to_space(c: &Call<'_>) -> Result<ValueId> {
    let ([n, depth, h, w], side) = blocks(c)?;
    let channels = depth / (side * side);
    let (apart, order) = match c.text("mode") {
        "DCR" => ([n, side, side, channels, h, w], [0, 3, 4, 1, 5, 2]),
        _ => ([n, channels, side, side, h, w], [0, 1, 4, 2, 5, 3]),
    };
    c.reshape(c.transpose(c.reshape(c.x()?, &apart)?, &order)?, &[n, channels, h * side, w * side])
}

fn space_to_depth(c: &Call<'_>) -> Result<ValueId> {
    let ([n, channels, h, w], side) = blocks(c)?;
    let order = if c.text("mode") == "DCR" { [0, 3, 5, 1, 2, 4] } else { [0, 1, 3, 5, 2, 4] };
    let apart = c.reshape(c.x()?, &[n, channels, h / side, side, w / side, side])?;
    c.reshape(c.transpose(apart, &order)?, &[n, channels.saturating_mul(side * side), h / side, w / side])
}
