//! The time of a whole program, in which a GPU gathers weights and reduces gradients while it computes.
//!
//! `step_seconds` simulates the two streams. The search needs a sum, so `objective` charges background work only a
//! share of its time. Without background work, as in inference and on a CPU, both are the plain sum.

use shardwright_comm::{Cluster, Pricer};
use shardwright_ir::{Error, Phase};

use crate::{Action, Instruction, Part, Program};

impl Instruction {
    /// How often it runs in a phase.
    pub fn repeats(&self, phase: &Phase) -> usize {
        if self.last_only { phase.repeats.min(1) } else { phase.repeats }
    }
}

impl Program {
    /// The predicted seconds of a whole step. In training, a phase repeats once for each micro-batch. Fails if the
    /// cluster is smaller than the mesh.
    pub fn step_seconds(&self, cluster: &Cluster, phases: &[Phase]) -> Result<f64, Error> {
        let phase = |phase: &Phase| {
            let seconds = self.seconds(cluster, &phase.sizes)?;
            let run = |last| self.simulate(&seconds, last, !cluster.is_cpu());
            Ok(match (&self.step, phase.repeats) {
                (Some(_), repeats @ 1..) => (repeats - 1) as f64 * run(false) + run(true),
                (_, repeats) => repeats as f64 * run(true),
            })
        };
        phases.iter().map(phase).sum()
    }

    /// What the search minimises: the sum over a step's instructions, with background work at a discount.
    pub fn objective(&self, cluster: &Cluster, phases: &[Phase]) -> Result<f64, Error> {
        match &self.step {
            Some(step) => Ok(self.charge(&Pricer::new(cluster, &self.mesh, phases)?, step.exposure)),
            None => self.step_seconds(cluster, phases),
        }
    }

    pub(crate) fn charge(&self, pricer: &Pricer<'_>, exposure: f64) -> f64 {
        let charge = |instruction: &Instruction, phase: &Phase| {
            // After the update there is no compute left to hide behind.
            let share = if instruction.background && instruction.part != Part::Update { exposure } else { 1.0 };
            share
                * instruction.repeats(phase) as f64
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
        let pricer = Pricer::new(cluster, &self.mesh, &[])?;
        let mut seconds = Vec::with_capacity(self.instructions.len());
        for batch in self.instructions.chunk_by(|a, b| a.background && b.background && !cluster.is_cpu()) {
            let call = |one| self.hop(one).map(|hop| ((hop.kind, hop.axes, one.last_only), hop.bytes(sizes)));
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
    fn simulate(&self, seconds: &[f64], last: bool, two_streams: bool) -> f64 {
        let (mut front, mut back, mut ready) = (0.0, 0.0, vec![0.0; self.buffers.len()]);
        for (instruction, seconds) in self.instructions.iter().zip(seconds).filter(|one| last || !one.0.last_only) {
            if instruction.background && two_streams {
                back = f64::max(back, front) + seconds;
                instruction.outputs.iter().for_each(|&output| ready[output] = back);
            } else if matches!(instruction.action, Action::Wait) {
                front = instruction.inputs.iter().fold(front, |front, &input| f64::max(front, ready[input]));
            } else {
                front += seconds;
            }
        }
        front.max(back)
    }
}
