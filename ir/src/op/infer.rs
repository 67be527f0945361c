//! The type rule of each op: what operands it accepts, and what it then returns.

use super::Op;
use crate::error::ensure;
use crate::{AttentionVariant, DType, Error, Reduction, Scalar, Size, TensorType, Window, joined};

impl Op {
    /// The result's type, for every op whose attributes and operands decide it. `asked` is the type that the caller
    /// wants of a reshape or an expansion, and gives the element type of an embedding.
    pub(crate) fn infer(&self, operands: &[&TensorType], asked: Option<TensorType>) -> Result<TensorType, Error> {
        if let Self::Constant(literal) = self {
            return TensorType::new(literal.tensor().dtype(), literal.tensor().shape().iter().copied());
        }
        let (operands, sinks) = self.split_sinks(operands);
        self.check_elements(operands)?;
        let x = operands[0];
        let mut sizes = x.sizes().to_vec();
        let mut dtype = x.dtype();
        let has = |dim: usize| {
            ensure!(dim < x.dims(), "there is no dim {dim}");
            Ok(())
        };
        match self {
            Self::Input | Self::Parameter | Self::State | Self::Constant(_) => {}
            Self::Unary(function) => dtype = function.result(dtype).ok_or_else(wrong_elements)?,
            Self::Cast(to) => dtype = *to,
            Self::Binary(function) => {
                sizes = broadcast(x.sizes(), operands[1].sizes())?;
                dtype = function.result(dtype, operands[1].dtype()).ok_or_else(wrong_elements)?;
            }
            Self::MatMul { transposed, .. } => sizes = matmul(operands, *transposed)?,
            Self::Reduce { reduction, mean, dims, keep } => {
                let adds = *reduction == Reduction::Sum;
                ensure!(dtype.is_float() || !(*mean || adds && dtype == DType::Bool), "{}", wrong_elements());
                dims.iter().try_for_each(|&dim| has(dim))?;
                ensure!(dims.windows(2).all(|pair| pair[0] < pair[1]), "a dim is listed twice");
                let kept = |(dim, size)| if dims.contains(&dim) { keep.then_some(Size::from(1)) } else { Some(size) };
                sizes = sizes.into_iter().enumerate().filter_map(kept).collect();
            }
            Self::Softmax { dim } => has(*dim)?,
            Self::Norm { .. } => {
                has(0)?;
                let fits = operands[1..].iter().all(|weight| weight.sizes() == &sizes[x.dims() - 1..]);
                ensure!(fits, "the weight and bias must be vectors as long as the last dim");
            }
            Self::Reshape => {
                sizes = asked.map_or(sizes, |asked| asked.sizes().to_vec());
                ensure!(
                    blocks(x.sizes()) == blocks(&sizes),
                    "[{}] must have the same run-time sizes, with as many elements between them",
                    joined(&sizes, ", ")
                );
                ensure!(x.elements() > 0, "an empty tensor cannot be reshaped");
            }
            Self::Transpose { order } => {
                let each_once = order.len() == x.dims() && (0..x.dims()).all(|dim| order.contains(&dim));
                ensure!(each_once, "the order must list each dim once");
                sizes = order.iter().map(|&dim| x.sizes()[dim]).collect();
            }
            Self::Slice { dim, start, end } => {
                has(*dim)?;
                ensure!(sizes[*dim].symbol().is_none(), "a run-time size cannot be sliced");
                ensure!(start <= end && *end <= sizes[*dim].bound(), "the range is outside the dim");
                sizes[*dim] = (end - start).into();
            }
            Self::Concat { dim } => {
                has(*dim)?;
                for part in operands {
                    let same = |other| other == *dim || part.sizes()[other] == sizes[other];
                    let fits = part.dtype() == dtype && part.dims() == x.dims() && (0..x.dims()).all(same);
                    ensure!(fits, "the parts must agree in element type and in every other dim");
                    ensure!(part.sizes()[*dim].symbol().is_none(), "run-time sizes cannot be joined");
                }
                sizes[*dim] = operands.iter().map(|part| part.sizes()[*dim].bound()).sum::<usize>().into();
            }
            Self::Embedding => {
                ensure!(x.dims() == 2, "the table must be a matrix");
                sizes = operands[1].sizes().iter().chain(&x.sizes()[1..]).copied().collect();
                dtype = asked.map_or(dtype, |asked| asked.dtype());
                ensure!(dtype.is_float(), "the result must have a floating-point type");
            }
            Self::Select => {
                ensure!(
                    x.dims() >= 2 && operands[1].sizes() == &sizes[..1],
                    "it needs [batch, tokens, ..] and [batch]"
                );
                sizes.remove(1);
            }
            Self::Rotary { frequencies, part, .. } => {
                let fits = x.dims() == 4 && operands[1].sizes() == &sizes[..2];
                ensure!(fits, "it needs [batch, tokens, heads, width] and [batch, tokens]");
                let end = part.map_or(0, |part| part.start).saturating_add(2 * frequencies.len());
                let has_room = part.is_some() && sizes[3].symbol().is_none() && end <= sizes[3].bound();
                ensure!(has_room || sizes[3] == end.into(), "a head must be twice as wide as the frequencies");
            }
            Self::Dropout { rate } => check_rate(*rate)?,
            Self::LogitMax | Self::LogitSum | Self::CrossEntropy => {
                let classes = sizes.pop().filter(|classes| classes.symbol().is_none() && classes.bound() > 0);
                ensure!(classes.is_some(), "the logits' last dim must be a constant above zero");
                let fits = operands[1..].iter().all(|operand| operand.sizes() == sizes);
                ensure!(fits, "there must be one label for each row of logits");
                dtype = DType::F32;
            }
            Self::Attention { causal, window, dropout, .. } => {
                ensure!(matches!(operands.len(), 3 | 4), "it needs queries, keys and values");
                attention(operands, sinks.copied(), self.attention_variant())?;
                sizes[3] = operands[2].sizes()[3];
                check_rate(*dropout)?;
                ensure!(*window != Some(0) && (*causal || window.is_none()), "a window must be causal and not empty");
            }
            Self::WindowAttention { .. } => {
                ensure!(operands.len() == 6, "it needs queries, keys, values, positions and two rings");
                attention(operands, sinks.copied(), self.attention_variant())?;
                ensure!(operands[1].sizes() == operands[2].sizes(), "keys and values must have the same shape");
                ensure!(operands[1].sizes()[1] == sizes[1], "there must be a key for each query");
                operands[4..].iter().try_for_each(|ring| check_ring(ring, operands[1]))?;
                ensure!(operands[4].sizes() == operands[5].sizes(), "both rings must have the same window");
            }
            Self::RingWrite => {
                check_ring(x, operands[1])?;
                let fits = operands[2].sizes() == &operands[1].sizes()[..2] && operands[3].sizes() == &sizes[..1];
                ensure!(fits, "the positions must be [batch, tokens], and the last tokens [batch]");
            }
            Self::CacheWrite => {
                let (update, positions) = (operands[1], operands[2].sizes());
                let fits = x.dims() >= 2 && update.dims() == x.dims() && update.sizes()[2..] == sizes[2..];
                let fits = fits && update.sizes()[0] == sizes[0] && positions == &update.sizes()[..2];
                ensure!(fits, "it needs [batch, context, ..], [batch, tokens, ..] and [batch, tokens]");
                ensure!(update.dtype() == dtype, "the update must have the cache's element type");
            }
            Self::Where => {
                let fits = dtype == DType::Bool && operands[1].dtype() == operands[2].dtype();
                ensure!(fits, "it needs booleans, and then two tensors of one element type");
                sizes = broadcast(&broadcast(&sizes, operands[1].sizes())?, operands[2].sizes())?;
                dtype = operands[1].dtype();
            }
            Self::Expand => {
                sizes = asked.map_or(sizes, |asked| asked.sizes().to_vec());
                ensure!(broadcast(x.sizes(), &sizes)? == sizes, "it cannot shrink to [{}]", joined(&sizes, ", "));
            }
            Self::Gather { dim } => {
                has(*dim)?;
                sizes.splice(*dim..=*dim, operands[1].sizes().iter().copied());
            }
            Self::GatherNd { batch_dims } => sizes = gather_nd(x.sizes(), operands[1].sizes(), *batch_dims)?,
            Self::CumSum { dim } | Self::Product { dim } | Self::ArgExtreme { dim, .. } => {
                has(*dim)?;
                ensure!(dtype != DType::Bool, "{}", wrong_elements());
                if matches!(self, Self::ArgExtreme { .. }) {
                    ensure!(sizes[*dim].bound() > 0, "an empty dim has no largest or smallest element");
                    dtype = DType::I64;
                }
                if !matches!(self, Self::CumSum { .. }) {
                    sizes[*dim] = 1.into();
                }
            }
            Self::Foreign(op) => {
                let result = asked.unwrap_or_else(|| x.clone());
                return op.check(operands, &result).map(|()| result);
            }
            Self::Route(routing) => routing.check(x)?,
            Self::Experts(experts) => experts.check(operands)?,
            Self::Conv { window, groups } => sizes = conv(operands, window, *groups)?,
            Self::Pool { window, .. } => sizes = [&sizes[..x.dims().min(2)], &window.counts(&sizes)?].concat(),
            Self::BatchNorm { .. } => {
                has(1)?;
                let fits = operands[1..].iter().all(|operand| operand.sizes() == &sizes[1..2]);
                ensure!(fits, "the weight, bias, mean and variance must be vectors as long as dim 1");
            }
        }
        let ty = TensorType::new(dtype, sizes)?;
        Ok(if self.updates_in_place() { ty.quantized(x.quantization()) } else { ty })
    }

    fn check_elements(&self, operands: &[&TensorType]) -> Result<(), Error> {
        ensure!(!operands.is_empty(), "it needs an operand");
        let indices = match self {
            Self::Reshape | Self::Transpose { .. } | Self::Slice { .. } | Self::Concat { .. } => return Ok(()),
            Self::Unary(_) | Self::Binary(_) | Self::Cast(_) | Self::Where | Self::Expand => return Ok(()),
            Self::Reduce { .. } | Self::CumSum { .. } | Self::Product { .. } | Self::ArgExtreme { .. } => return Ok(()),
            Self::Foreign(_) => return Ok(()),
            Self::Gather { .. } | Self::GatherNd { .. } => {
                ensure!(matches!(operands[1].dtype(), DType::I32 | DType::I64), "the indices must be i32 or i64");
                return Ok(());
            }
            Self::Embedding | Self::Select | Self::Rotary { .. } | Self::CrossEntropy => 1..2,
            Self::CacheWrite => 2..3,
            Self::RingWrite => 2..4,
            Self::Attention { .. } | Self::WindowAttention { .. } => 3..4,
            _ => 0..0,
        };
        for (index, operand) in operands.iter().enumerate() {
            let is_index = indices.contains(&index);
            let wanted = if is_index { "i32" } else { "floating-point" };
            let fits = if is_index { operand.dtype() == DType::I32 } else { operand.dtype().is_float() };
            ensure!(fits, "operand {index} must be {wanted}");
        }
        Ok(())
    }
}

fn wrong_elements() -> Error {
    Error::new("it does not take these element types")
}

fn check_rate(rate: Scalar) -> Result<(), Error> {
    ensure!((0.0..1.0).contains(&rate.get()), "the dropout rate is {rate:?}, and must be at least 0 and below 1");
    Ok(())
}

fn broadcast(a: &[Size], b: &[Size]) -> Result<Vec<Size>, Error> {
    let dims = a.len().max(b.len());
    let at = |sizes: &[Size], dim: usize| (dim + sizes.len()).checked_sub(dims).map_or(1.into(), |dim| sizes[dim]);
    let size = |dim| {
        let (a, b): (Size, Size) = (at(a, dim), at(b, dim));
        ensure!(a == b || a == 1.into() || b == 1.into(), "the sizes {a} and {b} do not broadcast");
        Ok(if a == 1.into() { b } else { a })
    };
    (0..dims).map(size).collect()
}

fn matmul(operands: &[&TensorType], transposed: bool) -> Result<Vec<Size>, Error> {
    let ([a_batch @ .., m, k], [b_batch @ .., rows, columns]) = (operands[0].sizes(), operands[1].sizes()) else {
        return Err(Error::new("both sides need at least two dims"));
    };
    let (inner, n) = if transposed { (columns, rows) } else { (rows, columns) };
    ensure!(k == inner, "the inner sizes {k} and {inner} differ");
    let mut sizes = broadcast(a_batch, b_batch)?;
    sizes.extend([*m, *n]);
    if let Some(addend) = operands.get(2) {
        ensure!(broadcast(&sizes, addend.sizes())? == sizes, "the addend is larger than the product");
    }
    Ok(sizes)
}

fn attention(operands: &[&TensorType], sinks: Option<&TensorType>, variant: AttentionVariant) -> Result<(), Error> {
    let (&[batch, tokens, heads, width], &[key_batch, _, kv_heads, key_width]) =
        (operands[0].sizes(), operands[1].sizes())
    else {
        return Err(Error::new("queries and keys must be [batch, tokens, heads, width]"));
    };
    ensure!(batch == key_batch && width == key_width, "queries and keys must agree in batch and width");
    let has_values = operands[2].dims() == 4 && operands[1].sizes()[..3] == operands[2].sizes()[..3];
    ensure!(has_values, "keys and values must have the same shape, but for their width");
    ensure!(operands[1].dtype() == operands[2].dtype(), "keys and values must have the same element type");
    let fixed =
        [heads, kv_heads, width, operands[2].sizes()[3]].iter().all(|size| size.symbol().is_none() && size.bound() > 0);
    ensure!(fixed, "the heads and their width must be constants above zero");
    ensure!(heads.bound().is_multiple_of(kv_heads.bound()), "{kv_heads} KV heads do not divide {heads} heads");
    let positions = operands.get(3).is_none_or(|positions| positions.sizes() == [batch, tokens]);
    ensure!(positions, "positions must be [batch, tokens]");
    let has_sinks = sinks.is_none_or(|sinks| sinks.sizes() == [heads] && sinks.dtype().is_float());
    ensure!(has_sinks, "there must be one floating-point sink for each head");
    ensure!(variant.cap.is_none_or(|cap| cap.get() > 0.0 && cap.get().is_finite()), "a cap must be above zero");
    Ok(())
}

fn check_ring(ring: &TensorType, update: &TensorType) -> Result<(), Error> {
    let (&[batch, window, ref rest @ ..], &[own_batch, _, ref own_rest @ ..]) = (ring.sizes(), update.sizes()) else {
        return Err(Error::new("a ring must be [batch, window, ..], and what it caches [batch, tokens, ..]"));
    };
    let agrees = batch == own_batch && rest == own_rest && ring.dtype() == update.dtype();
    ensure!(agrees, "a ring and what it caches must agree in element type, and in every dim but the second");
    ensure!(window.symbol().is_none() && window.bound() > 0, "a ring's window must be a constant above zero");
    Ok(())
}

fn gather_nd(x: &[Size], indices: &[Size], batch_dims: usize) -> Result<Vec<Size>, Error> {
    let Some((depth, leading)) = indices.split_last().filter(|(depth, _)| depth.symbol().is_none()) else {
        return Err(Error::new("the indices need a last dim of constant size"));
    };
    let shared = batch_dims <= leading.len() && x.get(..batch_dims) == Some(&leading[..batch_dims]);
    ensure!(shared, "the first {batch_dims} dims of both sides must agree");
    let rest = x.get(batch_dims + depth.bound()..).filter(|_| depth.bound() > 0);
    Ok([leading, rest.ok_or_else(|| Error::new(format!("it cannot take {depth} coordinates")))?].concat())
}

fn conv(operands: &[&TensorType], window: &Window, groups: usize) -> Result<Vec<Size>, Error> {
    let (x, weight) = (operands[0].sizes(), operands[1].sizes());
    let counts = window.counts(x)?;
    ensure!(!window.ceil, "a convolution's windows cannot overhang");
    let fixed = weight.len() == x.len() && weight.iter().all(|size| size.symbol().is_none() && size.bound() > 0);
    let fits = fixed && weight[2..].iter().map(|size| size.bound()).eq(window.kernel.iter().copied());
    ensure!(fits, "the weight must be [out, in, {}], and not empty", joined(&window.kernel, ", "));
    let divides = weight[1].bound().checked_mul(groups) == Some(x[1].bound()) && groups > 0;
    ensure!(divides && weight[0].bound().is_multiple_of(groups), "the channels do not make {groups} groups");
    ensure!(operands.get(2).is_none_or(|bias| bias.sizes() == &weight[..1]), "the bias must be [{}]", weight[0]);
    Ok([&[x[0], weight[0]], &counts[..]].concat())
}

/// The run-time sizes in order, with the product of the constants before each and after the last.
fn blocks(sizes: &[Size]) -> Vec<Size> {
    let mut blocks = vec![Size::from(1)];
    for &size in sizes {
        match (size.symbol(), blocks.last_mut()) {
            (None, Some(product)) => *product = (product.bound() * size.bound()).into(),
            _ => blocks.extend([size, 1.into()]),
        }
    }
    blocks
}
