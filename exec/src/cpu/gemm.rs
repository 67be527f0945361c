//! `C = alpha * A * B`, with A and C in f32 and B in any floating-point type.
//!
//! B is the large side (weights, or the KV cache), so it is read once, where it lies, and widened on the way. With few
//! rows in A, memory sets the pace, and B streams straight through the registers. With many, a strip of B is widened
//! into a panel that stays in the cache while every row of A passes over it.

use std::ops::Range;

use super::lanes::{Element, Lanes, MAX_WIDTH};

/// The most rows of a strip of B. Deep strips are best, since C is loaded and stored once for each.
const DEPTH: usize = 768;
/// The rows of C that are held in registers at once: with two vectors each they fill 16 registers, with four 32.
const TILE_ROWS: usize = 6;
/// Up to so many rows of A, streaming B beats widening it into a panel: when B is transposed, and when it is not.
const FEW_ROWS: [usize; 2] = [16, 8];
/// How many places of B are streamed at once, and how many bytes ahead each is fetched.
const STREAMS: usize = 2;
const STREAM_AHEAD: usize = 512;

/// Room for a strip of B, up to four vectors wide.
pub(super) type Panel = [f32; DEPTH * 4 * MAX_WIDTH];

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
    pub(super) fn several<const N: usize>(
        self,
        first: usize,
        last: usize,
        start: usize,
        length: usize,
    ) -> [&'a [E]; N] {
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
        if self.m == 0 || self.n == 0 {
            return;
        }
        // Each is a function of its own, with the registers to itself.
        macro_rules! enabled {
            ($kernel:expr) => {
                lanes.enabled(
                    #[inline(always)]
                    || $kernel,
                )
            };
        }
        match (self.transposed, self.m <= FEW_ROWS[usize::from(!self.transposed)] || self.k == 0) {
            (true, true) => enabled!(self.by_dots(lanes, c)),
            (false, true) => enabled!(self.by_rows(lanes, c)),
            _ => {
                // A last strip that is at most half full is cheaper as a narrow one.
                let rest = self.n % (4 * L::WIDTH);
                let wide = if L::REGISTERS < 32 { 0 } else { self.n - if rest <= 2 * L::WIDTH { rest } else { 0 } };
                enabled!(self.by_panels::<L, 4>(lanes, 0..wide, c, bytemuck::cast_slice_mut(panel)));
                enabled!(self.by_panels::<L, 2>(lanes, wide..self.n, c, bytemuck::cast_slice_mut(panel)));
            }
        }
    }

    /// Few rows, B transposed: dot products of rows of A with `STREAMS` rows of B at a time.
    ///
    /// Those rows are far apart, each in a stream that only moves forward. Neighbouring rows read side by side defeat
    /// the processor's prefetcher, and get less than half of the memory's speed.
    #[inline(always)]
    fn by_dots<L: Lanes>(&self, lanes: L, c: &mut [f32]) {
        let apart = self.n.div_ceil(STREAMS);
        for first in 0..apart {
            let columns: [usize; STREAMS] = std::array::from_fn(|stream| first + stream * apart);
            let mut row = 0;
            while row < self.m {
                row += match self.m - row {
                    4.. => self.dots::<L, 4, 1>(lanes, row, columns, c),
                    3 => self.dots::<L, 3, 1>(lanes, row, columns, c),
                    2 => self.dots::<L, 2, 2>(lanes, row, columns, c),
                    _ => self.dots::<L, 1, 2>(lanes, row, columns, c),
                };
            }
        }
    }

    /// `R` rows of A, each with `U` sums for a row of B, which together hide the latency of a multiply-add.
    #[inline(always)]
    fn dots<L: Lanes, const R: usize, const U: usize>(
        &self,
        lanes: L,
        row: usize,
        columns: [usize; STREAMS],
        c: &mut [f32],
    ) -> usize {
        let a: [&[f32]; R] = self.a.several(row, self.m - 1, 0, self.k);
        let mut b = [&self.b.elements[..0]; STREAMS];
        for (b, column) in b.iter_mut().zip(columns) {
            *b = self.b.row(column.min(self.n - 1), 0, self.k);
        }
        let mut sums = [[[lanes.splat(0.0); U]; STREAMS]; R];
        let (step, mut at) = (U * L::WIDTH, 0);
        while self.k - at >= step {
            for (j, b) in b.iter().enumerate() {
                let b = &b[at..][..step];
                lanes.prefetch::<true, _>(b, STREAM_AHEAD);
                for u in 0..U {
                    let b = E::load(lanes, &b[u * L::WIDTH..]);
                    for (a, sums) in a.iter().zip(&mut sums) {
                        sums[j][u] = lanes.mul_add(f32::load(lanes, &a[at..][..step][u * L::WIDTH..]), b, sums[j][u]);
                    }
                }
            }
            at += step;
        }
        for (i, (a, sums)) in a.iter().zip(sums).enumerate() {
            for ((sums, b), column) in sums.into_iter().zip(b).zip(columns) {
                let mut sum = sums[0];
                for &other in &sums[1..] {
                    sum = lanes.mul_add(other, lanes.splat(1.0), sum);
                }
                let dot = a[at..].iter().zip(&b[at..]).fold(lanes.sum(sum), |dot, (a, b)| dot + a * b.widen());
                if column < self.n {
                    let out = &mut c[(row + i) * self.c_stride + column];
                    *out = self.alpha * dot + if self.accumulate { *out } else { 0.0 };
                }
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
        let ahead = (4 * STREAM_AHEAD).next_multiple_of((N * self.b.stride * size_of::<E>()).max(1));
        for row in 0..self.m {
            let (a, c) = (self.a.row(row, first, N), &mut c[row * self.c_stride..][..self.n]);
            for at in (0..whole).step_by(L::WIDTH) {
                let mut sum = f32::load(lanes, &c[at..]);
                for (a, b) in a.iter().zip(b) {
                    lanes.prefetch::<true, _>(&b[at..], ahead);
                    sum = lanes.mul_add(lanes.splat(self.alpha * a), E::load(lanes, &b[at..]), sum);
                }
                lanes.store(sum, &mut c[at..]);
            }
            for at in whole..self.n {
                c[at] += a.iter().zip(b).map(|(a, b)| self.alpha * a * b[at].widen()).sum::<f32>();
            }
        }
    }

    /// Many rows: strips of B that are `V` vectors wide.
    #[inline(always)]
    fn by_panels<L: Lanes, const V: usize>(
        &self,
        lanes: L,
        columns: Range<usize>,
        c: &mut [f32],
        panel: &mut [[L::Vector; V]],
    ) {
        // Rows are taken in blocks, so that their part of A stays in the second-level cache from strip to strip.
        let (block, width) = (TILE_ROWS * 32, V * L::WIDTH);
        let depth = self.k.div_ceil(self.k.div_ceil(DEPTH)).next_multiple_of(2 * L::WIDTH);
        for first in (0..self.m).step_by(block) {
            let end = self.m.min(first + block);
            for column in columns.clone().step_by(width) {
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
                        self.prefetch_strip::<L, V>(
                            lanes,
                            next,
                            depth,
                            (row - first) / TILE_ROWS,
                            (end - first) / TILE_ROWS,
                        );
                        row += match end - row {
                            TILE_ROWS.. => self.tile::<L, TILE_ROWS, V>(lanes, [row, column, start], panel, c),
                            4.. => self.tile::<L, 4, V>(lanes, [row, column, start], panel, c),
                            2.. => self.tile::<L, 2, V>(lanes, [row, column, start], panel, c),
                            _ => self.tile::<L, 1, V>(lanes, [row, column, start], panel, c),
                        };
                    }
                }
            }
        }
    }

    /// Fetches one of `shares` parts of the next strip of B, so that memory works while the tiles compute.
    #[inline(always)]
    fn prefetch_strip<L: Lanes, const V: usize>(
        &self,
        lanes: L,
        (column, start): (usize, usize),
        depth: usize,
        share: usize,
        shares: usize,
    ) {
        let width = V * L::WIDTH;
        let (first, rows, offset, length) =
            if self.transposed { (column, width, start, depth) } else { (start, depth, column, width) };
        let each = rows.div_ceil(shares.max(1));
        for row in share * each..rows.min((share + 1) * each) {
            let from = ((first + row) * self.b.stride + offset) * size_of::<E>();
            for line in (from..from + length * size_of::<E>()).step_by(64) {
                lanes.prefetch::<false, _>(self.b.elements, line);
            }
        }
    }

    #[inline(always)]
    fn pack<L: Lanes, const V: usize>(&self, lanes: L, column: usize, start: usize, panel: &mut [[L::Vector; V]]) {
        let width = (self.n - column).min(V * L::WIDTH);
        for (depth, out) in panel.iter_mut().enumerate() {
            let row = self.b.row(start + depth, column, width);
            if width == V * L::WIDTH {
                for (out, row) in out.iter_mut().zip(row.chunks_exact(L::WIDTH)) {
                    *out = E::load(lanes, row);
                }
            } else {
                *out = [lanes.splat(0.0); V];
                bytemuck::cast_slice_mut::<_, f32>(out).iter_mut().zip(row).for_each(|(out, b)| *out = b.widen());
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

    /// `R` rows of C by the panel's width, held in registers for the panel's whole depth.
    #[inline(always)]
    fn tile<L: Lanes, const R: usize, const V: usize>(
        &self,
        lanes: L,
        [row, column, start]: [usize; 3],
        panel: &[[L::Vector; V]],
        c: &mut [f32],
    ) -> usize {
        let a: [&[f32]; R] = self.a.several(row, self.m - 1, start, panel.len());
        let (width, adds) = ((self.n - column).min(V * L::WIDTH), self.accumulate || start > 0);
        // A weight's gradient is too large for the cache, and its tile is fetched while the sums are made.
        for i in 0..R {
            for line in (0..size_of::<[L::Vector; V]>()).step_by(64) {
                lanes.prefetch::<true, _>(c, ((row + i) * self.c_stride + column) * size_of::<f32>() + line);
            }
        }
        let sums = multiply(lanes, a, panel);
        // The branch stays outside the loops, so that they unroll and the sums never leave their registers.
        if width == V * L::WIDTH {
            let alpha = lanes.splat(self.alpha);
            for (i, sums) in sums.iter().enumerate() {
                let out = &mut c[(row + i) * self.c_stride + column..][..V * L::WIDTH];
                for (part, &sum) in sums.iter().enumerate() {
                    let out = &mut out[part * L::WIDTH..];
                    let before = if adds { f32::load(lanes, out) } else { lanes.splat(0.0) };
                    lanes.store(lanes.mul_add(alpha, sum, before), out);
                }
            }
        } else {
            self.store_edge(bytemuck::cast_slice({ sums }.as_flattened()), V * L::WIDTH, [row, column], adds, c);
        }
        R
    }

    /// Stores a tile that sticks out past the last column.
    #[inline(always)]
    fn store_edge(&self, sums: &[f32], width: usize, [row, column]: [usize; 2], adds: bool, c: &mut [f32]) {
        for (i, sums) in sums.chunks_exact(width).enumerate() {
            for (out, sum) in c[(row + i) * self.c_stride..][column..self.n].iter_mut().zip(sums) {
                *out = self.alpha * sum + if adds { *out } else { 0.0 };
            }
        }
    }
}

/// The product of some rows and a panel that is as deep as they are long.
#[inline(always)]
pub(super) fn multiply<L: Lanes, const R: usize, const V: usize>(
    lanes: L,
    a: [&[f32]; R],
    panel: &[[L::Vector; V]],
) -> [[L::Vector; V]; R] {
    let mut sums = [[lanes.splat(0.0); V]; R];
    for at in 0..panel.len() {
        for (a, sums) in a.iter().zip(&mut sums) {
            let a = lanes.splat(a[at]);
            for (sum, &b) in sums.iter_mut().zip(&panel[at]) {
                *sum = lanes.mul_add(a, b, *sum);
            }
        }
    }
    sums
}
