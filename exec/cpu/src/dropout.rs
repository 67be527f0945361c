//! Dropout masks, as a hash of the seed, the step, the node and the element's global index.
//!
//! Nothing is stored and nothing is drawn in sequence, so any rank can find any part of a mask, as often as it likes.
//! The index is hashed a dim at a time, so the mask does not depend on the length of any dim either.

use shardwright_ir::HeldIndices;

use super::View;
use super::lanes::Lanes;

/// A hash of some numbers, in order.
#[derive(Clone, Copy, Debug, Default)]
pub struct Key(pub u64);

impl Key {
    /// The hash with one more number, by SplitMix64's output function.
    #[must_use]
    pub fn with(self, number: u64) -> Self {
        let x = self.0.wrapping_add(number.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        Self(x ^ (x >> 31))
    }

    /// The hash with a last number, in 32 bits so that a row of them vectorises.
    #[inline(always)]
    fn finish(self, number: u32) -> u32 {
        let x = (number ^ self.0 as u32).wrapping_mul(0x9e37_79b1);
        let x = (x ^ (x >> 16)).wrapping_add((self.0 >> 32) as u32).wrapping_mul(0x7feb_352d);
        let x = (x ^ (x >> 15)).wrapping_mul(0x846c_a68b);
        x ^ (x >> 16)
    }
}

/// Where in a run of training an op draws its mask.
#[derive(Clone, Copy)]
pub struct Draw<'a> {
    /// The hash of the seed and the step.
    pub key: Key,
    /// The number of the op in its graph.
    pub node: usize,
    /// The number of the micro-batch in its step.
    pub micro_batch: usize,
    /// Each run-time size, summed over the step's earlier micro-batches.
    pub earlier: &'a [usize],
}

impl Draw<'_> {
    /// A shard's first index of dim 0, counted through the step's micro-batches as if they were one batch.
    pub(super) fn first(&self, x: &View<'_>) -> usize {
        if x.shape.is_empty() {
            return self.micro_batch;
        }
        let size = x.extent.size(0);
        x.extent.start(0) + size.symbol().map_or(self.micro_batch * size.bound(), |symbol| self.earlier[symbol])
    }
}

/// One op's mask in one step.
#[derive(Clone, Copy)]
pub(super) struct Mask {
    pub(super) key: Key,
    /// An element whose hash is below this is dropped.
    threshold: u32,
    scale: f32,
}

impl Mask {
    /// None if nothing is dropped.
    pub(super) fn new(draw: Option<Draw<'_>>, rate: f32) -> Option<Self> {
        let (threshold, scale) = ((f64::from(rate) * 4_294_967_296.0) as u32, 1.0 / (1.0 - rate));
        draw.filter(|_| rate > 0.0).map(|draw| Self { key: draw.key.with(draw.node as u64), threshold, scale })
    }

    /// Masks a part of the row that has this key, from the local index `first` on.
    #[inline(always)]
    pub(super) fn apply(self, row: Key, held: HeldIndices, first: usize, elements: &mut [f32]) {
        let in_first_range = held.first_length.saturating_sub(first).min(elements.len());
        let (before_the_gap, after) = elements.split_at_mut(in_first_range);
        self.apply_from(row, held.global(first), before_the_gap);
        self.apply_from(row, held.global(first + in_first_range), after);
    }

    #[inline(always)]
    fn apply_from(self, row: Key, first: usize, elements: &mut [f32]) {
        for (index, element) in elements.iter_mut().enumerate() {
            let kept = row.finish((first as u32).wrapping_add(index as u32)) >= self.threshold;
            *element *= if kept { self.scale } else { 0.0 };
        }
    }
}

/// Dropout is linear and its own transpose, so this is its backward too.
pub(super) fn run<L: Lanes>(lanes: L, x: &View<'_>, draw: Option<Draw<'_>>, rate: f32, out: &mut [f32]) {
    out.copy_from_slice(x.elements());
    let (Some(mask), Some(draw)) = (Mask::new(draw, rate), draw) else { return };
    let leading = HeldIndices { start: draw.first(x), ..HeldIndices::default() };
    let held = |dim: usize| if dim == 0 { leading } else { x.extent.indices(dim) };
    let (&length, outer) = x.shape.split_last().unwrap_or((&1, &[]));
    lanes.enabled(
        #[inline(always)]
        || {
            let rows = out.len() / length;
            for (row, out) in out.chunks_exact_mut(length).enumerate() {
                let (mut key, mut stride) = (mask.key, rows);
                for (dim, &length) in outer.iter().enumerate() {
                    stride /= length;
                    key = key.with(held(dim).global(row / stride % length) as u64);
                }
                mask.apply(key, held(outer.len()), 0, out);
            }
        },
    );
}
