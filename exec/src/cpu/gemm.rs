//! `C = alpha * A * B`, with A and C in f32 and B in any floating-point type.
//!
//! B is the large side (weights, or the KV cache), so it is read once, where it lies, and widened on the way. With few
//! rows in A, memory sets the pace, and B streams straight through the registers. With many, a block of B is widened
//! into a panel that stays in the second-level cache while the rows of A pass over it, six at a time.

use std::ops::Range;

use super::lanes::{Element, Lanes, MAX_WIDTH, enabled};

/// The most rows and columns of a block of B. Deep blocks are best, since C is loaded and stored once for each.
const DEPTH: usize = 768;
const BREADTH: usize = 128;
/// Up to so many rows of A stay in the second-level cache from block to block.
const CACHED_ROWS: usize = 192;
/// The rows of C that are held in registers at once: with two vectors each they fill 16 registers, with four 32.
const TILE_ROWS: usize = 6;
/// Up to so many rows of A, streaming B beats widening it into a panel: when B is transposed, and when it is not.
const FEW_ROWS: [usize; 2] = [16, 8];
/// How many places of B are streamed at once, and how many bytes ahead each is fetched.
const STREAMS: usize = 2;
const STREAM_AHEAD: usize = 512;

/// Room for a block of B.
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
        match (self.transposed, self.m <= FEW_ROWS[usize::from(!self.transposed)] || self.k == 0) {
            (true, true) => enabled!(lanes, self.by_dots(lanes, c)),
            (false, true) => enabled!(lanes, self.by_rows(lanes, c)),
            _ => {
                // A last strip that is at most half full is cheaper as a narrow one.
                let rest = self.n % (4 * L::WIDTH);
                let wide = if L::REGISTERS < 32 { 0 } else { self.n - if rest <= 2 * L::WIDTH { rest } else { 0 } };
                if L::REGISTERS >= 32 {
                    self.by_panels::<L, 4>(lanes, 0..wide, c, panel);
                }
                self.by_panels::<L, 2>(lanes, wide..self.n, c, panel);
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

    /// Many rows: blocks of B, in strips that are `V` vectors wide.
    fn by_panels<L: Lanes, const V: usize>(&self, lanes: L, columns: Range<usize>, c: &mut [f32], panel: &mut Panel) {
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

    /// `R` rows of A with every strip. A tile of C is held in registers for a strip's whole depth.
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
            let sums = multiply(lanes, a, strip);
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
pub(super) fn even(length: usize, most: usize) -> usize {
    length.div_ceil(length.div_ceil(most))
}

/// The product of some rows and a strip that is as deep as they are long.
#[inline(always)]
pub(super) fn multiply<L: Lanes, const R: usize, const V: usize>(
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
