//! The ops of convolutional networks, on `[batch, channels, ..]`.

mod conv;
mod planes;
mod pool;
mod window;

use std::alloc::{Layout, handle_alloc_error};

use memmap2::MmapMut;
use shardwright_ir::{Error, Pooling, Window};

use self::conv::Conv;
use self::pool::Fold;
use self::window::{Axis, Geometry};
use super::lanes::Lanes;
use super::{Call, no_kernel};

const ROOM: usize = if conv::ROOM > planes::ROOM { conv::ROOM } else { planes::ROOM };

/// The working room of these ops. It is a mapping of its own, so that a model without them never pays for its pages.
pub(super) struct Room(MmapMut);

impl Room {
    pub(super) fn new() -> Self {
        let layout = Layout::new::<[f32; ROOM]>();
        Self(MmapMut::map_anon(layout.size()).unwrap_or_else(|_| handle_alloc_error(layout)))
    }

    /// Whole vectors, aligned for any instruction set.
    fn aligned(&mut self) -> &mut [f32] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

fn geometry(window: &Window, input: &[usize], output: &[usize]) -> Geometry {
    let mut axes = [Axis::plain(1); 3];
    for (dim, axis) in axes[3 - window.kernel.len()..].iter_mut().enumerate() {
        let (kernel, stride, dilation) = (window.kernel[dim], window.strides[dim], window.dilations[dim]);
        *axis =
            Axis { input: input[2 + dim], output: output[2 + dim], kernel, stride, dilation, pads: window.pads[dim] };
    }
    Geometry(axes)
}

pub(super) fn conv<L: Lanes>(lanes: L, call: &Call<'_>, window: &Window, out: &mut [f32], room: &mut Room) {
    let (x, weight) = ((call.operand)(0), (call.operand)(1));
    // Input channels are split, and so may be none, only where there is one group.
    let groups = x.shape[1].checked_div(weight.shape[1]).unwrap_or(1);
    let conv = Conv {
        geometry: geometry(window, x.shape, call.result.shape),
        images: x.shape[0],
        groups,
        inputs: weight.shape[1],
        outputs: weight.shape[0] / groups,
        x: x.elements(),
        weight: weight.elements(),
        bias: call.optional(2).map(|bias| bias.elements()),
    };
    conv.compute(lanes, out, room.aligned());
}

pub(super) fn pool<L: Lanes>(
    lanes: L,
    call: &Call<'_>,
    pooling: Pooling,
    window: &Window,
    out: &mut [f32],
    room: &mut Room,
) -> Result<(), Error> {
    let fold = match pooling {
        Pooling::Max => Fold::Max,
        Pooling::Mean => Fold::Mean { padded: false },
        Pooling::MeanWithPadding => Fold::Mean { padded: true },
        other => return Err(no_kernel(&other)),
    };
    let x = (call.operand)(0);
    pool::run(lanes, fold, &geometry(window, x.shape, call.result.shape), x.elements(), out, room.aligned());
    Ok(())
}

pub(super) fn batch_norm<L: Lanes>(lanes: L, call: &Call<'_>, epsilon: f32, out: &mut [f32]) {
    let [x, weight, bias, mean, variance]: [&[f32]; 5] = [0, 1, 2, 3, 4].map(|index| (call.operand)(index).elements());
    let plane = call.result.shape[2..].iter().product();
    lanes.enabled(
        #[inline(always)]
        || {
            let planes = out.chunks_exact_mut(plane).zip(x.chunks_exact(plane));
            for ((out, x), channel) in planes.zip((0..weight.len()).cycle()) {
                let (scale, mean, bias) =
                    (weight[channel] / (variance[channel] + epsilon).sqrt(), mean[channel], bias[channel]);
                for (out, x) in out.iter_mut().zip(x) {
                    *out = (x - mean) * scale + bias;
                }
            }
        },
    );
}

#[cfg(test)]
mod tests;
