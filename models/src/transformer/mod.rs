//! One description of a decoder with rotary positions, of which each family is a variant.
//!
//! `config` reads the keys that all families share, and a family's file in `families` adds its own.

mod architecture;
mod attention;
mod balance;
mod config;
mod families;
mod latent;
mod mixture;
mod weights;

use shardwright_base::ensure;
use shardwright_ir::{Binary, DType, Mask, Unary, ValueId};

use self::attention::Heads;
pub use self::balance::PADDING_LABEL;
use self::balance::Tally;
pub(crate) use self::families::{FAMILIES, Family};
use self::latent::Latent;
use self::mixture::Mixture;
use crate::Decoder;
use crate::error::Result;
use crate::net::{Net, Projection, Types};
use crate::rotary::Rotary;
use crate::sequence::{Sequence, Task};

/// A checked config.
#[derive(Clone, Debug)]
pub(crate) struct Transformer {
    family: &'static Family,
    pub(crate) vocabulary: usize,
    hidden: usize,
    layers: Vec<Layer>,
    norms: Norms,
    heads: Heads,
    /// With it, `heads` gives only their number, the scale, the biases and the dropout.
    latent: Option<Latent>,
    pub(crate) rotary: Rotary,
    /// That of the layers with a sliding window, if they have their own.
    sliding_rotary: Option<Rotary>,
    mlp: Mlp,
    /// What the layers that are routed have in place of `mlp`.
    mixture: Option<Mixture>,
    residual_dropout: f32,
    /// Whether the embedding is multiplied by the root of the hidden size.
    scales_embedding: bool,
    /// With it, a logit `x` becomes `cap * tanh(x / cap)`.
    logit_cap: Option<f32>,
    tied: bool,
    padding_row: Option<usize>,
    /// Whether a checkpoint may have more layers, which predict later tokens and are left out.
    has_spare_layers: bool,
    pub(crate) stored: DType,
}

#[derive(Clone, Copy, Debug)]
struct Layer {
    mask: Mask,
    is_routed: bool,
}

#[derive(Clone, Copy, Debug)]
struct Norms {
    epsilon: f32,
    /// Whether a norm multiplies by `1 + weight`.
    adds_one: bool,
    /// The names of those before and after attention, and then of those before and after the MLP.
    names: [[Option<&'static str>; 2]; 2],
}

/// A gated MLP.
#[derive(Clone, Copy, Debug)]
struct Mlp {
    inner: usize,
    activation: Unary,
    has_bias: bool,
    /// The modules of the gate and up projections.
    names: [&'static str; 2],
}

impl Transformer {
    pub(crate) fn graph(&self, types: Types<'_>) -> Result<Decoder> {
        let task = types.task;
        if types.checkpoint.is_some() {
            self.check_rotary(task)?;
        }
        Net::build(types, |net| {
            net.b.set_model_type(self.family.model_type);
            let sequence = Sequence::declare(net, task)?;
            let table = net.token_table("model.embed_tokens.weight", [self.vocabulary, self.hidden], self.tied)?;
            let labels = sequence.labels().filter(|_| self.balances_experts());
            let mut tally = labels.map(|labels| Tally::new(net, sequence, labels)).transpose()?;
            let x = net.module("model", |net| {
                let mut x =
                    net.module("embed_tokens", |net| self.embed(net, table.weight, sequence.ids, task.dtype()))?;
                for (index, &layer) in self.layers.iter().enumerate() {
                    x =
                        net.module(&format!("layers.{index}"), |net| self.layer(net, x, sequence, layer, &mut tally))?;
                }
                // Attention rotates for itself here, but a pattern must select the same modules as in transformers.
                net.b.module("rotary_emb", |_| ());
                let x = sequence.wanted(net, x)?;
                self.norms.apply(net, "norm", x)
            })?;
            let logits = net.head(table, x)?;
            let logits = self.logit_cap.map_or(Ok(logits), |cap| capped(net, logits, cap))?;
            let balance = tally.zip(self.mixture.as_ref()).map(|(tally, mixture)| tally.loss(net, mixture));
            sequence.finish(net, logits, balance.transpose()?.flatten())
        })
    }

    /// Whether its loss has a term that evens out the experts' loads.
    pub(crate) fn balances_experts(&self) -> bool {
        self.mixture.as_ref().is_some_and(|mixture| mixture.balance_weight.is_some())
    }

    /// transformers changes LongRoPE's frequencies, and fills its cache anew, once a text grows past the original length.
    fn check_rotary(&self, task: Task<'_>) -> Result<()> {
        let (Task::Generate(shape), Some(original)) = (task, self.rotary.changes_after()) else { return Ok(()) };
        let room = original.saturating_sub(shape.tokens);
        ensure!(
            shape.tokens > original || shape.context <= original,
            "the text would grow from {} to {} tokens, and the model changes its rotary frequencies after {original}",
            shape.tokens, shape.context;
            "use --max-new-tokens {room}, or a prompt of over {original} tokens"
        );
        Ok(())
    }

    fn embed(&self, net: &mut Net<'_>, table: ValueId, ids: ValueId, dtype: DType) -> Result<ValueId> {
        let x = net.b.padded_embedding(table, ids, dtype, self.padding_row)?;
        if !self.scales_embedding {
            return Ok(x);
        }
        // transformers rounds the factor to the compute type.
        let factor = shardwright_ir::Tensor::from_f32(&[1], &[(self.hidden as f32).sqrt()])?.cast(dtype)?.to_f32()[0];
        Ok(net.b.unary(Unary::Scale(factor.into()), x)?)
    }

    fn layer(
        &self,
        net: &mut Net<'_>,
        x: ValueId,
        sequence: Sequence,
        layer: Layer,
        tally: &mut Option<Tally>,
    ) -> Result<ValueId> {
        let [around_attention, around_mlp] = self.norms.names;
        let x = self.residual(net, x, around_attention, "resid_attn_dropout", |net, x| {
            net.module("self_attn", |net| match &self.latent {
                Some(latent) => self.latent_attention(net, x, sequence, latent),
                None => self.attention(net, x, sequence, layer.mask),
            })
        })?;
        self.residual(net, x, around_mlp, "resid_mlp_dropout", |net, x| {
            net.module("mlp", |net| match self.mixture.as_ref().filter(|_| layer.is_routed) {
                Some(mixture) => mixture.apply(net, x, self.mlp, tally),
                None => self.mlp.apply(net, x),
            })
        })
    }

    /// Adds a branch to its input, with any norms before and after it.
    fn residual(
        &self,
        net: &mut Net<'_>,
        x: ValueId,
        [before, after]: [Option<&str>; 2],
        dropout: &str,
        branch: impl FnOnce(&mut Net<'_>, ValueId) -> Result<ValueId>,
    ) -> Result<ValueId> {
        let normed = before.map_or(Ok(x), |name| self.norms.apply(net, name, x))?;
        let y = branch(net, normed)?;
        let mut y = after.map_or(Ok(y), |name| self.norms.apply(net, name, y))?;
        if self.residual_dropout > 0.0 {
            y = net.dropout(dropout, y, self.residual_dropout)?;
        }
        Ok(net.b.binary(Binary::Add, x, y)?)
    }
}

impl Norms {
    fn apply(self, net: &mut Net<'_>, name: &str, x: ValueId) -> Result<ValueId> {
        net.rms_norm(name, x, self.epsilon, self.adds_one)
    }
}

impl Mlp {
    fn apply(self, net: &mut Net<'_>, x: ValueId) -> Result<ValueId> {
        let gate = net.linear(self.names[0], x, self.inner, Projection::Column, self.has_bias)?;
        let up = net.linear(self.names[1], x, self.inner, Projection::Column, self.has_bias)?;
        let gate = net.b.module("act_fn", |b| b.unary(self.activation, gate))?;
        let gated = net.b.binary(Binary::Mul, gate, up)?;
        net.linear("down_proj", gated, net.width(x), Projection::Row, self.has_bias)
    }
}

fn capped(net: &mut Net<'_>, x: ValueId, cap: f32) -> Result<ValueId> {
    let small = net.b.unary(Unary::Scale(cap.recip().into()), x)?;
    let bounded = net.b.unary(Unary::Tanh, small)?;
    Ok(net.b.unary(Unary::Scale(cap.into()), bounded)?)
}
