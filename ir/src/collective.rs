//! The kinds of communication between ranks.

/// An exchange within a group of ranks.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, strum::Display, strum::EnumMessage, strum::VariantArray,
)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Collective {
    /// Every rank gets the reduction of all ranks' buffers.
    AllReduce,
    /// Every rank gets every rank's shard.
    AllGather,
    /// Every rank gets its shard of the reduction of all ranks' buffers.
    ReduceScatter,
    /// Every rank sends a different piece to every other.
    AllToAll,
    /// Every rank sends its whole shard to one other.
    Permute,
}

impl Collective {
    /// Every kind, in the order that reports list them.
    pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;

    /// The name in JSON, such as `all_reduce`.
    pub const fn key(self) -> &'static str {
        match self {
            Self::AllReduce => "all_reduce",
            Self::AllGather => "all_gather",
            Self::ReduceScatter => "reduce_scatter",
            Self::AllToAll => "all_to_all",
            Self::Permute => "permute",
        }
    }
}

impl std::str::FromStr for Collective {
    type Err = crate::Error;

    /// Reads `all-reduce`, `all_reduce` or `AllReduce`.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // `all-reduce`, `all_reduce` and `AllReduce` are one name.
        let letters = |name: &str| name.trim().replace(['-', '_'], "").to_ascii_lowercase();
        let kind = crate::names::find_by(|name| letters(name) == letters(text));
        kind.ok_or_else(|| crate::names::unknown::<Self>("collective", text))
    }
}
