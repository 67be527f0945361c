//! A setup as the flags of `pretrain_gpt.py`.

use shardwright_ir::{ContextComm, DType, Optimizer, Recompute};

use super::{Flags, Megatron, model_flags};
use crate::engine::Piece;
use crate::{Engine, Job, Setup};

pub(super) fn flags(job: &Job, setup: &Setup, purpose: &str) -> String {
    // With one queue to the GPU, a collective starts before the matmul that it is to run beside. FSDP needs many.
    let queues = if setup.zero == 3 { 32 } else { 1 };
    let mut flags = Flags(format!(
        "# Flags of Megatron-LM's pretrain_gpt.py, for megatron-core 0.21 with Transformer Engine 2.19 or later.\n\
         # {purpose}\n\
         #\n\
         # Start {ranks} ranks, and add your flags for the data, the tokenizer and the learning rate:\n\
         #   export CUDA_DEVICE_MAX_CONNECTIONS={queues}\n\
         #   grep -v '^#' THIS_FILE | xargs torchrun TORCHRUN_FLAGS pretrain_gpt.py YOUR_FLAGS\n",
        ranks = job.cluster.devices(),
    ));
    parallelism(&mut flags, job, setup);
    batch(&mut flags, job, setup);
    memory(&mut flags, job, setup);
    overlap(&mut flags, job, setup);
    model_flags::write(&mut flags, &job.model);
    flags.0
}

fn parallelism(flags: &mut Flags, job: &Job, setup: &Setup) {
    flags.heading(&format!("Parallelism. Data parallelism takes the other ranks, and is {}.", setup.dp));
    flags.set("tensor-model-parallel-size", setup.tp);
    flags.switch("sequence-parallel", setup.sequence_parallel);
    flags.set("context-parallel-size", setup.cp);
    if setup.cp > 1 {
        let kind = match setup.cp_comm {
            ContextComm::Ring => "p2p",
            ContextComm::AllGather => "all_gather",
            _ => "a2a",
        };
        flags.set("cp-comm-type", kind);
    }
    flags.set("pipeline-model-parallel-size", setup.pp);
    if setup.chunks.iter().any(|&layers| layers != setup.chunks[0]) {
        flags.set("pipeline-model-parallel-layout", format!("'{}'", layout(&setup.chunks)));
    } else if setup.virtual_stages() > 1 {
        flags.set("num-virtual-stages-per-pipeline-rank", setup.virtual_stages());
    }
    if job.model.experts().is_some() {
        flags.set("expert-model-parallel-size", setup.ep);
        flags.set("expert-tensor-parallel-size", setup.expert_tp);
        flags.set("moe-token-dispatcher-type", if setup.uses_deep_ep(job) { "flex" } else { "alltoall" });
        if setup.uses_deep_ep(job) {
            // HybridEP is DeepEP's branch for an NVLink domain of more than 8 GPUs.
            flags.set(
                "moe-flex-dispatcher-backend",
                if job.cluster.devices_per_node() > 8 { "hybridep" } else { "deepep" },
            );
        }
        flags.switch("moe-grouped-gemm", true);
        flags.switch("moe-permute-fusion", true);
    }
}

/// As in `Et*3|t*4|t*4|t*2L`: the embedding, each chunk's layers, and the loss.
fn layout(chunks: &[usize]) -> String {
    let of_chunk = |&layers: &usize| if layers < 2 { "t".repeat(layers) } else { format!("t*{layers}") };
    format!("E{}L", chunks.iter().map(of_chunk).collect::<Vec<_>>().join("|"))
}

fn batch(flags: &mut Flags, job: &Job, setup: &Setup) {
    flags.heading("The batch, and its types.");
    flags.set("seq-length", job.seq);
    flags.set("micro-batch-size", setup.micro_batch);
    flags.set("global-batch-size", job.batch);
    flags.switch(if job.dtype == DType::F16 { "fp16" } else { "bf16" }, true);
    flags.switch("accumulate-allreduce-grads-in-fp32", job.dtype == DType::F16);
    if job.in_fp8 {
        flags.set("fp8-format", "hybrid");
        flags.set("fp8-recipe", "tensorwise");
        flags.switch("fp8-param-gather", setup.zero > 0);
    }
}

fn memory(flags: &mut Flags, job: &Job, setup: &Setup) {
    flags.heading("What a rank holds.");
    if job.optimizer == Optimizer::Sgd {
        flags.set("optimizer", "sgd");
        flags.set("sgd-momentum", 0);
    }
    flags.switch("use-distributed-optimizer", setup.zero > 0);
    if setup.zero == 3 {
        flags.switch("use-megatron-fsdp", true);
        flags.set("data-parallel-sharding-strategy", "optim_grads_params");
        flags.set("ckpt-format", "fsdp_dtensor");
    }
    if job.has_narrow_state {
        flags.switch("use-precision-aware-optimizer", true);
        flags.switch("grad-reduce-in-bf16", true);
        for part in ["main-grads", "exp-avg", "exp-avg-sq"] {
            flags.set(&format!("{part}-dtype"), "bf16");
        }
    }
    flags.switch("cross-entropy-loss-fusion", true);
    flags.set("cross-entropy-fusion-impl", "te");
    match setup.recompute {
        Recompute::Full => {
            flags.set("recompute-granularity", "full");
            flags.set("recompute-method", "block");
            flags.set("recompute-num-layers", setup.recomputed_layers);
        }
        Recompute::Selective => {
            let module = |piece: &Piece| match piece {
                Piece::ExpertActivation => job.model.experts().map(|_| "moe_act"),
                Piece::LatentExpansion => job.model.latent.map(|_| "mla_up_proj"),
                _ => Some("core_attn"),
            };
            let modules: Vec<&str> = Megatron.selective(job).iter().filter_map(module).collect();
            flags.set("recompute-granularity", "selective");
            flags.set("recompute-modules", modules.join(" "));
        }
        _ => {}
    }
}

fn overlap(flags: &mut Flags, job: &Job, setup: &Setup) {
    let overlap = Megatron.overlap(job, setup);
    flags.heading(if job.overlaps {
        "Collectives that run beside compute."
    } else {
        "No collective runs beside compute."
    });
    flags.switch("overlap-grad-reduce", overlap.weights);
    flags.switch("overlap-param-gather", overlap.weights && setup.zero > 0);
    flags.switch("tp-comm-overlap", setup.overlaps_tensor_collectives(job));

    flags.switch("no-overlap-p2p-communication", setup.virtual_stages() > 1 && !overlap.stages);
}
