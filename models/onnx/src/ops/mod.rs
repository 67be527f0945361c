//! Each ONNX op in terms of ours. A file here has a table of its ops, and the functions that the table names.

mod attention;
mod indexing;
mod layers;
mod pointwise;
mod reduce;
mod resize;
mod rotary;
mod shape;

use std::ops::Deref;

use shardwright_base::{Error, Result, ensure};
use shardwright_ir::{DType, Literal, ValueId};

use super::emit::Emitter;
use super::node::{Attribute, Node};

/// The values that an attribute may have.
#[derive(Clone, Copy, Debug)]
pub(super) enum Takes {
    Int,
    OneOf(&'static [i64]),
    /// The number of an element type.
    Type,
    Ints,
    Float,
    Floats,
    Text(&'static [&'static str]),
    Tensor,
}

const FLAG: Takes = Takes::OneOf(&[0, 1]);
/// So many inputs or outputs are as many as there are.
const ANY: usize = usize::MAX;

#[derive(Clone, Copy, Debug)]
enum Lower {
    One(fn(&Call<'_>) -> Result<ValueId>),
    Several(fn(&Call<'_>) -> Result<Vec<ValueId>>),
}

/// All that is supported of one op.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rule {
    pub(super) op: &'static str,
    /// The opset that began the definition in force at opset 11, or else the op's first.
    pub(super) since: i64,
    /// The most inputs and outputs.
    pub(super) inputs: usize,
    pub(super) outputs: usize,
    pub(super) attributes: &'static [(&'static str, Takes)],
    /// The inputs whose elements must be known at import.
    pub(super) statics: &'static [usize],
    /// Whether it becomes several ops, between which 16 bits would round too often.
    in_f32: bool,
    lower: Lower,
}

const fn op(op: &'static str, since: i64, inputs: usize, lower: fn(&Call<'_>) -> Result<ValueId>) -> Rule {
    Rule { op, since, inputs, outputs: 1, attributes: &[], statics: &[], in_f32: false, lower: Lower::One(lower) }
}

const fn several(
    op: &'static str,
    since: i64,
    [inputs, outputs]: [usize; 2],
    lower: fn(&Call<'_>) -> Result<Vec<ValueId>>,
) -> Rule {
    Rule { op, since, inputs, outputs, attributes: &[], statics: &[], in_f32: false, lower: Lower::Several(lower) }
}

impl Rule {
    const fn takes(self, attributes: &'static [(&'static str, Takes)]) -> Self {
        Self { attributes, ..self }
    }

    const fn knowing(self, statics: &'static [usize]) -> Self {
        Self { statics, ..self }
    }

    const fn in_f32(self) -> Self {
        Self { in_f32: true, ..self }
    }

    /// Whether the results depend on an input's elements, and not on its type alone.
    pub(super) fn reads(&self, input: usize) -> bool {
        !matches!((self.op, input), ("Shape" | "Size", _) | ("CastLike", 1))
    }
}

pub(super) fn rules() -> impl Iterator<Item = &'static Rule> {
    let tables = [
        pointwise::RULES,
        shape::RULES,
        indexing::RULES,
        reduce::RULES,
        layers::RULES,
        resize::RULES,
        attention::RULES,
        rotary::RULES,
    ];
    tables.into_iter().flatten()
}

pub(super) fn rule(op: &str) -> Option<&'static Rule> {
    rules().find(|rule| rule.op == op)
}

/// Adds a node's ops, and gives its outputs.
pub(super) fn lower(emitter: &Emitter, node: &Node, opset: i64, inputs: Vec<Option<ValueId>>) -> Result<Vec<ValueId>> {
    let mut call = Call { emitter, node, opset, inputs };
    let is_narrow = |value: ValueId| matches!(emitter.dtype(value), DType::Bf16 | DType::F16);
    let narrow = call.optional(0).filter(|&x| node.rule.in_f32 && is_narrow(x)).map(|x| emitter.dtype(x));
    for input in call.inputs.iter_mut().flatten().filter(|input| narrow.is_some() && is_narrow(**input)) {
        *input = emitter.cast(*input, DType::F32)?;
    }
    match node.rule.lower {
        Lower::One(lower) => Ok(vec![lower(&call).and_then(|y| narrow.map_or(Ok(y), |dtype| emitter.cast(y, dtype)))?]),
        Lower::Several(lower) => lower(&call),
    }
}

/// A node with its inputs. It has the emitter's methods too.
struct Call<'a> {
    emitter: &'a Emitter,
    node: &'a Node,
    opset: i64,
    inputs: Vec<Option<ValueId>>,
}

impl Deref for Call<'_> {
    type Target = Emitter;

    fn deref(&self) -> &Emitter {
        self.emitter
    }
}

impl Call<'_> {
    fn optional(&self, index: usize) -> Option<ValueId> {
        self.inputs.get(index).copied().flatten()
    }

    fn input(&self, index: usize) -> Result<ValueId> {
        self.optional(index).ok_or_else(|| Error::bad(format!("its input {index} is missing")))
    }

    fn x(&self) -> Result<ValueId> {
        self.input(0)
    }

    /// Every input, of which there is at least one.
    fn all(&self) -> Result<Vec<ValueId>> {
        (0..self.inputs.len().max(1)).map(|index| self.input(index)).collect()
    }

    /// The elements of an input that decides a shape.
    fn fixed(&self, index: usize) -> Result<Option<Literal>> {
        debug_assert!(self.node.rule.statics.contains(&index), "input {index} of {} is not static", self.node.rule.op);
        let unknown = || {
            let name = &self.node.inputs[index];
            Error::bad(format!("its input `{name}` decides a shape, and cannot be computed before a run"))
                .help("shapes may depend on other shapes, and on small constants and inputs; export it with fixed ones")
        };
        self.optional(index).map(|value| self.known(value).ok_or_else(unknown)).transpose()
    }

    fn fixed_ints(&self, index: usize) -> Result<Option<Vec<i64>>> {
        let known = self.fixed(index)?;
        ensure!(known.iter().all(|known| !known.tensor().dtype().is_float()), "its input {index} must hold integers");
        Ok(known.map(|known| known.tensor().to_i64()))
    }

    fn required_ints(&self, index: usize) -> Result<Vec<i64>> {
        self.input(index)?;
        Ok(self.fixed_ints(index)?.unwrap_or_default())
    }

    fn fixed_int(&self, index: usize) -> Result<Option<i64>> {
        let given = self.fixed_ints(index)?;
        ensure!(given.iter().all(|given| given.len() == 1), "its input {index} must be one number");
        Ok(given.map(|given| given[0]))
    }

    /// A list that earlier opsets have as an attribute, and later ones as an input.
    fn listed(&self, name: &str, index: usize) -> Result<Option<Vec<i64>>> {
        let (old, new) = (self.ints(name), self.fixed_ints(index)?);
        ensure!(old.is_none() || new.is_none(), "it has `{name}` both as an attribute and as an input");
        Ok(new.or(old.map(<[i64]>::to_vec)))
    }

    fn int(&self, name: &str) -> Option<i64> {
        if let Some(Attribute::Int(value)) = self.node.attribute(name) { Some(*value) } else { None }
    }

    fn required(&self, name: &str) -> Result<i64> {
        self.int(name).ok_or_else(|| Error::bad(format!("its attribute `{name}` is missing")))
    }

    fn flag(&self, name: &str) -> bool {
        self.int(name) == Some(1)
    }

    fn ints(&self, name: &str) -> Option<&[i64]> {
        if let Some(Attribute::Ints(values)) = self.node.attribute(name) { Some(values) } else { None }
    }

    fn float(&self, name: &str, default: f32) -> f32 {
        if let Some(Attribute::Float(value)) = self.node.attribute(name) { *value } else { default }
    }

    /// A text attribute. The default is the first that its rule lists.
    fn text(&self, name: &str) -> &str {
        match (self.node.attribute(name), self.node.rule.attributes.iter().find(|known| known.0 == name)) {
            (Some(Attribute::Text(text)), _) => text,
            (_, Some((_, Takes::Text([default, ..])))) => default,
            _ => "",
        }
    }

    /// The dim of the first input that the attribute `axis` names.
    fn axis(&self, default: i64) -> Result<usize> {
        dim(self.int("axis").unwrap_or(default), self.shape(self.x()?).len())
    }
}

/// The dim that an axis names, which may count from the end.
fn dim(axis: i64, dims: usize) -> Result<usize> {
    super::fold::index(axis, dims).map_err(|_| Error::bad(format!("there is no axis {axis} among {dims} dims")))
}

/// The same of several axes, which must differ.
fn dims(axes: &[i64], count: usize) -> Result<Vec<usize>> {
    ensure!(axes.len() <= count, "it lists {} axes of {count} dims", axes.len());
    let dims = axes.iter().map(|&axis| dim(axis, count)).collect::<Result<Vec<_>>>()?;
    ensure!((0..dims.len()).all(|at| !dims[..at].contains(&dims[at])), "the axes {axes:?} name a dim twice");
    Ok(dims)
}

/// Numbers that are lengths, none of which is over what a tensor may have.
fn lengths(numbers: &[i64]) -> Result<Vec<usize>> {
    let length = |&number: &i64| {
        let length = usize::try_from(number).ok().filter(|&length| length <= shardwright_ir::MAX_ELEMENTS);
        length.ok_or_else(|| Error::bad(format!("{number} is not a length")))
    };
    numbers.iter().map(length).collect()
}
