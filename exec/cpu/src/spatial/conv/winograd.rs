//! Windows of 3 x 3 at stride 1, by Winograd's F(4 x 4, 3 x 3): 36 multiplications for a tile of 16 outputs, not 144.
//!
//! A 6 x 6 patch of the input and a filter are each transformed into 36 points. At each point, the sum over the input
//! channels is a matrix product, and the 36 sums transform back into the tile. The transforms hold a channel in each
//! lane. Filters are transformed again for each block of tiles, since keeping them would take four times their memory.
//!
//! Rounding errors are about ten times those of a plain sum, and an input that is not finite spoils its whole tile.

use std::ops::Range;

use super::Conv;
use crate::gemm::even;
use crate::lanes::{Element, Lanes, MAX_WIDTH, enabled};
use crate::spatial::planes::{Planes, scatter};
use crate::spatial::window::Axis;

const POINTS: usize = 36;
/// The most tiles and input channels of a block.
const TILES: usize = 66;
const CHANNELS: usize = 128;
/// The tiles whose sums are held in registers at once.
const GANG: usize = 6;
/// Each point's matrix is followed by two cache lines, so that the 36 spread over the cache's sets.
const GAP: usize = 2 * MAX_WIDTH;

const PATCHES: usize = POINTS * (TILES * CHANNELS + GAP);
const FILTERS: usize = POINTS * (CHANNELS * 2 * MAX_WIDTH + GAP);
const SUMS: usize = POINTS * (TILES * 2 * MAX_WIDTH + GAP);
const PIXELS: usize = (6 * (4 * TILES + 2) + MAX_WIDTH) * MAX_WIDTH;
pub(super) const ROOM: usize = PATCHES + FILTERS + SUMS + PIXELS;

/// Some tiles, counted across images, and some input channels.
struct Block {
    group: usize,
    tiles: Range<usize>,
    channels: Range<usize>,
}

/// The tiles of a block that lie side by side in one image.
struct Band {
    image: usize,
    /// The place of the first one's first output.
    top: usize,
    left: usize,
    /// Their indices in the block.
    tiles: Range<usize>,
}

/// A matrix for each point, `stride` vectors apart.
struct Points<'a, V> {
    vectors: &'a mut [V],
    stride: usize,
}

impl<'a, V: bytemuck::Pod> Points<'a, V> {
    fn new(room: &'a mut [f32], vectors: usize) -> Self {
        Self { vectors: bytemuck::cast_slice_mut(room), stride: vectors + GAP * size_of::<f32>() / size_of::<V>() }
    }
}

impl Conv<'_> {
    /// The transforms pay only among enough channels, and with enough outputs in the tiles.
    pub(super) fn suits_winograd(&self) -> bool {
        let suits = |axis: &Axis| (axis.kernel, axis.stride, axis.dilation) == (3, 1, 1) && axis.output >= 3;
        self.inputs >= 16 && self.outputs >= 16 && self.geometry.flat().is_some_and(|axes| axes.iter().all(suits))
    }

    pub(super) fn winograd<L: Lanes>(&self, lanes: L, group: usize, out: &mut [f32], room: &mut [f32]) {
        let [_, down, across] = self.geometry.0.map(|axis| axis.output.div_ceil(4));
        let all = self.images * down * across;
        // Whole rows of tiles are read and written in longer runs.
        let tiles = if across <= TILES { across * even(all / across, TILES / across) } else { even(all, TILES) };
        let channels = even(self.inputs, CHANNELS).next_multiple_of(L::WIDTH);
        let (patches, room) = room.split_at_mut(PATCHES);
        let (filters, room) = room.split_at_mut(FILTERS);
        let (sums, pixels) = room.split_at_mut(SUMS);
        let patches = &mut Points::new(patches, tiles.next_multiple_of(GANG) * channels / L::WIDTH);
        let (filters, sums) =
            (&mut Points::new(filters, 2 * channels), &mut Points::new(sums, 2 * tiles.next_multiple_of(GANG)));
        let pixels = bytemuck::cast_slice_mut(pixels);
        for first in (0..all).step_by(tiles) {
            for start in (0..self.inputs).step_by(channels) {
                let block = &Block {
                    group,
                    tiles: first..all.min(first + tiles),
                    channels: start..self.inputs.min(start + channels),
                };
                enabled!(lanes, self.transform_patches(lanes, block, patches, pixels));
                for channel in (0..self.outputs).step_by(2 * L::WIDTH) {
                    enabled!(lanes, self.transform_filters(lanes, block, channel, filters, pixels));
                    enabled!(lanes, self.multiply_points(lanes, block, channel, [patches, filters], sums));
                    enabled!(lanes, self.transform_sums(lanes, block, channel, sums, pixels, out));
                }
            }
        }
    }

    fn bands(&self, block: &Block) -> impl Iterator<Item = Band> {
        let ([_, down, across], Range { start, end }) =
            (self.geometry.0.map(|axis| axis.output.div_ceil(4)), block.tiles.clone());
        (start / across..end.div_ceil(across)).map(move |row| {
            let (first, last) = (start.max(row * across), end.min((row + 1) * across));
            Band {
                image: row / down,
                top: 4 * (row % down),
                left: 4 * (first - row * across),
                tiles: first - start..last - start,
            }
        })
    }

    /// Writes each point as `[gang][vector of channels][tile of the gang]`, the order in which the product reads it.
    #[inline(always)]
    fn transform_patches<L: Lanes>(
        &self,
        lanes: L,
        block: &Block,
        patches: &mut Points<'_, L::Vector>,
        pixels: &mut [L::Vector],
    ) {
        let ([_, y, x], depth) = (&self.geometry.0, block.channels.len().div_ceil(L::WIDTH));
        let (stride, patches) = (patches.stride, &mut *patches.vectors);
        for (index, channel) in block.channels.clone().step_by(L::WIDTH).enumerate() {
            for band in self.bands(block) {
                let first = (band.image * self.groups + block.group) * self.inputs + channel;
                let (count, width) = (block.channels.end - channel, 4 * band.tiles.len() + 2);
                let planes = Planes::new(self.x, [y.input, x.input], count, |lane| (first + lane) * y.input * x.input);
                planes.gather(lanes, [y.origin(band.top), x.origin(band.left)], [6, width], 0.0, pixels);
                // Neighbouring patches share two columns, so the columns are transformed first, in place.
                for column in 0..width {
                    let mut values = [lanes.splat(0.0); 6];
                    for (row, value) in values.iter_mut().enumerate() {
                        *value = pixels[row * width + column];
                    }
                    for (row, value) in patch(lanes, values).into_iter().enumerate() {
                        pixels[row * width + column] = value;
                    }
                }
                for row in 0..6 {
                    let out = &mut patches[6 * row * stride..];
                    for (at, tile) in band.tiles.clone().enumerate() {
                        let mut values = [lanes.splat(0.0); 6];
                        values.copy_from_slice(&pixels[row * width + 4 * at..][..6]);
                        for (column, value) in patch(lanes, values).into_iter().enumerate() {
                            out[column * stride + (tile / GANG * depth + index) * GANG + tile % GANG] = value;
                        }
                    }
                }
            }
        }
    }

    /// Writes each point as `[input channel][two vectors of output channels]`, with zeros up to a whole vector of inputs.
    #[inline(always)]
    fn transform_filters<L: Lanes>(
        &self,
        lanes: L,
        block: &Block,
        channel: usize,
        filters: &mut Points<'_, L::Vector>,
        taps: &mut [L::Vector],
    ) {
        let (stride, filters, length) = (filters.stride, &mut *filters.vectors, 9 * L::WIDTH);
        for (index, input) in block.channels.clone().step_by(L::WIDTH).enumerate() {
            let held = 9 * L::WIDTH.min(block.channels.end - input);
            for half in 0..2 {
                let first = (channel + half * L::WIDTH).min(self.outputs - 1);
                let start = |lane| ((block.group * self.outputs + first + lane) * self.inputs + input) * 9;
                let weights = Planes::new(self.weight, [1, held], self.outputs - first, start);
                weights.gather(lanes, [0, 0], [1, length], 0.0, &mut taps[half * length..]);
            }
            for at in 0..2 * L::WIDTH {
                let g = &taps[at % 2 * length + at / 2 * 9..][..9];
                let columns = [
                    filter(lanes, [g[0], g[3], g[6]]),
                    filter(lanes, [g[1], g[4], g[7]]),
                    filter(lanes, [g[2], g[5], g[8]]),
                ];
                for row in 0..6 {
                    let values = filter(lanes, [columns[0][row], columns[1][row], columns[2][row]]);
                    for (column, value) in values.into_iter().enumerate() {
                        filters[(6 * row + column) * stride + 2 * index * L::WIDTH + at] = value;
                    }
                }
            }
        }
    }

    /// Writes each point as `[tile][two vectors of output channels]`.
    #[inline(always)]
    fn multiply_points<L: Lanes>(
        &self,
        lanes: L,
        block: &Block,
        channel: usize,
        [patches, filters]: [&Points<'_, L::Vector>; 2],
        sums: &mut Points<'_, L::Vector>,
    ) {
        let (tiles, depth) = (block.tiles.len(), block.channels.len().div_ceil(L::WIDTH));
        let next = ((block.group * self.outputs + channel + 2 * L::WIDTH) * self.inputs + block.channels.start) * 9;
        for point in 0..POINTS {
            // One of the next output channels' weights is fetched during each point.
            if point < 2 * L::WIDTH {
                for line in (0..9 * block.channels.len() * size_of::<f32>()).step_by(64) {
                    lanes.prefetch::<false, _>(self.weight, (next + point * self.inputs * 9) * size_of::<f32>() + line);
                }
            }
            let filters = filters.vectors[point * filters.stride..][..2 * depth * L::WIDTH].as_chunks().0;
            let patches = patches.vectors[point * patches.stride..].as_chunks().0.chunks_exact(depth);
            let sums = sums.vectors[point * sums.stride..].as_chunks_mut().0.as_chunks_mut::<GANG>().0;
            for ((patches, sums), first) in patches.zip(sums).zip((0..tiles).step_by(GANG)) {
                if tiles - first > 4 {
                    *sums = gang::<L, GANG>(lanes, patches, filters);
                } else {
                    sums[..4].copy_from_slice(&gang::<L, 4>(lanes, patches, filters));
                }
            }
        }
    }

    /// Writes the block's tiles in two vectors of output channels, or adds them after the first input channels.
    #[inline(always)]
    fn transform_sums<L: Lanes>(
        &self,
        lanes: L,
        block: &Block,
        channel: usize,
        sums: &Points<'_, L::Vector>,
        pixels: &mut [L::Vector],
        out: &mut [f32],
    ) {
        let ([_, y, x], adds) = (&self.geometry.0, block.channels.start > 0);
        let (plane, stride, sums) = (y.output * x.output, sums.stride, &*sums.vectors);
        for (half, channel) in (channel..self.outputs).step_by(L::WIDTH).take(2).enumerate() {
            let (first, count) = (block.group * self.outputs + channel, L::WIDTH.min(self.outputs - channel));
            let bias: [f32; MAX_WIDTH] =
                std::array::from_fn(|lane| if adds || lane >= count { 0.0 } else { self.bias(first + lane) });
            let bias = f32::load(lanes, &bias);
            for band in self.bands(block) {
                let (rows, width) = (4.min(y.output - band.top), (4 * band.tiles.len()).min(x.output - band.left));
                // A last tile sticks out into the next row. Going backwards, that row's own values come later.
                for (at, tile) in band.tiles.clone().enumerate().rev() {
                    let mut columns = [[lanes.splat(0.0); 4]; 6];
                    for (column, out) in columns.iter_mut().enumerate() {
                        let mut values = [lanes.splat(0.0); 6];
                        for (row, value) in values.iter_mut().enumerate() {
                            *value = sums[(6 * row + column) * stride + 2 * tile + half];
                        }
                        *out = outputs(lanes, values);
                    }
                    for row in 0..4 {
                        let [a, b, c, d, e, f] = &columns;
                        // The second point enters every output once, so it can carry the bias.
                        let values = [a[row], lanes.add(b[row], bias), c[row], d[row], e[row], f[row]];
                        pixels[row * width + 4 * at..][..4].copy_from_slice(&outputs(lanes, values));
                    }
                }
                let start = (band.image * self.groups * self.outputs + first) * plane + band.top * x.output + band.left;
                let run = if width == x.output { rows * width } else { width };
                for (row, pixels) in pixels[..rows * width].chunks_exact(run).enumerate() {
                    scatter(lanes, pixels, [count, plane], adds, &mut out[start + row * x.output..]);
                }
            }
        }
    }
}

/// The sums at one point of the first `R` tiles of a gang.
#[inline(always)]
fn gang<L: Lanes, const R: usize>(
    lanes: L,
    patches: &[[L::Vector; GANG]],
    filters: &[[L::Vector; 2]],
) -> [[L::Vector; 2]; R] {
    let mut sums = [[lanes.splat(0.0); 2]; R];
    for (patches, filters) in patches.iter().zip(filters.chunks_exact(L::WIDTH)) {
        let patches: &[f32] = bytemuck::cast_slice(patches);
        for line in (0..size_of_val(patches)).step_by(64) {
            lanes.prefetch::<true, _>(patches, 1024 + line);
        }
        for lane in 0..L::WIDTH {
            for (tile, sums) in sums.iter_mut().enumerate() {
                let patch = lanes.splat(patches[tile * L::WIDTH + lane]);
                for (sum, &filter) in sums.iter_mut().zip(&filters[lane]) {
                    *sum = lanes.mul_add(patch, filter, *sum);
                }
            }
        }
    }
    sums
}

// The three transforms along one dim, for the points 0, 1, -1, 2, -2 and infinity.

#[inline(always)]
fn patch<L: Lanes>(lanes: L, [a, b, c, d, e, f]: [L::Vector; 6]) -> [L::Vector; 6] {
    let (even, odd) = (scaled(lanes, -4.0, c, e), scaled(lanes, -4.0, b, d));
    let (outer, inner) = (lanes.sub(e, c), lanes.sub(d, b));
    [
        scaled(lanes, 4.0, lanes.sub(a, c), outer),
        lanes.add(even, odd),
        lanes.sub(even, odd),
        scaled(lanes, 2.0, inner, outer),
        scaled(lanes, -2.0, inner, outer),
        scaled(lanes, -4.0, inner, lanes.sub(f, d)),
    ]
}

#[inline(always)]
fn filter<L: Lanes>(lanes: L, [a, b, c]: [L::Vector; 3]) -> [L::Vector; 6] {
    let near = lanes.mul(lanes.add(a, c), lanes.splat(-1.0 / 6.0));
    let quarter = lanes.mul(a, lanes.splat(0.25));
    let far = lanes.mul(lanes.add(quarter, c), lanes.splat(1.0 / 6.0));
    [
        quarter,
        scaled(lanes, -1.0 / 6.0, b, near),
        scaled(lanes, 1.0 / 6.0, b, near),
        scaled(lanes, 1.0 / 12.0, b, far),
        scaled(lanes, -1.0 / 12.0, b, far),
        c,
    ]
}

#[inline(always)]
fn outputs<L: Lanes>(lanes: L, [a, b, c, d, e, f]: [L::Vector; 6]) -> [L::Vector; 4] {
    let (near, far) = ([lanes.add(b, c), lanes.sub(b, c)], [lanes.add(d, e), lanes.sub(d, e)]);
    [
        lanes.add(lanes.add(a, near[0]), far[0]),
        scaled(lanes, 2.0, far[1], near[1]),
        scaled(lanes, 4.0, far[0], near[0]),
        scaled(lanes, 8.0, far[1], lanes.add(near[1], f)),
    ]
}

/// `factor * a + b`.
#[inline(always)]
fn scaled<L: Lanes>(lanes: L, factor: f32, a: L::Vector, b: L::Vector) -> L::Vector {
    lanes.mul_add(lanes.splat(factor), a, b)
}
