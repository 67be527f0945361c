//! The moments of one run at which memory is counted. They are the same under every plan.

use std::ops::Range;

use index_vec::IndexVec;
use shardwright_ir::{Graph, ValueId};

use crate::fold::{BlockId, Folded};
use crate::index::index_type;

index_type! {
    /// One step of a run: an op, or a conversion.
    pub Moment
}

/// The moments of one block.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slots {
    /// Its forward pass.
    pub forward: Range<Moment>,
    /// What it computes again, and its backward. In inference this and the next are empty.
    pub backward: Range<Moment>,
    /// The one moment at which its gradients go out. Those of the block before have been waited for by then.
    pub reduce: Range<Moment>,
}

impl Slots {
    /// All three, in order.
    pub fn all(&self) -> [Range<Moment>; 3] {
        [self.forward.clone(), self.backward.clone(), self.reduce.clone()]
    }
}

/// The moments of one op in a forward pass: a conversion for each operand, the op, and the conversion of its result.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ForwardMoments {
    first: Moment,
    operands: usize,
}

impl ForwardMoments {
    pub(crate) fn conversion(self, port: usize) -> Moment {
        self.first + port
    }

    pub(crate) fn run(self) -> Moment {
        self.first + self.operands
    }

    pub(crate) fn hold(self) -> Moment {
        self.run() + 1
    }
}

/// The moments of one op's backward: the conversions of what it reads, a kernel for each operand, and then for each operand
/// the conversion of its gradient and the addition to those before.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BackwardMoments {
    first: Moment,
    operands: usize,
}

impl BackwardMoments {
    pub(crate) fn incoming(self) -> Moment {
        self.first
    }

    pub(crate) fn saved_conversion(self, port: usize) -> Moment {
        self.first + 1 + port
    }

    pub(crate) fn kernel(self, port: usize) -> Moment {
        self.first + 1 + self.operands + port
    }

    pub(crate) fn conversion(self, port: usize) -> Moment {
        self.kernel(self.operands) + 2 * port
    }

    pub(crate) fn addition(self, port: usize) -> Moment {
        self.conversion(port) + 1
    }
}

/// The moments of one run.
#[derive(Debug)]
pub struct Timeline {
    /// Those of each block.
    pub slots: IndexVec<BlockId, Slots>,
    /// The end of the last op, after which the outputs are converted. All that is saved for the backward pass is alive.
    pub turn: Moment,
    /// The last moment, at which only the outputs are alive.
    pub end: Moment,
    /// For each op, its first moment in the forward pass, when it runs again, and in the backward pass.
    forward: Vec<Moment>,
    rerun: Vec<Moment>,
    backward: Vec<Moment>,
}

impl Timeline {
    pub(crate) fn new(folded: &Folded, trains: bool) -> Self {
        let graph = &folded.graph;
        let start = Moment::new(0);
        let unset = vec![start; graph.values().len()];
        let mut timeline = Self {
            slots: IndexVec::new(),
            turn: start,
            end: start,
            forward: unset.clone(),
            rerun: unset.clone(),
            backward: unset,
        };
        let ops =
            |block: BlockId| folded.blocks[block].members.iter().filter(|&&value| !graph.node(value).op().is_source());
        let operands = |op: ValueId| graph.node(op).operands().len();
        let mut next = start;
        for block in folded.blocks.indices() {
            let first = next;
            next += 1;
            for &op in ops(block) {
                timeline.forward[op.index()] = next;
                next += operands(op) + 2;
            }
            if block == folded.blocks.last_idx() {
                timeline.turn = next;
                next += graph.outputs().len() + 2;
            }
            timeline.slots.push(Slots { forward: first..next, backward: next..next, reduce: next..next });
        }
        for block in folded.blocks.indices().rev().filter(|_| trains) {
            let first = next;
            next += 1;
            for &op in ops(block) {
                timeline.rerun[op.index()] = next;
                next += operands(op) + 2;
            }
            for &op in ops(block).rev() {
                timeline.backward[op.index()] = next;
                next += 4 * operands(op) + 1;
            }
            timeline.slots[block].backward = first..next;
            timeline.slots[block].reduce = next..next + 1;
            next += 1;
        }
        timeline.end = next - 1;
        timeline
    }

    /// The number of moments.
    pub fn moments(&self) -> usize {
        self.end.index() + 1
    }

    pub(crate) fn forward(&self, graph: &Graph, op: ValueId) -> ForwardMoments {
        ForwardMoments { first: self.forward[op.index()], operands: graph.node(op).operands().len() }
    }

    pub(crate) fn rerun(&self, graph: &Graph, op: ValueId) -> ForwardMoments {
        ForwardMoments { first: self.rerun[op.index()], operands: graph.node(op).operands().len() }
    }

    pub(crate) fn backward(&self, graph: &Graph, op: ValueId) -> BackwardMoments {
        BackwardMoments { first: self.backward[op.index()], operands: graph.node(op).operands().len() }
    }

    pub(crate) fn output_conversion(&self, output: usize) -> Moment {
        self.turn + 1 + output
    }
}
