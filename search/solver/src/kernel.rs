//! Computes the table of one step, as a batch of min-plus matrix products.
//!
//! Two axes of the result that no input has together become rows and columns, and the rest are looped over. Inputs
//! are added up into a left and a right operand, which takes a square's worth of work; the product takes a cube's.
//!
//! Invariant: each entry is the least of the same sums at any vector width, so all machines agree to the bit.

use std::sync::Arc;

use pulp::{Arch, Simd, WithSimd};
use smallvec::SmallVec;

use crate::schedule::{Input, Step};

/// Operands are padded to a multiple of this: the widest vector, and the rows that one tile keeps in registers.
const TILE: usize = 8;

/// Buffers that one step leaves for the next.
#[derive(Default)]
pub(crate) struct Kernel {
    left: Vec<f64>,
    right: Vec<f64>,
    product: Vec<f64>,
}

impl Kernel {
    /// The least, over the eliminated node's options, of `own` plus the step's inputs.
    pub(crate) fn run(&mut self, step: &Step, own: &[f64], tables: &[Arc<[f64]>]) -> Arc<[f64]> {
        let (row_axis, column_axis) = matrix_axes(step);
        let length = |axis: Option<usize>| axis.map_or(1, |axis| step.shape[axis]);
        let result_stride = |axis: usize| step.shape[axis + 1..].iter().product::<usize>();
        let (rows, columns) = (length(row_axis), length(column_axis));
        let (row_stride, column_stride) = (row_axis.map_or(0, result_stride), column_axis.map_or(0, result_stride));
        let (height, width) = (rows.next_multiple_of(TILE), columns.next_multiple_of(TILE));
        let outer: SmallVec<[usize; 4]> =
            (0..step.shape.len()).filter(|&axis| Some(axis) != row_axis && Some(axis) != column_axis).collect();

        let mut result: Arc<[f64]> = std::iter::repeat_n(0.0, step.shape.iter().product()).collect();
        let entries = Arc::get_mut(&mut result).expect("it was just made");
        let mut index: SmallVec<[usize; 4]> = SmallVec::from_elem(0, step.shape.len());
        self.product.resize(height * width, 0.0);
        let is_left = |input: &&Input| column_axis.is_none_or(|axis| input.strides[axis] == 0);
        let (lefts, rights) = (step.inputs.iter().filter(is_left), step.inputs.iter().filter(|input| !is_left(input)));
        // An operand that no outer axis reaches is added up only once.
        let varies = |input: &Input| outer.iter().any(|&axis| input.strides[axis] != 0);
        let (left_varies, right_varies) = (lefts.clone().any(varies), rights.clone().any(varies));
        let mut is_first = true;
        loop {
            let source = |input: &Input, along: Option<usize>| {
                let start: usize = outer.iter().map(|&axis| index[axis] * input.strides[axis]).sum();
                (&tables[input.table][start..], [input.stride, along.map_or(0, |axis| input.strides[axis])])
            };
            if is_first || left_varies {
                self.left.clear();
                own.iter().for_each(|&cost| self.left.extend(std::iter::repeat_n(cost, height)));
                lefts.clone().for_each(|input| accumulate(&mut self.left, rows, source(input, row_axis)));
            }
            if is_first || right_varies {
                self.right.clear();
                self.right.resize(step.options * width, 0.0);
                rights.clone().for_each(|input| accumulate(&mut self.right, columns, source(input, column_axis)));
            }
            is_first = false;
            Arch::new().dispatch(Product { kernel: self, height, width });

            let start: usize = outer.iter().map(|&axis| index[axis] * result_stride(axis)).sum();
            for (row, values) in self.product.chunks_exact(width).take(rows).enumerate() {
                let (line, values) = (&mut entries[start + row * row_stride..], &values[..columns]);
                match column_stride {
                    0 | 1 => line[..columns].copy_from_slice(values),
                    _ => values.iter().enumerate().for_each(|(column, &value)| line[column * column_stride] = value),
                }
            }
            let Some(carry) = outer.iter().rposition(|&axis| index[axis] + 1 < step.shape[axis]) else { break };
            index[outer[carry]] += 1;
            outer[carry + 1..].iter().for_each(|&axis| index[axis] = 0);
        }
        result
    }
}

/// The largest pair of axes that no input has together; failing that, the longest axis alone, as columns.
fn matrix_axes(step: &Step) -> (Option<usize>, Option<usize>) {
    let axes = 0..step.shape.len();
    let pairs = axes.clone().flat_map(|column| (0..column).map(move |row| (row, column)));
    let apart = pairs
        .filter(|&(row, column)| step.inputs.iter().all(|input| input.strides[row] == 0 || input.strides[column] == 0));
    match apart.max_by_key(|&(row, column)| step.shape[row] * step.shape[column]) {
        Some((row, column)) => (Some(row), Some(column)),
        None => (None, axes.max_by_key(|&axis| step.shape[axis])),
    }
}

/// Adds a strided matrix to an operand that has a padded line of `length` values for each option.
fn accumulate(operand: &mut [f64], length: usize, (source, strides): (&[f64], [usize; 2])) {
    for (option, line) in operand.chunks_exact_mut(length.next_multiple_of(TILE)).enumerate() {
        let (line, source) = (&mut line[..length], &source[option * strides[0]..]);
        match strides[1] {
            0 => line.iter_mut().for_each(|sum| *sum += source[0]),
            1 => line.iter_mut().zip(source).for_each(|(sum, value)| *sum += value),
            stride => line.iter_mut().enumerate().for_each(|(at, sum)| *sum += source[at * stride]),
        }
    }
}

/// `product[row][column]` becomes the least `left[option][row] + right[option][column]`.
struct Product<'a> {
    kernel: &'a mut Kernel,
    height: usize,
    width: usize,
}

impl WithSimd for Product<'_> {
    type Output = ();

    // Only inlined code is compiled with the instructions that the dispatch has found.
    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let (left, _) = self.kernel.left.as_chunks::<TILE>();
        let (right, _) = S::as_simd_f64s(&self.kernel.right);
        let (product, _) = S::as_mut_simd_f64s(&mut self.kernel.product);
        let (tiles, vectors) = (self.height / TILE, self.width / S::F64_LANES);
        let options = left.len() / tiles;
        // A tile or a vector often forbids all options outside one range, as where modes must agree.
        let finite = |allows: &dyn Fn(usize) -> bool| {
            (0..options).find(|&option| allows(option)).unwrap_or(0)
                ..(0..options).rfind(|&option| allows(option)).map_or(0, |last| last + 1)
        };
        let any_finite = |values: &[f64]| values.iter().any(|value| value.is_finite());
        let columns = |vector| {
            finite(&|option| {
                any_finite(&self.kernel.right[option * self.width + vector * S::F64_LANES..][..S::F64_LANES])
            })
        };
        let columns: SmallVec<[_; 32]> = (0..vectors).map(columns).collect();
        for tile in 0..tiles {
            let rows = finite(&|option| any_finite(&left[option * tiles + tile]));
            for (vector, columns) in columns.iter().enumerate() {
                let mut least = [simd.splat_f64s(f64::INFINITY); TILE];
                for option in rows.start.max(columns.start)..rows.end.min(columns.end) {
                    let (lefts, right) = (&left[option * tiles + tile], right[option * vectors + vector]);
                    for row in 0..TILE {
                        least[row] = simd.min_f64s(least[row], simd.add_f64s(simd.splat_f64s(lefts[row]), right));
                    }
                }
                for row in 0..TILE {
                    product[(tile * TILE + row) * vectors + vector] = least[row];
                }
            }
        }
    }
}
