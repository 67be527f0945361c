//! Buffers whose lives are the same under every plan, and whose sizes each depend on one variable or one link.

use std::ops::Range;

use shardwright_passes::padded;
use smallvec::{SmallVec, smallvec};

use crate::fold::BlockId;
use crate::table::{Pair, Table};
use crate::{BlockPlan, BlockSpace, Link, LinkId, Local, Member, Moment, OptionId, Slots, Space, UNDECIDED};

/// A size that one variable decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemberSize {
    /// The tensor at a port.
    Tensor(usize),
    /// Its copy in f32, which a CPU computes on.
    Widened(usize),
    /// Its gradient.
    Gradient(usize),
    /// A weight's gathered copy, at ZeRO stage 3.
    Gathered,
    /// What a weight's first gather needs while it is under way.
    Gathering,
    /// The same for a later one, which only stage 3 has.
    Regathering,
    /// A weight's gradient on one micro-batch.
    WeightGradient,
    /// What the reduction of that needs while it is under way.
    Reducing,
    /// What an op needs beside its tensors.
    Working { is_backward: bool },
    /// What it saves for its backward beside them.
    Kept,
}

/// A size that the two ends of a link decide.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkSize {
    /// The converted copy, if there is any conversion.
    Copy { is_gradient: bool },
    /// What the conversion needs beside its source, which it may be the last to read.
    Converting { is_gradient: bool, frees_source: bool },
    /// The value as it is saved for the backward pass: as it is held, or as it is produced if it is regathered.
    Saved,
}

impl LinkSize {
    pub(crate) fn is_of_the_gradient(self) -> bool {
        matches!(self, Self::Copy { is_gradient: true } | Self::Converting { is_gradient: true, .. })
    }
}

/// What decides a buffer's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    /// One variable.
    Member(Local, MemberSize),
    /// The two ends of a link.
    Link(LinkId, LinkSize),
}

/// Moments at which a buffer counts towards a constraint of the whole folded graph.
#[derive(Clone, Debug, PartialEq)]
pub struct Span {
    pub moments: Range<Moment>,
    /// A folded layer's own moments stand for the mean over its layers, so there each layer counts only its share.
    pub share: f64,
}

/// Bytes of the arena.
#[derive(Clone, Debug, PartialEq)]
pub struct Buffer {
    /// What decides how many they are.
    pub size: Size,
    /// When they are alive.
    pub life: Range<Moment>,
    /// The moments of the folded graph at which they count.
    pub spans: SmallVec<[Span; 2]>,
    /// Set if it is a repeated layer's, and is alive while other layers run.
    pub reach: Option<Reach>,
}

/// How far a layer's buffer reaches beyond the layer's own moments. Some constraints count each kind apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// It is saved for the backward pass.
    Saved,
    /// It is a folded layer's, and alive throughout a neighbour's backward, as gathered weights and gradients on their way are.
    Neighbour,
    /// It stands for what a weight's gradient is computed from, which a zero-bubble schedule keeps. It has no moments.
    PutOff,
}

impl Reach {
    /// How many kinds there are.
    pub const COUNT: usize = 3;
}

impl Space<'_> {
    pub(crate) fn buffer(&self, block: BlockId, size: Size, life: Range<Moment>) -> Buffer {
        let timeline = &self.timeline;
        let about = &self.folded.blocks[block];
        // What is alive at the turn stays while all later layers run. Anything else meets only a few, and none can tell which.
        let is_carried = life.contains(&timeline.turn) || life.start == timeline.end;
        let mut whole: SmallVec<[Range<Moment>; 2]> = smallvec![life.clone()];
        if about.is_folded && !is_carried {
            whole.clear();
        } else if about.is_folded || !is_carried {
            let folded = self.folded.blocks.iter().zip(&timeline.slots).filter(|(block, _)| block.is_folded);
            for gap in
                folded.flat_map(|(_, slots)| slots.all()).filter(|gap| gap.start < life.end && life.start < gap.end)
            {
                let around =
                    |part: &Range<Moment>| [part.start..part.end.min(gap.start), part.start.max(gap.end)..part.end];
                whole = whole.iter().flat_map(around).filter(|part| part.start < part.end).collect();
            }
        }
        let mut spans: SmallVec<[Span; 2]> = whole.into_iter().map(|moments| Span { moments, share: 1.0 }).collect();
        if about.is_folded {
            let inside = timeline.slots[block].all().map(|slot| life.start.max(slot.start)..life.end.min(slot.end));
            let share = 1.0 / about.count as f64;
            spans
                .extend(inside.into_iter().filter(|part| part.start < part.end).map(|moments| Span { moments, share }));
        }
        let reach = self.reach(block, &life);
        Buffer { size, life, spans, reach }
    }

    fn reach(&self, block: BlockId, life: &Range<Moment>) -> Option<Reach> {
        if !self.folded.blocks[block].is_repeated {
            return None;
        }
        if life.contains(&self.timeline.turn) {
            return Some(Reach::Saved);
        }
        let neighbours = [block.index().wrapping_sub(1), block.index() + 1];
        let mut passes = neighbours.into_iter().filter_map(|other| self.timeline.slots.raw.get(other));
        let spans_one = passes.any(|Slots { backward, .. }| {
            !backward.is_empty() && life.start <= backward.start && backward.end <= life.end
        });
        (spans_one && self.folded.blocks[block].is_folded).then_some(Reach::Neighbour)
    }

    /// The bytes of a size under one option of a member.
    pub fn member_bytes(&self, member: &Member, option: OptionId, size: MemberSize) -> u64 {
        if option == UNDECIDED {
            return 0;
        }
        let pool = |port: usize| &self.pools[self.domains[member.domain].pools[port]];
        let option = self.option(member, option);
        let weight = || option.weight.as_ref().map(|weight| weight.cost).unwrap_or_default();
        match size {
            MemberSize::Tensor(port) => pool(port).bytes(option.layouts[port]),
            MemberSize::Widened(port) => padded(2 * pool(port).local_bytes(option.layouts[port])),
            MemberSize::Gradient(port) => option.gradients[port].map_or(0, |layout| pool(port).bytes(layout)),
            MemberSize::Gathered => weight().gathered_bytes,
            MemberSize::Regathering if weight().gathered_bytes == 0 => 0,
            MemberSize::Gathering | MemberSize::Regathering => weight().gathering_bytes,
            MemberSize::WeightGradient => weight().gradient_bytes,
            MemberSize::Reducing => weight().reducing_bytes,
            MemberSize::Kept => option.overheads.as_ref().map_or(0, |both| both.forward.saved_bytes),
            MemberSize::Working { is_backward } => option
                .overheads
                .as_ref()
                .map_or(0, |both| if is_backward { both.backward } else { both.forward }.working_bytes),
        }
    }

    /// The bytes of a size under one pair of options of a link.
    pub fn link_bytes(&self, link: &Link, from: OptionId, to: OptionId, size: LinkSize) -> u64 {
        let table = &self.tables[link.table];
        self.pair_bytes(table, table.conversions_of(size).pair(from, to), size)
    }

    pub(crate) fn pair_bytes(&self, table: &Table, pair: Pair, size: LinkSize) -> u64 {
        let pool = self.pool_of(table);
        let Some((produced, read)) = pair.producer.layout.zip(pair.reader.layout) else { return 0 };
        match size {
            // A view that has bytes of its own is a copy even where nothing converts it.
            LinkSize::Copy { .. } if pair.producer.is_copy == Some(true) && !table.key.is_holding => pool.bytes(read),
            LinkSize::Copy { .. } => pair.layouts.map_or(0, |[_, target]| pool.bytes(target)),
            LinkSize::Converting { frees_source, .. } => pair.layouts.map_or(0, |[source, target]| {
                let conversion = pool.conversion(&self.pricer, source, target);
                let freed = if frees_source { pool.bytes(source) } else { 0 };
                conversion.first_bytes.max(conversion.later_bytes.saturating_sub(freed))
            }),
            LinkSize::Saved => pool.bytes(if pair.reader.regathers { produced } else { read }),
        }
    }

    /// The bytes of one of a block's buffers under a plan.
    pub fn bytes(&self, block: &BlockSpace, plan: &BlockPlan, size: Size) -> u64 {
        match size {
            Size::Member(local, size) => self.member_bytes(&block.members[local], plan.options[local], size),
            Size::Link(link, size) => {
                let link = &block.links[link];
                self.link_bytes(link, plan.options[link.from], plan.options[link.to], size)
            }
        }
    }

    /// The bytes that one block saves for the backward pass under a plan.
    pub fn saved_bytes(&self, block: BlockId, plan: &BlockPlan) -> u64 {
        let block = &self.blocks[block];
        let saved = block.buffers(plan.mode).iter().filter(|buffer| buffer.life.contains(&self.timeline.turn));
        saved.map(|buffer| self.bytes(block, plan, buffer.size)).sum()
    }

    /// At each of some moments, the bytes that one block has alive under a plan.
    pub fn live_bytes(&self, block: BlockId, plan: &BlockPlan, moments: &Range<Moment>) -> Vec<u64> {
        let block = &self.blocks[block];
        let offset = |moment: Moment| moment.index() - moments.start.index();
        let mut changes = vec![0_u64; offset(moments.end) + 1];
        for buffer in block.buffers(plan.mode) {
            let first = buffer.life.start.max(moments.start);
            let end = buffer.life.end.min(moments.end);
            if first < end {
                let bytes = self.bytes(block, plan, buffer.size);
                changes[offset(first)] = changes[offset(first)].wrapping_add(bytes);
                changes[offset(end)] = changes[offset(end)].wrapping_sub(bytes);
            }
        }
        changes.pop();
        let mut alive = 0_u64;
        for change in &mut changes {
            alive = alive.wrapping_add(*change);
            *change = alive;
        }
        changes
    }
}
