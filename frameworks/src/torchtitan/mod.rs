//! torchtitan 0.4.0.

mod export;

use shardwright_base::Error;
use shardwright_ir::{ContextComm, DType, Optimizer, Schedule};

use crate::engine::{Offers, Overlap, Piece, StateBytes, WeightBytes};
use crate::{Engine, Job, Rates, Setup};

/// Its loss works on the tokens in so many chunks.
const LOSS_CHUNKS: f64 = 8.0;

/// torchtitan.
#[derive(Clone, Copy, Debug)]
pub struct Torchtitan;

impl Engine for Torchtitan {
    fn name(&self) -> &'static str {
        "torchtitan"
    }

    fn offers(&self) -> &'static Offers {
        &Offers {
            zero_stages: &[3, 2, 0],
            cp_comms: &[ContextComm::AllGather, ContextComm::AllToAll],
            schedules: &[Schedule::OneForwardOneBackward, Schedule::Interleaved, Schedule::GPipe],
            splits_experts: false,
            shards_in_groups: true,
            recomputes_some_layers: false,
        }
    }

    fn objection(&self, job: &Job, setup: &Setup) -> Option<&'static str> {
        let model = &job.model;
        let micro_batches = setup.accumulation(job);
        let rounds = (micro_batches / setup.pp).max(1);
        let is_staged = setup.pp > 1;
        let rules = [
            (job.dtype != DType::Bf16, "it trains in bf16"),
            (job.optimizer != Optimizer::AdamW, "it trains with AdamW"),
            (!model.key_heads().is_multiple_of(setup.tp), "tp must divide the KV heads"),
            (setup.cp > 1 && !job.seq.is_multiple_of(2 * setup.cp * setup.tp), "2 x cp x tp must divide the sequence"),
            (model.experts().is_some() && setup.ep < setup.tp, "ep must be at least tp"),
            (!(setup.shards() * setup.tp).is_multiple_of(setup.ep), "ep must divide the ranks that shard a weight"),
            (setup.ep > 1 && setup.shards() * setup.tp == 1, "ep needs sharded weights"),
            (setup.zero == 0 && setup.copies != setup.dp, "ZeRO 0 has a copy on every replica"),
            (is_staged && model.is_tied, "it has no pipeline stages for a model with tied embeddings"),
            (
                is_staged && setup.schedule != Schedule::GPipe && micro_batches < setup.pp,
                "its 1F1B needs at least as many micro-batches as stages",
            ),
            (
                setup.schedule == Schedule::Interleaved && !micro_batches.is_multiple_of(rounds),
                "its interleaved schedule needs micro-batches that divide into equal rounds",
            ),
        ];
        rules.into_iter().find(|rule| rule.0).map(|rule| rule.1)
    }

    /// `fully_shard` keeps shards in the type of the state, and computes on gathered bf16 copies.
    fn weight_bytes(&self, job: &Job, setup: &Setup) -> WeightBytes {
        let number = if job.has_narrow_state { 2.0 } else { 4.0 };
        let resharded = WeightBytes {
            whole: StateBytes::default(),
            sharded: StateBytes { weights: number, gradients: number, optimizer: 2.0 * number },
            // Its copy and the next layer's, its gradient, and the input of the reduction.
            in_use: 6.0 + number,
            gathered: 2.0,
            reduced: number,
            gathers_in_a_micro_batch: 2,
        };
        let kept = StateBytes { weights: 2.0, ..StateBytes::default() };
        match setup.zero {
            // A stage stays gathered, and its gradients unreduced, until its last micro-batch. Its shards have none before then.
            _ if setup.pp > 1 => WeightBytes {
                whole: StateBytes { gradients: number, ..kept },
                sharded: StateBytes { gradients: 0.0, ..resharded.sharded },
                in_use: 2.0 + number,
                gathers_in_a_micro_batch: 0,
                ..resharded
            },
            3 => resharded,
            _ => WeightBytes { whole: kept, in_use: 2.0 + number, gathers_in_a_micro_batch: 1, ..resharded },
        }
    }

    /// A chunk's logits, their f32 copy and its gradient.
    fn bytes_per_logit(&self) -> f64 {
        10.0 / LOSS_CHUNKS
    }

    fn selective(&self, _: &Job) -> &'static [Piece] {
        &[Piece::Norm, Piece::UpProjection, Piece::Activation, Piece::ExpertActivation]
    }

    /// FSDP's overlap has no switch.
    fn overlap(&self, _: &Job, setup: &Setup) -> Overlap {
        Overlap { weights: true, stages: setup.schedule == Schedule::Interleaved }
    }

    fn rates(&self) -> Rates {
        Rates::fitted("torchtitan")
    }

    fn export(&self, job: &Job, setup: &Setup, purpose: &str) -> Result<String, Error> {
        if job.in_fp8 {
            let cause = "the plan multiplies in FP8, for which torchtitan 0.4.0 has only MXFP8 with a nightly torchao";
            return Err(Error::bad(cause).help(
                "plan again with this plan's degrees and no --matmul-dtype, and add its converter to the recipe",
            ));
        }
        Ok(export::module(job, setup, purpose))
    }
}
