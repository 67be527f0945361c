//! Kernels whose results are integers or booleans. Every such type is computed as i64, and cut to its width.

use shardwright_ir::{Binary, DType, Error, Op, Reduction, Shape, Unary};

use super::lanes::Lanes;
use super::walk::{Walk, strides};
use super::{Call, View, no_kernel, pointwise};

pub(super) fn run<L: Lanes>(lanes: L, call: &Call<'_>, out: &mut [u8]) -> Result<(), Error> {
    let (x, result) = ((call.operand)(0), &call.result);
    match *call.op {
        Op::Unary(Unary::IsNan) => lanes.enabled(
            #[inline(always)]
            || out.iter_mut().zip(x.elements::<f32>()).for_each(|(out, x)| *out = x.is_nan().into()),
        ),
        Op::Unary(function) => {
            for at in 0..out.len() / x.dtype.bytes() {
                x.dtype.set_integer(out, at, function.of_integer(x.dtype.integer(x.bytes, at))?);
            }
        }
        Op::Binary(function) if x.dtype.is_float() => {
            let operands = [&x, &(call.operand)(1)];
            match function {
                Binary::Equal => pointwise::zip(lanes, operands, result.shape, out, |a, b| (a == b).into()),
                Binary::Less => pointwise::zip(lanes, operands, result.shape, out, |a, b| (a < b).into()),
                Binary::LessOrEqual => pointwise::zip(lanes, operands, result.shape, out, |a, b| (a <= b).into()),
                other => return Err(no_kernel(&other)),
            }
        }
        Op::Binary(function) => binary(function, [&x, &(call.operand)(1)], result, out)?,
        Op::Reduce { reduction, ref dims, .. } => reduce(reduction, &x, dims, out),
        ref other => return Err(no_kernel(other)),
    }
    Ok(())
}

fn binary(function: Binary, [a, b]: [&View<'_>; 2], result: &View<'_>, out: &mut [u8]) -> Result<(), Error> {
    let dims = result.shape.len();
    let walk = Walk::new(result.shape, [&strides(a.shape, dims), &strides(b.shape, dims)]);
    let (length, [a_step, b_step]) = (walk.length, walk.steps);
    for (out, [i, j]) in out.chunks_exact_mut(length * result.dtype.bytes()).zip(walk) {
        for at in 0..length {
            let (a, b) = (a.dtype.integer(a.bytes, i + at * a_step), b.dtype.integer(b.bytes, j + at * b_step));
            result.dtype.set_integer(out, at, function.of_integers(a, b)?);
        }
    }
    Ok(())
}

fn reduce(reduction: Reduction, x: &View<'_>, dims: &[usize], out: &mut [u8]) {
    let (least, most) = match x.dtype {
        DType::Bool => (0, 1),
        DType::U8 => (0, u8::MAX.into()),
        DType::I32 => (i32::MIN.into(), i32::MAX.into()),
        _ => (i64::MIN, i64::MAX),
    };
    let (identity, combine): (i64, fn(i64, i64) -> i64) = match reduction {
        Reduction::Max => (least, i64::max),
        Reduction::Min => (most, i64::min),
        _ => (0, i64::wrapping_add),
    };
    (0..out.len() / x.dtype.bytes()).for_each(|at| x.dtype.set_integer(out, at, identity));
    let kept: Shape = x.shape.iter().enumerate().map(|(dim, &n)| if dims.contains(&dim) { 1 } else { n }).collect();
    let walk = Walk::new(x.shape, [&strides(x.shape, kept.len()), &strides(&kept, kept.len())]);
    let (length, step) = (walk.length, walk.steps[1]);
    for [from, to] in walk {
        for (from, to) in (0..length).map(|at| (from + at, to + at * step)) {
            x.dtype.set_integer(out, to, combine(x.dtype.integer(out, to), x.dtype.integer(x.bytes, from)));
        }
    }
}
