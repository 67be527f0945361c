//! Attention whose keys and values are split along the sequence, and go round a ring of ranks.
//!
//! A plan asks for it by its layouts alone: the keys' tokens are split along an axis that also splits the queries'.

use super::Op;
use super::work::attention::visible_pairs;
use crate::{Axis, Layout, TensorType};

/// The dim of the tokens, in the queries and in the keys.
const TOKENS: usize = 1;

/// The two factors of an op that one axis splits to make a ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RingFactors {
    /// The factor whose parts stay where they are.
    pub queries: usize,
    /// The factor whose parts visit every position. Without a ring it must be whole.
    pub keys: usize,
    /// Whether later queries have so much more work that a zigzag split pays.
    pub favours_zigzag: bool,
}

/// One attention's ring. At hop `h`, each position has the block of keys of the one `h` before it.
#[derive(Clone, Debug)]
pub struct RingAttention {
    /// The axis that the blocks travel along.
    pub axis: Axis,
    /// For each hop, the pairs of a query and a key that one head of one sequence has on the busiest rank.
    pub visible_pairs: Vec<f64>,
}

impl Op {
    /// Whether it is an op that some plans run as a ring.
    #[doc(hidden)]
    pub fn can_run_as_a_ring(&self) -> bool {
        matches!(self, Self::Attention { .. })
    }

    /// The axis of the ring that the op runs as, if its operands have these layouts.
    #[doc(hidden)]
    pub fn ring_axis<'l>(&self, mut layouts: impl Iterator<Item = &'l Layout>) -> Option<Axis> {
        let keys = layouts.nth(1).filter(|_| self.can_run_as_a_ring())?;
        Some(keys.splits_of(TOKENS).first()?.axis)
    }

    /// The ring that the op runs as, if its operands have these types and layouts.
    #[doc(hidden)]
    pub fn ring(&self, types: &[&TensorType], layouts: &[&Layout]) -> Option<RingAttention> {
        let axis = self.ring_axis(layouts.iter().copied())?;
        let &Self::Attention { causal, window, .. } = self else { return None };
        let positions = axis.size();
        // Along any other axis that splits the queries, the last position is the busiest.
        let held = |tensor: usize, position: usize| {
            let coordinate = |other: Axis| if other == axis { position } else { other.size() - 1 };
            layouts[tensor].held_ranges(TOKENS, types[tensor].sizes()[TOKENS].bound(), coordinate)
        };
        let on_the_busiest_rank = |hop: usize| {
            let pairs = |position: usize| {
                visible_pairs(&held(0, position), &held(1, (position + positions - hop) % positions), causal, window)
            };
            // A position's work changes only at the ends, and where the blocks have wrapped round.
            [0, hop.saturating_sub(1), hop, positions / 2, positions - 1].map(pairs).into_iter().fold(0.0, f64::max)
        };
        let hops = window.and_then(|window| hops_within(window, types, layouts)).unwrap_or(positions).min(positions);
        Some(RingAttention { axis, visible_pairs: (0..hops).map(on_the_busiest_rank).collect() })
    }
}

/// The hops that a window needs, if each position's queries lie within its own plain chunk of the keys.
fn hops_within(window: usize, types: &[&TensorType], layouts: &[&Layout]) -> Option<usize> {
    let split = layouts[1].splits_of(TOKENS).first().filter(|split| !split.is_zigzag)?;
    let have_equal_tokens = types[0].sizes()[TOKENS] == types[1].sizes()[TOKENS];
    let chunk = layouts[1].local_shape(types[1], &[])[TOKENS].max(1);
    (have_equal_tokens && layouts[0].splits_of(TOKENS).first() == Some(split))
        .then(|| (window - 1).div_ceil(chunk).saturating_add(1))
}
