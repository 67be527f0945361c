//! Attention, a tile of queries against a block of keys at a time, so that the score matrix is never stored.
//!
//! Each query keeps the largest score so far and the sum of its weights, and rescales what it has gathered whenever
//! the largest grows. A hop of ring attention starts from what the hop before has gathered.

use std::ops::Range;

use shardwright_ir::{Error, HeldIndices, Op, Reduction, Scalar};

use super::dropout::{Draw, Key, Mask};
use super::gemm::{Product, Rows};
use super::lanes::{Element, Lanes, with_element};
use super::{Call, Scratch, View, math, no_kernel, ring};

pub(super) const QUERIES: usize = 36;
pub(super) const KEYS: usize = 256;

pub(super) type Scores = [f32; QUERIES * KEYS];

/// A rank's part of one attention: its sizes, and which keys each query sees and drops.
pub(super) struct Problem<'a> {
    /// The queries' shape.
    pub(super) shape: [usize; 4],
    pub(super) keys: usize,
    pub(super) kv_heads: usize,
    pub(super) scale: f32,
    pub(super) cap: Option<f32>,
    pub(super) mask: Option<Mask>,
    causal: bool,
    window: Option<usize>,
    positions: Option<&'a [i32]>,
    /// The global index of the first sequence and of the first head.
    first_sequence: usize,
    first_head: usize,
    query_indices: HeldIndices,
    pub(super) key_indices: HeldIndices,
}

/// What one hop of ring attention has beside a plain attention's tensors. A query that has seen no key has a log-sum-exp of
/// minus infinity.
pub struct RingHop<'a> {
    /// The result and the log-sum-exp of the hop before, unless this is the first.
    pub before: Option<[View<'a>; 2]>,
    /// The log-sum-exp to write.
    pub log_sum_exp: &'a mut [f32],
}

/// A query's largest score so far, and the sum of its weights relative to that.
pub(super) type Totals = (f32, f32);

pub(super) const NO_KEYS: Totals = (f32::NEG_INFINITY, 0.0);

/// Totals that stand for all keys with this log-sum-exp.
pub(super) fn totals_of(log_sum_exp: f32) -> Totals {
    if log_sum_exp == f32::NEG_INFINITY { NO_KEYS } else { (log_sum_exp, 1.0) }
}

impl<'a> Problem<'a> {
    pub(super) fn new(
        op: &Op,
        [q, k]: [&View<'_>; 2],
        positions: Option<&'a [i32]>,
        draw: Option<Draw<'_>>,
    ) -> Result<Self, Error> {
        let (&Op::Attention { scale, causal, window, dropout, .. }, Ok(shape), &[_, keys, kv_heads, _]) =
            (op, q.shape.try_into(), k.shape)
        else {
            return Err(no_kernel(op));
        };
        check_positions(positions.unwrap_or_default(), keys)?;
        Ok(Self {
            shape,
            keys,
            kv_heads,
            scale: scale.get(),
            cap: op.attention_variant().cap.map(Scalar::get),
            mask: Mask::new(draw, dropout.get()),
            causal,
            window,
            positions,
            first_sequence: draw.map_or(0, |draw| draw.first(q)),
            first_head: q.extent.start(2),
            query_indices: q.extent.indices(1),
            key_indices: k.extent.indices(1),
        })
    }

    /// The problem of a call that has rings. Its keys are all the positions of the context, wherever they lie.
    fn windowed(call: &Call<'a>, scale: f32, context: usize) -> Result<Self, Error> {
        let [q, k, positions, key_ring] = [0, 1, 3, 4].map(call.operand);
        check_positions(positions.elements(), context)?;
        ring::check_consecutive(&positions)?;
        Ok(Self {
            shape: q.shape.try_into().map_err(|_| no_kernel(call.op))?,
            keys: context,
            kv_heads: k.shape[2],
            scale,
            cap: call.op.attention_variant().cap.map(Scalar::get),
            mask: None,
            causal: true,
            window: Some(key_ring.shape[1]),
            positions: Some(positions.elements()),
            first_sequence: 0,
            first_head: q.extent.start(2),
            query_indices: q.extent.indices(1),
            key_indices: HeldIndices::default(),
        })
    }

    fn position(&self, sequence: usize, token: usize) -> usize {
        self.positions.map_or(self.query_indices.global(token), |all| all[sequence * self.shape[1] + token] as usize)
    }

    /// The keys that a query sees, by their local index.
    pub(super) fn seen_by(&self, sequence: usize, token: usize) -> Range<usize> {
        let position = self.position(sequence, token);
        let start = self.window.map_or(0, |window| (position + 1).saturating_sub(window));
        let below = |position: usize| self.key_indices.count_below(position).min(self.keys);
        if self.causal { below(start)..below(position + 1) } else { 0..self.keys }
    }

    /// What the dropout of a query's weights is drawn from, given its local sequence, token and head.
    pub(super) fn drawn_by(&self, [sequence, token, head]: [usize; 3]) -> Key {
        let global = [self.first_sequence + sequence, self.query_indices.global(token), self.first_head + head];
        let key = |mask: Mask| global.iter().fold(mask.key, |key, &index| key.with(index as u64));
        self.mask.map(key).unwrap_or_default()
    }
}

fn check_positions(positions: &[i32], keys: usize) -> Result<(), Error> {
    match positions.iter().find(|&&at| !usize::try_from(at).is_ok_and(|at| at < keys)) {
        Some(bad) => Err(Error::new(format!("position {bad} is outside the {keys} keys"))),
        None => Ok(()),
    }
}

/// The keys and values of one head of one sequence, a row for each.
#[derive(Clone, Copy)]
struct Head<'a, E> {
    keys: Rows<'a, E>,
    values: Rows<'a, E>,
}

impl<'a, E: Element> Head<'a, E> {
    fn new(tensors: &[View<'a>; 2], sequence: usize, kv_head: usize) -> Self {
        let [keys, values] = tensors.each_ref().map(|x| {
            let stride = x.shape[2] * x.shape[3];
            Rows { elements: &x.elements::<E>()[sequence * x.shape[1] * stride + kv_head * x.shape[3]..], stride }
        });
        Self { keys, values }
    }

    fn skip(self, count: usize) -> Self {
        let rest = |rows: Rows<'a, E>| Rows { elements: &rows.elements[count * rows.stride..], ..rows };
        Self { keys: rest(self.keys), values: rest(self.values) }
    }
}

/// The keys and values from before this run.
struct Ring<'a, E> {
    slots: Head<'a, E>,
    window: usize,
    /// The position of the run's first token.
    end: usize,
}

/// Queries that share one head of keys and values.
struct Tile<'a, E> {
    queries: Rows<'a, f32>,
    /// From position 0 on, or from the end of the ring.
    head: Head<'a, E>,
    ring: Option<Ring<'a, E>>,
    width: usize,
    /// The width of a value, and the elements from one row of the result to the next.
    value_width: usize,
    out_stride: usize,
    cap: Option<f32>,
    /// The keys that each query sees.
    visible: &'a [Range<usize>],
    /// The dropout, with each query's part of it.
    dropped: Option<(Mask, &'a [Key])>,
    key_indices: HeldIndices,
}

pub(super) fn run<L: Lanes>(
    lanes: L,
    call: &Call<'_>,
    hop: Option<RingHop<'_>>,
    out: &mut [f32],
    scratch: &mut Scratch,
) -> Result<(), Error> {
    let [q, k, v] = [0, 1, 2].map(call.operand);
    let operands = call.operands - usize::from(call.op.attention_variant().has_sinks);
    let optional = |index: usize| call.optional(index).filter(|_| index < operands);
    let problem = match *call.op {
        Op::WindowAttention { scale, context, .. } => Problem::windowed(call, scale.get(), context.bound())?,
        _ => Problem::new(call.op, [&q, &k], optional(3).map(|positions| positions.elements()), call.draw)?,
    };
    let rings = optional(4).zip(optional(5)).map(<[View<'_>; 2]>::from);
    let sinks: &[f32] = call.optional(operands).map_or(&[], |sinks| sinks.elements());
    let value_width = v.shape[3];
    let Problem { shape: [batch, tokens, heads, width], keys, kv_heads, scale, cap, mask, key_indices, .. } = problem;
    let log_sum_exp = start(hop, out);
    if keys == 0 {
        return Ok(());
    }
    // A tile's rows are the tokens of one head. With fewer tokens than that, as in decoding, they are the heads of one
    // group, which then read their keys once between them.
    let group = heads / kv_heads;
    let by_token = tokens >= group;
    let (rows, others, stride) = if by_token { (tokens, group, heads * width) } else { (group, tokens, width) };
    let (mut visible, mut drawn) = ([const { 0..0 }; QUERIES], [Key::default(); QUERIES]);
    for (sequence, kv_head) in (0..batch * kv_heads).map(|index| (index / kv_heads, index % kv_heads)) {
        for (other, first) in (0..others).flat_map(|other| (0..rows).step_by(QUERIES).map(move |first| (other, first)))
        {
            let (token, member) = if by_token { (first, other) } else { (other, first) };
            let visible = &mut visible[..QUERIES.min(rows - first)];
            let mut totals = [NO_KEYS; QUERIES];
            for (row, visible) in visible.iter_mut().enumerate() {
                let (token, member) = if by_token { (token + row, member) } else { (token, member + row) };
                *visible = problem.seen_by(sequence, token);
                drawn[row] = problem.drawn_by([sequence, token, kv_head * group + member]);
                totals[row] = sinks.get(kv_head * group + member).map_or(NO_KEYS, |&sink| totals_of(sink));
            }
            let query = ((sequence * tokens + token) * heads + kv_head * group + member) * width;
            // Without a ring there is no log-sum-exp, and so no row of it.
            let rows_of_sums = (query / width..log_sum_exp.len()).step_by(stride / width).take(visible.len());
            for (totals, row) in totals.iter_mut().zip(rows_of_sums.clone()) {
                *totals = totals_of(log_sum_exp[row]);
            }
            with_element!(k.dtype, E => {
                let queries = Rows { elements: &q.elements()[query..], stride };
                let head = Head::<E>::new(&[k, v], sequence, kv_head);
                let ring = rings.as_ref().map(|rings| Ring {
                    slots: Head::new(rings, sequence, kv_head),
                    window: rings[0].shape[1],
                    end: problem.position(sequence, 0) - problem.query_indices.start,
                });
                let dropped = mask.map(|mask| (mask, &drawn[..]));
                let out_stride = stride / width * value_width;
                let tile = Tile { queries, head, ring, width, value_width, out_stride, cap, visible, dropped, key_indices };
                tile.attend(lanes, scale, &mut totals, &mut out[query / width * value_width..], scratch);
            });
            for ((largest, sum), row) in totals.into_iter().zip(rows_of_sums) {
                log_sum_exp[row] = largest + sum.ln();
            }
        }
    }
    Ok(())
}

/// Sets the outputs to what the hop before has gathered, or else to nothing. Returns the log-sum-exp, if there is one.
fn start<'a>(hop: Option<RingHop<'a>>, out: &mut [f32]) -> &'a mut [f32] {
    let RingHop { before, log_sum_exp } = hop.unwrap_or(RingHop { before: None, log_sum_exp: &mut [] });
    if let Some([result, sums]) = before {
        out.copy_from_slice(result.elements());
        log_sum_exp.copy_from_slice(sums.elements());
    } else {
        out.fill(0.0);
        log_sum_exp.fill(f32::NEG_INFINITY);
    }
    log_sum_exp
}

impl<'a, E: Element> Tile<'a, E> {
    /// The keys and values from a position on, and how many of them lie together, up to a whole block.
    fn block(&self, first: usize) -> (Head<'a, E>, usize) {
        match &self.ring {
            None => (self.head.skip(first), KEYS),
            Some(ring) if first >= ring.end => (self.head.skip(first - ring.end), KEYS),
            Some(ring) => {
                let slot = first % ring.window;
                (ring.slots.skip(slot), KEYS.min(ring.window - slot).min(ring.end - first))
            }
        }
    }

    fn attend<L: Lanes>(&self, lanes: L, scale: f32, running: &mut [Totals], out: &mut [f32], scratch: &mut Scratch) {
        let Scratch { panel, scores, .. } = scratch;
        let m = self.visible.len();
        let Self { value_width: width, out_stride: stride, .. } = *self;
        let Range { start: mut first, end } = covering(self.visible.iter());
        while first < end {
            let (block, together) = self.block(first);
            let count = together.min(end - first);
            let (a, b) = (self.queries, block.keys);
            Product {
                m,
                n: count,
                k: self.width,
                a,
                b,
                transposed: true,
                alpha: scale,
                accumulate: false,
                c_stride: KEYS,
            }
            .compute(lanes, scores, panel);
            lanes.enabled(
                #[inline(always)]
                || {
                    for (row, (visible, running)) in self.visible.iter().zip(&mut *running).enumerate() {
                        let seen = |key: usize| key.clamp(first, first + count) - first;
                        let scores = &mut scores[row * KEYS..][..count.next_multiple_of(16)];
                        cap_scores(scores, self.cap);
                        weigh(
                            scores,
                            seen(visible.start)..seen(visible.end),
                            running,
                            &mut out[row * stride..][..width],
                        );
                        if let Some((mask, drawn)) = self.dropped {
                            mask.apply(drawn[row], self.key_indices, first, scores);
                        }
                    }
                },
            );
            let (a, b) = (Rows { elements: &scores[..], stride: KEYS }, block.values);
            Product { m, n: width, k: count, a, b, transposed: false, alpha: 1.0, accumulate: true, c_stride: stride }
                .compute(lanes, out, panel);
            first += count;
        }
        for (row, &(_, sum)) in running[..m].iter().enumerate().filter(|(_, running)| running.1 != 0.0) {
            let scale = 1.0 / sum;
            out[row * stride..][..width].iter_mut().for_each(|out| *out *= scale);
        }
    }
}

/// The keys that any of some queries sees, with those between.
pub(super) fn covering<'a>(visible: impl Iterator<Item = &'a Range<usize>>) -> Range<usize> {
    let seen = visible.filter(|keys| !keys.is_empty()).cloned();
    seen.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default()
}

#[inline(always)]
pub(super) fn cap_scores(scores: &mut [f32], cap: Option<f32>) {
    let Some(cap) = cap else { return };
    for score in scores {
        *score = cap * math::tanh(*score / cap);
    }
}

/// Turns one query's scores for a block into weights. They come padded to whole vectors, so no loop has a remainder.
#[inline(always)]
pub(super) fn weigh(scores: &mut [f32], visible: Range<usize>, (largest, sum): &mut Totals, gathered: &mut [f32]) {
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
