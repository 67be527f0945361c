//! Some of one block's plans, and the cost of each of their options at given prices.

use std::sync::Arc;

use index_vec::IndexVec;
use shardwright_ir::Recompute;
use shardwright_space::{
    Allowed, BlockId, BlockPlan, Buffer, Link, LinkCosts, LinkId, Local, Member, OptionId, Size, Space, UNDECIDED,
};

use super::constraints::Prices;

/// The plans of a block in one mode that take only these options, and no banned pair of them.
#[derive(Clone, Debug)]
pub(super) struct Subspace {
    pub(super) block: BlockId,
    pub(super) mode: Recompute,
    pub(super) options: IndexVec<Local, Arc<[OptionId]>>,
    /// For some links, the pairs of options that are banned, in ascending order.
    pub(super) banned: Vec<(LinkId, Arc<[[OptionId; 2]]>)>,
}

/// A cost for each option of each member, and for each pair of options of each link.
pub(super) struct Costs {
    pub(super) members: Vec<Vec<f64>>,
    pub(super) links: Vec<Arc<[f64]>>,
}

/// A buffer with the price of one byte, which is not 0.
struct PricedBuffer {
    size: Size,
    price: f64,
}

impl Subspace {
    pub(super) fn new(space: &Space<'_>, allowed: &Allowed, block: BlockId, mode: Recompute) -> Self {
        let about = &space.blocks[block];
        let mut options: IndexVec<Local, Arc<[OptionId]>> = IndexVec::new();
        for (local, member) in about.members.iter_enumerated() {
            options.push(match &about.stacked {
                _ if member.is_shared => [UNDECIDED].into(),
                // Any other layer of the stack may come before it.
                Some(stacked) if stacked.entry == local => space.domains[member.domain].options.indices().collect(),
                _ => Arc::clone(&allowed.options[member.variable]),
            });
        }
        Self { block, mode, options, banned: Vec::new() }
    }

    pub(super) fn position(&self, local: Local, option: OptionId) -> Option<usize> {
        self.options[local].binary_search(&option).ok()
    }

    pub(super) fn banned_pairs(&self, link: LinkId) -> &[[OptionId; 2]] {
        self.banned.iter().find(|(other, _)| *other == link).map_or(&[], |(_, pairs)| pairs)
    }

    pub(super) fn contains(&self, space: &Space<'_>, plan: &BlockPlan) -> bool {
        let is_banned = |(link, pairs): &(LinkId, Arc<[[OptionId; 2]]>)| {
            let link = &space.blocks[self.block].links[*link];
            pairs.binary_search(&[plan.options[link.from], plan.options[link.to]]).is_ok()
        };
        plan.options.iter_enumerated().all(|(local, &option)| self.position(local, option).is_some())
            && !self.banned.iter().any(is_banned)
    }

    /// The plan that takes the option at each of these positions.
    pub(super) fn plan(&self, positions: impl IntoIterator<Item = usize>) -> BlockPlan {
        let options = self.options.iter().zip(positions).map(|(options, position)| options[position]);
        BlockPlan { mode: self.mode, options: options.collect() }
    }

    pub(super) fn costs(&self, space: &Space<'_>, prices: &Prices) -> Costs {
        let buffers = self.priced_buffers(space, prices);
        Costs { members: self.member_costs(space, prices, &buffers), links: self.link_costs(space, prices, &buffers) }
    }

    /// The part of it that holds its cheapest plans at these prices, with the costs of that.
    ///
    /// Most options of a weight differ only in how ZeRO splits it, which no link sees. Only the cheapest of those is kept.
    pub(super) fn cheapest_part(&self, space: &Space<'_>, prices: &Prices) -> (Self, Costs) {
        let block = &space.blocks[self.block];
        let mut part = self.clone();
        let buffers = self.priced_buffers(space, prices);
        let mut members = self.member_costs(space, prices, &buffers);
        for ((local, member), costs) in block.members.iter_enumerated().zip(&mut members) {
            let has_bans = self.banned.iter().any(|(link, _)| block.links[*link].from == local);
            if !member.is_private_weight || has_bans {
                continue;
            }
            let all: Vec<(OptionId, f64)> = self.options[local].iter().copied().zip(costs.drain(..)).collect();
            let kinds = all.chunk_by(|a, b| space.are_alike_to_links(member, a.0, b.0));
            let cheapest = kinds.filter_map(|kind| kind.iter().min_by(|a, b| a.1.total_cmp(&b.1)));
            let options: Vec<OptionId>;
            (options, *costs) = cheapest.copied().unzip();
            part.options[local] = options.into();
        }
        let links = part.link_costs(space, prices, &buffers);
        (part, Costs { members, links })
    }

    fn priced_buffers(&self, space: &Space<'_>, prices: &Prices) -> Vec<PricedBuffer> {
        let buffers = if prices.are_on_buffers() { space.blocks[self.block].buffers(self.mode) } else { &[] };
        let priced = buffers.iter().map(|buffer| PricedBuffer { size: buffer.size, price: price_of(buffer, prices) });
        priced.filter(|buffer| buffer.price > 0.0).collect()
    }

    fn member_costs(&self, space: &Space<'_>, prices: &Prices, buffers: &[PricedBuffer]) -> Vec<Vec<f64>> {
        let members = &space.blocks[self.block].members;
        let of_member = |(member, options): (&Member, &Arc<[OptionId]>)| {
            let usages = options.iter().map(|&option| space.member_usage(member, option, self.mode));
            usages.map(|usage| usage.map_or(f64::INFINITY, |usage| usage.dot(&prices.blocks[self.block]))).collect()
        };
        let mut costs: Vec<Vec<f64>> = members.iter().zip(&self.options).map(of_member).collect();
        for &PricedBuffer { size, price } in buffers {
            let Size::Member(local, size) = size else { continue };
            for (cost, &option) in costs[local.index()].iter_mut().zip(self.options[local].iter()) {
                *cost += price * space.member_bytes(&members[local], option, size) as f64;
            }
        }
        costs
    }

    fn link_costs(&self, space: &Space<'_>, prices: &Prices, buffers: &[PricedBuffer]) -> Vec<Arc<[f64]>> {
        let links = &space.blocks[self.block].links;
        let mut costs: IndexVec<LinkId, LinkCosts<'_>> =
            links.iter().map(|link| space.link_costs(link, self.mode, &prices.blocks[self.block])).collect();
        for &PricedBuffer { size, price } in buffers {
            if let Size::Link(link, size) = size {
                costs[link].charge(size, price);
            }
        }
        links.iter_enumerated().map(|(id, link)| self.table(id, link, &costs[id])).collect()
    }

    /// The cost of each of a link's pairs of options, which is infinite for those that are banned.
    fn table(&self, id: LinkId, link: &Link, costs: &LinkCosts<'_>) -> Arc<[f64]> {
        let mut table = costs.table(&self.options[link.from], &self.options[link.to]);
        if !self.banned_pairs(id).is_empty() {
            let mut left = self.pairs_left(id, link).peekable();
            for (cost, pair) in Arc::make_mut(&mut table).iter_mut().zip(self.pairs(link.from, link.to)) {
                if left.next_if_eq(&pair).is_none() {
                    *cost = f64::INFINITY;
                }
            }
        }
        table
    }

    /// A link's pairs of options that are not banned, in ascending order.
    pub(super) fn pairs_left(&self, id: LinkId, link: &Link) -> impl Iterator<Item = [OptionId; 2]> {
        let mut banned = self.banned_pairs(id).iter().peekable();
        self.pairs(link.from, link.to).filter(move |pair| {
            while banned.next_if(|&other| other < pair).is_some() {}
            banned.peek() != Some(&pair)
        })
    }

    /// Every pair of options of two members, in ascending order.
    fn pairs(&self, from: Local, to: Local) -> impl Iterator<Item = [OptionId; 2]> {
        self.options[from].iter().flat_map(move |&source| self.options[to].iter().map(move |&target| [source, target]))
    }
}

/// The price of one byte of a buffer.
pub(super) fn price_of(buffer: &Buffer, prices: &Prices) -> f64 {
    let mut total = buffer.reach.map_or(0.0, |reach| prices.reaching[reach as usize]);
    for span in &buffer.spans {
        for (moment, price) in &prices.moments {
            total += if span.moments.contains(moment) { span.share * price } else { 0.0 };
        }
    }
    total
}
