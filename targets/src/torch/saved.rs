//! What transformers' eager ops save and need in training, beyond what our fused kernels do.
//!
//! The figures are those of PyTorch's own memory tracker, on transformers 5 with its default attention and experts. A traced
//! module's ops are those that it really calls, and so have next to nothing beyond.

use shardwright_ir::{DType, Layout, Op, ValueId};
use shardwright_search::ExtraBytes;

use super::{Sites, families};

/// The bytes of an f32.
pub(super) const WIDE: u64 = 4;

impl Sites<'_> {
    pub(super) fn eager_bytes(&self, value: ValueId, layouts: &[&Layout]) -> ExtraBytes {
        let graph = self.graph;
        let node = graph.node(value);
        let types = graph.types(value);
        let shape = |port: usize| layouts[port].local_shape(types[port], &[]);
        let elements = |port: usize| shape(port).iter().product::<usize>() as u64;
        let narrow = types[0].dtype().bytes() as u64;
        let is_trained = |port: usize| self.flow.as_ref().is_some_and(|flow| flow.wants(value, port));
        match node.op() {
            // An RMS norm works on an f32 copy of its input, and its weight's gradient needs the normalised values.
            &Op::Norm { centred: false, .. } => {
                let normalised = if !is_trained(1) {
                    0
                } else if families::scales_norms_in_f32(graph) {
                    WIDE
                } else {
                    narrow
                };
                let elements = elements(0);
                ExtraBytes { saved: elements * (WIDE - narrow + normalised), forward: 0, backward: 2 * WIDE * elements }
            }
            Op::CrossEntropy => loss(elements(0), narrow),
            Op::Foreign(op) if op.name == "cross_entropy" => loss(elements(0), narrow),
            Op::Dropout { .. } => ExtraBytes { saved: elements(0), ..ExtraBytes::default() },
            &Op::Attention { window, variant, .. } => {
                let [batch, tokens, heads, _] = shape(0)[..] else { return ExtraBytes::default() };
                let pairs = (batch * tokens * tokens) as u64;
                // The keys and values are repeated for each head that shares them, unless SDPA needs no mask.
                let repeated =
                    narrow * (elements(1) + elements(2)) * (elements(0) / elements(1).max(1)).saturating_sub(1);
                // SDPA has no sinks and no cap, so with either the scores are a tensor of their own.
                let scores = pairs * heads as u64;
                if variant.cap.is_some() {
                    // It saves the tanh, the softmax in f32, and that in its own type again.
                    ExtraBytes {
                        saved: repeated + (2 * narrow + WIDE) * scores,
                        forward: WIDE * scores,
                        backward: (2 * WIDE - narrow) * scores,
                    }
                } else if variant.has_sinks {
                    let scores = narrow * scores;
                    ExtraBytes { saved: repeated + scores, forward: 3 * scores, backward: 3 * scores }
                } else if window.is_some_and(|window| window <= tokens) {
                    ExtraBytes { saved: repeated + narrow * pairs, ..ExtraBytes::default() }
                } else {
                    ExtraBytes::default()
                }
            }
            Op::Experts(experts) => {
                let hidden = shape(0).last().copied().unwrap_or(1) as u64;
                let slots = elements(0) / hidden * experts.top as u64;
                let inner = elements(3) / (shape(3)[0] as u64 * hidden);
                // The gathered tokens, the two projections' results, the activation, and its product with the up projection.
                let inputs = if is_trained(2) { hidden + inner } else { 0 };
                let saved = narrow * slots * (hidden + 3 * inner + inputs);
                let around = slots * hidden * (narrow + DType::F32.bytes() as u64);
                ExtraBytes { saved, forward: around, backward: around }
            }
            _ => ExtraBytes::default(),
        }
    }
}

/// The loss saves f32 log-probabilities in place of the logits. Its forward also has the logits and their f32 copy, and its
/// backward has two gradients in f32.
fn loss(logits: u64, narrow: u64) -> ExtraBytes {
    let copy = if narrow < WIDE { WIDE } else { 0 };
    ExtraBytes {
        saved: logits * (WIDE - narrow),
        forward: logits * (narrow + copy),
        backward: logits * (2 * WIDE - narrow),
    }
}
