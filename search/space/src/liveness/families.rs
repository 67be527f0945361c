//! From allocations to buffers: which of a family counts in full at each moment.

use std::ops::Range;

use hashbrown::HashMap;
use index_vec::IndexVec;

use super::{AllocationId, Conversion, Trace};
use crate::buffers::LinkSize;
use crate::fold::BlockId;
use crate::{Buffer, Moment, Size};

impl Trace<'_, '_> {
    pub(super) fn into_buffers(mut self) -> IndexVec<BlockId, Vec<Buffer>> {
        let space = self.space;
        let mut buffers: IndexVec<BlockId, Vec<Buffer>> = space.blocks.iter().map(|_| Vec::new()).collect();
        let mut add = |block: BlockId, size: Option<Size>, life: Range<Moment>| {
            buffers[block].extend(size.filter(|_| life.start < life.end).map(|size| space.buffer(block, size, life)));
        };
        for conversion in &self.conversions {
            let source = &self.allocations[conversion.source];
            let is_persistent = self.allocations[source.root].is_opaque
                && source.root == conversion.source
                && self.is_from_a_source(conversion);
            let frees_source = !is_persistent && source.life.end <= conversion.moment + 1;
            let size = LinkSize::Converting { is_gradient: conversion.is_gradient, frees_source };
            add(conversion.block, Some(Size::Link(conversion.link, size)), conversion.moment..conversion.moment + 1);
        }
        // For each family, the first moment at which none of its older allocations is alive.
        let mut free_from: HashMap<AllocationId, Moment> = HashMap::new();
        self.allocations.sort_by_key(|allocation| allocation.life.start);
        for allocation in &self.allocations {
            let life = &allocation.life;
            let free_from = free_from.entry(allocation.root).or_insert(life.start);
            let oldest_from = (*free_from).clamp(life.start, life.end);
            *free_from = if allocation.is_opaque { space.timeline.end + 1 } else { life.end.max(*free_from) };
            add(allocation.block, allocation.copy, life.start..oldest_from);
            let waits = allocation.saved.as_ref().filter(|saved| saved.moments.end < life.end);
            let waiting = waits.map_or(life.end..life.end, |saved| {
                saved.moments.start.max(oldest_from)..saved.moments.end.max(oldest_from)
            });
            add(allocation.block, allocation.whole, oldest_from..waiting.start);
            add(allocation.block, waits.map(|saved| saved.size), waiting.clone());
            add(allocation.block, allocation.whole, waiting.end..life.end);
        }
        buffers
    }

    fn is_from_a_source(&self, conversion: &Conversion) -> bool {
        let block = &self.space.blocks[conversion.block];
        let from = block.members[block.links[conversion.link].from].variable;
        let value = self.space.variables[from].value;
        !conversion.is_gradient
            && self.graph.node(value).op().is_source()
            && self.graph.is_persistent(value)
            && !self.is_trained(value)
    }
}
