//! The largest element, or the mean, of each window.

use super::planes::{Planes, Slide, Stencil};
use super::window::{Axis, Geometry};
use crate::lanes::Lanes;
use crate::math;

/// What a window gives.
#[derive(Clone, Copy, Debug)]
pub(super) enum Fold {
    Max,
    /// The padding counts among the elements if it is `padded`. What sticks out past the padding never does.
    Mean {
        padded: bool,
    },
}

pub(super) fn run<L: Lanes>(lanes: L, fold: Fold, geometry: &Geometry, x: &[f32], out: &mut [f32], room: &mut [f32]) {
    match (Slide::new(geometry), fold) {
        (Some(slide), Fold::Max) => by_lanes(lanes, &slide, &Max, x, out, room),
        (Some(slide), Fold::Mean { padded }) => {
            by_lanes(lanes, &slide, &Mean { axes: slide.axes, padded }, x, out, room)
        }
        (None, _) => by_elements(fold, geometry, x, out),
    }
}

fn by_lanes<L: Lanes>(
    lanes: L,
    slide: &Slide,
    stencil: &impl Stencil<L>,
    x: &[f32],
    out: &mut [f32],
    room: &mut [f32],
) {
    let (shape, plane) = (slide.axes.map(|axis| axis.input), slide.axes[0].output * slide.axes[1].output);
    lanes.enabled(
        #[inline(always)]
        || {
            for (index, out) in out.chunks_mut(L::WIDTH * plane).enumerate() {
                let start = |lane| (index * L::WIDTH + lane) * shape[0] * shape[1];
                slide.run(lanes, stencil, &Planes::new(x, shape, out.len() / plane, start), out, room);
            }
        },
    );
}

/// For windows that have a depth, or are very large.
fn by_elements(fold: Fold, geometry: &Geometry, x: &[f32], out: &mut [f32]) {
    let Geometry(axes @ [depth, height, width]) = geometry;
    let places = |axis: &Axis, output: usize| {
        let (origin, dilation) = (axis.origin(output), axis.dilation);
        axis.taps(output, false).map(move |tap| (origin + (tap * dilation) as isize) as usize)
    };
    for (plane, out) in out.chunks_exact_mut(geometry.output()).enumerate() {
        let x = &x[plane * geometry.input()..];
        for (at, out) in out.iter_mut().enumerate() {
            let place = [at / width.output / height.output, at / width.output % height.output, at % width.output];
            let rows =
                places(depth, place[0]).flat_map(|i| places(height, place[1]).map(move |j| i * height.input + j));
            let window = rows.flat_map(|row| places(width, place[2]).map(move |k| x[row * width.input + k]));
            *out = match fold {
                Fold::Max => window.fold(f32::NEG_INFINITY, math::max),
                Fold::Mean { padded } => {
                    let count: usize = axes.iter().zip(place).map(|(axis, at)| axis.taps(at, padded).len()).product();
                    (window.map(f64::from).sum::<f64>() / count.max(1) as f64) as f32
                }
            };
        }
    }
}

struct Max;

impl<L: Lanes> Stencil<L> for Max {
    const FILL: f32 = f32::NEG_INFINITY;

    #[inline(always)]
    fn start(&self, lanes: L) -> L::Vector {
        lanes.splat(f32::NEG_INFINITY)
    }

    #[inline(always)]
    fn fold(&self, lanes: L, _: usize, largest: L::Vector, pixel: L::Vector) -> L::Vector {
        lanes.max(largest, pixel)
    }
}

struct Mean {
    axes: [Axis; 2],
    padded: bool,
}

impl<L: Lanes> Stencil<L> for Mean {
    const FILL: f32 = 0.0;

    #[inline(always)]
    fn start(&self, lanes: L) -> L::Vector {
        lanes.splat(0.0)
    }

    #[inline(always)]
    fn fold(&self, lanes: L, _: usize, sum: L::Vector, pixel: L::Vector) -> L::Vector {
        lanes.add(sum, pixel)
    }

    #[inline(always)]
    fn finish(&self, lanes: L, [row, left]: [usize; 2], sums: &mut [L::Vector]) {
        let rows = self.axes[0].taps(row, self.padded).len();
        for (column, sum) in sums.iter_mut().enumerate() {
            let count = rows * self.axes[1].taps(left + column, self.padded).len();
            *sum = lanes.mul(*sum, lanes.splat(1.0 / count.max(1) as f32));
        }
    }
}
