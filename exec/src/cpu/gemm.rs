//! `C = alpha * A * B`, with A and C in f32 and B in any floating-point type.
//!
//! B is the large side (weights, or the KV cache), so it is read once, where it lies, and widened on the way. With few
//! rows in A, memory sets the pace, and B streams straight through the registers. With many, a strip of B is widened
//! into a panel that stays in the first-level cache while every row of A passes over it.

use super::lanes::{Element, Lanes, MAX_WIDTH};

/// Room for a strip of B: two vectors wide, and as deep as fits.
pub(super) type Panel = [f32; 192 * 2 * MAX_WIDTH];

/// Up to this many rows, streaming B beats widening it into a panel.
const FEW_ROWS: usize = 8;
/// How far ahead of the stream B is fetched.
const STREAM_AHEAD: usize = 4096;

/// The rows of a matrix, `stride` elements apart.
#[derive(Clone, Copy)]
pub(super) struct Rows<'a, E> {
    pub(super) elements: &'a [E],
    pub(super) stride: usize,
}

impl<'a, E: Copy> Rows<'a, E> {
    #[inline(always)]
    fn row(self, row: usize, start: usize, length: usize) -> &'a [E] {
        &self.elements[row * self.stride + start..][..length]
    }

    /// The same part of `N` rows from `first` on. Rows past `last` repeat it, so that edges need no kernel of their own.
    #[inline(always)]
    fn several<const N: usize>(self, first: usize, last: usize, start: usize, length: usize) -> [&'a [E]; N] {
        let mut rows = [&self.elements[..0]; N];
        for (index, row) in rows.iter_mut().enumerate() {
            *row = self.row((first + index).min(last), start, length);
        }
        rows
    }
}

/// A product of `m x k` and `k x n`.
#[derive(Clone, Copy)]
pub(super) struct Product<'a, E> {
    pub(super) m: usize,
    pub(super) n: usize,
    pub(super) k: usize,
    pub(super) a: Rows<'a, f32>,
    pub(super) b: Rows<'a, E>,
    /// Whether B is stored as `n x k`.
    pub(super) transposed: bool,
    pub(super) alpha: f32,
    /// Whether the product is added to C, rather than stored.
    pub(super) accumulate: bool,
    pub(super) c_stride: usize,
}

impl<E: Element> Product<'_, E> {
    pub(super) fn compute<L: Lanes>(&self, lanes: L, c: &mut [f32], panel: &mut Panel) {
        let streams_rows = self.k == 0 || (self.m <= FEW_ROWS && !self.transposed);
        if self.m == 0 || self.n == 0 {
            return;
        }
        if streams_rows {
            lanes.enabled(
                #[inline(always)]
                || self.by_rows(lanes, c),
            );
        } else if self.m <= FEW_ROWS {
            lanes.enabled(
                #[inline(always)]
                || self.by_dots(lanes, c),
            );
        } else {
            lanes.enabled(
                #[inline(always)]
                || self.by_panels(lanes, c, bytemuck::cast_slice_mut(panel)),
            );
        }
    }

    /// Few rows, B transposed: dot products of rows of A with four rows of B at a time.
    #[inline(always)]
    fn by_dots<L: Lanes>(&self, lanes: L, c: &mut [f32]) {
        for column in (0..self.n).step_by(4) {
            let mut row = 0;
            while row < self.m {
                row += match self.m - row {
                    4.. if L::ROWS >= 8 => self.dots::<L, 4>(lanes, row, column, c),
                    3 if L::ROWS >= 8 => self.dots::<L, 3>(lanes, row, column, c),
                    2.. => self.dots::<L, 2>(lanes, row, column, c),
                    _ => self.dots::<L, 1>(lanes, row, column, c),
                };
            }
        }
    }

    #[inline(always)]
    fn dots<L: Lanes, const R: usize>(&self, lanes: L, row: usize, column: usize, c: &mut [f32]) -> usize {
        let a: [&[f32]; R] = self.a.several(row, self.m - 1, 0, self.k);
        let b: [&[E]; 4] = self.b.several(column, self.n - 1, 0, self.k);
        let mut sums = [[lanes.splat(0.0); 4]; R];
        let whole = self.k - self.k % L::WIDTH;
        let ahead = STREAM_AHEAD.next_multiple_of(4 * self.b.stride * size_of::<E>());
        for at in (0..whole).step_by(L::WIDTH) {
            for (j, b) in b.iter().enumerate() {
                lanes.prefetch(&b[at..], ahead);
                let b = E::load(lanes, &b[at..]);
                for (a, sums) in a.iter().zip(&mut sums) {
                    sums[j] = lanes.mul_add(f32::load(lanes, &a[at..]), b, sums[j]);
                }
            }
        }
        for (i, (a, sums)) in a.iter().zip(sums).enumerate() {
            let mut dots = [0.0; 4];
            for ((dot, sum), b) in dots.iter_mut().zip(sums).zip(b) {
                *dot = a[whole..].iter().zip(&b[whole..]).fold(lanes.sum(sum), |dot, (a, b)| dot + a * b.widen());
            }
            let out = &mut c[(row + i) * self.c_stride + column..][..(self.n - column).min(4)];
            for (out, dot) in out.iter_mut().zip(dots) {
                *out = self.alpha * dot + if self.accumulate { *out } else { 0.0 };
            }
        }
        R
    }

    /// Few rows, B as it is: each row of C gathers multiples of four rows of B at a time.
    #[inline(always)]
    fn by_rows<L: Lanes>(&self, lanes: L, c: &mut [f32]) {
        if !self.accumulate {
            (0..self.m).for_each(|row| c[row * self.c_stride..][..self.n].fill(0.0));
        }
        let fours = self.k - self.k % 4;
        for first in (0..fours).step_by(4) {
            self.add_rows::<L, 4>(lanes, first, c);
        }
        for first in fours..self.k {
            self.add_rows::<L, 1>(lanes, first, c);
        }
    }

    #[inline(always)]
    fn add_rows<L: Lanes, const N: usize>(&self, lanes: L, first: usize, c: &mut [f32]) {
        let b: [&[E]; N] = self.b.several(first, self.k - 1, 0, self.n);
        let whole = self.n - self.n % L::WIDTH;
        let ahead = STREAM_AHEAD.next_multiple_of(N * self.b.stride * size_of::<E>());
        for row in 0..self.m {
            let (a, c) = (self.a.row(row, first, N), &mut c[row * self.c_stride..][..self.n]);
            for at in (0..whole).step_by(L::WIDTH) {
                let mut sum = f32::load(lanes, &c[at..]);
                for (a, b) in a.iter().zip(b) {
                    lanes.prefetch(&b[at..], ahead);
                    sum = lanes.mul_add(lanes.splat(self.alpha * a), E::load(lanes, &b[at..]), sum);
                }
                lanes.store(sum, &mut c[at..]);
            }
            for at in whole..self.n {
                c[at] += a.iter().zip(b).map(|(a, b)| self.alpha * a * b[at].widen()).sum::<f32>();
            }
        }
    }

    #[inline(always)]
    fn by_panels<L: Lanes>(&self, lanes: L, c: &mut [f32], panel: &mut [[L::Vector; 2]]) {
        // Rows are taken in blocks, so that their part of A stays in the second-level cache from strip to strip.
        let (block, width) = (L::ROWS * 32, 2 * L::WIDTH);
        let depth = self.k.div_ceil(self.k.div_ceil(panel.len())).next_multiple_of(width).min(panel.len());
        for first in (0..self.m).step_by(block) {
            let end = self.m.min(first + block);
            for column in (0..self.n).step_by(width) {
                for start in (0..self.k).step_by(depth) {
                    let panel = &mut panel[..depth.min(self.k - start)];
                    if self.transposed {
                        self.pack_transposed(lanes, column, start, panel);
                    } else {
                        self.pack(lanes, column, start, panel);
                    }
                    let next = if start + depth < self.k { (column, start + depth) } else { (column + width, 0) };
                    let mut row = first;
                    while row < end {
                        self.prefetch_strip(lanes, next, depth, (row - first) / L::ROWS, (end - first) / L::ROWS);
                        row += match end - row {
                            8.. if L::ROWS == 8 => self.tile::<L, 8>(lanes, [row, column, start], panel, c),
                            6.. if L::ROWS == 6 => self.tile::<L, 6>(lanes, [row, column, start], panel, c),
                            4.. => self.tile::<L, 4>(lanes, [row, column, start], panel, c),
                            2.. => self.tile::<L, 2>(lanes, [row, column, start], panel, c),
                            _ => self.tile::<L, 1>(lanes, [row, column, start], panel, c),
                        };
                    }
                }
            }
        }
    }

    /// Fetches one of `shares` parts of the next strip of B, so that memory works while the tiles compute.
    #[inline(always)]
    fn prefetch_strip<L: Lanes>(
        &self,
        lanes: L,
        (column, start): (usize, usize),
        depth: usize,
        share: usize,
        shares: usize,
    ) {
        let width = 2 * L::WIDTH;
        let (first, rows, offset, length) =
            if self.transposed { (column, width, start, depth) } else { (start, depth, column, width) };
        let each = rows.div_ceil(shares.max(1));
        for row in share * each..rows.min((share + 1) * each) {
            let from = ((first + row) * self.b.stride + offset) * size_of::<E>();
            for line in (from..from + length * size_of::<E>()).step_by(64) {
                lanes.prefetch(self.b.elements, line);
            }
        }
    }

    #[inline(always)]
    fn pack<L: Lanes>(&self, lanes: L, column: usize, start: usize, panel: &mut [[L::Vector; 2]]) {
        let width = (self.n - column).min(2 * L::WIDTH);
        for (depth, out) in panel.iter_mut().enumerate() {
            let row = self.b.row(start + depth, column, width);
            if width == 2 * L::WIDTH {
                *out = [E::load(lanes, row), E::load(lanes, &row[L::WIDTH..])];
            } else {
                *out = [lanes.splat(0.0); 2];
                bytemuck::cast_slice_mut::<_, f32>(out).iter_mut().zip(row).for_each(|(out, b)| *out = b.widen());
            }
        }
    }

    #[inline(always)]
    fn pack_transposed<L: Lanes>(&self, lanes: L, column: usize, start: usize, panel: &mut [[L::Vector; 2]]) {
        // A pair of bf16 moves as one lane, which halves the shuffles.
        let (depth, step) = (panel.len(), if E::IS_BF16 { 2 * L::WIDTH } else { L::WIDTH });
        for half in 0..2 {
            let rows: [&[E]; MAX_WIDTH] = self.b.several(column + half * L::WIDTH, self.n - 1, start, depth);
            for (index, out) in panel.chunks_exact_mut(step).enumerate() {
                let mut square = [lanes.splat(0.0); MAX_WIDTH];
                for (vector, row) in square.iter_mut().zip(rows).take(L::WIDTH) {
                    let row = &row[index * step..];
                    *vector = if E::IS_BF16 { lanes.load_bits(row) } else { E::load(lanes, row) };
                }
                lanes.transpose(&mut square);
                for (at, &vector) in square.iter().enumerate().take(L::WIDTH) {
                    if E::IS_BF16 {
                        [out[2 * at][half], out[2 * at + 1][half]] = lanes.unzip_bf16(vector);
                    } else {
                        out[at][half] = vector;
                    }
                }
            }
            for at in depth - depth % step..depth {
                let out: &mut [f32] = bytemuck::cast_slice_mut(std::slice::from_mut(&mut panel[at][half]));
                out.iter_mut().zip(rows).for_each(|(out, row)| *out = row[at].widen());
            }
        }
    }

    /// `R` rows of C by the panel's width, held in registers for the panel's whole depth.
    #[inline(always)]
    fn tile<L: Lanes, const R: usize>(
        &self,
        lanes: L,
        [row, column, start]: [usize; 3],
        panel: &[[L::Vector; 2]],
        c: &mut [f32],
    ) -> usize {
        let a: [&[f32]; R] = self.a.several(row, self.m - 1, start, panel.len());
        let mut sums = [[lanes.splat(0.0); 2]; R];
        for (at, b) in panel.iter().enumerate() {
            for (a, sums) in a.iter().zip(&mut sums) {
                let a = lanes.splat(a[at]);
                *sums = [lanes.mul_add(a, b[0], sums[0]), lanes.mul_add(a, b[1], sums[1])];
            }
        }
        let (width, adds) = ((self.n - column).min(2 * L::WIDTH), self.accumulate || start > 0);
        for (i, sums) in sums.into_iter().enumerate() {
            let out = &mut c[(row + i) * self.c_stride + column..][..width];
            if width == 2 * L::WIDTH {
                for (out, sum) in out.chunks_exact_mut(L::WIDTH).zip(sums) {
                    let before = if adds { f32::load(lanes, out) } else { lanes.splat(0.0) };
                    lanes.store(lanes.mul_add(lanes.splat(self.alpha), sum, before), out);
                }
            } else {
                for (out, sum) in out.iter_mut().zip(bytemuck::cast_slice::<_, f32>(&sums)) {
                    *out = self.alpha * sum + if adds { *out } else { 0.0 };
                }
            }
        }
        R
    }
}
