//! The gradients of reductions, softmax and norms.

use shardwright_ir::{Error, Reduction, Shape};

use super::{Backward, MAX_OUTPUTS};
use crate::lanes::Lanes;
use crate::math;
use crate::rowwise::Normalising;
use crate::walk::{Walk, strides};

/// A shape with length 1 in the dims that `flattened` picks.
fn flatten(shape: &[usize], flattened: impl Fn(&usize) -> bool) -> Shape {
    shape.iter().enumerate().map(|(dim, &length)| if flattened(&dim) { 1 } else { length }).collect()
}

pub(super) fn sum(call: &Backward<'_>, mean: bool, dims: &[usize], out: &mut [f32]) {
    let (x, incoming) = (&call.first, call.incoming.elements::<f32>());
    let count = if mean { dims.iter().map(|&dim| x.whole(dim)).product::<usize>() as f32 } else { 1.0 };
    let walk = Walk::new(x.shape, [&strides(&flatten(x.shape, |dim| dims.contains(dim)), x.shape.len())]);
    let [step] = walk.steps;
    for (out, [from]) in out.chunks_exact_mut(walk.length).zip(walk) {
        match step {
            0 => out.fill(incoming[from] / count),
            _ => out.iter_mut().zip(&incoming[from..]).for_each(|(out, incoming)| *out = incoming / count),
        }
    }
}

/// The elements that equal the largest, or the smallest, share its gradient evenly, as in PyTorch's `amax`.
pub(super) fn extreme(call: &Backward<'_>, dims: &[usize], out: &mut [f32]) -> Result<(), Error> {
    let (x, shape) = (call.tensor(0)?.elements::<f32>(), call.first.shape);
    let strides = strides(shape, shape.len());
    let offsets = |shape: &[usize]| {
        let walk = Walk::new(shape, [&strides]);
        let (length, [step]) = (walk.length, walk.steps);
        walk.flat_map(move |[first]| (0..length).map(move |at| first + at * step))
    };
    let (kept, reduced) = (flatten(shape, |dim| dims.contains(dim)), flatten(shape, |dim| !dims.contains(dim)));
    let results = call.result()?.elements::<f32>().iter().zip(call.incoming.elements::<f32>());
    for (first, (&extreme, incoming)) in offsets(&kept).zip(results) {
        // A NaN wins the reduction, and equals nothing.
        let wins = |at: usize| x[first + at] == extreme || x[first + at].is_nan();
        let share = incoming / offsets(&reduced).filter(|&at| wins(at)).count() as f32;
        offsets(&reduced).for_each(|at| out[first + at] = if wins(at) { share } else { 0.0 });
    }
    Ok(())
}

pub(super) fn softmax<L: Lanes>(lanes: L, call: &Backward<'_>, dim: usize, out: &mut [f32]) -> Result<(), Error> {
    let inner = call.first.shape[dim + 1..].iter().product::<usize>();
    let (block, y) = (call.first.shape[dim] * inner, call.result()?.elements::<f32>());
    let blocks = y.chunks_exact(block).zip(call.incoming.elements::<f32>().chunks_exact(block));
    lanes.enabled(
        #[inline(always)]
        || {
            for ((y, incoming), out) in blocks.zip(out.chunks_exact_mut(block)) {
                out.iter_mut().zip(y).zip(incoming).for_each(|((out, y), incoming)| *out = y * incoming);
                if inner == 1 {
                    let mean = math::fold(Reduction::Sum, out, |term| term);
                    out.iter_mut().zip(y).for_each(|(out, y)| *out -= y * mean);
                    continue;
                }
                for first in 0..inner {
                    let column = || (first..block).step_by(inner);
                    let mean = column().map(|at| out[at]).sum::<f32>();
                    column().for_each(|at| out[at] -= y[at] * mean);
                }
            }
        },
    );
    Ok(())
}

/// The gradients start at zero, and those that are not wanted are empty.
pub(super) fn norm<L: Lanes>(
    lanes: L,
    call: &Backward<'_>,
    [dx, dweight, dbias, ..]: [&mut [f32]; MAX_OUTPUTS],
) -> Result<(), Error> {
    let Normalising { centred, epsilon, added } = Normalising::of(call.op)?;
    let (x, weight): (&[f32], &[f32]) = (call.tensor(0)?.elements(), call.tensor(1)?.elements());
    let (width, count) = (weight.len(), weight.len() as f32);
    let rows = x.chunks_exact(width).zip(call.incoming.elements::<f32>().chunks_exact(width));
    let mut outs = dx.chunks_exact_mut(width);
    lanes.enabled(
        #[inline(always)]
        || {
            for (x, incoming) in rows {
                let mean = if centred { math::fold(Reduction::Sum, x, |x| x) / count } else { 0.0 };
                let scale = 1.0 / (math::fold(Reduction::Sum, x, |x| (x - mean) * (x - mean)) / count + epsilon).sqrt();
                for ((out, x), incoming) in dweight.iter_mut().zip(x).zip(incoming) {
                    *out += incoming * (x - mean) * scale;
                }
                dbias.iter_mut().zip(incoming).for_each(|(out, incoming)| *out += incoming);
                let Some(out) = outs.next() else { continue };
                // The normalised row's gradient, less its parts along that row and, if centred, along the ones.
                for (((out, x), incoming), weight) in out.iter_mut().zip(x).zip(incoming).zip(weight) {
                    *out = incoming * (weight + added) * (x - mean) * scale;
                }
                let along = math::fold(Reduction::Sum, out, |term| term) / count * scale;
                out.iter_mut()
                    .zip(incoming)
                    .zip(weight)
                    .for_each(|((out, incoming), weight)| *out = incoming * (weight + added));
                let level = if centred { math::fold(Reduction::Sum, out, |term| term) / count } else { 0.0 };
                out.iter_mut().zip(x).for_each(|(out, x)| *out = scale * (*out - level - (x - mean) * along));
            }
        },
    );
    Ok(())
}
