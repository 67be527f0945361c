//! The gradients of ops that only move elements: each goes back to where its element came from.

use shardwright_ir::{Error, Op, Shape};

use super::Backward;
use crate::{View, movement};

pub(super) fn transpose(incoming: &View<'_>, order: &[usize], out: &mut [f32]) {
    let mut back = Shape::from_elem(0, order.len());
    order.iter().enumerate().for_each(|(dim, &source)| back[source] = dim);
    movement::transpose(incoming, &back, bytemuck::cast_slice_mut(out));
}

pub(super) fn slice(call: &Backward<'_>, dim: usize, start: usize, out: &mut [f32]) {
    let inner = call.first.shape[dim + 1..].iter().product::<usize>();
    let parts = call.incoming.elements::<f32>().chunks_exact(call.incoming.shape[dim] * inner);
    out.fill(0.0);
    for (part, out) in parts.zip(out.chunks_exact_mut(call.first.shape[dim] * inner)) {
        out[start * inner..][..part.len()].copy_from_slice(part);
    }
}

pub(super) fn concat(call: &Backward<'_>, dim: usize, out: &mut [f32]) {
    let start = call.types[..call.wanted[0]].iter().map(|part| part.sizes()[dim].bound()).sum();
    movement::slice(&call.incoming, dim, start..start + call.first.shape[dim], bytemuck::cast_slice_mut(out));
}

/// The gradient of an embedding's table, or of what a select reads. A rank answers for the rows that it holds.
pub(super) fn scatter(call: &Backward<'_>, out: &mut [f32]) -> Result<(), Error> {
    let (source, dim) = (&call.first, usize::from(*call.op == Op::Select));
    let row = source.shape[dim + 1..].iter().product::<usize>();
    let rows = call.tensor(1)?.elements().iter().zip(call.incoming.elements::<f32>().chunks_exact(row));
    out.fill(0.0);
    for (place, (&index, incoming)) in rows.enumerate() {
        let is_padding = call.padding_row.is_some_and(|row| usize::try_from(index) == Ok(row));
        if let Some(local) = movement::locate(source, dim, index, "index")?.filter(|_| !is_padding) {
            // Each of a select's indices reads its own sequence, while all ids read the one table.
            let before = if dim == 0 { 0 } else { place * source.shape[dim] };
            out[(before + local) * row..].iter_mut().zip(incoming).for_each(|(out, incoming)| *out += incoming);
        }
    }
    Ok(())
}
