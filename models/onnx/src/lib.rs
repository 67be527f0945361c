//! ONNX models as graphs.
//!
//! Opening a file checks that all of it is supported, and reads no weights. A graph is then built for given lengths of
//! the inputs' dims, so that every shape is a constant: each node becomes a few of our ops (`ops`), what depends only
//! on shapes and small constants is computed on the spot (`fold`), and the rest is tidied for the search (`simplify`).
//!
//! This crate is internal, and may change in any release.

mod emit;
mod fold;
mod import;
mod input;
mod names;
mod node;
mod ops;
mod proto;
mod refusals;
mod simplify;
mod stored;

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use shardwright_base::{Error, Result, ensure, files};
use shardwright_ir::{DType, Graph, Tensor};

pub use self::input::{Input, Length};
use self::node::{Attribute, Context, Node};
use self::refusals::Refusals;
pub use self::stored::OnnxWeights;
use self::stored::{Stored, element_type};

/// The last opset whose ops we know.
const LAST_OPSET: i64 = 29;
/// The most elements of a floating-point `Constant` node that is not taken for a weight.
const MAX_LISTED_FLOATS: usize = 1 << 12;

/// An initializer, or the value of a `Constant` node.
#[derive(Clone, Debug)]
struct Initializer {
    stored: Stored,
    /// Its name in our graph, if it is a weight. Otherwise it is a constant, and is read while the graph is built.
    weight: Option<String>,
}

/// An ONNX file, all of which is supported.
#[derive(Clone, Debug)]
pub struct Onnx {
    path: PathBuf,
    opset: i64,
    inputs: Vec<Input>,
    initializers: BTreeMap<String, Initializer>,
    nodes: Vec<Node>,
    /// Each with its element type, if the file gives one.
    outputs: Vec<(String, Option<DType>)>,
}

impl Onnx {
    /// Reads a file, and refuses it with all that it has and we do not support.
    pub fn open(path: &Path) -> Result<Self> {
        let (file, length) = files::open_regular(path)?;
        let within = |error: Error| error.within(path.display());
        let bytes = proto::map(&file, length).map_err(within)?;
        files::refuse_lfs_pointer(path, &bytes)?;
        proto::decode(&bytes).and_then(|model| Self::new(path, &model, &bytes)).map_err(within)
    }

    fn new(path: &Path, model: &proto::Model, file: &[u8]) -> Result<Self> {
        let graph = model.graph.as_ref().filter(|graph| !graph.outputs.is_empty());
        let graph = graph.ok_or_else(|| Error::bad("it has no graph with an output").help("export it again"))?;
        let standard = model.opsets.iter().find(|opset| matches!(opset.domain.as_str(), "" | "ai.onnx"));
        let opset = standard.map_or(0, |opset| opset.version);
        ensure!(
            opset <= LAST_OPSET,
            "it has opset {opset}, and this release reads up to {LAST_OPSET}";
            "upgrade Shardwright, or export the model at an earlier opset"
        );
        let read = graph.nodes.iter().flat_map(|node| &node.inputs).chain(graph.outputs.iter().map(|out| &out.name));
        let read: HashSet<&str> = read.map(String::as_str).filter(|name| !name.is_empty()).collect();
        let functions = model.functions.iter().map(|function| (function.domain.as_str(), function.name.as_str()));
        let context = Context { file, opset, read: &read, functions: &functions.collect() };
        let mut refusals = Refusals::default();

        let (mut nodes, mut stored) = (Vec::new(), Vec::new());
        for given in &graph.nodes {
            let within = |error: Error| error.within(format!("the {} `{}`", given.op, node::label(given)));
            match Node::new(given, &context, &mut refusals).map_err(within)? {
                Some(node) if node.rule.op == "Constant" => {
                    let name = given.outputs.first().map(String::as_str).filter(|name| read.contains(name));
                    stored.extend(name.zip(constant(&node).map_err(within)?).map(|(name, value)| (name, value, true)));
                }
                other => nodes.extend(other),
            }
        }
        for tensor in graph.initializers.iter().filter(|tensor| read.contains(tensor.name.as_str())) {
            if let Some(dtype) = supported(tensor.dtype, &tensor.name, &mut refusals) {
                let within = |error: Error| error.within(format!("the initializer `{}`", tensor.name));
                stored.push((&tensor.name, Stored::new(tensor, dtype, file).map_err(within)?, false));
            }
        }
        graph.sparse_initializers.iter().for_each(|_| refusals.add("a sparse initializer".to_owned(), "the graph"));

        let needed = import::static_values(&nodes);
        // Older files list their initializers as inputs too.
        let initialized: HashSet<&str> = graph.initializers.iter().map(|tensor| tensor.name.as_str()).collect();
        let inputs = graph.inputs.iter().filter(|input| !initialized.contains(input.name.as_str()));
        let inputs: Vec<_> = inputs.filter_map(|value| input(value, &needed, &mut refusals)).collect();
        let output = |value: &proto::Value| {
            let declared = value.ty.as_ref().and_then(|ty| ty.tensor.as_ref()).filter(|ty| ty.dtype != 0);
            (value.name.clone(), declared.and_then(|ty| supported(ty.dtype, &value.name, &mut refusals)))
        };
        let outputs = graph.outputs.iter().map(output).collect();
        refusals.check()?;

        let own: Vec<&str> = stored.iter().map(|tensor| tensor.0).collect();
        let mut initializers = BTreeMap::new();
        for ((name, stored, listed), ours) in stored.into_iter().zip(names::weight_names(graph, &mut nodes, &own)) {
            let most = match (stored.dtype.is_float() && !needed.contains(name), listed) {
                (true, true) => MAX_LISTED_FLOATS,
                (true, false) => 1,
                (false, _) => emit::MAX_FOLDED,
            };
            let weight = (stored.elements() > most).then_some(ours);
            let is_new = initializers.insert(name.to_owned(), Initializer { stored, weight }).is_none();
            ensure!(is_new, "two tensors are named `{name}`");
        }
        Ok(Self { path: path.to_owned(), opset, inputs, initializers, nodes, outputs })
    }

    /// What a run is given.
    pub fn inputs(&self) -> &[Input] {
        &self.inputs
    }

    /// The graph for these lengths of the named dims, and these elements of the static inputs.
    pub fn graph(&self, dims: &BTreeMap<String, usize>, values: &BTreeMap<String, Tensor>) -> Result<Graph> {
        simplify::simplified(import::draft(self, dims, values)?)
    }

    /// Opens the weights, and checks that they are all there.
    pub fn weights(&self) -> Result<OnnxWeights> {
        let weights = self.initializers.values().filter_map(|own| Some((own.weight.clone()?, own.stored.clone())));
        OnnxWeights::open(&self.path, weights.collect())
    }
}

fn supported(number: i32, place: &str, refusals: &mut Refusals) -> Option<DType> {
    element_type(number.into()).map_err(|name| refusals.add(format!("the element type {name}"), place)).ok()
}

/// The value of a `Constant` node, unless that was refused.
fn constant(node: &Node) -> Result<Option<Stored>> {
    ensure!(node.attributes().count() <= 1, "it has several values");
    Ok(Some(match node.attributes().next() {
        Some(Attribute::Tensor(stored)) => stored.clone(),
        Some(Attribute::Int(value)) => Tensor::from_i64(&[], &[*value])?.into(),
        Some(Attribute::Ints(values)) => Tensor::from_i64(&[values.len()], values)?.into(),
        Some(Attribute::Float(value)) => Tensor::from_f32(&[], &[*value])?.into(),
        Some(Attribute::Floats(values)) => Tensor::from_f32(&[values.len()], values)?.into(),
        _ => return Ok(None),
    }))
}

/// A dim that has neither a length nor a name is named after its input, as in `x.0`.
fn input(value: &proto::Value, needed: &HashSet<String>, refusals: &mut Refusals) -> Option<Input> {
    let name = &value.name;
    let tensor = value.ty.as_ref().and_then(|ty| ty.tensor.as_ref());
    let Some((dtype, shape)) = tensor.and_then(|ty| Some((ty.dtype, ty.shape.as_ref()?))) else {
        refusals.add("an input that is not a tensor with a known number of dims".to_owned(), name);
        return None;
    };
    let dim = |(index, dim): (usize, &proto::Dim)| match dim.length.map(usize::try_from) {
        Some(Ok(length)) => Length::Fixed(length),
        _ if matches!(dim.name.as_str(), "" | "?") => Length::Named(format!("{name}.{index}")),
        _ => Length::Named(dim.name.clone()),
    };
    let (dtype, dims) = (supported(dtype, name, refusals)?, shape.dims.iter().enumerate().map(dim).collect());
    Some(Input { name: name.clone(), dtype, dims, is_static: needed.contains(name) })
}
