//! The ops of convolutional networks, on `[batch, channels, ..]` with up to three more dims.

use super::{Builder, Built};
use crate::{Op, Pooling, ValueId, Window};

impl Builder {
    /// A convolution with a `[out, in / groups, ..]` weight, plus an `[out]` bias: PyTorch's `conv1d` to `conv3d`.
    pub fn conv(&mut self, x: ValueId, weight: ValueId, bias: Option<ValueId>, window: Window, groups: usize) -> Built {
        let operands: Vec<_> = [x, weight].into_iter().chain(bias).collect();
        self.apply(Op::Conv { window: window.into(), groups }, &operands, None)
    }

    /// The largest element or the mean of each window.
    pub fn pool(&mut self, pooling: Pooling, x: ValueId, window: Window) -> Built {
        self.apply(Op::Pool { pooling, window: window.into() }, &[x], None)
    }

    /// `(x - mean) / sqrt(variance + epsilon) * weight + bias`, with an element of each of the four for each channel.
    pub fn batch_norm(&mut self, x: ValueId, [weight, bias, mean, variance]: [ValueId; 4], epsilon: f32) -> Built {
        self.apply(Op::BatchNorm { epsilon: epsilon.into() }, &[x, weight, bias, mean, variance], None)
    }
}
