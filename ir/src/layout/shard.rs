//! The elements that one rank holds.

use std::ops::Range;

use super::{Layout, Split};
use crate::{Axis, Mesh, Shape, TensorType};

/// One rank's part of a tensor: for each dim, the global indices that it holds, as ascending ranges.
///
/// The rank stores every combination of those indices, row-major and without gaps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shard {
    dims: Vec<Vec<Range<usize>>>,
}

impl Shard {
    /// The indices held of a dim. Ranges are never empty and never touch.
    pub fn ranges(&self, dim: usize) -> &[Range<usize>] {
        &self.dims[dim]
    }

    /// The local shape.
    pub fn shape(&self) -> Shape {
        self.dims.iter().map(|ranges| ranges.iter().map(Range::len).sum()).collect()
    }

    /// The number of elements held.
    pub fn elements(&self) -> usize {
        self.shape().iter().product()
    }

    /// The first index held of each dim, or 0 where none is.
    pub fn offset(&self) -> Shape {
        self.dims.iter().map(|ranges| ranges.first().map_or(0, |range| range.start)).collect()
    }

    /// The elements that both hold.
    #[must_use]
    pub fn intersect(&self, other: &Self) -> Self {
        let common = |(ours, theirs): (&Vec<Range<usize>>, &Vec<Range<usize>>)| {
            let (mut i, mut j, mut common) = (0, 0, Vec::new());
            while let (Some(a), Some(b)) = (ours.get(i), theirs.get(j)) {
                common.extend(Some(a.start.max(b.start)..a.end.min(b.end)).filter(|range| !range.is_empty()));
                *if a.end <= b.end { &mut i } else { &mut j } += 1;
            }
            common
        };
        Self { dims: self.dims.iter().zip(&other.dims).map(common).collect() }
    }
}

impl Layout {
    /// What a rank holds of a tensor of this type, at its bounds.
    pub fn shard(&self, ty: &TensorType, mesh: &Mesh, rank: usize) -> Shard {
        let dim = |(dim, size): (usize, usize)| {
            let mut held: Vec<Range<usize>> = (size > 0).then_some(0..size).into_iter().collect();
            for (period, part) in levels(&self.splits, dim, size, |axis| mesh.coordinate(rank, axis)) {
                let blocks = std::mem::take(&mut held).into_iter().flat_map(|range| range.step_by(period));
                for block in blocks.filter(|_| !part.is_empty()) {
                    match held.last_mut() {
                        Some(last) if last.end == block + part.start => last.end = block + part.end,
                        _ => held.push(block + part.start..block + part.end),
                    }
                }
            }
            held
        };
        Shard { dims: ty.shape(&[]).into_iter().enumerate().map(dim).collect() }
    }
}

/// For each factor of a dim that is cut, major first: its period, and the range of every period that is held.
pub(super) fn levels(
    splits: &[Split],
    dim: usize,
    size: usize,
    coordinate: impl Fn(Axis) -> usize,
) -> impl Iterator<Item = (usize, Range<usize>)> {
    let factors = splits.chunk_by(|a, b| (a.dim, a.outer) == (b.dim, b.outer));
    factors.filter(move |nested| nested[0].dim == dim).map(move |nested| {
        let period = size / nested[0].outer;
        let range = nested.iter().fold(0..period, |range, split| {
            let chunk = split.chunk(range.len());
            let start = range.end.min(range.start + chunk * coordinate(split.axis));
            start..range.end.min(start + chunk)
        });
        (period, range)
    })
}
