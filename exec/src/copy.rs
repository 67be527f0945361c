//! Copies between two shards of one tensor.
//!
//! Slicing an input, reading a weight, packing a peer's piece and assembling an output are all this one copy: a whole
//! tensor and a packed piece are shards too. It is worked out once, at the bounds, and cut short at run time.

use std::ops::Range;

use shardwright_cpu::Extent;
use shardwright_ir::{Shape, Shard, TensorType};

#[derive(Clone, Copy, Debug)]
struct Run {
    from: usize,
    to: usize,
    length: usize,
}

/// Moves the elements that two shards have in common from one to the other.
#[derive(Clone, Debug)]
pub(crate) struct Transfer {
    from: Extent,
    to: Extent,
    common: Extent,
    /// For each dim, the common indices as local positions on both sides.
    runs: Vec<Vec<Run>>,
    element_bytes: usize,
}

impl Transfer {
    pub(crate) fn new(ty: &TensorType, from: &Shard, to: &Shard) -> Self {
        let common = from.intersect(to);
        let runs = |dim| {
            let ranges = common.ranges(dim);
            let starts = positions(from.ranges(dim), ranges).zip(positions(to.ranges(dim), ranges));
            let mut runs: Vec<Run> = Vec::new();
            for ((from, to), range) in starts.zip(ranges) {
                match runs.last_mut() {
                    Some(last) if (last.from + last.length, last.to + last.length) == (from, to) => {
                        last.length += range.len();
                    }
                    _ => runs.push(Run { from, to, length: range.len() }),
                }
            }
            runs
        };
        Self {
            runs: (0..ty.dims()).map(runs).collect(),
            from: Extent::new(ty, from),
            to: Extent::new(ty, to),
            common: Extent::new(ty, &common),
            element_bytes: ty.dtype().bytes(),
        }
    }

    /// The bytes that it moves.
    pub(crate) fn bytes(&self, sizes: &[usize]) -> usize {
        self.common.elements(sizes) * self.element_bytes
    }

    pub(crate) fn copy(&self, sizes: &[usize], from: &[u8], to: &mut [u8]) {
        let width = self.element_bytes;
        self.for_each(sizes, &mut |source, target, length| {
            to[target * width..][..length * width].copy_from_slice(&from[source * width..][..length * width]);
        });
    }

    /// Calls `run` with the source's first element, the target's and the length of each contiguous run.
    pub(crate) fn for_each(&self, sizes: &[usize], run: &mut dyn FnMut(usize, usize, usize)) {
        let shapes = [&self.from, &self.to, &self.common].map(|extent| extent.shape(sizes));
        if shapes[2].contains(&0) {
            return;
        }
        // Trailing dims that both sides hold in full are one block.
        let partial = (0..self.runs.len()).rfind(|&d| shapes[0][d] != shapes[2][d] || shapes[1][d] != shapes[2][d]);
        match partial {
            None => run(0, 0, shapes[2].iter().product()),
            Some(last) => {
                let block: usize = shapes[2][last + 1..].iter().product();
                self.walk(&shapes, 0..last, [0, 0], &mut |from, to, length| {
                    run(from * block, to * block, length * block)
                });
            }
        }
    }

    /// The same elements as a few strided blocks, for a device that pays for each copy that it starts.
    pub(crate) fn blocks(&self, sizes: &[usize]) -> Vec<Block> {
        let [from, to, common] = [&self.from, &self.to, &self.common].map(|extent| extent.shape(sizes));
        let whole = Block { first: [0; 2], dims: Vec::new(), width: self.element_bytes };
        let mut blocks = if common.contains(&0) { Vec::new() } else { vec![whole] };
        for dim in 0..self.runs.len() {
            let strides = [&to, &from].map(|shape| shape[dim + 1..].iter().product::<usize>());
            let scaled = |places: [usize; 2]| [0, 1].map(|side| places[side] * strides[side]);
            let extended = |block: &Block, (run, count, steps): (Run, usize, [usize; 2])| Block {
                first: [0, 1].map(|side| block.first[side] + scaled([run.to, run.from])[side]),
                dims: [&block.dims[..], &[(count, scaled(steps)), (run.length, strides)]].concat(),
                width: block.width,
            };
            let series = series(self.first_runs(dim, common[dim]));
            blocks = blocks.iter().flat_map(|block| series.iter().map(move |&one| extended(block, one))).collect();
        }
        blocks
    }

    /// The runs of a dim, cut short after so many indices.
    fn first_runs(&self, dim: usize, mut left: usize) -> impl Iterator<Item = Run> {
        self.runs[dim].iter().map_while(move |run| {
            let length = run.length.min(left);
            left -= length;
            (length > 0).then_some(Run { length, ..*run })
        })
    }

    fn walk(&self, shapes: &[Shape; 3], dims: Range<usize>, at: [usize; 2], emit: &mut dyn FnMut(usize, usize, usize)) {
        let dim = dims.start;
        for Run { from, to, length } in self.first_runs(dim, shapes[2][dim]) {
            let (from, to) = (at[0] * shapes[0][dim] + from, at[1] * shapes[1][dim] + to);
            if dims.is_empty() {
                emit(from, to, length);
            } else {
                (0..length).for_each(|index| self.walk(shapes, dim + 1..dims.end, [from + index, to + index], emit));
            }
        }
    }
}

/// Elements of `width` bytes. Each pair is for the target and then the source.
pub(crate) struct Block {
    pub(crate) first: [usize; 2],
    /// The length and the strides of each dim, major first.
    pub(crate) dims: Vec<(usize, [usize; 2])>,
    pub(crate) width: usize,
}

/// Runs of one length at even steps: the first, their number, and the steps in the target and in the source.
fn series(runs: impl Iterator<Item = Run>) -> Vec<(Run, usize, [usize; 2])> {
    let mut all: Vec<(Run, usize, [usize; 2])> = Vec::new();
    for run in runs {
        if let Some((first, count, steps)) = all.last_mut().filter(|last| last.0.length == run.length) {
            let distances = [run.to - first.to, run.from - first.from];
            if *count == 1 || distances == steps.map(|step| step * *count) {
                (*steps, *count) = (distances.map(|distance| distance / *count), *count + 1);
                continue;
            }
        }
        all.push((run, 1, [0; 2]));
    }
    all
}

/// The local position of the start of each of `parts`, among the indices `held`.
fn positions<'a>(mut held: &'a [Range<usize>], parts: &'a [Range<usize>]) -> impl Iterator<Item = usize> {
    let mut before = 0;
    parts.iter().map(move |part| {
        while held[0].end <= part.start {
            before += held[0].len();
            held = &held[1..];
        }
        before + part.start - held[0].start
    })
}
