//! The few vector operations that the kernels are written in, and their portable form.

use std::ops::Range;

use bytemuck::Pod;
use half::{bf16, f16};

/// The most lanes that any instruction set has.
pub(super) const MAX_WIDTH: usize = 16;

/// An instruction set. Its methods are fast only when inlined into [`enabled`](Self::enabled).
pub(crate) trait Lanes: Copy {
    type Vector: Pod;
    /// The f32 lanes of a vector.
    const WIDTH: usize;
    /// The number of vector registers.
    const REGISTERS: usize;

    /// Runs `kernel`, which must be `#[inline(always)]`, with the instruction set switched on.
    fn enabled<R>(self, kernel: impl FnOnce() -> R) -> R;
    fn splat(self, x: f32) -> Self::Vector;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The larger, or NaN if either is.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The lanes of `a` that a [`mask`](Self::mask) covers, and the others of `b`.
    fn select(self, mask: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Every other lane of `a` and then of `b`, from the first on.
    fn evens(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sum(self, vector: Self::Vector) -> f32;
    fn load_bf16(self, elements: &[bf16]) -> Self::Vector;
    fn load_f16(self, elements: &[f16]) -> Self::Vector;
    /// Widens the first and the second of the two bf16 that each lane holds.
    fn unzip_bf16(self, pairs: Self::Vector) -> [Self::Vector; 2];
    /// Transposes the square in the first `WIDTH` vectors.
    fn transpose(self, rows: &mut [Self::Vector; MAX_WIDTH]);
    /// Hints that the bytes so far past the start of `elements`, which need not exist, will be read: at once if
    /// `NEAR`, and otherwise too late for the first-level cache to keep them.
    fn prefetch<const NEAR: bool, E>(self, elements: &[E], bytes: usize);

    /// Every bit set in these lanes, and none in the others.
    #[inline(always)]
    fn mask(self, lanes: Range<usize>) -> Self::Vector {
        const STEP: &[u32] = [[u32::MAX; MAX_WIDTH], [0; MAX_WIDTH]].as_flattened();
        self.select(read(&STEP[MAX_WIDTH - lanes.start..]), self.splat(0.0), read(&STEP[MAX_WIDTH - lanes.end..]))
    }

    /// The first vector's worth of bytes.
    #[inline(always)]
    fn load_bits<E: Pod>(self, elements: &[E]) -> Self::Vector {
        read(elements)
    }

    #[inline(always)]
    fn store(self, vector: Self::Vector, out: &mut [f32]) {
        bytemuck::cast_slice_mut(&mut out[..Self::WIDTH]).copy_from_slice(bytemuck::bytes_of(&vector));
    }
}

/// Evaluates a kernel with the instruction set switched on, as a function of its own that has the registers to itself.
macro_rules! enabled {
    ($lanes:expr, $kernel:expr) => {
        $lanes.enabled(
            #[inline(always)]
            || $kernel,
        )
    };
}
pub(super) use enabled;

/// Reads a `T` from the start of `elements`, aligned or not.
#[inline(always)]
pub(super) fn read<E: Pod, T: Pod>(elements: &[E]) -> T {
    bytemuck::pod_read_unaligned(bytemuck::cast_slice(&elements[..size_of::<T>() / size_of::<E>()]))
}

/// A floating-point type that kernels widen to f32 as they load it.
pub(super) trait Element: Pod {
    const IS_BF16: bool = false;
    fn widen(self) -> f32;
    fn load<L: Lanes>(lanes: L, elements: &[Self]) -> L::Vector;
}

impl Element for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn load<L: Lanes>(lanes: L, elements: &[Self]) -> L::Vector {
        lanes.load_bits(elements)
    }
}

impl Element for bf16 {
    const IS_BF16: bool = true;

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn load<L: Lanes>(lanes: L, elements: &[Self]) -> L::Vector {
        lanes.load_bf16(elements)
    }
}

impl Element for f16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self.to_f32()
    }

    #[inline(always)]
    fn load<L: Lanes>(lanes: L, elements: &[Self]) -> L::Vector {
        lanes.load_f16(elements)
    }
}

/// Evaluates `$body` with `$element` as the [`Element`] of a floating-point `DType`.
macro_rules! with_element {
    ($dtype:expr, $element:ident => $body:expr) => {
        match $dtype {
            shardwright_ir::DType::Bf16 => {
                type $element = half::bf16;
                $body
            }
            shardwright_ir::DType::F16 => {
                type $element = half::f16;
                $body
            }
            _ => {
                type $element = f32;
                $body
            }
        }
    };
}
pub(super) use with_element;

/// Plain arrays, which the compiler turns into whatever the target always has: NEON, or SSE2.
#[derive(Clone, Copy, Debug)]
pub struct Portable;

impl Lanes for Portable {
    type Vector = [f32; 4];
    const WIDTH: usize = 4;
    const REGISTERS: usize = if cfg!(target_arch = "aarch64") { 32 } else { 16 };

    fn enabled<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline(always)]
    fn splat(self, x: f32) -> [f32; 4] {
        [x; 4]
    }

    #[inline(always)]
    fn mul_add(self, a: [f32; 4], b: [f32; 4], c: [f32; 4]) -> [f32; 4] {
        // Without the instruction, a fused multiply-add is a slow library call.
        let lane = |i: usize| if cfg!(target_arch = "aarch64") { a[i].mul_add(b[i], c[i]) } else { a[i] * b[i] + c[i] };
        [lane(0), lane(1), lane(2), lane(3)]
    }

    #[inline(always)]
    fn add(self, a: [f32; 4], b: [f32; 4]) -> [f32; 4] {
        [a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]]
    }

    #[inline(always)]
    fn sub(self, a: [f32; 4], b: [f32; 4]) -> [f32; 4] {
        [a[0] - b[0], a[1] - b[1], a[2] - b[2], a[3] - b[3]]
    }

    #[inline(always)]
    fn mul(self, a: [f32; 4], b: [f32; 4]) -> [f32; 4] {
        [a[0] * b[0], a[1] * b[1], a[2] * b[2], a[3] * b[3]]
    }

    #[inline(always)]
    fn max(self, a: [f32; 4], b: [f32; 4]) -> [f32; 4] {
        std::array::from_fn(|i| super::math::max(a[i], b[i]))
    }

    #[inline(always)]
    fn select(self, mask: [f32; 4], a: [f32; 4], b: [f32; 4]) -> [f32; 4] {
        let bits = |i: usize| mask[i].to_bits() & a[i].to_bits() | !mask[i].to_bits() & b[i].to_bits();
        bytemuck::cast([bits(0), bits(1), bits(2), bits(3)])
    }

    #[inline(always)]
    fn evens(self, a: [f32; 4], b: [f32; 4]) -> [f32; 4] {
        [a[0], a[2], b[0], b[2]]
    }

    #[inline(always)]
    fn sum(self, [a, b, c, d]: [f32; 4]) -> f32 {
        (a + c) + (b + d)
    }

    #[inline(always)]
    fn load_bf16(self, elements: &[bf16]) -> [f32; 4] {
        read::<_, [bf16; 4]>(elements).map(Element::widen)
    }

    #[inline(always)]
    fn load_f16(self, elements: &[f16]) -> [f32; 4] {
        read::<_, [f16; 4]>(elements).map(Element::widen)
    }

    #[inline(always)]
    fn unzip_bf16(self, pairs: [f32; 4]) -> [[f32; 4]; 2] {
        let pairs: [[bf16; 2]; 4] = bytemuck::cast(pairs);
        [pairs.map(|pair| pair[0].widen()), pairs.map(|pair| pair[1].widen())]
    }

    #[inline(always)]
    fn transpose(self, rows: &mut [[f32; 4]; MAX_WIDTH]) {
        let [a, b, c, d, ..] = *rows;
        for (i, row) in rows[..4].iter_mut().enumerate() {
            *row = [a[i], b[i], c[i], d[i]];
        }
    }

    #[inline(always)]
    fn prefetch<const NEAR: bool, E>(self, _: &[E], _: usize) {}
}
