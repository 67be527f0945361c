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
/// The widest head, and the most rows of a pair, that the plain kernel for decoding takes.
pub(super) const DECODED_WIDTH: usize = THREADS;
const DECODED_ROWS: usize = 16;
/// The most parts that the keys are cut into. That is about one for each multiprocessor, and more would slow their merging.
const MOST_PARTS: usize = 128;
const _: () = assert!(MOST_PARTS <= THREADS, "the kernel that merges parts has a thread for each");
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
    ///
    /// If the keys are cut into several `parts`, those leave their results at `partials`.
    Attention {
        draw: Draw, pairs: usize, rows: usize, tokens: usize, kv_heads: Divisor, group: Divisor, keys: i32, width: i32,
        window: usize, causal: bool, scale: f32, query_indices: Held, key_indices: Held, first_head: usize, positions: Address, alarm: Alarm,
        q: Data, k: Data, v: Data, out: Data, length: usize, key_ring: Data, value_ring: Data,
        log_sum_exp: Address, log_sum_exp_before: Address, out_before: Data,
        value_width: i32, cap: f32, sinks: Data, parts: usize, partials: Address,
    }

    /// So many `lanes` share a key as its values are gathered.
    Decode { attention: Attention, lanes: i32 }

    /// For the attention's number of pairs, from the first on.
    AttentionGradients { attention: Attention, first_pair: usize, totals: Address, incoming: Data, outs: [Data; 3], sinks: Data }
}

/// What an op says of its scores, and of the keys that a query sees.
#[derive(Clone, Copy)]
pub(super) struct Masking {
    pub(super) scale: f32,
    pub(super) causal: bool,
    pub(super) window: Option<usize>,
    pub(super) keys: usize,
    pub(super) cap: f32,
}

impl Script {
    /// The argument, and the patch of its dropout for a struct that starts with it.
    fn problem(
        &self,
        op: &Op,
        tensors @ [q, k, ..]: [&Operand; 4],
        positions: Option<&Operand>,
        rings: &[Operand],
    ) -> Result<(Attention, Patch), Error> {
        let cap = op.attention_variant().cap.map_or(0.0, Scalar::get);
        let (masking, dropout) = match (op, rings, k.shape.get(1)) {
            (&Op::Attention { scale, causal, window, dropout, .. }, [], Some(&keys)) => {
                (Masking { scale: scale.get(), causal, window, keys, cap }, dropout.get())
            }
            (&Op::WindowAttention { scale, context, .. }, [ring, _], _) => {
                let window = Some(ring.shape[1]);
                (Masking { scale: scale.get(), causal: true, window, keys: context.bound(), cap }, 0.0)
            }
            _ => return Err(no_kernel(op)),
        };
        let attention = self.problem_under(masking, tensors, positions, rings)?;
        Ok((attention, self.draw(offset_of!(Attention, draw), q, dropout)))
    }

    pub(super) fn problem_under(
        &self,
        Masking { scale, causal, window, keys, cap }: Masking,
        [q, k, v, out]: [&Operand; 4],
        positions: Option<&Operand>,
        rings: &[Operand],
    ) -> Result<Attention, Error> {
        let (&[batch, tokens, heads, width], &[_, length, kv_heads, _]) = (&q.shape[..], &k.shape[..]) else {
            return Err(no_kernel(&("attention", &q.shape, &k.shape)));
        };
        if keys.max(width).max(v.width()) > LONGEST {
            return Err(Error::new(format!("on a GPU, attention takes up to {LONGEST} keys, and heads as wide")));
        }
        Ok(Attention {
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
            scale,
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
            cap,
            sinks: Data::NONE,
            parts: 1,
            partials: self.room().0,
        })
    }

    pub(super) fn attention(&mut self, op: &Op, inputs: &[Operand], out: &Operand) -> Result<(), Error> {
        let (inputs, sinks) = op.split_sinks(inputs);
        let rings = inputs.get(4..).unwrap_or_default();
        let (mut attention, patch) =
            self.problem(op, [&inputs[0], &inputs[1], &inputs[2], out], inputs.get(3), rings)?;
        attention.sinks = Data::optional(sinks);
        let Attention { rows, width, value_width, .. } = attention;
        let is_decoding = rows <= DECODED_ROWS && width as usize <= DECODED_WIDTH && width == value_width;
        match self.tiling(&attention, patch, &[], &[]) {
            Some(tiling) => self.attend_fused(tiling, attention),
            None if is_decoding && matches!(patch, Patch::None) => self.decode_plainly(attention),
            None => self.attend_plainly(attention, patch),
        }
        Ok(())
    }

    fn decode_plainly(&mut self, attention: Attention) {
        let blocks = attention.pairs * attention.rows.div_ceil(4);
        let attention = self.in_parts(attention, blocks);
        let lanes = (attention.width as usize).div_ceil(4).next_power_of_two() as i32;
        self.launch(entry::decode, blocks * attention.parts, Decode { attention, lanes });
        self.merge_parts(attention);
    }

    /// Cuts the keys into as many parts as fill a GPU, if each part has so many blocks.
    pub(super) fn in_parts(&self, attention: Attention, blocks: usize) -> Attention {
        let Attention { pairs, rows, keys, window, value_width, .. } = attention;
        let tiles = window.min(keys as usize) / TILE;
        let bytes_of_part = size_of::<f32>() * pairs * rows * (value_width as usize + 2);
        let most = tiles.min(self.room().1 / bytes_of_part).min(MOST_PARTS);
        Attention { parts: (ENOUGH_BLOCKS / blocks).min(most).max(1), ..attention }
    }

    pub(super) fn merge_parts(&mut self, attention: Attention) {
        if attention.parts > 1 {
            self.launch(entry::merge_parts, attention.pairs * attention.rows, attention);
        }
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

    pub(super) fn attend_by_tiles(&mut self, attention: Attention, patch: Patch) {
        match self.tiling(&attention, patch, &[], &[]) {
            Some(tiling) => self.attend_fused(tiling, attention),
            None => self.attend_plainly(attention, patch),
        }
    }

    fn attend_plainly(&mut self, attention: Attention, patch: Patch) {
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
        let outs = [0, 1, 2].map(|operand| Data::optional(call.gradient(operand)));
        self.gradients(whole, patch, call.incoming.data(), outs, sinks_gradient)
    }

    /// `outs` are those of the queries, the keys and the values. One that is not wanted has no address.
    pub(super) fn gradients(
        &mut self,
        whole: Attention,
        patch: Patch,
        incoming: Data,
        outs: [Data; 3],
        sinks: Option<&Operand>,
    ) -> Result<(), Error> {
        let (totals, bytes) = self.room();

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
            let gradients =
                AttentionGradients { attention, first_pair, totals, incoming, outs, sinks: Data::optional(sinks) };
            // On tensor cores, the tokens that see a key are found from their indices.
            match self.tiling(&attention, patch, &[incoming, whole.out], &outs).filter(|_| whole.positions == 0) {
                Some(tiling) => self.fused_gradients(tiling, gradients),
                None => self.plain_gradients(gradients, patch),
            }
            self.launch(entry::attention_sinks, sinks.map_or(0, Operand::elements), gradients);
        }
        Ok(())
    }

    fn plain_gradients(&mut self, gradients: AttentionGradients, patch: Patch) {
        let Attention { pairs, rows, keys, width, value_width, .. } = gradients.attention;
        let [query_tiles, key_tiles] = [rows, keys as usize].map(|lines| pairs * lines.div_ceil(TILE));
        let slabs = (width.max(value_width) as usize).div_ceil(SLAB);
        let [wants_queries, wants_keys, wants_values] = gradients.outs.map(|out| out.bytes != 0);
        self.launch_patched(entry::attention_totals, [query_tiles, 1], gradients, patch);
        if wants_queries {
            self.launch_patched(entry::attention_queries, [query_tiles * slabs, 1], gradients, patch);
        }
        if wants_keys || wants_values {
            self.launch_patched(entry::attention_keys, [key_tiles * slabs, 1], gradients, patch);
        }
    }
}
