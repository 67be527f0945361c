//! Work on a vector's worth of planes at once, with a plane in each lane.
//!
//! A region of the planes is transposed into one vector for each pixel, with its padding written out. Strides, dilations
//! and edges then cost nothing, however small the planes are.

use super::window::{Axis, Geometry, within};
use crate::lanes::{Element, Lanes, MAX_WIDTH};

/// The most pixels of a region that a window slides over.
pub(super) const REGION: usize = 2048;
/// The elements of room that [`Slide::run`] needs.
pub(super) const ROOM: usize = (2 * REGION + MAX_WIDTH) * MAX_WIDTH;
/// The outputs that are held in registers at once.
const PIXELS: usize = 7;

/// A plane for each lane.
#[derive(Clone, Copy)]
pub(super) struct Planes<'a> {
    elements: &'a [f32],
    starts: [usize; MAX_WIDTH],
    height: usize,
    width: usize,
}

impl<'a> Planes<'a> {
    /// The planes that start where `start` says. Lanes from `count` on repeat the last.
    #[inline(always)]
    pub(super) fn new(elements: &'a [f32], shape: [usize; 2], count: usize, start: impl Fn(usize) -> usize) -> Self {
        let starts = std::array::from_fn(|lane| start(lane.min(count - 1)));
        Self { elements, starts, height: shape[0], width: shape[1] }
    }

    /// A vector's worth of pixels from `first` on. Those past the planes' end hold anything.
    #[inline(always)]
    pub(super) fn pixels<L: Lanes>(&self, lanes: L, first: usize) -> [L::Vector; MAX_WIDTH] {
        let mut square = [lanes.splat(0.0); MAX_WIDTH];
        for (vector, start) in square.iter_mut().zip(self.starts).take(L::WIDTH) {
            *vector = match self.elements.get(start + first..start + first + L::WIDTH) {
                Some(row) => f32::load(lanes, row),
                None => spaced::<L>(self.elements, start + first, 1),
            };
        }
        lanes.transpose(&mut square);
        square
    }

    /// Writes a region that may stick out of the planes, with `fill` there. `out` needs a vector's width to spare.
    #[inline(always)]
    pub(super) fn gather<L: Lanes>(
        &self,
        lanes: L,
        [top, left]: [isize; 2],
        [rows, columns]: [usize; 2],
        fill: f32,
        out: &mut [L::Vector],
    ) {
        let (inside, fill) = (within(top, 1, rows, self.height), lanes.splat(fill));
        for row in 0..rows {
            let out = &mut out[row * columns..];
            let held = if inside.contains(&row) { within(left, 1, columns, self.width) } else { 0..0 };
            out[..held.start].fill(fill);
            for column in held.clone().step_by(L::WIDTH) {
                let first = (top + row as isize) as usize * self.width + (left + column as isize) as usize;
                let square = self.pixels(lanes, first);
                out[column..][..L::WIDTH].copy_from_slice(&square[..L::WIDTH]);
            }
            out[held.end..columns].fill(fill);
        }
    }
}

/// The elements `step` apart from `first` on, with zeros for any that do not exist. `first` may have wrapped below zero.
#[inline(never)]
pub(super) fn spaced<L: Lanes>(elements: &[f32], first: usize, step: usize) -> L::Vector {
    let mut vector = <L::Vector as bytemuck::Zeroable>::zeroed();
    for (lane, out) in bytemuck::cast_slice_mut(std::slice::from_mut(&mut vector)).iter_mut().enumerate() {
        *out = elements.get(first.wrapping_add(lane * step)).copied().unwrap_or(0.0);
    }
    vector
}

/// Writes, or adds, the first `count` lanes of consecutive pixels to planes that are `plane` apart.
#[inline(always)]
pub(super) fn scatter<L: Lanes>(
    lanes: L,
    pixels: &[L::Vector],
    [count, plane]: [usize; 2],
    adds: bool,
    out: &mut [f32],
) {
    let whole = pixels.len() - pixels.len() % L::WIDTH;
    for first in (0..whole).step_by(L::WIDTH) {
        let mut square = [lanes.splat(0.0); MAX_WIDTH];
        square[..L::WIDTH].copy_from_slice(&pixels[first..][..L::WIDTH]);
        lanes.transpose(&mut square);
        for (lane, &vector) in square.iter().enumerate().take(L::WIDTH) {
            if lane < count {
                let out = &mut out[lane * plane + first..][..L::WIDTH];
                lanes.store(if adds { lanes.add(f32::load(lanes, out), vector) } else { vector }, out);
            }
        }
    }
    for at in whole..pixels.len() {
        for (lane, &value) in bytemuck::cast_slice::<_, f32>(&pixels[at..=at]).iter().enumerate().take(count) {
            let out = &mut out[lane * plane + at];
            *out = if adds { *out + value } else { value };
        }
    }
}

/// What is computed over each window.
pub(super) trait Stencil<L: Lanes> {
    /// What the padding holds.
    const FILL: f32;
    fn start(&self, lanes: L) -> L::Vector;
    fn fold(&self, lanes: L, tap: usize, sum: L::Vector, pixel: L::Vector) -> L::Vector;

    /// Amends the results of a row, from this place on.
    #[inline(always)]
    fn finish(&self, _lanes: L, _place: [usize; 2], _results: &mut [L::Vector]) {}
}

/// A window of at most two dims, and the block of outputs whose region fits the room.
pub(super) struct Slide {
    pub(super) axes: [Axis; 2],
    block: [usize; 2],
}

impl Slide {
    /// None if the window has a depth, or is larger than a region.
    pub(super) fn new(geometry: &Geometry) -> Option<Self> {
        let [y, x] = geometry.flat()?;
        let most = |axis: &Axis, room: usize| Some(axis.output.min(room.checked_sub(axis.span(1))? / axis.stride + 1));
        let columns = most(&x, REGION / y.span(1))?;
        Some(Self { axes: [y, x], block: [most(&y, REGION / x.span(columns))?, columns] })
    }

    /// Writes as many planes as `out` holds, which is at most one for each lane.
    #[inline(always)]
    pub(super) fn run<L: Lanes, S: Stencil<L>>(
        &self,
        lanes: L,
        stencil: &S,
        planes: &Planes<'_>,
        out: &mut [f32],
        room: &mut [f32],
    ) {
        let [y, x] = &self.axes;
        let (results, region) = bytemuck::cast_slice_mut::<_, L::Vector>(room).split_at_mut(REGION);
        let (plane, count) = (y.output * x.output, out.len() / (y.output * x.output));
        for top in (0..y.output).step_by(self.block[0]) {
            for left in (0..x.output).step_by(self.block[1]) {
                let (rows, columns) = (self.block[0].min(y.output - top), self.block[1].min(x.output - left));
                let width = x.span(columns);
                planes.gather(lanes, [y.origin(top), x.origin(left)], [y.span(rows), width], S::FILL, region);
                let results = &mut results[..rows * columns];
                for (row, results) in results.chunks_exact_mut(columns).enumerate() {
                    self.row(lanes, stencil, &region[row * y.stride * width..], width, results);
                    stencil.finish(lanes, [top + row, left], results);
                }
                // Whole rows follow each other in the planes.
                let run = if columns == x.output { results.len() } else { columns };
                for (row, results) in results.chunks_exact(run).enumerate() {
                    scatter(lanes, results, [count, plane], false, &mut out[(top + row) * x.output + left..]);
                }
            }
        }
    }

    #[inline(always)]
    fn row<L: Lanes>(
        &self,
        lanes: L,
        stencil: &impl Stencil<L>,
        region: &[L::Vector],
        width: usize,
        results: &mut [L::Vector],
    ) {
        let [y, x] = &self.axes;
        let (reach, last) = ((y.span(1) - 1) * width + x.span(1), results.len() - 1);
        for first in (0..results.len()).step_by(PIXELS) {
            let mut windows = [&region[..0]; PIXELS];
            for (index, window) in windows.iter_mut().enumerate() {
                *window = &region[(first + index).min(last) * x.stride..][..reach];
            }
            let mut sums = [stencil.start(lanes); PIXELS];
            for i in 0..y.kernel {
                for j in 0..x.kernel {
                    let at = i * y.dilation * width + j * x.dilation;
                    for (sum, window) in sums.iter_mut().zip(windows) {
                        *sum = stencil.fold(lanes, i * x.kernel + j, *sum, window[at]);
                    }
                }
            }
            for (index, sum) in sums.into_iter().enumerate() {
                results[(first + index).min(last)] = sum;
            }
        }
    }
}
