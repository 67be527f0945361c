//! From a stored graph back to a graph. Every node goes through the [`Builder`], which checks it as it would any other.

use shardwright_base::Error;
use shardwright_ir::{
    AttentionVariant, Builder, DType, Experts, Gating, Graph, Literal, Mask, RotaryPart, Routing, Size, Unary, ValueId,
    Window,
};

use super::names::{BINARY, POOLING, REDUCTION, UNARY};
use super::v1::{self, Op};

struct Reader<'a> {
    builder: Builder,
    sizes: Vec<(&'a str, Size)>,
    constants: &'a [Literal],
    values: Vec<ValueId>,
}

pub(super) fn graph(stored: &v1::Graph, constants: &[Literal]) -> Result<Graph, Error> {
    let mut reader = Reader { builder: Builder::new(), sizes: Vec::new(), constants, values: Vec::new() };
    for (name, bound) in &stored.sizes {
        reader.sizes.push((name, reader.builder.size(name, *bound)?));
    }
    for (index, node) in stored.nodes.iter().enumerate() {
        let last = reader.node(node).map_err(|error| error.within(format!("node {index}")))?;
        let (known, all) = (reader.values.len(), reader.builder.graph().values());
        reader.values.extend(all.rev().take(last.index() + 1 - known));
        reader.values[known..].reverse();
    }
    for v1::Output { name, value, batched } in &stored.outputs {
        let (value, b) = (reader.value(*value)?, &mut reader.builder);
        if *batched { b.batched_output(name, value) } else { b.output(name, value) }?;
    }
    Ok(reader.builder.finish()?)
}

impl Reader<'_> {
    fn value(&self, place: usize) -> Result<ValueId, Error> {
        self.values.get(place).copied().ok_or_else(|| Error::bad(format!("value {place} is used before it is defined")))
    }

    fn node(&mut self, v1::Node { op, path, operands }: &v1::Node) -> Result<ValueId, Error> {
        let operands = operands.iter().map(|&place| self.value(place)).collect::<Result<Vec<_>, _>>()?;
        let Self { builder, sizes, constants, .. } = self;
        let size = |size: &v1::Size| match size {
            v1::Size::Fixed(length) => Ok(Size::from(*length)),
            v1::Size::Named(name) => {
                let found = sizes.iter().find(|known| known.0 == name);
                found.map(|known| known.1).ok_or_else(|| Error::bad(format!("there is no size `{name}`")))
            }
        };
        let sized = |shape: &[v1::Size]| shape.iter().map(size).collect::<Result<Vec<_>, _>>();
        let constant =
            |place: usize| constants.get(place).ok_or_else(|| Error::bad(format!("there is no constant {place}")));
        let float = |bits: &v1::Bits| f32::from_bits(*bits);
        // A source's path is its whole name.
        let b = builder.at(if matches!(op, Op::Input { .. } | Op::Parameter { .. } | Op::State { .. }) {
            ""
        } else {
            path
        });
        Ok(match (op, &operands[..]) {
            (Op::Input { dtype, shape }, []) => b.input(path, dtype.parse()?, sized(shape)?),
            (Op::Parameter { dtype, shape }, []) => b.parameter(path, dtype.parse()?, shape.iter().copied()),
            (Op::State { dtype, shape }, []) => b.state(path, dtype.parse()?, sized(shape)?),
            (Op::Constant(place), []) => b.constant(constant(*place)?.clone()),
            (Op::Unary(name), &[x]) => b.unary(UNARY.parse(name)?, x),
            (Op::Scale(factor), &[x]) => b.unary(Unary::Scale(float(factor).into()), x),
            (Op::Offset(term), &[x]) => b.unary(Unary::Offset(float(term).into()), x),
            (Op::Binary(name), &[x, y]) => b.binary(BINARY.parse(name)?, x, y),
            (Op::Cast(dtype), &[x]) => b.cast(x, dtype.parse()?),
            (Op::Matmul { transposed, alpha, beta }, &[x, y] | &[x, y, _]) => {
                b.gemm([x, y], *transposed, float(alpha), operands.get(2).map(|&addend| (addend, float(beta))))
            }
            (Op::Reduce { reduction, dims, keep }, &[x]) => b.reduce(REDUCTION.parse(reduction)?, x, dims, *keep),
            (Op::Mean { dims, keep }, &[x]) => b.mean(x, dims, *keep),
            (Op::Softmax { dim }, &[x]) => b.softmax(x, *dim),
            (Op::LayerNorm { epsilon }, &[x, weight] | &[x, weight, _]) => {
                b.layer_norm(x, weight, operands.get(2).copied(), float(epsilon))
            }
            (Op::RmsNorm { epsilon }, &[x, weight]) => b.rms_norm(x, weight, float(epsilon)),
            (Op::BatchNorm { epsilon }, &[x, weight, bias, mean, variance]) => {
                b.batch_norm(x, [weight, bias, mean, variance], float(epsilon))
            }
            (Op::Reshape(shape), &[x]) => b.reshape(x, sized(shape)?),
            (Op::Expand(shape), &[x]) => b.expand(x, sized(shape)?),
            (Op::Transpose(order), &[x]) => b.transpose(x, order),
            (Op::Slice { dim, start, end }, &[x]) => b.slice(x, *dim, *start..*end),
            (Op::Concat { dim }, parts) => b.concat(parts, *dim),
            (Op::Embedding { dtype }, &[table, ids]) => b.embedding(table, ids, dtype.parse::<DType>()?),
            (Op::Select, &[x, index]) => b.select(x, index),
            (Op::RmsNormPlusOne { epsilon }, &[x, weight]) => b.rms_norm_plus_one(x, weight, float(epsilon)),
            (Op::Rotary { frequencies, scale, part }, &[x, positions]) => {
                let part = part.as_ref().map(|part| RotaryPart {
                    start: part.start,
                    is_interleaved: part.interleaved,
                    least_position: part.least_position,
                });
                b.rotary_on([x, positions], part, &constant(*frequencies)?.tensor().to_f32(), float(scale))
            }
            (Op::Attention { scale, causal, window, dropout, variant }, _) => {
                let mask = window.map_or(if *causal { Mask::Causal } else { Mask::None }, Mask::Window);
                b.attention_as(&operands, mask, [scale, dropout].map(float), attention_variant(variant.as_ref()))
            }
            (&Op::Route { top, groups, top_groups, group_terms }, &[scores]) => {
                b.route(scores, Routing { top, groups, top_groups, group_terms })
            }
            (
                Op::Experts { top, clamp, interleaved, imbalance },
                &[x, gates, gate_up, down] | &[x, gates, gate_up, down, _],
            ) => {
                let clamp = clamp.map(|both| both.map(|bits| float(&bits).into()));
                let gating = clamp.map_or(Gating::Silu, |[alpha, limit]| Gating::Clamped { alpha, limit });
                let how =
                    Experts { top: *top, gating, is_interleaved: *interleaved, imbalance: float(imbalance).into() };
                b.experts([x, gates, gate_up, down], operands.get(4).copied(), how)
            }
            (Op::CacheWrite, &[state, update, positions]) => b.cache_write(state, update, positions),
            (Op::WindowAttention { scale, context, variant }, _) => {
                b.window_attention(&operands, size(context)?, float(scale), attention_variant(variant.as_ref()))
            }
            (Op::RingWrite, &[ring, update, positions, last]) => b.ring_write(ring, update, positions, last),
            (Op::Dropout { rate }, &[x]) => b.dropout(x, float(rate)),
            (Op::CrossEntropy, &[logits, labels]) => b.cross_entropy(logits, labels),
            (Op::Where, &[condition, x, y]) => b.choose(condition, x, y),
            (Op::Gather { dim }, &[x, indices]) => b.gather(x, indices, *dim),
            (Op::GatherNd { batch_dims }, &[x, indices]) => b.gather_nd(x, indices, *batch_dims),
            (Op::CumulativeSum { dim }, &[x]) => b.cumulative_sum(x, *dim),
            (Op::Product { dim }, &[x]) => b.product(x, *dim),
            (Op::ArgExtreme { dim, largest, last }, &[x]) => b.arg_extreme(x, *dim, *largest, *last),
            (Op::Conv { window: stored, groups }, &[x, weight] | &[x, weight, _]) => {
                b.conv(x, weight, operands.get(2).copied(), window(stored), *groups)
            }
            (Op::Pool { pooling, window: stored }, &[x]) => b.pool(POOLING.parse(pooling)?, x, window(stored)),
            _ => return Err(Error::bad(format!("its op does not take {} operands", operands.len()))),
        }?)
    }
}

fn attention_variant(stored: Option<&v1::AttentionVariant>) -> AttentionVariant {
    stored.map_or_else(AttentionVariant::default, |stored| AttentionVariant {
        cap: stored.cap.map(|bits| f32::from_bits(bits).into()),
        has_sinks: stored.sinks,
        values_are_keys: stored.values_are_keys,
    })
}

fn window(stored: &v1::Window) -> Window {
    let mut window = Window::new(&stored.kernel);
    (window.strides, window.dilations) = (stored.strides.clone(), stored.dilations.clone());
    (window.pads, window.ceil) = (stored.pads.clone(), stored.ceil);
    window
}
