//! How a convolution or a pooling slides over the dims after the batch and the channels.

use crate::error::ensure;
use crate::{Error, Size};

/// The most that a kernel's length, a stride, a dilation or a pad may be.
const MAX_STEP: usize = 1 << 20;

/// A sliding window, with an entry in each field for each of one to three spatial dims.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Window {
    /// The number of elements that it covers.
    pub kernel: Vec<usize>,
    /// The distance from one window to the next.
    pub strides: Vec<usize>,
    /// The distance between the elements of one window.
    pub dilations: Vec<usize>,
    /// The padding before the first element, and after the last.
    pub pads: Vec<[usize; 2]>,
    /// Whether a last window that overhangs the padding counts, provided that it starts before the padding after the
    /// input. Only pooling allows it.
    pub ceil: bool,
}

impl Window {
    /// A window of these lengths that moves one element at a time, with no padding.
    pub fn new(kernel: &[usize]) -> Self {
        let ones = vec![1; kernel.len()];
        let pads = vec![[0; 2]; kernel.len()];
        Self { kernel: kernel.to_vec(), strides: ones.clone(), dilations: ones, pads, ceil: false }
    }

    /// The number of windows along each spatial dim of a `[batch, channels, ..]` tensor.
    pub(super) fn counts(&self, sizes: &[Size]) -> Result<Vec<Size>, Error> {
        let Self { kernel, strides, dilations, pads, ceil } = self;
        ensure!((3..=5).contains(&sizes.len()), "it needs [batch, channels] and one to three more dims");
        ensure!(sizes[1..].iter().all(|size| size.symbol().is_none()), "only the batch may be a run-time size");
        let dims = sizes.len() - 2;
        let fits = [kernel.len(), strides.len(), dilations.len(), pads.len()] == [dims; 4];
        ensure!(fits, "the kernel, strides, dilations and pads must each cover {dims} dims");
        let steps = kernel.iter().chain(strides).chain(dilations).all(|step| (1..=MAX_STEP).contains(step));
        let padded = pads.iter().flatten().all(|&pad| pad <= MAX_STEP);
        ensure!(steps && padded, "the kernel, strides and dilations must be at least 1, and nothing above {MAX_STEP}");
        let count = |dim: usize| {
            let (length, span) = (sizes[dim + 2].bound(), (kernel[dim] - 1) * dilations[dim] + 1);
            let (padded, stride) = (length + pads[dim][0] + pads[dim][1], strides[dim]);
            let reach = padded + if *ceil { stride - 1 } else { 0 };
            ensure!(length > 0 && span <= reach, "a window of {span} does not fit in {padded} elements");
            let last = (reach - span) / stride;
            let starts_outside = *ceil && last * stride >= length + pads[dim][0];
            Ok(Size::from(last + usize::from(!starts_outside)))
        };
        (0..dims).map(count).collect()
    }
}

/// What a pooling makes of each window. Padding is never the largest element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pooling {
    /// The largest element.
    Max,
    /// The mean of the elements that lie in the input.
    Mean,
    /// The mean of those that lie in the input or its padding, which counts as zeros.
    MeanWithPadding,
}
