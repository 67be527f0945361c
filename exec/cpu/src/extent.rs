//! The place of a shard in its tensor.

use shardwright_ir::{Shape, Shard, Size, TensorType};

/// Where a shard lies in each dim: enough to find its shape at any run-time sizes.
#[derive(Clone, Debug)]
pub struct Extent {
    /// For each dim: its size, the first index held, and how many are held at the bound.
    dims: Vec<(Size, usize, usize)>,
}

impl Extent {
    /// That of this shard of a tensor.
    pub fn new(ty: &TensorType, shard: &Shard) -> Self {
        let dims = ty.sizes().iter().zip(shard.offset()).zip(shard.shape());
        Self { dims: dims.map(|((&size, start), length)| (size, start, length)).collect() }
    }

    /// The local shape. A dim with a run-time size is one range, which loses its end.
    #[inline]
    pub fn shape(&self, sizes: &[usize]) -> Shape {
        self.dims.iter().map(|&(size, start, length)| length.min(size.at(sizes).saturating_sub(start))).collect()
    }

    /// The number of elements held.
    #[inline]
    pub fn elements(&self, sizes: &[usize]) -> usize {
        self.shape(sizes).iter().product()
    }

    /// The first global index held of a dim.
    #[inline]
    pub fn start(&self, dim: usize) -> usize {
        self.dims[dim].1
    }

    /// The size of a dim of the whole tensor.
    #[inline]
    pub fn size(&self, dim: usize) -> Size {
        self.dims[dim].0
    }

    /// The length of a dim of the whole tensor.
    #[inline]
    pub fn whole(&self, dim: usize, sizes: &[usize]) -> usize {
        self.dims[dim].0.at(sizes)
    }
}
