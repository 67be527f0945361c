//! A graph with every op that a partition can store.

use shardwright::ir::{Binary, Builder, DType, Error, Graph, Mask, Pooling, Reduction, Tensor, Unary, ValueId, Window};
use shardwright::{Planned, Tensors, plan_graph};

use crate::{on, tensors, wave};

pub(crate) fn inputs() -> Tensors {
    let ids = Tensor::from_i32(&[2, 3], &[0, 1, 2, 2, 0, 1]).unwrap();
    tensors([("x", wave(&[2, 3, 8])), ("ids", ids), ("last", Tensor::from_i32(&[2], &[2, 1]).unwrap())])
}

/// On two ranks, which must split the weights.
pub(crate) fn planned() -> Planned {
    let mut options = on("tp=2");
    options.param_memory = Some(1600);
    plan_graph(every_op().unwrap(), &[], &[], &options).unwrap()
}

fn every_op() -> Result<Graph, Error> {
    let mut builder = Builder::new();
    let b = &mut builder;
    let x = b.input("x", DType::F32, [2, 3, 8])?;
    let (ids, last) = (b.input("ids", DType::I32, [2, 3])?, b.input("last", DType::I32, [2])?);
    let results = [pointwise(b, x)?, indexed(b, x)?, b.module("layer", |b| layer(b, x, ids, last))?, spatial(b, x)?];
    for (index, value) in results.concat().into_iter().enumerate() {
        b.output(&format!("y{index}"), value)?;
    }
    builder.finish()
}

fn pointwise(b: &mut Builder, x: ValueId) -> Result<Vec<ValueId>, Error> {
    use Binary::*;
    use Unary::*;
    let positive = b.unary(Offset(1.5.into()), x)?;
    let mut floats = Vec::new();
    let common =
        [Neg, Abs, Relu, Silu, GeluTanh, Sigmoid, Tanh, Exp, Gelu, Erf, Softplus, Sin, Cos, Floor, Round, Sign];
    for function in common.into_iter().chain([Scale((-3.0).into())]) {
        floats.push(b.unary(function, x)?);
    }
    for function in [Sqrt, Log, Reciprocal] {
        floats.push(b.unary(function, positive)?);
    }
    for function in [Add, Sub, Mul, Div, Max, Min, Rem, Mod] {
        floats.push(b.binary(function, x, positive)?);
    }
    floats.push(b.binary(Pow, positive, x)?);
    let (nan, less) = (b.unary(IsNan, x)?, b.binary(Less, x, floats[2])?);
    let flags = [b.unary(Not, nan)?, less, b.binary(Equal, x, floats[2])?, b.binary(LessOrEqual, x, floats[0])?];
    floats.push(b.choose(less, x, positive)?);
    let integers = b.cast(floats[16], DType::I64)?;
    Ok(vec![b.concat(&floats, 2)?, b.concat(&flags, 2)?, integers, b.unary(Offset(f32::NEG_INFINITY.into()), x)?])
}

fn indexed(b: &mut Builder, x: ValueId) -> Result<Vec<ValueId>, Error> {
    let indices = Tensor::from_i64(&[2, 1], &[2, -3])?;
    let (first, second) = (b.constant(indices.clone())?, b.constant(indices)?);
    let mean = b.mean(x, &[1], true)?;
    let mut results = vec![
        b.gather(x, first, 1)?,
        b.gather_nd(x, second, 1)?,
        b.cumulative_sum(x, 2)?,
        b.product(x, 1)?,
        b.arg_extreme(x, 2, false, true)?,
        b.expand(mean, [2, 2, 8])?,
        b.softmax(x, 1)?,
        b.slice(x, 2, 1..4)?,
    ];
    for reduction in [Reduction::Sum, Reduction::Max, Reduction::Min] {
        results.push(b.reduce(reduction, x, &[0, 2], false)?);
    }
    Ok(results)
}

fn layer(b: &mut Builder, x: ValueId, ids: ValueId, last: ValueId) -> Result<Vec<ValueId>, Error> {
    let (table, gain) = (b.parameter("table", DType::Bf16, [5, 8])?, b.parameter("gain", DType::F32, [8])?);
    let (up, down) = (b.parameter("up", DType::F32, [32, 8])?, b.parameter("down", DType::F32, [32, 8])?);
    let rows = b.embedding(table, ids, DType::F32)?;
    let (rows, x) = (b.rms_norm(rows, gain, 0.25)?, b.layer_norm(x, gain, Some(gain), 0.5)?);
    let wide = b.linear(x, up, None)?;
    let mixed = b.add_matmul(rows, wide, down, 0.5, 0.25)?;
    let heads = b.reshape(mixed, [2, 3, 2, 4])?;
    let turned = b.rotary(heads, ids, &[1.0, 0.1], 0.9)?;
    let cache = b.state("cache", DType::F32, [2, 3, 2, 4])?;
    let cache = b.cache_write(cache, heads, ids)?;
    Ok(vec![
        b.attention([turned, cache, cache], Some(ids), Mask::Window(2), 0.5)?,
        b.attention([turned, heads, heads], None, Mask::None, 0.5)?,
        b.select(mixed, last)?,
        b.cross_entropy(mixed, ids)?,
        b.dropout(mixed, 0.0)?,
    ])
}

fn spatial(b: &mut Builder, x: ValueId) -> Result<Vec<ValueId>, Error> {
    let x = b.transpose(x, &[0, 2, 1])?;
    let (kernel, vector) = (b.parameter("kernel", DType::F32, [4, 4, 2])?, b.parameter("vector", DType::F32, [4])?);
    let mut window = Window::new(&[2]);
    (window.dilations, window.pads) = (vec![2], vec![[1, 3]]);
    let y = b.conv(x, kernel, Some(vector), window, 2)?;
    let y = b.batch_norm(y, [vector; 4], 0.125)?;
    let mut window = Window::new(&[3]);
    (window.strides, window.pads, window.ceil) = (vec![2], vec![[1, 0]], true);
    [Pooling::Max, Pooling::Mean, Pooling::MeanWithPadding]
        .map(|how| b.pool(how, y, window.clone()))
        .into_iter()
        .collect()
}
