//! The kinds of communication between ranks.

use std::fmt;

/// An exchange within a group of ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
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
    pub const ALL: &[Self] = &[Self::AllReduce, Self::AllGather, Self::ReduceScatter, Self::AllToAll, Self::Permute];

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

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.key().replace('_', "-"))
    }
}

impl std::str::FromStr for Collective {
    type Err = crate::Error;

    /// Reads `all-reduce`, `all_reduce` or `AllReduce`.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let letters = |name: &str| name.trim().replace(['-', '_'], "").to_ascii_lowercase();
        Self::ALL.iter().copied().find(|kind| letters(kind.key()) == letters(text)).ok_or_else(|| {
            crate::Error::new(format!("unknown collective `{text}`"))
                .with_help("use all-reduce, all-gather, reduce-scatter, all-to-all or permute")
        })
    }
}
