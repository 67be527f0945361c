//! Attention and its gradients. No kernel stores more of the scores than one tile.

use std::mem::offset_of;

use shardwright_ir::{Error, HeldIndices, Op, Scalar};

use super::abi::structs;
use super::common::{Data, Divisor};
use super::dispatch::Backward;
use super::fault::Alarm;
use super::matmul::TILE;
use super::modules::entry;
use super::step::Patch;
use super::training::{Draw, Held};
use super::{Address, ENOUGH_BLOCKS, Operand, Script, THREADS, no_kernel};

/// The columns of a head that one block gathers.
pub(super) const SLAB: usize = 128;
/// The widest head, and the most rows of a pair, that the kernel for decoding takes.
pub(super) const DECODED_WIDTH: usize = THREADS;
const DECODED_ROWS: usize = 16;
/// In decoding, the keys are cut into parts of at least so many.
const LEAST_KEYS: usize = 128;
/// What the backward keeps of each query: three floats.
const TOTALS_BYTES: usize = 12;
/// Kernels count keys and columns in an `int`, with room for a tile past the end.
const LONGEST: usize = 1 << 30;

structs! {
    /// A pair is one KV head of one sequence, and its rows are the queries that read it.
    ///
    /// `k` and `v` have `length` rows for each sequence. With rings, those are the run's own tokens and `keys` is the
    /// whole context. Without, the two are equal.
    ///
    /// Only a hop of ring attention has a log-sum-exp, and only a later one has what came before. A `cap` of zero is none.
    Attention {
        draw: Draw, pairs: usize, rows: usize, tokens: usize, kv_heads: Divisor, group: Divisor, keys: i32, width: i32,
        window: usize, causal: bool, scale: f32, query_indices: Held, key_indices: Held, first_head: usize, positions: Address, alarm: Alarm,
        q: Data, k: Data, v: Data, out: Data, length: usize, key_ring: Data, value_ring: Data,
        log_sum_exp: Address, log_sum_exp_before: Address, out_before: Data,
        value_width: i32, cap: f32, sinks: Data,
    }

    Decode { attention: Attention, parts: usize, lanes: i32, partials: Address }

    /// For the attention's number of pairs, from the first on.
    AttentionGradients { attention: Attention, first_pair: usize, totals: Address, incoming: Data, outs: [Data; 3], sinks: Data }
}

impl Script {
    /// The argument, and the patch of its dropout for a struct that starts with it.
    fn problem(
        &self,
        op: &Op,
        [q, k, v, out]: [&Operand; 4],
        positions: Option<&Operand>,
        rings: &[Operand],
    ) -> Result<(Attention, Patch), Error> {
        let (&[batch, tokens, heads, width], &[_, length, kv_heads, _]) = (&q.shape[..], &k.shape[..]) else {
            return Err(no_kernel(op));
        };
        let (scale, causal, window, dropout, keys) = match (op, rings) {
            (&Op::Attention { scale, causal, window, dropout, .. }, []) => {
                (scale, causal, window, dropout.get(), length)
            }
            (&Op::WindowAttention { scale, context, .. }, [ring, _]) => {
                (scale, true, Some(ring.shape[1]), 0.0, context.bound())
            }
            _ => return Err(no_kernel(op)),
        };
        if keys.max(width).max(v.width()) > LONGEST {
            return Err(Error::new(format!("on a GPU, attention takes up to {LONGEST} keys, and heads as wide")));
        }
        let attention = Attention {
            draw: Draw::NONE,
            pairs: batch * kv_heads,
            rows: tokens * (heads / kv_heads),
            tokens,
            kv_heads: kv_heads.into(),
            group: (heads / kv_heads).into(),
            keys: keys as i32,
            width: width as i32,
            window: window.unwrap_or(usize::MAX).min(1 << 62),
            causal,
            scale: scale.get(),
            query_indices: q.held[1].into(),
            key_indices: if rings.is_empty() { k.held[1] } else { HeldIndices::default() }.into(),
            first_head: q.held[2].start,
            positions: positions.map_or(0, |positions| positions.address),
            alarm: self.alarm,
            q: q.data(),
            k: k.data(),
            v: v.data(),
            out: out.data(),
            length,
            key_ring: Data::optional(rings.first()),
            value_ring: Data::optional(rings.get(1)),
            log_sum_exp: 0,
            log_sum_exp_before: 0,
            out_before: Data::NONE,
            value_width: v.width() as i32,
            cap: op.attention_variant().cap.map_or(0.0, Scalar::get),
            sinks: Data::NONE,
        };
        Ok((attention, self.draw(offset_of!(Attention, draw), q, dropout)))
    }

    pub(super) fn attention(&mut self, op: &Op, inputs: &[Operand], out: &Operand) -> Result<(), Error> {
        let (inputs, sinks) = op.split_sinks(inputs);
        let rings = inputs.get(4..).unwrap_or_default();
        let (mut attention, patch) =
            self.problem(op, [&inputs[0], &inputs[1], &inputs[2], out], inputs.get(3), rings)?;
        attention.sinks = Data::optional(sinks);
        let (Attention { pairs, rows, keys, window, .. }, width) = (attention, out.width());
        if rows > DECODED_ROWS || width > DECODED_WIDTH || width != inputs[0].width() || !matches!(patch, Patch::None) {
            self.attend_by_tiles(attention, patch);
            return Ok(());
        }
        let (blocks, (partials, bytes)) = (pairs * rows.div_ceil(4), self.room());
        let most = (window.min(keys as usize) / LEAST_KEYS).min(bytes / (4 * pairs * rows * (width + 2)));
        let (parts, lanes) = ((ENOUGH_BLOCKS / blocks).min(most).max(1), width.div_ceil(4).next_power_of_two() as i32);
        let decode = Decode { attention, parts, lanes, partials };
        self.launch(entry::decode, blocks * parts, decode);
        self.launch(entry::decode_merge, if parts > 1 { pairs * rows } else { 0 }, decode);
        Ok(())
    }

    /// One hop of ring attention.
    pub(super) fn attend_block(&mut self, op: &Op, inputs: &[Operand], outputs: &[Operand]) -> Result<(), Error> {
        let (plain, patch) = self.problem(op, [&inputs[0], &inputs[1], &inputs[2], &outputs[0]], None, &[])?;
        let attention = Attention {
            log_sum_exp: outputs[1].address,
            out_before: Data::optional(inputs.get(3)),
            log_sum_exp_before: inputs.get(4).map_or(0, |before| before.address),
            ..plain
        };
        self.attend_by_tiles(attention, patch);
        Ok(())
    }

    fn attend_by_tiles(&mut self, attention: Attention, patch: Patch) {
        let blocks = attention.pairs * attention.rows.div_ceil(TILE) * (attention.value_width as usize).div_ceil(SLAB);
        self.launch_patched(entry::attention, [blocks, 1], attention, patch);
    }

    pub(super) fn attention_backward(&mut self, call: &Backward<'_>) -> Result<(), Error> {
        let (operands, sinks) = call.op.split_sinks(&call.types[..call.types.len() - 1]);
        let positions = call.tensor(3).ok().filter(|_| operands.len() > 3);
        let sinks_gradient = sinks.and(call.gradient(operands.len()));
        let tensors = [call.tensor(0)?, call.tensor(1)?, call.tensor(2)?, call.result()?];
        let (mut whole, patch) = self.problem(call.op, tensors, positions, &[])?;
        whole.sinks = Data::optional(sinks.and(call.tensor(operands.len()).ok()));
        whole.log_sum_exp = call.tensor(call.types.len()).map_or(0, |saved| saved.address);
        let ((totals, bytes), outs) = (self.room(), [0, 1, 2].map(|operand| Data::optional(call.gradient(operand))));
        let tiles = whole.rows.div_ceil(TILE);
        let slabs = (whole.width.max(whole.value_width) as usize).div_ceil(SLAB);
        let at_once = bytes / (TOTALS_BYTES * whole.rows);
        if at_once == 0 {
            let most = bytes / TOTALS_BYTES;
            return Err(Error::new(format!(
                "on a GPU, a sequence trains up to {most} queries for each KV head, not {}",
                whole.rows
            )));
        }
        for first_pair in (0..whole.pairs).step_by(at_once) {
            let pairs = at_once.min(whole.pairs - first_pair);
            let attention = Attention { pairs, ..whole };
            let gradients = AttentionGradients {
                attention,
                first_pair,
                totals,
                incoming: call.incoming.data(),
                outs,
                sinks: Data::optional(sinks_gradient),
            };
            self.launch_patched(entry::attention_totals, [pairs * tiles, 1], gradients, patch);
            self.launch(entry::attention_sinks, sinks_gradient.map_or(0, Operand::elements), gradients);
            if call.gradient(0).is_some() {
                self.launch_patched(entry::attention_queries, [pairs * tiles * slabs, 1], gradients, patch);
            }
            if call.gradient(1).or(call.gradient(2)).is_some() {
                let blocks = pairs * (whole.keys as usize).div_ceil(TILE) * slabs;
                self.launch_patched(entry::attention_keys, [blocks, 1], gradients, patch);
            }
        }
        Ok(())
    }
}
