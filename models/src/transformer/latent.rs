//! Latent attention: every head's keys and values come from one narrow vector for each token, beside one rotary key.
//!
//! Training expands those to ordinary heads. Generating caches them as they are, and folds the expansion into the queries
//! and into the result, so that all heads attend to the cache itself.

use shardwright_ir::{Mask, RotaryPart, ValueId};

use super::Transformer;
use crate::error::Result;
use crate::net::{Net, Projection};
use crate::recipe::Role;
use crate::sequence::Sequence;

/// transformers gives the two norms of the latents this, whatever the config says.
const EPSILON: f32 = 1e-6;
/// Takes `[batch, tokens, heads, width]` to `[heads, batch, tokens, width]`, and back.
const HEADS_FIRST: [usize; 4] = [2, 0, 1, 3];
const HEADS_BACK: [usize; 4] = [1, 2, 0, 3];

#[derive(Clone, Copy, Debug)]
pub(super) struct Latent {
    /// The width of the queries' own latent, if they have one.
    pub(super) query_rank: Option<usize>,
    pub(super) rank: usize,
    /// A query and a key have a plain part, and then a rotary one.
    pub(super) plain_width: usize,
    pub(super) rotary_width: usize,
    pub(super) value_width: usize,
    pub(super) is_interleaved: bool,
}

/// What attention starts from.
struct Inputs {
    queries: ValueId,
    /// `[batch, tokens, rank]`, and `[batch, tokens, 1, rotary width]`.
    latents: ValueId,
    rotary_keys: ValueId,
}

impl Transformer {
    pub(super) fn latent_attention(
        &self,
        net: &mut Net<'_>,
        x: ValueId,
        sequence: Sequence,
        latent: &Latent,
    ) -> Result<ValueId> {
        let Sequence { batch, tokens, .. } = sequence;
        let part = |start: usize| Some(RotaryPart { start, is_interleaved: latent.is_interleaved, least_position: 0 });
        let queries = self.queries(net, x, sequence, latent)?;
        let queries = self.rotary.apply(net, queries, sequence, part(latent.plain_width))?;

        let width = latent.rank + latent.rotary_width;
        let both = net.linear("kv_a_proj_with_mqa", x, width, Projection::Whole, self.heads.qkv_bias)?;
        let latents = net.b.slice(both, 2, 0..latent.rank)?;
        let latents = net.rms_norm("kv_a_layernorm", latents, EPSILON, false)?;
        let rotary_keys = net.b.slice(both, 2, latent.rank..width)?;
        let rotary_keys = net.b.reshape(rotary_keys, [batch, tokens, 1.into(), latent.rotary_width.into()])?;
        let rotary_keys = self.rotary.apply(net, rotary_keys, sequence, part(0))?;

        // Engines that fold it in keep it in 16 bits, however it is stored.
        let shape = [self.heads.count * (latent.plain_width + latent.value_width), latent.rank];
        let has_adapter = net.adapter_rank("kv_b_proj").is_some();
        let expansion =
            (!has_adapter).then(|| net.parameter("kv_b_proj.weight", &shape, Role::Split(0))).transpose()?;
        let inputs = Inputs { queries, latents, rotary_keys };
        let attended = match expansion {
            Some(expansion) if sequence.is_cached() => {
                self.attend_to_latents(net, &inputs, expansion, sequence, latent)
            }
            Some(expansion) => {
                let expanded = net.b.module("kv_b_proj", |b| b.linear(latents, expansion, None))?;
                let expanded = net.batched(expanded);
                self.attend_to_heads(net, &inputs, expanded, sequence, latent)
            }
            None => {
                let expanded = net.linear("kv_b_proj", latents, shape[0], Projection::Column, false)?;
                self.attend_to_heads(net, &inputs, expanded, sequence, latent)
            }
        }?;
        self.project_back(net, attended, sequence)
    }

    fn queries(&self, net: &mut Net<'_>, x: ValueId, sequence: Sequence, latent: &Latent) -> Result<ValueId> {
        let width = latent.plain_width + latent.rotary_width;
        let flat = match latent.query_rank {
            None => net.linear("q_proj", x, self.heads.count * width, Projection::Column, false)?,
            Some(rank) => {
                let narrow = net.linear("q_a_proj", x, rank, Projection::Whole, self.heads.qkv_bias)?;
                let narrow = net.rms_norm("q_a_layernorm", narrow, EPSILON, false)?;
                net.linear("q_b_proj", narrow, self.heads.count * width, Projection::Column, false)?
            }
        };
        Ok(net.b.reshape(flat, [sequence.batch, sequence.tokens, self.heads.count.into(), width.into()])?)
    }

    /// `expanded` has each head's plain key and value.
    fn attend_to_heads(
        &self,
        net: &mut Net<'_>,
        inputs: &Inputs,
        expanded: ValueId,
        sequence: Sequence,
        latent: &Latent,
    ) -> Result<ValueId> {
        let heads_of = |width: usize| [sequence.batch, sequence.tokens, self.heads.count.into(), width.into()];
        let width = latent.plain_width + latent.value_width;

        let expanded = net.b.reshape(expanded, heads_of(width))?;
        let plain_keys = net.b.slice(expanded, 3, 0..latent.plain_width)?;
        let values = net.b.slice(expanded, 3, latent.plain_width..width)?;
        let rotary_keys = net.b.expand(inputs.rotary_keys, heads_of(latent.rotary_width))?;
        let keys = net.b.concat(&[plain_keys, rotary_keys], 3)?;
        sequence.attend(net, [inputs.queries, keys, values], self.heads.attention(Mask::Causal))
    }

    /// `expansion` is the weight from a latent to each head's plain key and value.
    fn attend_to_latents(
        &self,
        net: &mut Net<'_>,
        inputs: &Inputs,
        expansion: ValueId,
        sequence: Sequence,
        latent: &Latent,
    ) -> Result<ValueId> {
        let Latent { rank, plain_width, rotary_width, value_width, .. } = *latent;
        let (to_keys, to_values) = net.module("kv_b_proj", |net| {
            let by_head = net.b.reshape(expansion, [self.heads.count, 1, plain_width + value_width, rank])?;
            Ok((
                net.b.slice(by_head, 2, 0..plain_width)?,
                net.b.slice(by_head, 2, plain_width..plain_width + value_width)?,
            ))
        })?;
        let plain = net.b.slice(inputs.queries, 3, 0..plain_width)?;
        let folded = for_each_head(net, plain, to_keys, false)?;
        let rotary = net.b.slice(inputs.queries, 3, plain_width..plain_width + rotary_width)?;
        let queries = net.b.concat(&[folded, rotary], 3)?;

        let latents = net.b.reshape(inputs.latents, [sequence.batch, sequence.tokens, 1.into(), rank.into()])?;
        let keys = net.b.concat(&[latents, inputs.rotary_keys], 3)?;
        let attended = sequence.attend_to_latents(net, queries, keys, self.heads.scale)?;
        let attended = net.b.slice(attended, 3, 0..rank)?;
        for_each_head(net, attended, to_values, true)
    }
}

/// Multiplies each head by its own matrix.
fn for_each_head(net: &mut Net<'_>, x: ValueId, matrices: ValueId, transposed: bool) -> Result<ValueId> {
    let x = net.b.transpose(x, &HEADS_FIRST)?;
    let y = net.b.gemm([x, matrices], transposed, 1.0, None)?;
    Ok(net.b.transpose(y, &HEADS_BACK)?)
}
