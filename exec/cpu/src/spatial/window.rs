//! Where the windows of a convolution or a pooling lie in a plane, which is one channel of one image.

use std::ops::Range;

/// A window's path along one spatial dim.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Axis {
    pub(super) input: usize,
    pub(super) output: usize,
    pub(super) kernel: usize,
    pub(super) stride: usize,
    pub(super) dilation: usize,
    /// The padding before the input, and after it.
    pub(super) pads: [usize; 2],
}

impl Axis {
    /// A dim along which each output reads the input at its own place.
    pub(super) const fn plain(length: usize) -> Self {
        Self { input: length, output: length, kernel: 1, stride: 1, dilation: 1, pads: [0; 2] }
    }

    /// The place of an output's first tap. It is negative in the padding.
    #[inline(always)]
    pub(super) fn origin(&self, output: usize) -> isize {
        (output * self.stride) as isize - self.pads[0] as isize
    }

    /// The length of the input, padding included, that so many outputs in a row read.
    #[inline(always)]
    pub(super) fn span(&self, outputs: usize) -> usize {
        (outputs - 1) * self.stride + (self.kernel - 1) * self.dilation + 1
    }

    /// The taps of an output that fall in the input, or in the input and its padding.
    #[inline(always)]
    pub(super) fn taps(&self, output: usize, padded: bool) -> Range<usize> {
        let [before, after] = if padded { self.pads } else { [0; 2] };
        within(self.origin(output) + before as isize, self.dilation, self.kernel, before + self.input + after)
    }
}

/// Which of `count` places, `step` apart from `origin` on, lie in `0..length`.
#[inline(always)]
pub(super) fn within(origin: isize, step: usize, count: usize, length: usize) -> Range<usize> {
    let before = |limit: isize| {
        let distance = (limit - origin).max(0) as usize;
        count.min(if step == 1 { distance } else { distance.div_ceil(step) })
    };
    before(0)..before(length as isize)
}

/// Depth, height and width. A window of fewer dims has the first ones plain, and of length 1.
#[derive(Clone, Copy, Debug)]
pub(super) struct Geometry(pub(super) [Axis; 3]);

impl Geometry {
    /// The elements of a plane of the input.
    pub(super) fn input(&self) -> usize {
        self.0.iter().map(|axis| axis.input).product()
    }

    /// The elements of a plane of the result.
    pub(super) fn output(&self) -> usize {
        self.0.iter().map(|axis| axis.output).product()
    }

    pub(super) fn taps(&self) -> usize {
        self.0.iter().map(|axis| axis.kernel).product()
    }

    /// The height and the width, if there is no depth.
    pub(super) fn flat(&self) -> Option<[Axis; 2]> {
        (self.0[0] == Axis::plain(1)).then_some([self.0[1], self.0[2]])
    }
}
