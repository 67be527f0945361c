//! What differs between generating and training, so that a family states its layers once for both.

use shardwright_ir::{AttentionVariant, Binary, DType, Mask, Reduction, Size, ValueId};

use crate::DecoderShape;
use crate::error::Result;
use crate::net::Net;

/// What a graph is for, with its bounds.
#[derive(Clone, Copy)]
pub(crate) enum Task<'a> {
    /// The logits of the next token, with a KV cache.
    Generate(&'a DecoderShape),
    /// The summed loss of a micro-batch.
    Train { batch: usize, tokens: usize, dtype: DType },
    /// The logits at every position, with no cache.
    Forward { batch: usize, tokens: usize, dtype: DType },
}

impl Task<'_> {
    pub(crate) fn dtype(self) -> DType {
        match self {
            Self::Generate(&DecoderShape { dtype, .. }) | Self::Train { dtype, .. } | Self::Forward { dtype, .. } => {
                dtype
            }
        }
    }
}

/// A graph's sizes and inputs.
#[derive(Clone, Copy)]
pub(crate) struct Sequence {
    pub(crate) batch: Size,
    pub(crate) tokens: Size,
    pub(crate) ids: ValueId,
    pub(crate) positions: ValueId,
    goal: Goal,
}

#[derive(Clone, Copy)]
enum Goal {
    Logits { context: Size, last: ValueId, windowed_cache: bool },
    Loss { labels: ValueId },
    AllLogits,
}

/// How a layer attends.
#[derive(Clone, Copy)]
pub(crate) struct Attention {
    pub(crate) mask: Mask,
    pub(crate) scale: f32,
    /// The rate in training.
    pub(crate) dropout: f32,
    pub(crate) variant: AttentionVariant,
    /// Set if the variant has them.
    pub(crate) sinks: Option<ValueId>,
}

impl Sequence {
    pub(crate) fn declare(net: &mut Net<'_>, task: Task<'_>) -> Result<Self> {
        let (Task::Generate(&DecoderShape { batch, tokens, .. })
        | Task::Train { batch, tokens, .. }
        | Task::Forward { batch, tokens, .. }) = task;
        let (batch, tokens) = (Size::from(batch), net.b.size("tokens", tokens)?);
        let ids = net.b.input("input_ids", DType::I32, [batch, tokens])?;
        let positions = net.b.input("positions", DType::I32, [batch, tokens])?;
        let goal = match task {
            Task::Generate(shape) => Goal::Logits {
                context: net.b.size("context", shape.context)?,
                last: net.b.input("last", DType::I32, [batch])?,
                windowed_cache: shape.windowed_cache,
            },
            Task::Train { .. } => Goal::Loss { labels: net.b.input("labels", DType::I32, [batch, tokens])? },
            Task::Forward { .. } => Goal::AllLogits,
        };
        Ok(Self { batch, tokens, ids, positions, goal })
    }

    /// Set in training.
    pub(crate) fn labels(self) -> Option<ValueId> {
        if let Goal::Loss { labels } = self.goal { Some(labels) } else { None }
    }

    pub(crate) fn is_cached(self) -> bool {
        matches!(self.goal, Goal::Logits { .. })
    }

    /// The most tokens that a sequence has in all.
    pub(crate) fn longest(self) -> usize {
        if let Goal::Logits { context, .. } = self.goal { context.bound() } else { self.tokens.bound() }
    }

    /// Attention over `[batch, tokens, heads, width]`. Generating also attends to the cached keys and values, and
    /// caches the new ones.
    pub(crate) fn attend(self, net: &mut Net<'_>, [q, k, v]: [ValueId; 3], how: Attention) -> Result<ValueId> {
        let Attention { mask, scale, dropout, variant, sinks } = how;
        let with_sinks = |operands: &[ValueId]| [operands, sinks.as_slice()].concat();
        let y = match (self.goal, mask) {
            (Goal::Logits { context, last, windowed_cache: true }, Mask::Window(window))
                if window < context.bound() =>
            {
                let key_ring = net.cache("key_cache", k, window.into())?;
                let value_ring = net.cache("value_cache", v, window.into())?;
                let y = net.b.window_attention(
                    &with_sinks(&[q, k, v, self.positions, key_ring, value_ring]),
                    context,
                    scale,
                    variant,
                )?;
                net.b.ring_write(key_ring, k, self.positions, last)?;
                net.b.ring_write(value_ring, v, self.positions, last)?;
                y
            }
            (Goal::Logits { context, .. }, _) => {
                let key_cache = net.cache("key_cache", k, context)?;
                let k = net.b.cache_write(key_cache, k, self.positions)?;
                let value_cache = net.cache("value_cache", v, context)?;
                let v = net.b.cache_write(value_cache, v, self.positions)?;
                net.b.attention_as(&with_sinks(&[q, k, v, self.positions]), mask, [scale, 0.0], variant)?
            }
            (Goal::Loss { .. }, _) => net.b.attention_as(&with_sinks(&[q, k, v]), mask, [scale, dropout], variant)?,
            (Goal::AllLogits, _) => net.b.attention_as(&with_sinks(&[q, k, v]), mask, [scale, 0.0], variant)?,
        };
        Ok(net.batched(y))
    }

    /// Caches one head of new keys, and attends to the cache as both keys and values. The graph must have a cache.
    pub(crate) fn attend_to_latents(self, net: &mut Net<'_>, q: ValueId, keys: ValueId, scale: f32) -> Result<ValueId> {
        let Goal::Logits { context, .. } = self.goal else { unreachable!("the caller has asked whether it is cached") };
        let cache = net.cache("latent_cache", keys, context)?;
        let keys = net.b.cache_write(cache, keys, self.positions)?;
        let variant = AttentionVariant { values_are_keys: true, ..AttentionVariant::default() };
        let y = net.b.attention_as(&[q, keys, keys, self.positions], Mask::Causal, [scale, 0.0], variant)?;
        Ok(net.batched(y))
    }

    /// The hidden states that the head needs: in generating, only one token of each sequence.
    pub(crate) fn wanted(self, net: &mut Net<'_>, x: ValueId) -> Result<ValueId> {
        match self.goal {
            Goal::Logits { last, .. } => Ok(net.b.select(x, last)?),
            Goal::Loss { .. } | Goal::AllLogits => Ok(x),
        }
    }

    /// Makes the graph's output from the head's logits, and in training from any further term of the loss.
    pub(crate) fn finish(self, net: &mut Net<'_>, logits: ValueId, further: Option<ValueId>) -> Result<()> {
        let Goal::Loss { labels } = self.goal else { return Ok(net.b.batched_output("logits", logits)?) };
        let losses = net.b.cross_entropy(logits, labels)?;
        net.batched(losses);
        // A sum, since only the whole step knows how many tokens count.
        let loss = net.b.reduce(Reduction::Sum, losses, &[0, 1], false)?;
        let loss = further.map_or(Ok(loss), |term| net.b.binary(Binary::Add, loss, term))?;
        Ok(net.b.output("loss", loss)?)
    }
}
