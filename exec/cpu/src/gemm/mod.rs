//! `C = alpha * A * B`, with A and C in f32 and B in any floating-point type.
//!
//! B is the large side (weights, or the KV cache), so it is read once, where it lies, and widened on the way. With few
//! rows in A, memory sets the pace, and B streams straight through the registers. With many, a block of B is widened
//! into a panel that stays in the second-level cache while the rows of A pass over it, six at a time.

mod panels;

pub(super) use self::panels::{Panel, even, multiply};
use super::lanes::{Element, Lanes, enabled};

/// Up to so many rows of A, streaming B beats widening it into a panel: when B is transposed, and when it is not.
const FEW_ROWS: [usize; 2] = [16, 8];
/// How many places of B are streamed at once, and how many bytes ahead each is fetched.
const STREAMS: usize = 2;
const STREAM_AHEAD: usize = 512;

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
}
