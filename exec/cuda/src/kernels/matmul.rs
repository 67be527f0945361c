//! The matmul op and its gradients. cuBLAS takes every product that it can, and a kernel of our own the rest.

use shardwright_ir::{DType, Error, Shape};

use super::abi::structs;
use super::common::{Data, Dim, Walk, broadcast, merged};
use super::dispatch::Backward;
use super::modules::entry;
use super::pointwise::Term;
use super::{Address, Gemm, Launch, Matrix, Operand, Script};

/// The side of the part of a product that one block makes.
pub(super) const TILE: usize = 64;
/// cuBLAS steps through one dim of a batch. The others may take up to so many calls.
const MOST_CALLS: usize = 64;

structs! {
    /// So many rows of the left side, or columns of the right. It is `deep` if the terms of a sum are neighbours.
    Side { data: Data, lines: usize, deep: bool }

    /// The walks' tensors are the two sides. The products of `summed` add up to one matrix of the `batch`.
    Product { batch: Walk, summed: Walk, terms: usize, left: Side, right: Side, alpha: f32, adds: bool, out: Data }
}

/// A batch of matrices: the tensor, the shape of its batch, its lines and whether it is deep.
#[derive(Clone, Copy)]
struct Factor<'a>(&'a Operand, &'a [usize], usize, bool);

/// The batch of the result, that of each side, and the rows of one product.
fn batches([result, a, b]: [&Operand; 3]) -> ([&[usize]; 3], usize) {
    let all = [result, a, b].map(|x| &x.shape[..x.shape.len() - 2]);
    // With one right side for the whole batch, the batch is only more rows.
    if all[2].iter().all(|&length| length == 1) {
        return ([&[]; 3], result.elements() / result.width());
    }
    (all, result.shape[all[0].len()])
}

impl Script {
    pub(super) fn matmul(&mut self, inputs: &[Operand], transposed: bool, [alpha, beta]: [f32; 2], out: &Operand) {
        // As in PyTorch, an addend that is scaled by zero is ignored, NaN and all.
        let addend = inputs.get(2).filter(|_| beta != 0.0);
        addend.into_iter().for_each(|addend| self.map(Term::scale(beta), &[addend], out));
        let (a, b) = (&inputs[0], &inputs[1]);
        let ([batch, a_batch, b_batch], m) = batches([out, a, b]);
        let sides = [Factor(a, a_batch, m, true), Factor(b, b_batch, out.width(), transposed)];
        self.product(batch, sides, a.width(), (alpha, addend.is_some()), (out, batch));
    }

    pub(super) fn matmul_backward(&mut self, call: &Backward<'_>, transposed: bool, alpha: f32) -> Result<(), Error> {
        let (is_left, dy, out) = (call.wanted[0] == 0, call.incoming, &call.outs[0]);
        let [a, b] = if is_left { [out, call.tensor(1)?] } else { [call.tensor(0)?, out] };
        let (([batch, a_batch, b_batch], m), n, k) = (batches([dy, a, b]), dy.width(), a.width());
        if is_left {
            let sides = [Factor(dy, batch, m, true), Factor(b, b_batch, k, !transposed)];
            self.product(batch, sides, n, (alpha, false), (out, a_batch));
        } else {
            let (x, dy) = (Factor(a, a_batch, k, false), Factor(dy, batch, n, false));
            self.product(batch, if transposed { [dy, x] } else { [x, dy] }, m, (alpha, false), (out, b_batch));
        }
        Ok(())
    }

    /// A product for each of a batch, with sums of so many terms. Where `out` is broadcast, the products add up.
    fn product(
        &mut self,
        batch: &[usize],
        sides @ [left, right]: [Factor<'_>; 2],
        terms: usize,
        (alpha, adds): (f32, bool),
        (out, out_batch): (&Operand, &[usize]),
    ) {
        let sizes = [left.2 * terms, right.2 * terms, left.2 * right.2, 0];
        let scaled = |(length, steps): Dim| (length, std::array::from_fn(|tensor| steps[tensor] * sizes[tensor]));
        let dims = broadcast(batch, &[left.1, right.1, out_batch]).into_iter().map(scaled);
        let (summed, kept): (Vec<Dim>, Vec<Dim>) = dims.partition(|dim| dim.0 > 1 && dim.1[2] == 0);
        if let Some(calls) = gemms(&kept, sides, terms, (alpha, adds), out).filter(|_| summed.is_empty()) {
            return self.launches.extend(calls.into_iter().map(Launch::Gemm));
        }
        if kept.iter().all(|dim| dim.0 == 1) && summed.is_empty() && self.widened(sides, terms, (alpha, adds), out) {
            return;
        }
        let [left, right] = sides.map(|Factor(x, _, lines, deep)| Side { data: x.data(), lines, deep });
        let (batch, summed) = (Walk::new(&kept, 1), Walk::new(&summed, 1));
        let blocks = batch.items * left.lines.div_ceil(TILE) * right.lines.div_ceil(TILE);
        self.launch(
            entry::product,
            blocks,
            Product { batch, summed, terms, left, right, alpha, adds, out: out.data() },
        );
    }

    /// One product of f32 with a 16-bit weight, through cuBLAS: the weight is widened into the workspace, some rows at a
    /// time. Returns whether that can be done.
    fn widened(&mut self, [left, right]: [Factor<'_>; 2], terms: usize, scales: (f32, bool), out: &Operand) -> bool {
        let (Factor(weight, _, lines, deep), (address, bytes)) = (right, self.room());
        let [rows, row] = if deep { [lines, terms] } else { [terms, lines] };
        let wide = Operand { address, dtype: DType::F32, ..weight.clone() };
        let whole = gemms(&[], [left, Factor(&wide, &[], lines, deep)], terms, scales, out)
            .filter(|_| left.3 && 4 * row <= bytes);
        let Some(&[whole]) = whole.as_deref() else { return false };
        for first in (0..rows).step_by(bytes / (4 * row)) {
            let (count, mut part) = ((rows - first).min(bytes / (4 * row)), whole);
            let [from, to] = [(weight, first * row * weight.dtype.bytes()), (&wide, 0)].map(|(x, offset)| Operand {
                address: x.address + offset as Address,
                shape: Shape::from_slice(&[count * row]),
                ..x.clone()
            });
            self.map(Term::scale(1.0), &[&from], &to);
            // The weight's rows are columns of the result, or else terms of its sums.
            if deep {
                (part.m, part.c.address) = (count as i32, whole.c.address + 4 * first as Address);
            } else {
                (part.k, part.b.address) = (count as i32, whole.b.address + 4 * first as Address);
                part.beta = if first == 0 { whole.beta } else { 1.0 };
            }
            self.launches.push(Launch::Gemm(part));
        }
        true
    }
}

/// The calls of cuBLAS for a batch, if it takes these types and sizes.
///
/// It is column-major, so it makes the result's transpose, from the right side's and then the left's.
fn gemms(
    batch: &[Dim],
    [left, right]: [Factor<'_>; 2],
    terms: usize,
    (alpha, adds): (f32, bool),
    out: &Operand,
) -> Option<Vec<Gemm>> {
    let dims = merged(batch);
    let (&(count, steps), outer) = dims.split_first()?;
    let calls: usize = outer.iter().map(|dim| dim.0).product();
    let takes = left.0.dtype == right.0.dtype && [left.0.dtype, DType::F32].contains(&out.dtype);
    let [m, n, k, batch] =
        [right.2, left.2, terms, count].map(|size| i32::try_from(size).ok().filter(|&size| size > 0));
    let (m, n, k, batch) = (m?, n?, k?, batch.filter(|_| takes && calls <= MOST_CALLS)?);
    let call = |index: usize| {
        let matrix = |x: &Operand, tensor: usize, leading: i32| {
            let step = |(rest, first): (usize, usize), dim: &Dim| (rest / dim.0, first + rest % dim.0 * dim.1[tensor]);
            let first = outer.iter().fold((index, 0), step).1;
            let address = x.address + (first * x.dtype.bytes()) as Address;
            Matrix { address, dtype: x.dtype, leading, stride: steps[tensor] as i64 }
        };
        let (a, b) = (matrix(right.0, 1, if right.3 { k } else { m }), matrix(left.0, 0, if left.3 { k } else { n }));
        Gemm {
            transposed: [right.3, !left.3],
            m,
            n,
            k,
            alpha,
            beta: f32::from(adds),
            a,
            b,
            c: matrix(out, 2, m),
            batch,
        }
    };
    Some((0..calls).map(call).collect())
}
