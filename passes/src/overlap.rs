//! The time of a whole program, in which a GPU gathers weights and reduces gradients while it computes.
//!
//! `step_seconds` simulates the two streams. The search needs a sum, so `objective` charges background work only a
//! share of its time. Without background work, as in inference and on a CPU, both are the plain sum.

use shardwright_comm::{Cluster, Pricer};
use shardwright_ir::{Error, Phase};

use crate::{Action, Instruction, Part, Program};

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
            let run = |is_first, is_last| self.simulate(&pricer, &seconds, [is_first, is_last]);
            Ok(match phase.repeats {
                0 => 0.0,
                1 => run(true, true),
                repeats => run(true, false) + (repeats - 2) as f64 * run(false, false) + run(false, true),
            })
        };
        phases.iter().map(phase).sum()
    }

    /// What the search minimises: the sum over a step's instructions, with background work at a discount.
    pub fn objective(&self, cluster: &Cluster, phases: &[Phase]) -> Result<f64, Error> {
        match &self.step {
            Some(step) => Ok(self.charge(&Pricer::new(cluster, &self.mesh, phases)?.training(true), step.exposure)),
            None => self.step_seconds(cluster, phases),
        }
    }

    pub(crate) fn charge(&self, pricer: &Pricer<'_>, exposure: f64) -> f64 {
        let charge = |instruction: &Instruction, phase: &Phase| {
            // After the update there is no compute left to hide behind.
            let share = if instruction.background && instruction.part != Part::Update { exposure } else { 1.0 };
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

    /// The seconds of one run. Background work starts once it is issued and its stream is free.
    ///
    /// Two collectives at once over the same fabric share it, so each is late by as long as they meet.
    fn simulate(&self, pricer: &Pricer<'_>, seconds: &[f64], [is_first, is_last]: [bool; 2]) -> f64 {
        let fabric = |one: &Instruction| one.collective().and(self.hop(one)).map(|hop| pricer.crosses_nodes(hop.axes));
        // Each background instruction so far with its fabric and its end, and for each buffer the one that wrote it.
        let (mut sent, mut writers) = (Vec::<(Option<bool>, f64)>::new(), vec![None; self.buffers.len()]);
        let mut now = 0.0;
        for (one, &seconds) in
            self.instructions.iter().zip(seconds).filter(|one| one.0.when.includes(is_first, is_last))
        {
            if one.background && !pricer.cluster().is_cpu() {
                one.outputs.iter().for_each(|&output| writers[output] = Some(sent.len()));
                sent.push((fabric(one), sent.last().map_or(now, |last| last.1.max(now)) + seconds));
            } else if matches!(one.action, Action::Wait) {
                now = one
                    .inputs
                    .iter()
                    .filter_map(|&input| writers[input])
                    .fold(now, |now, writer| sent[writer].1.max(now));
            } else {
                let (done, own) = (sent.partition_point(|other| other.1 <= now), fabric(one));
                let (mut shared, mut start) = (0.0, now);
                for (theirs, end) in sent[done..].iter_mut().filter(|_| own.is_some()) {
                    shared += if *theirs == own { (end.min(now + seconds) - start).max(0.0) } else { 0.0 };
                    (start, *end) = (*end, *end + shared);
                }
                now += seconds + shared;
            }
        }
        sent.last().map_or(now, |last| last.1.max(now))
    }
}
