//! The matmul op: its batch dims and its addend, around plain products.

use super::Call;
use super::gemm::{Panel, Product, Rows};
use super::lanes::{Lanes, with_element};
use super::walk::{Walk, strides};

pub(super) fn run<L: Lanes>(
    lanes: L,
    call: &Call<'_>,
    transposed: bool,
    [alpha, beta]: [f32; 2],
    out: &mut [f32],
    panel: &mut Panel,
) {
    let (a, b, shape) = ((call.operand)(0), (call.operand)(1), call.result.shape);
    // As in PyTorch, an addend that is scaled by zero is ignored, NaN and all.
    let addend = call.optional(2).filter(|_| beta != 0.0);
    if let Some(addend) = &addend {
        let walk = Walk::new(shape, [&strides(addend.shape, shape.len())]);
        let (addend, [step]): (&[f32], _) = (addend.elements(), walk.steps);
        for (out, [from]) in out.chunks_exact_mut(walk.length).zip(walk) {
            match step {
                0 => out.fill(beta * addend[from]),
                _ => out.iter_mut().zip(&addend[from..]).for_each(|(out, addend)| *out = beta * addend),
            }
        }
    }
    let (a_batch, b_batch) = (&a.shape[..a.shape.len() - 2], &b.shape[..b.shape.len() - 2]);
    let (mut batch, n, k) = (&shape[..shape.len() - 2], shape[shape.len() - 1], a.shape[a.shape.len() - 1]);
    // With one right side for the whole batch, the batch is only more rows.
    if b_batch.iter().all(|&length| length == 1) {
        batch = &[];
    }
    let m = out.len() / n / batch.iter().product::<usize>();
    let walk = Walk::new(batch, [&strides(a_batch, batch.len()), &strides(b_batch, batch.len())]);
    let (length, [a_step, b_step]) = (walk.length, walk.steps);
    let pairs = walk.flat_map(|[i, j]| (0..length).map(move |at| (i + at * a_step, j + at * b_step)));
    for (c, (i, j)) in out.chunks_exact_mut(m * n).zip(pairs) {
        with_element!(b.dtype, E => {
            let a = Rows { elements: &a.elements()[i * m * k..], stride: k };
            let b = Rows { elements: &b.elements::<E>()[j * n * k..], stride: if transposed { k } else { n } };
            let accumulate = addend.is_some();
            Product { m, n, k, a, b, transposed, alpha, accumulate, c_stride: n }.compute(lanes, c, panel);
        });
    }
}
