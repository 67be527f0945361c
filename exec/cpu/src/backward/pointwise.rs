//! The gradients of functions of one or two elements. Where a function has a corner, they are PyTorch's.

use shardwright_ir::{Binary, Error, Reduction, Unary};

use super::Backward;
use crate::lanes::Lanes;
use crate::walk::{Walk, strides};
use crate::{math, no_kernel};

pub(super) fn unary<L: Lanes>(lanes: L, call: &Backward<'_>, function: Unary, out: &mut [f32]) -> Result<(), Error> {
    // A macro, since each closure must be inlined for its loop to vectorise.
    macro_rules! map {
        (|$dy:ident, $x:ident| $body:expr) => {{
            let (incoming, x): (&[f32], &[f32]) = (call.incoming.elements(), call.tensor(0)?.elements());
            lanes.enabled(
                #[inline(always)]
                || {
                    for ((out, &$dy), &$x) in out.iter_mut().zip(incoming).zip(x) {
                        *out = $body;
                    }
                },
            )
        }};
    }
    match function {
        Unary::Neg => scaled(lanes, call, -1.0, out),
        Unary::Scale(factor) => scaled(lanes, call, factor.get(), out),
        Unary::Abs => map!(|dy, x| if x == 0.0 { 0.0 } else { dy * 1f32.copysign(x) }),
        Unary::Relu => map!(|dy, x| if x <= 0.0 { 0.0 } else { dy }),
        Unary::Silu => map!(|dy, x| dy * gated(x, x, 1.0)),
        Unary::GeluTanh => map!(|dy, x| {
            dy * gated(x, 1.595_769_2 * (x + 0.044_715 * x * x * x), 1.595_769_2 * (1.0 + 3.0 * 0.044_715 * x * x))
        }),
        Unary::Sigmoid => map!(|dy, x| dy * sigmoid_slope(x)),
        Unary::Tanh => map!(|dy, x| dy * 4.0 * sigmoid_slope(2.0 * x)),
        Unary::Exp => map!(|dy, x| dy * math::exp(x)),
        Unary::Sqrt => map!(|dy, x| dy / (2.0 * x.sqrt())),
        other => return Err(no_kernel(&other)),
    }
    Ok(())
}

/// `sigmoid(x) (1 - sigmoid(x))`, in a form that does not cancel in either tail.
#[inline(always)]
fn sigmoid_slope(x: f32) -> f32 {
    let small = math::exp(-x.abs());
    small / ((1.0 + small) * (1.0 + small))
}

/// The slope of `x * sigmoid(u)`, given `u` and its own slope.
#[inline(always)]
fn gated(x: f32, u: f32, slope: f32) -> f32 {
    let gate = math::sigmoid(u);
    gate + gate * (1.0 - gate) * x * slope
}

pub(super) fn binary<L: Lanes>(lanes: L, call: &Backward<'_>, function: Binary, out: &mut [f32]) -> Result<(), Error> {
    // Of two equal sides, each gets half.
    let share = |dy: f32, loses: bool, ties: bool| {
        if loses {
            0.0
        } else if ties {
            0.5 * dy
        } else {
            dy
        }
    };
    match (function, call.wanted[0]) {
        (Binary::Sub, 1) => scaled(lanes, call, -1.0, out),
        (Binary::Add | Binary::Sub, _) => scaled(lanes, call, 1.0, out),
        (Binary::Mul, _) => unbroadcast(lanes, call, out, |dy, _, other| dy * other),
        (Binary::Div, 0) => unbroadcast(lanes, call, out, |dy, _, other| dy / other),
        (Binary::Div, _) => unbroadcast(lanes, call, out, |dy, own, other| -dy * (other / own / own)),
        (Binary::Max, _) => unbroadcast(lanes, call, out, |dy, own, other| share(dy, own < other, own == other)),
        (Binary::Min, _) => unbroadcast(lanes, call, out, |dy, own, other| share(dy, own > other, own == other)),
        (other, _) => return Err(no_kernel(&other)),
    }
    Ok(())
}

/// The gradient of an operand that is multiplied by a constant, and perhaps broadcast.
pub(super) fn scaled<L: Lanes>(lanes: L, call: &Backward<'_>, factor: f32, out: &mut [f32]) {
    unbroadcast(lanes, call, out, move |dy, _, _| dy * factor);
}

/// Sums `term(dy, own, other)` over all the places that each element of the operand is broadcast to. A side that was
/// not saved is one that `term` does not read.
fn unbroadcast<L: Lanes>(lanes: L, call: &Backward<'_>, out: &mut [f32], term: impl Fn(f32, f32, f32) -> f32) {
    const BLOCK: usize = 256;
    let (shape, operand) = (call.incoming.shape, call.wanted[0]);
    let [own, other] = [operand, operand ^ 1].map(|side| (call.saved)(side).unwrap_or(call.incoming));
    let all = [own.shape, other.shape, call.first.shape].map(|own| strides(own, shape.len()));
    let walk = Walk::new(shape, [&all[0], &all[1], &all[2]]);
    let (incoming, own, other): (&[f32], &[f32], &[f32]) = (call.incoming.elements(), own.elements(), other.elements());
    let (length, steps) = (walk.length, walk.steps);
    lanes.enabled(
        #[inline(always)]
        || {
            if [own.len(), other.len(), out.len()] == [incoming.len(); 3] {
                for (((out, &dy), &own), &other) in out.iter_mut().zip(incoming).zip(own).zip(other) {
                    *out = term(dy, own, other);
                }
                return;
            }
            out.fill(0.0);
            let [mut terms, mut own_room, mut other_room] = [[0.0; BLOCK]; 3];
            for (incoming, [i, j, to]) in incoming.chunks_exact(length).zip(walk) {
                for (block, incoming) in incoming.chunks(BLOCK).enumerate() {
                    let (at, terms) = (block * BLOCK, &mut terms[..incoming.len()]);
                    let own = spread(&own[i + at * steps[0]..], steps[0], &mut own_room[..terms.len()]);
                    let other = spread(&other[j + at * steps[1]..], steps[1], &mut other_room[..terms.len()]);
                    for (((out, &dy), &own), &other) in terms.iter_mut().zip(incoming).zip(own).zip(other) {
                        *out = term(dy, own, other);
                    }
                    match steps[2] {
                        0 => out[to] += math::fold(Reduction::Sum, terms, |term| term),
                        _ => out[to + at..].iter_mut().zip(&*terms).for_each(|(out, term)| *out += term),
                    }
                }
            }
        },
    );
}

/// The elements along a row: as they lie, or the first repeated if the row does not step through them.
#[inline(always)]
fn spread<'a>(elements: &'a [f32], step: usize, room: &'a mut [f32]) -> &'a [f32] {
    if step != 0 {
        return elements;
    }
    room.fill(elements[0]);
    room
}
