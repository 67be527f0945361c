//! Products, convolution, pooling and normalisation.

use shardwright_base::{Error, Result, ensure};
use shardwright_ir::Binary::{Add, Mul, Sub};
use shardwright_ir::{DType, Pooling, Reduction, Unary, ValueId, Window};

use super::Takes::{Float, Int, Ints, OneOf, Text};
use super::shape::without;
use super::{Call, FLAG, Rule, Takes, lengths, op, several};

const AUTO_PAD: (&str, Takes) = ("auto_pad", Text(&["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]));
const EPSILON: (&str, Takes) = ("epsilon", Float);
/// Statistics are computed in f32.
const STASH: (&str, Takes) = ("stash_type", OneOf(&[1]));
const NORM: &[(&str, Takes)] = &[("axis", Int), EPSILON, STASH];

macro_rules! window_and {
    ($($more:expr),*) => {
        &[AUTO_PAD, ("dilations", Ints), ("kernel_shape", Ints), ("pads", Ints), ("strides", Ints), $($more),*]
    };
}

pub(super) const RULES: &[Rule] = &[
    op("MatMul", 9, 2, matmul),
    op("Gemm", 11, 3, gemm).takes(&[("alpha", Float), ("beta", Float), ("transA", FLAG), ("transB", FLAG)]),
    op("Conv", 11, 3, conv).takes(window_and![("group", Int)]),
    // The storage order is that of the indices, an output that is refused.
    op("MaxPool", 11, 1, |c| pool(c, Pooling::Max)).takes(window_and![("ceil_mode", FLAG), ("storage_order", FLAG)]),
    op("AveragePool", 11, 1, |c| {
        pool(c, if c.flag("count_include_pad") { Pooling::MeanWithPadding } else { Pooling::Mean })
    })
    .takes(window_and![("ceil_mode", FLAG), ("count_include_pad", FLAG)]),
    op("GlobalAveragePool", 1, 1, |c| c.mean(c.x()?, &from(c, c.x()?, 2))),
    op("GlobalMaxPool", 1, 1, |c| c.reduce(Reduction::Max, c.x()?, &from(c, c.x()?, 2))),
    // The momentum bears only on training.
    op("BatchNormalization", 9, 5, batch_norm).takes(&[EPSILON, ("momentum", Float), ("training_mode", OneOf(&[0]))]),
    several("LayerNormalization", 17, [3, 3], |c| layer_norm(c, true)).takes(NORM),
    op("RMSNormalization", 23, 2, |c| Ok(layer_norm(c, false)?[0])).takes(NORM),
    op("InstanceNormalization", 6, 3, |c| group_norm(c, None)).takes(&[EPSILON]).in_f32(),
    op("GroupNormalization", 21, 3, |c| group_norm(c, Some(c.required("num_groups")?)))
        .takes(&[EPSILON, ("num_groups", Int), STASH])
        .in_f32(),
];

/// A value's dims from one on.
fn from(c: &Call<'_>, x: ValueId, first: usize) -> Vec<usize> {
    (first..c.shape(x).len()).collect()
}

/// A vector is a row on the left and a column on the right, and that dim is not in the result.
fn matmul(c: &Call<'_>) -> Result<ValueId> {
    let (a, b) = (c.x()?, c.input(1)?);
    let [is_row, is_column] = [a, b].map(|side| c.shape(side).len() == 1);
    let (a, b) = (if is_row { c.along(a, 1, 2)? } else { a }, if is_column { c.along(b, 0, 2)? } else { b });
    let product = c.op(|builder| builder.matmul(a, b))?;
    let shape = c.shape(product);
    let added = [is_row.then_some(shape.len() - 2), is_column.then_some(shape.len() - 1)];
    c.reshape(product, &without(&shape, &added.into_iter().flatten().collect::<Vec<_>>()))
}

fn gemm(c: &Call<'_>) -> Result<ValueId> {
    let (a, b) = (c.x()?, c.input(1)?);
    ensure!(c.shape(b).len() == 2, "its right side must be a matrix");
    let mut order = from(c, a, 0);
    let is_row = order.len() == 1;
    let a = match &mut order[..] {
        [_] => c.along(a, 1, 2)?,
        [.., rows, columns] if c.flag("transA") => {
            std::mem::swap(rows, columns);
            c.transpose(a, &order)?
        }
        _ => a,
    };
    let addend = c.optional(2).map(|addend| (addend, c.float("beta", 1.0)));
    let product = c.op(|builder| builder.gemm([a, b], c.flag("transB"), c.float("alpha", 1.0), addend))?;
    c.reshape(product, &c.shape(product)[usize::from(is_row)..])
}

fn window(c: &Call<'_>, kernel: &[usize]) -> Result<Window> {
    let (shape, mut window) = (c.shape(c.x()?), Window::new(kernel));
    let count = kernel.len();
    ensure!(shape.len() == count + 2, "a kernel of {count} dims does not suit an input of {}", shape.len());
    let given = |name: &str, wanted: usize| -> Result<_> {
        let given = c.ints(name).map(lengths).transpose()?;
        ensure!(given.iter().all(|given| given.len() == wanted), "`{name}` must have {wanted} elements");
        Ok(given)
    };
    window.strides = given("strides", count)?.unwrap_or(window.strides);
    window.dilations = given("dilations", count)?.unwrap_or(window.dilations);
    let (pads, mode) = (given("pads", 2 * count)?.unwrap_or(vec![0; 2 * count]), c.text("auto_pad"));
    ensure!(mode == "NOTSET" || pads.iter().all(|&pad| pad == 0), "it has both `auto_pad` and `pads`");
    for dim in 0..count {
        // Enough for a window to start at every stride.
        let (length, stride) = (shape[dim + 2], window.strides[dim].max(1));
        let span = kernel[dim].saturating_sub(1).saturating_mul(window.dilations[dim]);
        let same = span.saturating_sub(length.saturating_sub(1) % stride);
        window.pads[dim] = match mode {
            "SAME_UPPER" => [same / 2, same.div_ceil(2)],
            "SAME_LOWER" => [same.div_ceil(2), same / 2],
            _ => [pads[dim], pads[dim + count]],
        };
    }
    Ok(window)
}

fn conv(c: &Call<'_>) -> Result<ValueId> {
    let (x, weight) = (c.x()?, c.input(1)?);
    let own = || Ok(c.shape(weight).into_iter().skip(2).collect());
    let window = window(c, &c.ints("kernel_shape").map_or_else(own, lengths)?)?;
    let groups = lengths(&[c.int("group").unwrap_or(1)])?[0];
    c.op(|b| b.conv(x, weight, c.optional(2), window, groups))
}

fn pool(c: &Call<'_>, pooling: Pooling) -> Result<ValueId> {
    let kernel = lengths(c.ints("kernel_shape").ok_or_else(|| Error::bad("it has no `kernel_shape`"))?)?;
    let (x, mut window) = (c.x()?, window(c, &kernel)?);
    // With automatic padding, the standard gives one number of windows whatever the mode.
    window.ceil = c.flag("ceil_mode") && c.text("auto_pad") == "NOTSET";
    let wide = if c.dtype(x) == DType::U8 { c.cast(x, DType::F32)? } else { x };
    c.cast(c.op(|b| b.pool(pooling, wide, window))?, c.dtype(x))
}

fn batch_norm(c: &Call<'_>) -> Result<ValueId> {
    // Before opset 14, it is a node's further outputs that put it in training mode, even if nothing reads them.
    ensure!(c.node.outputs.len() == 1, "it is in training mode, which is not supported"; "export after `model.eval()`");
    let (x, by_channel) = (c.x()?, [c.input(1)?, c.input(2)?, c.input(3)?, c.input(4)?]);
    c.op(|b| b.batch_norm(x, by_channel, c.float("epsilon", 1e-5)))
}

/// `x` with variance 1 over some dims, and mean 0 if it is `centred`; then that mean, and what it was multiplied by.
fn normalised(c: &Call<'_>, x: ValueId, dims: &[usize], centred: bool) -> Result<[ValueId; 3]> {
    let mean = c.mean(x, dims)?;
    let x = if centred { c.binary(Sub, x, mean)? } else { x };
    let variance = c.with(Add, c.mean(c.binary(Mul, x, x)?, dims)?, c.float("epsilon", 1e-5))?;
    let scale = c.unary(Unary::Reciprocal, c.unary(Unary::Sqrt, variance)?)?;
    Ok([c.binary(Mul, x, scale)?, mean, scale])
}

fn layer_norm(c: &Call<'_>, centred: bool) -> Result<Vec<ValueId>> {
    let (x, weight, bias, epsilon) = (c.x()?, c.input(1)?, c.optional(2), c.float("epsilon", 1e-5));
    let (shape, first) = (c.shape(x), c.axis(-1)?);
    let [plain, mean, scale] = normalised(c, c.cast(x, DType::F32)?, &from(c, x, first), centred)?;
    let is_row = |vector: ValueId| first + 1 == shape.len() && c.shape(vector) == shape[first..];
    let y = if is_row(weight) && bias.is_none_or(is_row) {
        c.op(|b| if centred { b.layer_norm(x, weight, bias, epsilon) } else { b.rms_norm(x, weight, epsilon) })?
    } else {
        let scaled = c.binary(Mul, plain, c.cast(weight, DType::F32)?)?;
        bias.map_or(Ok(scaled), |bias| c.binary(Add, scaled, c.cast(bias, DType::F32)?))?
    };
    Ok(vec![c.cast(y, c.dtype(weight))?, mean, scale])
}

/// With no number of groups, each channel is one.
fn group_norm(c: &Call<'_>, groups: Option<i64>) -> Result<ValueId> {
    let shape = c.shape(c.x()?);
    let [batch, channels, ref rest @ ..] = shape[..] else { return Err(Error::bad("it needs [batch, channels, ..]")) };
    let groups = lengths(&[groups.unwrap_or(channels as i64)])?[0];
    ensure!(groups > 0 && channels.is_multiple_of(groups), "{channels} channels do not make {groups} groups");
    let grouped = c.reshape(c.x()?, &[batch, groups, channels / groups * rest.iter().product::<usize>()])?;
    let plain = c.reshape(normalised(c, grouped, &[2], true)?[0], &shape)?;
    let by_channel = |index| c.along(c.input(index)?, 1, shape.len());
    c.binary(Add, c.binary(Mul, plain, by_channel(1)?)?, by_channel(2)?)
}
