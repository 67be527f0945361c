//! The attributes by which some models' attention and rotation differ from Llama's.

use super::{Op, Scalar};

/// What attention does beside the softmax of its scores.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct AttentionVariant {
    /// With it, a score `s` becomes `cap * tanh(s / cap)`.
    pub cap: Option<Scalar>,
    /// Whether its last operand has one more score for each head, which joins every softmax and has no value.
    pub has_sinks: bool,
    /// Whether its values are its keys, which are then read only once.
    pub values_are_keys: bool,
}

/// The columns of a head that turn.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RotaryPart {
    /// The first. There are two for each frequency.
    pub start: usize,
    /// Whether neighbours make a pair. Otherwise a column pairs with the one half the part further on.
    pub is_interleaved: bool,
    /// The frequencies hold only for a text that reaches this position. LongRoPE has others for a shorter one.
    pub least_position: usize,
}

#[doc(hidden)]
impl Op {
    /// That of an attention, and the default for any other op.
    pub fn attention_variant(&self) -> AttentionVariant {
        match *self {
            Self::Attention { variant, .. } | Self::WindowAttention { variant, .. } => variant,
            _ => AttentionVariant::default(),
        }
    }

    /// The operands before an attention's sinks, and those.
    pub fn split_sinks<'o, T>(&self, operands: &'o [T]) -> (&'o [T], Option<&'o T>) {
        match operands.split_last() {
            Some((sinks, others)) if self.attention_variant().has_sinks => (others, Some(sinks)),
            _ => (operands, None),
        }
    }
}
