//! The frameworks' rules, the costs against their published formulas, and the search against brute force.

mod costs;
mod rules;
mod search;

use shardwright_comm::Cluster;
use shardwright_frameworks::{Engine, Job, Megatron, Setup, Torchtitan};
use shardwright_ir::{ContextComm, DType, Optimizer, Recompute, Schedule};
use shardwright_models::{Model, Progress};

const ENGINES: [&dyn Engine; 2] = [&Megatron, &Torchtitan];

fn job(model: &str, cluster: &str, batch: usize, seq: usize) -> Job {
    Job {
        model: Model::open(model, Progress::default()).unwrap().architecture().unwrap(),
        cluster: Cluster::preset(cluster).unwrap(),
        batch,
        seq,
        dtype: DType::Bf16,
        in_fp8: false,
        overlaps: true,
        imbalance: 1.0,
        optimizer: Optimizer::AdamW,
        has_narrow_state: false,
    }
}

/// Even stages under 1F1B, with data parallelism on the other ranks, at the framework's usual ZeRO stage.
fn setup(engine: &dyn Engine, job: &Job, tp: usize, pp: usize) -> Setup {
    Setup {
        dp: job.cluster.devices() / (tp * pp),
        cp: 1,
        tp,
        ep: 1,
        expert_tp: 1,
        pp,
        chunks: vec![job.model.layers.len() / pp; pp],
        schedule: Schedule::OneForwardOneBackward,
        micro_batch: 1,
        zero: engine.offers().zero_stages[0],
        copies: 1,
        sequence_parallel: tp > 1,
        cp_comm: ContextComm::AllGather,
        recompute: Recompute::None,
        recomputed_layers: 0,
    }
}
