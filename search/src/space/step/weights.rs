//! The options of a weight: the layout that it is read in, the one that its gradient arrives in, and ZeRO.

use shardwright_comm::{Hop, Router};
use shardwright_ir::{Collective, Error, GradientPlan, Layout, Move, Route, Step, TensorType, ValueId, Zero};
use shardwright_passes::{is_bucketed, padded};
use smallvec::smallvec;

use super::menus::Builder;
use super::{StepOption, WeightOption};
use crate::space::End;

/// A layout that ZeRO could split a weight into.
struct Shard {
    /// Its place among the weight's forward options.
    option: usize,
    spread: usize,
    bytes: u64,
    /// Its reduction and its gather.
    seconds: f64,
}

impl Builder<'_, '_> {
    pub(super) fn weights(
        &mut self,
        value: ValueId,
        base: usize,
        readers: &[End],
        at_the_turn: bool,
    ) -> Result<Vec<StepOption>, Error> {
        let mut arrivals: Vec<usize> = Vec::new();
        for &(menu, port) in readers {
            arrivals.extend(self.menus[menu].options.iter().filter_map(|option| option.gradients[port]));
        }
        arrivals.sort_unstable();
        arrivals.dedup();
        let (port, mesh) = (self.space.port((base, 0)), &self.space.mesh);
        let (pool, stored) = (&self.space.pools[port.pool], &port.layouts);
        let (dilution, pricer) = (self.prices.dilution(value), self.pricer);
        let router =
            Router::new(pool.ty, mesh, pool.layouts.clone(), |hop: &Hop<'_>| pricer.hop_among(hop, &[], dilution))?;
        let pinned = self.space.exact.get(&base).map_or(&[][..], Vec::as_slice);

        let mut options = Vec::new();
        for arrival in arrivals {
            let (terms, read) = (&pool.layouts[arrival], pool.layouts[arrival].resolved());
            let Some(own) = stored.iter().position(|&layout| pool.layouts[layout] == read) else { continue };
            let reduce = |to: usize| match terms.reduction().filter(|_| is_bucketed(pool.ty)) {
                None => router.route(arrival, to),
                Some(_) => {
                    let shared =
                        Step::new(Move::Collective(Collective::AllReduce), terms.pending().to_vec(), read.clone());
                    Some(Route::new(terms.clone(), [vec![shared], router.route(stored[own], to)?.steps].concat()))
                }
            };
            let shard = |(option, &layout): (usize, &usize)| {
                let is_allowed = self.space.allows(|limit| limit.shards(&read, &pool.layouts[layout], mesh));
                let spread = spread(&read, &pool.layouts[layout], pool.ty).filter(|_| is_allowed)?;
                let seconds = router.cost(arrival, layout) + router.cost(layout, stored[own]);
                Some(Shard { option, spread, bytes: pool.layouts[layout].local_bytes(pool.ty, &[]), seconds })
            };
            let shards: Vec<Shard> = stored.iter().enumerate().filter_map(shard).collect();
            // Of the shards along the same axes, only the smallest and the fastest can win. Pins may ask for others.
            let is_offered = |one: &&Shard| {
                let layout = &pool.layouts[stored[one.option]];
                let beats = |other: &Shard| {
                    let no_worse =
                        other.spread == one.spread && other.bytes <= one.bytes && other.seconds <= one.seconds;
                    no_worse && (other.bytes, other.seconds, other.option) < (one.bytes, one.seconds, one.option)
                };
                let mut added = layout.splits().iter().filter(|split| !read.is_split_on(split.axis));
                let as_fsdp = one.spread.is_power_of_two()
                    && added.all(|split| (split.dim, split.outer, split.unit) == (0, 1, 1));
                !shards.iter().any(beats) || as_fsdp || pinned.contains(layout)
            };
            let split = shards
                .iter()
                .filter(is_offered)
                .flat_map(|one| (1..=3).map(move |stage| (one.option, one.spread, stage)));
            for (option, spread, stage) in [(own, 0, 0)].into_iter().chain(split) {
                let (Some(result), Some(gather)) = (reduce(stored[option]), router.route(stored[option], stored[own]))
                else {
                    continue;
                };
                let mut plan = GradientPlan::new(Vec::new(), result);
                plan.zero = (stage > 0).then(|| Zero::new(stage, gather));
                let cost = self.prices.weight(value, &plan);
                options.push(StepOption {
                    judged: if stage == 3 { option } else { own },
                    gradients: smallvec![Some(arrival)],
                    weight: Some(WeightOption { plan, spread }.into()),
                    seconds: cost.seconds,
                    state: [cost.state, cost.stored],
                    kept: if stage == 3 && at_the_turn { padded(read.local_bytes(pool.ty, &[])) } else { 0 },
                    transient: cost.transient,
                    ..self.plain(base, own)
                });
            }
        }
        Ok(options)
    }
}

/// If `finer` cuts the shards of `coarse` further, along axes that it leaves free: a bit for each of those.
fn spread(coarse: &Layout, finer: &Layout, ty: &TensorType) -> Option<usize> {
    let mut added = finer.splits().iter().filter(|split| !coarse.is_split_on(split.axis.whole()));
    let bits = added.clone().fold(0, |bits, split| bits | 1 << split.axis.index());
    // Half an axis cannot finish a pending sum, and would leave the other half a copy.
    let whole = added.clone().all(|split| split.axis.is_whole());
    let rebuilt =
        (whole && bits != 0).then(|| added.try_fold(coarse.clone(), |layout, &split| layout.with_split(ty, split)))?;
    (rebuilt? == *finer).then_some(bits)
}
