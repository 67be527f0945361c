//! Functions of up to three broadcast elements, their gradients, and the terms of a reduction between ranks.

use std::mem::offset_of;

use shardwright_ir::{Binary, DType, Error, Reduction, Unary};

use super::abi::{enums, structs};
use super::common::{BATCH_QUADS, Data, Fold, Walk, broadcast};
use super::dispatch::Backward;
use super::fault::Alarm;
use super::fusion::Fusable;
use super::modules::entry;
use super::step::Patch;
use super::{Address, Operand, Script, THREADS, no_kernel};

/// The most terms that one launch combines.
const TERMS: usize = 32;

enums! {
    /// Those from `Gelu` on have a kernel of their own.
    Function {
        Scale, Shrink, Offset, Neg, Abs, Relu, Silu, GeluTanh, Sigmoid, Tanh, Exp, Sqrt, Add, Sub, Mul, Div, Max, Min,
        Square, ExpOfDifference, AbsSlope, ReluSlope, SiluSlope, GeluTanhSlope, SigmoidSlope, TanhSlope, ExpSlope,
        SqrtSlope, DivisorSlope, MaxSlope, MinSlope, IsNan, Not, Equal, Less, LessOrEqual,
        Gelu, Erf, Log, Softplus, Sin, Cos, Reciprocal, Floor, Round, Sign, Pow, Rem, Mod,
    }
}

structs! {
    /// A function, with its constant and the number of its inputs.
    Term { function: Function, scalar: f32, inputs: i32 }

    /// The walk's tensors are the inputs, and then the result.
    Map { walk: Walk, term: Term, inputs: [Data; 3], out: Data }

    Exact { map: Map, alarm: Alarm }

    Combine { elements: usize, how: Fold, count: i32, terms: [Address; TERMS], out: Data }
}

/// Matches variants with the [`Function`]s of the same names.
macro_rules! namesake {
    ($function:expr, $kind:ident: $($name:ident)*) => {
        match $function {
            $($kind::$name => Function::$name,)*
            other => return Err(no_kernel(&other)),
        }
    };
}

impl Term {
    pub(super) fn of(function: Function, inputs: i32) -> Self {
        Self { function, scalar: 0.0, inputs }
    }

    pub(super) fn scale(scalar: f32) -> Self {
        Self { function: Function::Scale, scalar, inputs: 1 }
    }

    pub(super) fn unary(function: Unary) -> Result<Self, Error> {
        let function = match function {
            Unary::Scale(factor) => return Ok(Self::scale(factor.get())),
            Unary::Offset(offset) => return Ok(Self { function: Function::Offset, scalar: offset.get(), inputs: 1 }),
            other => {
                namesake!(other, Unary: Neg Abs Relu Silu GeluTanh Sigmoid Tanh Exp Sqrt Gelu Erf Log Softplus Sin Cos
                Reciprocal Floor Round Sign IsNan Not)
            }
        };
        Ok(Self::of(function, 1))
    }

    pub(super) fn binary(function: Binary) -> Result<Self, Error> {
        Ok(Self::of(namesake!(function, Binary: Add Sub Mul Div Max Min Pow Rem Mod Equal Less LessOrEqual), 2))
    }

    /// The operand's gradient, from the result's and the operand.
    pub(super) fn slope(function: Unary) -> Result<Self, Error> {
        let slope = match function {
            Unary::Abs => Function::AbsSlope,
            Unary::Relu => Function::ReluSlope,
            Unary::Silu => Function::SiluSlope,
            Unary::GeluTanh => Function::GeluTanhSlope,
            Unary::Sigmoid => Function::SigmoidSlope,
            Unary::Tanh => Function::TanhSlope,
            Unary::Exp => Function::ExpSlope,
            Unary::Sqrt => Function::SqrtSlope,
            other => return Err(no_kernel(&other)),
        };
        Ok(Self::of(slope, 2))
    }
}

/// Up to three tensors, where one that is missing has no elements to read.
pub(super) fn three<'a>(inputs: &[&'a Operand]) -> ([Data; 3], [&'a [usize]; 3]) {
    let input = |index: usize| inputs.get(index).copied();
    (
        [0, 1, 2].map(|index| Data::optional(input(index))),
        [0, 1, 2].map(|index| input(index).map_or(&[][..], |x| &x.shape)),
    )
}

impl Map {
    fn new(term: Term, inputs: &[&Operand], out: &Operand, grain: usize) -> Self {
        let (inputs, [x, y, z]) = three(inputs);
        Self { walk: Walk::new(&broadcast(&out.shape, &[x, y, z, &out.shape]), grain), term, inputs, out: out.data() }
    }

    /// Whether `map_dense` takes it.
    fn is_dense(&self) -> bool {
        use Function::{Add, GeluTanh, GeluTanhSlope, Mul, Scale, Silu, SiluSlope};
        let is_dense = |input: usize| self.walk.is_dense_in(input) && self.inputs[input].is_aligned();
        matches!(self.term.function, Scale | Add | Mul | Silu | SiluSlope | GeluTanh | GeluTanhSlope)
            && self.out.is_aligned()
            && (0..self.term.inputs as usize).all(is_dense)
    }
}

impl Script {
    fn map_quads(&mut self, map: Map, patch: Patch) {
        let (kernel, quads) = if map.is_dense() { (entry::map_dense, BATCH_QUADS) } else { (entry::map, THREADS) };
        self.latest = (map.is_dense() && matches!(patch, Patch::None)).then(|| Fusable::Map(Box::new(map)));
        self.launch_patched(kernel, [map.walk.items.div_ceil(quads), 1], map, patch);
    }

    pub(super) fn map(&mut self, term: Term, inputs: &[&Operand], out: &Operand) {
        if !(out.dtype.is_float() && inputs[0].dtype.is_float()) {
            let exact = Exact { map: Map::new(term, inputs, out, 1), alarm: self.alarm };
            self.each(entry::map_exact, out.elements(), exact);
        } else if term.function as i32 >= Function::Gelu as i32 {
            self.each(entry::map_rare, out.elements(), Map::new(term, inputs, out, 1));
        } else {
            self.map_quads(Map::new(term, inputs, out, 4), Patch::None);
        }
    }

    pub(super) fn accumulate(&mut self, x: &Operand, restart: bool, out: &Operand) {
        let map = Map::new(Term::of(Function::Add, 2), &[x, out], out, 4);
        let patch = if restart { Patch::Restart(offset_of!(Map, term)) } else { Patch::None };
        self.map_quads(map, patch);
    }

    pub(super) fn binary_backward(&mut self, call: &Backward<'_>, function: Binary) -> Result<(), Error> {
        let side = call.wanted[0];
        let term = match (function, side) {
            (Binary::Sub, 1) => Term::scale(-1.0),
            (Binary::Add | Binary::Sub, _) => Term::scale(1.0),
            (Binary::Mul, _) => Term::of(Function::Mul, 2),
            (Binary::Div, 0) => Term::of(Function::Div, 2),
            (Binary::Div, _) => Term::of(Function::DivisorSlope, 3),
            (Binary::Max, _) => Term::of(Function::MaxSlope, 3),
            (Binary::Min, _) => Term::of(Function::MinSlope, 3),
            (other, _) => return Err(no_kernel(&other)),
        };
        let all = [Ok(call.incoming), call.tensor(side ^ 1), call.tensor(side)];
        let inputs = all.into_iter().take(term.inputs as usize).collect::<Result<Vec<_>, _>>()?;
        self.unbroadcast(term, &inputs, &call.outs[0]);
        Ok(())
    }

    /// Combines the terms of a reduction in their order, in f32. Up to 32 of them round only once.
    pub fn combine(
        &mut self,
        (reduction, dtype): (Reduction, DType),
        terms: &[Address],
        out: Address,
        elements: usize,
    ) {
        let (first, rest) = terms.split_at(terms.len().min(TERMS));
        let later = rest.chunks(TERMS - 1).map(|more| [&[out], more].concat());
        for terms in [first.to_vec()].into_iter().chain(later) {
            let (count, terms) =
                (terms.len() as i32, std::array::from_fn(|index| terms.get(index).copied().unwrap_or(0)));
            let combine = Combine { elements, how: reduction.into(), count, terms, out: Data::new(out, dtype) };
            self.each(entry::combine, elements.div_ceil(4), combine);
        }
    }
}
