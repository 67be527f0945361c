//! Holds every layer that a folded one stands for to a cap on its own bytes.
//!
//! A multiplier only holds their mean to it. So the layer's plans are divided into cells, each of which is solved exactly.
//! When the best plan of a cell breaks the cap, the cell loses the options that cannot fit at that moment. If the plan is
//! still in it, it is cut in two by the size of that moment's largest tensor.
//!
//! Invariant: every plan within the cap is in some cell.

use std::sync::Arc;

use index_vec::{IndexVec, index_vec};
use shardwright_space::{BlockId, BlockPlan, LinkId, Local, Moment, OptionId, Size, Space};

use super::subspace::Subspace;

/// Some of a layer's plans.
#[derive(Clone, Debug)]
pub(super) struct Cell {
    pub(super) subspace: Subspace,
    /// The moments at which its plans have been seen to break the cap.
    pub(super) tight_moments: Vec<Moment>,
}

/// The most bytes that a block has alive within its own moments, and when.
#[derive(Clone, Copy, Debug)]
pub(super) struct LocalPeak {
    pub(super) bytes: u64,
    moment: Moment,
}

pub(super) fn local_peak(space: &Space<'_>, block: BlockId, plan: &BlockPlan) -> LocalPeak {
    let mut peak = LocalPeak { bytes: 0, moment: Moment::new(0) };
    for slot in space.timeline.slots[block].all() {
        for (offset, bytes) in space.live_bytes(block, plan, &slot).into_iter().enumerate() {
            if bytes > peak.bytes {
                peak = LocalPeak { bytes, moment: slot.start + offset };
            }
        }
    }
    peak
}

/// The bytes that each option and each pair of a cell has alive at one moment.
struct Sizes {
    members: IndexVec<Local, Vec<u64>>,
    links: Vec<(LinkId, Vec<Pair>)>,
}

#[derive(Clone, Copy)]
struct Pair {
    options: [OptionId; 2],
    bytes: u64,
}

/// What a cell can be cut by.
#[derive(Clone, Copy)]
enum Owner {
    Member(Local),
    Link(LinkId),
}

impl Cell {
    /// The cells that take its place, none of whose bounds admits this plan's peak as easily.
    pub(super) fn without(mut self, space: &Space<'_>, plan: &BlockPlan, peak: LocalPeak, cap: u64) -> Vec<Self> {
        if !self.tight_moments.contains(&peak.moment) {
            self.tight_moments.push(peak.moment);
            let Some(pruned) = self.pruned(space, cap) else { return Vec::new() };
            if !pruned.subspace.contains(space, plan) {
                return vec![pruned];
            }
            self = pruned;
        }
        let sizes = self.sizes(space, peak.moment);
        let Some((owner, bytes)) = self.largest_excess(space, &sizes, plan) else { return Vec::new() };
        let half = |is_smaller: bool| {
            let mut half = self.clone();
            let is_kept = |own: u64| (own < bytes) == is_smaller;
            match owner {
                Owner::Member(local) => half.retain(local, |position| is_kept(sizes.members[local][position])),
                Owner::Link(link) => half.ban(space, link, sizes.pairs(link), |pair| !is_kept(pair.bytes)),
            }
            half.pruned(space, cap)
        };
        [true, false].into_iter().filter_map(half).collect()
    }

    /// The owner that the plan takes furthest above the least that it could be, with its bytes.
    fn largest_excess(&self, space: &Space<'_>, sizes: &Sizes, plan: &BlockPlan) -> Option<(Owner, u64)> {
        let members = sizes.members.iter_enumerated().filter_map(|(local, bytes)| {
            let own = bytes[self.subspace.position(local, plan.options[local])?];
            Some((Owner::Member(local), own, own - bytes.iter().min()?))
        });
        let links = sizes.links.iter().filter_map(|(id, pairs)| {
            let link = &space.blocks[self.subspace.block].links[*id];
            let own = pairs.iter().find(|pair| pair.options == [plan.options[link.from], plan.options[link.to]])?.bytes;
            Some((Owner::Link(*id), own, own - pairs.iter().map(|pair| pair.bytes).min()?))
        });
        let largest = members.chain(links).filter(|&(.., excess)| excess > 0).max_by_key(|&(.., excess)| excess);
        largest.map(|(owner, bytes, _)| (owner, bytes))
    }

    /// The cell without what breaks the cap even when all else is as small as it can be, unless nothing is left.
    fn pruned(mut self, space: &Space<'_>, cap: u64) -> Option<Self> {
        loop {
            let count = |cell: &Self| cell.subspace.options.iter().map(|options| options.len()).sum::<usize>();
            let before = count(&self);
            for moment in self.tight_moments.clone() {
                self.prune_at(space, moment, cap)?;
            }
            if count(&self) == before {
                return Some(self);
            }
        }
    }

    fn prune_at(&mut self, space: &Space<'_>, moment: Moment, cap: u64) -> Option<()> {
        let sizes = self.sizes(space, moment);
        let least: IndexVec<Local, u64> =
            sizes.members.iter().map(|bytes| bytes.iter().copied().min()).collect::<Option<_>>()?;
        let least_of = |pairs: &[Pair]| pairs.iter().map(|pair| pair.bytes).min();
        let in_links = sizes.links.iter().map(|(_, pairs)| least_of(pairs)).sum::<Option<u64>>()?;
        let room = cap.checked_sub(least.iter().sum::<u64>() + in_links)?;
        let before = self.subspace.clone();
        for (local, bytes) in sizes.members.iter_enumerated().filter(|(_, bytes)| bytes.iter().any(|&bytes| bytes > 0))
        {
            self.retain(local, |position| bytes[position] - least[local] <= room);
        }
        let excess = |local: Local, option: OptionId| {
            before.position(local, option).map_or(0, |position| sizes.members[local][position] - least[local])
        };
        for (id, pairs) in &sizes.links {
            let link = &space.blocks[before.block].links[*id];
            let least = least_of(pairs)?;
            self.ban(space, *id, pairs, |&Pair { options: [source, target], bytes }| {
                bytes - least + excess(link.from, source) + excess(link.to, target) > room
            });
        }
        self.subspace.options.iter().all(|options| !options.is_empty()).then_some(())
    }

    fn retain(&mut self, local: Local, is_kept: impl Fn(usize) -> bool) {
        let options = self.subspace.options[local].iter().enumerate();
        self.subspace.options[local] =
            options.filter(|&(position, _)| is_kept(position)).map(|(_, &option)| option).collect();
    }

    /// Bans some of a link's pairs, and drops the options that are then in none.
    fn ban(&mut self, space: &Space<'_>, id: LinkId, pairs: &[Pair], is_banned: impl Fn(&Pair) -> bool) {
        if !pairs.iter().any(&is_banned) {
            return;
        }
        let (banned, left): (Vec<Pair>, Vec<Pair>) = pairs.iter().partition(|pair| is_banned(pair));
        let mut all: Vec<[OptionId; 2]> = self.subspace.banned_pairs(id).to_vec();
        all.extend(banned.iter().map(|pair| pair.options));
        // It is two ascending runs, which the stable sort only merges.
        all.sort();
        self.subspace.banned.retain(|(other, _)| *other != id);
        self.subspace.banned.push((id, all.into()));
        let link = &space.blocks[self.subspace.block].links[id];
        for (end, local) in [link.from, link.to].into_iter().enumerate() {
            let options = Arc::clone(&self.subspace.options[local]);
            let mut is_left = vec![false; options.len()];
            for pair in left.chunk_by(|a, b| a.options[end] == b.options[end]).map(|run| run[0]) {
                if let Ok(position) = options.binary_search(&pair.options[end]) {
                    is_left[position] = true;
                }
            }
            self.retain(local, |position| is_left[position]);
        }
    }

    fn sizes(&self, space: &Space<'_>, moment: Moment) -> Sizes {
        let subspace = &self.subspace;
        let block = &space.blocks[subspace.block];
        let mut sizes = Sizes { members: index_vec![Vec::new(); block.members.len()], links: Vec::new() };
        for (bytes, options) in sizes.members.iter_mut().zip(&subspace.options) {
            bytes.resize(options.len(), 0);
        }
        for buffer in block.buffers(subspace.mode).iter().filter(|buffer| buffer.life.contains(&moment)) {
            match buffer.size {
                Size::Member(local, size) => {
                    for (bytes, &option) in sizes.members[local].iter_mut().zip(subspace.options[local].iter()) {
                        *bytes += space.member_bytes(&block.members[local], option, size);
                    }
                }
                Size::Link(id, size) => {
                    let link = &block.links[id];
                    if sizes.pairs(id).is_empty() {
                        sizes.links.push((
                            id,
                            subspace.pairs_left(id, link).map(|options| Pair { options, bytes: 0 }).collect(),
                        ));
                    }
                    for pair in sizes.links.iter_mut().filter(|(other, _)| *other == id).flat_map(|(_, pairs)| pairs) {
                        pair.bytes += space.link_bytes(link, pair.options[0], pair.options[1], size);
                    }
                }
            }
        }
        sizes
    }
}

impl Sizes {
    fn pairs(&self, link: LinkId) -> &[Pair] {
        self.links.iter().find(|(other, _)| *other == link).map_or(&[], |(_, pairs)| pairs)
    }
}
