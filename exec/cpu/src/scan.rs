//! Kernels that walk one dim in order, on f32 or on integers: running sums, products, and where an extreme is.

use shardwright_ir::Op;

use super::{Call, View};

/// What a scan computes in: f64 for f32, so that long sums round once, and i64 for all else.
trait Number: Copy + PartialOrd + From<u8> {
    fn read(x: &View<'_>, at: usize) -> Self;
    fn write(self, result: &View<'_>, out: &mut [u8], at: usize);
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
}

impl Number for f64 {
    fn read(x: &View<'_>, at: usize) -> Self {
        x.elements::<f32>()[at].into()
    }

    fn write(self, _: &View<'_>, out: &mut [u8], at: usize) {
        super::floats(out)[at] = self as f32;
    }

    fn plus(self, other: Self) -> Self {
        self + other
    }

    fn times(self, other: Self) -> Self {
        self * other
    }
}

impl Number for i64 {
    fn read(x: &View<'_>, at: usize) -> Self {
        x.dtype.integer(x.bytes, at)
    }

    fn write(self, result: &View<'_>, out: &mut [u8], at: usize) {
        result.dtype.set_integer(out, at, self);
    }

    fn plus(self, other: Self) -> Self {
        self.wrapping_add(other)
    }

    fn times(self, other: Self) -> Self {
        self.wrapping_mul(other)
    }
}

pub(super) fn run(call: &Call<'_>, dim: usize, out: &mut [u8]) {
    if (call.operand)(0).dtype.is_float() { scan::<f64>(call, dim, out) } else { scan::<i64>(call, dim, out) }
}

fn scan<N: Number>(call: &Call<'_>, dim: usize, out: &mut [u8]) {
    let (x, result) = ((call.operand)(0), &call.result);
    let (length, inner) = (x.shape[dim], x.shape[dim + 1..].iter().product::<usize>());
    for line in 0..x.shape[..dim].iter().product::<usize>() * inner {
        let places = (0..length).map(|at| (line / inner * length + at) * inner + line % inner);
        let elements = places.clone().map(|at| N::read(&x, at));
        match *call.op {
            Op::ArgExtreme { largest, last, .. } => {
                // As in NumPy and PyTorch, NaN beats every number.
                let is_nan = |x: N| x.partial_cmp(&x).is_none();
                let beats = |a: N, b: N| (is_nan(a) && !is_nan(b)) || if largest { a > b } else { a < b };
                let replaces = |new, old| if last { !beats(old, new) } else { beats(new, old) };
                let best = (0i64..).zip(elements).reduce(|old, new| if replaces(new.1, old.1) { new } else { old });
                best.map_or(0, |best| best.0).write(result, out, line);
            }
            Op::Product { .. } => elements.fold(N::from(1), N::times).write(result, out, line),
            _ => {
                let mut sum = N::from(0);
                for (at, element) in places.zip(elements) {
                    sum = sum.plus(element);
                    sum.write(result, out, at);
                }
            }
        }
    }
}
