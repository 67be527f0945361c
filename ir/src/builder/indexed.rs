//! Constants, and the ops that choose elements by a condition or an index.

use super::{Builder, Built};
use crate::{DType, Literal, Op, Size, TensorType, ValueId};

impl Builder {
    /// A small tensor that is part of the graph. Each run copies it, and it is no weight.
    ///
    /// Give each user a constant of its own: they share their elements, and leave the users free to split differently.
    pub fn constant(&mut self, elements: impl Into<Literal>) -> Built {
        self.apply(Op::Constant(elements.into()), &[], None)
    }

    /// `a` where a boolean is true and `b` elsewhere, with all three broadcast: PyTorch's `where`.
    pub fn choose(&mut self, condition: ValueId, a: ValueId, b: ValueId) -> Built {
        self.apply(Op::Where, &[condition, a, b], None)
    }

    /// Broadcasts a tensor to these sizes.
    pub fn expand(&mut self, x: ValueId, sizes: impl IntoIterator<Item = impl Into<Size>>) -> Built {
        self.apply(Op::Expand, &[x], Some(TensorType::new(DType::F32, sizes)?))
    }

    /// The slices of `x` along a dim at i32 or i64 indices, whose dims take that dim's place: NumPy's `take`.
    ///
    /// Here and in the other gathers, a negative index counts from the end, and one out of range fails the run.
    pub fn gather(&mut self, x: ValueId, indices: ValueId, dim: usize) -> Built {
        self.apply(Op::Gather { dim }, &[x, indices], None)
    }

    /// The slices of `x` at the coordinates in the last dim of `indices`. The first `batch_dims` dims of both are shared.
    pub fn gather_nd(&mut self, x: ValueId, indices: ValueId, batch_dims: usize) -> Built {
        self.apply(Op::GatherNd { batch_dims }, &[x, indices], None)
    }

    /// Running sums along a dim.
    pub fn cumulative_sum(&mut self, x: ValueId, dim: usize) -> Built {
        self.apply(Op::CumSum { dim }, &[x], None)
    }

    /// The product along a dim, which stays with size 1.
    pub fn product(&mut self, x: ValueId, dim: usize) -> Built {
        self.apply(Op::Product { dim }, &[x], None)
    }

    /// The i64 index of the `largest` element along a dim, or else of the smallest. The dim stays with size 1. Of equal
    /// elements it gives the first, or the `last`.
    pub fn arg_extreme(&mut self, x: ValueId, dim: usize, largest: bool, last: bool) -> Built {
        self.apply(Op::ArgExtreme { dim, largest, last }, &[x], None)
    }
}
