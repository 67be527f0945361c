//! What a block's decisions add to the step, in terms that add up. Seconds are totals over all micro-batches.

use std::ops::AddAssign;
use std::sync::Arc;

use shardwright_ir::Recompute;
use shardwright_passes::FABRICS;

use crate::fold::BlockId;
use crate::{Allowed, BlockPlan, Member, OptionId, Space, UNDECIDED};

/// Seconds and bytes; or else, field by field, a price for each.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// Seconds of the main stream in the forward pass.
    pub forward: f64,
    /// Those in the backward pass, with what it computes again.
    pub backward: f64,
    /// Those in the update.
    pub update: f64,
    /// Seconds in the background before the block's forward, on the first micro-batch alone.
    pub refresh: f64,
    /// The same on every micro-batch.
    pub gather: f64,
    /// Seconds in the background before the block's backward.
    pub regather: f64,
    /// Seconds in the background after the block's backward, on every micro-batch.
    pub reduce: f64,
    /// The same on the last micro-batch alone.
    pub last_reduce: f64,
    /// Seconds in the background beside the update.
    pub update_gather: f64,
    /// For each fabric, the seconds of the main stream's collectives and of the rings' transfers over it.
    pub main_traffic: [f64; FABRICS],
    /// The same for the weights' collectives.
    pub background_traffic: [f64; FABRICS],
    /// Bytes that last from run to run.
    pub persistent: f64,
    /// Those of them that are weights.
    pub parameters: f64,
}

impl Usage {
    fn fields(&self) -> [f64; 15] {
        [
            self.forward,
            self.backward,
            self.update,
            self.refresh,
            self.gather,
            self.regather,
            self.reduce,
            self.last_reduce,
            self.update_gather,
            self.main_traffic[0],
            self.main_traffic[1],
            self.background_traffic[0],
            self.background_traffic[1],
            self.persistent,
            self.parameters,
        ]
    }

    /// What it costs at these prices.
    pub fn dot(&self, prices: &Self) -> f64 {
        let (amounts, prices) = (self.fields(), prices.fields());
        // Several short sums do not wait for each other, as the terms of a long one do.
        let part = |(amounts, prices): (&[f64], &[f64])| {
            amounts.iter().zip(prices).map(|(amount, price)| amount * price).sum::<f64>()
        };
        amounts.chunks(5).zip(prices.chunks(5)).map(part).sum()
    }

    /// Whether no field is larger than the other's.
    pub fn is_within(&self, other: &Self) -> bool {
        self.fields().iter().zip(other.fields()).all(|(&ours, theirs)| ours <= theirs)
    }

    /// Adds a multiple of another.
    pub fn add_scaled(&mut self, other: &Self, factor: f64) {
        self.forward += factor * other.forward;
        self.backward += factor * other.backward;
        self.update += factor * other.update;
        self.refresh += factor * other.refresh;
        self.gather += factor * other.gather;
        self.regather += factor * other.regather;
        self.reduce += factor * other.reduce;
        self.last_reduce += factor * other.last_reduce;
        self.update_gather += factor * other.update_gather;
        add_scaled(&mut self.main_traffic, other.main_traffic, factor);
        add_scaled(&mut self.background_traffic, other.background_traffic, factor);
        self.persistent += factor * other.persistent;
        self.parameters += factor * other.parameters;
    }

    pub(crate) fn add_main_traffic(&mut self, traffic: [f64; FABRICS], times: f64) {
        add_scaled(&mut self.main_traffic, traffic, times);
    }

    /// The same price for every second, in the background or not, and none for bytes.
    pub fn every_second(price: f64) -> Self {
        Self {
            forward: price,
            backward: price,
            update: price,
            refresh: price,
            gather: price,
            regather: price,
            reduce: price,
            last_reduce: price,
            update_gather: price,
            ..Self::default()
        }
    }
}

/// Adds a multiple of some terms to their totals.
pub fn add_scaled<const N: usize>(totals: &mut [f64; N], terms: [f64; N], factor: f64) {
    for (total, term) in totals.iter_mut().zip(terms) {
        *total += factor * term;
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.add_scaled(&other, 1.0);
    }
}

impl Space<'_> {
    /// What one option of a member adds to a block in this mode, or none if the mode rules it out.
    pub fn member_usage(&self, member: &Member, option: OptionId, mode: Recompute) -> Option<Usage> {
        if option == UNDECIDED {
            return Some(Usage::default());
        }
        let option = self.option(member, option);
        let mut usage = Usage { backward: f64::from(member.additions) * option.addition, ..Usage::default() };
        let weight = option.weight.as_ref().map(|weight| &weight.cost);
        if let Some(cost) = weight {
            usage.gather = if member.gathers > 0 { cost.gather } else { 0.0 };
            usage.regather = if member.gathers > 1 { cost.gather } else { 0.0 };
            add_scaled(&mut usage.background_traffic, cost.gather_traffic, f64::from(member.gathers));
        }
        if !member.is_own {
            return Some(usage);
        }
        if option.regathers && mode != Recompute::None {
            return None;
        }
        usage.forward = option.forward;
        usage.backward += option.backward + if member.reruns[mode as usize] { option.forward } else { 0.0 };
        usage.persistent = option.persistent as f64;
        usage.parameters = option.parameters as f64;
        if let Some(overheads) = option.overheads.as_ref().filter(|_| self.overlaps()) {
            usage.add_main_traffic(overheads.forward.traffic, if member.reruns[mode as usize] { 2.0 } else { 1.0 });
            usage.add_main_traffic(overheads.backward.traffic, 1.0);
        }
        if let Some(cost) = weight {
            usage.update = cost.update;
            usage.refresh = cost.refresh;
            usage.reduce = cost.reduce;
            usage.last_reduce = cost.last_reduce;
            usage.update_gather = cost.update_gather;
            add_scaled(&mut usage.background_traffic, cost.other_traffic, 1.0);
        }
        Some(usage)
    }

    /// What a block costs under a plan, or none if the plan is not allowed.
    pub fn usage(&self, block: BlockId, plan: &BlockPlan) -> Option<Usage> {
        let block = &self.blocks[block];
        let mut usage = block.overhead;
        for (member, &option) in block.members.iter().zip(&plan.options) {
            usage += self.member_usage(member, option, plan.mode)?;
        }
        for link in &block.links {
            self.add_link(&mut usage, link, plan.mode, plan.options[link.from], plan.options[link.to]);
        }
        usage.forward.is_finite().then_some(usage)
    }

    /// What a block costs under any plan.
    pub fn overhead(&self, block: BlockId) -> &Usage {
        &self.blocks[block].overhead
    }

    /// The least seconds over the most persistent bytes, which puts the two on one scale.
    pub(crate) fn find_seconds_per_persistent_byte(&self) -> f64 {
        let most = |variable: &crate::Variable| {
            let bytes = self.domains[variable.domain].options.iter().map(|option| option.persistent).max().unwrap_or(0);
            bytes as f64 * self.folded.blocks[variable.block].count as f64
        };
        let scale = self.compute_bound() / self.variables.iter().map(most).sum::<f64>().max(1.0);
        if scale.is_finite() { scale } else { 0.0 }
    }

    /// No plan with these options keeps fewer bytes from run to run.
    pub fn least_persistent_bytes(&self, allowed: &Allowed) -> u64 {
        let least = |(variable, options): (&crate::Variable, &Arc<[OptionId]>)| {
            let bytes = options.iter().map(|&option| self.domains[variable.domain].options[option].persistent);
            bytes.min().unwrap_or(0).saturating_mul(self.folded.blocks[variable.block].count as u64)
        };
        self.variables.iter().zip(&allowed.options).map(least).fold(0, u64::saturating_add)
    }

    /// No plan on this mesh takes less, whether its axes are tied or not, since its ops alone do not.
    pub fn compute_bound(&self) -> f64 {
        let least = |variable: &crate::Variable| {
            let domain = &self.domains[variable.domain];
            let seconds = domain.options.iter().map(|option| option.forward + option.backward);
            seconds.fold(f64::INFINITY, f64::min)
                * domain.untied_share
                * self.folded.blocks[variable.block].count as f64
        };
        self.variables.iter().map(least).sum::<f64>() / (1.0 + crate::TIE_BREAK)
    }
}
