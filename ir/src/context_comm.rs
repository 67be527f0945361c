//! The ways in which attention sees a sequence that context parallelism has split.

use std::str::FromStr;

use crate::Error;

/// How attention gets at a whole sequence, when each rank has only a part of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::EnumMessage, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum ContextComm {
    /// The keys and values go from rank to rank, while each attends to the block that it has.
    #[strum(to_string = "ring", serialize = "p2p")]
    Ring,
    /// Each rank keeps its own queries, and gathers all keys and values.
    #[strum(to_string = "all-gather", serialize = "all_gather")]
    AllGather,
    /// An all-to-all trades the split of the sequence for one of the heads, and another trades it back.
    #[strum(to_string = "all-to-all", serialize = "all_to_all", serialize = "a2a")]
    AllToAll,
}

impl FromStr for ContextComm {
    type Err = Error;

    /// Also reads Megatron's names: `p2p`, `all_gather` and `a2a`.
    fn from_str(text: &str) -> Result<Self, Error> {
        crate::names::parse("kind of context parallelism", text)
    }
}
