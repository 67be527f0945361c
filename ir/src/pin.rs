//! Constraints on the search.

use crate::{Axis, Layout, Placement, ValueId};

/// A demand on the layout of one value. The search honours every pin, and fills in the rest.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pin {
    /// The value.
    pub value: ValueId,
    /// What is demanded.
    pub demand: Demand,
}

/// What a [`Pin`] demands.
///
/// A [`Placement::Split`] keeps the dim's leading factor in whole pieces, so that heads are never torn. Along an axis
/// of one position, or of a dim of one element, it means replicated.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Demand {
    /// The value is held in exactly this layout. Its users may convert it.
    Layout(Layout),
    /// The value is held this way along one axis. Its users may convert it.
    Held(Axis, Placement),
    /// The value is held in plain chunks of this dim along one axis, within its other splits and blind to its factors,
    /// as FSDP stores a weight.
    Chunked(Axis, usize),
    /// Every op that uses the value reads it this way along one axis.
    Read(Axis, Placement),
}

impl Pin {
    /// A pin on a value.
    pub fn new(value: ValueId, demand: Demand) -> Self {
        Self { value, demand }
    }
}
