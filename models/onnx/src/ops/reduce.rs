//! Ops that combine the elements along some dims.

use shardwright_base::{Error, Result};
use shardwright_ir::Binary::{Div, Less, Mul, Sub};
use shardwright_ir::Reduction::{Max, Min, Sum};
use shardwright_ir::{Binary, Tensor, Unary, ValueId};

use super::Takes::{Int, Ints};
use super::shape::without;
use super::{Call, FLAG, Rule, Takes, dim, dims, op};

const AXIS: &[(&str, Takes)] = &[("axis", Int)];
const ARG: &[(&str, Takes)] = &[("axis", Int), ("keepdims", FLAG), ("select_last_index", FLAG)];

const fn reduction(name: &'static str, lower: fn(&Call<'_>) -> Result<ValueId>) -> Rule {
    op(name, 11, 2, lower).takes(&[("axes", Ints), ("keepdims", FLAG), ("noop_with_empty_axes", FLAG)]).knowing(&[1])
}

pub(super) const RULES: &[Rule] = &[
    reduction("ReduceSum", |c| over(c, |x, dims| c.reduce(Sum, x, dims))),
    reduction("ReduceMax", |c| over(c, |x, dims| c.reduce(Max, x, dims))),
    reduction("ReduceMin", |c| over(c, |x, dims| c.reduce(Min, x, dims))),
    reduction("ReduceMean", |c| over(c, |x, dims| mean(c, x, dims))),
    reduction("ReduceProd", |c| over(c, |x, dims| dims.iter().try_fold(x, |x, &dim| c.op(|b| b.product(x, dim)))))
        .in_f32(),
    reduction("ReduceL1", |c| over(c, |x, dims| c.reduce(Sum, c.unary(Unary::Abs, x)?, dims))),
    reduction("ReduceL2", |c| over(c, |x, dims| c.unary(Unary::Sqrt, squares(c, x, dims)?))).in_f32(),
    reduction("ReduceSumSquare", |c| over(c, |x, dims| squares(c, x, dims))).in_f32(),
    reduction("ReduceLogSum", |c| over(c, |x, dims| c.unary(Unary::Log, c.reduce(Sum, x, dims)?))).in_f32(),
    reduction("ReduceLogSumExp", |c| over(c, |x, dims| log_sum_exp(c, x, dims))).in_f32(),
    op("ArgMax", 11, 1, |c| arg_extreme(c, true)).takes(ARG),
    op("ArgMin", 11, 1, |c| arg_extreme(c, false)).takes(ARG),
    op("CumSum", 11, 2, cumulative_sum).takes(&[("exclusive", FLAG), ("reverse", FLAG)]).knowing(&[1]),
    op("Softmax", 11, 1, |c| by_rows(c, |x, dim| c.op(|b| b.softmax(x, dim)))).takes(AXIS),
    op("LogSoftmax", 11, 1, |c| by_rows(c, |x, dim| log_softmax(c, x, dim))).takes(AXIS).in_f32(),
];

/// Applies a reduction that keeps its dims, to those that the node lists.
fn over(c: &Call<'_>, reduce: impl FnOnce(ValueId, &[usize]) -> Result<ValueId>) -> Result<ValueId> {
    let (x, axes) = (c.x()?, c.listed("axes", 1)?.unwrap_or_default());
    let count = c.shape(x).len();
    let all = axes.is_empty() && !c.flag("noop_with_empty_axes");
    let dims = if all { (0..count).collect() } else { dims(&axes, count)? };
    dropped(c, reduce(x, &dims)?, &dims)
}

fn dropped(c: &Call<'_>, kept: ValueId, dims: &[usize]) -> Result<ValueId> {
    if c.int("keepdims") == Some(0) { c.reshape(kept, &without(&c.shape(kept), dims)) } else { Ok(kept) }
}

fn mean(c: &Call<'_>, x: ValueId, dims: &[usize]) -> Result<ValueId> {
    if c.dtype(x).is_float() {
        return c.mean(x, dims);
    }
    let count = dims.iter().map(|&dim| c.shape(x)[dim] as i64).product();
    let count = c.constant(Tensor::from_i64(&[], &[count])?)?;
    c.cast(c.binary(Div, c.reduce(Sum, c.cast(x, c.dtype(count))?, dims)?, count)?, c.dtype(x))
}

fn squares(c: &Call<'_>, x: ValueId, dims: &[usize]) -> Result<ValueId> {
    c.reduce(Sum, c.binary(Mul, x, x)?, dims)
}

/// The largest element is taken out first, so that no term overflows, unless it is infinite itself.
fn log_sum_exp(c: &Call<'_>, x: ValueId, dims: &[usize]) -> Result<ValueId> {
    let largest = c.reduce(Max, x, dims)?;
    let is_finite = c.with(Less, c.unary(Unary::Abs, largest)?, f32::INFINITY)?;
    let shift = c.choose(is_finite, largest, c.scalar(x, 0.0)?)?;
    let sum = c.reduce(Sum, c.unary(Unary::Exp, c.binary(Sub, x, shift)?)?, dims)?;
    c.binary(Binary::Add, c.unary(Unary::Log, sum)?, shift)
}

/// The largest element's term is 1, and would swallow the others' if they are tiny. So they are summed alone, and
/// `ln(1 + sum)` is the softplus of that sum's logarithm.
fn log_softmax(c: &Call<'_>, x: ValueId, dim: usize) -> Result<ValueId> {
    let shifted = c.binary(Sub, x, c.reduce(Max, x, &[dim])?)?;
    let is_largest = c.cast(c.with(Binary::Equal, shifted, 0.0)?, c.dtype(x))?;
    let others = c.reduce(Sum, c.binary(Sub, c.unary(Unary::Exp, shifted)?, is_largest)?, &[dim])?;
    let rest = c.binary(Binary::Add, others, c.with(Sub, c.reduce(Sum, is_largest, &[dim])?, 1.0)?)?;
    c.binary(Sub, shifted, c.unary(Unary::Softplus, c.unary(Unary::Log, rest)?)?)
}

/// Before opset 13, a softmax's row is all the dims from its axis on.
fn by_rows(c: &Call<'_>, apply: impl FnOnce(ValueId, usize) -> Result<ValueId>) -> Result<ValueId> {
    let x = c.x()?;
    if c.opset >= 13 {
        return apply(x, c.axis(-1)?);
    }
    let (shape, dim) = (c.shape(x), c.axis(1)?);
    let rows = c.reshape(x, &[&shape[..dim], &[shape[dim..].iter().product()]].concat())?;
    c.reshape(apply(rows, dim)?, &shape)
}

fn arg_extreme(c: &Call<'_>, largest: bool) -> Result<ValueId> {
    let (x, dim) = (c.x()?, c.axis(0)?);
    dropped(c, c.op(|b| b.arg_extreme(x, dim, largest, c.flag("select_last_index")))?, &[dim])
}

fn cumulative_sum(c: &Call<'_>) -> Result<ValueId> {
    let mut shape = c.shape(c.x()?);
    let dim = dim(c.fixed_int(1)?.ok_or_else(|| Error::bad("it has no axis"))?, shape.len())?;
    let length = std::mem::replace(&mut shape[dim], 1);
    let turned = |x| if c.flag("reverse") { c.stepped(x, dim, length as i64 - 1, length, -1) } else { Ok(x) };
    let mut x = turned(c.x()?)?;
    if c.flag("exclusive") && length > 0 {
        x = c.concat(&[c.expand(c.scalar(x, 0.0)?, &shape)?, c.stepped(x, dim, 0, length - 1, 1)?], dim)?;
    }
    turned(c.op(|b| b.cumulative_sum(x, dim))?)
}
