//! The work of convolution and pooling on a CPU, in operations at a matmul's rate.
//!
//! This follows the kernels' choice of method. The constants are fitted to the layers of ResNets and MobileNets.

use crate::Window;

/// Moving an element between planes and lanes, and folding one tap of a window there.
const TRANSPOSE: f64 = 16.0;
const TAP: f64 = 5.0;
/// Packing one element of a window for a product.
const PACK: f64 = 20.0;
/// Winograd's transforms of one channel of a tile, and of one filter.
const TILE: f64 = 800.0;
const FILTER: f64 = 450.0;

fn product(lengths: &[usize]) -> f64 {
    lengths.iter().map(|&length| length as f64).product()
}

/// A window that slides over each plane alone, between these local shapes.
pub(super) fn sliding(window: &Window, x: &[usize], out: &[usize]) -> f64 {
    TRANSPOSE * (product(x) + product(out)) + TAP * product(out) * product(&window.kernel)
}

/// A convolution with these local shapes.
pub(super) fn convolution(window: &Window, x: &[usize], weight: &[usize], out: &[usize]) -> f64 {
    let groups = x[1].checked_div(weight[1]).unwrap_or(1).max(1);
    let (inputs, outputs) = (weight[1] as f64, (weight[0] / groups) as f64);
    if inputs == 1.0 && outputs < 4.0 && out.len() < 5 {
        return sliding(window, x, out);
    }
    let is_small = window.kernel == [3, 3] && window.strides == [1, 1] && window.dilations == [1, 1];
    let group = if is_small && inputs.min(outputs) >= 16.0 && out[2].min(out[3]) >= 3 {
        // Filters are transformed for each block of tiles, and sums for each block of input channels.
        let tiles = product(&[out[0], out[2].div_ceil(4), out[3].div_ceil(4)]);
        let transforms = TILE * tiles * (inputs + outputs * (inputs / 128.0).ceil());
        inputs * outputs * (72.0 * tiles + FILTER * (tiles / 60.0).ceil()) + transforms
    } else {
        let windows = 16.0 * (out[0] as f64 * product(&out[2..]) / 16.0).ceil();
        windows * product(&weight[1..]) * (2.0 * outputs + PACK)
    };
    groups as f64 * group
}
