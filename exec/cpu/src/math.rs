//! Elementary functions and folds without branches or calls, so that loops over them vectorise.

use std::f64::consts::{FRAC_2_PI, FRAC_PI_2};

use shardwright_ir::Reduction;

/// `e^x`, within two units in the last place. Results below the normal range become 0.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
    const ROUND: f32 = 12_582_912.0;
    let clamped = x.clamp(-87.3, 89.0);
    let shifted = clamped * std::f32::consts::LOG2_E + ROUND;
    let n = shifted - ROUND;
    // ln 2 in two parts, the first so short that its product with n is exact.
    let r = (clamped - n * 0.693_359_4) + n * 2.121_944_4e-4;
    let tail = [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let series = polynomial(r, tail);
    // 2^n as two factors, since 2^128 alone is not finite.
    let n = shifted.to_bits().wrapping_sub(ROUND.to_bits()) as i32;
    let power = |n: i32| f32::from_bits((n.wrapping_add(127) as u32) << 23);
    if x < -87.3 { 0.0 } else { series * power(n >> 1) * power(n.wrapping_sub(n >> 1)) }
}

#[inline(always)]
pub(super) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub(super) fn tanh(x: f32) -> f32 {
    // Near 0 the closed form cancels, and the series takes over.
    let series =
        x * polynomial(x * x, [-1382.0 / 155_925.0, 62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0]);
    if x.abs() < 0.35 { series } else { (1.0 - 2.0 / (exp(2.0 * x.abs()) + 1.0)).copysign(x) }
}

/// `1 - erf(x)`, to about six digits even where it is tiny, from a Chebyshev fit of its logarithm.
#[inline(always)]
pub(super) fn erfc(x: f32) -> f32 {
    const FIT: [f32; 10] = [
        0.170_872_77,
        -0.822_152_23,
        1.488_515_9,
        -1.135_204,
        0.278_868_07,
        -0.186_288_06,
        0.096_784_18,
        0.374_091_96,
        1.000_023_7,
        -1.265_512_2,
    ];
    let t = 1.0 / (1.0 + 0.5 * x.abs());
    let tail = t * exp(polynomial(t, FIT) - x * x);
    if x < 0.0 { 2.0 - tail } else { tail }
}

#[inline(always)]
pub(super) fn erf(x: f32) -> f32 {
    // Near 0 the difference cancels, and the series takes over.
    let series = polynomial(x * x, [-1.0 / 1320.0, 1.0 / 216.0, -1.0 / 42.0, 0.1, -1.0 / 3.0, 1.0]);
    if x.abs() < 0.5 { std::f32::consts::FRAC_2_SQRT_PI * x * series } else { (1.0 - erfc(x.abs())).copysign(x) }
}

/// The sine and cosine. The angle is reduced in f64, which keeps positions in the millions accurate.
#[inline(always)]
pub(super) fn sin_cos(angle: f32) -> (f32, f32) {
    const ROUND: f64 = 6_755_399_441_055_744.0;
    let shifted = f64::from(angle) * FRAC_2_PI + ROUND;
    let (quarter, r) = (shifted.to_bits() as u32, (f64::from(angle) - (shifted - ROUND) * FRAC_PI_2) as f32);
    let sin = r * polynomial(r * r, [1.0 / 362_880.0, -1.0 / 5040.0, 1.0 / 120.0, -1.0 / 6.0, 1.0]);
    let cos = polynomial(r * r, [-1.0 / 3_628_800.0, 1.0 / 40320.0, -1.0 / 720.0, 1.0 / 24.0, -0.5, 1.0]);
    let (sin, cos) = if quarter & 1 == 0 { (sin, cos) } else { (cos, -sin) };
    if quarter & 2 == 0 { (sin, cos) } else { (-sin, -cos) }
}

/// Horner's rule, with the highest power first.
#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[0];
    for coefficient in &coefficients[1..] {
        sum = sum * x + coefficient;
    }
    sum
}

/// The larger, or NaN if either is, as in PyTorch.
#[inline(always)]
pub(super) fn max(a: f32, b: f32) -> f32 {
    if a > b || a.is_nan() { a } else { b }
}

#[inline(always)]
pub(super) fn min(a: f32, b: f32) -> f32 {
    if a < b || a.is_nan() { a } else { b }
}

/// What a reduction of no terms gives.
pub(super) fn identity(reduction: Reduction) -> f32 {
    match reduction {
        Reduction::Max => f32::NEG_INFINITY,
        Reduction::Min => f32::INFINITY,
        _ => 0.0,
    }
}

#[inline(always)]
pub(super) fn apply(reduction: Reduction, a: f32, b: f32) -> f32 {
    match reduction {
        Reduction::Max => max(a, b),
        Reduction::Min => min(a, b),
        _ => a + b,
    }
}

/// Reduces `term(x)` over a row in sixteen strands, which also keeps a long sum's rounding small.
#[inline(always)]
pub(super) fn fold(reduction: Reduction, row: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let mut strands = [identity(reduction); 16];
    let (chunks, rest) = row.as_chunks::<16>();
    for chunk in chunks {
        for (strand, &x) in strands.iter_mut().zip(chunk) {
            *strand = apply(reduction, *strand, term(x));
        }
    }
    for half in [8, 4, 2, 1] {
        for strand in 0..half {
            strands[strand] = apply(reduction, strands[strand], strands[strand + half]);
        }
    }
    rest.iter().fold(strands[0], |all, &x| apply(reduction, all, term(x)))
}
