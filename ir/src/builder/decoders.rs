//! What today's decoders need beyond Llama's ops: experts, and variants of attention, of rotation and of the norm.

use petgraph::graph::NodeIndex;

use super::{Builder, Built, Mask};
use crate::{AttentionVariant, Experts, Op, Quantization, RotaryPart, Routing, Scalar, ValueId};

#[doc(hidden)]
impl Builder {
    /// For `[.., experts]` scores, 1 at each expert that is chosen and 0 elsewhere. No gradient passes through it.
    pub fn route(&mut self, scores: ValueId, routing: Routing) -> Built {
        self.apply(Op::Route(routing), &[scores], None)
    }

    /// The sum over the experts of each one's gate times its MLP of the token, from `[.., hidden]` and `[.., experts]`.
    ///
    /// An expert whose gate is zero is skipped, and that gate's gradient is zero. `bias` is that of the gate and up projections.
    pub fn experts(&mut self, [x, gates, gate_up, down]: [ValueId; 4], bias: Option<ValueId>, how: Experts) -> Built {
        let operands: Vec<_> = [x, gates, gate_up, down].into_iter().chain(bias).collect();
        self.apply(Op::Experts(how), &operands, None)
    }

    /// Says which family of transformers the graph is built after.
    pub fn set_model_type(&mut self, model_type: &'static str) {
        self.graph.model_type = Some(model_type);
    }

    /// As [`rms_norm`](Self::rms_norm), but it multiplies by `1 + weight`.
    pub fn rms_norm_plus_one(&mut self, x: ValueId, weight: ValueId, epsilon: f32) -> Built {
        self.apply(Op::Norm { centred: false, epsilon: epsilon.into(), adds_one: true }, &[x, weight], None)
    }

    /// As [`rotary`](Self::rotary), on a part of each head if one is given. The rest stays as it is.
    pub fn rotary_on(
        &mut self,
        [x, positions]: [ValueId; 2],
        part: Option<RotaryPart>,
        frequencies: &[f32],
        scale: f32,
    ) -> Built {
        let frequencies = frequencies.iter().copied().map(Scalar::from).collect();
        self.apply(Op::Rotary { frequencies, scale: scale.into(), part }, &[x, positions], None)
    }

    /// As [`attention`](Self::attention), with dropout and a variant. The operands are the queries, keys and values, any
    /// positions, and any sinks.
    pub fn attention_as(
        &mut self,
        operands: &[ValueId],
        mask: Mask,
        [scale, dropout]: [f32; 2],
        variant: AttentionVariant,
    ) -> Built {
        let window = if let Mask::Window(window) = mask { Some(window) } else { None };
        let causal = mask != Mask::None;
        self.apply(
            Op::Attention { scale: scale.into(), causal, window, dropout: dropout.into(), variant },
            operands,
            None,
        )
    }

    /// Has training leave a weight as it is.
    pub fn freeze(&mut self, weight: ValueId) {
        self.graph.nodes[NodeIndex::new(weight.index())].is_frozen = true;
    }

    /// Has a weight or a state stored in fewer bits. No op may have read it yet.
    pub fn quantize(&mut self, source: ValueId, quantization: Option<Quantization>) {
        let ty = &mut self.graph.nodes[NodeIndex::new(source.index())].ty;
        *ty = ty.clone().quantized(quantization);
    }
}
