//! What happens to gradients once they are computed: sums, their norm, and the optimizers. Memory sets the pace of all
//! of them, so each passes over its tensors once.

use shardwright_ir::{DType, Error, Optimizer, Reduction};

use super::lanes::Lanes;
use super::{View, floats, math, no_kernel, pointwise};

/// Elements taken at a time, so that what is widened stays in the first-level cache.
const BLOCK: usize = 1024;

/// The elements of a block as f32: where they lie, or widened into `room`.
#[inline(always)]
fn wide<'a>(x: &View<'a>, block: usize, room: &'a mut [f32; BLOCK]) -> &'a [f32] {
    let bytes = bytes_of(x, block);
    if x.dtype == DType::F32 {
        return bytemuck::cast_slice(bytes);
    }
    let room = &mut room[..bytes.len() / x.dtype.bytes()];
    x.dtype.widen(bytes, room);
    room
}

#[inline(always)]
fn bytes_of<'a>(x: &View<'a>, block: usize) -> &'a [u8] {
    let size = BLOCK * x.dtype.bytes();
    &x.bytes[block * size..x.bytes.len().min((block + 1) * size)]
}

pub(super) fn sum<L: Lanes>(lanes: L, terms: &[View<'_>], adds: bool, dtype: DType, out: &mut [u8]) {
    let mut room = [0.0; BLOCK];
    for (block, out) in out.chunks_mut(BLOCK * dtype.bytes()).enumerate() {
        let add_up = |sum: &mut [f32]| {
            for (index, term) in terms.iter().enumerate() {
                match index {
                    0 if !adds => term.dtype.widen(bytes_of(term, block), sum),
                    _ => pointwise::combine(lanes, Reduction::Sum, term.dtype, bytes_of(term, block), sum),
                }
            }
        };
        if dtype == DType::F32 {
            add_up(floats(out));
            continue;
        }
        let sum = &mut room[..out.len() / dtype.bytes()];
        if adds {
            dtype.widen(out, sum);
        }
        add_up(sum);
        dtype.narrow(sum, out);
    }
}

pub(super) fn squares<L: Lanes>(lanes: L, x: &View<'_>) -> f64 {
    lanes.enabled(
        #[inline(always)]
        || {
            let (mut room, mut sum) = ([0.0; BLOCK], 0.0);
            for block in 0..x.bytes.len().div_ceil(BLOCK * x.dtype.bytes()) {
                sum += f64::from(math::fold(Reduction::Sum, wide(x, block, &mut room), |x| x * x));
            }
            sum
        },
    )
}

/// The numbers of one step's update, which are the same for every weight.
#[derive(Clone, Copy, Debug)]
pub struct Rule {
    /// The size of the step.
    pub learning_rate: f32,
    /// AdamW's decay rates for its two moments.
    pub betas: [f32; 2],
    /// What AdamW adds to its denominator.
    pub epsilon: f32,
    /// The share of each weight that the step takes away, per unit of learning rate.
    pub weight_decay: f32,
    /// The largest norm of all gradients together.
    pub clip: Option<f32>,
    /// What the loss was multiplied by.
    pub loss_scale: f32,
    /// What Adam multiplies the mean and the root mean square by, since they started at zero.
    pub corrections: [f32; 2],
}

impl Rule {
    /// The gradients' norm without the loss scale. Unless it is finite, the update is skipped.
    pub fn norm(&self, squares: f32) -> f32 {
        squares.sqrt() / self.loss_scale
    }
}

/// The update of one rank's shard of one weight.
pub struct Update<'a> {
    /// The optimizer.
    pub optimizer: Optimizer,
    /// The step's numbers.
    pub rule: Rule,
    /// The gradient, with the loss scale still in it.
    pub gradient: View<'a>,
    /// The sum of the squares of all gradients.
    pub squares: f32,
    /// The weight, or its f32 master.
    pub weight: &'a mut [f32],
    /// Those that the optimizer does not keep are empty.
    pub moments: [&'a mut [f32]; 2],
    /// Where the weight goes afterwards, rounded.
    pub copy: Option<(DType, &'a mut [u8])>,
}

impl Update<'_> {
    pub(super) fn run<L: Lanes>(self, lanes: L) -> Result<(), Error> {
        let Self { optimizer, rule, gradient, squares, weight, moments: [means, mean_squares], mut copy } = self;
        let Rule { learning_rate, betas, epsilon, weight_decay, clip, .. } = rule;
        let norm = rule.norm(squares);
        let factor = clip.map_or(1.0, |clip| (clip / (norm + 1e-6)).min(1.0)) / rule.loss_scale;
        let (kept, stride) = (1.0 - learning_rate * weight_decay, learning_rate * rule.corrections[0]);
        let (mut room, correction) = ([0.0; BLOCK], rule.corrections[1]);
        for (block, weight) in weight.chunks_mut(BLOCK).enumerate() {
            let (gradient, range) = (wide(&gradient, block, &mut room), block * BLOCK..block * BLOCK + weight.len());
            match optimizer {
                _ if !norm.is_finite() => {}
                Optimizer::AdamW => {
                    let moments = means[range.clone()].iter_mut().zip(&mut mean_squares[range.clone()]);
                    let all = weight.iter_mut().zip(gradient).zip(moments);
                    lanes.enabled(
                        #[inline(always)]
                        move || {
                            for ((weight, gradient), (mean, square)) in all {
                                let gradient = gradient * factor;
                                let new_mean = *mean + (1.0 - betas[0]) * (gradient - *mean);
                                let new_square = betas[1] * *square + (1.0 - betas[1]) * gradient * gradient;
                                *weight =
                                    *weight * kept - stride * new_mean / (new_square.sqrt() * correction + epsilon);
                                (*mean, *square) = (new_mean, new_square);
                            }
                        },
                    );
                }
                Optimizer::Sgd => {
                    let all = weight.iter_mut().zip(gradient);
                    lanes.enabled(
                        #[inline(always)]
                        move || {
                            for (weight, gradient) in all {
                                *weight -= learning_rate * (gradient * factor + weight_decay * *weight);
                            }
                        },
                    );
                }
                other => return Err(no_kernel(&other)),
            }
            if let Some((dtype, copy)) = &mut copy {
                dtype.narrow(weight, &mut copy[range.start * dtype.bytes()..range.end * dtype.bytes()]);
            }
        }
        Ok(())
    }
}
