//! The KV cache of a layer with a sliding window: a ring of `window` slots, with position `p` in slot `p % window`.
//!
//! A run may bring more tokens than the ring holds. So attention takes the run's own keys as they are, takes only the
//! earlier ones from the ring, and comes before the write.

use super::{Builder, Built};
use crate::{AttentionVariant, Op, Size, ValueId};

#[doc(hidden)]
impl Builder {
    /// Causal [`attention`](Self::attention) to the last `window` positions, given `[batch, window, heads, width]`
    /// rings of the keys and values before this run's.
    ///
    /// The operands are the queries, keys and values, the positions, the two rings, and any sinks. A sequence's
    /// `[batch, tokens]` positions must be consecutive, and below `context`.
    pub fn window_attention(
        &mut self,
        operands: &[ValueId],
        context: Size,
        scale: f32,
        variant: AttentionVariant,
    ) -> Built {
        self.apply(Op::WindowAttention { scale: scale.into(), context, variant }, operands, None)
    }

    /// Writes `update[b, t]` to `ring[b, positions[b, t] % window]` in place, for each `t` up to `last[b]` in turn. The
    /// tokens after that are padding, which would overwrite keys that are still in the window.
    ///
    /// A sequence's positions must be consecutive. Only an earlier `window_attention` may read the ring as it was.
    pub fn ring_write(&mut self, ring: ValueId, update: ValueId, positions: ValueId, last: ValueId) -> Built {
        self.apply(Op::RingWrite, &[ring, update, positions, last], None)
    }
}
