//! The work of the experts on the fullest rank, where routing is even but for a stated imbalance.

use super::{LocalTensor, Work};
use crate::Experts;

/// The backward has two products for each of the forward's three, and computes the gate and up projections again.
const BACKWARD: f64 = 8.0 / 3.0;

/// `operands` are the op's own, and `first` is the position of the first among the tensors of `work`.
pub(super) fn forward(experts: Experts, operands: &[LocalTensor<'_>], first: usize, work: &mut Work) -> f64 {
    let sizes = experts.sizes(&operands[0].shape, &operands[3].shape);
    if sizes.tokens == 0 || sizes.experts == 0 {
        return 0.0;
    }
    let [tokens, held] = [sizes.tokens, sizes.experts].map(|count| count as f64);
    let all = operands[3].whole.sizes()[0].bound() as f64;
    let chance = experts.top as f64 / all;
    let imbalance = if held < all { f64::from(experts.imbalance.get()) } else { 1.0 };
    let rows = (imbalance * tokens * chance * held).clamp(1.0, tokens * held.min(experts.top as f64));
    let missed_by_all = (1.0 - chance).powi(i32::try_from(sizes.tokens).unwrap_or(i32::MAX));
    let touched = (imbalance * held * (1.0 - missed_by_all)).clamp(1.0, held.min(rows));

    for weights in &mut work.touched[first + 2..first + 4] {
        *weights *= touched / held;
    }
    // A row is gathered, and its result is written and then read. So are its two projections, and its activation.
    work.touched[first] = rows * (3 * sizes.hidden + 6 * sizes.inner) as f64;
    let batch = touched.round();
    work.matmul = Some([batch as u64, (rows / batch).round() as u64, 3 * sizes.inner as u64, sizes.hidden as u64]);
    work.routed_elements = work.touched[first];
    6.0 * rows * sizes.inner as f64 * sizes.hidden as f64
}

pub(super) fn backward(experts: Experts, operands: &[LocalTensor<'_>], work: &mut Work) -> f64 {
    let flops = forward(experts, operands, 1, work);
    work.touched[1] *= BACKWARD;
    work.routed_elements *= BACKWARD;
    if let Some([_, _, columns, _]) = &mut work.matmul {
        *columns = (*columns as f64 * BACKWARD) as u64;
    }
    BACKWARD * flops
}
