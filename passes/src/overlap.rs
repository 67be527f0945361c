//! The time of a whole program, in which a GPU gathers weights, reduces gradients and turns rings while it computes.
//!
//! `step_seconds` simulates the streams. Without background work, as in most inference and on a CPU, it is a plain sum.

use std::ops::Range;

use shardwright_comm::{Cluster, Hop, Pricer};
use shardwright_ir::{Axis, Error, Move, Phase};

use crate::price_kinds::PriceKinds;
use crate::{Action, Instruction, Lane, Program, When};

/// What the collectives of one grouped call agree in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupedCall<'p> {
    kind: Move,
    axes: &'p [Axis],
    when: When,
}

/// One simulated run.
pub(crate) struct Run {
    /// When the main stream comes to each instruction, and then when the run ends.
    pub(crate) clock: Vec<f64>,
    /// Each instruction's share of the run.
    pub(crate) exposed: Vec<f64>,
}

/// An instruction in the background.
struct Sent {
    index: usize,
    end: f64,
}

impl Run {
    /// Charges a wait to whatever one stream runs meanwhile, all of which stands before what is waited for.
    fn stall(&mut self, sent: &[Sent], mut now: f64, until: f64) -> f64 {
        for one in sent[sent.partition_point(|one| one.end <= now)..].iter().take_while(|one| one.end <= until) {
            self.exposed[one.index] += one.end - now;
            now = one.end;
        }
        until
    }
}

/// The links within a node, and the network between nodes.
pub const FABRICS: usize = 2;

/// The fabric that a hop's collective uses, if it has one.
pub fn fabric_of(pricer: &Pricer<'_>, hop: &Hop<'_>) -> Option<usize> {
    matches!(hop.kind, Move::Collective(_)).then(|| usize::from(pricer.crosses_nodes(hop.axes)))
}

/// Which of a step's micro-batches a run is.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) is_first: bool,
    pub(crate) is_last: bool,
}

impl Place {
    /// The places among so many runs, each with how often it occurs.
    pub(crate) fn all(runs: usize) -> Vec<(Self, usize)> {
        let place = |is_first, is_last| Self { is_first, is_last };
        match runs {
            0 => Vec::new(),
            1 => vec![(place(true, true), 1)],
            _ => vec![(place(true, false), 1), (place(false, false), runs - 2), (place(false, true), 1)],
        }
    }
}

/// Some neighbouring instructions with their seconds, and the buffers that they keep to.
pub(crate) struct Section<'s> {
    pub(crate) instructions: &'s [Instruction],
    pub(crate) seconds: &'s [f64],
    pub(crate) buffers: Range<usize>,
}

/// A simulated phase.
struct Simulated {
    /// The seconds of each instruction in one run.
    seconds: Vec<f64>,
    /// Each instruction's share of all its runs.
    exposed: Vec<f64>,
    /// By how much contention stretches the phase.
    stretch: f64,
}

impl Program {
    /// The predicted seconds of a whole step. In training, a phase repeats once for each micro-batch. Fails if the
    /// cluster is smaller than the mesh.
    pub fn step_seconds(&self, cluster: &Cluster, phases: &[Phase]) -> Result<f64, Error> {
        if self.stages.is_some() || self.step.is_some() || self.instructions.iter().any(|one| one.background) {
            return phases.iter().map(|phase| Ok(self.exposed_seconds(cluster, phase)?.iter().sum::<f64>())).sum();
        }
        // Nothing overlaps, so a run is the sum of its instructions.
        let pricer = self.pricer(cluster, 0)?;
        let mut kinds = PriceKinds::new(self);
        let of_instructions: Vec<usize> = self.instructions.iter().map(|one| kinds.add(one, 1.0)).collect();
        let of_phase = |phase: &Phase| {
            let prices = kinds.prices(&pricer, &phase.sizes);
            phase.repeats as f64 * of_instructions.iter().map(|&kind| prices[kind]).sum::<f64>()
        };
        Ok(phases.iter().map(of_phase).sum())
    }

    /// Each instruction's share of a phase with all its repeats. Over all phases they add up to
    /// [`step_seconds`](Self::step_seconds). Fails if the cluster is smaller than the mesh.
    ///
    /// Background work is charged only the time by which it holds up the main stream, and a wait is charged nothing.
    /// In a pipeline that trains, the shares are those of the average stage, and a transfer is charged the waiting for it.
    pub fn exposed_seconds(&self, cluster: &Cluster, phase: &Phase) -> Result<Vec<f64>, Error> {
        if let Some(stages) = &self.stages {
            return self.exposed_seconds_of_stages(stages, cluster, phase);
        }
        Ok(self.simulate_phase(cluster, phase)?.exposed)
    }

    /// The share of a phase that is charged to collectives between nodes.
    #[doc(hidden)]
    pub fn seconds_waiting_for_the_network(&self, cluster: &Cluster, phase: &Phase) -> Result<f64, Error> {
        let pricer = self.pricer(cluster, 0)?;
        let crosses_nodes = |one: &Instruction| self.hop(one).and_then(|hop| fabric_of(&pricer, &hop)) == Some(1);
        let shares = self.instructions.iter().zip(self.exposed_seconds(cluster, phase)?);
        Ok(shares.filter(|(one, _)| crosses_nodes(one)).map(|(_, share)| share).sum())
    }

    /// For one of a phase's repeats, the seconds from its start at which the main stream comes to each instruction, and
    /// then at which it ends. Fails if the cluster is smaller than the mesh.
    pub fn clock(&self, cluster: &Cluster, phase: &Phase, repeat: usize) -> Result<Vec<f64>, Error> {
        let Simulated { seconds, stretch, .. } = self.simulate_phase(cluster, phase)?;
        let place = Place { is_first: repeat == 0, is_last: repeat >= phase.repeats.saturating_sub(1) };
        Ok(self.whole(&seconds).simulate(cluster, place).clock.into_iter().map(|time| time * stretch).collect())
    }

    fn simulate_phase(&self, cluster: &Cluster, phase: &Phase) -> Result<Simulated, Error> {
        let seconds = self.seconds(cluster, &phase.sizes)?;
        let mut exposed = vec![0.0; seconds.len()];
        for (place, times) in Place::all(phase.repeats) {
            for (total, own) in exposed.iter_mut().zip(self.whole(&seconds).simulate(cluster, place).exposed) {
                *total += times as f64 * own;
            }
        }
        let uncontended: f64 = exposed.iter().sum();
        if uncontended == 0.0 || cluster.is_cpu() || self.step.is_none() {
            return Ok(Simulated { seconds, exposed, stretch: 1.0 });
        }
        let pricer = Pricer::new(cluster, &self.mesh, &[])?;
        self.add_contention(&pricer, &self.whole(&seconds), phase.repeats, uncontended, &mut exposed);
        Ok(Simulated { seconds, stretch: exposed.iter().sum::<f64>() / uncontended, exposed })
    }

    /// Two collectives at once over the same fabric share it, so each is late by as long as they meet. Ranks drift, so one for
    /// the weights is taken to meet the main stream's and the rings' for the share of the step that those take. It is
    /// charged for that.
    pub(crate) fn add_contention(
        &self,
        pricer: &Pricer<'_>,
        section: &Section<'_>,
        repeats: usize,
        uncontended: f64,
        exposed: &mut [f64],
    ) {
        let traffic = |(one, seconds): (&Instruction, &f64)| {
            Some((fabric_of(pricer, &self.hop(one)?)?, one.when.times(repeats) as f64 * seconds))
        };
        let traffic: Vec<Option<(usize, f64)>> =
            section.instructions.iter().zip(section.seconds).map(traffic).collect();
        let mut busy_share = [0.0; FABRICS];
        for (one, traffic) in section.instructions.iter().zip(&traffic) {
            if let Some((fabric, seconds)) = traffic.filter(|_| one.lane() != Lane::Weights) {
                busy_share[fabric] += seconds / uncontended;
            }
        }
        for ((one, traffic), exposed) in section.instructions.iter().zip(traffic).zip(exposed) {
            if let Some((fabric, seconds)) = traffic.filter(|_| one.lane() == Lane::Weights) {
                *exposed += seconds * busy_share[fabric];
            }
        }
    }

    /// What the search minimises, which is [`step_seconds`](Self::step_seconds).
    pub fn objective(&self, cluster: &Cluster, phases: &[Phase]) -> Result<f64, Error> {
        self.step_seconds(cluster, phases)
    }

    /// The predicted seconds of each instruction in one run, when the run-time sizes have these values. Fails if the
    /// cluster is smaller than the mesh.
    ///
    /// On a GPU, neighbouring background collectives of one kind over the same axes are one grouped call, whose time
    /// they share by their bytes.
    pub fn seconds(&self, cluster: &Cluster, sizes: &[usize]) -> Result<Vec<f64>, Error> {
        let mut seconds = Vec::with_capacity(self.instructions.len());
        for stage in 0..self.stage_count() {
            seconds.extend(self.seconds_by(&self.pricer(cluster, stage)?, self.instructions_of(stage), sizes));
        }
        Ok(seconds)
    }

    /// What a collective must have in common with others to go out in one grouped call with them.
    #[doc(hidden)]
    pub fn call_of<'p>(&'p self, instruction: &'p Instruction) -> Option<GroupedCall<'p>> {
        Some(self.call_with(instruction, &self.hop(instruction)?))
    }

    fn call_with<'p>(&self, instruction: &Instruction, hop: &Hop<'p>) -> GroupedCall<'p> {
        let micro_batches = self.step.as_ref().map_or(1, |step| step.training.accumulation);
        GroupedCall { kind: hop.kind, axes: hop.axes, when: instruction.when.among(micro_batches) }
    }

    pub(crate) fn pricer<'c>(&self, cluster: &'c Cluster, stage: usize) -> Result<Pricer<'c>, Error> {
        Ok(Pricer::new(cluster, &self.mesh, &[])?.training(self.step.is_some()).on_stage(stage))
    }

    pub(crate) fn seconds_by(&self, pricer: &Pricer<'_>, instructions: Range<usize>, sizes: &[usize]) -> Vec<f64> {
        let instructions = &self.instructions[instructions];
        let is_cpu = pricer.cluster().is_cpu();
        let mut kinds = PriceKinds::new(self);
        let mut of_instructions = Vec::with_capacity(instructions.len());
        for batch in instructions.chunk_by(|a, b| a.background && a.lane() == b.lane() && !is_cpu) {
            let call = |one| self.hop(one).map(|hop| (self.call_with(one, &hop), hop.bytes(sizes)));
            let calls: Vec<_> = if batch.len() > 1 { batch.iter().map(call).collect() } else { Vec::new() };
            for (index, instruction) in batch.iter().enumerate() {
                let dilution = calls.get(index).copied().flatten().filter(|own| own.1 > 0).map_or(1.0, |(key, own)| {
                    calls.iter().flatten().filter(|call| call.0 == key).map(|call| call.1 as f64).sum::<f64>()
                        / own as f64
                });
                of_instructions.push(kinds.add(instruction, dilution));
            }
        }
        let prices = kinds.prices(pricer, sizes);
        of_instructions.into_iter().map(|kind| prices[kind]).collect()
    }

    /// The length of one run whose instructions take these seconds each.
    pub(crate) fn run_seconds(&self, cluster: &Cluster, seconds: &[f64]) -> f64 {
        self.whole(seconds).simulate(cluster, Place { is_first: true, is_last: true }).exposed.iter().sum()
    }

    fn whole<'s>(&'s self, seconds: &'s [f64]) -> Section<'s> {
        Section { instructions: &self.instructions, seconds, buffers: 0..self.buffers.len() }
    }
}

impl Section<'_> {
    /// One run. Background work starts once it is issued and its stream is free.
    pub(crate) fn simulate(&self, cluster: &Cluster, Place { is_first, is_last }: Place) -> Run {
        let seconds = self.seconds;
        let mut sent: [Vec<Sent>; Lane::COUNT] = Default::default();
        // For each buffer, the stream that wrote it in the background, and when that ended.
        let mut writers: Vec<Option<(usize, f64)>> = vec![None; self.buffers.len()];
        let mut run = Run { clock: Vec::with_capacity(seconds.len() + 1), exposed: vec![0.0; seconds.len()] };
        let drained = |sent: &[Sent], now: f64| sent.last().map_or(now, |last| last.end.max(now));
        let mut now = 0.0;
        for (index, (one, &seconds)) in self.instructions.iter().zip(seconds).enumerate() {
            run.clock.push(now);
            if !one.when.includes(is_first, is_last) {
                continue;
            }
            if one.background && !cluster.is_cpu() {
                let lane = one.lane() as usize;
                let end = drained(&sent[lane], now) + seconds;
                one.outputs.iter().for_each(|&output| writers[output - self.buffers.start] = Some((lane, end)));
                sent[lane].push(Sent { index, end });
            } else if matches!(one.action, Action::Wait) {
                let awaited = one.inputs.iter().filter_map(|&input| writers[input - self.buffers.start]);
                if let Some((lane, end)) = awaited.max_by(|a, b| a.1.total_cmp(&b.1)) {
                    now = run.stall(&sent[lane], now, end.max(now));
                }
            } else {
                run.exposed[index] = seconds;
                now += seconds;
            }
        }
        for sent in &sent {
            now = run.stall(sent, now, drained(sent, now));
        }
        run.clock.push(now);
        run
    }
}
