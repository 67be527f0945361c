//! Llama and the families that differ from it only in details: Mistral, Qwen2 and Qwen3.

mod config;

use shardwright_ir::{Binary, DType, Mask, Unary, ValueId};

use crate::error::Result;
use crate::net::{Net, Projection, Types};
use crate::rotary::Rotary;
use crate::sequence::{Attention, Sequence, Task};
use crate::{Checkpoint, Decoder};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
}

/// A checked config.
#[derive(Clone, Debug)]
pub(crate) struct Llama {
    family: Family,
    pub(crate) vocabulary: usize,
    pub(crate) max_positions: usize,
    hidden: usize,
    inner: usize,
    heads: usize,
    kv_heads: usize,
    head_width: usize,
    /// One for each layer.
    masks: Vec<Mask>,
    activation: Unary,
    epsilon: f32,
    attention_dropout: f32,
    pub(crate) rotary: Rotary,
    qkv_bias: bool,
    output_bias: bool,
    mlp_bias: bool,
    tied: bool,
    padding_row: Option<usize>,
    stored: DType,
}

/// Old checkpoints store the rotary frequencies, which transformers also computes afresh. A model that was saved without
/// its head has no prefix.
pub(crate) fn weight_name(stored: &str) -> Option<String> {
    if stored.ends_with("rotary_emb.inv_freq") {
        return None;
    }
    let lacks_prefix = ["embed_tokens.", "layers.", "norm."].iter().any(|module| stored.starts_with(module));
    Some(if lacks_prefix { format!("model.{stored}") } else { stored.to_owned() })
}

impl Llama {
    pub(crate) fn graph(&self, task: Task<'_>, checkpoint: Option<&Checkpoint>) -> Result<Decoder> {
        Net::build(Types { checkpoint, declared: self.stored, task }, |net| {
            let sequence = Sequence::declare(net, task)?;
            let table = net.token_table("model.embed_tokens.weight", [self.vocabulary, self.hidden], self.tied)?;
            let x = net.module("model", |net| {
                let mut x = net.b.module("embed_tokens", |b| {
                    b.padded_embedding(table.weight, sequence.ids, task.dtype(), self.padding_row)
                })?;
                for (index, &mask) in self.masks.iter().enumerate() {
                    x = net.module(&format!("layers.{index}"), |net| self.layer(net, x, sequence, mask))?;
                }
                // Attention rotates for itself here, but a pattern must select the same modules as in transformers.
                net.b.module("rotary_emb", |_| ());
                let x = sequence.wanted(net, x)?;
                net.rms_norm("norm", x, self.epsilon)
            })?;
            let logits = net.head(table, x)?;
            sequence.finish(net, logits)
        })
    }

    fn layer(&self, net: &mut Net<'_>, x: ValueId, sequence: Sequence, mask: Mask) -> Result<ValueId> {
        let normed = net.rms_norm("input_layernorm", x, self.epsilon)?;
        let attended = net.module("self_attn", |net| self.attention(net, normed, sequence, mask))?;
        let x = net.b.binary(Binary::Add, x, attended)?;
        let normed = net.rms_norm("post_attention_layernorm", x, self.epsilon)?;
        let mixed = net.module("mlp", |net| self.mlp(net, normed))?;
        Ok(net.b.binary(Binary::Add, x, mixed)?)
    }

    fn attention(&self, net: &mut Net<'_>, x: ValueId, sequence: Sequence, mask: Mask) -> Result<ValueId> {
        let Sequence { batch, tokens, positions, .. } = sequence;
        let mut project = |name, heads: usize| -> Result<ValueId> {
            let flat = net.linear(name, x, heads * self.head_width, Projection::Column, self.qkv_bias)?;
            Ok(net.b.reshape(flat, [batch, tokens, heads.into(), self.head_width.into()])?)
        };
        let q = project("q_proj", self.heads)?;
        let k = project("k_proj", self.kv_heads)?;
        let v = project("v_proj", self.kv_heads)?;
        let mut rotate = |norm, x| -> Result<ValueId> {
            let x = if self.family == Family::Qwen3 { net.rms_norm(norm, x, self.epsilon)? } else { x };
            Ok(net.b.rotary(x, positions, &self.rotary.frequencies, self.rotary.scale)?)
        };
        let (q, k) = (rotate("q_norm", q)?, rotate("k_norm", k)?);
        let scale = (self.head_width as f64).sqrt().recip() as f32;
        let heads = sequence.attend(net, [q, k, v], Attention { mask, scale, dropout: self.attention_dropout })?;
        let flat = net.b.reshape(heads, [batch, tokens, (self.heads * self.head_width).into()])?;
        net.linear("o_proj", flat, self.hidden, Projection::Row, self.output_bias)
    }

    fn mlp(&self, net: &mut Net<'_>, x: ValueId) -> Result<ValueId> {
        let gate = net.linear("gate_proj", x, self.inner, Projection::Column, self.mlp_bias)?;
        let up = net.linear("up_proj", x, self.inner, Projection::Column, self.mlp_bias)?;
        let gate = net.b.module("act_fn", |b| b.unary(self.activation, gate))?;
        let gated = net.b.binary(Binary::Mul, gate, up)?;
        net.linear("down_proj", gated, self.hidden, Projection::Row, self.mlp_bias)
    }
}
