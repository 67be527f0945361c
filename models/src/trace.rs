//! A PyTorch module, as the Python package recorded it. It can be planned for any batch, and only PyTorch can run it.
//!
//! Traces are stored in plan files, so these types change only with the version.

use serde::Deserialize;
use shardwright_base::ensure;
use shardwright_ir::{Builder, DType, Foreign, Graph, ValueId};

use crate::error::{Error, Result};
use crate::files::Files;
use crate::json::Fields;
use crate::plain::Plain;
use crate::{Checkpoint, Dim, ForwardShape, InputSpec};

const FORMAT: &str = "shardwright-trace";
/// The latest version. Version 2 adds `is_frozen`.
const VERSION: u64 = 2;
const BATCH: &str = "batch";

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Trace {
    #[serde(rename = "format")]
    _format: String,
    #[serde(rename = "version")]
    _version: u64,
    /// The example's batch, unless the module takes no other.
    batch: Option<usize>,
    /// The path of each module, as often as it was called.
    calls: Vec<String>,
    nodes: Vec<Node>,
    /// In training, the first is the loss.
    outputs: Vec<usize>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Node {
    /// `input`, `parameter`, `linear` or `embedding` for all that a module of that class does, or a function's name.
    op: String,
    path: String,
    dtype: Element,
    /// For one sample.
    shape: Vec<usize>,
    batch_dim: Option<usize>,
    #[serde(default)]
    operands: Vec<usize>,
    /// Set for a function.
    function: Option<Function>,
    /// Set for a weight that needs no gradient.
    #[serde(default)]
    is_frozen: bool,
}

/// The fields of [`Foreign`], with `flops` for one sample.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Function {
    splits: Vec<Vec<Option<usize>>>,
    is_batched: bool,
    flops: u64,
    saved: Vec<usize>,
    is_view: bool,
    is_linear: bool,
    has_gradient: bool,
    overwrites: Vec<String>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Element {
    Float,
    Integer,
    Bool,
}

impl Node {
    fn dtype(&self, compute: DType) -> DType {
        match self.dtype {
            Element::Float if self.shape.is_empty() && self.function.is_some() => DType::F32,
            Element::Float => compute,
            Element::Integer => DType::I32,
            Element::Bool => DType::Bool,
        }
    }

    fn add(&self, b: &mut Builder, operands: &[ValueId], batch: usize, compute: DType) -> Result<ValueId> {
        let length = |(dim, &length): (usize, &usize)| {
            if self.batch_dim == Some(dim) { length.saturating_mul(batch) } else { length }
        };
        let (shape, dtype) = (self.shape.iter().enumerate().map(length), self.dtype(compute));
        Ok(match (&self.function, self.op.as_str(), operands) {
            (Some(function), name, _) => {
                let foreign = Foreign {
                    name: name.to_owned(),
                    splits: function.splits.clone(),
                    is_batched: function.is_batched,
                    flops: function.flops.saturating_mul(batch as u64),
                    saved: function.saved.clone(),
                    is_view: function.is_view,
                    is_linear: function.is_linear,
                    has_gradient: function.has_gradient,
                    overwrites: function.overwrites.clone(),
                };
                b.at(&self.path).foreign(foreign, operands, dtype, shape)?
            }
            (None, "input", []) => b.at("").input(&self.path, dtype, shape)?,
            (None, "parameter", []) => {
                let weight = b.at("").parameter(&self.path, dtype, shape)?;
                if self.is_frozen {
                    b.freeze(weight);
                }
                weight
            }
            (None, "linear", &[x, weight, ref bias @ ..]) if bias.len() < 2 => {
                b.at(&self.path).linear(x, weight, bias.first().copied())?
            }
            (None, "embedding", &[table, ids]) => b.at(&self.path).embedding(table, ids, dtype)?,
            (None, op, _) => return Err(Error::bad(format!("the trace has a `{op}` of {} operands", operands.len()))),
        })
    }
}

impl Trace {
    /// The trace that a description is, unless it is a config.
    pub(crate) fn described(fields: &Fields, text: &str) -> Result<Option<Self>> {
        if fields.get("format").is_none_or(|format| format != FORMAT) {
            return Ok(None);
        }
        let version = fields.get("version").and_then(|version| version.as_u64()).unwrap_or(0);
        ensure!((1..=VERSION).contains(&version), "the trace has version {version}, and this release reads up to {VERSION}"; "plan again");
        serde_json::from_str(text).map(Some).map_err(|error| Error::bad(format!("invalid trace: {error}")))
    }
}

impl Plain for Trace {
    fn inputs(&self) -> Vec<InputSpec> {
        let spec = |node: &Node| {
            let dim = |(dim, &length)| match self.batch.filter(|_| node.batch_dim == Some(dim)) {
                Some(batch) => Dim::Named { name: BATCH.to_owned(), default: Some(batch) },
                None => Dim::Fixed(length),
            };
            let dims = node.shape.iter().enumerate().map(dim).collect();
            InputSpec { name: node.path.clone(), dtype: node.dtype(DType::F32), dims, is_static: false }
        };
        self.nodes.iter().filter(|node| node.op == "input" && node.function.is_none()).map(spec).collect()
    }

    fn graph(&self, shape: &ForwardShape, _: Option<&Checkpoint>) -> Result<Graph> {
        let (mut b, mut values) = (Builder::new(), Vec::new());
        let batch = shape.dims.get(BATCH).copied().unwrap_or(1);
        let earlier = |values: &[ValueId], node: usize| {
            values.get(node).copied().ok_or_else(|| Error::bad(format!("the trace has no node {node}")))
        };
        self.calls.iter().for_each(|path| b.module(path, |_| ()));
        for node in &self.nodes {
            let operands = node.operands.iter().map(|&node| earlier(&values, node)).collect::<Result<Vec<_>>>()?;
            values.push(node.add(&mut b, &operands, batch, shape.dtype)?);
        }
        for (place, &node) in self.outputs.iter().enumerate() {
            let (name, value) = (format!("output{place}"), earlier(&values, node)?);
            if self.nodes[node].batch_dim == Some(0) {
                b.batched_output(&name, value)
            } else {
                b.output(&name, value)
            }?;
        }
        Ok(b.finish()?)
    }

    fn checkpoint(&self, _: Result<&Files>) -> Result<Checkpoint> {
        Err(Error::bad("a traced module has its weights in PyTorch").help("run it with `shardwright.parallelize`"))
    }

    fn holds_weights(&self) -> bool {
        false
    }

    fn is_traced(&self) -> bool {
        true
    }
}
