//! Any convolution, as the product of the weights and a matrix with a column for each window.
//!
//! That matrix never exists whole. A block of it is packed into strips, two vectors of windows wide, which stay in the
//! second-level cache while the weights pass over them six rows at a time. Windows are counted across images, so small
//! planes still fill a strip.

use std::ops::Range;

use super::Conv;
use crate::gemm::{Rows, even, multiply};
use crate::lanes::{Element, Lanes, MAX_WIDTH};
use crate::spatial::planes::spaced;
use crate::spatial::window::{Axis, Geometry, within};

/// The most rows of a block, and its elements.
const DEPTH: usize = 384;
const BLOCK: usize = 48 << 10;
/// The most strips of a block.
const STRIPS: usize = 32;
pub(super) const ROOM: usize = BLOCK + DEPTH * MAX_WIDTH;

/// Where the rows of a block come from. A row is one tap of one channel.
struct Taps {
    /// Each row's distance in the input from the window's first element.
    offsets: [usize; DEPTH],
    /// Each row's distance along every dim. They repeat with each channel, so only the first `period` are set.
    places: [[isize; 3]; DEPTH],
    period: usize,
    rows: usize,
}

impl Taps {
    fn set(&mut self, geometry: &Geometry, rows: Range<usize>) {
        let (Geometry([z, y, x]), taps, plane) = (geometry, geometry.taps(), geometry.input());
        (self.rows, self.period) = (rows.len(), taps.min(rows.len()));
        for (at, row) in rows.take(self.period).enumerate() {
            let tap = row % taps;
            let [i, j, k] = [
                tap / x.kernel / y.kernel * z.dilation,
                tap / x.kernel % y.kernel * y.dilation,
                tap % x.kernel * x.dilation,
            ];
            self.offsets[at] = row / taps * plane + (i * y.input + j) * x.input + k;
            self.places[at] = [i, j, k].map(|distance| distance as isize);
        }
        for at in self.period..self.rows {
            self.offsets[at] = self.offsets[at - taps] + plane;
        }
    }
}

/// Where the windows of a strip go in the result.
#[derive(Clone, Copy, Default)]
struct Target {
    /// The first one's place in the group's first channel.
    offset: usize,
    /// How many more windows its image has, itself included.
    left: usize,
    count: usize,
}

impl Conv<'_> {
    pub(super) fn direct<L: Lanes>(&self, lanes: L, group: usize, out: &mut [f32], room: &mut [f32]) {
        let (plane, width) = (self.geometry.output(), 2 * L::WIDTH);
        // With a window of one element, a plane is one long row.
        let pointwise = self.geometry.0.iter().all(|axis| *axis == Axis::plain(axis.input));
        let conv = Conv {
            geometry: if pointwise { Geometry([1, 1, plane].map(Axis::plain)) } else { self.geometry },
            ..*self
        };
        let (windows, rows) = (self.images * plane, self.inputs * self.geometry.taps());
        let depth = even(rows, DEPTH);
        let block = width * even(windows.div_ceil(width), STRIPS.min(BLOCK / (depth * width)));
        let (strips, masks) = room.split_at_mut(BLOCK);
        let (strips, masks): (&mut [[L::Vector; 2]], _) =
            (bytemuck::cast_slice_mut(strips), bytemuck::cast_slice_mut(masks));
        let mut taps = Taps { offsets: [0; _], places: [[0; _]; _], period: 0, rows: 0 };
        let mut targets = [Target::default(); STRIPS];
        for first in (0..windows).step_by(block) {
            let targets = &mut targets[..block.min(windows - first).div_ceil(width)];
            for (target, window) in targets.iter_mut().zip((first..).step_by(width)) {
                let offset = (window / plane * self.groups + group) * self.outputs * plane + window % plane;
                *target = Target { offset, left: plane - window % plane, count: width.min(windows - window) };
            }
            for start in (0..rows).step_by(depth) {
                if first == 0 || depth < rows {
                    taps.set(&conv.geometry, start..rows.min(start + depth));
                }
                let strips = &mut strips[..targets.len() * taps.rows];
                lanes.enabled(
                    #[inline(always)]
                    || {
                        for (index, strip) in strips.chunks_exact_mut(taps.rows).enumerate() {
                            for half in 0..2 {
                                conv.pack(
                                    lanes,
                                    [group, first + index * width + half * L::WIDTH, half],
                                    &taps,
                                    strip,
                                    masks,
                                );
                            }
                        }
                    },
                );
                lanes.enabled(
                    #[inline(always)]
                    || {
                        let mut channel = 0;
                        while channel < self.outputs {
                            channel += match self.outputs - channel {
                                ..=4 | 7 | 8 => {
                                    self.channels::<L, 4>(lanes, [group, channel, start], strips, targets, out)
                                }
                                _ => self.channels::<L, 6>(lanes, [group, channel, start], strips, targets, out),
                            };
                        }
                    },
                );
            }
        }
    }

    /// Packs a vector's worth of windows into one half of a strip, a run within one row of the result at a time.
    #[inline(always)]
    fn pack<L: Lanes>(
        &self,
        lanes: L,
        [group, first, half]: [usize; 3],
        taps: &Taps,
        strip: &mut [[L::Vector; 2]],
        masks: &mut [L::Vector],
    ) {
        let (Geometry([z, y, x]), zero) = (&self.geometry, lanes.splat(0.0));
        let (half, offsets) = (half & 1, &taps.offsets[..taps.rows]);
        let (mut lane, mut row, mut column) = (0, first / x.output, first % x.output);
        if row >= self.images * z.output * y.output {
            // These sums are never stored, but stale bits could be subnormal, and slow.
            strip.iter_mut().for_each(|out| out[half] = zero);
        }
        while lane < L::WIDTH && row < self.images * z.output * y.output {
            let (count, image) = ((L::WIDTH - lane).min(x.output - column), row / y.output / z.output);
            let origin = [z.origin(row / y.output % z.output), y.origin(row % y.output), x.origin(column)];
            // Where lane 0 would read if the run began there. Only the run's own lanes need lie in the input.
            let inner = (origin[0] * y.input as isize + origin[1]) * x.input as isize + origin[2];
            let base = ((image * self.groups + group) * self.inputs * self.geometry.input())
                .wrapping_add_signed(inner)
                .wrapping_sub(lane * x.stride);
            let fits = |axis: &Axis, at: isize, count| at >= 0 && at as usize + axis.span(count) <= axis.input;
            if count == L::WIDTH && fits(z, origin[0], 1) && fits(y, origin[1], 1) && fits(x, origin[2], count) {
                for (out, offset) in strip.iter_mut().zip(offsets) {
                    out[half] = load(lanes, self.x, base + offset, x.stride);
                }
                return;
            }
            let masks = &mut masks[..taps.period];
            for (mask, [i, j, k]) in masks.iter_mut().zip(&taps.places) {
                let inside = ((origin[0] + i) as usize) < z.input && ((origin[1] + j) as usize) < y.input;
                let held = if inside { within(origin[2] + k, x.stride, count, x.input) } else { 0..0 };
                *mask = lanes.mask(lane + held.start..lane + held.end);
            }
            let mut tap = 0;
            for (out, &offset) in strip.iter_mut().zip(offsets) {
                let loaded = load(lanes, self.x, base.wrapping_add(offset), x.stride);
                out[half] = lanes.select(masks[tap], loaded, if lane == 0 { zero } else { out[half] });
                tap = if tap + 1 == masks.len() { 0 } else { tap + 1 };
            }
            (lane, row, column) = (lane + count, row + 1, 0);
        }
    }

    /// Multiplies `R` channels' weights, from `start` on, with every strip.
    #[inline(always)]
    fn channels<L: Lanes, const R: usize>(
        &self,
        lanes: L,
        [group, channel, start]: [usize; 3],
        strips: &[[L::Vector; 2]],
        targets: &[Target],
        out: &mut [f32],
    ) -> usize {
        let (plane, depth, count) =
            (self.geometry.output(), strips.len() / targets.len(), R.min(self.outputs - channel));
        let (first, stride) = (group * self.outputs + channel, self.inputs * self.geometry.taps());
        let weights: [&[f32]; R] =
            Rows { elements: self.weight, stride }.several(first, first + count - 1, start, depth);
        let bias: [f32; R] = std::array::from_fn(|i| self.bias(first + i.min(count - 1)));
        let share = (size_of_val(weights[0]) + 64).div_ceil(64 * targets.len());
        for (index, (strip, target)) in strips.chunks_exact(depth).zip(targets).enumerate() {
            let out = &mut out[target.offset + channel * plane..];
            // This tile of the result and a share of the next channels' weights are fetched while the sums are made.
            for (i, weights) in weights.iter().enumerate() {
                for line in 0..=size_of::<[L::Vector; 2]>() / 64 {
                    lanes.prefetch::<true, _>(out, i * plane * size_of::<f32>() + 64 * line);
                }
                for line in index * share..(index + 1) * share {
                    lanes.prefetch::<false, _>(weights, R * stride * size_of::<f32>() + 64 * line);
                }
            }
            let sums = multiply(lanes, weights, strip);
            if count == R && target.left >= 2 * L::WIDTH {
                for (i, sums) in sums.iter().enumerate() {
                    let out = &mut out[i * plane..][..2 * L::WIDTH];
                    for (half, &sum) in sums.iter().enumerate() {
                        let out = &mut out[half * L::WIDTH..];
                        let before = if start > 0 { f32::load(lanes, out) } else { lanes.splat(bias[i]) };
                        lanes.store(lanes.add(sum, before), out);
                    }
                }
            } else {
                let bias = (start == 0).then_some(&bias[..]);
                self.store_edge(
                    bytemuck::cast_slice({ sums }[..count].as_flattened()),
                    2 * L::WIDTH,
                    target,
                    bias,
                    out,
                );
            }
        }
        R
    }

    /// Stores a tile that lacks some channels, or that runs past the end of an image. With no bias, it is added.
    #[inline(never)]
    fn store_edge(&self, sums: &[f32], width: usize, target: &Target, bias: Option<&[f32]>, out: &mut [f32]) {
        let plane = self.geometry.output();
        let (mut lane, mut offset, mut left) = (0, 0, target.left);
        while lane < target.count {
            let count = left.min(target.count - lane);
            for (i, sums) in sums.chunks_exact(width).enumerate() {
                for (out, sum) in out[offset + i * plane..][..count].iter_mut().zip(&sums[lane..]) {
                    *out = sum + bias.map_or(*out, |bias| bias[i]);
                }
            }
            (lane, offset, left) = (lane + count, offset + count + (self.groups * self.outputs - 1) * plane, plane);
        }
    }
}

/// The elements `step` apart from `first` on, which need not all exist.
#[inline(always)]
fn load<L: Lanes>(lanes: L, x: &[f32], first: usize, step: usize) -> L::Vector {
    // The next strips read on along the same row.
    lanes.prefetch::<false, _>(x, first.wrapping_mul(size_of::<f32>()).wrapping_add(256));
    match x.get(first..) {
        Some(x) if step == 1 && x.len() >= L::WIDTH => f32::load(lanes, x),
        Some(x) if step == 2 && x.len() >= 2 * L::WIDTH => {
            lanes.evens(f32::load(lanes, x), f32::load(lanes, &x[L::WIDTH..]))
        }
        _ => spaced::<L>(x, first, step),
    }
}
