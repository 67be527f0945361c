//! Products of many rows: blocks of B are packed into strips, and each tile of C is summed in registers.

use std::ops::Range;

use super::Product;
use crate::lanes::{Element, Lanes, MAX_WIDTH, enabled};

/// The most rows and columns of a block of B. Deep blocks are best, since C is loaded and stored once for each.
const DEPTH: usize = 768;
const BREADTH: usize = 128;
/// A tile starts from zero after so many terms. Rounding grows with the length of a sum, and a deep network amplifies it.
const RUN: usize = 96;
/// Up to so many rows of A stay in the second-level cache from block to block.
const CACHED_ROWS: usize = 192;
/// The rows of C that are held in registers at once: with two vectors each they fill 16 registers, with four 32.
const TILE_ROWS: usize = 6;

/// Room for a block of B.
pub(crate) type Panel = [f32; DEPTH * 4 * MAX_WIDTH];

impl<E: Element> Product<'_, E> {
    /// These columns of C, from strips of B that are `V` vectors wide.
    pub(super) fn by_panels<L: Lanes, const V: usize>(
        &self,
        lanes: L,
        columns: Range<usize>,
        c: &mut [f32],
        panel: &mut Panel,
    ) {
        if columns.is_empty() {
            return;
        }
        let (panel, width) = (bytemuck::cast_slice_mut::<_, L::Vector>(panel).as_chunks_mut::<V>().0, V * L::WIDTH);
        let depth = even(self.k, DEPTH).next_multiple_of(2 * L::WIDTH);
        // A broad block reads A fewer times, and a plain B in longer runs. Where neither helps, it only crowds the cache.
        let room = if self.transposed && self.m <= CACHED_ROWS { DEPTH } else { panel.len() };
        let block = width * even(columns.len().div_ceil(width), (room / depth).min(BREADTH / width));
        for column in columns.clone().step_by(block) {
            let strips = block.min(columns.end - column).div_ceil(width);
            for start in (0..self.k).step_by(depth) {
                let panel = &mut panel[..strips * depth.min(self.k - start)];
                if self.transposed {
                    enabled!(lanes, {
                        for (index, strip) in panel.chunks_exact_mut(depth.min(self.k - start)).enumerate() {
                            self.pack_transposed(lanes, column + index * width, start, strip);
                        }
                    });
                } else {
                    enabled!(lanes, self.pack(lanes, [column, start], strips, panel));
                }
                let next = if start + depth < self.k { [column, start + depth] } else { [column + block, 0] };
                let mut ahead = self.ahead(next, [block, depth], strips * self.m.div_ceil(TILE_ROWS));
                enabled!(lanes, {
                    let mut row = 0;
                    while row < self.m {
                        let at = [row, column, start];
                        row += match self.m - row {
                            ..=4 | 7 | 8 => self.tiles::<L, 4, V>(lanes, at, strips, panel, &mut ahead, c),
                            _ => self.tiles::<L, TILE_ROWS, V>(lanes, at, strips, panel, &mut ahead, c),
                        };
                    }
                });
            }
        }
    }

    /// The block of B at this column and depth, to be fetched in so many shares.
    fn ahead(&self, [column, start]: [usize; 2], [breadth, depth]: [usize; 2], shares: usize) -> Ahead {
        let (breadth, depth) = (breadth.min(self.n.saturating_sub(column)), depth.min(self.k - start));
        let (first, rows, offset, length) =
            if self.transposed { (column, breadth, start, depth) } else { (start, depth, column, breadth) };
        let bytes = [first * self.b.stride + offset, length, self.b.stride].map(|count| count * size_of::<E>());
        Ahead::new(bytes, rows, shares)
    }

    #[inline(always)]
    fn pack<L: Lanes, const V: usize>(
        &self,
        lanes: L,
        [column, start]: [usize; 2],
        strips: usize,
        panel: &mut [[L::Vector; V]],
    ) {
        let (depth, width) = (panel.len() / strips, V * L::WIDTH);
        // A few rows at a time, so that both the rows of B and the strips are walked in runs.
        for first in (0..depth).step_by(8) {
            for strip in 0..strips {
                let (column, out) =
                    (column + strip * width, &mut panel[strip * depth + first..][..8.min(depth - first)]);
                for (at, out) in (start + first..).zip(out) {
                    if self.n - column >= width {
                        for (out, row) in out.iter_mut().zip(self.b.row(at, column, width).chunks_exact(L::WIDTH)) {
                            *out = E::load(lanes, row);
                        }
                    } else {
                        *out = [lanes.splat(0.0); V];
                        let row = self.b.row(at, column, self.n - column);
                        bytemuck::cast_slice_mut::<_, f32>(out)
                            .iter_mut()
                            .zip(row)
                            .for_each(|(out, b)| *out = b.widen());
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn pack_transposed<L: Lanes, const V: usize>(
        &self,
        lanes: L,
        column: usize,
        start: usize,
        panel: &mut [[L::Vector; V]],
    ) {
        // A pair of bf16 moves as one lane, which halves the shuffles.
        let (depth, step) = (panel.len(), if E::IS_BF16 { 2 * L::WIDTH } else { L::WIDTH });
        for part in 0..V {
            let rows: [&[E]; MAX_WIDTH] = self.b.several(column + part * L::WIDTH, self.n - 1, start, depth);
            for (index, out) in panel.chunks_exact_mut(step).enumerate() {
                let mut square = [lanes.splat(0.0); MAX_WIDTH];
                for (vector, row) in square.iter_mut().zip(rows).take(L::WIDTH) {
                    let row = &row[index * step..];
                    *vector = if E::IS_BF16 { lanes.load_bits(row) } else { E::load(lanes, row) };
                }
                lanes.transpose(&mut square);
                for (at, &vector) in square.iter().enumerate().take(L::WIDTH) {
                    if E::IS_BF16 {
                        [out[2 * at][part], out[2 * at + 1][part]] = lanes.unzip_bf16(vector);
                    } else {
                        out[at][part] = vector;
                    }
                }
            }
            for at in depth - depth % step..depth {
                let out: &mut [f32] = bytemuck::cast_slice_mut(std::slice::from_mut(&mut panel[at][part]));
                out.iter_mut().zip(rows).for_each(|(out, row)| *out = row[at].widen());
            }
        }
    }

    /// `R` rows of A with every strip. A tile of C is held in registers for a run of terms.
    #[inline(always)]
    fn tiles<L: Lanes, const R: usize, const V: usize>(
        &self,
        lanes: L,
        [row, column, start]: [usize; 3],
        strips: usize,
        panel: &[[L::Vector; V]],
        ahead: &mut Ahead,
        c: &mut [f32],
    ) -> usize {
        let (depth, width, rows) = (panel.len() / strips, V * L::WIDTH, R.min(self.m - row));
        let (a, adds): ([&[f32]; R], _) = (self.a.several(row, self.m - 1, start, depth), self.accumulate || start > 0);
        let bytes = [R * self.a.stride, depth, self.a.stride].map(|count| count * size_of::<f32>());
        let mut next = Ahead::new(bytes, if self.m > CACHED_ROWS { R } else { 0 }, strips);
        for (index, strip) in panel.chunks_exact(depth).enumerate() {
            // Memory works while the sums are made: on the next block of B, the next rows of A, and this tile.
            ahead.fetch(lanes, self.b.elements);
            next.fetch(lanes, a[0]);
            let column = column + index * width;
            let c = &mut c[row * self.c_stride + column..];
            for i in 0..R {
                for line in (0..size_of::<[L::Vector; V]>()).step_by(64) {
                    lanes.prefetch::<true, _>(c, i * self.c_stride * size_of::<f32>() + line);
                }
            }
            for (run, terms) in strip.chunks(RUN).enumerate() {
                let (mut part, adds) = (a, adds || run > 0);
                part.iter_mut().for_each(|row| *row = &row[run * RUN..]);
                let sums = multiply(lanes, part, terms);
                // The branch stays outside the loops, so that they unroll and the sums never leave their registers.
                if self.n - column >= width && rows == R {
                    let alpha = lanes.splat(self.alpha);
                    for (i, sums) in sums.iter().enumerate() {
                        let out = &mut c[i * self.c_stride..][..width];
                        for (part, &sum) in sums.iter().enumerate() {
                            let out = &mut out[part * L::WIDTH..];
                            let before = if adds { f32::load(lanes, out) } else { lanes.splat(0.0) };
                            lanes.store(lanes.mul_add(alpha, sum, before), out);
                        }
                    }
                } else {
                    self.store_edge(bytemuck::cast_slice({ sums }[..rows].as_flattened()), width, column, adds, c);
                }
            }
        }
        R
    }

    /// Stores a tile that sticks out past the last row or column.
    #[inline(always)]
    fn store_edge(&self, sums: &[f32], width: usize, column: usize, adds: bool, c: &mut [f32]) {
        for (i, sums) in sums.chunks_exact(width).enumerate() {
            for (out, sum) in c[i * self.c_stride..][..self.n - column].iter_mut().zip(sums) {
                *out = self.alpha * sum + if adds { *out } else { 0.0 };
            }
        }
    }
}

/// Rows that will soon be read, and are fetched a share at a time.
struct Ahead {
    /// The bytes to the next row, of a row, and from row to row.
    bytes: [usize; 3],
    rows: usize,
    share: usize,
}

impl Ahead {
    #[inline(always)]
    fn new(bytes: [usize; 3], rows: usize, shares: usize) -> Self {
        Self { bytes, rows, share: rows.div_ceil(shares) }
    }

    #[inline(always)]
    fn fetch<L: Lanes, E>(&mut self, lanes: L, elements: &[E]) {
        let [next, length, stride] = &mut self.bytes;
        for _ in 0..self.share.min(self.rows) {
            for line in 0..length.div_ceil(64) {
                lanes.prefetch::<false, _>(elements, *next + 64 * line);
            }
            (*next, self.rows) = (*next + *stride, self.rows - 1);
        }
    }
}

/// The size of the fewest equal parts of `length` that are at most `most`.
pub(crate) fn even(length: usize, most: usize) -> usize {
    length.div_ceil(length.div_ceil(most))
}

/// The product of some rows and a strip that is as deep as they are long.
#[inline(always)]
pub(crate) fn multiply<L: Lanes, const R: usize, const V: usize>(
    lanes: L,
    a: [&[f32]; R],
    strip: &[[L::Vector; V]],
) -> [[L::Vector; V]; R] {
    let mut sums = [[lanes.splat(0.0); V]; R];
    // Four steps to a turn of the loop leave more of the processor's decoding to the arithmetic.
    let (fours, rest) = strip.as_chunks::<4>();
    let mut rows: [&[[f32; 4]]; R] = [&[]; R];
    for (row, a) in rows.iter_mut().zip(a) {
        *row = &a.as_chunks().0[..fours.len()];
    }
    for (at, four) in fours.iter().enumerate() {
        for (step, b) in four.iter().enumerate() {
            for (row, sums) in rows.iter().zip(&mut sums) {
                add_multiple(lanes, row[at][step], b, sums);
            }
        }
    }
    for (at, b) in (4 * fours.len()..).zip(rest) {
        for (a, sums) in a.iter().zip(&mut sums) {
            add_multiple(lanes, a[at], b, sums);
        }
    }
    sums
}

#[inline(always)]
fn add_multiple<L: Lanes, const V: usize>(lanes: L, a: f32, b: &[L::Vector; V], sums: &mut [L::Vector; V]) {
    let a = lanes.splat(a);
    for (sum, &b) in sums.iter_mut().zip(b) {
        *sum = lanes.mul_add(a, b, *sum);
    }
}
