//! From a graph to its stored form.

use std::collections::HashMap;

use shardwright_base::Error;
use shardwright_ir::{
    AttentionVariant, Experts, Gating, Graph, Literal, Op, Routing, Scalar, Tensor, Unary, ValueId, Window,
};

use super::names::{BINARY, POOLING, REDUCTION, UNARY};
use super::v1::{self, Op as Stored};

/// The distinct tensors in the attributes of all the graphs of one file.
#[derive(Default)]
pub(super) struct Constants {
    pub(super) list: Vec<Literal>,
    places: HashMap<Literal, usize>,
}

impl Constants {
    fn place(&mut self, literal: Literal) -> usize {
        *self.places.entry(literal).or_insert_with_key(|literal| {
            self.list.push(literal.clone());
            self.list.len() - 1
        })
    }
}

pub(super) fn graph(graph: &Graph, constants: &mut Constants) -> Result<v1::Graph, Error> {
    let mut nodes = Vec::new();
    // The first two of a cross-entropy's nodes come back with the third.
    for value in graph.values().filter(|&value| !matches!(graph.node(value).op(), Op::LogitMax | Op::LogitSum)) {
        let (node, op) = (graph.node(value), op(graph, value, constants));
        let op = op.map_err(|error| error.within(graph.describe(value)))?;
        let count = if *node.op() == Op::CrossEntropy { 2 } else { usize::MAX };
        let operands = node.operands().iter().take(count).map(|operand| operand.index()).collect();
        nodes.push(v1::Node { op, path: node.path().to_owned(), operands });
    }
    let sizes = graph.sizes().iter().map(|size| (size.name.clone(), size.bound)).collect();
    let outputs = graph.outputs().iter();
    let outputs = outputs.map(|o| v1::Output { name: o.name.clone(), value: o.value.index(), batched: o.batched });
    Ok(v1::Graph { sizes, nodes, outputs: outputs.collect() })
}

fn op(graph: &Graph, value: ValueId, constants: &mut Constants) -> Result<Stored, Error> {
    let (node, ty) = (graph.node(value), graph.ty(value));
    let size = |size: &shardwright_ir::Size| match size.symbol() {
        Some(symbol) => v1::Size::Named(graph.sizes()[symbol].name.clone()),
        None => v1::Size::Fixed(size.bound()),
    };
    let (dtype, shape) = (ty.dtype().to_string(), ty.sizes().iter().map(size).collect());
    let bits = |scalar: Scalar| scalar.get().to_bits();
    let variant = || {
        let variant = Some(node.op().attention_variant()).filter(|&variant| variant != AttentionVariant::default())?;
        Some(v1::AttentionVariant {
            cap: variant.cap.map(bits),
            sinks: variant.has_sinks,
            values_are_keys: variant.values_are_keys,
        })
    };
    Ok(match *node.op() {
        Op::Input => Stored::Input { dtype, shape },
        Op::Parameter => Stored::Parameter { dtype, shape: ty.shape(&[]).to_vec() },
        Op::State => Stored::State { dtype, shape },
        Op::Constant(ref literal) => Stored::Constant(constants.place(literal.clone())),
        Op::Unary(Unary::Scale(factor)) => Stored::Scale(bits(factor)),
        Op::Unary(Unary::Offset(term)) => Stored::Offset(bits(term)),
        Op::Unary(function) => Stored::Unary(UNARY.name(function)?),
        Op::Binary(function) => Stored::Binary(BINARY.name(function)?),
        Op::Cast(_) => Stored::Cast(dtype),
        Op::MatMul { transposed, alpha, beta, .. } => {
            Stored::Matmul { transposed, alpha: bits(alpha), beta: bits(beta) }
        }
        Op::Reduce { mean: true, ref dims, keep, .. } => Stored::Mean { dims: dims.clone(), keep },
        Op::Reduce { reduction, ref dims, keep, .. } => {
            Stored::Reduce { reduction: REDUCTION.name(reduction)?, dims: dims.clone(), keep }
        }
        Op::Softmax { dim, .. } => Stored::Softmax { dim },
        Op::Norm { centred: true, epsilon, .. } => Stored::LayerNorm { epsilon: bits(epsilon) },
        Op::Norm { epsilon, adds_one: true, .. } => Stored::RmsNormPlusOne { epsilon: bits(epsilon) },
        Op::Norm { epsilon, .. } => Stored::RmsNorm { epsilon: bits(epsilon) },
        Op::BatchNorm { epsilon, .. } => Stored::BatchNorm { epsilon: bits(epsilon) },
        Op::Reshape => Stored::Reshape(shape),
        Op::Expand => Stored::Expand(shape),
        Op::Transpose { ref order, .. } => Stored::Transpose(order.clone()),
        Op::Slice { dim, start, end, .. } => Stored::Slice { dim, start, end },
        Op::Concat { dim, .. } => Stored::Concat { dim },
        Op::Embedding => Stored::Embedding { dtype },
        Op::Select => Stored::Select,
        Op::Rotary { ref frequencies, scale, part, .. } => {
            let elements: Vec<f32> = frequencies.iter().map(|frequency| frequency.get()).collect();
            let frequencies = constants.place(Tensor::from_f32(&[elements.len()], &elements)?.into());
            let part = part.map(|part| v1::RotaryPart {
                start: part.start,
                interleaved: part.is_interleaved,
                least_position: part.least_position,
            });
            Stored::Rotary { frequencies, scale: bits(scale), part }
        }
        Op::Attention { scale, causal, window, dropout, .. } => {
            Stored::Attention { scale: bits(scale), causal, window, dropout: bits(dropout), variant: variant() }
        }
        Op::CacheWrite => Stored::CacheWrite,
        Op::WindowAttention { scale, ref context, .. } => {
            Stored::WindowAttention { scale: bits(scale), context: size(context), variant: variant() }
        }
        Op::RingWrite => Stored::RingWrite,
        Op::Dropout { rate, .. } => Stored::Dropout { rate: bits(rate) },
        Op::CrossEntropy => Stored::CrossEntropy,
        Op::Where => Stored::Where,
        Op::Gather { dim, .. } => Stored::Gather { dim },
        Op::GatherNd { batch_dims, .. } => Stored::GatherNd { batch_dims },
        Op::CumSum { dim, .. } => Stored::CumulativeSum { dim },
        Op::Product { dim, .. } => Stored::Product { dim },
        Op::ArgExtreme { dim, largest, last, .. } => Stored::ArgExtreme { dim, largest, last },
        Op::Conv { ref window, groups, .. } => Stored::Conv { window: stored_window(window), groups },
        Op::Pool { pooling, ref window, .. } => {
            Stored::Pool { pooling: POOLING.name(pooling)?, window: stored_window(window) }
        }
        Op::Route(Routing { top, groups, top_groups, group_terms }) => {
            Stored::Route { top, groups, top_groups, group_terms }
        }
        Op::Experts(Experts { top, gating, is_interleaved, imbalance }) => {
            let clamp = match gating {
                Gating::Silu => None,
                Gating::Clamped { alpha, limit } => Some([alpha, limit].map(bits)),
            };
            Stored::Experts { top, clamp, interleaved: is_interleaved, imbalance: bits(imbalance) }
        }
        _ => return Err(Error::bad("it has no stored form")),
    })
}

fn stored_window(window: &Window) -> v1::Window {
    let Window { kernel, strides, dilations, pads, ceil, .. } = window.clone();
    v1::Window { kernel, strides, dilations, pads, ceil }
}
