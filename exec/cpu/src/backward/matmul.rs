//! The gradients of a matmul's two sides, each a product itself.

use shardwright_ir::Error;

use super::Backward;
use crate::Scratch;
use crate::gemm::{Product, Rows};
use crate::lanes::{Lanes, with_element};
use crate::walk::{Walk, strides};

pub(super) fn run<L: Lanes>(
    lanes: L,
    call: &Backward<'_>,
    transposed: bool,
    alpha: f32,
    out: &mut [f32],
    scratch: &mut Scratch,
) -> Result<(), Error> {
    let (left, Scratch { panel, spare, .. }) = (call.wanted[0] == 0, scratch);
    let other = call.tensor(usize::from(left))?;
    let (a, b, shape) = if left {
        (call.first.shape, other.shape, call.incoming.shape)
    } else {
        (other.shape, call.first.shape, call.incoming.shape)
    };
    let (a_batch, b_batch, incoming) = (&a[..a.len() - 2], &b[..b.len() - 2], call.incoming.elements::<f32>());
    let (mut batch, n, k) = (&shape[..shape.len() - 2], shape[shape.len() - 1], a[a.len() - 1]);
    // With one right side for the whole batch, the batch is only more rows.
    if b_batch.iter().all(|&length| length == 1) {
        batch = &[];
    }
    let count = batch.iter().product::<usize>();
    let (m, b_stride) = (incoming.len() / n / count, if transposed { k } else { n });
    // A side that was broadcast gets a term from each product that it was in.
    let accumulate = out.len() < count * k * if left { m } else { n };
    if accumulate {
        out.fill(0.0);
    }
    let walk = Walk::new(batch, [&strides(a_batch, batch.len()), &strides(b_batch, batch.len())]);
    let (length, [a_step, b_step]) = (walk.length, walk.steps);
    let pairs =
        walk.flat_map(|[i, j]| (0..length).map(move |at| ((i + at * a_step) * m * k, (j + at * b_step) * n * k)));
    for (elements, (i, j)) in incoming.chunks_exact(m * n).zip(pairs) {
        let dy = Rows { elements, stride: n };
        if left {
            with_element!(other.dtype, E => {
                let b = Rows { elements: &other.elements::<E>()[j..], stride: b_stride };
                Product { m, n: k, k: n, a: dy, b, transposed: !transposed, alpha, accumulate, c_stride: k }
                    .by_blocks(lanes, false, &mut out[i..], panel, spare);
            });
        } else {
            let x = Rows { elements: &other.elements()[i..], stride: k };
            let (a, b, rows) = if transposed { (dy, x, n) } else { (x, dy, k) };
            Product { m: rows, n: b_stride, k: m, a, b, transposed: false, alpha, accumulate, c_stride: b_stride }
                .by_blocks(lanes, true, &mut out[j..], panel, spare);
        }
    }
    Ok(())
}
