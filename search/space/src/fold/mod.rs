//! A graph with its equal layers folded into one, so that the search's work does not grow with their number.
//!
//! Layers that each hand one value on to the next form a *stack*. The folded graph keeps a few layers at the ends of a
//! stack as they are, and one layer of each kind for all those between. It is a graph like any other, and a plan for each
//! of its blocks says all about the blocks that it stands for.

mod demands;
mod kinds;

use std::ops::Range;

use index_vec::IndexVec;
use shardwright_ir::{Graph, ValueId};

pub use self::demands::Demands;
pub(crate) use self::demands::Port;
pub(crate) use self::kinds::Boundary;
pub use self::kinds::{Kind, Layers};
use crate::index::index_type;

index_type! {
    /// A block of the folded graph.
    pub BlockId
}

/// A stack of at most so many layers is not folded, so that the search of a small graph sees every layer.
const LONGEST_UNFOLDED: usize = 4;

/// How many layers stay as they are at the start and at the end of a stack.
#[derive(Clone, Copy, Debug)]
pub struct Ends {
    first: usize,
    last: usize,
}

impl Ends {
    /// In inference, a layer costs the same wherever it lies.
    pub const INFERENCE: Self = Self { first: 0, last: 0 };
    /// In training, the ends overlap their collectives with other blocks, and the peak of memory lies in the last layers.
    pub const TRAINING: Self = Self { first: 1, last: 2 };
}

/// A block of the folded graph.
#[derive(Debug)]
pub struct Block {
    /// Its ops, and the sources that it is the first to read.
    pub members: Vec<ValueId>,
    /// The positions of its members among the graph's outputs.
    pub(crate) outputs: Vec<usize>,
    pub is_layer: bool,
    /// Set if it is a layer of a stack.
    pub(crate) boundary: Option<Boundary>,
    /// Blocks of one kind are equal, and have equal pins.
    pub kind: Kind,
    /// Whether it stands for all layers of its kind between the ends of its stack.
    pub is_folded: bool,
    /// Whether it is a layer of a stack in which several equal ones are folded.
    pub is_repeated: bool,
    /// How many blocks of the whole graph it stands for.
    pub count: usize,
}

/// A graph with its layers folded.
#[derive(Debug)]
pub struct Folded {
    /// The shorter graph.
    pub graph: Graph,
    /// For each value, the one that it is in the whole graph.
    origins: Vec<ValueId>,
    /// Its blocks.
    pub blocks: IndexVec<BlockId, Block>,
    /// For each block of the whole graph, the one that stands for it.
    pub chain: Vec<BlockId>,
}

impl Folded {
    /// `kinds` has the kind of each block of the whole graph. Without `ends`, no layer lies in a stack.
    pub fn new(graph: &Graph, layers: &Layers, kinds: &[Kind], ends: Option<Ends>) -> Self {
        let interiors = ends.map_or_else(Vec::new, |ends| interiors(layers, ends));
        let interior_of = |position: usize| interiors.iter().find(|interior| interior.contains(&position));
        let mut blocks = IndexVec::<BlockId, Block>::new();
        let mut chain: Vec<BlockId> = Vec::new();
        let mut is_kept = vec![true; graph.values().len()];
        let mut stand_ins: Vec<ValueId> = graph.values().collect();
        let mut keeps_output = vec![true; graph.outputs().len()];
        for (position, layer) in layers.blocks.iter().enumerate() {
            let earlier = interior_of(position).map_or(&[][..], |interior| &chain[interior.start..]);
            let twin = earlier.iter().copied().find(|&block| blocks[block].kind == kinds[position]);
            if let Some((twin, boundary)) = twin.zip(layer.boundary) {
                blocks[twin].count += 1;
                chain.push(twin);
                stand_ins[boundary.exit.index()] = stand_ins[boundary.entry.index()];
                layer.members.iter().for_each(|member| is_kept[member.index()] = false);
                layer.outputs.iter().for_each(|&output| keeps_output[output] = false);
                continue;
            }
            chain.push(blocks.push(Block {
                members: layer.members.clone(),
                outputs: layer.outputs.clone(),
                is_layer: layer.is_layer,
                boundary: layer.boundary.filter(|_| ends.is_some()),
                kind: kinds[position],
                is_folded: interior_of(position).is_some(),
                is_repeated: false,
                count: 1,
            }));
        }

        let origins: Vec<ValueId> = graph.values().filter(|value| is_kept[value.index()]).collect();
        let short = graph.subgraph(&origins, |value| stand_ins[value.index()], |output| keeps_output[output]);
        let values: Vec<ValueId> = short.values().collect();
        let renumber = |value: ValueId| values[origins.partition_point(|&kept| kept < stand_ins[value.index()])];
        let repeated_kinds: Vec<Kind> = blocks.iter().filter(|block| block.count > 1).map(|block| block.kind).collect();
        for block in &mut blocks {
            block.is_repeated = block.boundary.is_some() && repeated_kinds.contains(&block.kind);
            block.members = block.members.iter().map(|&member| renumber(member)).collect();
            for output in &mut block.outputs {
                *output = keeps_output[..*output].iter().filter(|&&is_kept| is_kept).count();
            }
            block.boundary = block
                .boundary
                .map(|Boundary { entry, exit }| Boundary { entry: renumber(entry), exit: renumber(exit) });
        }
        Self { graph: short, origins, blocks, chain }
    }

    /// How many layers of the whole graph are repeated.
    pub fn repeated_layers(&self) -> usize {
        self.chain.iter().filter(|&&block| self.blocks[block].is_repeated).count()
    }

    /// The value of the whole graph that this one is.
    pub(crate) fn origin(&self, value: ValueId) -> ValueId {
        self.origins[value.index()]
    }

    /// A value of the whole graph as this one has it, unless it is folded away.
    pub fn find(&self, origin: ValueId) -> Option<ValueId> {
        self.graph.values().nth(self.origins.binary_search(&origin).ok()?)
    }

    /// A node as errors name it, by its number in the whole graph.
    pub fn describe(&self, value: ValueId) -> String {
        self.graph.describe(value).replacen(&value.to_string(), &self.origin(value).to_string(), 1)
    }
}

/// The positions of the layers that are folded, for each stack that is long enough.
fn interiors(layers: &Layers, ends: Ends) -> Vec<Range<usize>> {
    let mut interiors = Vec::new();
    let mut start = 0;
    for stack in layers.blocks.chunk_by(|a, b| a.boundary.is_some() && b.boundary.is_some()) {
        if stack.len() > LONGEST_UNFOLDED {
            interiors.push(start + ends.first..start + stack.len() - ends.last);
        }
        start += stack.len();
    }
    interiors
}
