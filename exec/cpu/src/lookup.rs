//! Kernels that pick elements of any type: by position, by a condition or by an index.

use shardwright_ir::{Error, Shape, Tensor};

use super::View;
use super::lanes::Lanes;
use super::movement::{bytes_from, strided, with_bits};
use super::walk::{Walk, strides};

/// This rank's part of a constant.
pub(super) fn constant(whole: &Tensor, result: &View<'_>, out: &mut [u8]) {
    let strides = strides(whole.shape(), result.shape.len());
    let first: usize = strides.iter().enumerate().map(|(dim, stride)| result.extent.start(dim) * stride).sum();
    let width = result.dtype.bytes();
    strided(Walk::new(result.shape, [&strides]), width, &whole.bytes()[first * width..], out);
}

pub(super) fn expand(x: &View<'_>, shape: &[usize], out: &mut [u8]) {
    strided(Walk::new(shape, [&strides(x.shape, shape.len())]), x.dtype.bytes(), x.bytes, out);
}

pub(super) fn choose<L: Lanes>(lanes: L, [condition, a, b]: [View<'_>; 3], shape: &[usize], out: &mut [u8]) {
    let strides: [Shape; 3] = [&condition, &a, &b].map(|operand| strides(operand.shape, shape.len()));
    let walk = Walk::new(shape, strides.each_ref().map(|strides| &strides[..]));
    let (length, steps, flags) = (walk.length, walk.steps, condition.bytes);
    with_bits!(a.dtype.bytes(), E => {
        let (a, b, out): (&[E], &[E], &mut [E]) = (a.elements(), b.elements(), bytemuck::cast_slice_mut(out));
        lanes.enabled(
            #[inline(always)]
            || {
                for (out, [at, i, j]) in out.chunks_exact_mut(length).zip(walk) {
                    // One side first, and then the other over it: each is a loop that vectorises.
                    match steps[2] {
                        0 => out.fill(b[j]),
                        _ => out.copy_from_slice(&b[j..][..length]),
                    }
                    let pick = |out: &mut E, flag: u8, a: E| *out = if flag != 0 { a } else { *out };
                    match steps {
                        [0, 0, _] => out.iter_mut().for_each(|out| pick(out, flags[at], a[i])),
                        [0, _, _] => out.iter_mut().zip(&a[i..]).for_each(|(out, &a)| pick(out, flags[at], a)),
                        [_, 0, _] => out.iter_mut().zip(&flags[at..]).for_each(|(out, &flag)| pick(out, flag, a[i])),
                        _ => out.iter_mut().zip(&flags[at..]).zip(&a[i..]).for_each(|((o, &f), &a)| pick(o, f, a)),
                    }
                }
            },
        );
    });
}

/// The element at `at` of some indices, as an index of a dim of the whole of `x`.
fn index(x: &View<'_>, dim: usize, indices: &View<'_>, at: usize) -> Result<usize, Error> {
    let (count, index) = (x.whole(dim) as i64, indices.dtype.integer(indices.bytes, at));
    if !(-count..count).contains(&index) {
        return Err(Error::new(format!("the index {index} is out of range for a dim of {count}")));
    }
    Ok(if index < 0 { index + count } else { index } as usize)
}

/// A rank answers for the slices that it holds, and gives zeros for the others.
pub(super) fn gather(x: &View<'_>, indices: &View<'_>, dim: usize, out: &mut [u8]) -> Result<(), Error> {
    let (row, count) = (bytes_from(x, dim + 1), indices.shape.iter().product::<usize>());
    for (outer, out) in out.chunks_exact_mut(count * row).enumerate() {
        for (at, out) in out.chunks_exact_mut(row).enumerate() {
            match index(x, dim, indices, at)?.checked_sub(x.extent.start(dim)).filter(|&local| local < x.shape[dim]) {
                Some(local) => out.copy_from_slice(&x.bytes[(outer * x.shape[dim] + local) * row..][..row]),
                None => out.fill(0),
            }
        }
    }
    Ok(())
}

pub(super) fn gather_nd(x: &View<'_>, indices: &View<'_>, batch_dims: usize, out: &mut [u8]) -> Result<(), Error> {
    let (depth, leading) = (indices.shape[indices.shape.len() - 1], &indices.shape[..indices.shape.len() - 1]);
    let (row, in_batch) = (bytes_from(x, batch_dims + depth), leading[batch_dims..].iter().product::<usize>());
    for (at, out) in out.chunks_exact_mut(row).enumerate() {
        let mut place = at / in_batch;
        for (coordinate, dim) in (batch_dims..batch_dims + depth).enumerate() {
            place = place * x.shape[dim] + index(x, dim, indices, at * depth + coordinate)?;
        }
        out.copy_from_slice(&x.bytes[place * row..][..row]);
    }
    Ok(())
}
