//! The time of a whole program, in which a GPU gathers weights and reduces gradients while it computes.
//!
//! `step_seconds` simulates the two streams. The search needs a sum, so `objective` charges background work only a
//! share of its time. Without background work, as in inference and on a CPU, both are the plain sum.

use shardwright_comm::{Cluster, Pricer};
use shardwright_ir::{Error, Phase};

use crate::{Action, Instruction, Part, Program};

/// One simulated run.
struct Run {
    /// When the main stream comes to each instruction, and then when the run ends.
    clock: Vec<f64>,
    /// Each instruction's share of the run.
    exposed: Vec<f64>,
}

/// An instruction on the second stream.
struct Sent {
    index: usize,
    /// For a collective, whether it crosses nodes.
    fabric: Option<bool>,
    end: f64,
}

impl Run {
    /// Charges a wait to whatever the second stream runs meanwhile, all of which stands before what is waited for.
    fn stall(&mut self, sent: &[Sent], mut now: f64, until: f64) -> f64 {
        for one in sent[sent.partition_point(|one| one.end <= now)..].iter().take_while(|one| one.end <= until) {
            self.exposed[one.index] += one.end - now;
            now = one.end;
        }
        until
    }
}

impl Program {
    /// The predicted seconds of a whole step. In training, a phase repeats once for each micro-batch. Fails if the
    /// cluster is smaller than the mesh.
    pub fn step_seconds(&self, cluster: &Cluster, phases: &[Phase]) -> Result<f64, Error> {
        let phase = |phase: &Phase| {
            let seconds = self.seconds(cluster, &phase.sizes)?;
            if self.step.is_none() {
                return Ok(phase.repeats as f64 * seconds.iter().sum::<f64>());
            }
            let pricer = Pricer::new(cluster, &self.mesh, &[])?;
            let run = |is_first, is_last| self.simulate(&pricer, &seconds, [is_first, is_last]).clock[seconds.len()];
            Ok(match phase.repeats {
                0 => 0.0,
                1 => run(true, true),
                repeats => run(true, false) + (repeats - 2) as f64 * run(false, false) + run(false, true),
            })
        };
        phases.iter().map(phase).sum()
    }

    /// Each instruction's share of a phase with all its repeats. Over all phases they add up to
    /// [`step_seconds`](Self::step_seconds). Fails if the cluster is smaller than the mesh.
    ///
    /// Background work is charged only the time by which it holds up the main stream, and a wait is charged nothing.
    pub fn exposed_seconds(&self, cluster: &Cluster, phase: &Phase) -> Result<Vec<f64>, Error> {
        let (seconds, pricer) = (self.seconds(cluster, &phase.sizes)?, Pricer::new(cluster, &self.mesh, &[])?);
        let runs = match phase.repeats {
            0 => Vec::new(),
            1 => vec![([true, true], 1)],
            repeats => vec![([true, false], 1), ([false, false], repeats - 2), ([false, true], 1)],
        };
        let mut totals = vec![0.0; seconds.len()];
        for (place, times) in runs {
            let exposed = self.simulate(&pricer, &seconds, place).exposed;
            totals.iter_mut().zip(exposed).for_each(|(total, exposed)| *total += times as f64 * exposed);
        }
        Ok(totals)
    }

    /// For one of a phase's repeats, the seconds from its start at which the main stream comes to each instruction, and
    /// then at which it ends. Fails if the cluster is smaller than the mesh.
    pub fn clock(&self, cluster: &Cluster, phase: &Phase, repeat: usize) -> Result<Vec<f64>, Error> {
        let (seconds, pricer) = (self.seconds(cluster, &phase.sizes)?, Pricer::new(cluster, &self.mesh, &[])?);
        Ok(self.simulate(&pricer, &seconds, [repeat == 0, repeat >= phase.repeats.saturating_sub(1)]).clock)
    }

    /// What the search minimises: the sum over a step's instructions, with background work at a discount.
    pub fn objective(&self, cluster: &Cluster, phases: &[Phase]) -> Result<f64, Error> {
        match &self.step {
            Some(step) => Ok(self.charge(&Pricer::new(cluster, &self.mesh, phases)?.training(true), step.exposure)),
            None => self.step_seconds(cluster, phases),
        }
    }

    pub(crate) fn charge(&self, pricer: &Pricer<'_>, non_overlapped_share: f64) -> f64 {
        let charge = |instruction: &Instruction, phase: &Phase| {
            // After the update there is no compute left to hide behind.
            let share =
                if instruction.background && instruction.part != Part::Update { non_overlapped_share } else { 1.0 };
            share
                * instruction.when.times(phase.repeats) as f64
                * self.price(pricer, instruction, &phase.sizes, instruction.dilution)
        };
        pricer.phases().iter().flat_map(|phase| self.instructions.iter().map(move |one| charge(one, phase))).sum()
    }

    /// The predicted seconds of each instruction in one run, when the run-time sizes have these values. Fails if the
    /// cluster is smaller than the mesh.
    ///
    /// On a GPU, neighbouring background collectives of one kind over the same axes are one grouped call, whose time
    /// they share by their bytes.
    pub fn seconds(&self, cluster: &Cluster, sizes: &[usize]) -> Result<Vec<f64>, Error> {
        let pricer = Pricer::new(cluster, &self.mesh, &[])?.training(self.step.is_some());
        let mut seconds = Vec::with_capacity(self.instructions.len());
        for batch in self.instructions.chunk_by(|a, b| a.background && b.background && !cluster.is_cpu()) {
            let call = |one| self.hop(one).map(|hop| ((hop.kind, hop.axes, one.when), hop.bytes(sizes)));
            let calls: Vec<_> = if batch.len() > 1 { batch.iter().map(call).collect() } else { Vec::new() };
            for (index, instruction) in batch.iter().enumerate() {
                let dilution = calls.get(index).copied().flatten().filter(|own| own.1 > 0).map_or(1.0, |(key, own)| {
                    calls.iter().flatten().filter(|call| call.0 == key).map(|call| call.1 as f64).sum::<f64>()
                        / own as f64
                });
                seconds.push(self.price(&pricer, instruction, sizes, dilution));
            }
        }
        Ok(seconds)
    }

    /// One run. Background work starts once it is issued and its stream is free.
    ///
    /// Two collectives at once over the same fabric share it, so each is late by as long as they meet. The background
    /// one is charged for that.
    fn simulate(&self, pricer: &Pricer<'_>, seconds: &[f64], [is_first, is_last]: [bool; 2]) -> Run {
        let fabric = |one: &Instruction| one.collective().and(self.hop(one)).map(|hop| pricer.crosses_nodes(hop.axes));
        // For each buffer, the place in `sent` of the instruction that wrote it.
        let (mut sent, mut writers) = (Vec::<Sent>::new(), vec![None; self.buffers.len()]);
        let mut run = Run { clock: Vec::with_capacity(seconds.len() + 1), exposed: vec![0.0; seconds.len()] };
        let drained = |sent: &[Sent], now: f64| sent.last().map_or(now, |last| last.end.max(now));
        let mut now = 0.0;
        for (index, (one, &seconds)) in self.instructions.iter().zip(seconds).enumerate() {
            run.clock.push(now);
            if !one.when.includes(is_first, is_last) {
                continue;
            }
            if one.background && !pricer.cluster().is_cpu() {
                one.outputs.iter().for_each(|&output| writers[output] = Some(sent.len()));
                sent.push(Sent { index, fabric: fabric(one), end: drained(&sent, now) + seconds });
            } else if matches!(one.action, Action::Wait) {
                let awaited = one.inputs.iter().filter_map(|&input| writers[input]);
                now = run.stall(&sent, now, awaited.fold(now, |now, writer| sent[writer].end.max(now)));
            } else {
                let (done, own) = (sent.partition_point(|other| other.end <= now), fabric(one));
                let (mut shared, mut start) = (0.0, now);
                for other in sent[done..].iter_mut().filter(|_| own.is_some()) {
                    let met = if other.fabric == own { (other.end.min(now + seconds) - start).max(0.0) } else { 0.0 };
                    run.exposed[other.index] += met;
                    shared += met;
                    (start, other.end) = (other.end, other.end + shared);
                }
                run.exposed[index] = seconds;
                now += seconds + shared;
            }
        }
        let end = run.stall(&sent, now, drained(&sent, now));
        run.clock.push(end);
        run
    }
}
