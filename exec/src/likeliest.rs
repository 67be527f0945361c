//! The likeliest token of each sequence, from logits that may be split over ranks.

/// The largest logit of one row so far, and its token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Likeliest {
    /// It is NaN if any logit is.
    pub logit: f32,
    /// Of equals, it is the first.
    pub token: u32,
}

impl Likeliest {
    pub(crate) const NONE: Self = Self { logit: f32::NEG_INFINITY, token: 0 };

    /// That of a whole row.
    pub fn of(logits: &[f32]) -> Self {
        logits.iter().zip(0..).fold(Self::NONE, |best, (&logit, token)| best.or(Self { logit, token }))
    }

    /// The better of two, in whichever order they come.
    pub(crate) fn or(self, other: Self) -> Self {
        let is_earlier_tie = other.logit == self.logit && other.token < self.token;
        if other.logit > self.logit || other.logit.is_nan() || is_earlier_tie { other } else { self }
    }

    /// As a GPU leaves it.
    pub(crate) fn from_bytes(bytes: &[u8; 8]) -> Self {
        let [logit, token]: [u32; 2] = bytemuck::cast(*bytes);
        Self { logit: f32::from_bits(logit), token }
    }

    pub(crate) fn to_bytes(self) -> [u8; 8] {
        bytemuck::cast([self.logit.to_bits(), self.token])
    }
}
