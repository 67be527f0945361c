//! Every method on every instruction set that this processor has, against the definitions in f64.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::Room;
use super::conv::Conv;
use super::pool::{self, Fold};
use super::window::{Axis, Geometry};
use crate::tests::numbers;
use crate::{Cpu, with_lanes};

fn axis(input: usize, [kernel, stride, dilation]: [usize; 3], pads: [usize; 2], ceil: bool) -> Axis {
    let span = (kernel - 1) * dilation + 1;
    let input = input.max(span.saturating_sub(pads[0] + pads[1]));
    let output = (input + pads[0] + pads[1] - span + if ceil { stride - 1 } else { 0 }) / stride + 1;
    Axis { input, output, kernel, stride, dilation, pads }
}

fn flat([height, width]: [usize; 2], steps: [usize; 3], pad: usize) -> Geometry {
    Geometry([Axis::plain(1), axis(height, steps, [pad; 2], false), axis(width, steps, [pad; 2], false)])
}

fn geometries(ceil: bool) -> impl Strategy<Value = Geometry> {
    let along = |most: usize| {
        (1..most, 1..4usize, 1..4usize, 1..3usize, [0..3usize, 0..3usize]).prop_map(
            move |(input, kernel, stride, dilation, pads)| axis(input, [kernel, stride, dilation], pads, ceil),
        )
    };
    ([along(4), along(7), along(45)], 0..3usize).prop_map(|(mut axes, missing)| {
        axes[..missing].fill(Axis::plain(1));
        Geometry(axes)
    })
}

/// The taps of the window of an output that do not overhang the padding, each with its place if it is in the input.
fn window(geometry: &Geometry, output: usize) -> Vec<(usize, Option<usize>)> {
    let (mut taps, mut minor) = (vec![(0, Some(0))], geometry.output());
    for axis in geometry.0 {
        minor /= axis.output;
        let place = |tap: usize| output / minor % axis.output * axis.stride + tap * axis.dilation;
        let along = (0..axis.kernel).filter(|&tap| place(tap) < axis.pads[0] + axis.input + axis.pads[1]);
        let extend = |&(outer, at): &(usize, Option<usize>)| {
            along.clone().map(move |tap| {
                let inner = place(tap).checked_sub(axis.pads[0]).filter(|&inner| inner < axis.input);
                (outer * axis.kernel + tap, at.zip(inner).map(|(at, inner)| at * axis.input + inner))
            })
        };
        taps = taps.iter().flat_map(extend).collect();
    }
    taps
}

/// Runs a kernel over a result and a room that are full of NaN, so that nothing stale goes unseen.
fn check(case: &str, expected: &[f64], tolerance: f64, kernel: impl Fn(Cpu, &mut [f32], &mut [f32])) {
    let mut room = Room::new();
    for cpu in Cpu::available() {
        let mut out = vec![f32::NAN; expected.len()];
        room.aligned().fill(f32::NAN);
        kernel(cpu, &mut out, room.aligned());
        for (index, (got, &wanted)) in out.into_iter().map(f64::from).zip(expected).enumerate() {
            let close = got == wanted || (got - wanted).abs() <= tolerance || got.is_nan() && wanted.is_nan();
            assert!(close, "{cpu:?}, {case}, element {index}: {got} for {wanted}");
        }
    }
}

fn check_conv(geometry: Geometry, sizes @ [images, groups, inputs, outputs]: [usize; 4], biased: bool) {
    let (taps, plane, channels) = (geometry.taps(), geometry.output(), groups * outputs);
    let x = numbers(images * groups * inputs * geometry.input(), 1);
    let (weight, bias) = (numbers(channels * inputs * taps, 2), numbers(channels, 3));
    let windows: Vec<_> = (0..plane).map(|output| window(&geometry, output)).collect();
    let expected = |index: usize| {
        let (image, channel) = (index / plane / channels, index / plane % channels);
        let mut sum = if biased { f64::from(bias[channel]) } else { 0.0 };
        for input in 0..inputs {
            let x = &x[((image * groups + channel / outputs) * inputs + input) * geometry.input()..];
            for &(tap, at) in &windows[index % plane] {
                sum +=
                    at.map_or(0.0, |at| f64::from(x[at]) * f64::from(weight[(channel * inputs + input) * taps + tap]));
            }
        }
        sum
    };
    let expected: Vec<_> = (0..images * channels * plane).map(expected).collect();
    let conv =
        Conv { geometry, images, groups, inputs, outputs, x: &x, weight: &weight, bias: biased.then_some(&bias) };
    check(&format!("{geometry:?}, {sizes:?}"), &expected, 1e-6 * (inputs * taps + 1) as f64, |cpu, out, room| {
        with_lanes!(cpu, lanes => conv.compute(lanes, out, room));
    });
}

fn check_pool(geometry: Geometry, planes: usize) {
    let mut x = numbers(planes * geometry.input(), 1);
    x[geometry.input() / 2] = f32::NAN;
    for fold in [Fold::Max, Fold::Mean { padded: false }, Fold::Mean { padded: true }] {
        let expected = |index: usize| {
            let (x, taps) =
                (&x[index / geometry.output() * geometry.input()..], window(&geometry, index % geometry.output()));
            let values: Vec<_> = taps.iter().filter_map(|&(_, at)| Some(f64::from(x[at?]))).collect();
            match fold {
                Fold::Max if values.iter().any(|value| value.is_nan()) => f64::NAN,
                Fold::Max => values.into_iter().fold(f64::NEG_INFINITY, f64::max),
                Fold::Mean { padded } => {
                    values.iter().sum::<f64>() / if padded { taps.len() } else { values.len() }.max(1) as f64
                }
            }
        };
        let expected: Vec<_> = (0..planes * geometry.output()).map(expected).collect();
        check(&format!("{fold:?}, {geometry:?}, {planes} planes"), &expected, 1e-6, |cpu, out, room| {
            with_lanes!(cpu, lanes => pool::run(lanes, fold, &geometry, &x, out, room));
        });
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 120, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn convolutions_match(geometry in geometries(false), sizes in [1..4usize, 1..3usize, 0..4usize, 1..15usize], biased: bool) {
        check_conv(geometry, sizes, biased);
    }

    #[test]
    fn depthwise_convolutions_match(geometry in geometries(false), groups in 1..20usize, outputs in 1..3usize, biased: bool) {
        check_conv(geometry, [2, groups, 1, outputs], biased);
    }

    #[test]
    fn winograd_convolutions_match(
        [height, width] in [3..11usize, 3..11usize],
        pads in [[0..3usize, 0..3usize], [0..3usize, 0..3usize]],
        sizes in [1..3usize, 1..3usize, 16..21usize, 16..36usize],
        biased: bool,
    ) {
        let [y, x] = [(height, pads[0]), (width, pads[1])].map(|(input, pads)| axis(input, [3, 1, 1], pads, false));
        check_conv(Geometry([Axis::plain(1), y, x]), sizes, biased);
    }

    #[test]
    fn poolings_match(geometry in prop_oneof![geometries(false), geometries(true)], planes in 1..20usize) {
        check_pool(geometry, planes);
    }
}

#[test]
fn convolutions_match_across_blocks() {
    // Winograd: blocks of channels, of rows of tiles, and of the tiles in one row.
    check_conv(flat([7, 7], [3, 1, 1], 1), [1, 1, 261, 17], true);
    check_conv(flat([14, 14], [3, 1, 1], 1), [5, 1, 16, 16], true);
    check_conv(flat([5, 270], [3, 1, 1], 1), [1, 1, 16, 16], false);
    // Products: blocks of windows, and of rows that end inside a channel or hold less than one.
    check_conv(flat([70, 70], [7, 2, 1], 3), [2, 1, 3, 8], true);
    check_conv(flat([7, 7], [1, 1, 1], 0), [5, 2, 401, 7], true);
    check_conv(flat([14, 14], [3, 2, 1], 1), [6, 1, 91, 13], true);
    check_conv(flat([30, 30], [23, 3, 1], 2), [1, 1, 2, 5], false);
    // Depthwise: blocks of rows and of columns, and a window larger than a region.
    check_conv(flat([70, 70], [3, 2, 1], 1), [1, 9, 1, 1], true);
    check_conv(flat([4, 1500], [3, 1, 1], 1), [1, 5, 1, 1], true);
    check_conv(flat([64, 64], [3, 1, 30], 0), [1, 5, 1, 1], true);
}

#[test]
fn poolings_match_across_blocks() {
    check_pool(flat([70, 70], [3, 2, 1], 1), 9);
    check_pool(flat([4, 1500], [3, 1, 1], 1), 3);
    check_pool(flat([50, 50], [50, 1, 1], 1), 3);
}
