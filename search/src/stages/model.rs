//! A pipeline's shape as prices for the relaxation: once for a bound, and once for an estimate.
//!
//! The bound holds for pipelines that give equal layers equal layouts, and each chunk of a stage as many of them. The stages may
//! have any numbers but none. Without repeated layers it holds for all pipelines, and leaves the bubble out.

use shardwright_comm::Pricer;
use shardwright_fit::{ByPass, Estimate, Staging};
use shardwright_ir::{Collective, Schedule};
use shardwright_passes::stages::Shape;
use shardwright_space::{Space, Usage};

/// The share of a transformer's backward pass that is its weights' gradients. It is a half in the projections, and none in
/// attention or in the collectives.
const WEIGHT_GRADIENTS: f64 = 0.38;
/// How likely the head is to begin a chunk. It does where it takes as long as a chunk of layers.
const HEAD_BEGINS_A_CHUNK: f64 = 0.5;
/// The share of an interleaved pipeline's first and last stalls that hold all stages up. At 1, estimates of Llama 3.1 405B's
/// steps were 5 to 7% above the played timetables, since an exposed collective and a stall cannot both be on the critical path.
const ON_THE_CHAIN: f64 = 0.7;

pub(super) struct Model<'m> {
    pub(super) shape: Shape,
    /// The layers that have equals.
    repeated: usize,
    /// What the stages share out: those, or else all segments but the two at the ends.
    layers: usize,
    /// The bytes of the smallest message between two layers.
    message: Option<u64>,
    pricer: &'m Pricer<'m>,
}

/// A pipeline's step is `stretch` times the relaxation's seconds, and then its transfers, if its stages are even.
#[derive(Clone, Copy)]
pub(super) struct Formula {
    pub(super) staging: Staging,
    stretch: f64,
    transfers: f64,
}

impl Formula {
    pub(super) fn step(&self, relaxed: f64) -> f64 {
        relaxed * self.stretch + self.transfers
    }

    /// The relaxation's seconds at which the step takes so many.
    pub(super) fn relaxed(&self, step: f64) -> f64 {
        (step - self.transfers) / self.stretch
    }

    /// The least step, if the main streams alone take so many seconds.
    pub(super) fn least(&self, work: f64) -> f64 {
        self.step(work * (1.0 + self.staging.bubble.forward.min(self.staging.bubble.backward)))
    }
}

/// About the smallest bubble of any of these shapes with so many micro-batches, as a share of a stage's work.
pub(super) fn least_bubble(shapes: &[Shape], micro_batches: usize) -> f64 {
    let of_shape = |shape: &Shape| {
        let [p, v, m] = [shape.stages, shape.virtual_stages, micro_batches].map(|count| count as f64);
        // Under zero-bubble only the forward passes wait, which are a third of the work.
        let waiting = if shape.schedule == Some(Schedule::ZeroBubble) { 1.0 / 3.0 } else { 1.0 / v };
        (p / m - 1.0).max(0.0) + waiting * (p.min(m) - 1.0) / m
    };
    shapes.iter().map(of_shape).fold(f64::INFINITY, f64::min)
}

/// The share of its two neighbours that the innermost layer of so many has.
fn neighbours(layers: usize) -> f64 {
    (layers.clamp(1, 3) - 1) as f64 / 2.0
}

/// The least that the slowest of so many runs of blocks can take, to within a thousandth.
fn slowest_part(blocks: &[f64], parts: usize) -> f64 {
    let is_enough = |most: f64| {
        let mut begun = 1;
        let mut sum = 0.0;
        for &seconds in blocks {
            begun += usize::from(sum + seconds > most);
            sum = if sum + seconds > most { seconds } else { sum + seconds };
        }
        begun <= parts
    };
    let longest = blocks.iter().copied().fold(0.0, f64::max);
    let mut low = longest.max(blocks.iter().sum::<f64>() / parts as f64);
    let mut high = low + longest;
    while high > low * 1.001 {
        let middle = low.midpoint(high);
        if is_enough(middle) {
            high = middle;
        } else {
            low = middle;
        }
    }
    high
}

impl<'m> Model<'m> {
    pub(super) fn new(space: &'m Space<'m>, shape: Shape, segments: usize) -> Self {
        let repeated = space.folded.repeated_layers();
        let layers = if repeated > 0 { repeated } else { segments.saturating_sub(2) }.max(shape.stages);
        Self { shape, repeated, layers, message: space.least_bytes_between_layers(), pricer: &space.pricer }
    }

    /// The formula that holds for any cuts and layouts. In inference one stage works at a time.
    pub(super) fn plain(&self) -> Formula {
        let concurrent = self.shape.schedule.map_or(1, |_| self.shape.stages);
        Formula { staging: Staging::ONE_STAGE, stretch: 1.0 / concurrent as f64, transfers: 0.0 }
    }

    pub(super) fn for_a_bound(&self) -> Formula {
        let Some(schedule) = self.shape.schedule.filter(|_| self.repeated > 0) else { return self.plain() };
        let Shape { stages, virtual_stages, micro_batches, .. } = self.shape;
        let [p, v, m] = [stages, virtual_stages, micro_batches].map(|count| count as f64);
        // A stage starts once the first micro-batch has come through a chunk of each stage before it, and those end after it.
        // So with t for a chunk's seconds, step >= t(0) + ... + t(k - 1) + m v t(k) for every stage k. The split that meets all
        // of these gives early stages more layers, and has about half of the even split's bubble.
        let bubble = p / (m * v * (1.0 - (1.0 - 1.0 / (m * v)).powf(p))) - 1.0;
        let held_up = 1.0 + (p - 1.0) / (2.0 * v);
        let chunk_starts = self.chunk_starts();
        let mut staging = Staging {
            stages: p,
            in_flight: self.shape.in_flight(stages - 1),
            neighbours: neighbours(self.repeated / self.shape.chunks()),
            bubble: ByPass::both(bubble),
            chunk_starts,
            exposed_on_every: 1.0 - 1.0 / (m * v),
            exposed_on_one: 1.0 - 1.0 / v,
            exposed_at_the_ends: 0.0,
            holds_the_ends_alone: false,
            held_up: ByPass::both(held_up),
            hiding: ByPass { forward: 1.0 - chunk_starts, backward: 1.0 },
            puts_off: schedule == Schedule::ZeroBubble,
            from_micro_batches: None,
        };
        // Under these two, early stages also wait for the first gradient, and no split beats the even one.
        if matches!(schedule, Schedule::OneForwardOneBackward | Schedule::ZeroBubble) && micro_batches > stages {
            staging.bubble = ByPass::both((p - 1.0) / m);
            staging.exposed_on_every = 1.0 - p / m;
            staging.held_up = ByPass::both(p);
        }
        // The weights' gradients fill a part of the bubble, and are taken to last no longer than the inputs' do.
        if schedule == Schedule::ZeroBubble {
            staging.neighbours = 0.0;
            staging.bubble.backward = 0.0;
            staging.held_up = ByPass { forward: held_up, backward: 1.0 };
        }
        Formula { staging, transfers: self.transfers(1), ..self.plain() }
    }

    /// The stages have whole layers, as evenly as they can, and the first stage's micro-batches in flight.
    pub(super) fn for_an_estimate(&self) -> Formula {
        let Shape { stages, virtual_stages, micro_batches, schedule } = self.shape;
        let [p, v, m] = [stages, virtual_stages, micro_batches].map(|count| count as f64);
        let Some(schedule) = schedule else {
            // Each stage has an arena of its own.
            return Formula { staging: Staging { stages: p, in_flight: p, ..Staging::ONE_STAGE }, ..self.plain() };
        };
        let longest = |parts: usize| (self.layers.div_ceil(parts) * stages) as f64 / self.layers as f64;
        let longest_stage = longest(stages);
        let longest_chunk = longest(self.shape.chunks());
        // With fewer micro-batches than stages, a stage waits between its chunks as well.
        let between_chunks = (p / m - 1.0).max(0.0);
        let bubble = between_chunks + (p.min(m) - 1.0) / m * longest_chunk / longest_stage;
        let inner = 1.0 - self.chunk_starts();
        let mut staging = Staging {
            stages: p,
            in_flight: self.shape.in_flight(0) * v * longest_chunk,
            neighbours: neighbours(self.layers.div_ceil(self.shape.chunks())),
            bubble: ByPass::both(bubble),
            chunk_starts: self.chunk_starts(),
            exposed_on_every: 1.0,
            exposed_on_one: 1.0 - 1.0 / v,
            exposed_at_the_ends: if self.repeated > 0 { HEAD_BEGINS_A_CHUNK } else { 0.0 },
            holds_the_ends_alone: true,
            held_up: ByPass::both(if virtual_stages == 1 { p } else { 1.0 + ON_THE_CHAIN * (p - 1.0) }),
            hiding: ByPass::both(inner),
            puts_off: schedule == Schedule::ZeroBubble,
            from_micro_batches: None,
        };
        if schedule == Schedule::ZeroBubble {
            // They leave the chain of backward passes, and those of the other micro-batches fill what they can of the bubble.
            staging.bubble.backward -= WEIGHT_GRADIENTS * (p - 1.0 + p.min(m) - 1.0) / m;
            staging.held_up.backward = 1.0;
            staging.hiding.backward *= WEIGHT_GRADIENTS;
        }
        Formula { staging, transfers: self.transfers(stages - 1), ..self.plain() }
    }

    /// The step of an estimate, in which the slowest stage sets the pace.
    pub(super) fn step(&self, estimate: &Estimate) -> f64 {
        let Shape { stages, virtual_stages, schedule, .. } = self.shape;
        let formula = self.for_an_estimate();
        let slowest_over_mean = if schedule.is_none() {
            1.0
        } else if self.repeated == 0 {
            (self.layers.div_ceil(stages) * stages) as f64 / self.layers as f64
        } else {
            // The stage with the head has other chunks too, and the others wait for a chunk that is longer than theirs.
            let work: f64 = estimate.blocks.iter().sum();
            let longest = estimate.blocks.iter().copied().fold(0.0, f64::max);
            let beside_it = (work - longest) / self.repeated as f64 * (virtual_stages - 1) as f64;
            // An early stage with one more layer works on while the others wait in the bubble.
            let by_layers = slowest_part(&estimate.blocks, stages) / (1.0 + formula.staging.bubble.backward);
            (by_layers.max(longest + beside_it) * stages as f64 / work).max(1.0)
        };
        formula.step(estimate.seconds * slowest_over_mean)
    }

    /// An optimistic step with so many micro-batches, for a plan that has this usage with the shape's own number of them.
    ///
    /// Fewer lengthen the bubble, but gather and reduce less often. That they take more memory is left out.
    pub(super) fn optimistic_step(&self, usage: &Usage, micro_batches: usize) -> f64 {
        let other = Self { shape: Shape { micro_batches, ..self.shape }, ..*self };
        let formula = other.for_an_estimate();
        let Staging { bubble, chunk_starts, .. } = formula.staging;
        let work = usage.forward + usage.backward;
        let share = micro_batches as f64 / self.shape.micro_batches as f64;
        let traffic = share * (usage.gather + usage.regather + usage.reduce);
        let hidden = if self.pricer.cluster().is_cpu() { 0.0 } else { (1.0 - chunk_starts) * traffic.min(work) };
        formula.step(work + bubble.forward * usage.forward + bubble.backward * usage.backward + traffic - hidden)
    }

    /// The first chunk begins with what comes before the layers.
    fn chunk_starts(&self) -> f64 {
        (self.shape.chunks() - 1).min(self.repeated) as f64 / self.repeated.max(1) as f64
    }

    /// The average stage's seconds of receiving, if every link is like that from the first stage to this one.
    fn transfers(&self, stage: usize) -> f64 {
        let Some(bytes) = self.message else { return 0.0 };
        let messages = 2 * self.shape.micro_batches * (self.shape.chunks() - 1);
        self.pricer.between_stages(Collective::Permute, &[0, stage], bytes) * messages as f64 / self.shape.stages as f64
    }
}
