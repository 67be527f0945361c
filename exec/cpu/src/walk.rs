//! Loops over several strided tensors at once, a row at a time.

use shardwright_ir::{MAX_DIMS, Shape};

/// The strides of a row-major tensor when it is broadcast to `dims` dims: 0 along a dim that it lacks or has one of.
pub(super) fn strides(shape: &[usize], dims: usize) -> Shape {
    let (mut strides, mut stride) = (Shape::from_elem(0, dims), 1);
    for (out, &length) in strides.iter_mut().rev().zip(shape.iter().rev()) {
        *out = if length == 1 { 0 } else { stride };
        stride *= length;
    }
    strides
}

/// The rows of an index space, as the offset of each row in `N` tensors. Dims that all of them step through evenly
/// are merged, so rows are as long as they can be.
pub(super) struct Walk<const N: usize> {
    /// The length of a row.
    pub(super) length: usize,
    /// Each tensor's stride along a row.
    pub(super) steps: [usize; N],
    /// The other dims, minor first.
    outer: [(usize, [usize; N]); MAX_DIMS],
    dims: usize,
    rows: std::ops::Range<usize>,
}

impl<const N: usize> Walk<N> {
    pub(super) fn new(shape: &[usize], strides: [&[usize]; N]) -> Self {
        let mut merged = [(1, [0; N]); MAX_DIMS + 1];
        let mut count = 0;
        for (dim, &length) in shape.iter().enumerate().rev().filter(|(_, length)| **length != 1) {
            let steps = strides.map(|strides| strides[dim]);
            match merged[..count].last_mut() {
                Some((inner, inner_steps)) if inner_steps.map(|step| step * *inner) == steps => *inner *= length,
                _ => (merged[count], count) = ((length, steps), count + 1),
            }
        }
        let [(length, steps), outer @ ..] = merged;
        let rows = if length == 0 { 0 } else { outer.iter().map(|dim| dim.0).product() };
        Self { length, steps, outer, dims: count.saturating_sub(1), rows: 0..rows }
    }
}

impl<const N: usize> Iterator for Walk<N> {
    type Item = [usize; N];

    #[inline]
    fn next(&mut self) -> Option<[usize; N]> {
        let (mut rest, mut offsets) = (self.rows.next()?, [0; N]);
        for (length, steps) in &self.outer[..self.dims] {
            offsets.iter_mut().zip(steps).for_each(|(offset, step)| *offset += rest % length * step);
            rest /= length;
        }
        Some(offsets)
    }
}
