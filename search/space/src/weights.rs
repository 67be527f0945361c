//! The options of a weight that is trained: the layout that its gradient arrives in, and how ZeRO splits it.

use std::sync::Arc;

use shardwright_comm::{Hop, Router};
use shardwright_ir::{Axis, Collective, Error, Layout, Move, Route, Split, Step, TensorType, ValueId};
use shardwright_passes::{BUCKET_BYTES, WeightCost, WeightRoutes, is_bucketed, padded};
use smallvec::smallvec;

use crate::domains::{Holding, subsets};
use crate::variables::{Builder, Context};
use crate::{DomainId, VariableOption, WeightOption};

/// A collective of so many bytes has next to no latency for each. Small gradients are priced as a share of one, since
/// their bucket may go out beside any others.
const LARGE_CALL_BYTES: f64 = (1_u64 << 32) as f64;

/// A weight that is trained or frozen, with the domain that it shares with its equals.
pub(crate) struct UnpricedWeight {
    pub(crate) value: ValueId,
    pub(crate) domain: DomainId,
    pub(crate) holding: Holding,
}

/// A layout that ZeRO could split a weight into.
#[derive(Clone, Copy)]
struct Shard<'l> {
    /// Its position among the router's layouts.
    position: usize,
    layout: &'l Layout,
    /// The axes that it adds, a bit for each.
    axes: usize,
    bytes: u64,
    /// Those of its reduction and its gather.
    seconds: f64,
}

/// The routes of one weight, from the layout that its gradient arrives in.
struct Routes<'r> {
    router: &'r Router,
    ty: &'r TensorType,
    /// The positions of the gradient's layout and of the one that ops read, among the router's.
    arrival: usize,
    read: usize,
}

impl Builder<'_, '_> {
    /// An option for each layout that a weight's gradient arrives in. They stand in until it is priced.
    pub(crate) fn unpriced_options(&mut self, value: ValueId, holding: &Holding) -> Vec<VariableOption> {
        let arrivals = self.arrivals(holding, self.context.folded.graph.node(value).is_frozen());
        arrivals.iter().map(|arrival| self.unsplit_option(value, arrival)).collect()
    }

    pub(crate) fn price_weight(&mut self, weight: &UnpricedWeight) -> Result<(), Error> {
        let UnpricedWeight { value, domain, ref holding } = *weight;
        let stored = self.held_layouts(value, Some(self.context.folded.graph.node(value).op()), holding);
        self.space.domains[domain].options = self.weight_options(value, &stored, holding)?.into();
        Ok(())
    }

    /// `stored` are the layouts that the weight or its shards may have.
    fn weight_options(
        &mut self,
        value: ValueId,
        stored: &[Layout],
        holding: &Holding,
    ) -> Result<Vec<VariableOption>, Error> {
        let ty = self.context.folded.graph.ty(value);
        let arrivals = self.arrivals(holding, self.context.folded.graph.node(value).is_frozen());
        let dilution = self.dilution(value);
        let layouts = [stored, &arrivals].concat();
        // Every route here ends with nothing pending, so none gains by making more pending. That spares the router most states.
        let price = |hop: &Hop<'_>| match hop.kind {
            Move::Defer => f64::INFINITY,
            _ => self.pricer.hop_among(hop, &[], dilution),
        };
        let router = Router::through(self.space.has_narrow_routes, ty, self.pricer.mesh(), layouts, price)?;
        let mut options = Vec::new();
        for (index, terms) in arrivals.iter().enumerate() {
            let Some(read) = stored.iter().position(|layout| *layout == terms.resolved()) else { continue };
            let routes = Routes { router: &router, ty, arrival: stored.len() + index, read };
            let unsplit = self.unsplit_option(value, terms);
            if let Some(reduce) = routes.reduction(read) {
                self.add_stages(&mut options, value, &unsplit, WeightRoutes { reduce, gather: None }, 0);
            }
            for shard in self.shards(&routes, stored, &holding.pinned) {
                if let Some((reduce, gather)) = routes.reduction(shard.position).zip(router.route(shard.position, read))
                {
                    let routes = WeightRoutes { reduce, gather: Some(gather) };
                    self.add_stages(&mut options, value, &unsplit, routes, shard.axes);
                }
            }
        }
        Ok(options)
    }

    /// The layouts in which the weight's readers leave its gradient. For a frozen one, those that they read it in stand in.
    fn arrivals(&self, holding: &Holding, is_frozen: bool) -> Vec<Layout> {
        let mut arrivals = Vec::new();
        for reader in &holding.ports {
            let domain = &self.space.domains[reader.domain];
            let layouts = &self.space.pools[domain.pools[reader.port]].layouts;
            for option in &domain.options {
                let read = is_frozen.then(|| layouts[option.layouts[reader.port]].resolved());
                let arrival = read.or_else(|| option.gradients[reader.port].map(|gradient| layouts[gradient].clone()));
                if let Some(arrival) = arrival.filter(|arrival| !arrivals.contains(arrival)) {
                    arrivals.push(arrival);
                }
            }
        }
        arrivals
    }

    /// Of the shards along the same axes, only the smallest and the fastest can win. Pins may ask for others.
    fn shards<'l>(&self, routes: &Routes<'_>, stored: &'l [Layout], pinned: &[Layout]) -> Vec<Shard<'l>> {
        let read = &stored[routes.read];
        let shard = |(position, layout): (usize, &'l Layout)| {
            let axes = added_axes(read, layout, routes.ty)?;
            self.space.allows(|limit| limit.shards(read, layout, self.pricer.mesh())).then(|| Shard {
                position,
                layout,
                axes,
                bytes: layout.local_bytes(routes.ty, &[]),
                seconds: routes.router.cost(routes.arrival, position) + routes.router.cost(position, routes.read),
            })
        };
        let all: Vec<Shard<'l>> = stored.iter().enumerate().filter_map(shard).collect();
        let is_offered = |shard: &Shard<'_>| {
            let beats_it = |other: &Shard<'_>| {
                let is_no_worse =
                    other.axes == shard.axes && other.bytes <= shard.bytes && other.seconds <= shard.seconds;
                is_no_worse
                    && (other.bytes, other.seconds, other.position) < (shard.bytes, shard.seconds, shard.position)
            };
            let mut added = shard.layout.splits().iter().filter(|split| !read.is_split_on(split.axis));
            let is_as_in_fsdp = shard.axes.is_power_of_two() && added.all(|&split| split == Split::new(0, split.axis));
            !all.iter().any(beats_it) || is_as_in_fsdp || pinned.contains(shard.layout)
        };
        all.iter().copied().filter(is_offered).collect()
    }

    /// All of an option that ZeRO does not change, for a weight whose gradient arrives in this layout.
    fn unsplit_option(&mut self, value: ValueId, arrival: &Layout) -> VariableOption {
        let read = self.plain_option(value, &arrival.resolved(), true);
        VariableOption {
            gradients: smallvec![Some(self.space.pools[self.space.pool_of[value.index()]].intern(arrival))],
            addition: self.step_pricer.as_mut().map_or(0.0, |pricer| pricer.addition(value, arrival)),
            ..read
        }
    }

    /// Adds an option for each ZeRO stage that takes these routes.
    fn add_stages(
        &mut self,
        options: &mut Vec<VariableOption>,
        value: ValueId,
        unsplit: &VariableOption,
        routes: WeightRoutes,
        zero_axes: usize,
    ) {
        let dilution = self.dilution(value);
        let Some(costs) = self.step_pricer.as_mut().map(|pricer| pricer.weight(value, &routes, dilution)) else {
            return;
        };
        let routes = Arc::new(routes);
        for (stage, mut cost) in routes.stages().zip(costs) {
            self.price_as_in_a_bucket(&mut cost, value, &routes, stage);
            if let Some((limit, training)) = self.space.restriction.as_ref().zip(self.space.training) {
                let origin = self.context.folded.origin(value);
                cost.persistent_bytes = limit.lasting_bytes(origin, &routes.plan(stage), training.accumulation);
            }
            let pool = &mut self.space.pools[self.space.pool_of[value.index()]];
            let stored = if stage == 3 { pool.intern(routes.reduce.to()) } else { unsplit.layouts[0] };
            let weight = WeightOption { routes: Arc::clone(&routes), stage, stored, zero_axes, cost, dilution };
            options.push(VariableOption {
                persistent: cost.persistent_bytes,
                parameters: cost.stored_bytes,
                weight: Some(Arc::new(weight)),
                ..unsplit.clone()
            });
        }
    }

    /// Corrects the cost of a small weight's reduction, which does not go out with its block's.
    fn price_as_in_a_bucket(&mut self, cost: &mut WeightCost, value: ValueId, routes: &WeightRoutes, stage: u8) {
        let ty = self.context.folded.graph.ty(value);
        if !is_bucketed(ty) || routes.reduce.from.reduction().is_none() {
            return;
        }
        let is_reduced_once = stage < 2;
        *(if is_reduced_once { &mut cost.last_reduce } else { &mut cost.reduce }) = 0.0;
        // A bucket that fills up goes out beside some later block, which may well hide it.
        let may_be_hidden = self.space.overlaps() && self.can_fill_a_bucket;
        if let Some(pricer) = self.step_pricer.as_mut().filter(|_| !may_be_hidden) {
            cost.update += pricer.reduction(value, routes, stage, LARGE_CALL_BYTES / ty.elements().max(1) as f64);
        }
    }

    /// How many times larger than the weight's collective is the call that it goes out in, if all weights of its block are
    /// split alike. The search of a small graph is exact, so there it is the most that it could be.
    pub(crate) fn dilution(&self, weight: ValueId) -> f64 {
        let alike = self.step_pricer.as_ref().map_or(1.0, |pricer| pricer.dilution(weight));
        let elements = self.context.folded.graph.ty(weight).elements().max(1);
        if self.space.is_small() && self.space.overlaps() { LARGE_CALL_BYTES / elements as f64 } else { alike }
    }

    /// Each layout, and its plain chunks along any of the axes that it leaves free. The outer axes cut last, so that a
    /// gather can cross the nodes first, while the shards are small.
    pub(crate) fn chunks_of<'l>(&self, ty: &TensorType, layouts: impl Iterator<Item = &'l Layout>) -> Vec<Layout> {
        let mut wholes: Vec<Layout> = layouts.map(Layout::resolved).collect();
        wholes.sort_unstable();
        wholes.dedup();
        let mut chunks = Vec::new();
        for whole in &wholes {
            let is_free = |&axis: &Axis| axis.size() > 1 && !whole.is_split_on(axis);
            let free: Vec<Axis> = self.pricer.mesh().axes().rev().filter(is_free).collect();
            for axes in subsets(&free) {
                let along = |dim| {
                    axes.iter().try_fold(whole.clone(), |layout, &axis| layout.with_split(ty, Split::new(dim, axis)))
                };
                let mut least_bytes = u64::MAX;
                // A later dim takes more copying, and is only worth it where the shards come out smaller.
                for layout in (0..ty.dims()).filter_map(along) {
                    if layout.local_bytes(ty, &[]) < least_bytes {
                        least_bytes = layout.local_bytes(ty, &[]);
                        chunks.push(layout);
                    }
                }
            }
        }
        chunks
    }
}

impl Context<'_> {
    /// Whether the small gradients are enough to fill a bucket before the backward pass ends.
    pub(crate) fn can_fill_a_bucket(&self) -> bool {
        let folded = self.folded;
        let bytes_in_f32 = |&value: &ValueId| {
            let is_small =
                self.flows(value) && folded.graph.is_persistent(value) && is_bucketed(folded.graph.ty(value));
            if is_small { padded(4 * folded.graph.ty(value).elements() as u64) } else { 0 }
        };
        let blocks =
            folded.blocks.iter().map(|block| block.count as u64 * block.members.iter().map(bytes_in_f32).sum::<u64>());
        blocks.sum::<u64>() >= BUCKET_BYTES as u64
    }
}

impl Routes<'_> {
    /// The route that takes the gradient to the optimizer's state, in the layout at this position.
    fn reduction(&self, state: usize) -> Option<Route> {
        let terms = &self.router.layouts()[self.arrival];
        if terms.reduction().is_none() || !is_bucketed(self.ty) {
            return self.router.route(self.arrival, state);
        }
        let shared = Step::new(Move::Collective(Collective::AllReduce), terms.pending().to_vec(), terms.resolved());
        Some(Route::new(terms.clone(), [vec![shared], self.router.route(self.read, state)?.steps].concat()))
    }
}

/// If `finer` cuts the shards of `coarse` further, along axes that it leaves free: a bit for each of those.
fn added_axes(coarse: &Layout, finer: &Layout, ty: &TensorType) -> Option<usize> {
    let mut added = finer.splits().iter().filter(|split| !coarse.is_split_on(split.axis.whole()));
    let axes = added.clone().fold(0, |axes, split| axes | 1 << split.axis.index());
    // Half an axis cannot finish a pending sum, and would leave the other half a copy.
    if axes == 0 || added.clone().any(|split| !split.axis.is_whole()) {
        return None;
    }
    let rebuilt = added.try_fold(coarse.clone(), |layout, &split| layout.with_split(ty, split))?;
    (rebuilt == *finer).then_some(axes)
}
