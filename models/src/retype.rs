//! A network in another compute type than the one that it is stored in. Its inputs and outputs keep their types.
//!
//! In 16 bits, as under PyTorch's autocast, it is the products and lookups on weights that turn narrow, and all that
//! follows from them. What depends only on the inputs, such as a mask or the angles of rotary positions, stays f32 and
//! is rounded where it meets the rest. So does a square, as in a norm that is spelt out, since f16 overflows from 256
//! squared. In f32, only stored weights and the graph's own casts keep 16 bits.

use std::collections::BTreeMap;

use half::{bf16, f16};
use shardwright_ir::rewrite::Copier;
use shardwright_ir::{self as ir, Binary, DType, Graph, Op, Tensor, Unary, ValueId};

use crate::error::Result;

pub(crate) fn retyped(graph: &Graph, dtype: DType) -> Result<Graph> {
    let follows = followers(graph);
    let turns = |value: ValueId, tensor: ValueId| follows[value.index()] && graph.ty(tensor).dtype() == DType::F32;
    let mut copy = Copier::new(graph, graph.outputs().iter().map(|output| output.value))?;
    let mut masks = BTreeMap::new();
    for value in copy.needed() {
        let node = graph.node(value);
        let wanted = |index: usize, operand: ValueId| match graph.ty(operand).dtype() {
            DType::F32 if turns(value, operand) => dtype,
            DType::Bf16 | DType::F16 if dtype == DType::F32 && !is_read_as_stored(graph, value, index) => dtype,
            own => own,
        };
        let new = match node.op() {
            Op::Constant(_) => continue,
            Op::Parameter if turns(value, value) => {
                copy.b.at("").parameter(node.path(), dtype, node.ty().shape(&[]))?
            }
            &Op::Cast(to) => {
                let x = copy.own(node.operands()[0], value)?;
                copy.beside(value).cast(x, if turns(value, value) { dtype } else { to })?
            }
            _ => {
                let mut operands = Vec::new();
                for (index, &operand) in node.operands().iter().enumerate() {
                    let may_mask = dtype != DType::F32 && turns(value, operand) && !follows[operand.index()];
                    if !(may_mask && takes_mask(graph, value, operand)) {
                        operands.push(converted(&mut copy, operand, value, wanted(index, operand))?);
                        continue;
                    }
                    let mask = masks.get(&operand).copied().map_or_else(|| mask(&mut copy, operand, dtype), Ok)?;
                    operands.push(*masks.entry(operand).or_insert(mask));
                }
                copy.repeat(node, &operands)?
            }
        };
        copy.set(value, new);
    }
    let mut outputs = Vec::new();
    for output in graph.outputs() {
        let value = converted(&mut copy, output.value, output.value, graph.ty(output.value).dtype())?;
        outputs.push((output.name.clone(), value, output.batched));
    }
    Ok(copy.finish(&outputs)?)
}

/// Whether an operand is a weight that its op can read in any type, with no loss.
fn is_read_as_stored(graph: &Graph, user: ValueId, index: usize) -> bool {
    let reads_any = match graph.node(user).op() {
        Op::MatMul { .. } | Op::Conv { .. } | Op::Norm { .. } | Op::BatchNorm { .. } => index > 0,
        Op::Gather { .. } => true,
        _ => false,
    };
    reads_any && *graph.node(graph.node(user).operands()[index]).op() == Op::Parameter
}

/// For each op, whether it computes in the narrow type; for each weight, whether all its users do.
fn followers(graph: &Graph) -> Vec<bool> {
    let is_matrix = |value: &ValueId| {
        let long = graph.ty(*value).sizes().iter().filter(|size| size.bound() > 1).count();
        *graph.node(*value).op() == Op::Parameter && long > 1
    };
    let mut follows = vec![false; graph.values().len()];
    for value in graph.values() {
        let mut floats = graph.node(value).operands().iter().filter(|&&operand| graph.ty(operand).dtype().is_float());
        let is_square = match (graph.node(value).op(), graph.node(value).operands()) {
            (Op::Binary(Binary::Mul), [a, b]) => a == b,
            (op, _) => *op == Op::Binary(Binary::Pow),
        };
        follows[value.index()] = !is_square && floats.any(|operand| follows[operand.index()] || is_matrix(operand));
    }
    for weight in graph.parameters() {
        follows[weight.index()] = graph.users(weight).all(|(user, _)| follows[user.index()]);
    }
    follows
}

/// Whether an operand that a run computes is added to the others or stands in for them, as a mask of attention does.
fn takes_mask(graph: &Graph, user: ValueId, operand: ValueId) -> bool {
    let joins =
        matches!(graph.node(user).op(), Op::Where | Op::Binary(Binary::Add | Binary::Sub | Binary::Min | Binary::Max));
    let is_addend =
        matches!(graph.node(user).op(), Op::MatMul { .. }) && graph.node(user).operands().get(2) == Some(&operand);
    (joins || is_addend) && !matches!(graph.node(operand).op(), Op::Constant(_) | Op::Parameter)
}

/// A value in the narrow type, [`saturated`] as the graph runs.
fn mask(copy: &mut Copier<'_>, value: ValueId, dtype: DType) -> Result<ValueId, ir::Error> {
    let (x, b) = (copy.of(value), copy.beside(value));
    let mut with = |function, x, number: f32| {
        let number = b.constant(Tensor::from_f32(&[], &[number])?)?;
        b.binary(function, x, number)
    };
    let above = with(Binary::Max, x, -most(dtype))?;
    let within = with(Binary::Min, above, most(dtype))?;
    let (size, infinity) = (b.unary(Unary::Abs, x)?, b.constant(Tensor::from_f32(&[], &[f32::INFINITY])?)?);
    let is_infinite = b.binary(Binary::Equal, size, infinity)?;
    let kept = b.choose(is_infinite, x, within)?;
    b.cast(kept, dtype)
}

fn most(dtype: DType) -> f32 {
    match dtype {
        DType::F16 => f16::MAX.to_f32(),
        DType::Bf16 => bf16::MAX.to_f32(),
        _ => f32::MAX,
    }
}

fn converted(copy: &mut Copier<'_>, value: ValueId, user: ValueId, dtype: DType) -> Result<ValueId, ir::Error> {
    if let Op::Constant(literal) = copy.old.node(value).op()
        && literal.tensor().dtype() != dtype
    {
        return copy.beside(user).constant(saturated(literal.tensor(), dtype)?);
    }
    let own = copy.own(value, user)?;
    if copy.b.ty(own).dtype() == dtype { Ok(own) } else { copy.beside(user).cast(own, dtype) }
}

/// A finite element stays finite: a mask of the lowest f32 would otherwise turn a softmax of a masked row into NaN.
fn saturated(tensor: &Tensor, dtype: DType) -> Result<Tensor, ir::Error> {
    let most = most(dtype);
    let within = |x: f32| if x.is_finite() { x.clamp(-most, most) } else { x };
    Tensor::from_f32(tensor.shape(), &tensor.to_f32().into_iter().map(within).collect::<Vec<_>>())?.cast(dtype)
}
