//! Copying a graph node by node, with some nodes replaced.

use crate::{Builder, Error, Graph, Node, Op, ValueId};

/// A graph that is not finished, so that it knows no factors and may have nodes that nothing needs.
pub struct Draft {
    pub builder: Builder,
    /// The name and value of each output, and whether it is batched.
    pub outputs: Vec<(String, ValueId, bool)>,
}

/// The copy so far.
pub struct Copier<'a> {
    pub old: &'a Graph,
    pub b: Builder,
    copies: Vec<Option<ValueId>>,
    /// For each old value, how often the nodes that are needed and the outputs read it.
    uses: Vec<usize>,
}

impl<'a> Copier<'a> {
    pub fn new(old: &'a Graph, outputs: impl Iterator<Item = ValueId>) -> Result<Self, Error> {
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
    pub fn needed(&self) -> Vec<ValueId> {
        self.old.values().filter(|&value| self.uses(value) > 0 || *self.old.node(value).op() == Op::Input).collect()
    }

    pub fn uses(&self, value: ValueId) -> usize {
        self.uses[value.index()]
    }

    /// What stands for an old value that has been passed.
    pub fn of(&self, value: ValueId) -> ValueId {
        self.copies[value.index()].expect("operands come before their users")
    }

    pub fn set(&mut self, value: ValueId, copy: ValueId) {
        self.copies[value.index()] = Some(copy);
    }

    /// The builder, in the module of an old value.
    pub fn beside(&mut self, value: ValueId) -> &mut Builder {
        self.b.at(self.old.node(value).path())
    }

    /// Copies a node as it is.
    pub fn copy(&mut self, value: ValueId) -> Result<ValueId, Error> {
        let node = self.old.node(value);
        let operands: Vec<ValueId> = node.operands().iter().map(|&operand| self.of(operand)).collect();
        self.repeat(node, &operands)
    }

    /// Adds a node like an old one, on new operands.
    pub fn repeat(&mut self, node: &Node, operands: &[ValueId]) -> Result<ValueId, Error> {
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
    pub fn own(&mut self, value: ValueId, user: ValueId) -> Result<ValueId, Error> {
        match self.old.node(value).op() {
            Op::Constant(literal) => self.beside(user).constant(literal.clone()),
            _ => Ok(self.of(value)),
        }
    }

    pub fn finish(mut self, outputs: &[(String, ValueId, bool)]) -> Result<Graph, Error> {
        for (name, value, batched) in outputs {
            if *batched { self.b.batched_output(name, *value) } else { self.b.output(name, *value) }?;
        }
        self.b.finish()
    }
}
