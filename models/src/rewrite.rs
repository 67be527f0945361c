//! Copying a graph node by node, with some nodes replaced.

use shardwright_ir::{self as ir, Builder, Graph, Node, Op, ValueId};

use crate::error::Result;

/// A graph that is not finished, so that it knows no factors and may have nodes that nothing needs.
pub(crate) struct Draft {
    pub(crate) builder: Builder,
    /// The name and value of each output, and whether it is batched.
    pub(crate) outputs: Vec<(String, ValueId, bool)>,
}

/// The copy so far.
pub(crate) struct Copier<'a> {
    pub(crate) old: &'a Graph,
    pub(crate) b: Builder,
    copies: Vec<Option<ValueId>>,
    /// For each old value, how often the nodes that are needed and the outputs read it.
    uses: Vec<usize>,
}

impl<'a> Copier<'a> {
    pub(crate) fn new(old: &'a Graph, outputs: impl Iterator<Item = ValueId>) -> Result<Self> {
        let mut uses = vec![0; old.values().len()];
        outputs.for_each(|output| uses[output.index()] += 1);
        for value in old.values().rev() {
            if uses[value.index()] > 0 {
                old.node(value).operands().iter().for_each(|operand| uses[operand.index()] += 1);
            }
        }
        let mut b = Builder::new();
        old.sizes().iter().try_for_each(|size| b.size(&size.name, size.bound).map(drop))?;
        Ok(Self { old, b, copies: vec![None; uses.len()], uses })
    }

    /// The inputs, and the values that an output depends on.
    pub(crate) fn needed(&self) -> Vec<ValueId> {
        self.old.values().filter(|&value| self.uses(value) > 0 || *self.old.node(value).op() == Op::Input).collect()
    }

    pub(crate) fn uses(&self, value: ValueId) -> usize {
        self.uses[value.index()]
    }

    /// What stands for an old value that has been passed.
    pub(crate) fn of(&self, value: ValueId) -> ValueId {
        self.copies[value.index()].expect("operands come before their users")
    }

    pub(crate) fn set(&mut self, value: ValueId, copy: ValueId) {
        self.copies[value.index()] = Some(copy);
    }

    /// The builder, in the module of an old value.
    pub(crate) fn beside(&mut self, value: ValueId) -> &mut Builder {
        self.b.at(self.old.node(value).path())
    }

    /// Copies a node as it is.
    pub(crate) fn copy(&mut self, value: ValueId) -> Result<ValueId, ir::Error> {
        let node = self.old.node(value);
        let operands: Vec<ValueId> = node.operands().iter().map(|&operand| self.of(operand)).collect();
        self.repeat(node, &operands)
    }

    /// Adds a node like an old one, on new operands.
    pub(crate) fn repeat(&mut self, node: &Node, operands: &[ValueId]) -> Result<ValueId, ir::Error> {
        let (name, ty) = (node.path(), node.ty());
        let sizes = ty.sizes().iter().copied();
        match node.op() {
            Op::Input => self.b.at("").input(name, ty.dtype(), sizes),
            Op::State => self.b.at("").state(name, ty.dtype(), sizes),
            Op::Parameter => self.b.at("").parameter(name, ty.dtype(), ty.shape(&[])),
            op => self.b.at(name).repeat(op, operands, ty),
        }
    }

    /// The constant as it is, but in the module of one of its users and for that one alone; or any other value's copy.
    pub(crate) fn own(&mut self, value: ValueId, user: ValueId) -> Result<ValueId, ir::Error> {
        match self.old.node(value).op() {
            Op::Constant(literal) => self.beside(user).constant(literal.clone()),
            _ => Ok(self.of(value)),
        }
    }

    pub(crate) fn finish(mut self, outputs: &[(String, ValueId, bool)]) -> Result<Graph> {
        for (name, value, batched) in outputs {
            if *batched { self.b.batched_output(name, *value) } else { self.b.output(name, *value) }?;
        }
        Ok(self.b.finish()?)
    }
}
