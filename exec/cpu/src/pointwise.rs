//! Functions of one or two elements.

use shardwright_ir::{Binary, DType, Error, Reduction, Unary};

use super::lanes::{Element, Lanes, with_element};
use super::walk::{Walk, strides};
use super::{View, math, no_kernel};

pub(super) fn unary<L: Lanes>(lanes: L, function: Unary, x: &[f32], out: &mut [f32]) -> Result<(), Error> {
    // A macro, since each closure must be inlined for its loop to vectorise.
    macro_rules! map {
        (|$x:ident| $body:expr) => {
            lanes.enabled(
                #[inline(always)]
                || {
                    for (out, &$x) in out.iter_mut().zip(x) {
                        *out = $body;
                    }
                },
            )
        };
    }
    match function {
        Unary::Neg => map!(|x| -x),
        Unary::Abs => map!(|x| x.abs()),
        Unary::Relu => map!(|x| math::max(x, 0.0)),
        Unary::Silu => map!(|x| x / (1.0 + math::exp(-x))),
        // 0.5 (1 + tanh(u)) is sigmoid(2u), with u = sqrt(2 / pi) (x + 0.044715 x^3).
        Unary::GeluTanh => map!(|x| x * math::sigmoid(1.595_769_2 * (x + 0.044_715 * x * x * x))),
        Unary::Sigmoid => map!(|x| math::sigmoid(x)),
        Unary::Tanh => map!(|x| math::tanh(x)),
        Unary::Exp => map!(|x| math::exp(x)),
        Unary::Sqrt => map!(|x| x.sqrt()),
        Unary::Gelu => map!(|x| 0.5 * x * math::erfc(-x * std::f32::consts::FRAC_1_SQRT_2)),
        Unary::Erf => map!(|x| math::erf(x)),
        Unary::Log => map!(|x| x.ln()),
        Unary::Softplus => map!(|x| math::max(x, 0.0) + math::exp(-x.abs()).ln_1p()),
        Unary::Sin => map!(|x| x.sin()),
        Unary::Cos => map!(|x| x.cos()),
        Unary::Reciprocal => map!(|x| 1.0 / x),
        Unary::Floor => map!(|x| x.floor()),
        Unary::Round => map!(|x| x.round_ties_even()),
        Unary::Sign => map!(|x| if x == 0.0 { 0.0 } else { x.signum() }),
        Unary::Scale(factor) => {
            let factor = factor.get();
            map!(|x| x * factor);
        }
        Unary::Offset(offset) => {
            let offset = offset.get();
            map!(|x| x + offset);
        }
        other => return Err(no_kernel(&other)),
    }
    Ok(())
}

pub(super) fn binary<L: Lanes>(
    lanes: L,
    function: Binary,
    operands: [&View<'_>; 2],
    shape: &[usize],
    out: &mut [f32],
) -> Result<(), Error> {
    match function {
        Binary::Add => zip(lanes, operands, shape, out, |a, b| a + b),
        Binary::Sub => zip(lanes, operands, shape, out, |a, b| a - b),
        Binary::Mul => zip(lanes, operands, shape, out, |a, b| a * b),
        Binary::Div => zip(lanes, operands, shape, out, |a, b| a / b),
        Binary::Max => zip(lanes, operands, shape, out, math::max),
        Binary::Min => zip(lanes, operands, shape, out, math::min),
        Binary::Pow | Binary::Rem | Binary::Mod => zip(lanes, operands, shape, out, |a, b| function.of_floats(a, b)),
        other => return Err(no_kernel(&other)),
    }
    Ok(())
}

pub(super) fn zip<L: Lanes, T>(
    lanes: L,
    [a, b]: [&View<'_>; 2],
    shape: &[usize],
    out: &mut [T],
    f: impl Fn(f32, f32) -> T,
) {
    let walk = Walk::new(shape, [&strides(a.shape, shape.len()), &strides(b.shape, shape.len())]);
    let (a, b, steps): (&[f32], &[f32], _) = (a.elements(), b.elements(), walk.steps);
    lanes.enabled(
        #[inline(always)]
        || {
            for (out, [i, j]) in out.chunks_exact_mut(walk.length).zip(walk) {
                match steps {
                    [0, _] => out.iter_mut().zip(&b[j..]).for_each(|(out, &b)| *out = f(a[i], b)),
                    [_, 0] => out.iter_mut().zip(&a[i..]).for_each(|(out, &a)| *out = f(a, b[j])),
                    _ => out.iter_mut().zip(&a[i..]).zip(&b[j..]).for_each(|((out, &a), &b)| *out = f(a, b)),
                }
            }
        },
    );
}

pub(super) fn combine<L: Lanes>(lanes: L, reduction: Reduction, dtype: DType, term: &[u8], sum: &mut [f32]) {
    with_element!(dtype, E => lanes.enabled(
        #[inline(always)]
        || {
            let pairs = sum.iter_mut().zip(bytemuck::cast_slice::<u8, E>(term));
            match reduction {
                Reduction::Sum => pairs.for_each(|(sum, term)| *sum += term.widen()),
                _ => pairs.for_each(|(sum, term)| *sum = math::apply(reduction, *sum, term.widen())),
            }
        },
    ));
}
