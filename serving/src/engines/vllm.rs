//! vLLM 0.35.

use shardwright_comm::Cluster;
use shardwright_ir::DType;

use super::{Checkpoint, Command, Launch, MIB, Server};
use crate::{Pricer, Rates, Replica, Role, Service};

/// Its default `--gpu-memory-utilization`, for a cache of a fixed size.
const UTILIZATION: f64 = 0.92;
/// What lies outside PyTorch's allocator: the CUDA graphs and the kernels' workspaces, and on several GPUs NCCL's buffers.
const GRAPHS_MIB: f64 = 1024.0;
const NCCL_MIB: f64 = 1024.0;

/// vLLM.
#[derive(Clone, Copy, Debug)]
pub struct Vllm;

impl Server for Vllm {
    fn name(&self) -> &'static str {
        "vLLM 0.35"
    }

    fn objection(&self, service: &Service, replica: Replica) -> Option<&'static str> {
        let host = service.cluster.host_devices();
        let spreads_groups = replica.dp > 1 && replica.gpus() > host;
        let packs = host.is_multiple_of(replica.tp) || replica.tp.is_multiple_of(host);
        let rules = [
            (replica.ep > 1 && replica.ep != replica.stage_ranks(), "ep must be 1, or dp x tp"),
            // It keeps a group's stages together, so each stage's experts would be spread over all the nodes.
            (spreads_groups && replica.pp > 1, "dp beside stages stays within one node"),
            (spreads_groups && !packs, "tp must divide a node, for dp on several"),
        ];
        rules.into_iter().find(|rule| rule.0).map(|rule| rule.1)
    }

    fn caches_only_windows(&self) -> bool {
        true
    }

    /// A server takes one of DeepEP's two kinds of kernel, and each suits only one phase.
    fn has_deep_ep(&self, role: Role) -> bool {
        role != Role::Both
    }

    fn budget(&self, cluster: &Cluster) -> u64 {
        (UTILIZATION * cluster.reported_memory() as f64) as u64
    }

    /// It measures the activations of a trial step.
    fn reserve(&self, pricer: &Pricer<'_>) -> u64 {
        let outside = GRAPHS_MIB + if pricer.replica.gpus() > 1 { NCCL_MIB } else { 0.0 };
        (pricer.activation_bytes() + outside * MIB) as u64
    }

    fn rates(&self) -> Rates {
        Rates::fitted("vllm")
    }

    fn command(&self, launch: &Launch<'_>, checkpoint: &Checkpoint) -> Command {
        let Pricer { service, replica, role, memory, token_budget, .. } = launch.pricer;
        let mut command = Command::new("vllm serve", checkpoint);
        command.set("tensor-parallel-size", replica.tp);
        command.degree("pipeline-parallel-size", replica.pp);
        command.degree("data-parallel-size", replica.dp);
        if replica.ep > 1 {
            command.raw("--enable-expert-parallel");
        }
        let sequences = launch.batch.div_ceil(replica.dp);
        let mut tokens = token_budget;
        if launch.pricer.uses_deep_ep() {
            let kernels = if role == Role::Decode { "deepep_low_latency" } else { "deepep_high_throughput" };
            command.set("all2all-backend", kernels);
            // The buffers of the kernels for decoding grow with the budget.
            tokens = if role == Role::Decode { sequences } else { tokens };
        }
        command.set("max-num-seqs", sequences);
        command.set("max-num-batched-tokens", tokens);
        command.set("max-model-len", launch.context_len());
        command.set("gpu-memory-utilization", launch.share_of_memory(memory.budget));
        command.set("dtype", if service.dtype == DType::F16 { "float16" } else { "bfloat16" });
        if checkpoint.is_rounded_to_fp8 {
            command.set("quantization", "fp8_per_tensor");
        }
        if service.stored.has_fp8_cache {
            command.set("kv-cache-dtype", "fp8");
        }
        if role != Role::Both {
            let side = if role == Role::Prefill { "kv_producer" } else { "kv_consumer" };
            command.raw(&format!(r#"--kv-transfer-config '{{"kv_connector": "NixlConnector", "kv_role": "{side}"}}'"#));
        }
        if launch.nodes() > 1 {
            command.set("nnodes", launch.nodes());
            command.raw(r#"--node-rank "${NODE_RANK:?}" --master-addr "${HEAD:?}""#);
            command.raw(r#"$([ "$NODE_RANK" = 0 ] || echo --headless)"#);
        }
        command
    }

    fn router(&self) -> &'static str {
        "The two need NIXL, and a router in front such as vllm-router."
    }
}
