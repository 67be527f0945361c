//! Adds our ops to a graph of fixed sizes, and replaces each with its result where that is small and already known.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::path::Path;

use shardwright_base::{Result, ensure};
use shardwright_ir::{self as ir, Binary, Builder, DType, Literal, Op, Reduction, Tensor, TensorType, Unary, ValueId};

use super::fold;
use super::stored::{DataFiles, Stored};

/// The most elements of a result that is computed at import. A larger one, such as a long mask, is left to the ranks.
pub(super) const MAX_FOLDED: usize = 1 << 16;
/// The most elements of a list of indices or of a `Range`.
const MAX_CONSTANT: usize = 1 << 22;
/// Once a graph's constants have so many elements in all, only shapes are folded; at twice as many it is refused.
const FOLDING_BUDGET: usize = 1 << 25;

/// An op, its operands, and the type of its result.
type Folding = (Op, Vec<Literal>, TensorType);

/// Its methods take `&self`, so that calls to them nest.
pub(super) struct Emitter {
    builder: RefCell<Builder>,
    path: RefCell<String>,
    files: RefCell<DataFiles>,
    /// What each op on constants gave. Every layer of a model tends to derive the same mask.
    folded: RefCell<HashMap<Folding, ValueId>>,
    constant_elements: Cell<usize>,
}

impl Emitter {
    pub(super) fn new(model: &Path) -> Self {
        let (builder, path, folded, constant_elements) = Default::default();
        Self { builder, path, files: RefCell::new(DataFiles::new(model)), folded, constant_elements }
    }

    pub(super) fn into_builder(self) -> Builder {
        self.builder.into_inner()
    }

    /// Sets the module of the ops that follow.
    pub(super) fn enter(&self, path: &str) {
        path.clone_into(&mut self.path.borrow_mut());
    }

    pub(super) fn load(&self, stored: &Stored) -> Result<Tensor> {
        check_size(stored.elements())?;
        self.files.borrow_mut().load(stored)
    }

    pub(super) fn shape(&self, value: ValueId) -> Vec<usize> {
        self.builder.borrow().ty(value).shape(&[]).to_vec()
    }

    pub(super) fn dtype(&self, value: ValueId) -> DType {
        self.builder.borrow().ty(value).dtype()
    }

    /// A value's elements, if they are known.
    pub(super) fn known(&self, value: ValueId) -> Option<Literal> {
        match self.builder.borrow().graph().node(value).op() {
            Op::Constant(literal) => Some(literal.clone()),
            _ => None,
        }
    }

    /// Adds an input or a weight, under its full name.
    pub(super) fn source(&self, add: impl FnOnce(&mut Builder) -> Result<ValueId, ir::Error>) -> Result<ValueId> {
        Ok(add(self.builder.borrow_mut().at(""))?)
    }

    pub(super) fn constant(&self, tensor: Tensor) -> Result<ValueId> {
        self.constant_elements.set(self.constant_elements.get() + tensor.elements());
        let most = 2 * FOLDING_BUDGET;
        ensure!(self.constant_elements.get() <= most, "the graph's constants pass the limit of {most} elements");
        Ok(self.builder.borrow_mut().constant(tensor)?)
    }

    /// A number in the element type of a value.
    pub(super) fn scalar(&self, like: ValueId, number: f32) -> Result<ValueId> {
        self.constant(Tensor::from_f32(&[], &[number])?.cast(self.dtype(like))?)
    }

    /// An i64 vector of `element(0)`, `element(1)` and so on.
    pub(super) fn list(&self, length: usize, element: impl Fn(i64) -> i64) -> Result<ValueId> {
        check_size(length)?;
        self.constant(Tensor::from_i64(&[length], &(0..length as i64).map(element).collect::<Vec<_>>())?)
    }

    /// The same of f32.
    pub(super) fn float_list(&self, length: usize, element: impl Fn(usize) -> f32) -> Result<ValueId> {
        check_size(length)?;
        self.constant(Tensor::from_f32(&[length], &(0..length).map(element).collect::<Vec<_>>())?)
    }

    /// Adds one op.
    pub(super) fn op(&self, add: impl FnOnce(&mut Builder) -> Result<ValueId, ir::Error>) -> Result<ValueId> {
        let value = add(self.builder.borrow_mut().at(&self.path.borrow()))?;
        let node = self.builder.borrow().graph().node(value).clone();
        let ty = node.ty();
        if ty.elements() == 0 {
            return self.constant(Tensor::zeros(ty.dtype(), &ty.shape(&[]))?);
        }
        let most = if self.constant_elements.get() < FOLDING_BUDGET { MAX_FOLDED } else { ir::MAX_DIMS };
        let small = |literal: &Literal| literal.tensor().elements() <= most;
        let known = node.operands().iter().map(|&operand| self.known(operand).filter(small));
        let Some(operands) = known.collect::<Option<Vec<_>>>().filter(|_| ty.elements() <= most) else {
            return Ok(value);
        };
        let key = (node.op().clone(), operands, ty.clone());
        if let Some(&known) = self.folded.borrow().get(&key) {
            return Ok(known);
        }
        let tensors: Vec<&Tensor> = key.1.iter().map(Literal::tensor).collect();
        let value = fold::evaluate(node.op(), &tensors, ty)?.map_or(Ok(value), |tensor| self.constant(tensor))?;
        self.folded.borrow_mut().insert(key, value);
        Ok(value)
    }

    pub(super) fn unary(&self, function: Unary, x: ValueId) -> Result<ValueId> {
        self.op(|b| b.unary(function, x))
    }

    /// ONNX has no op on two element types, and a mix of them would change the result's.
    pub(super) fn binary(&self, function: Binary, x: ValueId, y: ValueId) -> Result<ValueId> {
        let (first, second) = (self.dtype(x), self.dtype(y));
        ensure!(first == second, "its operands must have one element type, and have {first} and {second}");
        self.op(|b| b.binary(function, x, y))
    }

    /// A function of each element and a number.
    pub(super) fn with(&self, function: Binary, x: ValueId, number: f32) -> Result<ValueId> {
        self.binary(function, x, self.scalar(x, number)?)
    }

    pub(super) fn choose(&self, condition: ValueId, x: ValueId, y: ValueId) -> Result<ValueId> {
        self.op(|b| b.choose(condition, x, y))
    }

    pub(super) fn cast(&self, x: ValueId, dtype: DType) -> Result<ValueId> {
        if self.dtype(x) == dtype { Ok(x) } else { self.op(|b| b.cast(x, dtype)) }
    }

    pub(super) fn reshape(&self, x: ValueId, shape: &[usize]) -> Result<ValueId> {
        let own = self.shape(x);
        if own.contains(&0) && shape.contains(&0) {
            return self.constant(Tensor::zeros(self.dtype(x), shape)?);
        }
        if own == shape { Ok(x) } else { self.op(|b| b.reshape(x, shape.iter().copied())) }
    }

    /// A vector as a tensor of so many dims, which lies along one of them.
    pub(super) fn along(&self, vector: ValueId, dim: usize, dims: usize) -> Result<ValueId> {
        let length = self.shape(vector).iter().product();
        self.reshape(vector, &(0..dims).map(|other| if other == dim { length } else { 1 }).collect::<Vec<_>>())
    }

    pub(super) fn expand(&self, x: ValueId, shape: &[usize]) -> Result<ValueId> {
        if self.shape(x) == shape { Ok(x) } else { self.op(|b| b.expand(x, shape.iter().copied())) }
    }

    pub(super) fn transpose(&self, x: ValueId, order: &[usize]) -> Result<ValueId> {
        self.op(|b| b.transpose(x, order))
    }

    /// `count` elements of a dim, from `start` on and `step` apart.
    pub(super) fn stepped(&self, x: ValueId, dim: usize, start: i64, count: usize, step: i64) -> Result<ValueId> {
        match (count, step) {
            (_, 1) if count == self.shape(x)[dim] && start == 0 => Ok(x),
            (0, _) => self.op(|b| b.slice(x, dim, 0..0)),
            (1, _) | (_, 1) => self.op(|b| b.slice(x, dim, start as usize..(start as usize).saturating_add(count))),
            _ => self.gather(x, self.list(count, |index| start + index * step)?, dim),
        }
    }

    /// Known indices are checked here, so that a sequence that outruns a table of positions fails before any run.
    pub(super) fn gather(&self, x: ValueId, indices: ValueId, dim: usize) -> Result<ValueId> {
        for index in self.known(indices).iter().flat_map(|known| known.tensor().to_i64()) {
            fold::index(index, self.shape(x)[dim])?;
        }
        self.op(|b| b.gather(x, indices, dim))
    }

    pub(super) fn concat(&self, parts: &[ValueId], dim: usize) -> Result<ValueId> {
        if let [only] = parts { Ok(*only) } else { self.op(|b| b.concat(parts, dim)) }
    }

    /// The dims stay, with size 1.
    pub(super) fn reduce(&self, reduction: Reduction, x: ValueId, dims: &[usize]) -> Result<ValueId> {
        if dims.is_empty() { Ok(x) } else { self.op(|b| b.reduce(reduction, x, dims, true)) }
    }

    /// The dims stay, with size 1.
    pub(super) fn mean(&self, x: ValueId, dims: &[usize]) -> Result<ValueId> {
        if dims.is_empty() { Ok(x) } else { self.op(|b| b.mean(x, dims, true)) }
    }
}

fn check_size(elements: usize) -> Result<()> {
    ensure!(elements <= MAX_CONSTANT, "a constant of {elements} elements is over the limit of {MAX_CONSTANT}");
    Ok(())
}
