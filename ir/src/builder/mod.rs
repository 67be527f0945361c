//! The public way to make a graph.

mod decoders;
mod indexed;
mod ring;
mod spatial;

use std::ops::Range;
use std::sync::Arc;

use hashbrown::HashSet;
use petgraph::graph::NodeIndex;

use crate::error::ensure;
use crate::{
    AttentionVariant, Binary, DType, Error, Foreign, Graph, Node, Op, Output, Reduction, RunTimeSize, Size, TensorType,
    Unary, ValueId, joined,
};

/// The most nodes that a graph may have.
pub const MAX_NODES: usize = 1 << 18;

/// Which keys a query attends to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mask {
    /// All of them.
    None,
    /// Those up to its own position.
    Causal,
    /// The last so many up to its own position, itself included.
    Window(usize),
}

/// Builds a [`Graph`], checking each op's operands as it is added.
///
/// Floating-point operands may differ in type, so that 16-bit weights meet f32 activations. The result has the type of
/// the first operand unless a method says otherwise.
#[derive(Debug, Default)]
pub struct Builder {
    graph: Graph,
    path: Arc<str>,
    names: HashSet<Arc<str>>,
}

type Built = Result<ValueId, Error>;

impl Builder {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// Declares a size that is known only at run time, and is at most `bound`.
    ///
    /// A run takes its value from the inputs' shapes. A size that no input has, such as a cache's length, runs at its
    /// bound; a [`Phase`](crate::Phase) may still say how much of it is in use.
    pub fn size(&mut self, name: &str, bound: usize) -> Result<Size, Error> {
        ensure!(bound > 0, "the run-time size `{name}` needs a bound of at least 1");
        ensure!(self.graph.sizes.iter().all(|size| size.name != name), "two run-time sizes are named `{name}`");
        let symbol = u8::try_from(self.graph.sizes.len()).map_err(|_| Error::new("the limit is 256 run-time sizes"))?;
        self.graph.sizes.push(RunTimeSize { name: name.to_owned(), bound });
        Ok(Size::bounded(symbol, bound))
    }

    /// Builds inside a module, whose name joins the path of every node and parameter made meanwhile.
    pub fn module<T>(&mut self, name: &str, build: impl FnOnce(&mut Self) -> T) -> T {
        let inner = self.qualified(name);
        self.graph.calls.push((inner.clone(), self.graph.values().len()));
        let outer = std::mem::replace(&mut self.path, inner);
        let built = build(self);
        self.path = outer;
        built
    }

    /// Sets the whole module path of the nodes and parameters that follow, for a graph whose modules do not nest in
    /// the order of its nodes.
    pub fn at(&mut self, path: &str) -> &mut Self {
        if *self.path != *path {
            self.path = path.into();
        }
        self
    }

    /// The nodes so far.
    #[doc(hidden)]
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Adds a node like one of another graph, at the current path and on these operands. `ty` is that node's type.
    #[doc(hidden)]
    pub fn repeat(&mut self, op: &Op, operands: &[ValueId], ty: &TensorType) -> Built {
        self.apply(op.clone(), operands, Some(ty.clone()))
    }

    /// An op that another framework runs, with a result of this type.
    #[doc(hidden)]
    pub fn foreign(
        &mut self,
        op: Foreign,
        operands: &[ValueId],
        dtype: DType,
        shape: impl IntoIterator<Item = usize>,
    ) -> Built {
        self.apply(Op::Foreign(op.into()), operands, Some(TensorType::new(dtype, shape)?))
    }

    /// The type of a value so far. Its factors are known only once the graph is finished.
    pub fn ty(&self, value: ValueId) -> &TensorType {
        self.graph.ty(value)
    }

    /// A tensor that each run supplies.
    pub fn input(&mut self, name: &str, dtype: DType, sizes: impl IntoIterator<Item = impl Into<Size>>) -> Built {
        self.source(Op::Input, name, TensorType::new(dtype, sizes))
    }

    /// A weight, read under its full name. To tie two modules' weights, use one value in both.
    pub fn parameter(&mut self, name: &str, dtype: DType, shape: impl IntoIterator<Item = usize>) -> Built {
        self.source(Op::Parameter, name, TensorType::new(dtype, shape))
    }

    /// A tensor that starts as zeros and lasts from run to run. [`cache_write`](Self::cache_write) updates it.
    pub fn state(&mut self, name: &str, dtype: DType, sizes: impl IntoIterator<Item = impl Into<Size>>) -> Built {
        self.source(Op::State, name, TensorType::new(dtype, sizes))
    }

    /// Applies a function to each element.
    pub fn unary(&mut self, function: Unary, x: ValueId) -> Built {
        self.apply(Op::Unary(function), &[x], None)
    }

    /// Applies a function to each pair of elements. Different floating-point types give f32.
    pub fn binary(&mut self, function: Binary, a: ValueId, b: ValueId) -> Built {
        self.apply(Op::Binary(function), &[a, b], None)
    }

    /// Converts elements. A floating-point number rounds toward zero to become an integer, an integer that is too large
    /// wraps around, and all but zero is true.
    pub fn cast(&mut self, x: ValueId, dtype: DType) -> Built {
        self.apply(Op::Cast(dtype), &[x], None)
    }

    /// `[.., m, k]` times `[.., k, n]`, with the leading dims broadcast: PyTorch's `mm`, `bmm` and `matmul`.
    pub fn matmul(&mut self, a: ValueId, b: ValueId) -> Built {
        self.gemm([a, b], false, 1.0, None)
    }

    /// `beta * addend + alpha * matmul(a, b)`: PyTorch's `addmm` and `baddbmm`.
    pub fn add_matmul(&mut self, addend: ValueId, a: ValueId, b: ValueId, beta: f32, alpha: f32) -> Built {
        self.gemm([a, b], false, alpha, Some((addend, beta)))
    }

    /// `x` times the transpose of a `[out, in]` weight, plus a bias: PyTorch's `linear`.
    pub fn linear(&mut self, x: ValueId, weight: ValueId, bias: Option<ValueId>) -> Built {
        self.gemm([x, weight], true, 1.0, bias.map(|bias| (bias, 1.0)))
    }

    /// `alpha * matmul(a, b) + beta * addend`, with the last two dims of `b` swapped if it is `transposed`. The other
    /// three products are cases of this one.
    pub fn gemm(
        &mut self,
        [a, b]: [ValueId; 2],
        transposed: bool,
        alpha: f32,
        addend: Option<(ValueId, f32)>,
    ) -> Built {
        let operands: Vec<_> = [a, b].into_iter().chain(addend.map(|addend| addend.0)).collect();
        let beta = addend.map_or(1.0, |addend| addend.1);
        self.apply(Op::MatMul { transposed, alpha: alpha.into(), beta: beta.into() }, &operands, None)
    }

    /// Reduces over some dims, which stay with size 1 if `keep` is set.
    pub fn reduce(&mut self, reduction: Reduction, x: ValueId, dims: &[usize], keep: bool) -> Built {
        self.apply(Op::Reduce { reduction, mean: false, dims: sorted(dims), keep }, &[x], None)
    }

    /// The mean over some dims, which stay with size 1 if `keep` is set.
    pub fn mean(&mut self, x: ValueId, dims: &[usize], keep: bool) -> Built {
        self.apply(Op::Reduce { reduction: Reduction::Sum, mean: true, dims: sorted(dims), keep }, &[x], None)
    }

    /// Softmax along a dim.
    pub fn softmax(&mut self, x: ValueId, dim: usize) -> Built {
        self.apply(Op::Softmax { dim }, &[x], None)
    }

    /// Divides by the root mean square of the last dim, and multiplies by `weight`.
    pub fn rms_norm(&mut self, x: ValueId, weight: ValueId, epsilon: f32) -> Built {
        self.apply(Op::Norm { centred: false, epsilon: epsilon.into(), adds_one: false }, &[x, weight], None)
    }

    /// Gives the last dim mean 0 and variance 1, multiplies by `weight` and adds `bias`.
    pub fn layer_norm(&mut self, x: ValueId, weight: ValueId, bias: Option<ValueId>, epsilon: f32) -> Built {
        let operands: Vec<_> = [x, weight].into_iter().chain(bias).collect();
        self.apply(Op::Norm { centred: true, epsilon: epsilon.into(), adds_one: false }, &operands, None)
    }

    /// The same elements in another shape. A run-time size stays a dim of its own.
    pub fn reshape(&mut self, x: ValueId, sizes: impl IntoIterator<Item = impl Into<Size>>) -> Built {
        self.apply(Op::Reshape, &[x], Some(TensorType::new(DType::F32, sizes)?))
    }

    /// Reorders the dims: dim `i` of the result is dim `order[i]` of `x`.
    pub fn transpose(&mut self, x: ValueId, order: &[usize]) -> Built {
        self.apply(Op::Transpose { order: order.to_vec() }, &[x], None)
    }

    /// A range of one dim.
    pub fn slice(&mut self, x: ValueId, dim: usize, range: Range<usize>) -> Built {
        self.apply(Op::Slice { dim, start: range.start, end: range.end }, &[x], None)
    }

    /// Joins tensors along a dim.
    pub fn concat(&mut self, parts: &[ValueId], dim: usize) -> Built {
        self.apply(Op::Concat { dim }, parts, None)
    }

    /// The rows of a `[vocabulary, width]` table at `ids`, as `dtype`.
    pub fn embedding(&mut self, table: ValueId, ids: ValueId, dtype: DType) -> Built {
        self.apply(Op::Embedding, &[table, ids], Some(TensorType::new(dtype, [0usize; 0])?))
    }

    /// As [`embedding`](Self::embedding), but the table's row `padding_row` gets no gradient through it.
    #[doc(hidden)]
    pub fn padded_embedding(
        &mut self,
        table: ValueId,
        ids: ValueId,
        dtype: DType,
        padding_row: Option<usize>,
    ) -> Built {
        let rows = self.embedding(table, ids, dtype)?;
        self.graph.nodes[NodeIndex::new(rows.index())].padding_row = padding_row;
        Ok(rows)
    }

    /// One token of each sequence: `x[b, index[b]]`, from `[batch, tokens, ..]` and `[batch]`.
    pub fn select(&mut self, x: ValueId, index: ValueId) -> Built {
        self.apply(Op::Select, &[x, index], None)
    }

    /// Rotary position embedding of `[batch, tokens, heads, width]` at `[batch, tokens]` positions.
    ///
    /// Elements `i` and `i + width / 2` turn by `position * frequencies[i]`, and are multiplied by `scale`.
    pub fn rotary(&mut self, x: ValueId, positions: ValueId, frequencies: &[f32], scale: f32) -> Built {
        self.rotary_on([x, positions], None, frequencies, scale)
    }

    /// `softmax(scale * q kᵀ) v`, on `[batch, tokens, heads, width]`. Keys and values may have fewer heads, each
    /// shared by a group of neighbouring query heads.
    ///
    /// A key's position is its index. A query's is too, unless `[batch, tokens]` positions are given, as with a cache.
    pub fn attention(&mut self, [q, k, v]: [ValueId; 3], positions: Option<ValueId>, mask: Mask, scale: f32) -> Built {
        let operands: Vec<_> = [q, k, v].into_iter().chain(positions).collect();
        self.attention_as(&operands, mask, [scale, 0.0], AttentionVariant::default())
    }

    /// As [`attention`](Self::attention) with no positions, and with [`dropout`](Self::dropout) on the softmax.
    pub fn attention_with_dropout(&mut self, qkv: [ValueId; 3], mask: Mask, scale: f32, rate: f32) -> Built {
        self.attention_as(&qkv, mask, [scale, rate], AttentionVariant::default())
    }

    /// Zeroes each element with probability `rate`, and divides the others by `1 - rate`.
    ///
    /// The mask depends on the seed, the node, the step and the element's global index, and never on a layout.
    pub fn dropout(&mut self, x: ValueId, rate: f32) -> Built {
        self.apply(Op::Dropout { rate: rate.into() }, &[x], None)
    }

    /// The f32 loss of each row of `[.., classes]` logits, given `[..]` labels. A negative label is ignored: its loss
    /// and gradient are zero.
    ///
    /// It makes three nodes, so that ranks that split the classes exchange only two numbers a row.
    pub fn cross_entropy(&mut self, logits: ValueId, labels: ValueId) -> Built {
        let largest = self.apply(Op::LogitMax, &[logits], None)?;
        let sum = self.apply(Op::LogitSum, &[logits, largest], None)?;
        self.apply(Op::CrossEntropy, &[logits, labels, largest, sum], None)
    }

    /// Writes `update[b, t]` to `state[b, positions[b, t]]` in place, and returns the state afterwards. Nothing else
    /// may read the state as it was before.
    pub fn cache_write(&mut self, state: ValueId, update: ValueId, positions: ValueId) -> Built {
        self.apply(Op::CacheWrite, &[state, update, positions], None)
    }

    /// Makes a value a result, which ends up whole on every rank.
    pub fn output(&mut self, name: &str, value: ValueId) -> Result<(), Error> {
        self.add_output(Output { name: name.to_owned(), value, batched: false })
    }

    /// Makes a value a result whose dim 0 counts independent samples, so that each rank may keep its own.
    pub fn batched_output(&mut self, name: &str, value: ValueId) -> Result<(), Error> {
        self.add_output(Output { name: name.to_owned(), value, batched: true })
    }

    /// Checks the graph as a whole, and finds the factors of its types.
    pub fn finish(self) -> Result<Graph, Error> {
        let mut graph = self.graph;
        ensure!(!graph.outputs.is_empty(), "the graph has no output");
        let has = |op: Op, symbol| {
            let carries = |value: &ValueId| graph.ty(*value).sizes().iter().any(|size| size.symbol() == Some(symbol));
            graph.values().filter(|&value| graph.node(value).op == op).any(|value| carries(&value))
        };
        for (symbol, RunTimeSize { name, .. }) in graph.sizes.iter().enumerate() {
            let both = has(Op::Input, symbol) && has(Op::State, symbol);
            ensure!(!both, "state keeps its shape between runs, so it cannot share the size `{name}` with an input");
        }
        for value in graph.values().filter(|&value| graph.node(value).op.updates_in_place()) {
            let state = graph.node(value).operands[0];
            let reads_first = |user: ValueId| user < value && matches!(graph.node(user).op, Op::WindowAttention { .. });
            let mut others = graph.users(state).filter(|&user| user != (value, 0));
            let alone = others.all(|(user, _)| reads_first(user)) && graph.outputs.iter().all(|out| out.value != state);
            let update = || format!("{} updates {} in place", graph.describe(value), graph.describe(state));
            ensure!(graph.node(state).op == Op::State, "{}, which is not state", update());
            ensure!(alone, "{}, so all else must read the updated value", update());
        }
        graph.spread_factors();
        Ok(graph)
    }

    fn qualified(&self, name: &str) -> Arc<str> {
        if self.path.is_empty() { name.into() } else { [&self.path, ".", name].concat().into() }
    }

    fn owns(&self, values: &[ValueId]) -> Result<(), Error> {
        let count = self.graph.values().len();
        ensure!(values.iter().all(|value| value.index() < count), "a value belongs to another graph");
        Ok(())
    }

    fn add_output(&mut self, output: Output) -> Result<(), Error> {
        self.owns(&[output.value])?;
        let name = &output.name;
        ensure!(self.graph.outputs.iter().all(|other| other.name != *name), "two outputs are named `{name}`");
        self.graph.outputs.push(output);
        Ok(())
    }

    fn source(&mut self, op: Op, name: &str, ty: Result<TensorType, Error>) -> Built {
        let path = self.qualified(name);
        let ty = ty.map_err(|error| error.within(format!("{op} `{path}`")))?;
        ensure!(self.names.insert(path.clone()), "two tensors are named `{path}`");
        self.push(Node { op, operands: Default::default(), ty, path, padding_row: None, is_frozen: false })
    }

    fn apply(&mut self, op: Op, operands: &[ValueId], asked: Option<TensorType>) -> Built {
        self.owns(operands)?;
        let types: Vec<&TensorType> = operands.iter().map(|&operand| self.graph.ty(operand)).collect();
        let ty = op.infer(&types, asked).map_err(|error| {
            let place = if self.path.is_empty() { String::new() } else { format!(" in {}", self.path) };
            error.within(format!("{op} of {}{place}", joined(&types, " and ")))
        })?;
        self.push(Node {
            op,
            operands: operands.into(),
            ty,
            path: self.path.clone(),
            padding_row: None,
            is_frozen: false,
        })
    }

    fn push(&mut self, node: Node) -> Built {
        ensure!(self.graph.values().len() < MAX_NODES, "the graph has more than the limit of {MAX_NODES} nodes");
        let declared = |size: &Size| {
            size.symbol().is_none_or(|symbol| self.graph.sizes.get(symbol).is_some_and(|own| own.bound == size.bound()))
        };
        ensure!(node.ty.sizes().iter().all(declared), "a run-time size belongs to another graph");
        let operands = node.operands.clone();
        self.graph.signatures.take();
        let index = self.graph.nodes.add_node(node);
        for (position, operand) in operands.iter().enumerate() {
            self.graph.nodes.add_edge(NodeIndex::new(operand.index()), index, position);
        }
        Ok(ValueId(index.index() as u32))
    }
}

fn sorted(dims: &[usize]) -> Vec<usize> {
    let mut dims = dims.to_vec();
    dims.sort_unstable();
    dims
}
