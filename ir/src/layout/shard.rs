//! The elements that one rank holds.

use std::ops::Range;

use smallvec::SmallVec;

use super::{Layout, Split};
use crate::{Axis, Mesh, Shape, TensorType};

type Ranges = SmallVec<[Range<usize>; 1]>;

/// One rank's part of a tensor: for each dim, the global indices that it holds, as ascending ranges.
///
/// The rank stores every combination of those indices, row-major and without gaps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shard {
    dims: SmallVec<[Ranges; 4]>,
}

/// The indices that a shard holds of a dim, where those are one range or two.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HeldIndices {
    pub start: usize,
    /// The length of the first range, and how many indices lie between that and the second.
    pub first_length: usize,
    pub gap: usize,
}

impl HeldIndices {
    pub fn new(ranges: &[Range<usize>]) -> Self {
        let Some(first) = ranges.first() else { return Self::default() };
        let gap = ranges.get(1).map_or(0, |second| second.start - first.end);
        Self { start: first.start, first_length: first.len(), gap }
    }

    /// The index in the whole tensor of a local one.
    #[inline]
    pub fn global(self, local: usize) -> usize {
        self.start + local + if local < self.first_length { 0 } else { self.gap }
    }

    /// How many of the indices held lie below one of the whole tensor, if the last range had no end.
    #[inline]
    pub fn count_below(self, global: usize) -> usize {
        let past_start = global.saturating_sub(self.start);
        past_start.min(self.first_length).max(past_start.saturating_sub(self.gap))
    }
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
        let common = |(ours, theirs): (&Ranges, &Ranges)| common_ranges(ours, theirs).collect();
        Self { dims: self.dims.iter().zip(&other.dims).map(common).collect() }
    }

    /// How many elements both hold.
    #[doc(hidden)]
    pub fn common_elements(&self, other: &Self) -> usize {
        let common =
            |(ours, theirs): (&Ranges, &Ranges)| common_ranges(ours, theirs).map(|range| range.len()).sum::<usize>();
        self.dims.iter().zip(&other.dims).map(common).product()
    }
}

/// The indices that two lists of ascending ranges both have.
fn common_ranges<'r>(
    mut ours: &'r [Range<usize>],
    mut theirs: &'r [Range<usize>],
) -> impl Iterator<Item = Range<usize>> {
    let overlaps = std::iter::from_fn(move || {
        let (a, b) = ours.first().zip(theirs.first())?;
        if a.end <= b.end {
            ours = &ours[1..];
        } else {
            theirs = &theirs[1..];
        }
        Some(a.start.max(b.start)..a.end.min(b.end))
    });
    overlaps.filter(|range| !range.is_empty())
}

impl Layout {
    /// What a rank holds of a tensor of this type, at its bounds.
    pub fn shard(&self, ty: &TensorType, mesh: &Mesh, rank: usize) -> Shard {
        let mut dims = SmallVec::new();
        for (dim, size) in ty.sizes().iter().enumerate() {
            dims.push(self.held_ranges(dim, size.bound(), |axis| mesh.coordinate(rank, axis)));
        }
        Shard { dims }
    }

    /// The indices of a dim of this size that the rank with these coordinates holds.
    pub(crate) fn held_ranges(&self, dim: usize, size: usize, coordinate: impl Fn(Axis) -> usize) -> Ranges {
        let mut held = Ranges::new();
        append(&mut held, 0..size);
        let splits = self.splits_of(dim);
        if splits.iter().any(|split| split.is_zigzag) {
            return splits.iter().fold(held, |held, &split| cut(&held, split, coordinate(split.axis)));
        }
        for (period, part) in levels(splits, dim, size, coordinate) {
            if period == size {
                held.clear();
                append(&mut held, part);
                continue;
            }
            for block in std::mem::take(&mut held).into_iter().flat_map(|range| range.step_by(period)) {
                append(&mut held, block + part.start..block + part.end);
            }
        }
        held
    }
}

/// The part of some ranges that one position gets, when they are cut as if they lay end to end.
fn cut(ranges: &[Range<usize>], split: Split, position: usize) -> Ranges {
    let length: usize = ranges.iter().map(Range::len).sum();
    let chunk = split.chunk(length);
    let count = length.saturating_sub(chunk * position).min(chunk);
    let parts = if split.is_zigzag && count > 0 {
        let front_start = chunk.div_ceil(2) * position;
        let back_end = length - chunk / 2 * position;
        [front_start..front_start + count.div_ceil(2), back_end - count / 2..back_end]
    } else {
        [chunk * position..chunk * position + count, 0..0]
    };
    let mut held = Ranges::new();
    for part in parts {
        let mut before = 0;
        for range in ranges {
            let within = |local: usize| range.start + local.saturating_sub(before).min(range.len());
            append(&mut held, within(part.start)..within(part.end));
            before += range.len();
        }
    }
    held
}

/// Adds a later range, so that none is empty and no two touch.
fn append(ranges: &mut Ranges, range: Range<usize>) {
    match ranges.last_mut() {
        _ if range.is_empty() => {}
        Some(last) if last.end == range.start => last.end = range.end,
        _ => ranges.push(range),
    }
}

/// For each factor of a dim that is cut, major first: its period, and the range of every period that is held.
fn levels(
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
