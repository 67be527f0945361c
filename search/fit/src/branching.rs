//! Splits a part of a space in two, so that the mix of its relaxation lies in neither.

use std::sync::Arc;

use shardwright_space::{Allowed, BlockId, BlockPlan, Local, OptionId, Size, Space};

use super::constraints::Prices;
use super::pricing::shares;
use super::relaxation::{Mix, Part, Relaxation};
use super::subspace::price_of;

/// A branch is worth pricing so much more contention, as a share of the step.
const UNPRICED_CONTENTION: f64 = 3e-3;

/// Two halves that price the mix's contention more closely, unless it is nearly all priced.
pub(super) fn split_by_contention(space: &Space<'_>, node: &Relaxation) -> Option<[Relaxation; 2]> {
    let mix = node.mix.as_ref().filter(|mix| !mix.overflows && !space.is_small())?;
    // It is not worth solving a part to the end where that could gain less than the split does.
    let unsolved = if node.is_solved() { 0.0 } else { mix.seconds - node.bound };
    let tolerance = unsolved.max(UNPRICED_CONTENTION * mix.uncontended);
    let halves = node.contention.split(&mix.load, mix.uncontended, tolerance)?;
    Some(halves.map(|contention| node.narrowed(space, Part { contention, ..node.part() })))
}

/// The two halves, or none if there is no use in splitting it.
pub(super) fn split(space: &Space<'_>, node: &Relaxation) -> Option<[Relaxation; 2]> {
    let mix = node.mix.as_ref()?;
    if let Some(cut) = local_peak_cut(node, mix) {
        let halves = [*node.local_peaks.start()..=cut - 1, cut..=*node.local_peaks.end()];
        return Some(halves.map(|local_peaks| node.narrowed(space, Part { local_peaks, ..node.part() })));
    }
    let anywhere = || space.is_small().then(|| by_any_choice(space, &node.allowed, mix)).flatten();
    let halves = by_a_mixed_choice(space, node, mix).or_else(anywhere)?;
    Some(halves.map(|allowed| node.narrowed(space, Part { allowed, ..node.part() })))
}

/// The mix may keep the mean of its layers within the budget, and not each of them. Then either all layers stay below some
/// size, or the persistent bytes leave room for it.
fn local_peak_cut(node: &Relaxation, mix: &Mix) -> Option<u64> {
    let largest = mix.columns.iter().map(|(_, column)| column.local_peak).max()?.min(*node.local_peaks.end());
    let room = (node.budgets.memory as f64 - mix.load.persistent() + 0.5) as u64;
    let room = room.max(*node.local_peaks.start());
    (largest > room).then(|| largest - (largest - room - 1) / 2)
}

/// A decision of one block, on which two plans differ.
struct Difference {
    block: BlockId,
    /// Without one, it is the mode.
    local: Option<Local>,
    /// By how much it changes the price of all that the constraints bind.
    weight: f64,
    plans: [Arc<BlockPlan>; 2],
}

/// Splits the decision outside the folded layers that the mix leans on the most.
fn by_a_mixed_choice(space: &Space<'_>, node: &Relaxation, mix: &Mix) -> Option<[Allowed; 2]> {
    let mut prices = node.prices(space);
    prices.add_scaled(&Prices::of_serial_seconds(space), -1.0);
    let heaviest = &mix.columns[0].1.chain;
    let mut differences = Vec::new();
    for (weight, column) in &mix.columns[1..] {
        let positions = space.folded.chain.iter().zip(heaviest).zip(&column.chain);
        for ((&block, ours), theirs) in positions.filter(|((block, _), _)| !space.folded.blocks[**block].is_folded) {
            let members = &space.blocks[block].members;
            let change = |local: Local| {
                binding_cost(space, &prices, block, ours, local, ours.options[local])
                    - binding_cost(space, &prices, block, theirs, local, theirs.options[local])
            };
            let mut differ = |local, change: f64| {
                let plans = [ours, theirs].map(Arc::clone);
                differences.push(Difference { block, local, weight: weight * change.abs(), plans });
            };
            if ours.mode != theirs.mode {
                differ(None, members.indices().map(change).sum());
                continue;
            }
            for local in
                members.indices().filter(|&local| members[local].is_own && ours.options[local] != theirs.options[local])
            {
                differ(Some(local), change(local));
            }
        }
    }
    let Difference { block, local, weight, plans } =
        differences.into_iter().max_by(|a, b| a.weight.total_cmp(&b.weight))?;
    if !space.is_small() && weight < 1e-4 * mix.seconds {
        return None;
    }
    let Some(local) = local else { return Some(by_mode(&node.allowed, block, &plans[0])) };
    let cost = |option: OptionId| binding_cost(space, &prices, block, &plans[0], local, option);
    let [ours, theirs] = plans.each_ref().map(|plan| plan.options[local]);
    let middle = cost(ours).midpoint(cost(theirs));
    let is_apart = (cost(ours) < middle) != (cost(theirs) < middle);
    Some(by_option(
        space,
        &node.allowed,
        block,
        local,
        |option| if is_apart { cost(option) < middle } else { option == ours },
    ))
}

/// What one member's option costs at the multipliers alone.
fn binding_cost(
    space: &Space<'_>,
    prices: &Prices,
    block: BlockId,
    plan: &BlockPlan,
    local: Local,
    option: OptionId,
) -> f64 {
    let member = &space.blocks[block].members[local];
    let mut cost = space.member_usage(member, option, plan.mode).map_or(0.0, |usage| usage.dot(&prices.blocks[block]));
    for buffer in space.blocks[block].buffers(plan.mode) {
        if let Size::Member(owner, size) = buffer.size
            && owner == local
        {
            cost += price_of(buffer, prices) * space.member_bytes(member, option, size) as f64;
        }
    }
    cost
}

/// The mix is one plan, whose program is larger or slower than its sums say. Splitting off one decision after another leaves
/// that plan alone in its part.
fn by_any_choice(space: &Space<'_>, allowed: &Allowed, mix: &Mix) -> Option<[Allowed; 2]> {
    for share in
        shares(space, &mix.columns[0].1.chain).iter().filter(|share| !space.folded.blocks[share.block].is_folded)
    {
        if allowed.modes[share.block].len() > 1 {
            return Some(by_mode(allowed, share.block, share.plan));
        }
        let members = &space.blocks[share.block].members;
        if let Some(local) = members.position(|member| member.is_own && allowed.options[member.variable].len() > 1) {
            return Some(by_option(space, allowed, share.block, local, |option| option == share.plan.options[local]));
        }
    }
    None
}

fn by_mode(allowed: &Allowed, block: BlockId, plan: &BlockPlan) -> [Allowed; 2] {
    [true, false].map(|side| {
        let mut half = allowed.clone();
        half.modes[block].retain(|mode| (*mode == plan.mode) == side);
        half
    })
}

fn by_option(
    space: &Space<'_>,
    allowed: &Allowed,
    block: BlockId,
    local: Local,
    is_first: impl Fn(OptionId) -> bool,
) -> [Allowed; 2] {
    let variable = space.blocks[block].members[local].variable;
    [true, false].map(|side| {
        let mut half = allowed.clone();
        half.options[variable] =
            allowed.options[variable].iter().copied().filter(|&option| is_first(option) == side).collect();
        half
    })
}
