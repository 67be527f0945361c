//! Plain networks: one forward graph, built for concrete sizes. An ONNX file is one, and so is a timm ResNet.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::path::Path;
use std::sync::Arc;

use shardwright_base::ensure;
use shardwright_ir::{DType, Graph, Tensor};
use shardwright_onnx::{Input, Length, Onnx};

use crate::error::Result;
use crate::files::Files;
use crate::json::Fields;
use crate::recipe::Roles;
use crate::resnet::ResNet;
use crate::retype::retyped;
use crate::{Checkpoint, Decoder, Dim, InputSpec};

/// The sizes of one forward pass, and the type that it computes in.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ForwardShape {
    /// The length of each named dim of the model's [inputs](crate::Model::inputs).
    pub dims: BTreeMap<String, usize>,
    /// The elements of each static input.
    pub values: BTreeMap<String, Tensor>,
    /// The compute type. Inputs and outputs keep their own.
    pub dtype: DType,
}

impl ForwardShape {
    /// A shape with no static inputs, which [`Model::forward`](crate::Model::forward) checks against the model.
    pub fn new(dims: BTreeMap<String, usize>, dtype: DType) -> Self {
        Self { dims, values: BTreeMap::new(), dtype }
    }

    pub(crate) fn check(&self, inputs: &[InputSpec]) -> Result<()> {
        ensure!(self.dtype.is_float(), "a model cannot compute in {}", self.dtype; "use f32, bf16 or f16");
        for InputSpec { name: input, dims, is_static, .. } in inputs {
            ensure!(!is_static || self.values.contains_key(input), "the static input `{input}` has no elements");
            for dim in dims {
                let Dim::Named { name, .. } = dim else { continue };
                ensure!(self.dims.contains_key(name), "the dim `{name}` of the input `{input}` has no length");
            }
        }
        Ok(())
    }
}

pub(crate) trait Plain: Debug + Send + Sync {
    fn inputs(&self) -> Vec<InputSpec>;

    /// The graph, in the network's own types.
    fn graph(&self, shape: &ForwardShape, checkpoint: Option<&Checkpoint>) -> Result<Graph>;

    /// `files` are those beside its config, if it has one.
    fn checkpoint(&self, files: Result<&Files>) -> Result<Checkpoint>;

    fn holds_weights(&self) -> bool;

    /// Whether it is a PyTorch module, whose graph is built in the compute type.
    fn is_traced(&self) -> bool {
        false
    }
}

impl Plain for ResNet {
    fn inputs(&self) -> Vec<InputSpec> {
        Self::inputs(self)
    }

    fn graph(&self, shape: &ForwardShape, checkpoint: Option<&Checkpoint>) -> Result<Graph> {
        Self::graph(self, &shape.dims, checkpoint)
    }

    fn checkpoint(&self, files: Result<&Files>) -> Result<Checkpoint> {
        Checkpoint::open(files?, &Self::weight_name)
    }

    fn holds_weights(&self) -> bool {
        false
    }
}

impl Plain for Onnx {
    fn inputs(&self) -> Vec<InputSpec> {
        let dim = |length: &Length| match length {
            Length::Fixed(length) => Dim::Fixed(*length),
            Length::Named(name) => Dim::Named { name: name.clone(), default: None },
        };
        let spec = |input: &Input| InputSpec {
            name: input.name.clone(),
            dtype: input.dtype,
            dims: input.dims.iter().map(dim).collect(),
            is_static: input.is_static,
        };
        Self::inputs(self).iter().map(spec).collect()
    }

    fn graph(&self, shape: &ForwardShape, _: Option<&Checkpoint>) -> Result<Graph> {
        Ok(Self::graph(self, &shape.dims, &shape.values)?)
    }

    fn checkpoint(&self, _: Result<&Files>) -> Result<Checkpoint> {
        Ok(Checkpoint::foreign(Box::new(self.weights()?)))
    }

    fn holds_weights(&self) -> bool {
        true
    }
}

pub(crate) fn onnx(path: &Path) -> Result<Arc<dyn Plain>> {
    Ok(Arc::new(Onnx::open(path)?))
}

/// The network that a config describes, unless it is a language model's.
pub(crate) fn configured(config: &Fields) -> Result<Option<Arc<dyn Plain>>> {
    Ok(if ResNet::recognises(config) { Some(Arc::new(ResNet::new(config)?)) } else { None })
}

pub(crate) fn forward(plain: &dyn Plain, shape: &ForwardShape, checkpoint: Option<&Checkpoint>) -> Result<Decoder> {
    let graph = plain.graph(shape, checkpoint)?;
    let graph = if plain.is_traced() { graph } else { retyped(&graph, shape.dtype)? };
    let inputs = plain.inputs();
    let batch = InputSpec::batch_dims(&inputs);
    let leads = |input: &&InputSpec| input.dims.first().and_then(Dim::name).is_some_and(|name| batch.contains(&name));
    let batched: Vec<_> = inputs.iter().filter(leads).filter_map(|input| graph.find(&input.name)).collect();
    Ok(Decoder { roles: Roles::of_plain(&graph, &batched), graph })
}
