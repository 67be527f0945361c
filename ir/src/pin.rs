//! Constraints on the search.

use crate::{Axis, Graph, Layout, Placement, ValueId};

/// A demand on the layout of one value. The search honours every pin, and fills in the rest.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pin {
    /// The value.
    pub value: ValueId,
    /// What is demanded.
    pub demand: Demand,
    /// Narrows a [`Demand::Read`] to this one of the value's users.
    pub user: Option<ValueId>,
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
    /// As [`Held`](Self::Held), but the value may be converted after its op to get there, as by an all-reduce.
    Reached(Axis, Placement),
    /// The value is held in plain chunks of this dim along one axis, within its other splits and blind to its factors,
    /// as FSDP stores a weight.
    Chunked(Axis, usize),
    /// Every op that uses the value reads it this way along one axis.
    Read(Axis, Placement),
}

impl Pin {
    /// A pin on a value.
    pub fn new(value: ValueId, demand: Demand) -> Self {
        Self { value, demand, user: None }
    }

    /// A pin on how one op reads a value along one axis.
    pub fn read_by(user: ValueId, value: ValueId, axis: Axis, placement: Placement) -> Self {
        Self { value, demand: Demand::Read(axis, placement), user: Some(user) }
    }

    /// The ops that a [`Demand::Read`] binds, each with the position of the operand.
    pub fn readers(&self, graph: &Graph) -> impl Iterator<Item = (ValueId, usize)> {
        graph.users(self.value).filter(|(user, _)| self.user.is_none_or(|only| only == *user))
    }
}
