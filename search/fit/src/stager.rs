//! Relaxes one space as each of several pipelines. The plans that one relaxation finds are where the next one starts.
//!
//! Seconds and budgets here are those of all the stages together.

use std::sync::Arc;

use shardwright_ir::{Error, Recompute};
use shardwright_space::{Allowed, BlockId, BlockPlan, Chain, Space, Usage};

use super::frontier::anchors;
use super::pricing::shares;
use super::relaxation::{Column, Mix, Relaxation};
use super::{Fit, Staging, contention};

/// The relaxations of one space's pipelines.
pub struct Stager<'f, 'a> {
    fit: &'f Fit<'a>,
    columns: Vec<Arc<Column>>,
    /// The solved relaxation of the lowest estimate.
    best: Option<Relaxation>,
    /// What the latest relaxation's mix adds up to.
    pub latest_usage: Option<Usage>,
}

/// What a mix of plans takes.
pub struct Estimate {
    /// The seconds of all the stages.
    pub seconds: f64,
    /// The seconds of each block's own work, in the order of the whole graph.
    pub blocks: Vec<f64>,
}

/// One choice of layouts, in each mode of recompute that it can take.
pub struct Layouts {
    /// The choices, in any one of those modes.
    pub chain: Chain,
    columns: Vec<Arc<Column>>,
}

impl<'f, 'a> Stager<'f, 'a> {
    /// The fit has the budgets of all the stages.
    pub fn new(fit: &'f Fit<'a>) -> Self {
        Self { fit, columns: Vec::new(), best: None, latest_usage: None }
    }

    /// No such pipeline that fits takes less. It stops once it is past `enough`, and is infinite if none fits.
    pub fn bound(&mut self, staging: Staging, enough: f64) -> Result<f64, Error> {
        Ok(self.relax(staging, |node| node.bound > enough)?.map_or(f64::INFINITY, |node| node.bound))
    }

    /// As [`bound`](Self::bound), but it also stops once a mix shows that it cannot get there.
    pub fn try_to_reach(&mut self, staging: Staging, enough: f64) -> Result<f64, Error> {
        let is_settled =
            |node: &Relaxation| node.bound > enough || node.mix.as_ref().is_some_and(|mix| mix.seconds <= enough);
        Ok(self.relax(staging, is_settled)?.map_or(f64::INFINITY, |node| node.bound))
    }

    /// The best mix of plans, unless none fits or it takes more than `most`.
    pub fn estimate(&mut self, staging: Staging, most: f64) -> Result<Option<Estimate>, Error> {
        let space = &*self.fit.space;
        let Some(node) = self.relax(staging, |node| node.bound > most)? else { return Ok(None) };
        let Some(mix) = node.mix.as_ref().filter(|mix| node.bound <= most && !mix.overflows) else { return Ok(None) };
        let estimate = Estimate::of(space, mix);
        let best = self.best.as_ref().and_then(|best| best.mix.as_ref());
        if best.is_none_or(|best| mix.seconds < best.seconds) {
            self.best = Some(node);
        }
        Ok(Some(estimate))
    }

    /// The layouts that the relaxations have come upon, with equal layers made alike. There are none without an estimate.
    pub fn layouts(&self) -> Result<Vec<Layouts>, Error> {
        let space = &*self.fit.space;
        let Some((best, mix)) = self.best.as_ref().and_then(|best| Some((best, best.mix.as_ref()?))) else {
            return Ok(Vec::new());
        };
        let has_repeats = space.folded.repeated_layers() > 0;
        let is_decided = space.shared_variables().is_empty();
        let mut restricted = best.clone();
        let mut tried = Vec::new();
        let mut all: Vec<Layouts> = Vec::new();
        for column in mix.columns.iter().map(|(_, column)| column).chain(&self.columns) {
            restricted.allowed = with_equal_layers_alike(space, &best.allowed, &column.chain);
            let chain = if is_decided && !has_repeats {
                Some(column.chain.clone())
            } else if tried.contains(&restricted.allowed.options) {
                continue;
            } else if is_decided {
                restricted.cheapest_among(space, &restricted.allowed)?.map(|column| column.chain)
            } else {
                // A column leaves open what all layers read, such as a mask.
                anchors(space, &restricted, mix)?.first().and_then(|anchor| anchor.plan(space))
            };
            tried.push(restricted.allowed.options.clone());
            let Some(chain) = chain else { continue };
            let chains = Recompute::ALL.iter().map(|&mode| in_mode(space, &self.fit.allowed, &chain, mode));
            let columns = chains.filter_map(|chain| Column::new(space, chain).ok()).map(Arc::new).collect();
            all.push(Layouts { chain, columns });
        }
        Ok(all)
    }

    /// A pipeline with these layouts, and as little recompute as fits. One that cannot fit pays for its overflow.
    pub fn estimate_with(&self, layouts: &Layouts, staging: Staging) -> Option<Estimate> {
        let node = self.start(staging, &layouts.columns);
        node.mix.as_ref().map(|mix| Estimate::of(&self.fit.space, mix))
    }

    fn start(&self, staging: Staging, columns: &[Arc<Column>]) -> Relaxation {
        let mut node = Relaxation::staged(&self.fit.space, self.fit.allowed.clone(), self.fit.budgets, staging);
        node.start_from(&self.fit.space, columns);
        node
    }

    /// A relaxation that is solved or settled, unless no plan fits. Its new columns are kept for the next.
    fn relax(
        &mut self,
        staging: Staging,
        is_settled: impl Fn(&Relaxation) -> bool,
    ) -> Result<Option<Relaxation>, Error> {
        let mut node = self.start(staging, &self.columns);
        let known = node.columns.len();
        let could_fit = node.improve_until(&self.fit.space, is_settled)?;
        self.columns.extend_from_slice(&node.columns[known..]);
        self.latest_usage = node.mix.as_ref().map(|mix| mix.load.total());
        Ok(could_fit.then_some(node))
    }
}

impl Estimate {
    fn of(space: &Space<'_>, mix: &Mix) -> Self {
        let contention = contention::added_seconds(&mix.load.total(), mix.uncontended);
        let work = |&block: &BlockId| {
            let usage = &mix.load.blocks[block];
            (usage.forward + usage.backward) / space.folded.blocks[block].count as f64
        };
        Self {
            seconds: mix.seconds + if space.overlaps() { contention } else { 0.0 },
            blocks: space.folded.chain.iter().map(work).collect(),
        }
    }
}

/// What is left once every repeated layer decides as most folded layers of its kind do in the chain.
fn with_equal_layers_alike(space: &Space<'_>, allowed: &Allowed, chain: &Chain) -> Allowed {
    let mut narrowed = allowed.clone();
    let shares = shares(space, chain);
    for block in space.blocks.indices().filter(|&block| space.folded.blocks[block].is_repeated) {
        let kind = space.folded.blocks[block].kind;
        let of_its_kind = shares.iter().filter(|share| space.folded.blocks[share.block].kind == kind);
        let Some(usual) = of_its_kind.max_by_key(|share| share.count) else { continue };
        let decisions = space.blocks[usual.block].members.iter().zip(&usual.plan.options);
        for (member, (model, option)) in space.blocks[block].members.iter().zip(decisions) {
            let is_alike = member.is_own && model.is_own && member.domain == model.domain;
            if is_alike && allowed.options[member.variable].contains(option) {
                narrowed.options[member.variable] = [*option].into();
            }
        }
    }
    narrowed
}

/// The chain with this mode in every block that may take it.
fn in_mode(space: &Space<'_>, allowed: &Allowed, chain: &Chain, mode: Recompute) -> Chain {
    let change = |(&block, plan): (&BlockId, &Arc<BlockPlan>)| {
        let mode = if allowed.modes[block].contains(&mode) { mode } else { plan.mode };
        Arc::new(BlockPlan { mode, options: plan.options.clone() })
    };
    space.folded.chain.iter().zip(chain).map(change).collect()
}
