//! GPT-2: learned positions, layer norms, and one fused projection for queries, keys and values.

mod config;

use shardwright_ir::{Architecture, Binary, DType, LayerKind, Mask, ModelDetails, Unary, ValueId};

use crate::Decoder;
use crate::error::Result;
use crate::net::{Net, Projection, Types};
use crate::recipe::Role;
use crate::sequence::{Attention, Sequence};

pub(crate) const END_TOKEN: u32 = 50256;

/// A checked config.
#[derive(Clone, Debug)]
pub(crate) struct Gpt2 {
    pub(crate) vocabulary: usize,
    pub(crate) max_positions: usize,
    layers: usize,
    heads: usize,
    head_width: usize,
    inner: usize,
    activation: Unary,
    epsilon: f32,
    /// Whether attention scores are divided by the root of a head's width.
    scales_by_width: bool,
    /// Whether they are divided by the layer's number, counted from 1.
    scales_by_depth: bool,
    embedding_dropout: f32,
    attention_dropout: f32,
    residual_dropout: f32,
    tied: bool,
    pub(crate) stored: DType,
}

/// A model that was saved without its head has no `transformer.` in its names, and old ones store their causal masks.
pub(crate) fn weight_name(stored: &str) -> Option<String> {
    let is_mask = stored.ends_with(".attn.bias") || stored.ends_with(".attn.masked_bias");
    let is_bare = ["wte.", "wpe.", "h.", "ln_f."].iter().any(|module| stored.starts_with(module));
    (!is_mask).then(|| if is_bare { format!("transformer.{stored}") } else { stored.to_owned() })
}

impl Gpt2 {
    pub(crate) fn architecture(&self) -> Architecture {
        let features = [
            (self.activation != Unary::GeluTanh, "the MLP's activation"),
            (!self.scales_by_width || self.scales_by_depth, "the scale of attention's scores"),
        ];
        Architecture {
            model_type: "gpt2",
            vocabulary: self.vocabulary,
            hidden: self.hidden(),
            layers: vec![LayerKind::default(); self.layers],
            heads: self.heads,
            kv_heads: self.heads,
            head_width: self.head_width,
            inner: self.inner,
            is_tied: self.tied,
            details: ModelDetails {
                max_positions: self.max_positions,
                norm_epsilon: self.epsilon,
                has_qkv_bias: true,
                has_biases: true,
                attention_dropout: self.attention_dropout,
                residual_dropout: self.residual_dropout,
                other_features: features.into_iter().filter(|feature| feature.0).map(|feature| feature.1).collect(),
                ..ModelDetails::default()
            },
            ..Architecture::default()
        }
    }

    pub(crate) fn graph(&self, types: Types<'_>) -> Result<Decoder> {
        let task = types.task;
        Net::build(types, |net| {
            let sequence = Sequence::declare(net, task)?;
            let table = net.token_table("transformer.wte.weight", [self.vocabulary, self.hidden()], self.tied)?;
            let x = net.module("transformer", |net| {
                let tokens = net.b.module("wte", |b| b.embedding(table.weight, sequence.ids, task.dtype()))?;
                let places = net.module("wpe", |net| {
                    let weight = net.parameter("weight", &[self.max_positions, self.hidden()], Role::Whole)?;
                    Ok(net.b.embedding(weight, sequence.positions, task.dtype())?)
                })?;
                let x = net.b.binary(Binary::Add, tokens, places)?;
                let mut x = net.dropout("drop", x, self.embedding_dropout)?;
                for index in 0..self.layers {
                    x = net.module(&format!("h.{index}"), |net| self.layer(net, x, sequence, index))?;
                }
                let x = sequence.wanted(net, x)?;
                net.layer_norm("ln_f", x, self.epsilon)
            })?;
            let logits = net.head(table, x)?;
            sequence.finish(net, logits, None)
        })
    }

    fn hidden(&self) -> usize {
        self.heads * self.head_width
    }

    fn layer(&self, net: &mut Net<'_>, x: ValueId, sequence: Sequence, index: usize) -> Result<ValueId> {
        let normed = net.layer_norm("ln_1", x, self.epsilon)?;
        let attended = net.module("attn", |net| self.attention(net, normed, sequence, index))?;
        let x = net.b.binary(Binary::Add, x, attended)?;
        let normed = net.layer_norm("ln_2", x, self.epsilon)?;
        let mixed = net.module("mlp", |net| self.mlp(net, normed))?;
        Ok(net.b.binary(Binary::Add, x, mixed)?)
    }

    fn attention(&self, net: &mut Net<'_>, x: ValueId, sequence: Sequence, index: usize) -> Result<ValueId> {
        let Sequence { batch, tokens, .. } = sequence;
        let (heads, width) = (self.heads.into(), self.head_width.into());
        // Heads are a middle factor, which the rules can split, only if they are several and have a width.
        let by_heads = self.heads.min(self.head_width) > 1;
        let how = if by_heads { Projection::Fused { parts: 3, unit: self.head_width } } else { Projection::Column };
        let fused = net.conv1d("c_attn", x, 3 * self.hidden(), how)?;
        // A slice needs its dim whole, so the three parts get a dim of their own and the heads stay free to split.
        let fused = net.b.reshape(fused, [batch, tokens, 3.into(), heads, width])?;
        let mut part = |part: usize| -> Result<ValueId> {
            let sliced = net.b.slice(fused, 2, part..part + 1)?;
            Ok(net.b.reshape(sliced, [batch, tokens, heads, width])?)
        };
        let qkv = [part(0)?, part(1)?, part(2)?];
        let by_width = if self.scales_by_width { (self.head_width as f64).sqrt() } else { 1.0 };
        let by_depth = if self.scales_by_depth { (index + 1) as f64 } else { 1.0 };
        let scale = (by_width * by_depth).recip() as f32;
        let y = sequence.attend(
            net,
            qkv,
            Attention {
                mask: Mask::Causal,
                scale,
                dropout: self.attention_dropout,
                variant: Default::default(),
                sinks: None,
            },
        )?;
        // Attention drops its own scores here, but a pattern must select the same modules as in transformers.
        net.b.module("attn_dropout", |_| ());
        let flat = net.b.reshape(y, [batch, tokens, self.hidden().into()])?;
        let y = net.conv1d("c_proj", flat, self.hidden(), Projection::Row)?;
        net.dropout("resid_dropout", y, self.residual_dropout)
    }

    fn mlp(&self, net: &mut Net<'_>, x: ValueId) -> Result<ValueId> {
        let wide = net.conv1d("c_fc", x, self.inner, Projection::Column)?;
        let wide = net.b.module("act", |b| b.unary(self.activation, wide))?;
        let y = net.conv1d("c_proj", wide, self.hidden(), Projection::Row)?;
        net.dropout("dropout", y, self.residual_dropout)
    }
}
