//! Where to cut, and what each stage recomputes, for one timetable.
//!
//! A stage recomputes as little as lets its micro-batches in flight fit. Given that, a local search moves segments from chunk to
//! chunk. It starts once from equal times, and once from equal memory.

use std::cmp::Ordering;
use std::ops::Range;

use shardwright_ir::Error;
use shardwright_passes::stages::{Segment, Shape, Task, Timetable, Timing, Work};

use super::costs::Costs;
use shardwright_fit::Budgets;

/// With more chunks than this, segments move only out of the worst stage, and only as far as the pipeline is deep.
const FEW_CHUNKS: usize = 8;
/// The most moves of one local search. Llama 3.1 405B in 16 stages takes about five.
const MOST_MOVES: usize = 64;
/// Equal layers' seconds differ by rounding, which must not look like a gain.
const ROUNDING: f64 = 1e-9;

/// Cuts are refined on the played timetable while the chunks, squared, times the micro-batches are at most this.
const MOST_WORK_TO_REFINE: usize = 1 << 14;

/// In inference the cuts change only the transfers. Even memory is worth this share of the step, as a regular plan is.
const INFERENCE_MARGIN: f64 = 5e-3;

/// For each chunk its first segment, and then the number of segments.
pub(super) type Bounds = Vec<usize>;

pub(super) struct Balancer<'b> {
    pub(super) costs: &'b Costs,
    pub(super) timetable: &'b Timetable,
    budgets: Budgets,
    /// For each stage, the bytes by which its program was seen to need more than its sums.
    pub(super) excess: Vec<u64>,
    /// For each stage, its slots as sets of chunks that share so many.
    pools: Vec<Vec<(Vec<usize>, u64)>>,
}

/// A way to cut, with what it comes to.
#[derive(Clone, Debug)]
pub(super) struct Balance {
    pub(super) bounds: Bounds,
    /// For each segment, the position of its mode among those measured.
    pub(super) modes: Vec<usize>,
    pub(super) stages: Vec<StageLoad>,
    score: Score,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct StageLoad {
    seconds: f64,
    /// Its peak, without the excess.
    pub(super) bytes: u64,
    /// The bytes by which it is over the two budgets.
    overflow: u64,
}

/// A chunk's timing of each kind of work.
struct Timings {
    forward: Timing,
    backward: Timing,
    weight_gradients: Timing,
    update: Timing,
}

/// Compared in the order of its fields.
#[derive(Clone, Copy, Debug)]
struct Score {
    worst_overflow: u64,
    overflow: u64,
    /// See [`rough_step`].
    seconds: f64,
    /// Seconds that differ by less than this share count as equal.
    margin: f64,
    /// In training, of the times; and in inference, of the memory.
    unevenness: f64,
}

impl Score {
    fn is_better_than(&self, other: &Self) -> bool {
        let compare =
            |a: f64, b: f64, margin: f64| if (a - b).abs() <= margin * b { Ordering::Equal } else { a.total_cmp(&b) };
        let overflows = (self.worst_overflow, self.overflow).cmp(&(other.worst_overflow, other.overflow));
        let seconds = compare(self.seconds, other.seconds, self.margin);
        overflows.then(seconds).then(compare(self.unevenness, other.unevenness, ROUNDING)).is_lt()
    }
}

impl Balance {
    pub(super) fn fits(&self) -> bool {
        self.score.overflow == 0
    }
}

/// The bounds after one chunk has given so many segments to another, and those between have shifted.
fn given(bounds: &[usize], giver: usize, taker: usize, count: usize) -> Bounds {
    let mut bounds = bounds.to_vec();
    for bound in &mut bounds[giver.min(taker) + 1..=giver.max(taker)] {
        *bound = if giver < taker { *bound - count } else { *bound + count };
    }
    bounds
}

fn seconds(segment: &Segment) -> f64 {
    segment.forward + segment.backward + segment.weight_gradients + segment.update
}

/// The step times the micro-batches, if one of them goes through every stage and the others wait for the slowest, as in Alpa.
///
/// Interleaved stages also wait where their chunks of one turn differ, though micro-batches in flight make up for some of that.
fn rough_step(shape: Shape, stages: &[StageLoad], chunks: &[f64]) -> f64 {
    let longest = |seconds: &[f64]| seconds.iter().copied().fold(0.0, f64::max);
    let slowest = stages.iter().map(|stage| stage.seconds).fold(0.0, f64::max);
    if shape.virtual_stages == 1 {
        return chunks.iter().sum::<f64>() + slowest * (shape.micro_batches - 1) as f64;
    }
    let in_lockstep: f64 = chunks.chunks(shape.stages).map(longest).sum();
    slowest.midpoint(in_lockstep) * shape.micro_batches as f64 + longest(chunks) * (shape.stages - 1) as f64
}

impl<'b> Balancer<'b> {
    pub(super) fn new(costs: &'b Costs, timetable: &'b Timetable, budgets: Budgets) -> Self {
        let pools_of = |stage: usize| {
            let mut pools: Vec<(Vec<usize>, u64)> = Vec::new();
            for mut users in timetable.slot_users(stage) {
                users.sort_unstable();
                match pools.iter_mut().find(|(known, _)| *known == users) {
                    Some((_, slots)) => *slots += 1,
                    None => pools.push((users, 1)),
                }
            }
            pools
        };
        let stages = timetable.shape.stages;
        Self { costs, timetable, budgets, excess: vec![0; stages], pools: (0..stages).map(pools_of).collect() }
    }

    /// The best that is found. There must be a segment for each chunk.
    pub(super) fn best(&self) -> Balance {
        let by_time = self.descend(self.evenly_by_time());
        if by_time.fits() {
            return by_time;
        }
        let equal_turns = self.shares(self.timetable.shape.virtual_stages);
        let by_memory = self.descend(self.evenly(&equal_turns, |segment| segment.persistent as f64));
        if by_memory.score.is_better_than(&by_time.score) { by_memory } else { by_time }
    }

    /// Moves single segments from chunk to chunk while the played timetable gets shorter. Even stages can still wait for
    /// each other's uneven chunks, and one more layer costs more on some stages than on others.
    pub(super) fn refine(&self, mut balance: Balance) -> Result<Balance, Error> {
        let shape = self.timetable.shape;
        if shape.schedule.is_none() || shape.chunks().pow(2) * shape.micro_batches > MOST_WORK_TO_REFINE {
            return Ok(balance);
        }
        let mut seconds = self.estimate(&balance)?;
        for _ in 0..MOST_MOVES {
            let before = seconds;
            let moves = (0..shape.chunks()).flat_map(|giver| (0..shape.chunks()).map(move |taker| (giver, taker)));
            for (giver, taker) in moves.filter(|&(giver, taker)| (1..=shape.stages).contains(&giver.abs_diff(taker))) {
                if balance.bounds[giver + 1] - balance.bounds[giver] == 1 {
                    continue;
                }
                let moved = self.weigh(given(&balance.bounds, giver, taker, 1));
                let estimate = if moved.fits() { self.estimate(&moved)? } else { f64::INFINITY };
                if estimate < seconds * (1.0 - ROUNDING) {
                    seconds = estimate;
                    balance = moved;
                }
            }
            if seconds == before {
                break;
            }
        }
        Ok(balance)
    }

    /// Whether stages of equal times fit, so that no smaller mode of recompute is needed.
    pub(super) fn fits_evenly(&self) -> bool {
        self.evenly_by_time().fits()
    }

    /// The best of a few ways to give the stages equal times.
    fn evenly_by_time(&self) -> Balance {
        let shape = self.timetable.shape;
        let mut times: Vec<f64> = self.costs.segments[0].iter().map(seconds).collect();
        times.sort_by(f64::total_cmp);
        let layers = times.iter().sum::<f64>() / times[times.len() / 2].max(f64::MIN_POSITIVE);
        let on_a_stage = ((layers / shape.stages as f64) as usize).clamp(shape.virtual_stages, self.costs.len());
        let mut best = self.evenly(&self.shares(shape.virtual_stages), seconds);
        for count in
            [on_a_stage, on_a_stage + 1].into_iter().filter(|count| !count.is_multiple_of(shape.virtual_stages))
        {
            let other = self.evenly(&self.shares(count), seconds);
            if other.score.is_better_than(&best.score) {
                best = other;
            }
        }
        best
    }

    /// For each chunk, the share of the work that ends with it, if a stage has so many layers. Where those do not divide, all
    /// chunks of some turns get one more, so that no stage waits for another's longer chunk.
    fn shares(&self, on_a_stage: usize) -> Vec<f64> {
        let shape = self.timetable.shape;
        let until = |turn: usize| (2 * turn * on_a_stage + shape.virtual_stages) / (2 * shape.virtual_stages);
        let mut layers_so_far = 0;
        let mut shares = Vec::new();
        for turn in (0..shape.chunks()).map(|chunk| chunk / shape.stages) {
            layers_so_far += until(turn + 1) - until(turn);
            shares.push(layers_so_far as f64 / (on_a_stage * shape.stages) as f64);
        }
        shares
    }

    /// Each cut is as near as it can be to its share of some measure.
    fn evenly(&self, shares: &[f64], measure: fn(&Segment) -> f64) -> Balance {
        let measure = |segment: usize| measure(&self.costs.segments[0][segment]);
        let segments = self.costs.len();
        let chunks = self.timetable.shape.chunks();
        let total: f64 = (0..segments).map(measure).sum();
        let mut bounds = vec![0];
        let mut before = 0.0;
        for segment in 0..segments {
            let chunks_to_begin = chunks - bounds.len();
            let is_due = before + measure(segment) / 2.0 >= total * shares[bounds.len() - 1];
            if segment > 0 && chunks_to_begin > 0 && (is_due || segments - segment == chunks_to_begin) {
                bounds.push(segment);
            }
            before += measure(segment);
        }
        bounds.push(segments);
        self.weigh(bounds)
    }

    fn descend(&self, mut best: Balance) -> Balance {
        for _ in 0..MOST_MOVES {
            let mut next: Option<Balance> = None;
            for bounds in self.neighbours(&best) {
                let neighbour = self.weigh(bounds);
                if neighbour.score.is_better_than(&next.as_ref().unwrap_or(&best).score) {
                    next = Some(neighbour);
                }
            }
            let Some(next) = next else { break };
            best = next;
        }
        best
    }

    /// The bounds in which one chunk has given 1, 2, 4 or more segments to another, and those between have shifted.
    fn neighbours(&self, balance: &Balance) -> Vec<Bounds> {
        let shape = self.timetable.shape;
        let by_load = |a: &usize, b: &usize| {
            let [a, b] = [a, b].map(|&stage| balance.stages[stage]);
            a.overflow.cmp(&b.overflow).then(a.seconds.total_cmp(&b.seconds))
        };
        let worst = (0..shape.stages).max_by(by_load);
        let are_few = shape.chunks() <= FEW_CHUNKS;
        let mut neighbours = Vec::new();
        for giver in (0..shape.chunks()).filter(|chunk| are_few || Some(chunk % shape.stages) == worst) {
            let length = balance.bounds[giver + 1] - balance.bounds[giver];
            let takers = (0..shape.chunks())
                .filter(|&taker| taker != giver && (are_few || taker.abs_diff(giver) < shape.stages));
            for taker in takers {
                for count in (0..).map(|power| 1 << power).take_while(|&count| count < length) {
                    neighbours.push(given(&balance.bounds, giver, taker, count));
                }
            }
        }
        neighbours
    }

    pub(super) fn weigh(&self, bounds: Bounds) -> Balance {
        let shape = self.timetable.shape;
        let mut modes = vec![0; self.costs.len()];
        let mut chunks = vec![0.0; shape.chunks()];
        let stages: Vec<StageLoad> =
            (0..shape.stages).map(|stage| self.load(stage, &bounds, &mut modes, &mut chunks)).collect();
        let trains = shape.schedule.is_some();
        let unevenness = |stage: &StageLoad| if trains { stage.seconds.powi(2) } else { (stage.bytes as f64).powi(2) };
        let of_the_chunks = if trains { chunks.iter().map(|seconds| seconds * seconds).sum() } else { 0.0 };
        let score = Score {
            worst_overflow: stages.iter().map(|stage| stage.overflow).max().unwrap_or(0),
            overflow: stages.iter().map(|stage| stage.overflow).fold(0, u64::saturating_add),
            seconds: rough_step(shape, &stages, &chunks),
            margin: if trains { ROUNDING } else { INFERENCE_MARGIN },
            unevenness: stages.iter().map(unevenness).sum::<f64>() + of_the_chunks,
        };
        Balance { bounds, modes, stages, score }
    }

    fn chunks_of(&self, stage: usize) -> impl Iterator<Item = usize> + Clone + use<> {
        (stage..self.timetable.shape.chunks()).step_by(self.timetable.shape.stages)
    }

    /// Sets the modes of a stage's segments and the seconds of its chunks, and adds it up.
    fn load(&self, stage: usize, bounds: &[usize], modes: &mut [usize], chunks: &mut [f64]) -> StageLoad {
        let stages = self.timetable.shape.stages;
        let segments_of = |chunk: usize| bounds[chunk]..bounds[chunk + 1];
        let own = || self.chunks_of(stage).flat_map(segments_of);
        let plain = &self.costs.segments[0];
        let parameters: u64 = own().map(|segment| plain[segment].parameters).sum();
        let fixed = own().map(|segment| plain[segment].persistent).sum::<u64>() + self.outboxes(stage, bounds);
        let mut working = own().map(|segment| plain[segment].working).max().unwrap_or(0);
        let saved_by = |chunk: usize| plain[segments_of(chunk)].iter().map(|segment| segment.saved).sum();
        let mut saved: Vec<u64> = self.chunks_of(stage).map(saved_by).collect();
        let mut raised = vec![0; saved.len()];
        let budget = self.budgets.memory.saturating_sub(self.excess[stage]);
        let bytes = loop {
            let of_pool = |(chunks, slots): &(Vec<usize>, u64)| {
                slots.saturating_mul(chunks.iter().map(|chunk| saved[chunk / stages]).max().unwrap_or(0))
            };
            let bytes = self.pools[stage].iter().map(of_pool).fold(fixed + working, u64::saturating_add);
            // A chunk's segments all go to the second mode before any goes to the third.
            let steps = |chunk: usize| segments_of(chunk).len() * (self.costs.modes.len() - 1);
            let can_save_less = self.chunks_of(stage).filter(|&chunk| raised[chunk / stages] < steps(chunk));
            let Some(chunk) = can_save_less.max_by_key(|chunk| saved[chunk / stages]).filter(|_| bytes > budget) else {
                break bytes;
            };
            let segment = bounds[chunk] + raised[chunk / stages] % segments_of(chunk).len();
            let [before, after] = [0, 1].map(|step| &self.costs.segments[modes[segment] + step][segment]);
            saved[chunk / stages] = saved[chunk / stages] + after.saved - before.saved;
            working = working.max(after.working);
            modes[segment] += 1;
            raised[chunk / stages] += 1;
        };
        let overflow = bytes.saturating_sub(budget).saturating_add(parameters.saturating_sub(self.budgets.parameters));
        let mut load = StageLoad { bytes, overflow, ..StageLoad::default() };
        for chunk in self.chunks_of(stage) {
            let first = self.first_segment(chunk, bounds, modes);
            let at_the_cuts = first.hidden_forward + first.hidden_backward + self.receiving(chunk, bounds);
            let seconds = self.sum(segments_of(chunk), modes, seconds) + at_the_cuts;
            load.seconds += seconds;
            chunks[chunk] = seconds;
        }
        load
    }

    fn outboxes(&self, stage: usize, bounds: &[usize]) -> u64 {
        let largest =
            |side: usize| self.chunks_of(stage).map(|chunk| self.costs.messages[bounds[chunk + side]].bytes).max();
        let [forward, backward] = self.timetable.depths[stage].map(|depth| depth as u64);
        forward * largest(1).unwrap_or(0) + backward * largest(0).unwrap_or(0)
    }

    fn first_segment(&self, chunk: usize, bounds: &[usize], modes: &[usize]) -> &Segment {
        &self.costs.segments[modes[bounds[chunk]]][bounds[chunk]]
    }

    fn receiving(&self, chunk: usize, bounds: &[usize]) -> f64 {
        let gradients = self.timetable.shape.schedule.map_or(0.0, |_| self.transfer_before(chunk + 1, bounds));
        self.transfer_before(chunk, bounds) + gradients
    }

    fn transfer_before(&self, chunk: usize, bounds: &[usize]) -> f64 {
        self.costs.messages[bounds[chunk]].seconds_before(chunk)
    }

    fn sum(&self, segments: Range<usize>, modes: &[usize], measure: impl Fn(&Segment) -> f64) -> f64 {
        segments.map(|segment| measure(&self.costs.segments[modes[segment]][segment])).sum()
    }

    /// The step, with the timetable played on the segments' sums.
    pub(super) fn estimate(&self, Balance { bounds, modes, .. }: &Balance) -> Result<f64, Error> {
        let shape = self.timetable.shape;
        let timings = |is_at_the_end: bool| -> Vec<Timings> {
            (0..shape.chunks()).map(|chunk| self.timings(chunk, bounds, modes, is_at_the_end)).collect()
        };
        let usual = timings(false);
        let at_the_ends = timings(true);
        let timing = |task: &Task| {
            let end = if task.work == Work::Forward { 0 } else { shape.micro_batches - 1 };
            let timings = if task.micro_batch == end { &at_the_ends[task.chunk] } else { &usual[task.chunk] };
            match task.work {
                Work::Forward => timings.forward,
                Work::Backward => timings.backward,
                Work::WeightGradients => timings.weight_gradients,
                Work::Update => timings.update,
            }
        };
        Ok(self.timetable.play(timing)?.seconds())
    }

    /// At the ends of a step are the first forward pass and the last backward pass.
    fn timings(&self, chunk: usize, bounds: &[usize], modes: &[usize], is_at_the_end: bool) -> Timings {
        let shape = self.timetable.shape;
        let share = 1.0 / shape.micro_batches as f64;
        let of_a_run = |all: f64, once: f64| share * (all - once) + if is_at_the_end { once } else { 0.0 };
        let sum =
            |chunk: usize, measure: fn(&Segment) -> f64| self.sum(bounds[chunk]..bounds[chunk + 1], modes, measure);
        let receiving = |bound: usize, seconds: f64| Timing {
            transfer: share * self.transfer_before(bound, bounds),
            ..Timing::of(seconds)
        };
        // The first segment's gathers come before the chunk's message, and its reductions after the chunk's own.
        let first = self.first_segment(chunk, bounds, modes);
        let first_gathers = of_a_run(first.exposed_forward, first.once.forward);
        let first_reductions = of_a_run(first.exposed_backward, first.once.weight_gradients);
        let gathers = of_a_run(first.hidden_forward, first.once.hidden_forward) + first_gathers;
        let reductions = of_a_run(first.hidden_backward, first.once.hidden_backward) + first_reductions;

        let forward = of_a_run(sum(chunk, |one| one.forward), sum(chunk, |one| one.once.forward)) - first_gathers;
        let backward = share * sum(chunk, |one| one.backward);
        let weight_gradients =
            of_a_run(sum(chunk, |one| one.weight_gradients), sum(chunk, |one| one.once.weight_gradients))
                - first_reductions;
        let backward = if shape.last_work() == Work::WeightGradients {
            receiving(chunk + 1, backward)
        } else {
            Timing { after_send: reductions, ..receiving(chunk + 1, backward + weight_gradients) }
        };
        Timings {
            forward: Timing { until_receive: gathers, ..receiving(chunk, forward) },
            backward,
            weight_gradients: Timing::of(weight_gradients + reductions),
            update: Timing::of(self.chunks_of(chunk % shape.stages).map(|own| sum(own, |one| one.update)).sum()),
        }
    }
}
