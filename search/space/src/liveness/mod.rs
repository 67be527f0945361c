//! Finds each block's buffers, by going through a run as lowering does, but for all plans at once.
//!
//! Where a link has no conversion, its two ends are one buffer. So allocations form families, in which each may share the
//! bytes of its parent. At any moment, the oldest of a family that is alive counts in full, and each of the others only if
//! its link converts.
//!
//! Invariant: at no moment do the buffers have more bytes than the plan's program has alive. For plans that convert a
//! value at most once between two ops that compute, they have nearly all.

mod backward;
mod families;
mod forward;
mod memo;

use std::ops::Range;
use std::sync::Arc;

use hashbrown::HashMap;
use index_vec::IndexVec;
use shardwright_ir::{Graph, Recompute, ValueId};
use shardwright_passes::Flow;
use smallvec::SmallVec;

pub use self::memo::BufferMemo;
use self::memo::{BlockBuffers, Needs};
use super::buffers::{LinkSize, MemberSize};
use super::{Buffer, LinkId, Local, Moment, Reach, Size, Space, VariableId};
use crate::fold::BlockId;
use crate::index::index_type;

index_type!(AllocationId);

struct Allocation {
    block: BlockId,
    /// The oldest of its family.
    root: AllocationId,
    /// Its size, if it is the oldest that is alive. Without one, its bytes are not this block's to count.
    whole: Option<Size>,
    /// Its size otherwise.
    copy: Option<Size>,
    life: Range<Moment>,
    /// Whether its descendants count only as copies, even after its life.
    is_opaque: bool,
    /// Its size while it waits for the backward pass, with the last moment at which the forward reads it.
    saved: Option<Saved>,
}

struct Saved {
    size: Size,
    moments: Range<Moment>,
}

struct Conversion {
    block: BlockId,
    link: LinkId,
    moment: Moment,
    source: AllocationId,
    is_gradient: bool,
}

/// What an op has in hand.
#[derive(Clone, Default)]
struct Lowered {
    /// Its operands as it reads them, and then its result as it produces it.
    tensors: SmallVec<[AllocationId; 5]>,
    held: Option<AllocationId>,
    /// What it saves for its backward beside its tensors.
    kept: Option<AllocationId>,
}

/// One run, with every layer in one mode.
struct Trace<'t, 'a> {
    space: &'t Space<'a>,
    graph: &'t Graph,
    flow: Option<&'t Flow<'t>>,
    needs: &'t IndexVec<VariableId, Needs>,
    allocations: IndexVec<AllocationId, Allocation>,
    conversions: Vec<Conversion>,
    nodes: Vec<Lowered>,
    /// The block that runs, its numbers for the variables, and its links by the port that they end in.
    block: BlockId,
    locals: &'t IndexVec<BlockId, HashMap<VariableId, Local>>,
    links: &'t HashMap<(VariableId, usize), LinkId>,
    /// For each block, what stands there for a value that it does not compute.
    imports: HashMap<(BlockId, ValueId), AllocationId>,
    /// What the backward reads in place of a forward allocation.
    replacements: HashMap<AllocationId, AllocationId>,
    /// For each value, the sum of its users' gradients so far.
    sums: Vec<Option<AllocationId>>,
}

pub(super) fn add(space: &mut Space<'_>, flow: Option<&Flow<'_>>, memo: &BufferMemo) {
    let buffers = memo.get_or_trace(space, |needs| in_every_mode(space, flow, needs));
    for (block, buffers) in space.blocks.iter_mut().zip(buffers) {
        block.buffers = buffers;
    }
}

fn in_every_mode(space: &Space<'_>, flow: Option<&Flow<'_>>, needs: &IndexVec<VariableId, Needs>) -> BlockBuffers {
    let numbers = |block: &super::BlockSpace| {
        block.members.iter_enumerated().map(|(local, member)| (member.variable, local)).collect()
    };
    let locals: IndexVec<BlockId, HashMap<VariableId, Local>> = space.blocks.iter().map(numbers).collect();
    let mut links = HashMap::new();
    for block in &space.blocks {
        for (id, link) in block.links.iter_enumerated() {
            links.insert((block.members[link.to].variable, space.tables[link.table].key.port), id);
        }
    }
    let mut buffers: Vec<[Vec<Buffer>; 3]> = vec![Default::default(); space.blocks.len()];
    for &mode in Recompute::ALL {
        if !space.blocks.iter().any(|block| block.modes.contains(&mode)) {
            continue;
        }
        let values = space.graph().values().len();
        let trace = Trace {
            space,
            graph: space.graph(),
            flow,
            needs,
            allocations: IndexVec::new(),
            conversions: Vec::new(),
            nodes: vec![Lowered::default(); values],
            block: BlockId::new(0),
            locals: &locals,
            links: &links,
            imports: HashMap::new(),
            replacements: HashMap::new(),
            sums: vec![None; values],
        };
        for (of_block, in_this_mode) in buffers.iter_mut().zip(trace.run(mode)) {
            of_block[mode as usize] = in_this_mode;
        }
    }
    buffers.into_iter().map(Arc::new).collect()
}

impl Trace<'_, '_> {
    fn run(mut self, mode: Recompute) -> IndexVec<BlockId, Vec<Buffer>> {
        let space = self.space;
        for block in space.folded.blocks.indices() {
            self.block = block;
            for op in self.ops() {
                self.compute(op, space.timeline.forward(self.graph, op));
            }
        }
        self.return_outputs();
        let mut put_off = Vec::new();
        if let Some(flow) = self.flow {
            for block in space.folded.blocks.indices().rev() {
                self.block = block;
                self.regather_weights(flow);
                self.recompute(flow, mode);
                for op in self.ops().into_iter().rev() {
                    self.differentiate(flow, op, space.timeline.backward(self.graph, op));
                }
                if space.folded.blocks[block].is_repeated {
                    put_off.extend(self.put_off(flow).into_iter().map(|size| (block, size)));
                }
                self.hand_gradients_on();
            }
        }
        let mut buffers = self.into_buffers();
        for (block, size) in put_off {
            let never = Moment::new(0)..Moment::new(0);
            buffers[block].push(Buffer { size, life: never, spans: SmallVec::new(), reach: Some(Reach::PutOff) });
        }
        buffers
    }

    fn ops(&self) -> Vec<ValueId> {
        let members = self.space.folded.blocks[self.block].members.iter().copied();
        members.filter(|&value| !self.graph.node(value).op().is_source()).collect()
    }

    fn allocate(&mut self, whole: Option<Size>, born: Moment) -> AllocationId {
        let root = self.allocations.next_idx();
        let is_opaque = whole.is_none();
        self.allocations.push(Allocation {
            block: self.block,
            root,
            whole,
            copy: None,
            life: born..born,
            is_opaque,
            saved: None,
        })
    }

    /// An allocation that is written at this moment.
    fn write(&mut self, size: Size, moment: Moment) -> AllocationId {
        let allocation = self.allocate(Some(size), moment);
        self.touch(allocation, moment);
        allocation
    }

    /// Stands for bytes that are counted elsewhere, or not at all.
    fn uncounted(&mut self) -> AllocationId {
        self.allocate(None, Moment::new(0))
    }

    fn touch(&mut self, allocation: AllocationId, moment: Moment) {
        let allocation = &mut self.allocations[allocation];
        allocation.life.end = allocation.life.end.max(moment + 1);
        if let Some(saved) = &mut allocation.saved {
            if moment < self.space.timeline.turn {
                saved.moments.start = moment + 1;
            } else {
                saved.moments.end = saved.moments.end.min(moment);
            }
        }
    }

    fn size(&self, variable: VariableId, size: MemberSize) -> Size {
        Size::Member(self.locals[self.block][&variable], size)
    }

    /// The result of a link that ends in this port, forward or for the gradient on the way back.
    fn convert(
        &mut self,
        source: AllocationId,
        to: VariableId,
        port: usize,
        is_gradient: bool,
        moment: Moment,
    ) -> AllocationId {
        let link = self.links[&(to, port)];
        let block = &self.space.blocks[self.block];
        if self.space.tables[block.links[link].table].key.is_direct {
            return source;
        }
        self.touch(source, moment);
        self.conversions.push(Conversion { block: self.block, link, moment, source, is_gradient });
        let whole = if is_gradient {
            let from = block.links[link].from;
            Size::Member(from, MemberSize::Gradient(self.space.domains[block.members[from].domain].result_port()))
        } else {
            self.size(to, MemberSize::Tensor(port))
        };
        self.allocations.push(Allocation {
            block: self.block,
            root: self.allocations[source].root,
            whole: Some(whole),
            copy: Some(Size::Link(link, LinkSize::Copy { is_gradient })),
            life: moment + 1..moment + 1,
            is_opaque: false,
            saved: None,
        })
    }
}
