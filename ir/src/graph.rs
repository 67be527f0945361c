//! The typed graph of a model.

use std::fmt;
use std::sync::{Arc, OnceLock};

use hashbrown::HashMap;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::EdgeRef;
use smallvec::SmallVec;

use crate::{Op, Signature, TensorType, joined};

/// Names a node of a graph, and the one value that it defines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ValueId(pub(crate) u32);

impl ValueId {
    /// The node's position in its graph. Operands come before their users.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for ValueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "%{}", self.0)
    }
}

/// An op applied to earlier values.
#[derive(Clone, Debug)]
pub struct Node {
    pub(crate) op: Op,
    pub(crate) operands: SmallVec<[ValueId; 4]>,
    pub(crate) ty: TensorType,
    pub(crate) path: Arc<str>,
    pub(crate) padding_row: Option<usize>,
    pub(crate) is_frozen: bool,
}

impl Node {
    /// What it computes.
    pub fn op(&self) -> &Op {
        &self.op
    }

    /// What it reads.
    pub fn operands(&self) -> &[ValueId] {
        &self.operands
    }

    /// The type of its value.
    pub fn ty(&self) -> &TensorType {
        &self.ty
    }

    /// The full name of an input, parameter or state; for any other node, the path of its module.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// For an embedding, the row of the table that gets no gradient through it: PyTorch's `padding_idx`.
    #[doc(hidden)]
    pub fn padding_row(&self) -> Option<usize> {
        self.padding_row
    }

    /// Whether it is a weight that training leaves as it is.
    #[doc(hidden)]
    pub fn is_frozen(&self) -> bool {
        self.is_frozen
    }
}

/// A result of the graph.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output {
    /// Its name.
    pub name: String,
    /// Its value.
    pub value: ValueId,
    /// Whether dim 0 counts independent samples and may stay split. All else ends up whole on every rank.
    pub batched: bool,
}

/// A size that is known only at run time.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RunTimeSize {
    /// Its name.
    pub name: String,
    /// Its largest value.
    pub bound: usize,
}

/// Runs of a graph at one setting of its run-time sizes, such as the decode steps. A step is a list of phases.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Phase {
    /// Its name in reports.
    pub name: String,
    /// A value for each of [`Graph::sizes`]. Those left out are at their bounds.
    pub sizes: Vec<usize>,
    /// How many times the graph runs.
    pub repeats: usize,
}

impl Phase {
    /// A phase of `repeats` runs at these sizes.
    pub fn new(name: impl Into<String>, sizes: Vec<usize>, repeats: usize) -> Self {
        Self { name: name.into(), sizes, repeats }
    }
}

/// A model as a list of typed nodes, each after its operands. A [`Builder`](crate::Builder) makes one.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    /// An edge runs from an operand to its user, and holds the operand's position.
    pub(crate) nodes: DiGraph<Node, usize>,
    pub(crate) outputs: Vec<Output>,
    pub(crate) sizes: Vec<RunTimeSize>,
    /// Each time that a module was entered: its path, and the index of the next node.
    pub(crate) calls: Vec<(Arc<str>, usize)>,
    pub(crate) model_type: Option<&'static str>,
    /// Each node's signature, once any is asked for. Nodes with equal ops and types share one.
    pub(crate) signatures: OnceLock<Vec<Arc<Signature>>>,
}

impl Graph {
    /// The family that it is built after, as transformers names it. Only a target that runs that family's code may ask.
    #[doc(hidden)]
    pub fn model_type(&self) -> Option<&'static str> {
        self.model_type
    }

    /// Every value, in the order of evaluation.
    pub fn values(&self) -> impl DoubleEndedIterator<Item = ValueId> + ExactSizeIterator + use<> {
        (0..self.nodes.node_count() as u32).map(ValueId)
    }

    /// The node that defines a value. Panics if the value belongs to a larger graph.
    pub fn node(&self, value: ValueId) -> &Node {
        &self.nodes[NodeIndex::new(value.index())]
    }

    /// The type of a value.
    pub fn ty(&self, value: ValueId) -> &TensorType {
        &self.node(value).ty
    }

    /// The nodes that read a value, each with the position of the operand, latest first.
    pub fn users(&self, value: ValueId) -> impl Iterator<Item = (ValueId, usize)> {
        let edges = self.nodes.edges(NodeIndex::new(value.index()));
        edges.map(|edge| (ValueId(edge.target().index() as u32), *edge.weight()))
    }

    /// The results.
    pub fn outputs(&self) -> &[Output] {
        &self.outputs
    }

    /// The run-time sizes.
    pub fn sizes(&self) -> &[RunTimeSize] {
        &self.sizes
    }

    /// The parameters. One that several modules share appears once.
    pub fn parameters(&self) -> impl Iterator<Item = ValueId> {
        self.values().filter(|&value| self.node(value).op == Op::Parameter)
    }

    /// The input, parameter or state with this full name.
    pub fn find(&self, name: &str) -> Option<ValueId> {
        self.values().find(|&value| self.node(value).op.is_source() && self.node(value).path() == name)
    }

    /// The types of a node's operands, and then of its result.
    pub fn types(&self, value: ValueId) -> SmallVec<[&TensorType; 5]> {
        self.node(value).operands.iter().chain([&value]).map(|&value| self.ty(value)).collect()
    }

    /// The signature of a node's op.
    pub fn signature(&self, value: ValueId) -> Signature {
        let types = self.types(value);
        self.node(value).op.signature(&types[..types.len() - 1], self.ty(value))
    }

    /// A node as errors name it: `%7 (linear in mlp.up_proj)`, or a source's name.
    pub fn describe(&self, value: ValueId) -> String {
        match self.node(value) {
            node if node.op.is_source() => format!("{} `{}`", node.op, node.path),
            node if node.path.is_empty() => format!("{value} ({})", node.op),
            node => format!("{value} ({} in {})", node.op, node.path),
        }
    }
}

#[doc(hidden)]
impl Graph {
    /// As [`signature`](Self::signature), without making it anew.
    pub fn shared_signature(&self, value: ValueId) -> &Signature {
        let of_every_node = || {
            let mut known = HashMap::new();
            let shared = |value: ValueId| {
                let entry = known.entry((self.node(value).op(), self.types(value)));
                Arc::clone(entry.or_insert_with(|| Arc::new(self.signature(value))))
            };
            self.values().map(shared).collect()
        };
        &self.signatures.get_or_init(of_every_node)[value.index()]
    }

    /// Whether training leaves any weight as it is.
    pub fn has_frozen_weights(&self) -> bool {
        self.parameters().any(|weight| self.node(weight).is_frozen)
    }

    /// The value whose bytes a value shares if nothing converts it: itself, or what it reshapes or updates in place.
    pub fn storage(&self, mut value: ValueId) -> ValueId {
        while self.node(value).op().reuses_operand() {
            value = self.node(value).operands()[0];
        }
        value
    }

    /// A graph of these values alone, which must ascend. Wherever a node or an output reads a value, it reads that value's
    /// `stand_in` instead. An output is left out if `keeps_output` says so of its position.
    pub fn subgraph(
        &self,
        values: &[ValueId],
        stand_in: impl Fn(ValueId) -> ValueId,
        keeps_output: impl Fn(usize) -> bool,
    ) -> Self {
        let renumber = |value: ValueId| {
            let position = values.binary_search(&stand_in(value)).expect("a stand-in is among the values");
            ValueId(position as u32)
        };
        let mut graph = Self { sizes: self.sizes.clone(), ..Self::default() };
        for &value in values {
            let mut node = self.node(value).clone();
            node.operands = node.operands.iter().map(|&operand| renumber(operand)).collect();
            let operands = node.operands.clone();
            let user = graph.nodes.add_node(node);
            for (position, operand) in operands.iter().enumerate() {
                graph.nodes.add_edge(NodeIndex::new(operand.index()), user, position);
            }
        }
        for (_, output) in self.outputs.iter().enumerate().filter(|&(position, _)| keeps_output(position)) {
            graph.outputs.push(Output { value: renumber(output.value), ..output.clone() });
        }
        graph
    }

    /// Whether a value is weights or state, which persist from run to run outside the arena and outside any cache.
    pub fn is_persistent(&self, value: ValueId) -> bool {
        matches!(self.node(self.storage(value)).op(), Op::Parameter | Op::State)
    }
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for size in &self.sizes {
            writeln!(f, "size {} <= {}", size.name, size.bound)?;
        }
        for value in self.values() {
            let Node { op, operands, ty, path, .. } = self.node(value);
            write!(f, "{value}: {ty} = {op}")?;
            match (op.is_source(), path.is_empty()) {
                (true, _) => writeln!(f, " {path}")?,
                (false, true) => writeln!(f, " {}", joined(operands, ", "))?,
                (false, false) => writeln!(f, " {}  # {path}", joined(operands, ", "))?,
            }
        }
        self.outputs.iter().try_for_each(|output| writeln!(f, "output {} = {}", output.name, output.value))
    }
}
