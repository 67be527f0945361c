//! The search over every setup that a framework can run.
//!
//! A layer's cost depends only on how the layer is split, and that bounds the step whatever the stages are. So the ways to split
//! a layer are taken in the order of their bounds, until none could beat the best setup.

use hashbrown::HashMap;
use shardwright_ir::{ContextComm, Recompute, Schedule};

use crate::cost::Blocks;
use crate::rules::{check, check_layer};
use crate::{Estimate, Pricer, Setup, StageMemory, split};

/// A simpler setup is preferred to one that is at most this share faster.
const SIMPLICITY_MARGIN: f64 = 5e-3;
/// Unless they are given, `tp` stays within so many ranks and one node, and `cp` leaves a rank so many tokens of a sequence.
const MOST_TENSOR_RANKS: usize = 16;
const FEWEST_TOKENS: usize = 1024;
/// Unless they are given, a micro-batch has at most so many tokens on a rank, and a stage at most so many chunks. The published
/// runs stay within both.
const MOST_TOKENS: usize = 1 << 17;
const MOST_VIRTUAL_STAGES: usize = 24;

/// What the user has fixed. The search chooses the rest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Choices {
    pub dp: Option<usize>,
    pub cp: Option<usize>,
    pub tp: Option<usize>,
    pub ep: Option<usize>,
    pub pp: Option<usize>,
    pub virtual_stages: Option<usize>,
    pub schedule: Option<Schedule>,
    pub micro_batch: Option<usize>,
    pub accumulation: Option<usize>,
    pub zero: Option<u8>,
    pub copies: Option<usize>,
    pub sequence_parallel: Option<bool>,
    pub cp_comm: Option<ContextComm>,
    /// Full recompute is then that of every layer.
    pub recompute: Option<Recompute>,
}

/// A setup with what it costs.
#[derive(Clone, Debug)]
pub struct Priced {
    pub setup: Setup,
    pub estimate: Estimate,
    pub stages: Vec<StageMemory>,
}

/// What a search comes to.
#[derive(Clone, Debug)]
pub enum Outcome {
    /// The setup to use, and the seconds of the fastest that fits.
    Found(Box<Priced>, f64),
    /// Some setups run, but none fits.
    NoFit,
    /// No setup runs. This is the rule that stopped those that came closest.
    Refused(&'static str),
}

impl Priced {
    pub fn new(pricer: &Pricer<'_>, setup: Setup) -> Self {
        Self { estimate: pricer.estimate(&setup), stages: pricer.memory(&setup), setup }
    }

    /// The position of the fullest stage.
    pub fn fullest(&self) -> usize {
        (0..self.stages.len()).rev().max_by_key(|&stage| self.stages[stage].peak()).unwrap_or(0)
    }

    pub fn peak(&self) -> u64 {
        self.stages[self.fullest()].peak()
    }
}

/// The fastest setup within a budget for each rank, or a simpler one that is nearly as fast.
pub fn search(pricer: &Pricer<'_>, choices: &Choices, budget: u64) -> Outcome {
    let mut space = Space::new(pricer, choices);
    let mut fastest = f64::INFINITY;
    let mut finalists: Vec<(f64, Setup)> = Vec::new();
    for split in space.layer_splits() {
        if split.bound > fastest * (1.0 + SIMPLICITY_MARGIN) {
            break;
        }
        for mut setup in space.completions(&split.setup) {
            let blocks = &split.blocks;
            let modes = space.modes();
            // Recompute only adds time, and is slow to settle.
            setup.recompute = if modes.len() > 1 { Recompute::None } else { modes[0] };
            if pricer.step(&setup, blocks).seconds() > fastest * (1.0 + SIMPLICITY_MARGIN) {
                continue;
            }
            for &mode in modes {
                setup.recompute = mode;
                let Some(setup) = space.fitted(setup.clone(), blocks, budget) else { continue };
                let seconds = pricer.step(&setup, blocks).seconds();
                fastest = fastest.min(seconds);
                finalists.retain(|finalist| finalist.0 <= fastest * (1.0 + SIMPLICITY_MARGIN));
                finalists.push((seconds, setup));
                if mode == Recompute::None {
                    break;
                }
            }
        }
    }
    finalists.retain(|finalist| finalist.0 <= fastest * (1.0 + SIMPLICITY_MARGIN));
    let priced = finalists.into_iter().map(|(_, setup)| Priced::new(pricer, setup));
    match priced.min_by_key(|priced| (complexity(&priced.setup), priced.peak())) {
        Some(simplest) => Outcome::Found(Box::new(simplest), fastest),
        None if space.has_any => Outcome::NoFit,
        None => Outcome::Refused(space.objection),
    }
}

/// The setup with the lowest peak, if any runs.
pub fn smallest(pricer: &Pricer<'_>, choices: &Choices) -> Option<Priced> {
    let mut space = Space::new(pricer, choices);
    let mut least: Option<(u64, Setup)> = None;
    for LayerSplit { setup, blocks, .. } in space.layer_splits() {
        // Virtual stages put more in flight, but may deal the layers out more evenly.
        for mut setup in space.completions(&setup) {
            // A stage with one layer and one micro-batch gains nothing by recompute, and holds the layer's input twice.
            for &mode in space.modes() {
                setup.recompute = mode;
                let peak = space.peak(&setup, &blocks);
                if least.as_ref().is_none_or(|least| peak < least.0) {
                    least = Some((peak, setup.clone()));
                }
            }
        }
    }
    least.map(|(_, setup)| Priced::new(pricer, setup))
}

/// How many features a setup turns on.
fn complexity(setup: &Setup) -> usize {
    let degrees = [setup.cp, setup.tp, setup.ep, setup.expert_tp, setup.pp, setup.virtual_stages()];
    degrees.iter().filter(|&&degree| degree > 1).count() + usize::from(setup.recompute != Recompute::None)
}

/// One way to split a layer, with its micro-batch. Its `dp` and its stages are not yet chosen.
struct LayerSplit {
    setup: Setup,
    blocks: Blocks,
    bound: f64,
}

struct Space<'s> {
    pricer: &'s Pricer<'s>,
    choices: &'s Choices,
    /// For each number of stages and of virtual stages, the layers of the chunks.
    splits: HashMap<[usize; 2], Vec<usize>>,
    /// Whether any setup has met all rules.
    has_any: bool,
    /// The first rule that was broken, of the kind that is checked last.
    objection: &'static str,
    depth_of_objection: usize,
}

fn divisors(number: usize) -> Vec<usize> {
    let small = (1..=number.isqrt()).filter(|&divisor| number.is_multiple_of(divisor));
    let mut all: Vec<usize> = small.flat_map(|divisor| [divisor, number / divisor]).collect();
    all.sort_unstable();
    all.dedup();
    all
}

/// The value that is given, or else all that could be.
fn given_or<T: Copy>(given: Option<T>, all: impl IntoIterator<Item = T>) -> Vec<T> {
    given.map_or_else(|| all.into_iter().collect(), |given| vec![given])
}

impl<'s> Space<'s> {
    fn new(pricer: &'s Pricer<'s>, choices: &'s Choices) -> Self {
        let objection = "dp x cp x tp x pp must be the number of GPUs";
        Self { pricer, choices, splits: HashMap::new(), has_any: false, objection, depth_of_objection: 0 }
    }

    fn modes(&self) -> &'s [Recompute] {
        self.choices.recompute.as_ref().map_or(Recompute::ALL, std::slice::from_ref)
    }

    fn object(&mut self, depth: usize, rule: &'static str) {
        if depth > self.depth_of_objection {
            self.objection = rule;
            self.depth_of_objection = depth;
        }
    }

    /// Each `[tp, cp]` that leaves a whole number of replicas and stages.
    fn group_sizes(&self) -> Vec<[usize; 2]> {
        let job = self.pricer.job;
        let Choices { dp, cp, tp, pp, .. } = *self.choices;
        let ranks = job.cluster.devices();
        let mut all = Vec::new();
        for tp in given_or(tp, divisors(ranks)).into_iter().filter(|&tp| ranks.is_multiple_of(tp)) {
            for cp in given_or(cp, divisors(ranks / tp)).into_iter().filter(|&cp| (ranks / tp).is_multiple_of(cp)) {
                let rest = ranks / tp / cp;
                let given = dp.unwrap_or(1).saturating_mul(pp.unwrap_or(1));
                if rest.is_multiple_of(given) && (dp.is_none() || pp.is_none() || rest == given) {
                    all.push([tp, cp]);
                }
            }
        }
        let node = job.cluster.devices_per_node();
        let is_usual = |&[size_of_tp, size_of_cp]: &[usize; 2]| {
            (tp.is_some() || (size_of_tp <= MOST_TENSOR_RANKS && node.is_multiple_of(size_of_tp)))
                && (cp.is_some() || size_of_cp == 1 || job.seq / size_of_cp >= FEWEST_TOKENS)
        };
        if all.iter().any(is_usual) {
            all.retain(is_usual);
        }
        all
    }

    /// In the order of their bounds.
    fn layer_splits(&mut self) -> Vec<LayerSplit> {
        let Pricer { engine, job, .. } = *self.pricer;
        let choices = self.choices;
        let offers = engine.offers();
        let experts = job.model.experts().map_or(1, |mixture| mixture.experts);
        let mut setups = Vec::new();
        for [tp, cp] in self.group_sizes() {
            let is_small = |&sequences: &usize| sequences == 1 || sequences * (job.seq / cp) <= MOST_TOKENS;
            let micro_batches =
                divisors(job.batch).into_iter().filter(|size| choices.accumulation.is_some() || is_small(size));
            let sequence_parallel =
                if tp > 1 { given_or(choices.sequence_parallel, [true, false]) } else { vec![false] };
            let cp_comms =
                given_or(choices.cp_comm, offers.cp_comms.iter().copied().take(if cp > 1 { usize::MAX } else { 1 }));
            let expert_tps = if offers.splits_experts && experts > 1 && tp > 1 { vec![1, tp] } else { vec![1] };
            let mut of_group = vec![Setup {
                dp: 1,
                cp,
                tp,
                ep: 1,
                expert_tp: 1,
                pp: 1,
                chunks: vec![job.model.layers.len()],
                schedule: Schedule::default(),
                micro_batch: 1,
                zero: 0,
                copies: 1,
                sequence_parallel: false,
                cp_comm: ContextComm::Ring,
                recompute: Recompute::None,
                recomputed_layers: 0,
            }];
            vary(&mut of_group, &given_or(choices.micro_batch, micro_batches), |setup| &mut setup.micro_batch);
            vary(&mut of_group, &sequence_parallel, |setup| &mut setup.sequence_parallel);
            vary(&mut of_group, &cp_comms, |setup| &mut setup.cp_comm);
            let eps = divisors(experts).into_iter().filter(|&ep| job.cluster.devices().is_multiple_of(ep));
            vary(&mut of_group, &given_or(choices.ep, eps), |setup| &mut setup.ep);
            vary(&mut of_group, &expert_tps, |setup| &mut setup.expert_tp);
            setups.extend(of_group);
        }
        let mut splits = Vec::new();
        for setup in setups {
            if let Err(rule) = check_layer(engine, job, &setup) {
                self.object(1, rule);
                continue;
            }
            let blocks = self.pricer.blocks(&setup);
            splits.push(LayerSplit { bound: self.pricer.least_seconds(&setup, &blocks), blocks, setup });
        }
        splits.sort_by(|a, b| a.bound.total_cmp(&b.bound));
        splits
    }

    /// Every setup that splits a layer in one way, with full recompute ready to apply to all layers.
    fn completions(&mut self, layer: &Setup) -> Vec<Setup> {
        let Pricer { engine, job, .. } = *self.pricer;
        let choices = self.choices;
        let layers = job.model.layers.len();
        let rest = job.cluster.devices() / (layer.tp * layer.cp);
        let mut setups = Vec::new();
        for pp in given_or(choices.pp, divisors(rest)) {
            let dp = rest / pp;
            if choices.dp.is_some_and(|given| given != dp) {
                continue;
            }
            let Some(replicas) = dp.checked_mul(layer.micro_batch).filter(|&size| job.batch.is_multiple_of(size))
            else {
                self.object(2, "dp x the micro-batch must divide the batch");
                continue;
            };
            if choices.accumulation.is_some_and(|count| count != job.batch / replicas) {
                self.object(2, "dp x the micro-batch x --accumulate must be the batch");
                continue;
            }
            let most = ((layers + 2) / pp).clamp(1, MOST_VIRTUAL_STAGES);
            for (virtual_stages, schedule) in self.schedules(pp, most) {
                if pp.saturating_mul(virtual_stages) > layers + 2 {
                    self.object(3, "there are too few layers for so many stages and virtual stages");
                    continue;
                }
                let chunks =
                    self.splits.entry([pp, virtual_stages]).or_insert_with(|| split::chunks(job, pp, virtual_stages));
                let recomputed_layers = chunks.iter().copied().max().unwrap_or(0);
                let staged = Setup { dp, pp, chunks: chunks.clone(), schedule, recomputed_layers, ..layer.clone() };
                setups.extend(self.shardings(&staged));
            }
        }
        setups.retain(|setup| check(engine, job, setup).map_err(|rule| self.object(4, rule)).is_ok());
        self.has_any |= !setups.is_empty();
        setups
    }

    /// Each number of virtual stages, with its schedule.
    fn schedules(&self, stages: usize, most: usize) -> Vec<(usize, Schedule)> {
        let Choices { virtual_stages, schedule, .. } = *self.choices;
        if stages == 1 {
            return vec![(1, Schedule::default())];
        }
        let counts = match schedule {
            Some(Schedule::Interleaved) => 2..=most.max(2),
            Some(_) => 1..=1,
            None => 1..=most,
        };
        let usual = |count: usize| if count > 1 { Schedule::Interleaved } else { Schedule::default() };
        given_or(virtual_stages, counts).into_iter().map(|count| (count, schedule.unwrap_or(usual(count)))).collect()
    }

    /// The setup at each ZeRO stage, with the state sharded over all replicas or over those of one node.
    fn shardings(&self, setup: &Setup) -> Vec<Setup> {
        let offers = self.pricer.engine.offers();
        let nodes = setup.stage_ranks().div_ceil(self.pricer.job.cluster.devices_per_node());
        let mut setups = Vec::new();
        for zero in given_or(self.choices.zero, offers.zero_stages.iter().copied()) {
            let copies = match self.choices.copies {
                _ if !offers.shards_in_groups => vec![1],
                _ if zero == 0 => vec![setup.dp],
                Some(copies) => vec![copies],
                None if nodes > 1 && nodes < setup.dp && setup.dp.is_multiple_of(nodes) => vec![1, nodes],
                None => vec![1],
            };
            setups.extend(copies.into_iter().map(|copies| Setup { zero, copies, ..setup.clone() }));
        }
        setups
    }

    fn peak(&self, setup: &Setup, blocks: &Blocks) -> u64 {
        self.pricer.stage_memories(setup, blocks).iter().map(StageMemory::peak).max().unwrap_or(0)
    }

    /// The setup if it fits, with as few layers under full recompute as will do.
    fn fitted(&self, mut setup: Setup, blocks: &Blocks, budget: u64) -> Option<Setup> {
        if self.peak(&setup, blocks) > budget {
            return None;
        }
        let may_choose = self.choices.recompute.is_none() && self.pricer.engine.offers().recomputes_some_layers;
        let mut too_few = if setup.recompute == Recompute::Full && may_choose { 0 } else { setup.recomputed_layers };
        let mut enough = setup.recomputed_layers;
        while too_few + 1 < enough {
            setup.recomputed_layers = too_few.midpoint(enough);
            *(if self.peak(&setup, blocks) <= budget { &mut enough } else { &mut too_few }) = setup.recomputed_layers;
        }
        setup.recomputed_layers = if setup.recompute == Recompute::Full { enough } else { 0 };
        Some(setup)
    }
}

/// Replaces each setup by one for each value of a setting.
fn vary<T: Copy>(setups: &mut Vec<Setup>, values: &[T], setting: impl Fn(&mut Setup) -> &mut T) {
    let with = |setup: &Setup, &value: &T| {
        let mut varied = setup.clone();
        *setting(&mut varied) = value;
        varied
    };
    *setups = setups.iter().flat_map(|setup| values.iter().map(|value| with(setup, value))).collect();
}
