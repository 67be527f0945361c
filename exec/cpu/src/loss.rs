//! The three nodes of a cross-entropy and its gradient, on any part of the classes: uneven, or none at all.

use shardwright_ir::{Error, Reduction};

use super::lanes::Lanes;
use super::movement::locate;
use super::{View, math};

/// The classes of one row that this rank holds.
fn row<'a>(logits: &View<'a>, row: usize) -> &'a [f32] {
    let classes = logits.shape[logits.shape.len() - 1];
    &logits.elements()[row * classes..][..classes]
}

pub(super) fn largest<L: Lanes>(lanes: L, logits: &View<'_>, out: &mut [f32]) {
    lanes.enabled(
        #[inline(always)]
        || {
            for (index, out) in out.iter_mut().enumerate() {
                *out = math::fold(Reduction::Max, row(logits, index), |logit| logit);
            }
        },
    );
}

pub(super) fn sum<L: Lanes>(lanes: L, logits: &View<'_>, largest: &[f32], out: &mut [f32]) {
    lanes.enabled(
        #[inline(always)]
        || {
            let mut weights = [0.0; 1024];
            for (index, (out, largest)) in out.iter_mut().zip(largest).enumerate() {
                let mut sum = 0.0;
                for logits in row(logits, index).chunks(weights.len()) {
                    for (weight, logit) in weights.iter_mut().zip(logits) {
                        *weight = math::exp(logit - largest);
                    }
                    sum += f64::from(math::fold(Reduction::Sum, &weights[..logits.len()], |weight| weight));
                }
                *out = sum as f32;
            }
        },
    );
}

/// The operands of the third node.
pub(super) struct Rows<'a> {
    logits: View<'a>,
    labels: &'a [i32],
    largest: &'a [f32],
    sums: &'a [f32],
}

impl<'a> Rows<'a> {
    pub(super) fn new([logits, labels, largest, sums]: [View<'a>; 4]) -> Self {
        Self { logits, labels: labels.elements(), largest: largest.elements(), sums: sums.elements() }
    }

    /// Where a row's label lies among this rank's classes, unless it is ignored or another rank's.
    fn label(&self, row: usize) -> Result<Option<usize>, Error> {
        match self.labels[row] {
            ..0 => Ok(None),
            label => locate(&self.logits, self.logits.shape.len() - 1, label, "label"),
        }
    }

    pub(super) fn losses(&self, out: &mut [f32]) -> Result<(), Error> {
        for (index, out) in out.iter_mut().enumerate() {
            let loss = |class: usize| (self.largest[index] - row(&self.logits, index)[class]) + self.sums[index].ln();
            *out = self.label(index)?.map_or(0.0, loss);
        }
        Ok(())
    }

    /// The logits' gradient: the softmax, less 1 at the label.
    pub(super) fn gradient<L: Lanes>(&self, lanes: L, incoming: &[f32], out: &mut [f32]) -> Result<(), Error> {
        for (index, (out, &incoming)) in out.chunks_exact_mut(out.len() / incoming.len()).zip(incoming).enumerate() {
            if self.labels[index] < 0 {
                out.fill(0.0);
                continue;
            }
            let (largest, scale) = (self.largest[index], incoming / self.sums[index]);
            lanes.enabled(
                #[inline(always)]
                || {
                    for (out, logit) in out.iter_mut().zip(row(&self.logits, index)) {
                        *out = scale * math::exp(logit - largest);
                    }
                },
            );
            if let Some(class) = self.label(index)? {
                out[class] -= incoming;
            }
        }
        Ok(())
    }
}
