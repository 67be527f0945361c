//! Kernels that move or convert elements, and do no arithmetic.

use std::ops::Range;

use shardwright_ir::{Error, Shape};

use super::walk::{Walk, strides};
use super::{Call, View};

/// The bytes of everything from a dim on.
pub(super) fn bytes_from(view: &View<'_>, dim: usize) -> usize {
    view.shape[dim..].iter().product::<usize>() * view.dtype.bytes()
}

/// Evaluates `$body` with `$bits` bound to the unsigned integer of so many bytes.
macro_rules! with_bits {
    ($bytes:expr, $bits:ident => $body:expr) => {
        with_bits!($bytes, $bits => $body; 1 u8, 2 u16, 4 u32, _ u64)
    };
    ($bytes:expr, $bits:ident => $body:expr; $($width:tt $ty:ty),+) => {
        match $bytes {
            $($width => {
                type $bits = $ty;
                $body
            })+
        }
    };
}
pub(super) use with_bits;

/// Fills `out` with the elements of `width` bytes that a walk comes to.
pub(super) fn strided(walk: Walk<1>, width: usize, x: &[u8], out: &mut [u8]) {
    fn copy<E: bytemuck::Pod>(walk: Walk<1>, x: &[E], out: &mut [E]) {
        let [step] = walk.steps;
        for (out, [from]) in out.chunks_exact_mut(walk.length).zip(walk) {
            match step {
                0 => out.fill(x[from]),
                1 => out.copy_from_slice(&x[from..][..out.len()]),
                _ => out.iter_mut().zip(x[from..].iter().step_by(step)).for_each(|(out, x)| *out = *x),
            }
        }
    }
    with_bits!(width, E => copy::<E>(walk, bytemuck::cast_slice(x), bytemuck::cast_slice_mut(out)));
}

pub(super) fn transpose(x: &View<'_>, order: &[usize], out: &mut [u8]) {
    let reordered = |values: &[usize]| order.iter().map(|&dim| values[dim]).collect::<Shape>();
    let walk = Walk::new(&reordered(x.shape), [&reordered(&strides(x.shape, order.len()))]);
    strided(walk, x.dtype.bytes(), x.bytes, out);
}

pub(super) fn slice(x: &View<'_>, dim: usize, range: Range<usize>, out: &mut [u8]) {
    let inner = bytes_from(x, dim + 1);
    for (from, to) in x.bytes.chunks_exact(bytes_from(x, dim)).zip(out.chunks_exact_mut(range.len() * inner)) {
        to.copy_from_slice(&from[range.start * inner..range.end * inner]);
    }
}

pub(super) fn concat(call: &Call<'_>, dim: usize, out: &mut [u8]) {
    let (row, mut start) = (bytes_from(&call.result, dim), 0);
    for part in (0..call.operands).map(call.operand).filter(|part| !part.bytes.is_empty()) {
        let length = bytes_from(&part, dim);
        for (from, to) in part.bytes.chunks_exact(length).zip(out.chunks_exact_mut(row)) {
            to[start..][..length].copy_from_slice(from);
        }
        start += length;
    }
}

/// Where a global index of a dim lies in the shard, or `None` if another rank holds it.
pub(super) fn locate(view: &View<'_>, dim: usize, index: i32, what: &str) -> Result<Option<usize>, Error> {
    let count = view.whole(dim);
    let index = usize::try_from(index).ok().filter(|&index| index < count).ok_or_else(|| {
        Error::new(format!("{what} {index} is out of range: it must be at least 0 and below {count}"))
    })?;
    Ok(index.checked_sub(view.extent.start(dim)).filter(|&local| local < view.shape[dim]))
}

pub(super) fn embedding(table: &View<'_>, ids: &View<'_>, out: &mut [f32]) -> Result<(), Error> {
    let row = bytes_from(table, 1);
    for (&id, out) in ids.elements().iter().zip(out.chunks_exact_mut(table.shape[1])) {
        match locate(table, 0, id, "id")? {
            Some(local) => table.dtype.widen(&table.bytes[local * row..][..row], out),
            None => out.fill(0.0),
        }
    }
    Ok(())
}

pub(super) fn select(x: &View<'_>, indices: &View<'_>, out: &mut [u8]) -> Result<(), Error> {
    let row = bytes_from(x, 2);
    for (sequence, (&index, out)) in indices.elements().iter().zip(out.chunks_exact_mut(row)).enumerate() {
        match locate(x, 1, index, "index")? {
            Some(local) => out.copy_from_slice(&x.bytes[(sequence * x.shape[1] + local) * row..][..row]),
            None => out.fill(0),
        }
    }
    Ok(())
}

pub(super) fn cache_write(
    cache: &View<'_>,
    update: &View<'_>,
    positions: &View<'_>,
    out: &mut [u8],
) -> Result<(), Error> {
    let row = bytes_from(cache, 2);
    for (token, (&position, update)) in positions.elements().iter().zip(update.bytes.chunks_exact(row)).enumerate() {
        if let Some(local) = locate(cache, 1, position, "position")? {
            out[(token / positions.shape[1] * cache.shape[1] + local) * row..][..row].copy_from_slice(update);
        }
    }
    Ok(())
}
