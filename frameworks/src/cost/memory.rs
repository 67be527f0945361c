//! The live tensors of each stage at its fullest. The allocator's slack comes off the budget, and is not counted here.

use shardwright_comm::format_bytes;
use shardwright_ir::{Recompute, Schedule};

use super::Pricer;
use super::layer::{Block, Blocks};
use crate::Setup;
use crate::engine::StateBytes;

/// The bytes of one rank of a stage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StageMemory {
    pub weights: u64,
    pub gradients: u64,
    pub optimizer: u64,
    /// What the micro-batches in flight have saved for their backward passes.
    pub saved: u64,
    /// The logits, a layer that is computed again, gradients in flight and gathered weights.
    pub working: u64,
}

impl StageMemory {
    pub fn peak(&self) -> u64 {
        let parts = [self.weights, self.gradients, self.optimizer, self.saved, self.working];
        parts.into_iter().fold(0, u64::saturating_add)
    }
}

/// The peak, and what it is made of.
impl std::fmt::Display for StageMemory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [peak, weights, gradients, optimizer, activations] =
            [self.peak(), self.weights, self.gradients, self.optimizer, self.saved.saturating_add(self.working)]
                .map(format_bytes);
        write!(f, "{peak}: weights {weights}, gradients {gradients}, optimizer {optimizer}, activations {activations}")
    }
}

/// What a stage's blocks come to.
#[derive(Clone, Default)]
struct Holdings {
    /// Elements of weights as the rank reads them, and as its shards.
    whole: f64,
    sharded: f64,
    /// The elements of the largest layer that are in use at once.
    layer_in_use: f64,
    /// The bytes that each of its chunks saves for one micro-batch.
    saved: Vec<f64>,
    working_bytes: f64,
}

impl Pricer<'_> {
    pub(crate) fn stage_memories(&self, setup: &Setup, blocks: &Blocks) -> Vec<StageMemory> {
        let bytes = self.engine.weight_bytes(self.job, setup);
        let [shards, expert_shards] = [setup.shards(), setup.expert_shards()].map(|ranks| ranks as f64);
        let hold = |stage: &mut Holdings, block: &Block| {
            stage.whole += block.weights + block.expert_weights;
            stage.sharded += block.weights / shards + block.expert_weights / expert_shards;
        };
        let mut stages = vec![Holdings::default(); setup.pp];
        hold(&mut stages[0], &blocks.embedding);
        if setup.pp > 1 || !self.job.model.is_tied {
            hold(&mut stages[setup.pp - 1], &blocks.head);
        }
        for (stage, kinds) in self.chunks(setup) {
            let stage = &mut stages[stage];
            let mut saved = 0.0;
            for (position, &kind) in kinds.iter().enumerate() {
                let block = &blocks.layers[kind];
                let kept = block.saved_bytes[setup.mode_at(position) as usize];
                let made_again = block.saved_bytes[Recompute::None as usize] - kept;
                hold(stage, block);
                saved += kept;
                stage.working_bytes = stage.working_bytes.max(block.working_bytes + made_again);
                // Weights that a rank holds whole need room for only one expert's gradient at a time.
                let experts = if bytes.gathers_in_a_micro_batch > 0 { block.expert_weights } else { 0.0 };
                stage.layer_in_use = stage.layer_in_use.max(block.weights + experts);
            }
            stage.saved.push(saved);
        }
        let memory = |(position, stage): (usize, &Holdings)| {
            let state = |part: fn(&StateBytes) -> f64| {
                (stage.whole * part(&bytes.whole) + stage.sharded * part(&bytes.sharded)) as u64
            };
            let has_head = position + 1 == setup.pp;
            let in_use = stage.layer_in_use + if has_head { blocks.head.weights } else { 0.0 };
            let working = stage.working_bytes.max(if has_head { blocks.head.working_bytes } else { 0.0 });
            StageMemory {
                weights: state(|bytes| bytes.weights),
                gradients: state(|bytes| bytes.gradients),
                optimizer: state(|bytes| bytes.optimizer),
                saved: in_flight(setup, setup.accumulation(self.job), position, &stage.saved) as u64,
                working: (working + in_use * bytes.in_use) as u64,
            }
        };
        stages.iter().enumerate().map(memory).collect()
    }
}

/// The most bytes that a stage has saved at once, if each of its chunks saves so many for a micro-batch.
fn in_flight(setup: &Setup, micro_batches: usize, stage: usize, saved: &[f64]) -> f64 {
    let stages = setup.pp;
    let of_a_micro_batch: f64 = saved.iter().sum();
    match setup.schedule {
        Schedule::GPipe if stages > 1 => micro_batches as f64 * of_a_micro_batch,
        Schedule::Interleaved => {
            // The stage takes `stages` micro-batches through each chunk in turn, until its first backward pass is due.
            let forwards = (2 * (stages - stage - 1) + (saved.len() - 1) * stages + 1).min(micro_batches * saved.len());
            let at_first: f64 = (0..forwards).map(|turn| saved[turn / stages % saved.len()]).sum();
            at_first.max(forwards as f64 * of_a_micro_batch / saved.len() as f64)
        }
        _ => (stages - stage).min(micro_batches) as f64 * of_a_micro_batch,
    }
}
