//! Attention, a tile of queries against a block of keys at a time, so that the score matrix is never stored.
//!
//! Each query keeps the largest score so far and the sum of its weights, and rescales what it has gathered whenever
//! the largest grows.

use std::ops::Range;

use shardwright_ir::{Error, Reduction};

use super::gemm::{Product, Rows};
use super::lanes::{Element, Lanes, with_element};
use super::{Call, Scratch, math};

const QUERIES: usize = 36;
const KEYS: usize = 256;

pub(super) type Scores = [f32; QUERIES * KEYS];

#[derive(Clone, Copy)]
pub(super) struct Options {
    pub(super) scale: f32,
    pub(super) causal: bool,
    pub(super) window: Option<usize>,
}

/// Queries that share one head of keys and values.
struct Tile<'a, E> {
    queries: Rows<'a, f32>,
    keys: Rows<'a, E>,
    values: Rows<'a, E>,
    width: usize,
    /// The keys that each query sees.
    visible: &'a [Range<usize>],
}

pub(super) fn run<L: Lanes>(
    lanes: L,
    call: &Call<'_>,
    options: Options,
    out: &mut [f32],
    scratch: &mut Scratch,
) -> Result<(), Error> {
    let [q, k, v] = [0, 1, 2].map(call.operand);
    let positions: Option<&[i32]> = call.optional(3).map(|positions| positions.elements());
    let (&[batch, tokens, heads, width], &[_, keys, kv_heads, _]) = (&q.shape[..], &k.shape[..]) else {
        return Err(Error::new("attention needs four dims"));
    };
    if let Some(bad) = positions.into_iter().flatten().find(|&&at| !usize::try_from(at).is_ok_and(|at| at < keys)) {
        return Err(Error::new(format!("position {bad} is outside the {keys} keys")));
    }
    if keys == 0 {
        out.fill(0.0);
        return Ok(());
    }
    let seen_by = |sequence: usize, token: usize| {
        let position = positions.map_or(q.extent.start(1) + token, |all| all[sequence * tokens + token] as usize);
        let start = options.window.map_or(0, |window| (position + 1).saturating_sub(window));
        if options.causal { start.min(keys)..keys.min(position + 1) } else { 0..keys }
    };
    // A tile's rows are the tokens of one head. With fewer tokens than that, as in decoding, they are the heads of one
    // group, which then read their keys once between them.
    let group = heads / kv_heads;
    let by_token = tokens >= group;
    let (rows, others, stride) = if by_token { (tokens, group, heads * width) } else { (group, tokens, width) };
    let mut visible = [const { 0..0 }; QUERIES];
    for (sequence, kv_head) in (0..batch * kv_heads).map(|index| (index / kv_heads, index % kv_heads)) {
        for (other, first) in (0..others).flat_map(|other| (0..rows).step_by(QUERIES).map(move |first| (other, first)))
        {
            let (token, member) = if by_token { (first, other) } else { (other, first) };
            let visible = &mut visible[..QUERIES.min(rows - first)];
            for (row, visible) in visible.iter_mut().enumerate() {
                *visible = seen_by(sequence, if by_token { token + row } else { token });
            }
            let query = ((sequence * tokens + token) * heads + kv_head * group + member) * width;
            let (key, key_stride) = ((sequence * keys * kv_heads + kv_head) * width, kv_heads * width);
            with_element!(k.dtype, E => {
                let queries = Rows { elements: &q.elements()[query..], stride };
                let [keys, values] = [&k, &v].map(|x| Rows { elements: &x.elements::<E>()[key..], stride: key_stride });
                Tile { queries, keys, values, width, visible }.attend(lanes, options.scale, &mut out[query..], scratch);
            });
        }
    }
    Ok(())
}

impl<'a, E: Element> Tile<'a, E> {
    fn attend<L: Lanes>(&self, lanes: L, scale: f32, out: &mut [f32], scratch: &mut Scratch) {
        let Scratch { panel, scores } = scratch;
        let (m, width, stride) = (self.visible.len(), self.width, self.queries.stride);
        let mut running = [(f32::NEG_INFINITY, 0.0); QUERIES];
        (0..m).for_each(|row| out[row * stride..][..width].fill(0.0));
        let start = self.visible.iter().map(|keys| keys.start).min().unwrap_or(0);
        let end = self.visible.iter().map(|keys| keys.end).max().unwrap_or(0);
        for first in (start..end).step_by(KEYS) {
            let count = KEYS.min(end - first);
            let block = |rows: Rows<'a, E>| Rows { elements: &rows.elements[first * rows.stride..], ..rows };
            let (a, b) = (self.queries, block(self.keys));
            Product { m, n: count, k: width, a, b, transposed: true, alpha: scale, accumulate: false, c_stride: KEYS }
                .compute(lanes, scores, panel);
            lanes.enabled(
                #[inline(always)]
                || {
                    for (row, (visible, running)) in self.visible.iter().zip(&mut running).enumerate() {
                        let seen = |key: usize| key.clamp(first, first + count) - first;
                        let scores = &mut scores[row * KEYS..][..count.next_multiple_of(16)];
                        weigh(
                            scores,
                            seen(visible.start)..seen(visible.end),
                            running,
                            &mut out[row * stride..][..width],
                        );
                    }
                },
            );
            let (a, b) = (Rows { elements: &scores[..], stride: KEYS }, block(self.values));
            Product { m, n: width, k: count, a, b, transposed: false, alpha: 1.0, accumulate: true, c_stride: stride }
                .compute(lanes, out, panel);
        }
        for (row, &(_, sum)) in running[..m].iter().enumerate().filter(|(_, running)| running.1 != 0.0) {
            let scale = 1.0 / sum;
            out[row * stride..][..width].iter_mut().for_each(|out| *out *= scale);
        }
    }
}

/// Turns one query's scores for a block into weights. They come padded to whole vectors, so no loop has a remainder.
#[inline(always)]
fn weigh(scores: &mut [f32], visible: Range<usize>, (largest, sum): &mut (f32, f32), gathered: &mut [f32]) {
    if visible.is_empty() {
        return scores.fill(0.0);
    }
    scores[..visible.start].fill(f32::NEG_INFINITY);
    scores[visible.end..].fill(f32::NEG_INFINITY);
    let top = math::max(*largest, math::fold(Reduction::Max, scores, |score| score));
    for chunk in scores.as_chunks_mut::<16>().0 {
        for score in chunk {
            *score = math::exp(*score - top);
        }
    }
    let shrink = math::exp(*largest - top);
    (*largest, *sum) = (top, *sum * shrink + math::fold(Reduction::Sum, scores, |weight| weight));
    gathered.iter_mut().for_each(|gathered| *gathered *= shrink);
}
