//! An f32 network in a 16-bit type.
//!
//! As under PyTorch's autocast, it is the products and lookups on weights that turn narrow, and all that follows from
//! them. What depends only on the inputs, such as a mask or the angles of rotary positions, is computed in f32 and
//! rounded where it meets the rest.

use half::{bf16, f16};
use shardwright_ir::{self as ir, DType, Graph, Op, Tensor, ValueId};

use crate::error::Result;
use crate::rewrite::Copier;

/// The graph with its f32 weights and activations in `dtype`. Its inputs and outputs keep their types.
pub(crate) fn narrowed(graph: &Graph, dtype: DType) -> Result<Graph> {
    let follows = followers(graph);
    let is_wide = |value: ValueId| graph.ty(value).dtype() == DType::F32;
    let mut copy = Copier::new(graph, graph.outputs().iter().map(|output| output.value))?;
    for value in copy.needed() {
        let node = graph.node(value);
        let new = match node.op() {
            Op::Constant(_) => continue,
            Op::Parameter if is_wide(value) && follows[value.index()] => {
                copy.b.at("").parameter(node.path(), dtype, node.ty().shape(&[]))?
            }
            Op::Cast(DType::F32) if follows[value.index()] => {
                let x = copy.own(node.operands()[0], value)?;
                copy.beside(value).cast(x, dtype)?
            }
            _ => {
                let mut operands = Vec::new();
                for &operand in node.operands() {
                    let wanted =
                        if follows[value.index()] && is_wide(operand) { dtype } else { graph.ty(operand).dtype() };
                    operands.push(converted(&mut copy, operand, value, wanted)?);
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
    copy.finish(&outputs)
}

/// For each op, whether it computes in the narrow type; for each weight, whether all its users do.
fn followers(graph: &Graph) -> Vec<bool> {
    let is_matrix = |value: &ValueId| {
        let long = graph.ty(*value).sizes().iter().filter(|size| size.bound() > 1).count();
        *graph.node(*value).op() == Op::Parameter && long > 1
    };
    let mut follows = vec![false; graph.values().len()];
    for value in graph.values() {
        let floats = graph.node(value).operands().iter().filter(|&&operand| graph.ty(operand).dtype().is_float());
        follows[value.index()] = floats.into_iter().any(|operand| follows[operand.index()] || is_matrix(operand));
    }
    for weight in graph.parameters() {
        follows[weight.index()] = graph.users(weight).all(|(user, _)| follows[user.index()]);
    }
    follows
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
    let most = if dtype == DType::F16 { f16::MAX.to_f32() } else { bf16::MAX.to_f32() };
    let within = |x: f32| if x.is_finite() { x.clamp(-most, most) } else { x };
    Tensor::from_f32(tensor.shape(), &tensor.to_f32().into_iter().map(within).collect::<Vec<_>>())?.cast(dtype)
}
