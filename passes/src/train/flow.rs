//! What a graph's backward pass needs, whatever the plan: which values have gradients, which tensors are saved, and what
//! each layer would compute again. The search prices from these answers, and the passes emit from them.

use std::ops::Range;

use shardwright_ir::{DType, Error, Graph, Op, Recompute, TensorType, ValueId};
use smallvec::SmallVec;

use crate::blocks::{Block, blocks};

/// For each value, whether the loss depends on a weight through it. Fails if the graph cannot be trained.
pub(crate) fn trained_values(graph: &Graph) -> Result<Vec<bool>, Error> {
    if let Some(state) = graph.values().find(|&value| *graph.node(value).op() == Op::State) {
        let cause = format!("training conflicts with {}, which lasts from run to run", graph.describe(state));
        return Err(Error::new(cause).with_help("build the graph without caches"));
    }
    let loss = graph.outputs()[0].value;
    if graph.ty(loss).dims() > 0 || graph.ty(loss).dtype() != DType::F32 || graph.node(loss).op().is_source() {
        let cause =
            format!("the first output is the loss, and must be an f32 scalar from an op, not {}", graph.ty(loss));
        return Err(Error::new(cause).with_help("sum it over all its dims, and cast it to f32"));
    }
    let differentiated = |value: ValueId| {
        let operands = graph.node(value).operands().iter().enumerate();
        operands
            .filter(move |&(index, _)| graph.node(value).op().differentiates(index))
            .map(|operand| operand.1.index())
    };
    let mut varies = Vec::with_capacity(graph.values().len());
    for value in graph.values() {
        let weight = *graph.node(value).op() == Op::Parameter && !graph.node(value).is_frozen();
        varies.push(
            graph.ty(value).dtype().is_float() && (weight || differentiated(value).any(|operand| varies[operand])),
        );
    }
    if !varies[loss.index()] {
        return Err(Error::new("the loss depends on no weight that is not frozen, so there is nothing to train"));
    }
    let mut flows = vec![false; varies.len()];
    flows[loss.index()] = true;
    for value in graph.values().rev() {
        if flows[value.index()] {
            if !graph.node(value).op().has_backward() {
                let cause =
                    format!("the loss depends on a weight through {}, which has no gradient", graph.describe(value));
                return Err(Error::new(cause).with_help("plan this graph for inference, or build it from other ops"));
            }
            differentiated(value).for_each(|operand| flows[operand] = varies[operand]);
        }
    }
    Ok(flows)
}

/// The backward pass of a graph.
#[derive(Clone, Debug)]
pub struct Flow<'a> {
    graph: &'a Graph,
    values: Vec<ValueId>,
    flows: Vec<bool>,
    blocks: Vec<Block>,
    block_of: Vec<usize>,
    /// For each block, the elements of the trained and the frozen weights that it is the first to read.
    block_weights: Vec<usize>,
    /// For each op, the tensors that its backward reads: its operands by position, and then its result.
    saved: Vec<SmallVec<[usize; 5]>>,
    /// Whether a value has several users, or one in another block.
    shared: Vec<bool>,
    /// For each value, whether selective and whether full recompute makes it again.
    rerun: Vec<[bool; 2]>,
}

impl<'a> Flow<'a> {
    /// Fails if the graph cannot be trained.
    pub fn new(graph: &'a Graph) -> Result<Self, Error> {
        Self::cut_at(graph, &[])
    }

    /// The same, with a block beginning at each of these nodes too.
    pub(crate) fn cut_at(graph: &'a Graph, cuts: &[usize]) -> Result<Self, Error> {
        let (values, flows) = (graph.values().collect(), trained_values(graph)?);
        let (blocks, block_of, block_weights, saved, shared, rerun) = Default::default();
        let mut flow = Self { graph, values, flows, blocks, block_of, block_weights, saved, shared, rerun };
        flow.find_blocks(cuts);
        for value in graph.values() {
            let (op, count) = (graph.node(value).op(), graph.node(value).operands().len());
            let mut saved: SmallVec<[usize; 5]> =
                flow.wanted(value).flat_map(|operand| op.saved(operand, count)).collect();
            saved.sort_unstable();
            saved.dedup();
            flow.saved.push(saved);
            flow.shared.push(graph.users(value).nth(1).is_some() || (!op.is_source() && flow.leaves_its_block(value)));
        }
        flow.find_reruns();
        Ok(flow)
    }

    fn find_blocks(&mut self, cuts: &[usize]) {
        for mut block in blocks(self.graph) {
            for &cut in cuts {
                if block.values.start < cut && cut < block.values.end {
                    self.blocks.push(Block { values: block.values.start..cut, is_layer: block.is_layer });
                    block.values.start = cut;
                }
            }
            self.blocks.push(block);
        }
        for (index, block) in self.blocks.iter().enumerate() {
            self.block_of.extend(block.values.clone().map(|_| index));
        }
        self.block_weights = vec![0; self.blocks.len()];
        let graph = self.graph;
        for weight in graph.parameters().filter(|&weight| self.flows[weight.index()] || graph.node(weight).is_frozen())
        {
            let block = self.first_block(weight);
            self.block_weights[block] += self.graph.ty(weight).elements();
        }
    }

    fn leaves_its_block(&self, value: ValueId) -> bool {
        self.graph.users(value).any(|(user, _)| self.block_of(user) != self.block_of(value))
    }

    fn find_reruns(&mut self) {
        let graph = self.graph;
        let needed: Vec<bool> = graph.values().map(|value| self.is_saved(value)).collect();
        let mut allowed: Vec<[bool; 2]> = Vec::with_capacity(needed.len());
        for value in graph.values() {
            let node = graph.node(value);
            let inside = self.is_in_layer(value) && !node.op().is_source() && !self.leaves_its_block(value);
            // Making it again must not keep anything that would otherwise go.
            let at_hand = |&operand: &ValueId| {
                needed[operand.index()]
                    || allowed[operand.index()][0]
                    || graph.node(graph.storage(operand)).op().is_source()
            };
            allowed.push([inside && !node.op().is_heavy() && node.operands().iter().all(at_hand), inside]);
        }
        self.rerun = vec![[false; 2]; needed.len()];
        for value in graph.values().rev() {
            self.rerun[value.index()] = [0, 1].map(|mode| {
                allowed[value.index()][mode]
                    && (needed[value.index()] || graph.users(value).any(|(user, _)| self.rerun[user.index()][mode]))
            });
        }
    }

    /// The graph.
    pub fn graph(&self) -> &'a Graph {
        self.graph
    }

    /// The loss.
    pub fn loss(&self) -> ValueId {
        self.graph.outputs()[0].value
    }

    /// Whether a value has a gradient.
    pub fn flows(&self, value: ValueId) -> bool {
        self.flows[value.index()]
    }

    /// Whether a value is a weight that ZeRO may split: one that is trained, or one that is frozen.
    pub fn is_under_zero(&self, value: ValueId) -> bool {
        let node = self.graph.node(value);
        *node.op() == Op::Parameter && (self.flows(value) || node.is_frozen())
    }

    /// The positions of the operands that get a gradient from this op.
    pub fn wanted(&self, value: ValueId) -> impl Iterator<Item = usize> {
        (0..self.graph.node(value).operands().len()).filter(move |&operand| self.wants(value, operand))
    }

    /// Whether the operand at this position gets a gradient from this op.
    pub fn wants(&self, value: ValueId, operand: usize) -> bool {
        let node = self.graph.node(value);
        self.flows(value) && node.op().differentiates(operand) && self.flows(node.operands()[operand])
    }

    /// Whether that gradient is the result's own, so that it needs no kernel but for a change of type.
    pub fn passes_on(&self, value: ValueId, operand: usize) -> bool {
        let node = self.graph.node(value);
        // A run-time size with a bound of 1 may be 0, so broadcasting along it is still a sum.
        let extent = |ty: &TensorType| (ty.elements(), ty.sizes().iter().filter_map(|size| size.symbol()).count());
        (node.op().passes_gradient_on() || matches!(node.op(), Op::Cast(_)))
            && extent(self.graph.ty(node.operands()[operand])) == extent(node.ty())
    }

    /// Whether that gradient is added to one that came before it, from a later user.
    pub fn adds(&self, value: ValueId, operand: usize) -> bool {
        let others = || self.graph.users(self.graph.node(value).operands()[operand]);
        self.wants(value, operand)
            && others().any(|(user, position)| {
                (user > value || (user == value && position < operand)) && self.wants(user, position)
            })
    }

    /// The tensors that an op's backward reads: its operands by position, and then its result.
    pub fn saved(&self, value: ValueId) -> &[usize] {
        &self.saved[value.index()]
    }

    /// Whether any op's backward reads a value.
    pub fn is_saved(&self, value: ValueId) -> bool {
        self.saved(value).contains(&self.graph.node(value).operands().len())
            || self.graph.users(value).any(|(user, operand)| self.saved(user).contains(&operand))
    }

    /// Whether a backward takes this saved operand as it is held and converts it again, so that its users share one
    /// copy. Otherwise it takes the very copy that the forward read.
    pub fn converts_again(&self, value: ValueId, operand: usize) -> bool {
        let held = self.graph.node(value).operands()[operand];
        self.saved(value).contains(&operand) && self.shared[held.index()] && *self.graph.node(held).op() != Op::Input
    }

    /// Whether an op runs again when its layer has this mode.
    pub fn reruns(&self, value: ValueId, mode: Recompute) -> bool {
        mode != Recompute::None && self.rerun[value.index()][usize::from(mode == Recompute::Full)]
    }

    /// Whether recompute converts an operand again: for an op that runs again, or for the backward of one that does not.
    pub fn rereads(&self, value: ValueId, operand: usize, mode: Recompute) -> bool {
        self.reruns(value, mode)
            || (self.saved(value).contains(&operand)
                && !self.converts_again(value, operand)
                && self.reruns(self.graph.node(value).operands()[operand], mode))
    }

    /// Whether a value's bytes are in the arena, and were computed.
    pub fn is_activation(&self, value: ValueId) -> bool {
        !self.graph.is_persistent(value) && *self.graph.node(self.graph.storage(value)).op() != Op::Input
    }

    /// The number of blocks.
    pub fn blocks(&self) -> usize {
        self.blocks.len()
    }

    /// The nodes of a block.
    pub fn block(&self, block: usize) -> &[ValueId] {
        &self.values[self.blocks[block].values.clone()]
    }

    /// The block of a node.
    pub fn block_of(&self, value: ValueId) -> usize {
        self.block_of[value.index()]
    }

    /// Whether a node's block is a layer, which can be computed again.
    pub fn is_in_layer(&self, value: ValueId) -> bool {
        self.blocks[self.block_of(value)].is_layer
    }

    /// The first block that reads a weight. Its gradient is complete after that block's backward.
    pub fn first_block(&self, weight: ValueId) -> usize {
        self.graph.users(weight).map(|(user, _)| self.block_of(user)).min().unwrap_or(0)
    }

    /// The same among some of the blocks.
    pub(crate) fn first_block_among(&self, weight: ValueId, blocks: &Range<usize>) -> usize {
        let readers = self.graph.users(weight).map(|(user, _)| self.block_of(user));
        readers.filter(|block| blocks.contains(block)).min().unwrap_or(blocks.start)
    }

    /// The blocks of some nodes, which begin and end with one.
    pub(crate) fn blocks_of(&self, nodes: &Range<usize>) -> Range<usize> {
        self.block_of[nodes.start]..self.block_of[nodes.end - 1] + 1
    }

    /// How many times larger than a weight are all those that travel with it.
    pub fn dilution(&self, weight: ValueId) -> f64 {
        self.block_weights[self.first_block(weight)].max(1) as f64 / self.graph.ty(weight).elements().max(1) as f64
    }

    /// Where ZeRO 3 gathers a weight: each block that reads it, and whether that block's backward gathers it again. The
    /// last block's backward follows at once, and keeps the forward's copy.
    pub fn gathers(&self, weight: ValueId) -> SmallVec<[(usize, bool); 2]> {
        let visit = |(user, operand)| {
            (self.block_of(user), self.block_of(user) + 1 < self.blocks() && self.saved(user).contains(&operand))
        };
        let mut visits: SmallVec<[(usize, bool); 2]> = self.graph.users(weight).map(visit).collect();
        visits.sort_unstable_by_key(|&(block, again)| (block, !again));
        visits.dedup_by_key(|visit| visit.0);
        visits
    }
}
