//! Attention's gradients, a tile of queries against a block of keys at a time, as in the forward.
//!
//! The forward saves nothing of its softmax. A first sweep over the keys finds each query's largest score and its sum
//! again, and a second makes the gradients. The second starts with the block that the first ended on, whose weights are
//! still there, so up to one block of keys nothing is computed twice. A ring saves its log-sum-exp, and needs no first sweep.

use std::ops::Range;

use shardwright_ir::Error;

use super::{Backward, MAX_OUTPUTS};
use crate::attention::{KEYS, NO_KEYS, Problem, QUERIES, Totals, cap_scores, covering, totals_of, weigh};
use crate::gemm::{Panel, Product, Rows};
use crate::lanes::Lanes;
use crate::{Key, Scratch, math};

/// Some tokens of one head, with that head's keys and values.
struct Tile<'a> {
    problem: &'a Problem<'a>,
    queries: Rows<'a, f32>,
    keys: Rows<'a, f32>,
    values: Rows<'a, f32>,
    incoming: Rows<'a, f32>,
    value_width: usize,
    sink: Option<f32>,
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
    [dq, dk, dv, fourth, fifth, _]: [&mut [f32]; MAX_OUTPUTS],
    scratch: &mut Scratch,
) -> Result<(), Error> {
    let (q, k, v, result) = (call.tensor(0)?, call.tensor(1)?, call.tensor(2)?, call.result()?.elements::<f32>());
    let (operands, sinks) = call.op.split_sinks(&call.types[..call.types.len() - 1]);
    let positions = (call.saved)(3).filter(|_| operands.len() > 3).map(|positions| positions.elements());
    let sinks: &[f32] = sinks.and((call.saved)(operands.len())).map_or(&[], |sinks| sinks.elements());
    let dsinks = if positions.is_some() { fifth } else { fourth };
    let log_sum_exp = (call.saved)(call.types.len()).map(|saved| saved.elements::<f32>());
    let problem = &Problem::new(call.op, [&q, &k], positions, call.draw)?;
    let Problem { shape: [batch, tokens, heads, width], keys, kv_heads, .. } = *problem;
    if keys == 0 {
        return Ok(());
    }
    let incoming = call.incoming.elements::<f32>();
    let value_width = v.shape[3];
    let mut rows: [Row; QUERIES] = std::array::from_fn(|_| Row::default());
    for (sequence, head) in (0..batch * heads).map(|index| (index / heads, index % heads)) {
        let key = sequence * keys * kv_heads + head / (heads / kv_heads);
        for first in (0..tokens).step_by(QUERIES) {
            let query = (sequence * tokens + first) * heads + head;
            let rows = &mut rows[..QUERIES.min(tokens - first)];
            for (index, row) in rows.iter_mut().enumerate() {
                let token = first + index;
                let own = query + index * heads;
                let pairs = result[own * value_width..][..value_width].iter().zip(&incoming[own * value_width..]);
                *row = Row {
                    visible: problem.seen_by(sequence, token),
                    drawn: problem.drawn_by([sequence, token, head]),
                    mean: pairs.map(|(y, dy)| y * dy).sum(),
                    totals: log_sum_exp.map(|all| totals_of(all[own])),
                };
            }
            let tile = Tile {
                problem,
                queries: of_a_head(q.elements(), query, heads, width),
                keys: of_a_head(k.elements(), key, kv_heads, width),
                values: of_a_head(v.elements(), key, kv_heads, value_width),
                incoming: of_a_head(incoming, query, heads, value_width),
                value_width,
                sink: sinks.get(head).copied(),
                rows,
            };
            let outs = [(&mut *dq, query * width), (&mut *dk, key * width), (&mut *dv, key * value_width)]
                .map(|(out, at)| (!out.is_empty()).then(|| &mut out[at..]));
            let totals = tile.differentiate(lanes, outs, scratch);
            // A sink has no value, so its score's gradient is only what its weight takes from the others.
            if let Some((dsink, sink)) = dsinks.get_mut(head).zip(tile.sink) {
                let term = |(row, (top, sum)): (&Row, Totals)| math::exp(sink - top) / sum * row.mean;
                *dsink -= rows.iter().zip(totals).map(term).sum::<f32>();
            }
        }
    }
    Ok(())
}

/// The rows of one head in a tensor with so many of this width. `first` counts the heads of all tokens before them.
fn of_a_head(elements: &[f32], first: usize, heads: usize, width: usize) -> Rows<'_, f32> {
    Rows { elements: &elements[first * width..], stride: heads * width }
}

/// The rows from `first` on.
fn from(rows: Rows<'_, f32>, first: usize) -> Rows<'_, f32> {
    Rows { elements: &rows.elements[first * rows.stride..], ..rows }
}

impl Tile<'_> {
    /// Returns each query's totals over all its keys.
    fn differentiate<L: Lanes>(
        &self,
        lanes: L,
        [mut dq, mut dk, mut dv]: [Option<&mut [f32]>; 3],
        scratch: &mut Scratch,
    ) -> [Totals; QUERIES] {
        let Scratch { panel, scores: weights, spare, .. } = scratch;
        let (slopes, room) = spare.split_at_mut(QUERIES * KEYS);
        let (m, width, scale) = (self.rows.len(), self.problem.shape[3], self.problem.scale);
        let Range { start, end } = covering(self.rows.iter().map(|row| &row.visible));
        let blocks = || (start..end).step_by(KEYS).map(|first| first..end.min(first + KEYS));
        let before_any_key = self.sink.map_or(NO_KEYS, totals_of);
        let mut totals: [Totals; QUERIES] =
            std::array::from_fn(|row| self.rows.get(row).and_then(|row| row.totals).unwrap_or(before_any_key));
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
            Product {
                m,
                n: count,
                k: self.value_width,
                a,
                b,
                transposed: true,
                alpha: 1.0,
                accumulate: false,
                c_stride: KEYS,
            }
            .compute(lanes, slopes, panel);
            let rows = weights.chunks_exact_mut(KEYS).zip(slopes.chunks_exact_mut(KEYS)).zip(self.rows).zip(totals);
            lanes.enabled(
                #[inline(always)]
                || {
                    for (((weights, slopes), row), (top, sum)) in rows {
                        let (weights, slopes) = (&mut weights[..count], &mut slopes[..count]);
                        let (share, mean) = (if sum == 0.0 { 0.0 } else { 1.0 / sum }, row.mean);
                        if let Some(mask) = self.problem.mask {
                            mask.apply(row.drawn, self.problem.key_indices, first, slopes);
                        }
                        for (weight, slope) in weights.iter().zip(&mut *slopes) {
                            *slope = weight * share * (*slope - mean);
                        }
                        if let Some(cap) = self.problem.cap {
                            // A weight gives its capped score back, and one of zero has no gradient anyway.
                            for (weight, slope) in weights.iter().zip(slopes).filter(|pair| *pair.0 > 0.0) {
                                *slope *= 1.0 - ((weight.ln() + top) / cap).powi(2);
                            }
                        }
                        weights.iter_mut().for_each(|weight| *weight *= share);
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
            let of_keys = (&mut dk, slopes, self.queries, scale, width);
            let of_values = (&mut dv, weights, self.incoming, 1.0, self.value_width);
            for (out, a, b, alpha, n) in [of_keys, of_values] {
                let Some(out) = out else { continue };
                let c_stride = self.problem.kv_heads * n;
                Product { m: count, n, k: m, a, b, transposed: false, alpha, accumulate: true, c_stride }.by_blocks(
                    lanes,
                    true,
                    &mut out[first * c_stride..],
                    panel,
                    room,
                );
            }
        }
        totals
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
                    cap_scores(weights, self.problem.cap);
                    weigh(weights, seen(row.visible.start)..seen(row.visible.end), totals, &mut []);
                }
            },
        );
    }
}
