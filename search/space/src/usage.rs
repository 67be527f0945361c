//! What a block's decisions add to the step, in terms that add up. Seconds are totals over all micro-batches.

use std::ops::AddAssign;

use shardwright_ir::Recompute;
use shardwright_passes::FABRICS;

use crate::fold::BlockId;
use crate::{BlockPlan, Link, Member, OptionId, Space, UNDECIDED};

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
        self.fields().iter().zip(prices.fields()).map(|(amount, price)| amount * price).sum()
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
        add_traffic(&mut self.main_traffic, other.main_traffic, factor);
        add_traffic(&mut self.background_traffic, other.background_traffic, factor);
        self.persistent += factor * other.persistent;
        self.parameters += factor * other.parameters;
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

fn add_traffic(total: &mut [f64; FABRICS], traffic: [f64; FABRICS], factor: f64) {
    for (total, seconds) in total.iter_mut().zip(traffic) {
        *total += factor * seconds;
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
            add_traffic(&mut usage.background_traffic, cost.gather_traffic, f64::from(member.gathers));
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
            add_traffic(
                &mut usage.main_traffic,
                overheads.forward.traffic,
                if member.reruns[mode as usize] { 2.0 } else { 1.0 },
            );
            add_traffic(&mut usage.main_traffic, overheads.backward.traffic, 1.0);
        }
        if let Some(cost) = weight {
            usage.update = cost.update;
            usage.refresh = cost.refresh;
            usage.reduce = cost.reduce;
            usage.last_reduce = cost.last_reduce;
            usage.update_gather = cost.update_gather;
            add_traffic(&mut usage.background_traffic, cost.other_traffic, 1.0);
        }
        Some(usage)
    }

    /// Adds to `costs` what a link costs at these prices, from one option to each of some others.
    pub fn price_link(
        &self,
        link: &Link,
        mode: Recompute,
        prices: &Usage,
        from: OptionId,
        targets: &[OptionId],
        costs: &mut Vec<f64>,
    ) {
        let row = self.tables[link.table].row(from);
        let conversion_price = prices.forward + f64::from(link.repeats[mode as usize]) * prices.backward;
        costs.extend(targets.iter().map(|to| {
            let seconds = row[to.index()];
            let cost = conversion_price * seconds.forward + prices.backward * seconds.backward;
            // A price of 0 must not lift a ban.
            if seconds.forward.is_finite() { cost } else { f64::INFINITY }
        }));
        if prices.main_traffic != [0.0; FABRICS] {
            let start = costs.len() - targets.len();
            for (cost, &to) in costs[start..].iter_mut().zip(targets).filter(|(cost, _)| cost.is_finite()) {
                let traffic = self.link_traffic(link, mode, from, to);
                *cost += traffic.iter().zip(prices.main_traffic).map(|(seconds, price)| seconds * price).sum::<f64>();
            }
        }
    }

    /// The seconds of a link's collectives over each fabric.
    fn link_traffic(&self, link: &Link, mode: Recompute, from: OptionId, to: OptionId) -> [f64; FABRICS] {
        let mut traffic = [0.0; FABRICS];
        if from == UNDECIDED {
            return traffic;
        }
        let ends = self.link_ends(link, from, to);
        let conversions = 1 + link.repeats[mode as usize] + u8::from(ends.regathers);
        for (layouts, times) in [(ends.value, conversions), (ends.gradient, 1)] {
            if let Some([source, target]) = layouts {
                add_traffic(&mut traffic, ends.pool.conversion(&self.pricer, source, target).traffic, f64::from(times));
            }
        }
        traffic
    }

    /// What a block costs under a plan, or none if the plan is not allowed.
    pub fn usage(&self, block: BlockId, plan: &BlockPlan) -> Option<Usage> {
        let block = &self.blocks[block];
        let mut usage = block.overhead;
        for (member, &option) in block.members.iter().zip(&plan.options) {
            usage += self.member_usage(member, option, plan.mode)?;
        }
        for link in &block.links {
            let seconds = self.tables[link.table].row(plan.options[link.from])[plan.options[link.to].index()];
            usage.forward += seconds.forward;
            usage.backward += f64::from(link.repeats[plan.mode as usize]) * seconds.forward + seconds.backward;
            if self.overlaps() && seconds.forward.is_finite() {
                add_traffic(
                    &mut usage.main_traffic,
                    self.link_traffic(link, plan.mode, plan.options[link.from], plan.options[link.to]),
                    1.0,
                );
            }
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
