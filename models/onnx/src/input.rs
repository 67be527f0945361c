//! The inputs that a file declares.

use shardwright_ir::DType;

/// One input of a file's graph.
#[derive(Clone, Debug)]
pub struct Input {
    /// Its name.
    pub name: String,
    /// Its element type.
    pub dtype: DType,
    /// The length of each dim.
    pub dims: Vec<Length>,
    /// Whether its elements decide shapes, so that a graph is built for given ones.
    pub is_static: bool,
}

/// The length of a dim of an [`Input`].
#[derive(Clone, Debug)]
pub enum Length {
    /// The file gives it.
    Fixed(usize),
    /// It is chosen, by this name, when a graph is built.
    Named(String),
}
