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
use crate::jobs::Job;
use crate::{Found, Search};
use shardwright_fit::{Budgets, Fit};

/// The numbers of chunks on a stage that are tried. NVIDIA's published runs have up to 12.
const VIRTUAL_STAGES: [usize; 6] = [2, 3, 4, 6, 8, 12];
/// So many of a relaxation's plans are tried as layouts. Two bracket a budget that binds.
const LAYOUTS_OF_A_MIX: usize = 2;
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

/// What a relaxation says of a pipeline.
#[derive(Clone, Copy, Debug)]
pub(super) struct Promise {
    /// No such pipeline that fits takes less. It is infinite if none fits.
    pub(super) bound: f64,
    /// A hopeful guess at the best one, which is infinite if none is likely to fit.
    pub(super) estimate: f64,
}

/// Layouts and a timetable, by their positions, with their best cuts.
struct Proposal {
    costs: usize,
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
    fn fit(&self) -> Result<Fit<'a>, Error> {
        let together = |bytes: u64| bytes.saturating_mul(self.stages as u64);
        let budgets = Budgets { memory: together(self.budgets.memory), parameters: together(self.budgets.parameters) };
        self.search.open(&self.job, budgets, false)
    }

    /// The arenas that the first stage's share of the layers amounts to, over all the stages.
    fn in_flight(&self) -> f64 {
        match (self.search.micro_batches(), self.settings.schedule) {
            (Some(count), Some(Schedule::GPipe)) => count as f64,
            (count, _) => count.map_or(self.stages, |count| count.min(self.stages)) as f64,
        }
    }

    /// The ZeRO stages to relax at. A relaxation hides the collectives of stages 2 and 3 behind the next layer, which a chunk of
    /// a few layers cannot do. So on GPUs stage 1 comes first, as in Megatron.
    fn zero_stages(&self) -> &'static [Option<u8>] {
        let is_open = self.search.micro_batches().is_some() && self.job.candidate.zero.is_none();
        if is_open && !self.search.cluster.is_cpu() { &[Some(1), None] } else { &[None] }
    }

    /// No pipeline on so many ranks takes less, whatever its stages.
    pub(super) fn rough_bound(&self) -> f64 {
        self.search.rough_bound(&self.job.candidate.mesh) / self.stages as f64
    }

    pub(super) fn promise(&self) -> Result<Promise, Error> {
        let segments = self.cuts().len() + 1;
        let shapes = self.shapes(segments)?;
        let fit = self.fit()?;
        let mut promise = Promise { bound: f64::INFINITY, estimate: f64::INFINITY };
        let Some(bound) = fit.bound_on_all_stages()? else { return Ok(promise) };
        // In inference one stage works at a time.
        let concurrent = self.search.micro_batches().map_or(1, |_| self.stages) as f64;
        promise.bound = bound / concurrent;
        let slowdown = shapes.iter().map(|shape| slowdown(shape, segments)).fold(f64::INFINITY, f64::min);
        for &zero in self.zero_stages() {
            if let Some(relaxed) = fit.relax_in_flight(self.in_flight(), zero)? {
                promise.estimate = relaxed.seconds / concurrent * slowdown;
                break;
            }
        }
        Ok(promise)
    }

    fn plan_of(&self, fit: &Fit<'_>, chain: &Chain) -> Result<Plan, Error> {
        fit.space.plan(self.search.graph, self.search.layers(), &self.job.candidate.mesh, chain)
    }

    /// The layouts that the relaxations mix. Those that differ only in their recompute count once.
    fn layouts(&self) -> Result<Vec<Plan>, Error> {
        let fit = self.fit()?;
        let mut plans: Vec<Plan> = Vec::new();
        for &zero in self.zero_stages() {
            let Some(relaxed) = fit.relax_in_flight(self.in_flight(), zero)? else { continue };
            for chain in relaxed.chains.iter().take(LAYOUTS_OF_A_MIX) {
                let plan = self.plan_of(&fit, chain)?;
                if !plans.iter().any(|known| have_equal_layouts(known, &plan)) {
                    plans.push(plan);
                }
            }
        }
        Ok(plans)
    }

    /// The fastest pipeline that is found to fit, if it takes less than `to_beat`.
    pub(super) fn fastest(&self, to_beat: f64) -> Result<Option<Found>, Error> {
        let cuts = self.cuts();
        let timetables = self.timetables(cuts.len() + 1)?;
        let mut costs = Vec::new();
        let mut proposals = Vec::new();
        for plan in self.layouts()? {
            let mut own = Costs::new(self.search, plan, &cuts, self.stages)?;
            let fits_plainly =
                |own: &Costs| timetables.iter().all(|one| Balancer::new(own, one, self.budgets).fits_evenly());
            while !fits_plainly(&own) && own.measure_next_mode(self.search)? {}
            for (position, timetable) in timetables.iter().enumerate() {
                let balancer = Balancer::new(&own, timetable, self.budgets);
                let balance = balancer.best();
                if balance.fits() {
                    let estimate = balancer.estimate(&balance)?;
                    proposals.push(Proposal { costs: costs.len(), timetable: position, balance, estimate });
                }
            }
            costs.push(own);
        }
        proposals.sort_by(|a, b| a.estimate.total_cmp(&b.estimate));

        let is_small = self.search.graph.values().len() <= FEW_NODES;
        let mut best: Option<Found> = None;
        let mut lowered = Vec::new();
        for Proposal { costs: position, timetable, balance, estimate } in proposals {
            let to_beat = best.as_ref().map_or(to_beat, |best| best.step_seconds);
            let timetable = &timetables[timetable];
            let schedule = timetable.shape.schedule;
            let has_had_its_turn = lowered.iter().filter(|&&other| other == schedule).count() == MOST_LOWERED;
            if !is_small && (estimate >= to_beat || has_had_its_turn) {
                continue;
            }
            let balance = Balancer::new(&costs[position], timetable, self.budgets).refine(balance)?;
            let mut found = Vec::from_iter(self.realise(&mut costs[position], timetable, balance)?);
            lowered.extend(found.first().map(|_| schedule));
            if is_small {
                found.extend(self.every_way(&costs[position], timetable));
            }
            let faster = found.into_iter().filter(|found| found.step_seconds < to_beat);
            best = faster.min_by(|a, b| a.step_seconds.total_cmp(&b.step_seconds)).or(best);
        }
        Ok(best)
    }

    /// The pipeline with the lowest peak that is found. It does not depend on the budget for memory.
    pub(super) fn smallest(&self) -> Result<Option<Found>, Error> {
        let cuts = self.cuts();
        let fit = self.fit()?;
        let parameters = self.budgets.parameters.saturating_mul(self.stages as u64);
        let lower = |chain: &Chain| self.search.lower(&fit.space, &self.job, chain);
        let Some(finalist) = fit.smallest(parameters, &lower)? else { return Ok(None) };
        let mut costs = Costs::new(self.search, finalist.found.plan, &cuts, self.stages)?;
        while costs.measure_next_mode(self.search)? {}
        let timetable = Timetable::new(self.shapes(costs.len())?[0])?;
        let balance = Balancer::new(&costs, &timetable, Budgets { memory: 0, ..self.budgets }).best();
        self.lower(&costs, &timetable, &balance).map(Some)
    }

    /// Fails only if every shape has too many tasks.
    fn timetables(&self, segments: usize) -> Result<Vec<Timetable>, Error> {
        let shapes = self.shapes(segments)?;
        let mut timetables = vec![Timetable::new(shapes[0])?];
        timetables.extend(shapes[1..].iter().filter_map(|&shape| Timetable::new(shape).ok()));
        Ok(timetables)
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

/// By how much the bubble and whole segments would stretch a training step, if all but the two ends were equal layers.
fn slowdown(shape: &Shape, segments: usize) -> f64 {
    let Some(schedule) = shape.schedule else { return 1.0 };
    // ZB-H1 fills two thirds of the bubble where its three passes are equal, and about half in a transformer.
    let shrink = if schedule == Schedule::ZeroBubble { 2 } else { shape.virtual_stages };
    let shrink = shrink.min(if shape.micro_batches < shape.stages { 1 } else { usize::MAX });
    let bubble = (shape.stages - 1) as f64 / (shape.micro_batches * shrink) as f64;
    let layers = segments.saturating_sub(2).max(shape.stages);
    (layers.div_ceil(shape.stages) * shape.stages) as f64 / layers as f64 + bubble
}

fn have_equal_layouts(a: &Plan, b: &Plan) -> bool {
    let mut pairs = a.stages[0].nodes.iter().zip(&b.stages[0].nodes);
    pairs.all(|(a, b)| {
        Arc::ptr_eq(a, b) || (a.operands == b.operands && a.result == b.result && a.gradient == b.gradient)
    })
}
