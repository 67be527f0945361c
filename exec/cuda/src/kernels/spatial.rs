//! The ops of convolutional networks, on `[batch, channels, ..]`.

use shardwright_ir::{Error, Pooling, Window};

use super::abi::structs;
use super::common::{Data, Divisor, Fold, Walk};
use super::matmul::TILE;
use super::modules::entry;
use super::{Operand, Script, no_kernel};

/// A group with fewer output channels would leave most of a tile idle.
const TILED_OUTPUTS: usize = 8;

structs! {
    /// A window's path along one of a plane's depth, height and width.
    Axis { input: usize, output: Divisor, kernel: Divisor, stride: usize, dilation: Divisor, pads: [usize; 2] }

    /// The channels are those of one group.
    Conv {
        axes: [Axis; 3], images: usize, groups: Divisor, outputs: Divisor, inputs: usize, taps: usize, windows: Divisor,
        x: Data, weight: Data, bias: Data, out: Data,
    }

    Pool { items: usize, axes: [Axis; 3], how: Fold, padded: bool, x: Data, out: Data }

    BatchNorm { walk: Walk, epsilon: f32, x: Data, vectors: [Data; 4], out: Data }
}

/// A window of fewer than three dims has length 1 in the first ones.
fn axes(window: &Window, x: &Operand, out: &Operand) -> [Axis; 3] {
    std::array::from_fn(|axis| {
        let dim = (axis + window.kernel.len()).checked_sub(3);
        let of = |all: &[usize]| dim.map_or(1, |dim| all[dim]);
        Axis {
            input: of(&x.shape[2..]),
            output: of(&out.shape[2..]).into(),
            kernel: of(&window.kernel).into(),
            stride: of(&window.strides),
            dilation: of(&window.dilations).into(),
            pads: dim.map_or([0; 2], |dim| window.pads[dim]),
        }
    })
}

impl Script {
    pub(super) fn conv(&mut self, inputs: &[Operand], window: &Window, out: &Operand) {
        let (x, weight) = (&inputs[0], &inputs[1]);
        // Input channels are split, and so may be none, only where there is one group.
        let groups = x.shape[1].checked_div(weight.shape[1]).unwrap_or(1);
        let (images, outputs, windows) = (x.shape[0], weight.shape[0] / groups, out.elements_from(2));
        let conv = Conv {
            axes: axes(window, x, out),
            images,
            groups: groups.into(),
            outputs: outputs.into(),
            inputs: weight.shape[1],
            taps: weight.elements_from(2),
            windows: windows.into(),
            x: x.data(),
            weight: weight.data(),
            bias: Data::optional(inputs.get(2)),
            out: out.data(),
        };
        if outputs < TILED_OUTPUTS {
            self.each(entry::conv_direct, out.elements(), conv);
        } else {
            self.launch(entry::conv, groups * outputs.div_ceil(TILE) * (images * windows).div_ceil(TILE), conv);
        }
    }

    pub(super) fn pool(&mut self, x: &Operand, pooling: Pooling, window: &Window, out: &Operand) -> Result<(), Error> {
        let (how, padded) = match pooling {
            Pooling::Max => (Fold::Max, false),
            Pooling::Mean => (Fold::Sum, false),
            Pooling::MeanWithPadding => (Fold::Sum, true),
            other => return Err(no_kernel(&other)),
        };
        let (items, axes) = (out.elements(), axes(window, x, out));
        self.each(entry::pool, items, Pool { items, axes, how, padded, x: x.data(), out: out.data() });
        Ok(())
    }

    pub(super) fn batch_norm(&mut self, inputs: &[Operand], epsilon: f32, out: &Operand) {
        let (channels, plane) = (out.shape[1], out.elements_from(2));
        let dims = [(out.shape[0], [channels * plane, 0, 0, 0]), (channels, [plane, 1, 0, 0]), (plane, [1, 0, 0, 0])];
        let (walk, vectors) = (Walk::new(&dims, 4), [1, 2, 3, 4].map(|index| inputs[index].data()));
        self.each(
            entry::batch_norm,
            walk.items,
            BatchNorm { walk, epsilon, x: inputs[0].data(), vectors, out: out.data() },
        );
    }
}
