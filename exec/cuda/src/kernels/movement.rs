//! Kernels that move elements of any type, and do no arithmetic.

use super::abi::structs;
use super::common::{Dim, WALK_DIMS, Walk, broadcast, merged, strides, unit};
use super::modules::entry;
use super::{Address, Operand, Script};

/// The side of the squares that a transpose moves.
pub(super) const SQUARE: usize = 32;

structs! {
    Strided { walk: Walk, to: Address, from: Address, unit: i32 }

    Zero { to: Address, units: usize, unit: i32 }

    /// The target's columns are neighbours, and so are the source's rows.
    Transpose {
        others: Walk, rows: usize, columns: usize, to_stride: usize, from_stride: usize, to: Address, from: Address, unit: i32,
    }

    Choose { walk: Walk, condition: Address, sides: [Address; 2], to: Address, unit: i32 }
}

impl Script {
    /// Sets bytes to zero.
    pub fn zero(&mut self, to: Address, bytes: usize) {
        let unit = unit([to, bytes as u64]);
        self.each(entry::zero, bytes / unit, Zero { to, units: bytes / unit, unit: unit as i32 });
    }

    pub(super) fn clear(&mut self, out: &Operand) {
        self.zero(out.address, out.elements() * out.dtype.bytes());
    }

    /// Copies elements of `width` bytes. Each dim, major first, has its length and its strides in the target and the source.
    pub fn copy(&mut self, dims: &[(usize, [usize; 2])], width: usize, [to, from]: [Address; 2]) {
        let dims: Vec<Dim> = dims.iter().map(|&(length, [to, from])| (length, [to, from, 0, 0])).collect();
        self.strided(&dims, width, [to, from]);
    }

    fn strided(&mut self, dims: &[Dim], width: usize, [to, from]: [Address; 2]) {
        let mut dims = merged(dims);
        dims.reverse();
        if dims.len() > WALK_DIMS {
            let (length, steps) = dims[0];
            let at = |start: Address, side: usize, index: usize| start + (index * steps[side] * width) as Address;
            return (0..length)
                .for_each(|index| self.strided(&dims[1..], width, [at(to, 0, index), at(from, 1, index)]));
        }
        let (last, (row, steps)) = (dims.len() - 1, dims[dims.len() - 1]);
        let across = dims[..last].iter().position(|dim| dim.1[1] == 1 && dim.0 >= SQUARE / 4);
        if let Some(across) = across.filter(|_| steps[0] == 1 && steps[1] > 1 && row >= SQUARE / 4) {
            let (rows, [to_stride, ..]) = dims.remove(across);
            let (others, unit) = (Walk::new(&dims[..last - 1], 1), width as i32);
            let blocks = others.items * rows.div_ceil(SQUARE) * row.div_ceil(SQUARE);
            let transpose = Transpose { others, rows, columns: row, to_stride, from_stride: steps[1], to, from, unit };
            return self.launch(entry::transpose, blocks, transpose);
        }
        let mut moved = width;
        if steps[..2] == [1, 1] {
            let lengths = dims[..last].iter().flat_map(|dim| dim.1).chain([row]);
            moved = unit(lengths.map(|elements| (elements * width) as u64).chain([to, from]));
            dims[..last].iter_mut().for_each(|dim| dim.1 = dim.1.map(|stride| stride * width / moved));
            dims[last].0 = row * width / moved;
        }
        let walk = Walk::new(&dims, 1);
        self.each(entry::copy, walk.items, Strided { walk, to, from, unit: moved as i32 });
    }

    pub(super) fn expand(&mut self, x: &Operand, out: &Operand) {
        self.strided(&broadcast(&out.shape, &[&out.shape, &x.shape]), x.dtype.bytes(), [out.address, x.address]);
    }

    pub(super) fn transpose(&mut self, x: &Operand, order: &[usize], out: &Operand) {
        let (mut dims, strides) = (broadcast(&out.shape, &[&out.shape]), strides(&x.shape, order.len()));
        dims.iter_mut().zip(order).for_each(|(dim, &source)| dim.1[1] = strides[source]);
        self.strided(&dims, x.dtype.bytes(), [out.address, x.address]);
    }

    /// Copies between a tensor and its place in a larger one, from `start` of one dim on: into that one, or out of it.
    pub(super) fn part(&mut self, part: &Operand, whole: &Operand, (dim, start): (usize, usize), inwards: bool) {
        let width = part.dtype.bytes();
        let place = (whole.address + (start * whole.elements_from(dim + 1) * width) as Address, &whole.shape[..]);
        let [to, from] =
            if inwards { [place, (part.address, &part.shape)] } else { [(part.address, &part.shape[..]), place] };
        self.strided(&broadcast(&part.shape, &[to.1, from.1]), width, [to.0, from.0]);
    }

    /// This rank's part of a whole constant.
    pub(super) fn constant(&mut self, whole: &Operand, out: &Operand) {
        let (dims, width) = (broadcast(&out.shape, &[&out.shape, &whole.shape]), out.dtype.bytes());
        let first: usize = dims.iter().zip(&out.held).map(|(dim, held)| dim.1[1] * held.start).sum();
        self.strided(&dims, width, [out.address, whole.address + (first * width) as Address]);
    }

    pub(super) fn choose(&mut self, inputs: &[Operand], out: &Operand) {
        let [condition, a, b] = [0, 1, 2].map(|index| &inputs[index]);
        let walk = Walk::new(&broadcast(&out.shape, &[&condition.shape, &a.shape, &b.shape]), 1);
        let (sides, unit) = ([a.address, b.address], out.dtype.bytes() as i32);
        self.each(
            entry::choose,
            walk.items,
            Choose { walk, condition: condition.address, sides, to: out.address, unit },
        );
    }
}
