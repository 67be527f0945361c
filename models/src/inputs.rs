//! The inputs of a network, before its sizes are bound.

use std::fmt;

use shardwright_ir::DType;

/// One input of a network.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct InputSpec {
    /// Its name.
    pub name: String,
    /// Its element type.
    pub dtype: DType,
    /// Its dims.
    pub dims: Vec<Dim>,
    /// Whether its elements decide shapes, so that a graph is built for given ones and does not take the input.
    pub is_static: bool,
}

/// A dim of an [`InputSpec`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dim {
    /// It always has this length.
    Fixed(usize),
    /// Its length is chosen when a graph is built. Dims of one name have one length.
    #[non_exhaustive]
    Named {
        /// The name.
        name: String,
        /// The length that the network was made for, if it has one.
        default: Option<usize>,
    },
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(length) => length.fmt(f),
            Self::Named { name, .. } => name.fmt(f),
        }
    }
}
