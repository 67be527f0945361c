//! Kernels that need a whole row at once: reductions, softmax, norms and rotary embedding.

use shardwright_ir::{Error, Op, Reduction, RotaryPart, Scalar, Shape};

use super::lanes::Lanes;
use super::walk::{Walk, strides};
use super::{Call, View, math, no_kernel};

pub(super) fn reduce<L: Lanes>(
    lanes: L,
    reduction: Reduction,
    mean: bool,
    x: &View<'_>,
    dims: &[usize],
    out: &mut [f32],
) {
    let kept: Shape = x.shape.iter().enumerate().map(|(dim, &n)| if dims.contains(&dim) { 1 } else { n }).collect();
    let walk = Walk::new(x.shape, [&strides(x.shape, kept.len()), &strides(&kept, kept.len())]);
    let (elements, length, along_a_kept_dim): (&[f32], _, _) = (x.elements(), walk.length, walk.steps[1] != 0);
    out.fill(math::identity(reduction));
    lanes.enabled(
        #[inline(always)]
        || {
            for [from, to] in walk {
                let row = &elements[from..][..length];
                if along_a_kept_dim {
                    out[to..].iter_mut().zip(row).for_each(|(out, &x)| *out = math::apply(reduction, *out, x));
                } else {
                    out[to] = math::apply(reduction, out[to], math::fold(reduction, row, |x| x));
                }
            }
        },
    );
    if mean {
        // Each rank divides by the count of the whole, so that uneven and empty shards' terms add up to the mean.
        let count = dims.iter().map(|&dim| x.whole(dim)).product::<usize>() as f32;
        out.iter_mut().for_each(|out| *out /= count);
    }
}

pub(super) fn softmax<L: Lanes>(lanes: L, x: &View<'_>, dim: usize, out: &mut [f32]) {
    let (length, inner) = (x.shape[dim], x.shape[dim + 1..].iter().product::<usize>());
    let blocks = x.elements::<f32>().chunks_exact(length * inner).zip(out.chunks_exact_mut(length * inner));
    lanes.enabled(
        #[inline(always)]
        || {
            for (x, out) in blocks {
                if inner == 1 {
                    let largest = math::fold(Reduction::Max, x, |x| x);
                    for (out, x) in out.iter_mut().zip(x) {
                        *out = math::exp(x - largest);
                    }
                    let scale = 1.0 / math::fold(Reduction::Sum, out, |x| x);
                    out.iter_mut().for_each(|out| *out *= scale);
                    continue;
                }
                for first in 0..inner {
                    let column = || (first..x.len()).step_by(inner);
                    let largest = column().fold(f32::NEG_INFINITY, |largest, at| math::max(largest, x[at]));
                    column().for_each(|at| out[at] = math::exp(x[at] - largest));
                    let scale = 1.0 / column().map(|at| out[at]).sum::<f32>();
                    column().for_each(|at| out[at] *= scale);
                }
            }
        },
    );
}

/// The attributes of a norm.
pub(super) struct Normalising {
    pub(super) centred: bool,
    pub(super) epsilon: f32,
    /// What is added to each weight.
    pub(super) added: f32,
}

impl Normalising {
    pub(super) fn of(op: &Op) -> Result<Self, Error> {
        let &Op::Norm { centred, epsilon, adds_one, .. } = op else { return Err(no_kernel(op)) };
        Ok(Self { centred, epsilon: epsilon.get(), added: f32::from(adds_one) })
    }
}

pub(super) fn norm<L: Lanes>(
    lanes: L,
    call: &Call<'_>,
    Normalising { centred, epsilon, added }: Normalising,
    out: &mut [f32],
) {
    let (x, weight): (&[f32], &[f32]) = ((call.operand)(0).elements(), (call.operand)(1).elements());
    let bias: &[f32] = call.optional(2).map_or(&[], |bias| bias.elements());
    let width = weight.len();
    lanes.enabled(
        #[inline(always)]
        || {
            for (x, out) in x.chunks_exact(width).zip(out.chunks_exact_mut(width)) {
                let mean = if centred { math::fold(Reduction::Sum, x, |x| x) / width as f32 } else { 0.0 };
                let variance = math::fold(Reduction::Sum, x, |x| (x - mean) * (x - mean)) / width as f32;
                let scale = 1.0 / (variance + epsilon).sqrt();
                for ((out, x), weight) in out.iter_mut().zip(x).zip(weight) {
                    *out = (x - mean) * scale * (weight + added);
                }
                out.iter_mut().zip(bias).for_each(|(out, bias)| *out += bias);
            }
        },
    );
}

/// The angles are computed here, not read from a table: a table that every layer read would tie the layers together
/// in the search, and cost memory that grows with the context. A negative scale for the sines turns the other way.
pub(super) fn rotary<L: Lanes>(
    lanes: L,
    x: &View<'_>,
    positions: &[i32],
    frequencies: &[Scalar],
    part: RotaryPart,
    [sine_scale, cosine_scale]: [f32; 2],
    out: &mut [f32],
) {
    const BLOCK: usize = 64;
    let (half, token) = (frequencies.len(), x.shape[2] * x.shape[3]);
    let width = x.shape[3];
    if width > 2 * half {
        out.copy_from_slice(x.elements());
    }
    let tokens = x.elements::<f32>().chunks_exact(token).zip(out.chunks_exact_mut(token)).zip(positions);
    lanes.enabled(
        #[inline(always)]
        || {
            let (mut sines, mut cosines) = ([0.0; BLOCK], [0.0; BLOCK]);
            for ((x, out), &position) in tokens {
                for (block, frequencies) in frequencies.chunks(BLOCK).enumerate() {
                    let (first, count) = (block * BLOCK, frequencies.len());
                    for ((sin, cos), frequency) in sines.iter_mut().zip(&mut cosines).zip(frequencies) {
                        let turn = math::sin_cos(position as f32 * frequency.get());
                        (*sin, *cos) = (turn.0 * sine_scale, turn.1 * cosine_scale);
                    }
                    for (x, out) in x.chunks_exact(width).zip(out.chunks_exact_mut(width)) {
                        let x = &x[part.start..];
                        let out = &mut out[part.start..];
                        if part.is_interleaved {
                            let pairs = x[2 * first..].as_chunks().0.iter().zip(out[2 * first..].as_chunks_mut().0);
                            for (([a, b], out), (sin, cos)) in pairs.zip(sines[..count].iter().zip(&cosines)) {
                                *out = [a * cos - b * sin, b * cos + a * sin];
                            }
                            continue;
                        }
                        let (a, b) = (&x[first..][..count], &x[half + first..][..count]);
                        let (out_a, out_b) = out.split_at_mut(half);
                        let (out_a, out_b) = (&mut out_a[first..][..count], &mut out_b[first..][..count]);
                        for i in 0..count {
                            out_a[i] = a[i] * cosines[i] - b[i] * sines[i];
                            out_b[i] = b[i] * cosines[i] + a[i] * sines[i];
                        }
                    }
                }
            }
        },
    );
}
