//! Attention whose heads share keys and values in groups.

use shardwright_ir::{AttentionVariant, Mask, ValueId};

use super::Transformer;
use crate::error::Result;
use crate::net::{Net, Projection};
use crate::recipe::Role;
use crate::sequence::{Attention, Sequence};

#[derive(Clone, Copy, Debug)]
pub(super) struct Heads {
    pub(super) count: usize,
    pub(super) kv_count: usize,
    pub(super) width: usize,
    /// The modules of the q, k and v projections.
    pub(super) names: [&'static str; 3],
    pub(super) qkv_bias: bool,
    pub(super) output_bias: bool,
    pub(super) norm: HeadNorm,
    pub(super) scale: f32,
    pub(super) dropout: f32,
    pub(super) variant: AttentionVariant,
}

/// What a norm of the queries and of the keys covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum HeadNorm {
    None,
    EachHead,
    AllHeads,
}

impl Transformer {
    pub(super) fn attention(&self, net: &mut Net<'_>, x: ValueId, sequence: Sequence, mask: Mask) -> Result<ValueId> {
        let Sequence { batch, tokens, .. } = sequence;
        let heads = self.heads;
        let mut project = |name, count: usize, norm: Option<&str>| -> Result<ValueId> {
            let mut flat = net.linear(name, x, count * heads.width, Projection::Column, heads.qkv_bias)?;
            if let Some(norm) = norm.filter(|_| heads.norm == HeadNorm::AllHeads) {
                flat = self.norms.apply(net, norm, flat)?;
            }
            Ok(net.b.reshape(flat, [batch, tokens, count.into(), heads.width.into()])?)
        };
        let q = project(heads.names[0], heads.count, Some("q_norm"))?;
        let k = project(heads.names[1], heads.kv_count, Some("k_norm"))?;
        let v = project(heads.names[2], heads.kv_count, None)?;
        let rotary = self.sliding_rotary.as_ref().filter(|_| mask != Mask::Causal).unwrap_or(&self.rotary);
        let mut rotate = |norm, x| -> Result<ValueId> {
            let x = if heads.norm == HeadNorm::EachHead { self.norms.apply(net, norm, x)? } else { x };
            rotary.apply(net, x, sequence, None)
        };
        let q = rotate("q_norm", q)?;
        let k = rotate("k_norm", k)?;
        let sinks = heads.variant.has_sinks.then(|| net.parameter("sinks", &[heads.count], Role::Split(0)));
        let how = Attention { sinks: sinks.transpose()?, ..heads.attention(mask) };
        let attended = sequence.attend(net, [q, k, v], how)?;
        self.project_back(net, attended, sequence)
    }

    /// From the heads' results to the hidden size.
    pub(super) fn project_back(&self, net: &mut Net<'_>, heads: ValueId, sequence: Sequence) -> Result<ValueId> {
        let flat =
            net.b.reshape(heads, [sequence.batch, sequence.tokens, (self.heads.count * net.width(heads)).into()])?;
        net.linear("o_proj", flat, self.hidden, Projection::Row, self.heads.output_bias)
    }
}

impl Heads {
    pub(super) fn attention(self, mask: Mask) -> Attention {
        Attention { mask, scale: self.scale, dropout: self.dropout, variant: self.variant, sinks: None }
    }
}
