//! Megatron-LM, as of megatron-core 0.21 with Transformer Engine.

mod export;
mod model_flags;

use shardwright_base::Error;
use shardwright_ir::{ContextComm, Optimizer, Schedule};

use crate::engine::{Offers, Overlap, Piece, StateBytes, WeightBytes};
use crate::{Engine, Job, Rates, Setup};

/// Megatron-LM.
#[derive(Clone, Copy, Debug)]
pub struct Megatron;

impl Engine for Megatron {
    fn name(&self) -> &'static str {
        "Megatron"
    }

    fn offers(&self) -> &'static Offers {
        &Offers {
            zero_stages: &[1, 0, 3],
            cp_comms: &[ContextComm::Ring, ContextComm::AllToAll, ContextComm::AllGather],
            schedules: &[Schedule::OneForwardOneBackward, Schedule::Interleaved],
            splits_experts: true,
            shards_in_groups: false,
            recomputes_some_layers: true,
        }
    }

    fn objection(&self, job: &Job, setup: &Setup) -> Option<&'static str> {
        let is_interleaved = setup.schedule == Schedule::Interleaved;
        let has_windows = job.model.layers.iter().any(|layer| layer.window.is_some_and(|window| window < job.seq));
        let rules = [
            (setup.zero == 3 && setup.pp > 1, "its ZeRO 3 does not go with pipeline stages"),
            (setup.zero > 0 && job.optimizer == Optimizer::Sgd, "its ZeRO does not go with SGD"),
            (setup.copies > 1, "it shards the state over all replicas"),
            (setup.zero == 0 && job.has_narrow_state, "its 16-bit state needs ZeRO"),
            (
                is_interleaved && !setup.accumulation(job).is_multiple_of(setup.pp),
                "pp must divide the number of micro-batches, for the interleaved schedule",
            ),
            (is_interleaved && setup.pp == 2 && !job.overlaps, "two interleaved stages need --overlap on"),
            (setup.cp > 1 && setup.cp_comm == ContextComm::Ring && has_windows, "its ring attention takes no window"),
        ];
        rules.into_iter().find(|rule| rule.0).map(|rule| rule.1)
    }

    /// Under FP8, the two orientations of a weight take the place of its 16-bit copy.
    fn weight_bytes(&self, job: &Job, setup: &Setup) -> WeightBytes {
        let number = if job.has_narrow_state { 2.0 } else { 4.0 };
        let optimizer = 4.0 + number * job.optimizer.moments() as f64;
        let all = StateBytes { weights: 2.0, gradients: number, optimizer };
        // Transformer Engine adds a gradient straight into its sum, and hands autograd a 16-bit stand-in for each shape.
        let whole = WeightBytes { whole: all, in_use: 2.0, reduced: number, ..WeightBytes::default() };
        let gathered = if job.in_fp8 { 1.0 } else { 2.0 };
        match setup.zero {
            0 if job.in_fp8 => WeightBytes { whole: StateBytes { weights: 4.0, ..all }, ..whole },
            0 => whole,
            1 => WeightBytes {
                whole: StateBytes { optimizer: 0.0, ..all },
                sharded: StateBytes { optimizer, ..StateBytes::default() },
                gathered,
                ..whole
            },
            _ => WeightBytes {
                whole: StateBytes::default(),
                sharded: all,
                // Its own buffers, and those of the next layer.
                in_use: 2.0 * (2.0 + number),
                gathered,
                gathers_in_a_micro_batch: 2,
                ..whole
            },
        }
    }

    /// Its fused loss writes the gradient over the logits.
    fn bytes_per_logit(&self) -> f64 {
        2.0
    }

    fn selective(&self, job: &Job) -> &'static [Piece] {
        if job.model.experts().is_some() || job.model.latent.is_some() {
            &[Piece::ExpertActivation, Piece::LatentExpansion]
        } else {
            &[Piece::Attention]
        }
    }

    fn overlap(&self, job: &Job, setup: &Setup) -> Overlap {
        Overlap { weights: job.overlaps, stages: job.overlaps && setup.schedule == Schedule::Interleaved }
    }

    fn rates(&self) -> Rates {
        Rates::fitted("megatron")
    }

    fn export(&self, job: &Job, setup: &Setup, purpose: &str) -> Result<String, Error> {
        Ok(export::flags(job, setup, purpose))
    }
}

/// Flags in groups, one to a line.
#[derive(Default)]
struct Flags(String);

impl Flags {
    fn heading(&mut self, text: &str) {
        self.0 += &format!("\n# {text}\n");
    }

    fn set(&mut self, name: &str, value: impl std::fmt::Display) {
        self.0 += &format!("--{name} {value}\n");
    }

    fn switch(&mut self, name: &str, is_on: bool) {
        if is_on {
            self.0 += &format!("--{name}\n");
        }
    }
}
