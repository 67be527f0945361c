//! The frontier of a block: those of its plans that no other with the same boundaries beats in time and in every kind of memory.
//!
//! It is drawn from the columns of a relaxation, whose plans are each the best at some prices. Prices find only the corners of
//! the frontier, so the plans between two corners are added too.

use std::sync::Arc;

use hashbrown::{HashMap, HashSet};
use index_vec::IndexVec;
use petgraph::unionfind::UnionFind;
use shardwright_ir::Error;
use shardwright_space::{BlockId, BlockPlan, Chain, Local, Moment, OptionId, Space, Usage, VariableId};
use smallvec::SmallVec;

use super::constraints::Prices;
use super::descent::Descent;
use super::pricing::shares;
use super::relaxation::{Column, Mix, Relaxation};
use super::subspace::{Costs, Subspace};
use super::timing::Timing;

/// The plans of all frontiers along a chain, which bounds the work of the chain DP.
const PLANS_IN_A_CHAIN: usize = 4096;
/// No frontier is cut below this.
const FEWEST_PLANS: usize = 32;

/// The options of the variables that two neighbouring blocks have in common.
pub(super) type Interface = SmallVec<[OptionId; 2]>;

/// Bytes in a block's forward pass, in its backward pass, and as its gradients go out.
pub(super) type SlotBytes = [u64; 3];

/// A plan of a block, with all that the chain DP needs to know of it.
#[derive(Debug)]
pub(super) struct Summary {
    pub(super) plan: Arc<BlockPlan>,
    pub(super) entry: Interface,
    pub(super) exit: Interface,
    pub(super) usage: Usage,
    /// The bytes that it keeps alive while all later blocks run.
    pub(super) saved: u64,
    /// The most that it has alive while it runs itself.
    pub(super) own: SlotBytes,
    /// What it has alive while the block before it runs, and beyond its saved bytes while the next one does.
    pub(super) in_previous: SlotBytes,
    pub(super) in_next: SlotBytes,
}

/// The options of the variables that reach past the next block, such as a tied weight. They are chosen outside the chain.
#[derive(Clone, PartialEq)]
pub(super) struct Anchor {
    options: HashMap<VariableId, OptionId>,
    /// A plan that has them.
    chain: Chain,
}

/// The anchors of a relaxation's heaviest columns.
pub(super) fn anchors(space: &Space<'_>, node: &Relaxation, mix: &Mix) -> Result<Vec<Anchor>, Error> {
    if !space.shared_variables().is_empty() {
        // What suits the layers best may be a layout that the value's producer cannot give.
        for choose in [best_shared_option, produced_option] {
            let mut allowed = node.allowed.clone();
            for variable in space.shared_variables() {
                allowed.options[variable] = [choose(space, node, mix, variable)].into();
            }
            if let Some(column) = node.cheapest_among(space, &allowed)? {
                return Ok(vec![Anchor::new(space, &column)]);
            }
        }
        return Ok(Vec::new());
    }
    let smallest = node.columns.iter().min_by(|a, b| a.peak.total_cmp(&b.peak));
    let mut anchors: Vec<Anchor> = Vec::new();
    for column in mix.columns.iter().map(|(_, column)| column).take(3).chain(smallest) {
        let anchor = Anchor::new(space, column);
        if anchors.iter().all(|other| other.options != anchor.options) {
            anchors.push(anchor);
        }
    }
    Ok(anchors)
}

/// The option that the variable's own block takes in the mix's heaviest column.
fn produced_option(space: &Space<'_>, node: &Relaxation, mix: &Mix, variable: VariableId) -> OptionId {
    let owner = space.variables[variable].block;
    let share = shares(space, &mix.columns[0].1.chain).into_iter().find(|share| share.block == owner);
    let option = share.zip(space.blocks[owner].local(variable)).map(|(share, local)| share.plan.options[local]);
    option.unwrap_or(node.allowed.options[variable][0])
}

/// The option that the mix's layers read the fastest, and of equals the smallest.
fn best_shared_option(space: &Space<'_>, node: &Relaxation, mix: &Mix, variable: VariableId) -> OptionId {
    let readers: Vec<_> = mix.columns.iter().flat_map(|(_, column)| shares(space, &column.chain)).collect();
    let seconds = |option: OptionId| {
        let mut seconds = 0.0;
        for share in readers.iter().filter(|share| space.blocks[share.block].stacked.is_some()) {
            let Some(local) = space.blocks[share.block].local(variable) else { continue };
            let mut plan = BlockPlan::clone(share.plan);
            plan.options[local] = option;
            seconds +=
                space.usage(share.block, &plan).map_or(f64::INFINITY, |usage| share.count as f64 * usage.forward);
        }
        seconds
    };
    let options = node.allowed.options[variable]
        .iter()
        .map(|&option| (seconds(option), space.held_bytes(variable, option), option));
    options.min_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1))).map_or(OptionId::new(0), |best| best.2)
}

impl Anchor {
    fn new(space: &Space<'_>, column: &Column) -> Self {
        let mut options = HashMap::new();
        let shared = space.shared_variables();
        for share in shares(space, &column.chain) {
            for (member, &option) in space.blocks[share.block].members.iter().zip(&share.plan.options) {
                let is_far = !member.is_shared && space.variables[member.variable].block + 1 < share.block;
                if is_far || (member.is_own && shared.contains(&member.variable)) {
                    options.insert(member.variable, option);
                }
            }
        }
        Self { options, chain: column.chain.clone() }
    }

    /// Its own plan, with the shared variables decided in every layer.
    pub(super) fn plan(&self, space: &Space<'_>) -> Option<Chain> {
        space.folded.chain.iter().zip(&self.chain).map(|(&block, plan)| self.fit(space, block, plan)).collect()
    }

    /// The plan with the shared variables decided, unless it disagrees about any other.
    fn fit(&self, space: &Space<'_>, block: BlockId, plan: &Arc<BlockPlan>) -> Option<Arc<BlockPlan>> {
        let mut plan = Arc::clone(plan);
        let is_folded = space.folded.blocks[block].is_folded;
        for (local, member) in space.blocks[block].members.iter_enumerated().filter(|_| !self.options.is_empty()) {
            match self.options.get(&member.variable) {
                Some(&option) if member.is_shared => Arc::make_mut(&mut plan).options[local] = option,
                Some(&option) if option != plan.options[local] && !is_folded => return None,
                _ => {}
            }
        }
        Some(plan)
    }
}

/// Every block's plans from a relaxation, the likeliest first.
pub(super) fn plans(
    space: &Space<'_>,
    node: &Relaxation,
    mix: &Mix,
    anchor: &Anchor,
) -> IndexVec<BlockId, Vec<Arc<BlockPlan>>> {
    let of = |chains: &mut dyn Iterator<Item = &Chain>| {
        let mut plans: IndexVec<BlockId, Vec<Arc<BlockPlan>>> = space.blocks.iter().map(|_| Vec::new()).collect();
        for chain in chains {
            let mut shares = shares(space, chain);
            shares.sort_by_key(|share| std::cmp::Reverse(share.count));
            for share in shares {
                if !plans[share.block].contains(share.plan) {
                    plans[share.block].push(Arc::clone(share.plan));
                }
            }
        }
        plans
    };
    let smallest = node.columns.iter().min_by(|a, b| a.peak.total_cmp(&b.peak));
    let mixed = of(&mut mix.columns.iter().map(|(_, column)| &column.chain));
    let safe = of(&mut smallest.map(|column| &column.chain).into_iter().chain([&anchor.chain]));
    let others = of(&mut node.columns.iter().rev().map(|column| &column.chain));
    let prices = node.prices(space);
    let between: IndexVec<BlockId, Vec<Arc<BlockPlan>>> =
        mixed.iter_enumerated().map(|(block, corners)| between_corners(space, &prices, block, corners)).collect();
    let descend = |block: BlockId| {
        let is_mixed = space.overlaps() && space.folded.blocks[block].is_folded && mixed[block].len() > 1;
        let twins = space.blocks.indices().filter(|&other| is_mixed && space.are_interchangeable(block, other));
        let known: Vec<Arc<BlockPlan>> = twins.flat_map(|twin| others[twin].clone()).collect();
        let Usage { persistent: memory_price, parameters: parameter_price, .. } = prices.blocks[block];
        let descent = Descent { space, block, timing: Timing::new(space, mix), memory_price, parameter_price };
        if is_mixed { descent.local_optima(&mixed[block], &known) } else { Vec::new() }
    };
    let optima: IndexVec<BlockId, Vec<Arc<BlockPlan>>> = space.blocks.indices().map(descend).collect();
    let for_block = |block: BlockId| {
        let twins = || space.blocks.indices().filter(move |&other| space.are_interchangeable(block, other));
        let mut plans: Vec<Arc<BlockPlan>> =
            [&optima, &mixed, &safe].iter().flat_map(|plans| twins().flat_map(|twin| plans[twin].clone())).collect();
        plans.extend(mixed[block].iter().flat_map(|plan| in_every_mode(space, block, plan)));
        plans.extend(
            twins()
                .filter(|&twin| twin == block || space.folded.blocks[twin].is_folded)
                .flat_map(|twin| between[twin].clone()),
        );
        plans.extend(others[block].iter().cloned());
        // A small step from a corner fills what whole steps leave of the budget.
        for corner in mixed[block].iter().take(2) {
            plans.extend(others[block].iter().flat_map(|other| one_step_towards(space, block, corner, other)));
        }
        plans
    };
    space.blocks.indices().map(for_block).collect()
}

pub(super) fn in_every_mode(space: &Space<'_>, block: BlockId, plan: &BlockPlan) -> Vec<Arc<BlockPlan>> {
    space.blocks[block].modes.iter().map(|&mode| Arc::new(BlockPlan { mode, ..plan.clone() })).collect()
}

/// The plans on the way from a block's likeliest plan to each of the next two.
///
/// The decisions on which two plans differ fall into groups that no link joins, such as the ZeRO stage of each weight. Any of
/// those groups can be taken from either plan.
fn between_corners(
    space: &Space<'_>,
    prices: &Prices,
    block: BlockId,
    corners: &[Arc<BlockPlan>],
) -> Vec<Arc<BlockPlan>> {
    let Some((from, others)) = corners.split_first() else { return Vec::new() };
    let mut between = Vec::new();
    for to in others.iter().take(2) {
        let mut groups = groups_that_differ(space, block, from, to);
        let persistent = |plan: &BlockPlan, local: Local| {
            let member = &space.blocks[block].members[local];
            space.member_usage(member, plan.options[local], plan.mode).map_or(0.0, |usage| usage.persistent)
        };
        groups.sort_by_cached_key(|group| {
            group.iter().map(|&local| persistent(from, local) - persistent(to, local)).sum::<f64>().abs() as u64
        });
        // The smallest groups first, and then the largest first, give steps of two sizes.
        for order in [groups.iter().collect::<Vec<_>>(), groups.iter().rev().collect()] {
            let mut plan = BlockPlan::clone(from);
            for group in order {
                group.iter().for_each(|&local| plan.options[local] = to.options[local]);
                between.push(Arc::new(plan.clone()));
            }
        }
        if space.folded.blocks[block].is_folded {
            between.extend(groups.iter().flat_map(|group| within_a_group(space, prices, block, group, [from, to])));
        }
    }
    between
}

/// The cheapest plans of a layer that take some of a group's weights from one corner, and all other weights from the other.
fn within_a_group(
    space: &Space<'_>,
    prices: &Prices,
    block: BlockId,
    group: &[Local],
    corners: [&Arc<BlockPlan>; 2],
) -> Vec<Arc<BlockPlan>> {
    let about = &space.blocks[block];
    let [from, to] = corners;
    let is_weight = |local: Local| {
        space
            .member_usage(&about.members[local], from.options[local], from.mode)
            .is_some_and(|usage| usage.parameters > 0.0)
    };
    let weights: Vec<Local> = group.iter().copied().filter(|&local| is_weight(local)).collect();
    let Some(stacked) = &about.stacked else { return Vec::new() };
    let taking = |taken: &[Local]| {
        let options = |local: Local| match from.options[local] {
            _ if taken.contains(&local) => [to.options[local]].into(),
            own if is_weight(local) || !group.contains(&local) || [stacked.entry, stacked.exit].contains(&local) => {
                [own].into()
            }
            _ => space.domains[about.members[local].domain].options.indices().collect(),
        };
        let subspace = Subspace {
            block,
            mode: from.mode,
            options: about.members.indices().map(options).collect(),
            banned: Vec::new(),
        };
        let Costs { members, links } = subspace.costs(space, prices);
        let solved = stacked.transfer.solve(members, links);
        solved.costs()[0].is_finite().then(|| Arc::new(subspace.plan(solved.choices(0, 0))))
    };
    let runs = (2..weights.len()).flat_map(|length| [&weights[..length], &weights[weights.len() - length..]]);
    weights.chunks(1).filter(|_| weights.len() > 1).chain(runs).filter_map(taking).collect()
}

/// The plans that take one group of decisions from another plan.
fn one_step_towards(space: &Space<'_>, block: BlockId, from: &BlockPlan, to: &BlockPlan) -> Vec<Arc<BlockPlan>> {
    let step = |group: &Vec<Local>| {
        let mut plan = from.clone();
        group.iter().for_each(|&local| plan.options[local] = to.options[local]);
        Arc::new(plan)
    };
    groups_that_differ(space, block, from, to).iter().map(step).collect()
}

pub(super) fn groups_that_differ(space: &Space<'_>, block: BlockId, a: &BlockPlan, b: &BlockPlan) -> Vec<Vec<Local>> {
    let block = &space.blocks[block];
    let differs = |local: Local| a.options[local] != b.options[local];
    let mut joined = UnionFind::new(block.members.len());
    for link in block.links.iter().filter(|link| differs(link.from) && differs(link.to)) {
        joined.union(link.from.index(), link.to.index());
    }
    let mut locals: Vec<Local> = block.members.indices().filter(|&local| differs(local)).collect();
    locals.sort_by_key(|local| joined.find(local.index()));
    locals.chunk_by(|a, b| joined.equiv(a.index(), b.index())).map(<[Local]>::to_vec).collect()
}

/// The frontier among some plans of a block, of which the likeliest come first.
pub(super) fn frontier(
    space: &Space<'_>,
    node: &Relaxation,
    anchor: &Anchor,
    block: BlockId,
    plans: &[Arc<BlockPlan>],
) -> Vec<Summary> {
    let most = FEWEST_PLANS.max(PLANS_IN_A_CHAIN / space.folded.chain.len());
    let mut frontier: Vec<Summary> = Vec::new();
    let mut seen = HashSet::new();
    for plan in plans {
        if frontier.len() == most {
            break;
        }
        if !seen.insert(plan) || !space.is_allowed(&node.allowed, block, plan) {
            continue;
        }
        let Some(summary) = anchor.fit(space, block, plan).and_then(|plan| Summary::new(space, block, plan)) else {
            continue;
        };
        if !frontier.iter().any(|other| other.dominates(&summary)) {
            frontier.retain(|other| !summary.dominates(other));
            frontier.push(summary);
        }
    }
    frontier
}

impl Summary {
    fn new(space: &Space<'_>, block: BlockId, plan: Arc<BlockPlan>) -> Option<Self> {
        let slots = &space.timeline.slots;
        let at = |moment: Moment| space.live_bytes(block, &plan, &(moment..moment + 1))[0];
        let as_it_starts = |other: Option<BlockId>| match other.and_then(|other| slots.get(other)) {
            Some(slots) => slots.all().map(|slot| if slot.start < slot.end { at(slot.start) } else { 0 }),
            None => [0; 3],
        };
        let saved = if block == slots.last_idx() { 0 } else { space.saved_bytes(block, &plan) };
        let mut usage = space.usage(block, &plan)?;
        usage += space.lone_call_usage(block, &plan);
        Some(Self {
            usage,
            entry: interface(space, block, block, &plan),
            exit: interface(space, block + 1, block, &plan),
            saved,
            own: slots[block].all().map(|slot| space.live_bytes(block, &plan, &slot).into_iter().max().unwrap_or(0)),
            in_previous: as_it_starts(block.index().checked_sub(1).map(BlockId::new)),
            in_next: as_it_starts(Some(block + 1)).map(|bytes| bytes.saturating_sub(saved)),
            plan,
        })
    }

    pub(super) fn local_peak(&self) -> u64 {
        self.own.into_iter().max().unwrap_or(0)
    }

    /// The most that is alive while it runs, with its neighbours' buffers.
    pub(super) fn peak_between(&self, previous: Option<&Self>, next: Option<&Self>) -> u64 {
        let alive = |slot: usize| {
            self.own[slot]
                + previous.map_or(0, |previous| previous.in_next[slot])
                + next.map_or(0, |next| next.in_previous[slot])
        };
        alive(0).max(alive(1)).max(alive(2))
    }

    fn dominates(&self, other: &Self) -> bool {
        let bytes = |summary: &Self| [summary.own, summary.in_previous, summary.in_next, [summary.saved; 3]];
        self.entry == other.entry
            && self.exit == other.exit
            && self.usage.is_within(&other.usage)
            && bytes(self).as_flattened().iter().zip(bytes(other).as_flattened()).all(|(ours, theirs)| ours <= theirs)
    }
}

/// What a plan of `block` chooses for the variables that `reader` takes from the block before it.
fn interface(space: &Space<'_>, reader: BlockId, block: BlockId, plan: &BlockPlan) -> Interface {
    let Some(about) = space.blocks.get(reader) else { return Interface::new() };
    let taken =
        about.members.iter().filter(|member| !member.is_shared && space.variables[member.variable].block + 1 == reader);
    taken.filter_map(|member| space.blocks[block].local(member.variable)).map(|local| plan.options[local]).collect()
}
