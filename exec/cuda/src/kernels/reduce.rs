//! Reductions over any dims, their gradients, and scans along one.

use shardwright_ir::{Op, Reduction, Shape};

use super::abi::{enums, structs};
use super::common::{Data, Dim, Divisor, Fold, Teams, Walk, broadcast, merged};
use super::modules::entry;
use super::pointwise::{Function, Term, three};
use super::step::Patch;
use super::{ENOUGH_BLOCKS, Operand, PARTS_BYTES, Script};

/// A line is cut into parts only if each thread is left with so many items.
const LEAST_ITEMS: usize = 8;

enums! {
    Scanned { Sums, Product, Largest, Smallest }
}

structs! {
    /// What becomes of a total: `total / divisor + beta * addend`.
    Ending { divisor: f32, beta: f32, addend: Data }

    /// The walks' tensors are the inputs, and then the addend.
    Reduce {
        teams: Teams, kept: Walk, reduced: Walk, how: Fold, term: Term, inputs: [Data; 3], ending: Ending, out: Data,
    }

    Scan { teams: Teams, length: usize, inner: Divisor, kind: Scanned, last: bool, x: Data, out: Data }
}

impl Ending {
    pub(super) const PLAIN: Self = Self { divisor: 1.0, beta: 0.0, addend: Data::NONE };
}

impl Reduce {
    /// The plain sum of the first input, over the dims of an index space that `is_reduced` picks.
    pub(super) fn sum(dims: &[Dim], is_reduced: impl Fn(usize) -> bool, inputs: [Data; 3], out: Data) -> Self {
        let those =
            |wanted: bool| (0..dims.len()).filter(|&dim| is_reduced(dim) == wanted).map(|dim| dims[dim]).collect();
        let [kept, reduced]: [Vec<Dim>; 2] = [false, true].map(those);
        let (minor, steps) = merged(&kept)[0];
        let (kept, reduced) = (Walk::new(&kept, 1), Walk::new(&reduced, 4));
        let teams = Teams::new(kept.items, reduced.items, if steps[0] == 1 { minor } else { 1 });
        Self { teams, kept, reduced, how: Fold::Sum, term: Term::scale(1.0), inputs, ending: Ending::PLAIN, out }
    }

    /// Whether `reduce_dense` takes it.
    fn is_dense(&self) -> bool {
        let has_kernel = match (self.how, self.term.function) {
            (Fold::Sum | Fold::Max, Function::Scale) | (Fold::Sum, Function::Square) => true,
            (Fold::Sum, Function::ExpOfDifference) => self.reduced.strides[0][1] == 0,
            _ => false,
        };
        let starts_at_quads =
            self.inputs[0].is_aligned() && self.kept.strides.iter().all(|steps| steps[0].is_multiple_of(4));
        has_kernel && starts_at_quads && self.reduced.is_dense_in(0) && self.teams.in_block() == 1
    }
}

/// A shape with length 1 in these dims.
fn flattened(shape: &[usize], dims: &[usize]) -> Shape {
    shape.iter().enumerate().map(|(dim, &length)| if dims.contains(&dim) { 1 } else { length }).collect()
}

/// Each rank divides by the count of the whole, so that uneven and empty shards' terms add up to the mean.
fn divisor(x: &Operand, mean: bool, dims: &[usize]) -> f32 {
    if mean { dims.iter().map(|&dim| x.whole[dim]).product::<usize>() as f32 } else { 1.0 }
}

impl Script {
    /// Launches a reduction, in two steps if its lines are too few to fill a GPU.
    pub(super) fn fold(&mut self, reduce: Reduce, is_float: bool) {
        let kernel = |reduce: &Reduce| match (is_float, reduce.is_dense()) {
            (true, true) => entry::reduce_dense,
            (true, false) => entry::reduce,
            (false, _) => entry::reduce_exact,
        };
        let (blocks, lines) = (reduce.teams.blocks(), reduce.teams.lines);
        let most =
            (reduce.reduced.items / (reduce.teams.size as usize * LEAST_ITEMS)).min(PARTS_BYTES / 8 / lines.max(1));
        let parts = (ENOUGH_BLOCKS / blocks.max(1)).min(most);
        if parts < 2 {
            return self.launch(kernel(&reduce), blocks, reduce);
        }
        let between =
            if is_float { Data::floats(self.workspace) } else { Data { bytes: self.workspace, ..reduce.out } };
        let first = Reduce { ending: Ending::PLAIN, out: between, ..reduce };
        self.launch_patched(kernel(&first), [blocks, parts], first, Patch::None);
        let dims = [(lines, [parts, 0, 0, 1]), (parts, [1, 0, 0, 0])];
        let second = Reduce::sum(&dims, |dim| dim == 1, [between, Data::NONE, Data::NONE], reduce.out);
        let second = Reduce { how: reduce.how, ending: reduce.ending, ..second };
        self.launch(kernel(&second), second.teams.blocks(), second);
    }

    pub(super) fn reduce(&mut self, x: &Operand, (reduction, mean): (Reduction, bool), dims: &[usize], out: &Operand) {
        let sum = Reduce::sum(&broadcast(&x.shape, &[&x.shape]), |dim| dims.contains(&dim), three(&[x]).0, out.data());
        let ending = Ending { divisor: divisor(x, mean, dims), ..Ending::PLAIN };
        self.fold(Reduce { how: reduction.into(), ending, ..sum }, x.dtype.is_float());
    }

    /// Each row's sum of `exp(logit - largest)`.
    pub(super) fn logit_sum(&mut self, logits: &Operand, largest: &Operand, out: &Operand) {
        let classes = logits.width();
        let dims = [(out.elements(), [classes, 1, 0, 0]), (classes, [1, 0, 0, 0])];
        let sum = Reduce::sum(&dims, |dim| dim == 1, three(&[logits, largest]).0, out.data());
        self.fold(Reduce { term: Term::of(Function::ExpOfDifference, 2), ..sum }, true);
    }

    /// Sums a term over all the places that each element of `out` is broadcast to. The first input has them all.
    pub(super) fn unbroadcast(&mut self, term: Term, inputs: &[&Operand], out: &Operand) {
        let shape = &inputs[0].shape;
        let own: Shape =
            std::iter::repeat_n(1, shape.len() - out.shape.len()).chain(out.shape.iter().copied()).collect();
        if own == *shape {
            return self.map(term, inputs, &Operand { shape: own, ..out.clone() });
        }
        let (data, shapes) = three(inputs);
        let sum = Reduce::sum(&broadcast(shape, &shapes), |dim| own[dim] != shape[dim], data, out.data());
        self.fold(Reduce { term, ..sum }, true);
    }

    pub(super) fn sum_backward(&mut self, incoming: &Operand, mean: bool, dims: &[usize], out: &Operand) {
        let term = Term { function: Function::Shrink, scalar: divisor(out, mean, dims), inputs: 1 };
        self.map(term, &[&Operand { shape: flattened(&out.shape, dims), ..incoming.clone() }], out);
    }

    /// From the operand, the result and its gradient.
    pub(super) fn extreme_backward(&mut self, inputs: [&Operand; 3], dims: &[usize], out: &Operand) {
        let space = broadcast(&out.shape, &[&out.shape]);
        let reduce = Reduce::sum(&space, |dim| dims.contains(&dim), three(&inputs).0, out.data());
        self.launch(entry::extreme_backward, reduce.teams.blocks(), reduce);
    }

    pub(super) fn scan(&mut self, op: &Op, x: &Operand, dim: usize, out: &Operand) {
        let (kind, last) = match *op {
            Op::ArgExtreme { largest, last, .. } => (if largest { Scanned::Largest } else { Scanned::Smallest }, last),
            Op::Product { .. } => (Scanned::Product, false),
            _ => (Scanned::Sums, false),
        };
        let (length, inner) = (x.shape[dim], x.elements_from(dim + 1));
        // A thread takes a stretch, and then passes over the totals of the others.
        let teams = Teams::new(x.shape[..dim].iter().product::<usize>() * inner, 2 * length.isqrt(), inner);
        let scan = Scan { teams, length, inner: inner.into(), kind, last, x: x.data(), out: out.data() };
        self.launch(entry::scan, teams.blocks(), scan);
    }
}
