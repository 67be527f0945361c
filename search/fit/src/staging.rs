//! What a pipeline makes of the sums of one stage that has all the layers.
//!
//! Its stages together take those sums, and more. They wait in the bubble, they hold several micro-batches, and no layer hides
//! the collectives of the one that begins a chunk. Each of those is a price on the same sums.

use std::ops::Range;

use shardwright_space::{BlockId, Moment, Reach, Slots, Space, Usage};

use super::constraints::{Constraint, Load, Prices};
use super::overlap::Pass;

/// A number for each direction of a training step.
#[derive(Clone, Copy, Debug)]
pub struct ByPass {
    /// That of the forward pass.
    pub forward: f64,
    /// That of the backward pass.
    pub backward: f64,
}

/// A pipeline, as the factors on one stage's sums. Seconds and bytes are then those of all its stages together.
#[derive(Clone, Copy, Debug)]
pub struct Staging {
    /// How many stages have a layer's working memory.
    pub stages: f64,
    /// How many times the saved bytes count. In training, those are the micro-batches that a stage holds.
    pub in_flight: f64,
    /// How much of its two neighbours' buffers a layer has beside it. In a chunk of two layers that is a half.
    pub neighbours: f64,
    /// The time for which the stages wait, as a share of each pass.
    pub bubble: ByPass,
    /// The share of the repeated layers that begin a chunk.
    pub chunk_starts: f64,
    /// The share of those layers' collectives that lengthens the step: of the ones on every micro-batch, and of the ones on
    /// the first or the last alone. The others run while their stage would wait anyway.
    pub exposed_on_every: f64,
    /// See [`exposed_on_every`](Self::exposed_on_every).
    pub exposed_on_one: f64,
    /// The share that does of the collectives on every micro-batch of any other block, such as the head.
    pub exposed_at_the_ends: f64,
    /// Whether a block that is no repeated layer must fit one stage's share of the budget. It might be cut in two.
    pub holds_the_ends_alone: bool,
    /// How many stages wait when a layer stalls in the first micro-batch's forward pass, or in the last one's backward pass.
    pub held_up: ByPass,
    /// The share of a repeated layer's pass that can hide collectives.
    pub hiding: ByPass,
    /// Whether the weights' gradients are put off, so that a stage keeps what they are computed from.
    pub puts_off: bool,
    /// Set if it bounds the steps with this many micro-batches or more, which are more than the space has. Activations then
    /// count as nothing.
    pub from_micro_batches: Option<usize>,
}

/// How often the bytes that are alive at a moment count, and how often those of each [`Reach`] count beside them.
struct Copies {
    live: f64,
    reaching: [f64; Reach::COUNT],
}

impl ByPass {
    /// The same number for both.
    pub const fn both(number: f64) -> Self {
        Self { forward: number, backward: number }
    }
}

impl Staging {
    /// It changes nothing. No pipeline's stages take less in all, since each holds a micro-batch and hides no more than this.
    pub const ONE_STAGE: Self = Self {
        stages: 1.0,
        in_flight: 1.0,
        neighbours: 0.0,
        bubble: ByPass::both(0.0),
        chunk_starts: 0.0,
        exposed_on_every: 0.0,
        exposed_on_one: 0.0,
        exposed_at_the_ends: 0.0,
        holds_the_ends_alone: false,
        held_up: ByPass::both(1.0),
        hiding: ByPass::both(1.0),
        puts_off: false,
        from_micro_batches: None,
    };

    pub(super) fn micro_batches(&self, space: &Space<'_>) -> f64 {
        self.from_micro_batches.map_or(space.micro_batches(), |count| count as f64)
    }

    /// Whether a constraint of another relaxation is one of this too, whatever the mesh and the branch.
    pub(super) fn holds_anywhere(&self, constraint: &Constraint) -> bool {
        match constraint {
            Constraint::Persistent | Constraint::Parameters => true,
            Constraint::Peak(_) => self.from_micro_batches.is_none(),
            Constraint::MeanPeak(_) => self.from_micro_batches.is_none() && self.stages == 1.0,
            Constraint::Overlap(..) | Constraint::Alone(..) | Constraint::PutOff | Constraint::Traffic(_) => false,
        }
    }

    /// A weight's collective on every micro-batch takes as long however small that is.
    fn repeat_collectives(&self, space: &Space<'_>, prices: &mut Prices) {
        let times = self.micro_batches(space) / space.micro_batches();
        for usage in &mut prices.blocks {
            usage.gather *= times;
            usage.regather *= times;
            usage.reduce *= times;
        }
    }

    /// The seconds that nothing can hide.
    pub(super) fn serial_seconds(&self, space: &Space<'_>) -> Prices {
        let mut prices = Prices::of_serial_seconds(space);
        self.repeat_collectives(space, &mut prices);
        let exposed = |every: f64, one: f64| Usage {
            gather: every,
            regather: every,
            reduce: every,
            refresh: one,
            last_reduce: one,
            ..Usage::default()
        };
        for (block, usage) in prices.blocks.iter_mut_enumerated() {
            usage.forward += self.bubble.forward;
            usage.backward += self.bubble.backward;
            // The first block's collectives are exposed in full already.
            if self.stages == 1.0 || !space.overlaps() || block == BlockId::new(0) {
                continue;
            }
            *usage += if space.folded.blocks[block].is_repeated {
                exposed(self.chunk_starts * self.exposed_on_every, self.chunk_starts * self.exposed_on_one)
            } else {
                exposed(self.exposed_at_the_ends, 0.0)
            };
        }
        prices
    }

    /// The coefficients of a constraint's left side.
    pub(super) fn coefficients(&self, space: &Space<'_>, constraint: &Constraint) -> Prices {
        let mut prices = constraint.coefficients(space, self.micro_batches(space));
        self.repeat_collectives(space, &mut prices);
        if let Constraint::Peak(moment) = constraint {
            let copies = self.copies(space, *moment);
            prices.moments = vec![(*moment, copies.live)];
            prices.reaching = copies.reaching;
        }
        if let Constraint::Alone(..) = constraint {
            let mut of_all_stages = Prices::zero(space);
            of_all_stages.add_scaled(&prices, self.stages);
            return of_all_stages;
        }
        prices.reaching[Reach::PutOff as usize] *= self.in_flight;
        let Constraint::Overlap(pass, _) = constraint else { return prices };
        let weight = self.weight_of_a_stall(space, *pass);
        for (block, usage) in prices.blocks.iter_mut_enumerated() {
            let mut scaled = Usage::default();
            scaled.add_scaled(&self.within_chunks(space, block, *usage), weight);
            *usage = scaled;
        }
        prices
    }

    /// What is left of a block's work and of its collectives, where they can run beside each other.
    fn within_chunks(&self, space: &Space<'_>, block: BlockId, usage: Usage) -> Usage {
        if self.chunk_starts == 0.0 || !space.folded.blocks[block].is_repeated {
            return usage;
        }
        let inner = 1.0 - self.chunk_starts;
        Usage {
            forward: self.hiding.forward * usage.forward,
            backward: self.hiding.backward * usage.backward,
            refresh: inner * usage.refresh,
            gather: inner * usage.gather,
            regather: inner * usage.regather,
            reduce: inner * usage.reduce,
            last_reduce: inner * usage.last_reduce,
            ..usage
        }
    }

    /// The weights of a pass's micro-batches add up to no more than the price of its seconds. Otherwise slower work would pay.
    fn weight_of_a_stall(&self, space: &Space<'_>, pass: Pass) -> f64 {
        let micro_batches = self.micro_batches(space);
        let (bubble, held_up) = match pass {
            Pass::FirstForward | Pass::LaterForward => (self.bubble.forward, self.held_up.forward),
            Pass::LastBackward | Pass::EarlierBackward => (self.bubble.backward, self.held_up.backward),
            Pass::Update => return 1.0,
        };
        let all = micro_batches * (1.0 + bubble);
        let of_the_one = held_up.min(all);
        if matches!(pass, Pass::FirstForward | Pass::LastBackward) {
            of_the_one
        } else {
            ((all - of_the_one) / (micro_batches - 1.0)).min(1.0)
        }
    }

    /// The slots of the repeated layers, if there are several stages.
    fn layers<'s>(&self, space: &'s Space<'_>) -> impl Iterator<Item = (BlockId, &'s Slots)> {
        let is_staged = self.stages > 1.0;
        space
            .timeline
            .slots
            .iter_enumerated()
            .filter(move |(block, _)| is_staged && space.folded.blocks[*block].is_repeated)
    }

    fn copies(&self, space: &Space<'_>, moment: Moment) -> Copies {
        // Beside repeated layers, only one stage has the other blocks.
        let live = if self.layers(space).next().is_some() { 1.0 } else { self.in_flight };
        let mut copies = Copies { live, reaching: [0.0; Reach::COUNT] };
        let runs_then = |(_, slots): &(BlockId, &Slots)| slots.all().iter().any(|slot| slot.contains(&moment));
        let Some((block, slots)) = self.layers(space).find(runs_then) else { return copies };
        // A folded layer's moments have no other folded layer's buffers, and of the saved bytes only the first layer's.
        let is_folded = space.folded.blocks[block].is_folded;
        let one_layer = 1.0 / space.folded.repeated_layers() as f64;
        let saved_that_is_live = if is_folded { 2.0 * one_layer } else { 1.0 };
        copies.live = self.stages.min(self.in_flight / saved_that_is_live);
        copies.reaching[Reach::Saved as usize] = (self.in_flight - copies.live * saved_that_is_live).max(0.0);
        if is_folded && slots.backward.contains(&moment) {
            copies.reaching[Reach::Neighbour as usize] = copies.live * self.neighbours * one_layer;
        }
        copies
    }

    /// The constraints on the arena that a load comes nearest to breaking.
    pub(super) fn on_activations(&self, space: &Space<'_>, load: &Load) -> Vec<Constraint> {
        if self.from_micro_batches.is_some() {
            return Vec::new();
        }
        let mut constraints = vec![Constraint::Peak(load.fullest_moment())];
        constraints.extend(self.fullest_in_the_layers(space, load).map(Constraint::Peak));
        if let Some((last_layer, _)) = self.layers(space).last().filter(|_| self.holds_the_ends_alone) {
            let later = space.timeline.slots.iter_enumerated().skip(last_layer.index() + 1);
            for (block, slots) in later.filter(|(block, _)| space.blocks[*block].stacked.is_none()) {
                let moments = [&slots.forward, &slots.backward].into_iter().filter_map(|slot| load.fullest_of(slot));
                constraints.extend(moments.map(|moment| Constraint::Alone(block, moment)));
            }
        }
        constraints.extend(self.puts_off.then_some(Constraint::PutOff));
        constraints.extend(if self.stages == 1.0 { load.mean_peak(space) } else { None });
        constraints
    }

    /// The repeated layers' moment at which the stages hold the most, if there are several stages.
    fn fullest_in_the_layers(&self, space: &Space<'_>, load: &Load) -> Option<Moment> {
        let fullest_of = |slot: Range<Moment>| {
            let moment = load.fullest_of(&slot)?;
            let copies = self.copies(space, moment);
            Some((copies.live * load.live[moment] + load.cost_of_reaching(copies.reaching), moment))
        };
        let of_the_layers = self.layers(space).flat_map(|(_, slots)| slots.all()).filter_map(fullest_of);
        of_the_layers.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, moment)| moment)
    }
}
