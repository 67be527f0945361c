//! Products whose left side is copied a block at a time, which the backward pass needs twice over.
//!
//! A weight's gradient is `dYᵀ X`, so its left side must be transposed. And a gradient of logits has rows so long, and
//! so evenly spaced, that they would push each other out of the cache.

use super::gemm::{Panel, Product, Rows};
use super::lanes::{Element, Lanes, MAX_WIDTH};

/// The rows and the depth of a block. It stays in the second-level cache, and a strip of B in the first.
const ROWS: usize = 192;
const DEPTH: usize = 256;
/// One cache line more than a block's depth, so that its rows spread over the cache's sets.
const STRIDE: usize = DEPTH + 16;
/// The elements of room that a block needs.
pub(super) const ROOM: usize = ROWS * STRIDE;

impl<E: Element> Product<'_, E> {
    /// Computes the product, with A stored as `k x m` if it is `flipped`.
    pub(super) fn by_blocks<L: Lanes>(
        &self,
        lanes: L,
        flipped: bool,
        c: &mut [f32],
        panel: &mut Panel,
        room: &mut [f32],
    ) {
        if self.k == 0 || self.n == 0 {
            // With no depth A has no elements, whichever way it is stored.
            return Product { a: Rows { stride: 0, ..self.a }, ..*self }.compute(lanes, c, panel);
        }
        let even = |length: usize, most: usize, unit: usize| {
            length.div_ceil(length.div_ceil(most).max(1)).max(1).next_multiple_of(unit)
        };
        let (rows, depth) = (even(self.m, ROWS, 48), even(self.k, DEPTH, 32));
        for first in (0..self.m).step_by(rows) {
            for start in (0..self.k).step_by(depth) {
                let (m, k, Rows { elements, stride }) = (rows.min(self.m - first), depth.min(self.k - start), self.a);
                if flipped {
                    transpose(lanes, Rows { elements: &elements[start * stride + first..], stride }, [k, m], room);
                } else {
                    for (row, out) in room.chunks_exact_mut(STRIDE).take(m).enumerate() {
                        out[..k].copy_from_slice(&elements[(first + row) * stride + start..][..k]);
                    }
                }
                let a = Rows { elements: &*room, stride: STRIDE };
                let b = Rows {
                    elements: &self.b.elements[start * if self.transposed { 1 } else { self.b.stride }..],
                    ..self.b
                };
                let accumulate = self.accumulate || start > 0;
                Product { m, k, a, b, accumulate, ..*self }.compute(lanes, &mut c[first * self.c_stride..], panel);
            }
        }
    }
}

/// Writes the columns of a matrix as rows, `STRIDE` apart.
fn transpose<L: Lanes>(lanes: L, from: Rows<'_, f32>, [rows, columns]: [usize; 2], to: &mut [f32]) {
    let (whole_rows, whole_columns) = (rows - rows % L::WIDTH, columns - columns % L::WIDTH);
    lanes.enabled(
        #[inline(always)]
        || {
            for row in (0..whole_rows).step_by(L::WIDTH) {
                for column in (0..whole_columns).step_by(L::WIDTH) {
                    let mut square = [lanes.splat(0.0); MAX_WIDTH];
                    for (index, vector) in square.iter_mut().enumerate().take(L::WIDTH) {
                        *vector = f32::load(lanes, &from.elements[(row + index) * from.stride + column..]);
                    }
                    lanes.transpose(&mut square);
                    for (index, &vector) in square.iter().enumerate().take(L::WIDTH) {
                        lanes.store(vector, &mut to[(column + index) * STRIDE + row..]);
                    }
                }
            }
        },
    );
    for row in 0..rows {
        for column in if row < whole_rows { whole_columns } else { 0 }..columns {
            to[column * STRIDE + row] = from.elements[row * from.stride + column];
        }
    }
}
