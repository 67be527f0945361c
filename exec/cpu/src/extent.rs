//! The place of a shard in its tensor.

use std::ops::Range;

use shardwright_ir::{HeldIndices, Shape, Shard, Size, TensorType};

/// Where a shard lies in each dim: enough to find its shape at any run-time sizes.
#[derive(Clone, Debug)]
pub struct Extent {
    dims: Vec<Dim>,
}

#[derive(Clone, Debug)]
struct Dim {
    size: Size,
    indices: HeldIndices,
    /// How many indices are held at the bound.
    length: usize,
    /// The indices held of a dim with a run-time size, if those are several ranges.
    ranges: Vec<Range<usize>>,
}

impl Dim {
    /// A run-time size cuts the indices held short at their end.
    #[inline]
    fn length_at(&self, sizes: &[usize]) -> usize {
        let size = self.size.at(sizes);
        if self.ranges.is_empty() {
            return self.length.min(size.saturating_sub(self.indices.start));
        }
        self.ranges.iter().map(|range| range.end.min(size).saturating_sub(range.start)).sum()
    }
}

impl Extent {
    /// That of this shard of a tensor.
    pub fn new(ty: &TensorType, shard: &Shard) -> Self {
        let dim = |(dim, &size): (usize, &Size)| {
            let ranges = shard.ranges(dim);
            Dim {
                size,
                indices: HeldIndices::new(ranges),
                length: ranges.iter().map(Range::len).sum(),
                ranges: if size.symbol().is_some() && ranges.len() > 1 { ranges.to_vec() } else { Vec::new() },
            }
        };
        Self { dims: ty.sizes().iter().enumerate().map(dim).collect() }
    }

    /// The local shape.
    #[inline]
    pub fn shape(&self, sizes: &[usize]) -> Shape {
        self.dims.iter().map(|dim| dim.length_at(sizes)).collect()
    }

    /// The number of elements held.
    #[inline]
    pub fn elements(&self, sizes: &[usize]) -> usize {
        self.shape(sizes).iter().product()
    }

    /// The first global index held of a dim.
    #[inline]
    pub fn start(&self, dim: usize) -> usize {
        self.dims[dim].indices.start
    }

    /// The global indices held of a dim, if those are one range or two.
    #[inline]
    pub fn indices(&self, dim: usize) -> HeldIndices {
        self.dims[dim].indices
    }

    /// The size of a dim of the whole tensor.
    #[inline]
    pub fn size(&self, dim: usize) -> Size {
        self.dims[dim].size
    }

    /// The length of a dim of the whole tensor.
    #[inline]
    pub fn whole(&self, dim: usize, sizes: &[usize]) -> usize {
        self.dims[dim].size.at(sizes)
    }
}
