//! The parts that differ between instruction sets, on every set that this processor has, against f64.

use half::{bf16, f16};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::gemm::{Product, Rows};
use super::lanes::Element;
use super::{Cpu, Scratch, math};

pub(super) fn numbers(count: usize, seed: usize) -> Vec<f32> {
    (0..count).map(|index| ((index * 7919 + seed * 104_729) % 1013) as f32 / 506.0 - 1.0).collect()
}

/// Checks one product in each way to compute it, and that nothing is written between the rows of C.
fn check_product<E: Element>([m, n, k]: [usize; 3], transposed: bool, accumulate: bool, narrow: fn(f32) -> E) {
    let (a_stride, b_stride, c_stride) = (k + 1, if transposed { k } else { n } + 3, n + 2);
    let (a, before) = (numbers(m * a_stride, 1), numbers(m * c_stride, 3));
    let b: Vec<E> = numbers(if transposed { n } else { k } * b_stride, 2).into_iter().map(narrow).collect();
    let expected = |index: usize| {
        let (row, column) = (index / c_stride, index % c_stride);
        let b = |at: usize| b[if transposed { column * b_stride + at } else { at * b_stride + column }].widen();
        let dot = || (0..k).map(|at| f64::from(a[row * a_stride + at]) * f64::from(b(at))).sum::<f64>();
        let kept = f64::from(before[index]);
        if column < n { 0.5 * dot() + if accumulate { kept } else { 0.0 } } else { kept }
    };
    let expected: Vec<f64> = (0..before.len()).map(expected).collect();
    let flip = |index: usize| a.get(index % (m + 1) * a_stride + index / (m + 1)).copied().unwrap_or(f32::NAN);
    let (flipped, mut scratch): (Vec<f32>, _) = ((0..k * (m + 1)).map(flip).collect(), Scratch::new());
    for cpu in Cpu::available() {
        let (a, b) = (Rows { elements: &a[..], stride: a_stride }, Rows { elements: &b[..], stride: b_stride });
        let product = Product { m, n, k, a, b, transposed, alpha: 0.5, accumulate, c_stride };
        let (mut cs, Scratch { panel, spare, .. }) = ([0; 3].map(|_| before.clone()), &mut *scratch);
        let from_flipped = Product { a: Rows { elements: &flipped[..], stride: m + 1 }, ..product };
        with_lanes!(cpu, lanes => {
            product.compute(lanes, &mut cs[0], panel);
            product.by_blocks(lanes, false, &mut cs[1], panel, spare);
            from_flipped.by_blocks(lanes, true, &mut cs[2], panel, spare);
        });
        for (way, c) in cs.iter().enumerate() {
            for (index, (&got, wanted)) in c.iter().zip(&expected).enumerate() {
                let close = (f64::from(got) - wanted).abs() <= 1e-6 * (k + 1) as f64;
                assert!(close, "{cpu:?}, way {way}, {m} x {n} x {k}, element {index}: {got} for {wanted}");
            }
        }
    }
}

fn check_each_type(shape: [usize; 3], transposed: bool, accumulate: bool) {
    check_product(shape, transposed, accumulate, |x| x);
    check_product(shape, transposed, accumulate, bf16::from_f32);
    check_product(shape, transposed, accumulate, f16::from_f32);
}

#[test]
fn a_large_term_does_not_swallow_a_long_sum() {
    let ([m, n, k], large) = ([24, 64, 768], 16_777_216.0);
    let (a, b) = (Vec::from_iter((0..m * k).map(|at| if at % k == 0 { large } else { 1.0 })), vec![1f32; n * k]);
    let (a, b, mut scratch) =
        (Rows { elements: &a[..], stride: k }, Rows { elements: &b[..], stride: k }, Scratch::new());
    for cpu in Cpu::available() {
        let (product, mut c) =
            (Product { m, n, k, a, b, transposed: true, alpha: 1.0, accumulate: false, c_stride: n }, vec![0.0; m * n]);
        with_lanes!(cpu, lanes => product.compute(lanes, &mut c, &mut scratch.panel));
        // In one sum, f32 would lose all 767.
        assert!(c.iter().all(|sum| sum - large > 640.0), "{cpu:?} gives {}", c[0]);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 150, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn products_match_at_every_edge(m in 0..32usize, n in 0..140usize, k in 0..80usize, transposed: bool, accumulate: bool) {
        check_each_type([m, n, k], transposed, accumulate);
    }
}

#[test]
fn products_match_across_strips_and_blocks_of_rows() {
    for shape in [[19, 70, 1601], [199, 67, 40], [17, 64, 768], [1, 5, 1000]] {
        check_each_type(shape, true, false);
        check_each_type(shape, false, true);
    }
}

#[test]
fn elementary_functions_are_accurate() {
    for x in (-8700..8870).map(|hundredths| hundredths as f32 / 100.0) {
        let relative = |got: f32, wanted: f64| (f64::from(got) - wanted).abs() / wanted.abs().max(f64::MIN_POSITIVE);
        assert!(relative(math::exp(x), f64::from(x).exp()) < 2.4e-7, "exp({x})");
        assert!(relative(math::tanh(x / 8.0), f64::from(x / 8.0).tanh()) < 6e-7, "tanh({x} / 8)");
        for angle in [x, x * 12_345.0] {
            let (got, wanted) = (math::sin_cos(angle), f64::from(angle).sin_cos());
            let error = (f64::from(got.0) - wanted.0).abs().max((f64::from(got.1) - wanted.1).abs());
            assert!(error < 2e-7, "sin_cos({angle})");
        }
    }
}

#[test]
fn elementary_functions_keep_their_limits() {
    assert_eq!(
        [f32::NEG_INFINITY, -200.0, 0.0, 89.0, f32::INFINITY].map(math::exp),
        [0.0, 0.0, 1.0, f32::INFINITY, f32::INFINITY]
    );
    assert_eq!([f32::NEG_INFINITY, f32::INFINITY].map(math::tanh), [-1.0, 1.0]);
    let nan = f32::NAN;
    assert!([math::exp(nan), math::tanh(nan), math::max(nan, 1.0), math::max(1.0, nan)].iter().all(|x| x.is_nan()));
}
