//! Where PyTorch has a hold on a graph: the modules that take a style, the batch, and the layers.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use shardwright_ir::{Error, Graph, Op, Role, ValueId, layer_of};
use shardwright_passes::Flow;
use shardwright_search::{Restriction, TrainOptions};

/// The module that an op is all the work of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Site {
    Linear,
    Embedding,
    Norm,
    /// None that takes a style: the op is somewhere in the model's own code.
    Inner,
}

impl Site {
    pub(super) fn splits_weights(self) -> bool {
        matches!(self, Self::Linear | Self::Embedding)
    }
}

/// What the rules know about a graph. Each list has an entry for each value.
pub struct Sites<'a> {
    pub(super) graph: &'a Graph,
    /// The backward pass, if it trains.
    pub(super) flow: Option<Flow<'a>>,
    /// The samples in one run, if the model has a batch.
    pub(super) batch: Option<usize>,
    /// The first op whose result for one sample depends on the others.
    pub(super) mixer: Option<ValueId>,
    pub(super) sites: Vec<Site>,
    pub(super) batch_dims: Vec<Option<usize>>,
    pub(super) classes: Vec<usize>,
    /// The layers that can be wrapped: each is called once, and does all its work in that call.
    pub(super) layers: BTreeSet<&'a str>,
    pub(super) has_other_layers: bool,
    /// The tensors of f32 that the optimizer keeps for each weight.
    pub(super) moments: u64,
}

pub(super) fn find(graph: &Graph) -> Vec<Site> {
    let mut ops: HashMap<&str, usize> = HashMap::new();
    for node in graph.values().map(|value| graph.node(value)).filter(|node| !node.op().is_source()) {
        *ops.entry(node.path()).or_default() += 1;
    }
    let site = |value: ValueId| {
        let node = graph.node(value);
        let reads_weight = |port: usize| *graph.node(node.operands()[port]).op() == Op::Parameter;
        match node.op() {
            _ if node.path().is_empty() || ops.get(node.path()) != Some(&1) => Site::Inner,
            Op::MatMul { transposed: true, .. } if reads_weight(1) => Site::Linear,
            Op::Embedding if reads_weight(0) => Site::Embedding,
            Op::Norm { .. } if reads_weight(1) => Site::Norm,
            _ => Site::Inner,
        }
    };
    graph.values().map(site).collect()
}

/// The path of the layer that a path lies in.
pub(super) fn layer(path: &str) -> Option<&str> {
    layer_of(path).map(|(_, _, rest)| &path[..path.len() - rest.len()])
}

impl<'a> Sites<'a> {
    pub(super) fn new(graph: &'a Graph, batch: Option<usize>, trains: bool) -> Result<Self, Error> {
        let flow = trains.then(|| Flow::new(graph)).transpose()?;
        let (mixer, batch_dims, classes, layers, has_other_layers) = Default::default();
        let mut sites = Self {
            graph,
            flow,
            batch,
            mixer,
            sites: find(graph),
            batch_dims,
            classes,
            layers,
            has_other_layers,
            moments: 0,
        };
        sites.follow_batch();
        sites.find_layers();
        sites.classify();
        Ok(sites)
    }

    /// The limits on a search of a graph with `batch` samples in one run. It fails if the layers cannot take the mode of
    /// recompute that is asked for.
    pub fn for_search(graph: &'a Graph, batch: Option<usize>, train: Option<&TrainOptions>) -> Result<Self, Error> {
        let moments = train.map_or(0, |train| train.optimizer.moments() as u64);
        let sites = Self { moments, ..Self::new(graph, batch, train.is_some())? };
        match train.and_then(|train| train.recompute).filter(|&mode| !sites.recomputes(mode)) {
            None => Ok(sites),
            Some(mode) => Err(Error::new(format!("PyTorch cannot carry out --recompute {mode} here")).with_help(
                "it checkpoints whole layers, and only if each is a module that is called once; use none or auto",
            )),
        }
    }

    pub(crate) fn site(&self, value: ValueId) -> Site {
        self.sites[value.index()]
    }

    /// Whether the graph is a module's trace, which has no run-time sizes.
    pub(super) fn is_traced(&self) -> bool {
        self.graph.sizes().is_empty()
    }

    pub(super) fn op(&self, value: ValueId) -> &'a Op {
        self.graph.node(value).op()
    }

    /// Whether a value may stay a DTensor for its users, whose gradients then share one reduction.
    pub(super) fn may_share(&self, value: ValueId) -> bool {
        let users = || self.graph.users(value);
        self.site(value) != Site::Inner
            && users().nth(1).is_some()
            && users().all(|(user, port)| self.site(user) == Site::Linear && port == 0)
            && self.graph.outputs().iter().all(|output| output.value != value)
    }

    fn follow_batch(&mut self) {
        let graph = self.graph;
        // The values that are sums over the batch, of which each rank has only its own term.
        let mut summed = vec![false; graph.values().len()];
        for value in graph.values() {
            let (operands, signature) = (graph.node(value).operands(), graph.signature(value));
            let follow = |(port, operand): (usize, &ValueId)| {
                let factor = signature.dim(port, self.batch_dims[operand.index()]?).first()?;
                let leads = |&dim: &usize| signature.dim(operands.len(), dim).first() == Some(factor);
                (0..graph.ty(value).dims()).find(leads).filter(|_| signature.factors()[*factor].role == Role::Free)
            };
            let dim = match self.op(value) {
                Op::Input | Op::State => self.batch.and(Some(0)),
                Op::Foreign(op) => {
                    let dim = op.is_batched.then(|| op.splits[0][operands.len()]).flatten();
                    let reads_sum = operands.iter().any(|operand| summed[operand.index()]);
                    let reads_batch = operands.iter().any(|operand| self.batch_dims[operand.index()].is_some());
                    summed[value.index()] = reads_sum || (op.is_batched && dim.is_none());
                    if (reads_batch && !op.is_batched) || (reads_sum && !op.is_linear) {
                        self.mixer.get_or_insert(value);
                    }
                    dim
                }
                _ => operands.iter().enumerate().find_map(follow),
            };
            self.batch_dims.push(dim);
        }
    }

    fn find_layers(&mut self) {
        let ops = self.graph.values().map(|value| self.graph.node(value)).filter(|node| !node.op().is_source());
        let mut stretches: Vec<Option<&str>> = ops.map(|node| layer(node.path())).collect();
        stretches.dedup();
        let mut counts: BTreeMap<&str, [usize; 2]> = BTreeMap::new();
        stretches.into_iter().flatten().for_each(|layer| counts.entry(layer).or_default()[0] += 1);
        for path in self.graph.calls() {
            counts.get_mut(path).into_iter().for_each(|count| count[1] += 1);
        }
        self.layers = counts.iter().filter(|(_, count)| **count == [1, 1]).map(|(&layer, _)| layer).collect();
        self.has_other_layers = self.layers.len() < counts.len();
    }

    fn classify(&mut self) {
        let mut known = HashMap::new();
        let class = |value: ValueId| {
            let about = |&tensor: &ValueId| {
                (self.batch_dims[tensor.index()], Some(self.op(tensor)).filter(|op| op.is_source()))
            };
            let tensors: Vec<_> = self.graph.node(value).operands().iter().chain([&value]).map(about).collect();
            let next = known.len();
            *known.entry((self.site(value), self.may_share(value), tensors)).or_insert(next)
        };
        self.classes = self.graph.values().map(class).collect();
    }
}
