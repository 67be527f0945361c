//! [`Lanes`] for AVX-512 and AVX2. A value of either type proves that the processor has the instructions.

use std::arch::x86_64::{__m256, __m512, _CMP_UNORD_Q, _MM_HINT_T0, _MM_HINT_T1};

use bytemuck::cast;
use half::{bf16, f16};
use pulp::core_arch::x86::Sse;
use pulp::x86::V4;

use super::lanes::{Lanes, MAX_WIDTH, read};

#[derive(Clone, Copy, Debug)]
pub struct Avx512(V4);

impl Avx512 {
    pub(super) fn detect() -> Option<Self> {
        V4::try_new().map(Self)
    }
}

impl Lanes for Avx512 {
    type Vector = __m512;
    const WIDTH: usize = 16;
    const REGISTERS: usize = 32;

    #[inline(always)]
    fn enabled<R>(self, kernel: impl FnOnce() -> R) -> R {
        self.0.vectorize(kernel)
    }

    #[inline(always)]
    fn splat(self, x: f32) -> __m512 {
        self.0.avx512f._mm512_set1_ps(x)
    }

    #[inline(always)]
    fn mul_add(self, a: __m512, b: __m512, c: __m512) -> __m512 {
        self.0.avx512f._mm512_fmadd_ps(a, b, c)
    }

    #[inline(always)]
    fn add(self, a: __m512, b: __m512) -> __m512 {
        self.0.avx512f._mm512_add_ps(a, b)
    }

    #[inline(always)]
    fn sub(self, a: __m512, b: __m512) -> __m512 {
        self.0.avx512f._mm512_sub_ps(a, b)
    }

    #[inline(always)]
    fn mul(self, a: __m512, b: __m512) -> __m512 {
        self.0.avx512f._mm512_mul_ps(a, b)
    }

    #[inline(always)]
    fn max(self, a: __m512, b: __m512) -> __m512 {
        let f = self.0.avx512f;
        f._mm512_mask_add_ps(f._mm512_max_ps(a, b), f._mm512_cmp_ps_mask::<_CMP_UNORD_Q>(a, b), a, b)
    }

    #[inline(always)]
    fn select(self, mask: __m512, a: __m512, b: __m512) -> __m512 {
        let f = self.0.avx512f;
        cast(f._mm512_or_si512(f._mm512_and_si512(cast(mask), cast(a)), f._mm512_andnot_si512(cast(mask), cast(b))))
    }

    #[inline(always)]
    fn evens(self, a: __m512, b: __m512) -> __m512 {
        self.0.avx512f._mm512_permutex2var_ps(
            a,
            cast([0u32, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30]),
            b,
        )
    }

    #[inline(always)]
    fn sum(self, vector: __m512) -> f32 {
        self.0.avx512f._mm512_reduce_add_ps(vector)
    }

    #[inline(always)]
    fn load_bf16(self, elements: &[bf16]) -> __m512 {
        let f = self.0.avx512f;
        cast(f._mm512_slli_epi32::<16>(f._mm512_cvtepu16_epi32(read(elements))))
    }

    #[inline(always)]
    fn load_f16(self, elements: &[f16]) -> __m512 {
        self.0.avx512f._mm512_cvtph_ps(read(elements))
    }

    #[inline(always)]
    fn unzip_bf16(self, pairs: __m512) -> [__m512; 2] {
        let f = self.0.avx512f;
        cast([f._mm512_slli_epi32::<16>(cast(pairs)), f._mm512_and_si512(cast(pairs), f._mm512_set1_epi32(-0x10000))])
    }

    #[inline(always)]
    fn transpose(self, rows: &mut [__m512; MAX_WIDTH]) {
        let f = self.0.avx512f;
        // First the 4 x 4 squares inside each 128-bit quarter, then the 4 x 4 square of quarters.
        for rows in rows.as_chunks_mut::<4>().0 {
            let [a, b, c, d] = *rows;
            let (ab0, ab1) = (f._mm512_unpacklo_ps(a, b), f._mm512_unpackhi_ps(a, b));
            let (cd0, cd1) = (f._mm512_unpacklo_ps(c, d), f._mm512_unpackhi_ps(c, d));
            (rows[0], rows[1]) = (f._mm512_shuffle_ps::<0x44>(ab0, cd0), f._mm512_shuffle_ps::<0xee>(ab0, cd0));
            (rows[2], rows[3]) = (f._mm512_shuffle_ps::<0x44>(ab1, cd1), f._mm512_shuffle_ps::<0xee>(ab1, cd1));
        }
        for i in 0..4 {
            let (a, b, c, d) = (rows[i], rows[i + 4], rows[i + 8], rows[i + 12]);
            let (ab0, ab1) = (f._mm512_shuffle_f32x4::<0x88>(a, b), f._mm512_shuffle_f32x4::<0xdd>(a, b));
            let (cd0, cd1) = (f._mm512_shuffle_f32x4::<0x88>(c, d), f._mm512_shuffle_f32x4::<0xdd>(c, d));
            rows[i] = f._mm512_shuffle_f32x4::<0x88>(ab0, cd0);
            rows[i + 4] = f._mm512_shuffle_f32x4::<0x88>(ab1, cd1);
            rows[i + 8] = f._mm512_shuffle_f32x4::<0xdd>(ab0, cd0);
            rows[i + 12] = f._mm512_shuffle_f32x4::<0xdd>(ab1, cd1);
        }
    }

    #[inline(always)]
    fn prefetch<const NEAR: bool, E>(self, elements: &[E], bytes: usize) {
        prefetch::<NEAR, E>(self.0.sse, elements, bytes);
    }
}

pulp::simd_type! {
    /// pulp's own AVX2 level leaves out F16C.
    pub struct Avx2 {
        sse: "sse",
        avx: "avx",
        avx2: "avx2",
        fma: "fma",
        f16c: "f16c",
    }
}

impl Avx2 {
    pub(super) fn detect() -> Option<Self> {
        Self::try_new()
    }
}

impl Lanes for Avx2 {
    type Vector = __m256;
    const WIDTH: usize = 8;
    const REGISTERS: usize = 16;

    #[inline(always)]
    fn enabled<R>(self, kernel: impl FnOnce() -> R) -> R {
        self.vectorize(kernel)
    }

    #[inline(always)]
    fn splat(self, x: f32) -> __m256 {
        self.avx._mm256_set1_ps(x)
    }

    #[inline(always)]
    fn mul_add(self, a: __m256, b: __m256, c: __m256) -> __m256 {
        self.fma._mm256_fmadd_ps(a, b, c)
    }

    #[inline(always)]
    fn add(self, a: __m256, b: __m256) -> __m256 {
        self.avx._mm256_add_ps(a, b)
    }

    #[inline(always)]
    fn sub(self, a: __m256, b: __m256) -> __m256 {
        self.avx._mm256_sub_ps(a, b)
    }

    #[inline(always)]
    fn mul(self, a: __m256, b: __m256) -> __m256 {
        self.avx._mm256_mul_ps(a, b)
    }

    #[inline(always)]
    fn max(self, a: __m256, b: __m256) -> __m256 {
        self.avx._mm256_or_ps(self.avx._mm256_max_ps(a, b), self.avx._mm256_cmp_ps::<_CMP_UNORD_Q>(a, b))
    }

    #[inline(always)]
    fn select(self, mask: __m256, a: __m256, b: __m256) -> __m256 {
        self.avx._mm256_blendv_ps(b, a, mask)
    }

    #[inline(always)]
    fn evens(self, a: __m256, b: __m256) -> __m256 {
        cast(self.avx2._mm256_permute4x64_pd::<0xd8>(cast(self.avx._mm256_shuffle_ps::<0x88>(a, b))))
    }

    #[inline(always)]
    fn sum(self, vector: __m256) -> f32 {
        let [low, high] = cast(vector);
        let [a, b, c, d]: [f32; 4] = cast(self.sse._mm_add_ps(low, high));
        (a + c) + (b + d)
    }

    #[inline(always)]
    fn load_bf16(self, elements: &[bf16]) -> __m256 {
        cast(self.avx2._mm256_slli_epi32::<16>(self.avx2._mm256_cvtepu16_epi32(read(elements))))
    }

    #[inline(always)]
    #[expect(unsafe_code, reason = "pulp has no safe wrapper for this instruction")]
    fn load_f16(self, elements: &[f16]) -> __m256 {
        // SAFETY: `self` exists only where the processor has F16C.
        unsafe { std::arch::x86_64::_mm256_cvtph_ps(read(elements)) }
    }

    #[inline(always)]
    fn unzip_bf16(self, pairs: __m256) -> [__m256; 2] {
        let (f, high) = (self.avx2, self.avx._mm256_set1_epi32(-0x10000));
        cast([f._mm256_slli_epi32::<16>(cast(pairs)), f._mm256_and_si256(cast(pairs), high)])
    }

    #[inline(always)]
    fn transpose(self, rows: &mut [__m256; MAX_WIDTH]) {
        let f = self.avx;
        for rows in rows[..8].as_chunks_mut::<4>().0 {
            let [a, b, c, d] = *rows;
            let (ab0, ab1) = (f._mm256_unpacklo_ps(a, b), f._mm256_unpackhi_ps(a, b));
            let (cd0, cd1) = (f._mm256_unpacklo_ps(c, d), f._mm256_unpackhi_ps(c, d));
            (rows[0], rows[1]) = (f._mm256_shuffle_ps::<0x44>(ab0, cd0), f._mm256_shuffle_ps::<0xee>(ab0, cd0));
            (rows[2], rows[3]) = (f._mm256_shuffle_ps::<0x44>(ab1, cd1), f._mm256_shuffle_ps::<0xee>(ab1, cd1));
        }
        for i in 0..4 {
            let (a, b) = (rows[i], rows[i + 4]);
            (rows[i], rows[i + 4]) = (f._mm256_permute2f128_ps::<0x20>(a, b), f._mm256_permute2f128_ps::<0x31>(a, b));
        }
    }

    #[inline(always)]
    fn prefetch<const NEAR: bool, E>(self, elements: &[E], bytes: usize) {
        prefetch::<NEAR, E>(self.sse, elements, bytes);
    }
}

#[inline(always)]
fn prefetch<const NEAR: bool, E>(sse: Sse, elements: &[E], bytes: usize) {
    let address = elements.as_ptr().cast::<i8>().wrapping_add(bytes);
    if NEAR { sse._mm_prefetch::<_MM_HINT_T0>(address) } else { sse._mm_prefetch::<_MM_HINT_T1>(address) }
}
