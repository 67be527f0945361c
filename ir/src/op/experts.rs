//! A mixture of experts: the choice of a token's experts, and the gated MLPs that it then goes through.
//!
//! The gates are dense, with a zero for each expert that a token did not choose. So the experts are an ordinary factor that is
//! summed over, and a rank that holds some of them computes one term of the result. No token is ever dropped.

use crate::error::ensure;
use crate::{DType, Error, Scalar, Size, TensorType};

/// The most groups that experts may be chosen in. A kernel keeps a bit for each.
pub const MAX_GROUPS: usize = 64;
/// A GPU takes as many experts at a time as have at most so many rows between them, however the tokens are routed.
const MOST_ROWS_AT_ONCE: usize = 1 << 16;
/// A CPU takes at most so many of an expert's tokens at a time. They stay in its second-level cache at small widths.
pub const CPU_ROWS: usize = 192;
/// Each part of a workspace starts at a multiple of so many bytes.
const ALIGNMENT: usize = 256;

/// How a token's experts are chosen by their scores. Of equal scores the lower index wins, and NaN beats all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Routing {
    /// The experts that it takes.
    pub top: usize,
    /// The experts lie in so many equal groups.
    pub groups: usize,
    /// Only the best so many groups are open to it.
    pub top_groups: usize,
    /// A group's score is the sum of so many of its best experts' scores.
    pub group_terms: usize,
}

/// How an expert joins its gate and up projections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Gating {
    /// `silu(gate) * up`.
    Silu,
    /// `gate * sigmoid(alpha * gate) * (up + 1)`, with `gate` at most `limit`, and `up` within it either way.
    #[expect(missing_docs, reason = "the formula names them")]
    Clamped { alpha: Scalar, limit: Scalar },
}

/// The attributes of the experts' op.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Experts {
    /// The most gates of a token that are not zero.
    pub top: usize,
    /// The activation.
    pub gating: Gating,
    /// Whether the weights are `[experts, in, out]`, with gate and up columns in turn. Otherwise they are `[experts, out, in]`,
    /// with all the gate's rows first.
    pub is_interleaved: bool,
    /// Where the experts are split, the fullest rank's tokens over the mean. Only predictions depend on it.
    pub imbalance: Scalar,
}

/// The lengths of one rank's part of the experts' op.
#[derive(Clone, Copy, Debug)]
pub struct ExpertSizes {
    /// The tokens of all sequences.
    pub tokens: usize,
    /// The width of a token.
    pub hidden: usize,
    /// The experts.
    pub experts: usize,
    /// The width of an expert.
    pub inner: usize,
}

/// Where a GPU keeps what lies between its kernels, in bytes. A *slot* is one of a token's choices among the experts in hand.
#[derive(Clone, Copy, Debug)]
pub struct ExpertWorkspace {
    /// The slots of a token.
    pub slots_per_token: usize,
    /// Each slot's expert, each expert's slots, and the number of those.
    pub lists: [usize; 3],
    /// For each slot: its gate and up projections, its activation, the gradient of that, and a row as wide as a token.
    pub rows: [usize; 4],
    /// The length of the whole.
    pub bytes: usize,
}

impl ExpertSizes {
    /// The floats that a CPU needs for each token in hand: two rows as wide as a token, and four as wide as an expert.
    pub fn floats_of_a_row(self) -> usize {
        2 * self.hidden + 4 * self.inner
    }
}

impl Gating {
    /// Its alpha, its limit, and what it adds to the up projection. SiLU is the case of 1, none and nothing.
    #[inline(always)]
    pub fn constants(self) -> [f32; 3] {
        match self {
            Self::Silu => [1.0, f32::INFINITY, 0.0],
            Self::Clamped { alpha, limit } => [alpha.get(), limit.get(), 1.0],
        }
    }
}

impl Routing {
    /// The best so many of all experts.
    pub fn top(top: usize) -> Self {
        Self { top, groups: 1, top_groups: 1, group_terms: 1 }
    }

    pub(super) fn check(self, scores: &TensorType) -> Result<(), Error> {
        let Self { top, groups, top_groups, group_terms } = self;
        let experts = scores.sizes().last().filter(|size| size.symbol().is_none()).map_or(0, |size| size.bound());
        let has_groups = (1..=MAX_GROUPS).contains(&groups) && experts > 0 && experts.is_multiple_of(groups);
        ensure!(has_groups, "{experts} experts do not make {groups} equal groups, of which the limit is {MAX_GROUPS}");
        let members = experts / groups;
        ensure!((1..=groups).contains(&top_groups), "there are no {top_groups} best groups among {groups}");
        ensure!((1..=members).contains(&group_terms), "a group of {members} has no {group_terms} best experts");
        ensure!(
            (1..=top_groups * members).contains(&top),
            "there are no {top} best experts among {}",
            top_groups * members
        );
        Ok(())
    }
}

impl Experts {
    /// The operands are the tokens, their gates, the gate and up weights, the down weights, and any gate and up biases.
    pub(super) fn check(self, operands: &[&TensorType]) -> Result<(), Error> {
        let ([tokens @ .., hidden], [routed @ .., experts]) = (operands[0].sizes(), operands[1].sizes()) else {
            return Err(Error::new("the tokens and their gates need a dim"));
        };
        ensure!(tokens == routed, "each token must have a gate for each expert");
        ensure!(operands[3].dims() == 3, "the down weights must have three dims");
        let inner = operands[3].sizes()[self.inner_dim_of_down()];
        let is_fixed = [hidden, experts, &inner].iter().all(|size| size.symbol().is_none() && size.bound() > 0);
        ensure!(is_fixed, "the experts and their widths must be constants above zero");
        let both = Size::from(2 * inner.bound());
        let wanted = if self.is_interleaved {
            [[*experts, *hidden, both], [*experts, inner, *hidden]]
        } else {
            [[*experts, both, *hidden], [*experts, *hidden, inner]]
        };
        let has_weights = operands[2].sizes() == wanted[0] && operands[3].sizes() == wanted[1];
        ensure!(has_weights, "the weights must be those of {experts} experts, between the widths {hidden} and {inner}");
        ensure!(operands[2].dtype() == operands[3].dtype(), "both weights must have the same element type");
        ensure!(
            operands.get(4).is_none_or(|bias| bias.sizes() == [*experts, both]),
            "the bias must be [{experts}, {both}]"
        );
        ensure!((1..=experts.bound()).contains(&self.top), "a token cannot take {} of {experts} experts", self.top);
        ensure!(self.imbalance.get() >= 1.0, "the imbalance must be at least 1");
        Ok(())
    }

    pub(super) fn inner_dim_of_down(self) -> usize {
        if self.is_interleaved { 1 } else { 2 }
    }

    /// Reads them off the local shapes of the tokens and of the down weights.
    pub fn sizes(self, tokens: &[usize], down: &[usize]) -> ExpertSizes {
        ExpertSizes {
            tokens: tokens[..tokens.len() - 1].iter().product(),
            hidden: tokens[tokens.len() - 1],
            experts: down[0],
            inner: down[self.inner_dim_of_down()],
        }
    }

    /// The experts that a GPU's workspace is sized for.
    pub fn experts_at_once(self, sizes: ExpertSizes) -> usize {
        let most_slots = (MOST_ROWS_AT_ONCE / sizes.tokens.max(1)).max(1);
        if most_slots >= self.top { sizes.experts } else { most_slots.min(sizes.experts) }
    }

    /// The workspace for so many experts at a time, if every token chooses as many of those as it can.
    pub fn workspace(self, sizes: ExpertSizes, experts: usize, dtype: DType) -> ExpertWorkspace {
        let slots_per_token = self.top.min(experts);
        let slots = sizes.tokens * slots_per_token;
        let mut bytes = 0;
        let mut place = |length: usize| {
            let start = bytes;
            bytes += length.next_multiple_of(ALIGNMENT);
            start
        };
        let lists = [slots, experts * sizes.tokens, experts].map(|count| place(count * size_of::<i32>()));
        let widths = [2 * sizes.inner, sizes.inner, sizes.inner, sizes.hidden];
        let rows = widths.map(|width| place(slots * width * dtype.bytes()));
        ExpertWorkspace { slots_per_token, lists, rows, bytes }
    }
}
