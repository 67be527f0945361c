//! Ops that take parts of a tensor, or put parts together.

use shardwright_base::{Error, Result, ensure};
use shardwright_ir::{Binary, DType, ValueId};

use super::Takes::{Int, Ints, Text};
use super::shape::steps;
use super::{ANY, Call, FLAG, Rule, dims, lengths, op, several};

pub(super) const RULES: &[Rule] = &[
    op("Slice", 11, 5, slice).knowing(&[1, 2, 3, 4]),
    several("Split", 11, [2, ANY], split).takes(&[("axis", Int), ("split", Ints), ("num_outputs", Int)]).knowing(&[1]),
    op("Concat", 11, ANY, |c| c.concat(&c.all()?, c.axis(c.required("axis")?)?)).takes(&[("axis", Int)]),
    op("Gather", 11, 2, |c| c.gather(c.x()?, c.input(1)?, c.axis(0)?)).takes(&[("axis", Int)]),
    op("GatherElements", 11, 2, gather_elements).takes(&[("axis", Int)]),
    op("GatherND", 11, 2, gather_nd).takes(&[("batch_dims", Int)]),
    op("Pad", 11, 4, pad).takes(&[("mode", Text(&["constant", "reflect", "edge", "wrap"]))]).knowing(&[1, 3]),
    op("Trilu", 14, 2, trilu).takes(&[("upper", FLAG)]),
];

/// The dims that an input lists, or else the first so many.
fn listed_dims(c: &Call<'_>, input: usize, default: usize) -> Result<Vec<usize>> {
    dims(&c.fixed_ints(input)?.unwrap_or_else(|| (0..default as i64).collect()), c.shape(c.x()?).len())
}

fn slice(c: &Call<'_>) -> Result<ValueId> {
    let (mut x, starts, ends) = (c.x()?, c.required_ints(1)?, c.required_ints(2)?);
    let dims = listed_dims(c, 3, starts.len())?;
    let strides = c.fixed_ints(4)?.unwrap_or_else(|| vec![1; dims.len()]);
    ensure!([starts.len(), ends.len(), strides.len()] == [dims.len(); 3], "its lists differ in length");
    ensure!(!strides.contains(&0), "a step is zero");
    for (at, dim) in dims.into_iter().enumerate() {
        let (length, step) = (c.shape(x)[dim] as i64, strides[at]);
        let [start, end] = [starts[at], ends[at]].map(|place| if place < 0 { place + length } else { place });
        let (start, end) = match step {
            _ if length == 0 => (0, 0),
            1.. => (start.clamp(0, length), end.clamp(0, length)),
            _ => (start.clamp(0, length - 1), end.clamp(-1, length - 1)),
        };
        x = c.stepped(x, dim, start, steps(start, end, step), step)?;
    }
    Ok(x)
}

fn split(c: &Call<'_>) -> Result<Vec<ValueId>> {
    let (x, dim, count) = (c.x()?, c.axis(0)?, c.node.outputs.len());
    let length = c.shape(x)[dim];
    ensure!(c.int("num_outputs").is_none_or(|asked| asked == count as i64), "`num_outputs` is not its {count} outputs");
    let even = length.div_ceil(count);
    let parts = match c.listed("split", 1)? {
        Some(parts) => lengths(&parts)?,
        None => (0..count).map(|part| even.min(length.saturating_sub(part * even))).collect(),
    };
    let covers = parts.len() == count && parts.iter().try_fold(length, |left, &part| left.checked_sub(part)) == Some(0);
    ensure!(covers, "its {count} parts do not add up to the dim's {length} elements");
    let mut end = 0;
    let part = |length: usize| {
        end += length;
        c.stepped(x, dim, (end - length) as i64, length, 1)
    };
    parts.into_iter().map(part).collect()
}

/// Each element has its own coordinates, but for the one that the indices give.
fn gather_elements(c: &Call<'_>) -> Result<ValueId> {
    let (x, dim, indices) = (c.x()?, c.axis(0)?, c.cast(c.input(1)?, DType::I64)?);
    let shape = c.shape(indices);
    ensure!(shape.len() == c.shape(x).len(), "the indices must have as many dims as the data");
    let column = [&shape[..], &[1]].concat();
    let coordinate = |other: usize| match other == dim {
        true => c.reshape(indices, &column),
        false => c.expand(c.along(c.list(shape[other], |index| index)?, other, column.len())?, &column),
    };
    let coordinates = c.concat(&(0..shape.len()).map(coordinate).collect::<Result<Vec<_>>>()?, shape.len())?;
    c.op(|b| b.gather_nd(x, coordinates, 0))
}

fn gather_nd(c: &Call<'_>) -> Result<ValueId> {
    let (x, indices, batch_dims) = (c.x()?, c.input(1)?, lengths(&[c.int("batch_dims").unwrap_or(0)])?[0]);
    c.op(|b| b.gather_nd(x, indices, batch_dims))
}

fn pad(c: &Call<'_>) -> Result<ValueId> {
    let (mut x, pads) = (c.x()?, c.required_ints(1)?);
    let dims = listed_dims(c, 3, c.shape(x).len())?;
    ensure!(pads.len() == 2 * dims.len(), "it has {} pads for {} dims", pads.len(), dims.len());
    lengths(&pads.iter().map(|pad| pad.saturating_abs()).collect::<Vec<_>>())?;
    for (at, &dim) in dims.iter().enumerate() {
        // A negative pad crops.
        let (before, after) = (pads[at], pads[at + dims.len()]);
        let (left, mut sides) = (c.shape(x)[dim] as i64 + before.min(0) + after.min(0), [before.max(0), after.max(0)]);
        if left < 0 {
            // What is cropped past the far end comes off the padding there.
            sides = [left + sides[0] + sides[1], 0];
            ensure!(sides[0] >= 0, "it crops more than all of dim {dim}");
        }
        x = c.stepped(x, dim, -before.min(0), left.max(0) as usize, 1)?;
        if sides != [0, 0] {
            x = if c.text("mode") == "constant" { filled(c, x, dim, sides) } else { repeated(c, x, dim, sides) }?;
        }
    }
    Ok(x)
}

fn filled(c: &Call<'_>, x: ValueId, dim: usize, [before, after]: [i64; 2]) -> Result<ValueId> {
    let element = c.reshape(c.optional(2).map_or_else(|| c.scalar(x, 0.0), Ok)?, &[])?;
    let side = |length: i64| {
        let mut shape = c.shape(x);
        shape[dim] = length as usize;
        (length > 0).then(|| c.expand(element, &shape))
    };
    c.concat(&[side(before), Some(Ok(x)), side(after)].into_iter().flatten().collect::<Result<Vec<_>>>()?, dim)
}

fn repeated(c: &Call<'_>, x: ValueId, dim: usize, [before, after]: [i64; 2]) -> Result<ValueId> {
    let last = (c.shape(x)[dim] as i64) - 1;
    if last < 0 {
        return Err(Error::bad(format!("dim {dim} is empty, and has nothing to pad with")));
    }
    let source = |index: i64| match c.text("mode") {
        "wrap" => (index - before).rem_euclid(last + 1),
        "reflect" if last > 0 => last - ((index - before).rem_euclid(2 * last) - last).abs(),
        _ => (index - before).clamp(0, last),
    };
    c.gather(x, c.list((before + last + 1 + after) as usize, source)?, dim)
}

fn trilu(c: &Call<'_>) -> Result<ValueId> {
    let x = c.x()?;
    let [.., rows, columns] = c.shape(x)[..] else { return Err(Error::bad("it needs at least two dims")) };
    let (row, column) = (c.along(c.list(rows, |index| index)?, 0, 2)?, c.list(columns, |index| index)?);
    let diagonal = c.optional(1).map_or(Ok(row), |k| c.binary(Binary::Add, row, c.reshape(k, &[])?))?;
    let (less, more) = if c.int("upper") == Some(0) { (column, diagonal) } else { (diagonal, column) };
    c.choose(c.binary(Binary::LessOrEqual, less, more)?, x, c.scalar(x, 0.0)?)
}
