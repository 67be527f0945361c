//! A node whose op, attributes and outputs are all supported.

use std::collections::HashSet;

use shardwright_base::{Result, ensure};

use super::names::module_path;
use super::ops::{self, Rule, Takes};
use super::proto;
use super::refusals::Refusals;
use super::stored::{Stored, element_type};

#[derive(Clone, Debug)]
pub(super) enum Attribute {
    Int(i64),
    Ints(Vec<i64>),
    Float(f32),
    Floats(Vec<f32>),
    Text(String),
    Tensor(Stored),
}

#[derive(Clone, Debug)]
pub(super) struct Node {
    pub(super) rule: &'static Rule,
    pub(super) name: String,
    /// The path of its module.
    pub(super) path: String,
    /// An input that is left out has an empty name, and so has an output that nothing reads.
    pub(super) inputs: Vec<String>,
    pub(super) outputs: Vec<String>,
    attributes: Vec<(&'static str, Attribute)>,
}

/// What checking a node needs to know of its model.
pub(super) struct Context<'a> {
    pub(super) file: &'a [u8],
    pub(super) opset: i64,
    /// The names that a node or an output of the graph reads.
    pub(super) read: &'a HashSet<&'a str>,
    /// The domain and the name of each function that the file defines.
    pub(super) functions: &'a HashSet<(&'a str, &'a str)>,
}

impl Node {
    /// Adds all that is unsupported about a node to `refusals`. There is none if its op is.
    pub(super) fn new(node: &proto::Node, model: &Context<'_>, refusals: &mut Refusals) -> Result<Option<Self>> {
        let (op, place) = (&node.op, label(node));
        let is_standard = matches!(node.domain.as_str(), "" | "ai.onnx");
        let Some(rule) = ops::rule(op).filter(|_| is_standard) else {
            let name = if is_standard { op.clone() } else { format!("{}.{op}", node.domain) };
            if model.functions.contains(&(node.domain.as_str(), op.as_str())) {
                refusals.add_function(&name, place);
            } else {
                refusals.add(format!("the op {name}"), place);
            }
            return Ok(None);
        };
        if model.opset < rule.since {
            refusals.add_old(format!("{op} before opset {}", rule.since), place);
            return Ok(None);
        }
        let mut attributes = Vec::new();
        for given in &node.attributes {
            let name = &given.name;
            match rule.attributes.iter().find(|known| known.0 == name) {
                None => refusals.add(format!("the attribute `{name}` of {op}"), place),
                Some(&(name, takes)) => {
                    ensure!(
                        attributes.iter().all(|(other, _)| *other != name),
                        "the attribute `{name}` is there twice"
                    );
                    match attribute(given, takes, model.file)? {
                        Ok(value) => attributes.push((name, value)),
                        Err(value) => refusals.add(format!("{op} with `{name}` = {value}"), place),
                    }
                }
            }
        }
        let kept = |name: &String| if model.read.contains(name.as_str()) { name.clone() } else { String::new() };
        let outputs: Vec<String> = node.outputs.iter().map(kept).collect();
        for (index, _) in outputs.iter().enumerate().skip(rule.outputs).filter(|(_, name)| !name.is_empty()) {
            refusals.add(format!("output {index} of {op}"), place);
        }
        for (index, _) in node.inputs.iter().enumerate().skip(rule.inputs).filter(|(_, name)| !name.is_empty()) {
            refusals.add(format!("input {index} of {op}"), place);
        }
        let (name, inputs) = (place.to_owned(), node.inputs.clone());
        Ok(Some(Self { rule, name, path: module_path(node), inputs, outputs, attributes }))
    }

    pub(super) fn attribute(&self, name: &str) -> Option<&Attribute> {
        debug_assert!(self.rule.attributes.iter().any(|known| known.0 == name), "{} has no {name}", self.rule.op);
        self.attributes.iter().find(|given| given.0 == name).map(|given| &given.1)
    }

    /// Its attributes' values.
    pub(super) fn attributes(&self) -> impl Iterator<Item = &Attribute> {
        self.attributes.iter().map(|given| &given.1)
    }
}

/// What messages call a node: its name, or else its first output's.
pub(super) fn label(node: &proto::Node) -> &str {
    node.outputs.first().filter(|_| node.name.is_empty()).unwrap_or(&node.name)
}

/// An attribute's value, or else that value as text if it is not supported.
fn attribute(given: &proto::Attribute, takes: Takes, file: &[u8]) -> Result<Result<Attribute, String>> {
    let text = || String::from_utf8_lossy(&given.text).into_owned();
    let tensor = given.tensor.as_deref().filter(|_| given.kind == 4);
    Ok(match (takes, given.kind) {
        (Takes::Float, 1) => Ok(Attribute::Float(given.float)),
        (Takes::Int, 2) => Ok(Attribute::Int(given.int)),
        (Takes::OneOf(allowed), 2) if allowed.contains(&given.int) => Ok(Attribute::Int(given.int)),
        (Takes::OneOf(_), 2) => Err(given.int.to_string()),
        (Takes::Type, 2) => element_type(given.int).map(|_| Attribute::Int(given.int)),
        (Takes::Text(allowed), 3) if allowed.contains(&text().as_str()) => Ok(Attribute::Text(text())),
        (Takes::Text(_), 3) => Err(text()),
        (Takes::Floats, 6) => Ok(Attribute::Floats(given.floats.clone())),
        (Takes::Ints, 7) => Ok(Attribute::Ints(given.ints.clone())),
        _ => match tensor.filter(|_| matches!(takes, Takes::Tensor)) {
            Some(tensor) => match element_type(tensor.dtype.into()) {
                Ok(dtype) => Ok(Attribute::Tensor(Stored::new(tensor, dtype, file)?)),
                Err(name) => Err(format!("a tensor of {name}")),
            },
            None => Err("a value of another kind than the standard's".to_owned()),
        },
    })
}
