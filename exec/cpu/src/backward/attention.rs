//! Attention's gradients, a tile of queries against a block of keys at a time, as in the forward.
//!
//! The forward saves nothing of its softmax. A first sweep over the keys finds each query's largest score and its sum
//! again, and a second makes the gradients. The second starts with the block that the first ended on, whose weights are
//! still there, so up to one block of keys nothing is computed twice. A ring saves its log-sum-exp, and needs no first sweep.

use std::ops::Range;

use shardwright_ir::Error;

use super::{Backward, MAX_GRADIENTS};
use crate::attention::{KEYS, NO_KEYS, Problem, QUERIES, Totals, covering, totals_of, weigh};
use crate::gemm::{Panel, Product, Rows};
use crate::lanes::Lanes;
use crate::{Key, Scratch};

/// Some tokens of one head, with that head's keys and values.
struct Tile<'a> {
    problem: &'a Problem<'a>,
    queries: Rows<'a, f32>,
    keys: Rows<'a, f32>,
    values: Rows<'a, f32>,
    incoming: Rows<'a, f32>,
    rows: &'a [Row],
}

/// What is known of one query.
#[derive(Clone, Default)]
struct Row {
    visible: Range<usize>,
    drawn: Key,
    /// The mean of its weights' gradients under the softmax, which is its result times the result's gradient.
    mean: f32,
    /// Its totals over all keys, if the forward has saved them.
    totals: Option<Totals>,
}

/// The gradients start at zero, and those that are not wanted are empty.
pub(super) fn run<L: Lanes>(
    lanes: L,
    call: &Backward<'_>,
    [dq, dk, dv]: [&mut [f32]; MAX_GRADIENTS],
    scratch: &mut Scratch,
) -> Result<(), Error> {
    let (q, k, v, result) = (call.tensor(0)?, call.tensor(1)?, call.tensor(2)?, call.result()?.elements::<f32>());
    let positions = (call.saved)(3).filter(|_| call.types.len() > 4).map(|positions| positions.elements());
    let log_sum_exp = (call.saved)(call.types.len()).map(|saved| saved.elements::<f32>());
    let problem = &Problem::new(call.op, [&q, &k], positions, call.draw)?;
    let Problem { shape: [batch, tokens, heads, width], keys, kv_heads, .. } = *problem;
    if keys == 0 {
        return Ok(());
    }
    let (incoming, stride) = (call.incoming.elements::<f32>(), heads * width);
    let mut rows: [Row; QUERIES] = std::array::from_fn(|_| Row::default());
    for (sequence, head) in (0..batch * heads).map(|index| (index / heads, index % heads)) {
        let key = (sequence * keys * kv_heads + head / (heads / kv_heads)) * width;
        for first in (0..tokens).step_by(QUERIES) {
            let (query, rows) =
                ((sequence * tokens + first) * stride + head * width, &mut rows[..QUERIES.min(tokens - first)]);
            for (index, row) in rows.iter_mut().enumerate() {
                let (token, at) = (first + index, query + index * stride);
                let mean = result[at..][..width].iter().zip(&incoming[at..]).map(|(y, dy)| y * dy).sum();
                *row = Row {
                    visible: problem.seen_by(sequence, token),
                    drawn: problem.drawn_by([sequence, token, head]),
                    mean,
                    totals: log_sum_exp.map(|all| totals_of(all[at / width])),
                };
            }
            let [queries, incoming] = [q.elements(), incoming].map(|all| Rows { elements: &all[query..], stride });
            let [keys, values] = [k, v].map(|all| Rows { elements: &all.elements()[key..], stride: kv_heads * width });
            let outs = [(&mut *dq, query), (&mut *dk, key), (&mut *dv, key)]
                .map(|(out, at)| (!out.is_empty()).then(|| &mut out[at..]));
            Tile { problem, queries, keys, values, incoming, rows }.differentiate(lanes, outs, scratch);
        }
    }
    Ok(())
}

/// The rows from `first` on.
fn from(rows: Rows<'_, f32>, first: usize) -> Rows<'_, f32> {
    Rows { elements: &rows.elements[first * rows.stride..], ..rows }
}

impl Tile<'_> {
    fn differentiate<L: Lanes>(
        &self,
        lanes: L,
        [mut dq, mut dk, mut dv]: [Option<&mut [f32]>; 3],
        scratch: &mut Scratch,
    ) {
        let Scratch { panel, scores: weights, spare, .. } = scratch;
        let (slopes, room) = spare.split_at_mut(QUERIES * KEYS);
        let (m, width, scale) = (self.rows.len(), self.problem.shape[3], self.problem.scale);
        let Range { start, end } = covering(self.rows.iter().map(|row| &row.visible));
        let blocks = || (start..end).step_by(KEYS).map(|first| first..end.min(first + KEYS));
        let mut totals: [Totals; QUERIES] =
            std::array::from_fn(|row| self.rows.get(row).and_then(|row| row.totals).unwrap_or(NO_KEYS));
        let are_saved = self.rows[0].totals.is_some();
        if !are_saved {
            blocks().for_each(|block| self.weigh(lanes, block, &mut totals, weights, panel));
        }
        for block in blocks().rev() {
            let (first, count) = (block.start, block.len());
            if are_saved || block.end < end {
                self.weigh(lanes, block, &mut totals.clone(), weights, panel);
            }
            let (a, b) = (self.incoming, from(self.values, first));
            Product { m, n: count, k: width, a, b, transposed: true, alpha: 1.0, accumulate: false, c_stride: KEYS }
                .compute(lanes, slopes, panel);
            let rows = weights.chunks_exact_mut(KEYS).zip(slopes.chunks_exact_mut(KEYS)).zip(self.rows).zip(totals);
            lanes.enabled(
                #[inline(always)]
                || {
                    for (((weights, slopes), row), (_, sum)) in rows {
                        let (weights, slopes) = (&mut weights[..count], &mut slopes[..count]);
                        let (share, mean) = (if sum == 0.0 { 0.0 } else { 1.0 / sum }, row.mean);
                        if let Some(mask) = self.problem.mask {
                            mask.apply(row.drawn, self.problem.key_indices, first, slopes);
                        }
                        for (weight, slope) in weights.iter_mut().zip(slopes) {
                            *weight *= share;
                            *slope = *weight * (*slope - mean);
                        }
                        if let Some(mask) = self.problem.mask {
                            mask.apply(row.drawn, self.problem.key_indices, first, weights);
                        }
                    }
                },
            );
            let [weights, slopes] = [&weights[..], slopes].map(|elements| Rows { elements, stride: KEYS });
            if let Some(dq) = &mut dq {
                let (b, c_stride) = (from(self.keys, first), self.queries.stride);
                Product {
                    m,
                    n: width,
                    k: count,
                    a: slopes,
                    b,
                    transposed: false,
                    alpha: scale,
                    accumulate: true,
                    c_stride,
                }
                .compute(lanes, dq, panel);
            }
            for (out, a, b, alpha) in [(&mut dk, slopes, self.queries, scale), (&mut dv, weights, self.incoming, 1.0)] {
                let (Some(out), c_stride) = (out, self.keys.stride) else { continue };
                Product { m: count, n: width, k: m, a, b, transposed: false, alpha, accumulate: true, c_stride }
                    .by_blocks(lanes, true, &mut out[first * c_stride..], panel, room);
            }
        }
    }

    /// Writes a block's weights relative to each query's largest score so far, and counts them into its totals.
    fn weigh<L: Lanes>(
        &self,
        lanes: L,
        block: Range<usize>,
        totals: &mut [Totals],
        weights: &mut [f32],
        panel: &mut Panel,
    ) {
        let (m, k, a, b) = (self.rows.len(), self.problem.shape[3], self.queries, from(self.keys, block.start));
        let alpha = self.problem.scale;
        Product { m, n: block.len(), k, a, b, transposed: true, alpha, accumulate: false, c_stride: KEYS }
            .compute(lanes, weights, panel);
        lanes.enabled(
            #[inline(always)]
            || {
                for ((weights, row), totals) in weights.chunks_exact_mut(KEYS).zip(self.rows).zip(totals) {
                    let seen = |key: usize| key.clamp(block.start, block.end) - block.start;
                    let weights = &mut weights[..block.len().next_multiple_of(16)];
                    weigh(weights, seen(row.visible.start)..seen(row.visible.end), totals, &mut []);
                }
            },
        );
    }
}
