//! The chain DP: one plan from its frontier for each block of the whole graph.
//!
//! A *label* is a plan for the blocks so far, with its seconds, its summed bytes and its running peak. A block's time and
//! peak are settled once both its neighbours are known, since their collectives and buffers run beside it. After each block, a
//! beam keeps the labels that could end the best. That is judged by the cheapest rest of the chain at several prices of memory.
//!
//! A beam proves nothing, so the lower bound never comes from here.

use std::sync::Arc;

use hashbrown::HashMap;
use index_vec::IndexVec;
use shardwright_ir::Error;
use shardwright_space::{BlockId, Chain, Space, Usage};

use super::frontier::{self, Summary};
use super::relaxation::{Mix, Relaxation};
use super::timing::Timing;
use super::{Budgets, contention};

/// The labels that are kept for their rank.
const BEST_LABELS: usize = 12;
/// The estimates are not exact, so the best labels may all end just over the budget. For each of these shares of it, the best
/// label is kept too that could end so far below.
const MARGINS: [f64; 6] = [1e-3, 4e-3, 0.012, 0.04, 0.12, 1.0];
/// The last blocks fill the budget, so there the beam is so many times wider.
const LAST_BLOCKS: usize = 5;
const WIDENING: usize = 6;
/// A shorter chain than this gets a wider beam, since each of its layers matters more.
const BLOCKS_AT_THE_NARROWEST: usize = 80;
/// The multiples of the relaxation's multipliers at which the rest of the chain is priced.
const PRICE_FACTORS: [f64; 7] = [0.0, 0.25, 1.0, 2.0, 6.0, 24.0, 128.0];
/// Where the budget does not bind the relaxation, it may still bind the chain. Its bytes are then worth this share of a step.
const LEAST_PRICE: f64 = 1e-2;
/// At this price, a plan that is over a budget by all of it costs so many steps. It keeps a label that fits in the beam.
const OVERFLOW_PRICE: f64 = 1e6;
/// A layer whose plan differs from the one before costs so much more of its time, so that equal plans stay together.
const SWITCH_COST: f64 = 1e-4;

/// The frontiers of all blocks, ready to be chained under any budget.
pub struct Chooser<'s> {
    pub(super) space: &'s Space<'s>,
    frontiers: IndexVec<BlockId, Vec<Summary>>,
    /// For two blocks that follow each other, an entry for each pair of their plans.
    transitions: HashMap<[BlockId; 2], Vec<Option<Transition>>>,
    estimates: Vec<Estimate>,
    /// The estimate that ends each label in the least memory.
    leanest: Estimate,
    timing: Timing,
}

#[derive(Clone, Copy)]
struct Transition {
    /// The later block's own seconds, and those by which its gathers hold the earlier one up.
    seconds: f64,
    /// The seconds by which the earlier one's backward is held up, if the block before it is like it.
    likely_stall: f64,
    /// The most that is alive while the earlier one runs, if the block before it is like either. Some plans fit only by turns.
    likely_peak: u64,
}

/// How a label would end at one price for memory.
#[derive(Default)]
struct Estimate {
    memory_price: f64,
    parameter_price: f64,
    /// The arena is taken to be at least this large. No one layer would pay for a larger one that all of them gain by.
    least_arena: u64,
    /// For each position and each plan there, the cheapest rest of the chain.
    rests: Vec<Vec<Rest>>,
}

/// The blocks after one.
#[derive(Clone, Copy)]
struct Rest {
    /// Their seconds, with the price of their persistent bytes and their weights.
    cost: f64,
    persistent: u64,
    /// The peak of the arena from that one on, above what the blocks before it save.
    arena: u64,
}

#[derive(Clone, Copy, Default)]
struct Label {
    /// Its plan for the latest block, and the label that it extends.
    plan: usize,
    parent: usize,
    seconds: f64,
    persistent: u64,
    parameters: u64,
    /// What the blocks before the latest save.
    saved: u64,
    /// The peak of the arena in the blocks before the latest.
    peak: u64,
    rank: f64,
}

/// A chain, with its seconds and its peak as its blocks' sums have them.
#[derive(Clone, Debug)]
pub struct Proposal {
    /// The choices.
    pub chain: Chain,
    /// Its step, by the sums.
    pub seconds: f64,
    /// Its peak of memory, by the sums.
    pub peak: u64,
    /// Whether those keep to the budgets.
    pub fits: bool,
}

impl<'s> Chooser<'s> {
    /// One for each choice of the variables outside the chain that a solved relaxation suggests.
    pub(super) fn for_fastest(space: &'s Space<'s>, node: &Relaxation) -> Result<Vec<Self>, Error> {
        let Some(mix) = &node.mix else { return Ok(Vec::new()) };
        let chooser = |anchor: &frontier::Anchor| {
            let plans = frontier::plans(space, node, mix, anchor);
            let frontiers =
                plans.iter_enumerated().map(|(block, plans)| frontier::frontier(space, node, anchor, block, plans));
            Self::new(space, node, mix, frontiers.collect())
        };
        Ok(frontier::anchors(space, node, mix)?.iter().map(chooser).collect())
    }

    pub(super) fn new(
        space: &'s Space<'s>,
        node: &Relaxation,
        mix: &Mix,
        frontiers: IndexVec<BlockId, Vec<Summary>>,
    ) -> Self {
        let mut chooser = Self {
            space,
            frontiers,
            transitions: HashMap::new(),
            estimates: Vec::new(),
            leanest: Estimate::default(),
            timing: Timing::new(space, mix),
        };
        for pair in space.folded.chain.windows(2) {
            if !chooser.transitions.contains_key(pair) {
                let transitions = chooser.find_transitions(pair[0], pair[1], node.allowed.keeps_boundaries);
                chooser.transitions.insert([pair[0], pair[1]], transitions);
            }
        }
        chooser.add_estimates(node, mix);
        chooser
    }

    /// If it `is_regular`, no layer computes more again than the one before it.
    fn find_transitions(&self, earlier: BlockId, later: BlockId, is_regular: bool) -> Vec<Option<Transition>> {
        let is_layer = self.space.blocks[earlier].stacked.is_some();
        let are_layers = is_layer && self.space.blocks[later].stacked.is_some();
        let are_alike = self.space.are_interchangeable(earlier, later);
        let transition = |a: &Summary, b: &Summary| {
            let is_allowed = a.exit == b.entry && !(is_regular && are_layers && a.plan.mode < b.plan.mode);
            let own =
                self.timing.own_seconds(&b.usage) * if are_alike && a.plan != b.plan { 1.0 + SWITCH_COST } else { 1.0 };
            let peak_after = |before: &Summary| a.peak_between(Some(before).filter(|_| is_layer), Some(b));
            let may_alternate = are_alike && !is_regular && b.exit == a.entry;
            is_allowed.then(|| Transition {
                seconds: own + self.timing.forward_stall(&a.usage, &b.usage),
                likely_stall: self.timing.backward_stall(&a.usage, &a.usage, &b.usage),
                likely_peak: if may_alternate { peak_after(a).min(peak_after(b)) } else { peak_after(a) },
            })
        };
        self.frontiers[earlier]
            .iter()
            .flat_map(|a| self.frontiers[later].iter().map(move |b| transition(a, b)))
            .collect()
    }

    fn add_estimates(&mut self, node: &Relaxation, mix: &Mix) {
        let multipliers = node.prices(self.space).blocks[BlockId::new(0)];
        let seconds_per_byte = mix.columns[0].1.seconds / mix.load.peak().max(1.0);
        let memory_price = multipliers.persistent.max(LEAST_PRICE * seconds_per_byte);
        let room = (node.budgets.memory as f64 - mix.load.persistent()) as u64;
        let least_arena = mix.columns.iter().map(|(_, column)| column.local_peak).max().unwrap_or(0).min(room);
        let for_memory =
            |factor: f64| self.estimate(factor * memory_price, factor * multipliers.parameters, least_arena);
        let mut estimates = Vec::from(PRICE_FACTORS.map(for_memory));
        if node.budgets.parameters != u64::MAX {
            // Any price on memory that is to spare would take an estimate far below the truth.
            let for_weights =
                |&factor: &f64| self.estimate(multipliers.persistent, factor * multipliers.parameters, least_arena);
            estimates.extend(PRICE_FACTORS[1..].iter().map(for_weights));
            estimates.push(self.estimate(0.0, 1e3 * OVERFLOW_PRICE * seconds_per_byte, 0));
        }
        self.estimates = estimates;
        self.leanest = self.estimate(OVERFLOW_PRICE * seconds_per_byte, 0.0, 0);
    }

    fn estimate(&self, memory_price: f64, parameter_price: f64, least_arena: u64) -> Estimate {
        let chain = &self.space.folded.chain;
        let mut rests = vec![Vec::new(); chain.len()];
        let alone = |summary: &Summary| Rest { cost: 0.0, persistent: 0, arena: summary.local_peak() };
        rests[chain.len() - 1] = self.frontiers[chain[chain.len() - 1]].iter().map(alone).collect();
        for position in (0..chain.len() - 1).rev() {
            let later = &self.frontiers[chain[position + 1]];
            let transitions = &self.transitions[&chain[position..position + 2]];
            let cheapest = |(plan, summary): (usize, &Summary)| {
                let mut cheapest = (f64::INFINITY, Rest { cost: f64::INFINITY, persistent: 0, arena: 0 });
                for ((transition, next), rest) in
                    transitions[plan * later.len()..].iter().zip(later).zip(&rests[position + 1])
                {
                    let Some(transition) = transition else { continue };
                    let Rest { cost, arena, .. } = *rest;
                    let bytes = memory_price * next.usage.persistent + parameter_price * next.usage.parameters;
                    let cost = cost + transition.seconds + transition.likely_stall + bytes;
                    let arena = transition.likely_peak.max(summary.saved + arena);
                    let total = cost + memory_price * arena.max(least_arena) as f64;
                    if total < cheapest.0 {
                        cheapest =
                            (total, Rest { cost, persistent: rest.persistent + next.usage.persistent as u64, arena });
                    }
                }
                cheapest.1
            };
            rests[position] = self.frontiers[chain[position]].iter().enumerate().map(cheapest).collect();
        }
        Estimate { memory_price, parameter_price, least_arena, rests }
    }

    /// The fastest chain that is found within the budgets, or else the smallest. There is none if no plans go together.
    pub fn choose(&self, budgets: Budgets) -> Option<Proposal> {
        let chain = &self.space.folded.chain;
        let mut beams: Vec<Vec<Label>> = Vec::with_capacity(chain.len());
        for position in 0..chain.len() {
            let mut labels = if position == 0 { self.first_labels() } else { self.extend(&beams) };
            for label in &mut labels {
                label.rank = self.rank(position, label, budgets);
            }
            labels.retain(|label| label.rank.is_finite());
            let is_last = position + 1 == chain.len();
            beams.push(if is_last { labels } else { self.prune(position, labels, budgets) });
        }
        let proposal = |(index, label): (usize, &Label)| {
            let (seconds, arena) = self.settle(&beams, beams.len() - 1, label, None);
            let peak = label.persistent + arena;
            let holds_weights = label.parameters <= budgets.parameters;
            let overflow = (label.parameters.saturating_sub(budgets.parameters), peak.saturating_sub(budgets.memory));
            (
                overflow,
                Proposal { chain: Chain::new(), seconds, peak, fits: holds_weights && peak <= budgets.memory },
                index,
            )
        };
        let proposals = beams.last()?.iter().enumerate().map(proposal);
        let (_, mut best, mut index) =
            proposals.min_by(|a, b| a.0.cmp(&b.0).then(a.1.seconds.total_cmp(&b.1.seconds)))?;
        let mut total = Usage::default();
        for (beam, &block) in beams.iter().zip(chain).rev() {
            let summary = &self.frontiers[block][beam[index].plan];
            best.chain.push(Arc::clone(&summary.plan));
            total += summary.usage;
            index = beam[index].parent;
        }
        best.seconds -= total.dot(&self.timing.traffic_prices);
        best.seconds += contention::added_seconds(&total, best.seconds);
        best.chain.reverse();
        Some(best)
    }

    fn summary(&self, position: usize, label: &Label) -> &Summary {
        &self.frontiers[self.space.folded.chain[position]][label.plan]
    }

    fn first_labels(&self) -> Vec<Label> {
        let label = |(plan, summary): (usize, &Summary)| {
            let usage = &summary.usage;
            Label {
                plan,
                seconds: self.timing.own_seconds(usage) + self.timing.stall_at_the_ends(usage),
                persistent: usage.persistent as u64,
                parameters: usage.parameters as u64,
                ..Label::default()
            }
        };
        self.frontiers[self.space.folded.chain[0]].iter().enumerate().map(label).collect()
    }

    /// Every label of the latest beam, with every plan that can follow it.
    fn extend(&self, beams: &[Vec<Label>]) -> Vec<Label> {
        let chain = &self.space.folded.chain;
        let latest = beams.len() - 1;
        let frontier = &self.frontiers[chain[latest + 1]];
        let transitions = &self.transitions[&chain[latest..latest + 2]];
        let mut labels = Vec::with_capacity(beams[latest].len() * frontier.len());
        for (parent, label) in beams[latest].iter().enumerate() {
            let row = &transitions[label.plan * frontier.len()..];
            for (plan, (next, transition)) in frontier.iter().zip(row).enumerate() {
                let Some(transition) = transition else { continue };
                let (seconds, peak) = self.settle(beams, latest, label, Some(next));
                labels.push(Label {
                    plan,
                    parent,
                    seconds: seconds + transition.seconds,
                    persistent: label.persistent + next.usage.persistent as u64,
                    parameters: label.parameters + next.usage.parameters as u64,
                    saved: label.saved + self.summary(latest, label).saved,
                    peak,
                    rank: 0.0,
                });
            }
        }
        labels
    }

    /// A label's seconds and its arena's peak, with its latest block's backward and buffers between their neighbours.
    fn settle(&self, beams: &[Vec<Label>], position: usize, label: &Label, next: Option<&Summary>) -> (f64, u64) {
        let own = self.summary(position, label);
        let previous = position.checked_sub(1).map(|before| self.summary(before, &beams[before][label.parent]));
        let none = Usage::default();
        let [before, after] = [previous, next].map(|neighbour| neighbour.map_or(&none, |summary| &summary.usage));
        let stall = self.timing.backward_stall(before, &own.usage, after);
        (label.seconds + stall, label.peak.max(label.saved + own.peak_between(previous, next)))
    }

    /// The seconds that a label is likely to end at, by the highest of the estimates.
    fn rank(&self, position: usize, label: &Label, budgets: Budgets) -> f64 {
        let memory = label.persistent as f64 - budgets.memory as f64;
        let parameters = label.parameters as f64 - budgets.parameters as f64;
        let mut rank = f64::NEG_INFINITY;
        for estimate in self.estimates.iter().chain([&self.leanest]) {
            let rest = estimate.rests[position][label.plan];
            let arena = label.peak.max(label.saved + rest.arena).max(estimate.least_arena) as f64;
            rank =
                rank.max(rest.cost + estimate.memory_price * (memory + arena) + estimate.parameter_price * parameters);
        }
        label.seconds + rank
    }

    /// Keeps the labels of the best rank that no other dominates, and the best with each margin of memory.
    fn prune(&self, position: usize, mut labels: Vec<Label>, budgets: Budgets) -> Vec<Label> {
        let blocks = self.space.folded.chain.len();
        let widening = if position + LAST_BLOCKS >= blocks {
            WIDENING
        } else {
            (BLOCKS_AT_THE_NARROWEST / blocks).clamp(1, WIDENING)
        };
        labels.sort_by(|a, b| a.rank.total_cmp(&b.rank));
        let least_peak = |label: &Label| {
            let rest = self.leanest.rests[position][label.plan];
            label.persistent + rest.persistent + label.peak.max(label.saved + rest.arena)
        };
        let smallest = labels.iter().map(least_peak).min().unwrap_or(0);
        let mut ceilings = MARGINS.map(|margin| smallest.max((budgets.memory as f64 * (1.0 - margin)) as u64)).to_vec();
        let mut kept: Vec<Label> = Vec::new();
        for label in labels {
            let peak = least_peak(&label);
            let is_wanted = kept.len() < widening * BEST_LABELS || ceilings.iter().any(|&ceiling| peak <= ceiling);
            if is_wanted && !kept.iter().any(|other| other.dominates(&label)) {
                ceilings.retain(|&ceiling| peak > ceiling);
                kept.push(label);
            }
        }
        kept
    }
}

impl Label {
    fn dominates(&self, other: &Self) -> bool {
        self.plan == other.plan
            && self.seconds <= other.seconds * (1.0 + 1e-12)
            && self.persistent <= other.persistent
            && self.parameters <= other.parameters
            && self.saved <= other.saved
            && self.peak <= other.peak
    }
}
