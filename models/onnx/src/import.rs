//! Goes through a model's nodes in order, at given sizes.

use std::collections::{BTreeMap, HashMap, HashSet};

use shardwright_base::{Error, Result, ensure};
use shardwright_ir::rewrite::Draft;
use shardwright_ir::{Tensor, ValueId};

use super::emit::Emitter;
use super::node::Node;
use super::{Onnx, ops};
use crate::input::{Input, Length};

/// The values whose elements, and not only their shapes, must be known while the graph is built.
pub(super) fn static_values(nodes: &[Node]) -> HashSet<String> {
    let mut needed = HashSet::new();
    for node in nodes.iter().rev() {
        let is_needed = node.outputs.iter().any(|name| needed.contains(name));
        let is_static = |index: usize| node.rule.statics.contains(&index) || (is_needed && node.rule.reads(index));
        let inputs = node.inputs.iter().enumerate().filter(|(index, name)| !name.is_empty() && is_static(*index));
        needed.extend(inputs.map(|(_, name)| name.clone()));
    }
    needed
}

struct Import<'a> {
    model: &'a Onnx,
    emitter: Emitter,
    values: HashMap<&'a str, ValueId>,
}

pub(super) fn draft(model: &Onnx, dims: &BTreeMap<String, usize>, given: &BTreeMap<String, Tensor>) -> Result<Draft> {
    let mut import = Import { model, emitter: Emitter::new(&model.path), values: HashMap::new() };
    let mut batches = Vec::new();
    for input in &model.inputs {
        let value = import.input(input, dims, given)?;
        batches.extend(import.emitter.shape(value).first().copied().filter(|_| !input.is_static));
        import.define(&input.name, value)?;
    }
    for node in &model.nodes {
        import.node(node).map_err(|error| error.within(format!("the {} `{}`", node.rule.op, node.name)))?;
    }
    let mut outputs = Vec::new();
    for (name, declared) in &model.outputs {
        let value = import.value(name)?;
        let dtype = import.emitter.dtype(value);
        let declared = declared.unwrap_or(dtype);
        ensure!(dtype == declared, "the output `{name}` is declared as {declared}, but its node gives {dtype}");
        let batched = import.emitter.shape(value).first().is_some_and(|length| batches.contains(length));
        outputs.push((name.clone(), value, batched));
    }
    Ok(Draft { builder: import.emitter.into_builder(), outputs })
}

impl<'a> Import<'a> {
    fn input(
        &self,
        Input { name, dtype, dims, is_static }: &Input,
        lengths: &BTreeMap<String, usize>,
        given: &BTreeMap<String, Tensor>,
    ) -> Result<ValueId> {
        if *is_static {
            let missing = || {
                Error::bad(format!("the elements of the input `{name}` decide shapes, and are not known"))
                    .help("give them with --input")
            };
            return self.emitter.constant(given.get(name).ok_or_else(missing)?.cast(*dtype)?);
        }
        let length = |dim: &Length| match dim {
            Length::Fixed(length) => Ok(*length),
            Length::Named(name) => lengths.get(name).copied().ok_or_else(|| {
                Error::bad(format!("the dim `{name}` has no length")).help(format!("give it with --dim {name}=N"))
            }),
        };
        let shape = dims.iter().map(length).collect::<Result<Vec<_>>>()?;
        self.emitter.source(|b| b.input(name, *dtype, shape))
    }

    fn define(&mut self, name: &'a str, value: ValueId) -> Result<()> {
        let is_new = !self.model.initializers.contains_key(name) && self.values.insert(name, value).is_none();
        ensure!(is_new, "two tensors are named `{name}`");
        Ok(())
    }

    /// An initializer joins the graph where it is first read, so that a layer's nodes stay together.
    fn value(&mut self, name: &'a str) -> Result<ValueId> {
        if let Some(&value) = self.values.get(name) {
            return Ok(value);
        }
        let Some(initializer) = self.model.initializers.get(name) else {
            return Err(
                Error::bad(format!("nothing before it makes `{name}`")).help("check the file with onnx.checker")
            );
        };
        let stored = &initializer.stored;
        let value = match &initializer.weight {
            Some(ours) => self.emitter.source(|b| b.parameter(ours, stored.dtype, stored.shape.iter().copied()))?,
            None => self.emitter.constant(self.emitter.load(stored)?)?,
        };
        self.values.insert(name, value);
        Ok(value)
    }

    fn node(&mut self, node: &'a Node) -> Result<()> {
        if node.outputs.iter().all(String::is_empty) {
            return Ok(());
        }
        let inputs = node.inputs.iter().map(|name| (!name.is_empty()).then(|| self.value(name)).transpose());
        let inputs = inputs.collect::<Result<_>>()?;
        self.emitter.enter(&node.path);
        let mut results = ops::lower(&self.emitter, node, self.model.opset, inputs)?.into_iter();
        for (index, name) in node.outputs.iter().enumerate() {
            match results.next() {
                _ if name.is_empty() => {}
                Some(value) => self.define(name, value)?,
                None => return Err(Error::bad(format!("it has no output {index}"))),
            }
        }
        Ok(())
    }
}
