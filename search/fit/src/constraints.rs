//! The linear constraints that a step's time and its memory are the maxima of.

use std::ops::Range;

use index_vec::{IndexVec, index_vec};
use shardwright_space::{BlockId, Chain, Moment, Reach, Space, Usage, add_scaled};

use super::overlap::{BlockSet, Pass, add_overlap};

/// All that a plan of the whole graph adds up to.
#[derive(Clone, Debug)]
pub(super) struct Load {
    /// For each block, the sum over all that it stands for.
    pub(super) blocks: IndexVec<BlockId, Usage>,
    /// The bytes of the arena that are alive at each moment.
    pub(super) live: IndexVec<Moment, f64>,
    /// The bytes of all repeated layers, for each [`Reach`].
    pub(super) reaching: [f64; Reach::COUNT],
}

/// A price for each part of a [`Load`].
#[derive(Clone, Debug)]
pub(super) struct Prices {
    pub(super) blocks: IndexVec<BlockId, Usage>,
    /// Only the moments that have one.
    pub(super) moments: Vec<(Moment, f64)>,
    pub(super) reaching: [f64; Reach::COUNT],
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Constraint {
    /// These blocks hold the step up by at least as much as the work beside them outlasts their own.
    Overlap(Pass, BlockSet),
    /// What is alive at this moment fits the budget.
    Peak(Moment),
    /// The same for the mean over all layers of the stacks, each at one moment of its backward. Only in that mean does a
    /// folded layer have its neighbours' buffers beside its own.
    MeanPeak(Vec<(BlockId, Moment)>),
    /// A block that follows the layers, such as the head, would fit at this moment if it were alone on a stage.
    Alone(BlockId, Moment),
    /// What a pipeline keeps for the weights' gradients that it puts off fits the budget.
    PutOff,
    /// The persistent bytes leave room for the least arena that a branch allows.
    Persistent,
    /// The weights fit their budget.
    Parameters,
    /// The collectives in the background over this fabric take no longer than a branch allows.
    Traffic(usize),
}

impl Load {
    pub(super) fn zero(space: &Space<'_>) -> Self {
        Self {
            blocks: index_vec![Usage::default(); space.blocks.len()],
            live: index_vec![0.0; space.timeline.moments()],
            reaching: [0.0; Reach::COUNT],
        }
    }

    /// The load of a chain, or none if that is not allowed.
    pub(super) fn of(space: &Space<'_>, chain: &Chain) -> Option<Self> {
        let mut load = Self::zero(space);
        let mut changes: IndexVec<Moment, f64> = index_vec![0.0; space.timeline.moments() + 1];
        for share in super::pricing::shares(space, chain) {
            let count = share.count as f64;
            load.blocks[share.block].add_scaled(&space.usage(share.block, share.plan)?, count);
            let block = &space.blocks[share.block];
            for buffer in block.buffers(share.plan.mode) {
                let bytes = count * space.bytes(block, share.plan, buffer.size) as f64;
                if let Some(reach) = buffer.reach {
                    load.reaching[reach as usize] += bytes;
                }
                for span in &buffer.spans {
                    changes[span.moments.start] += span.share * bytes;
                    changes[span.moments.end] -= span.share * bytes;
                }
            }
        }
        let mut alive = 0.0;
        for (live, change) in load.live.iter_mut().zip(changes) {
            alive += change;
            *live = alive;
        }
        Some(load)
    }

    pub(super) fn add_scaled(&mut self, other: &Self, factor: f64) {
        for (ours, theirs) in self.blocks.iter_mut().zip(&other.blocks) {
            ours.add_scaled(theirs, factor);
        }
        for (ours, theirs) in self.live.iter_mut().zip(&other.live) {
            *ours += factor * theirs;
        }
        add_scaled(&mut self.reaching, other.reaching, factor);
    }

    pub(super) fn cost(&self, prices: &Prices) -> f64 {
        let blocks: f64 = self.blocks.iter().zip(&prices.blocks).map(|(usage, prices)| usage.dot(prices)).sum();
        let live: f64 = prices.moments.iter().map(|&(moment, price)| price * self.live[moment]).sum();
        blocks + live + self.cost_of_reaching(prices.reaching)
    }

    pub(super) fn cost_of_reaching(&self, prices: [f64; Reach::COUNT]) -> f64 {
        self.reaching.iter().zip(prices).map(|(bytes, price)| bytes * price).sum()
    }

    pub(super) fn total(&self) -> Usage {
        let mut total = Usage::default();
        self.blocks.iter().for_each(|&usage| total += usage);
        total
    }

    pub(super) fn persistent(&self) -> f64 {
        self.blocks.iter().map(|usage| usage.persistent).sum()
    }

    pub(super) fn parameters(&self) -> f64 {
        self.blocks.iter().map(|usage| usage.parameters).sum()
    }

    /// The first moment at which the most is alive.
    pub(super) fn fullest_moment(&self) -> Moment {
        let moments = self.live.iter_enumerated().rev();
        moments.max_by(|a, b| a.1.total_cmp(b.1)).map_or(Moment::new(0), |(moment, _)| moment)
    }

    /// The moment of some at which the most is alive.
    pub(super) fn fullest_of(&self, moments: &Range<Moment>) -> Option<Moment> {
        let moments = (moments.start.index()..moments.end.index()).map(Moment::new);
        moments.max_by(|&a, &b| self.live[a].total_cmp(&self.live[b]))
    }

    /// The constraint on the layers' mean that it comes nearest to breaking, if its layers reach into their neighbours.
    pub(super) fn mean_peak(&self, space: &Space<'_>) -> Option<Constraint> {
        let fullest = |block: BlockId| Some((block, self.fullest_of(&space.timeline.slots[block].backward)?));
        let layers = space.blocks.indices().filter(|&block| space.blocks[block].stacked.is_some());
        (self.reaching[Reach::Neighbour as usize] > 0.0)
            .then(|| Constraint::MeanPeak(layers.filter_map(fullest).collect()))
    }

    pub(super) fn peak(&self) -> f64 {
        self.persistent() + self.live[self.fullest_moment()]
    }
}

impl Prices {
    pub(super) fn zero(space: &Space<'_>) -> Self {
        Self {
            blocks: index_vec![Usage::default(); space.blocks.len()],
            moments: Vec::new(),
            reaching: [0.0; Reach::COUNT],
        }
    }

    /// Whether any buffer has a price.
    pub(super) fn are_on_buffers(&self) -> bool {
        !self.moments.is_empty() || self.reaching != [0.0; Reach::COUNT]
    }

    /// The seconds that nothing can hide: the main stream's, and those in the background before the first block and after it.
    pub(super) fn of_serial_seconds(space: &Space<'_>) -> Self {
        let main = Usage { forward: 1.0, backward: 1.0, update: 1.0, ..Usage::default() };
        let mut blocks = index_vec![if space.overlaps() { main } else { Usage::every_second(1.0) }; space.blocks.len()];
        if space.overlaps() {
            blocks[BlockId::new(0)] +=
                Usage { refresh: 1.0, gather: 1.0, reduce: 1.0, last_reduce: 1.0, ..Usage::default() };
        }
        Self { blocks, moments: Vec::new(), reaching: [0.0; Reach::COUNT] }
    }

    pub(super) fn add_scaled(&mut self, other: &Self, factor: f64) {
        for (ours, theirs) in self.blocks.iter_mut().zip(&other.blocks) {
            ours.add_scaled(theirs, factor);
        }
        self.moments.extend(other.moments.iter().map(|&(moment, price)| (moment, factor * price)));
        add_scaled(&mut self.reaching, other.reaching, factor);
    }
}

impl Constraint {
    /// The coefficients of its left side.
    pub(super) fn coefficients(&self, space: &Space<'_>, micro_batches: f64) -> Prices {
        let mut prices = Prices::zero(space);
        match self {
            Self::Overlap(pass, blocks) => add_overlap(space, *pass, blocks, micro_batches, &mut prices),
            Self::Peak(_) | Self::MeanPeak(_) | Self::PutOff | Self::Persistent => {
                prices.blocks.iter_mut().for_each(|usage| usage.persistent = 1.0);
            }
            Self::Alone(block, _) => prices.blocks[*block].persistent = 1.0,
            Self::Parameters => prices.blocks.iter_mut().for_each(|usage| usage.parameters = 1.0),
            Self::Traffic(fabric) => prices.blocks.iter_mut().for_each(|usage| usage.background_traffic[*fabric] = 1.0),
        }
        match self {
            Self::Peak(moment) => prices.moments.push((*moment, 1.0)),
            Self::MeanPeak(moments) => {
                let count = |block: BlockId| space.folded.blocks[block].count as f64;
                let layers: f64 = moments.iter().map(|&(block, _)| count(block)).sum();
                prices.moments.extend(moments.iter().map(|&(block, moment)| (moment, count(block) / layers)));
                prices.reaching[Reach::Neighbour as usize] = 1.0 / layers;
            }
            Self::Alone(_, moment) => {
                prices.moments.push((*moment, 1.0));
                prices.reaching[Reach::Saved as usize] = -1.0;
            }
            Self::PutOff => prices.reaching[Reach::PutOff as usize] = 1.0,
            _ => {}
        }
        prices
    }
}
