//! The fastest pipeline of one mesh, number of stages and number of micro-batches: its layouts, its schedule and its cuts.

use std::sync::Arc;

use shardwright_ir::{Error, Pipelining, Plan, Schedule};
use shardwright_passes::Program;
use shardwright_passes::stages::{Shape, Timetable};
use shardwright_space::Chain;

use super::StageSettings;
use super::balance::{Balance, Balancer, Bounds};
use super::costs::Costs;
use super::cuts::possible_cuts;
use super::forecast::{ESTIMATES_ERROR, Forecast, Forecaster};
use super::model::least_bubble;
use crate::jobs::Job;
use crate::spaces::Begun;
use crate::{Found, Search};
use shardwright_fit::{Budgets, Fit, Work};

/// The numbers of chunks on a stage that are tried. NVIDIA's published runs have up to 12.
const VIRTUAL_STAGES: [usize; 7] = [2, 3, 4, 6, 8, 12, 16];
/// So many choices of layouts are measured, or fewer in a large graph once a pipeline has been found. Those with equal estimates
/// were seen to differ by 7%, in what they do with the embedding and the head.
const MOST_MEASURED: usize = 4;
/// The nodes of all of them, which makes two for Llama 3.1 405B.
const NODES_TO_MEASURE: usize = 6000;
/// A shape is balanced if it is estimated within this share of the best. With few layers to a chunk and a large head, estimates
/// were seen to be a fifth too high.
const WORTH_BALANCING: f64 = 0.25;
/// A proposal within this share of the best is refined on the played timetable. With a large head, the program of one was seen
/// to take 8% less than it was first estimated to.
const GAIN_OF_REFINING: f64 = 0.1;
/// So many proposals of one schedule are lowered, from the best estimate on. The estimates of a schedule err alike.
const MOST_LOWERED: usize = 2;
/// How often a pipeline is balanced again, with room for what its program needed beyond its sums.
const MOST_RETRIES: usize = 4;
/// Every way to cut is lowered if there are at most so many, and the graph has at most so many nodes.
const FEW_WAYS: usize = 64;
const FEW_NODES: usize = 64;

pub(super) struct Placer<'p, 'a> {
    pub(super) search: &'p Search<'a>,
    pub(super) job: Job,
    pub(super) stages: usize,
    pub(super) settings: &'p StageSettings,
    /// The budgets of one rank.
    pub(super) budgets: Budgets,
}

pub(super) struct TrialForecast {
    pub(super) forecast: Forecast,
    /// The work of one rank.
    pub(super) work: Work,
    /// For its own number of micro-batches and then for each smaller one, if kernels were as efficient in all.
    pub(super) optimistic_steps: Vec<f64>,
}

/// A timetable, by its position, with its best cuts.
struct Proposal {
    timetable: usize,
    balance: Balance,
    estimate: f64,
}

impl<'a> Placer<'_, 'a> {
    fn cuts(&self) -> Vec<usize> {
        let wanted = self.stages.saturating_mul(self.settings.virtual_stages.unwrap_or(1)) - 1;
        self.settings.cuts.clone().unwrap_or_else(|| possible_cuts(self.search.graph, wanted))
    }

    /// The shapes of the timetables that are tried, the plainest first. Fails if the graph has too few cuts for any.
    fn shapes(&self, segments: usize) -> Result<Vec<Shape>, Error> {
        let micro_batches = self.search.micro_batches();
        let shape = |schedule, virtual_stages| Shape {
            stages: self.stages,
            virtual_stages,
            micro_batches: micro_batches.unwrap_or(1),
            schedule,
        };
        let StageSettings { schedule, virtual_stages, .. } = *self.settings;
        let mut shapes = Vec::new();
        if micro_batches.is_none() {
            shapes.push(shape(None, 1));
        } else if let Some(count) = virtual_stages.filter(|&count| count > 1 || schedule.is_some()) {
            shapes.push(shape(schedule.or(Some(Schedule::Interleaved)), count));
        } else {
            // GPipe has 1F1B's bubble and needs more memory, so it is tried only if asked for.
            let usual = [Schedule::OneForwardOneBackward, Schedule::ZeroBubble, Schedule::Interleaved];
            for schedule in schedule.map_or(usual.to_vec(), |schedule| vec![schedule]) {
                let counts = match schedule {
                    Schedule::Interleaved if virtual_stages.is_some() => &[][..],
                    Schedule::Interleaved => &VIRTUAL_STAGES[..],
                    _ => &[1],
                };
                shapes.extend(counts.iter().map(|&count| shape(Some(schedule), count)));
            }
        }
        let fewest = shapes.iter().map(|shape| shape.stages.saturating_mul(shape.virtual_stages)).min().unwrap_or(0);
        if fewest > segments {
            let (what, help) = if fewest == self.stages {
                (
                    format!("{fewest} stages"),
                    format!("use at most {segments} stages, in a number that divides the ranks"),
                )
            } else {
                let what = format!("{fewest} chunks for {} interleaved stages", self.stages);
                (what, "use fewer stages or virtual stages, or --schedule 1f1b".to_owned())
            };
            let cause = format!("the model cannot be cut into {what}: it has {segments} parts, counting its layers");
            return Err(Error::new(cause).with_help(help));
        }
        shapes.retain(|shape| shape.chunks() <= segments);
        Ok(shapes)
    }

    /// The whole graph on one stage's mesh, with the memory of all the stages.
    fn fit(&self, begun: Option<Begun<'a>>) -> Result<Fit<'a>, Error> {
        let together = |bytes: u64| bytes.saturating_mul(self.stages as u64);
        let budgets = Budgets { memory: together(self.budgets.memory), parameters: together(self.budgets.parameters) };
        self.search.open(&self.job, begun, budgets, None)
    }

    /// No pipeline on so many ranks takes less, whatever its stages.
    pub(super) fn rough_bound(&self) -> f64 {
        self.search.rough_bound(&self.job.candidate.mesh) / self.stages as f64
    }

    /// Its [forecast](Forecaster::forecast), and its optimistic steps for some numbers of micro-batches. `known` is the work of
    /// one rank, or less.
    pub(super) fn forecast(
        &self,
        best: Forecast,
        known: Option<Work>,
        counts: &[usize],
    ) -> Result<TrialForecast, Error> {
        let segments = self.cuts().len() + 1;
        let shapes = self.shapes(segments)?;
        let by_work_alone = |work: Work| TrialForecast {
            forecast: Forecast { bound: work.seconds, work: work.seconds, ..Forecast::of(f64::INFINITY) },
            work,
            optimistic_steps: counts.iter().map(|&count| work.seconds * (1.0 + least_bubble(&shapes, count))).collect(),
        };
        if self.search.least_state_bytes(self.stages * self.job.candidate.mesh.ranks()) > self.budgets.memory {
            let work = Work { of_the_ops: f64::INFINITY, seconds: f64::INFINITY };
            return Ok(TrialForecast { forecast: Forecast::of(f64::INFINITY), work, optimistic_steps: Vec::new() });
        }
        if let Some(known) = known.filter(|known| known.seconds >= best.estimate) {
            return Ok(by_work_alone(known));
        }
        let begun = if known.is_none() && best.estimate.is_finite() { self.search.begin(&self.job)? } else { None };
        let work = known.or(begun.as_ref().map(|begun| self.on_one_rank(begun.work)));
        if let Some(work) = work.filter(|work| work.seconds >= best.estimate * (1.0 + ESTIMATES_ERROR)) {
            return Ok(by_work_alone(work));
        }
        let fit = self.fit(begun)?;
        let work = work.map_or_else(|| Work::of(&fit.space, &fit.allowed).map(|work| self.on_one_rank(work)), Ok)?;
        let mut forecaster = Forecaster::new(&fit, &shapes, segments, work.seconds);
        let forecast = forecaster.forecast(best)?;
        if forecast.bound.is_infinite() {
            // Nothing fits, and larger micro-batches need more memory.
            return Ok(TrialForecast { forecast, work, optimistic_steps: Vec::new() });
        }
        let optimistic_steps: Option<Vec<f64>> =
            counts.iter().map(|&count| forecaster.optimistic_step(count)).collect();
        let optimistic_steps = optimistic_steps.unwrap_or_else(|| by_work_alone(work).optimistic_steps);
        Ok(TrialForecast { forecast, work, optimistic_steps })
    }

    /// The share of the whole graph's work that falls into a step. In inference one stage works at a time.
    fn on_one_rank(&self, work: Work) -> Work {
        let concurrent = self.search.micro_batches().map_or(1, |_| self.stages) as f64;
        Work { of_the_ops: work.of_the_ops / concurrent, seconds: work.seconds / concurrent }
    }

    /// The fastest pipeline that is found to fit, if it takes less than `to_beat`.
    pub(super) fn fastest(&self, work: f64, to_beat: f64) -> Result<Option<Found>, Error> {
        let cuts = self.cuts();
        let shapes = self.shapes(cuts.len() + 1)?;
        let fit = self.fit(None)?;
        let candidates = Forecaster::new(&fit, &shapes, cuts.len() + 1, work).candidates()?;
        // Estimates know nothing of unequal layers.
        let has_estimates = fit.space.folded.repeated_layers() > 0 && !self.is_small();
        let mut best: Option<Found> = None;
        let nodes = self.search.graph.values().len();
        let mut measured: Vec<Plan> = Vec::new();
        for candidate in &candidates {
            let to_beat = best.as_ref().map_or(to_beat, |best| best.step_seconds);
            let most = if to_beat.is_finite() { NODES_TO_MEASURE.div_ceil(nodes) } else { MOST_MEASURED };
            if measured.len() >= most.min(MOST_MEASURED) {
                break;
            }
            if has_estimates && candidate.forecast.least_estimate() > to_beat * (1.0 + ESTIMATES_ERROR) {
                continue;
            }
            let plan =
                fit.space.plan(self.search.graph, self.search.layers(), &self.job.candidate.mesh, &candidate.chain)?;
            if measured.iter().any(|known| have_equal_layouts(known, &plan)) {
                continue;
            }
            measured.push(plan.clone());
            let least = candidate.forecast.estimate.min(to_beat).max(candidate.forecast.least_estimate());
            let is_promising = |estimate: f64| !has_estimates || estimate <= least * (1.0 + WORTH_BALANCING);
            let promising = shapes.iter().zip(&candidate.estimates).filter(|(_, estimate)| is_promising(**estimate));
            let timetables = timetables(promising.map(|(&shape, _)| shape))?;
            best =
                self.fastest_with(Costs::new(self.search, plan, &cuts, self.stages)?, &timetables, to_beat)?.or(best);
        }
        Ok(best)
    }

    fn is_small(&self) -> bool {
        self.search.graph.values().len() <= FEW_NODES
    }

    /// The same, for one choice of layouts.
    fn fastest_with(&self, mut costs: Costs, timetables: &[Timetable], to_beat: f64) -> Result<Option<Found>, Error> {
        let fits_plainly =
            |costs: &Costs| timetables.iter().all(|one| Balancer::new(costs, one, self.budgets).fits_evenly());
        while !fits_plainly(&costs) && costs.measure_next_mode(self.search)? {}
        let mut proposals = Vec::new();
        for (position, timetable) in timetables.iter().enumerate() {
            let balancer = Balancer::new(&costs, timetable, self.budgets);
            let balance = balancer.best();
            if balance.fits() {
                proposals.push(Proposal { timetable: position, estimate: balancer.estimate(&balance)?, balance });
            }
        }
        proposals.sort_by(|a, b| a.estimate.total_cmp(&b.estimate));

        let mut best: Option<Found> = None;
        let mut lowered = Vec::new();
        for Proposal { timetable, balance, estimate } in proposals {
            let to_beat = best.as_ref().map_or(to_beat, |best| best.step_seconds);
            let timetable = &timetables[timetable];
            let schedule = timetable.shape.schedule;
            let has_had_its_turn = lowered.iter().filter(|&&other| other == schedule).count() == MOST_LOWERED;
            if !self.is_small() && (estimate >= to_beat * (1.0 + GAIN_OF_REFINING) || has_had_its_turn) {
                continue;
            }
            let balancer = Balancer::new(&costs, timetable, self.budgets);
            let balance = balancer.refine(balance)?;
            if !self.is_small() && balancer.estimate(&balance)? >= to_beat {
                continue;
            }
            let mut found = Vec::from_iter(self.realise(&mut costs, timetable, balance)?);
            lowered.extend(found.first().map(|_| schedule));
            if self.is_small() {
                found.extend(self.every_way(&costs, timetable));
            }
            let faster = found.into_iter().filter(|found| found.step_seconds < to_beat);
            best = faster.min_by(|a, b| a.step_seconds.total_cmp(&b.step_seconds)).or(best);
        }
        Ok(best)
    }

    /// The pipeline with the lowest peak that is found. It does not depend on the budget for memory.
    pub(super) fn smallest(&self) -> Result<Option<Found>, Error> {
        let cuts = self.cuts();
        let fit = self.fit(None)?;
        let parameters = self.budgets.parameters.saturating_mul(self.stages as u64);
        let lower = |chain: &Chain| self.search.lower(&fit.space, &self.job, chain);
        let Some(finalist) = fit.smallest(parameters, &lower)? else { return Ok(None) };
        let mut costs = Costs::new(self.search, finalist.found.plan.clone(), &cuts, self.stages)?;
        while costs.measure_next_mode(self.search)? {}
        let timetable = Timetable::new(self.shapes(costs.len())?[0])?;
        let balance = Balancer::new(&costs, &timetable, Budgets { memory: 0, ..self.budgets }).best();
        self.lower(&costs, &timetable, &balance).map(Some)
    }

    /// A program that really fits. One that is over its budget is balanced again, with its excess known.
    fn realise(&self, costs: &mut Costs, timetable: &Timetable, mut balance: Balance) -> Result<Option<Found>, Error> {
        let mut excess = vec![0; self.stages];
        for _ in 0..MOST_RETRIES {
            // The checker refuses cuts that give one stage two copies of a weight.
            let Ok(found) = self.lower(costs, timetable, &balance) else { break };
            if self.budgets.hold(&found) {
                return Ok(Some(found));
            }
            for (stage, excess) in excess.iter_mut().enumerate() {
                *excess = found.program.memory_of(stage).peak.saturating_sub(balance.stages[stage].bytes).max(*excess);
            }
            while costs.measure_next_mode(self.search)? {}
            let mut balancer = Balancer::new(costs, timetable, self.budgets);
            balancer.excess.clone_from(&excess);
            balance = balancer.best();
            if !balance.fits() {
                break;
            }
        }
        Ok(None)
    }

    /// Each way to cut that fits, unless there are many.
    fn every_way(&self, costs: &Costs, timetable: &Timetable) -> Vec<Found> {
        let chunks = timetable.shape.chunks();
        let mut ways: Vec<Bounds> = vec![vec![0]];
        for chunk in 1..chunks {
            let longer = |bounds: &Bounds| {
                let starts = bounds[chunk - 1] + 1..=costs.len() - (chunks - chunk);
                starts.map(|start| [&bounds[..], &[start]].concat()).collect::<Vec<_>>()
            };
            ways = ways.iter().flat_map(longer).collect();
            if ways.len() > FEW_WAYS {
                return Vec::new();
            }
        }
        let balancer = Balancer::new(costs, timetable, self.budgets);
        let lower =
            |bounds: Bounds| self.lower(costs, timetable, &balancer.weigh([bounds, vec![costs.len()]].concat())).ok();
        ways.into_iter().filter_map(lower).filter(|found| self.budgets.hold(found)).collect()
    }

    fn lower(&self, costs: &Costs, timetable: &Timetable, balance: &Balance) -> Result<Found, Error> {
        let Search { graph, cluster, phases, .. } = *self.search;
        let modes: Vec<_> = balance.modes.iter().map(|&mode| costs.modes[mode]).collect();
        let mut plan = costs.with_recompute(graph, &modes);
        let cuts = balance.bounds[1..timetable.shape.chunks()].iter().map(|&segment| costs.cuts[segment - 1]).collect();
        plan.pipelining = Some(Pipelining::new(self.stages, cuts, timetable.shape.schedule.unwrap_or_default()));
        let program = Program::new(graph, &plan, cluster)?;
        let step_seconds = program.step_seconds(cluster, phases)?;
        Ok(Found::new(plan, program, step_seconds))
    }
}

/// Fails only if every shape has too many tasks.
fn timetables(shapes: impl Iterator<Item = Shape>) -> Result<Vec<Timetable>, Error> {
    let all: Vec<Result<Timetable, Error>> = shapes.map(Timetable::new).collect();
    if all.iter().any(Result::is_ok) { Ok(all.into_iter().flatten().collect()) } else { all.into_iter().collect() }
}

fn have_equal_layouts(a: &Plan, b: &Plan) -> bool {
    let mut pairs = a.stages[0].nodes.iter().zip(&b.stages[0].nodes);
    pairs.all(|(a, b)| {
        Arc::ptr_eq(a, b) || (a.operands == b.operands && a.result == b.result && a.gradient == b.gradient)
    })
}
