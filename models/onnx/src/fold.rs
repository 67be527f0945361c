//! Computes ops on small constants, an element at a time: shape arithmetic, positions, masks and rotary tables.

use shardwright_base::{Result, ensure};
use shardwright_ir::{Binary, Op, Reduction, Shape, Tensor, TensorType, Unary};

/// The result of an op whose operands have passed its type rule, or none if it is left to the ranks.
pub(super) fn evaluate(op: &Op, operands: &[&Tensor], ty: &TensorType) -> Result<Option<Tensor>> {
    let (x, shape) = (operands[0], &ty.shape(&[])[..]);
    let with = |at: &[usize], dim: usize, index: usize| {
        let mut at = Shape::from_slice(at);
        at[dim] = index;
        at
    };
    Ok(Some(match *op {
        Op::Cast(dtype) => x.cast(dtype)?,
        Op::Reshape => Tensor::from_bytes(x.dtype(), shape, x.bytes())?,
        Op::Expand => expanded(x, shape)?,
        Op::Transpose { ref order, .. } => moved(ty, |at| {
            let mut from = Shape::from_slice(at);
            order.iter().zip(at).for_each(|(&dim, &index)| from[dim] = index);
            Ok(element(x, &from))
        })?,
        Op::Slice { dim, start, .. } => moved(ty, |at| Ok(element(x, &with(at, dim, start + at[dim]))))?,
        Op::Concat { dim, .. } => {
            let along = |&part: &&'_ Tensor| 0..part.shape()[dim];
            let places: Vec<_> =
                operands.iter().flat_map(|part| along(part).map(move |index| (*part, index))).collect();
            moved(ty, |at| Ok(element(places[at[dim]].0, &with(at, dim, places[at[dim]].1))))?
        }
        Op::Where => moved(ty, |at| Ok(element(operands[if element(x, at) == [0] { 2 } else { 1 }], at)))?,
        Op::Gather { dim, .. } => moved(ty, |at| {
            let (within, after) = at[dim..].split_at(operands[1].shape().len());
            let row = index(integer(operands[1], within), x.shape()[dim])?;
            Ok(element(x, &[&at[..dim], &[row], after].concat()))
        })?,
        Op::GatherNd { batch_dims, .. } => moved(ty, |at| {
            let leading = operands[1].shape().len() - 1;
            let mut from = Shape::from_slice(&at[..batch_dims]);
            for coordinate in 0..operands[1].shape()[leading] {
                let given = integer(operands[1], &[&at[..leading], &[coordinate]].concat());
                from.push(index(given, x.shape()[from.len()])?);
            }
            from.extend_from_slice(&at[leading..]);
            Ok(element(x, &from))
        })?,
        Op::Unary(function) => return unary(function, x, ty),
        Op::Binary(function) => binary(function, &expanded(x, shape)?, &expanded(operands[1], shape)?, ty)?,
        // An outer product, as of positions and rotary frequencies.
        Op::MatMul { transposed: false, alpha, .. }
            if operands.len() == 2 && x.shape().last() == Some(&1) && alpha.get() == 1.0 =>
        {
            return evaluate(&Op::Binary(Binary::Mul), operands, ty);
        }
        _ if x.dtype().is_float() || x.elements() == 0 => return Ok(None),
        Op::CumSum { dim, .. } => {
            let (mut sums, inner) = (x.to_i64(), shape[dim + 1..].iter().product::<usize>());
            for at in (0..sums.len()).filter(|at| at / inner % shape[dim] > 0) {
                sums[at] = sums[at].wrapping_add(sums[at - inner]);
            }
            Tensor::from_i64(shape, &sums)?.cast(x.dtype())?
        }
        Op::Product { .. } => reduced(Binary::Mul, x, shape)?,
        Op::Reduce { reduction, keep: true, .. } => {
            let function = match reduction {
                Reduction::Max => Binary::Max,
                Reduction::Min => Binary::Min,
                _ => Binary::Add,
            };
            reduced(function, x, shape)?
        }
        _ => return Ok(None),
    }))
}

/// An index that may count from the end of a dim.
pub(super) fn index(index: i64, length: usize) -> Result<usize> {
    let length = length as i64;
    ensure!((-length..length).contains(&index), "the index {index} is out of range for a dim of {length}");
    Ok(if index < 0 { index + length } else { index } as usize)
}

/// Calls `visit` with every index of a shape, in row-major order.
fn for_each(shape: &[usize], mut visit: impl FnMut(usize, &[usize]) -> Result<()>) -> Result<()> {
    let mut at = Shape::from_elem(0, shape.len());
    for position in 0..shape.iter().product() {
        visit(position, &at)?;
        for (index, &length) in at.iter_mut().zip(shape).rev() {
            *index = if *index + 1 == length { 0 } else { *index + 1 };
            if *index > 0 {
                break;
            }
        }
    }
    Ok(())
}

/// The row-major position of an index in a shape that broadcasts to it.
fn position(shape: &[usize], at: &[usize]) -> usize {
    let step = |before, (&length, &index)| if length == 1 { before } else { before * length + index };
    shape.iter().zip(&at[at.len() - shape.len()..]).fold(0, step)
}

fn element<'a>(x: &'a Tensor, at: &[usize]) -> &'a [u8] {
    &x.bytes()[position(x.shape(), at) * x.dtype().bytes()..][..x.dtype().bytes()]
}

fn integer(x: &Tensor, at: &[usize]) -> i64 {
    x.dtype().integer(element(x, at), 0)
}

/// A tensor each of whose elements comes from somewhere else.
fn moved<'a>(ty: &TensorType, source: impl Fn(&[usize]) -> Result<&'a [u8]>) -> Result<Tensor> {
    let (shape, width) = (ty.shape(&[]), ty.dtype().bytes());
    let mut out = Tensor::zeros(ty.dtype(), &shape)?;
    let bytes = out.bytes_mut();
    for_each(&shape, |position, at| source(at).map(|from| bytes[position * width..][..width].copy_from_slice(from)))?;
    Ok(out)
}

fn expanded(x: &Tensor, shape: &[usize]) -> Result<Tensor> {
    moved(&TensorType::new(x.dtype(), shape.iter().copied())?, |at| Ok(element(x, at)))
}

fn unary(function: Unary, x: &Tensor, ty: &TensorType) -> Result<Option<Tensor>> {
    if !x.dtype().is_float() {
        let elements = x.to_i64().into_iter().map(|x| function.of_integer(x)).collect::<Result<Vec<_>, _>>()?;
        return Ok(Some(Tensor::from_i64(x.shape(), &elements)?.cast(ty.dtype())?));
    }
    let apply: fn(f32) -> f32 = match function {
        Unary::Neg => |x| -x,
        Unary::Abs => f32::abs,
        Unary::Relu => |x| Binary::Max.of_floats(x, 0.0),
        Unary::Exp => f32::exp,
        Unary::Log => f32::ln,
        Unary::Sqrt => f32::sqrt,
        Unary::Sin => f32::sin,
        Unary::Cos => f32::cos,
        Unary::Reciprocal => f32::recip,
        Unary::Floor => f32::floor,
        Unary::Round => f32::round_ties_even,
        _ => return Ok(None),
    };
    let elements: Vec<f32> = x.to_f32().into_iter().map(apply).collect();
    Ok(Some(Tensor::from_f32(x.shape(), &elements)?.cast(ty.dtype())?))
}

fn binary(function: Binary, a: &Tensor, b: &Tensor, ty: &TensorType) -> Result<Tensor> {
    let wide = if a.dtype().is_float() {
        let elements = a.to_f32().into_iter().zip(b.to_f32()).map(|(a, b)| function.of_floats(a, b));
        Tensor::from_f32(a.shape(), &elements.collect::<Vec<_>>())?
    } else {
        let elements = a.to_i64().into_iter().zip(b.to_i64()).map(|(a, b)| function.of_integers(a, b));
        Tensor::from_i64(a.shape(), &elements.collect::<Result<Vec<_>, _>>()?)?
    };
    Ok(wide.cast(ty.dtype())?)
}

/// Combines the integers of `x` that broadcast from each element of `shape`.
fn reduced(function: Binary, x: &Tensor, shape: &[usize]) -> Result<Tensor> {
    let mut results = vec![None; shape.iter().product()];
    for_each(x.shape(), |_, at| {
        let (result, term) = (&mut results[position(shape, at)], integer(x, at));
        *result = Some(result.map_or(Ok(term), |before| function.of_integers(before, term))?);
        Ok(())
    })?;
    Ok(Tensor::from_i64(shape, &results.into_iter().flatten().collect::<Vec<_>>())?.cast(x.dtype())?)
}
