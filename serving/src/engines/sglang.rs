//! SGLang 1.0.1.

use shardwright_comm::Cluster;
use shardwright_ir::DType;

use super::{Checkpoint, Command, Launch, MIB, Server};
use crate::cost::MOST_DEEP_EP_SEQUENCES;
use crate::{Pricer, Rates, Replica, Role, Service};

/// What it sets aside by its own rule, in MiB: a fixed part, and a part for each token of a step and each GPU of the server.
const FIXED_MIB: f64 = 512.0;
const TOKEN_MIB: f64 = 1.5;
const GPU_MIB: f64 = 128.0;
/// The same for its CUDA graphs at their usual largest batch, and for DeepEP.
const GRAPHS_MIB: f64 = 1024.0;
const DEEP_EP_MIB: f64 = 2048.0;
/// The least that it sets aside of a GPU with over 60 GiB.
const LEAST_MIB: f64 = 10240.0;
/// It takes a decode pool's steps to have this many tokens.
const DECODE_TOKENS: usize = 2048;

/// SGLang.
#[derive(Clone, Copy, Debug)]
pub struct Sglang;

impl Server for Sglang {
    fn name(&self) -> &'static str {
        "SGLang 1.0.1"
    }

    fn objection(&self, service: &Service, replica: Replica) -> Option<&'static str> {
        let model = &service.model;
        let experts = model.experts().map(|mixture| mixture.experts);
        let spreads_groups = replica.dp > 1 && replica.gpus() > service.cluster.host_devices();
        let lacks_stages = matches!(model.model_type, "gemma2" | "gemma3_text" | "olmo2" | "olmoe" | "gpt2");
        let lacks_groups = matches!(model.model_type, "mixtral" | "olmoe");
        let rules = [
            (experts.is_some_and(|experts| !experts.is_multiple_of(replica.ep)), "ep must divide the experts"),
            (experts.is_none() && spreads_groups, "dp stays within one node, for a model with no experts"),
            (lacks_stages && replica.pp > 1, "its code for this family has no stages"),
            (lacks_groups && replica.dp > 1, "its code for this family has no data-parallel attention"),
        ];
        rules.into_iter().find(|rule| rule.0).map(|rule| rule.1)
    }

    /// Its pool for such layers is off, or by default nearly as large as that for the others.
    fn caches_only_windows(&self) -> bool {
        false
    }

    fn has_deep_ep(&self, _: Role) -> bool {
        true
    }

    /// Its fraction covers only the weights and the cache, and all the rest is the reserve.
    fn budget(&self, cluster: &Cluster) -> u64 {
        cluster.reported_memory()
    }

    fn reserve(&self, pricer: &Pricer<'_>) -> u64 {
        let tokens = if pricer.role == Role::Decode { DECODE_TOKENS } else { pricer.token_budget };
        let by_rule = FIXED_MIB + TOKEN_MIB * tokens as f64 + GPU_MIB * pricer.replica.gpus() as f64 + GRAPHS_MIB;
        let least = if pricer.service.cluster.memory() > 60 << 30 { LEAST_MIB } else { 0.0 };
        let deep_ep = if pricer.uses_deep_ep() { DEEP_EP_MIB } else { 0.0 };
        ((by_rule.max(least) + deep_ep) * MIB) as u64
    }

    fn token_budget(&self, service: &Service, replica: Replica) -> usize {
        let usual = match service.cluster.memory() >> 30 {
            ..35 => 2048,
            35..60 => 4096,
            _ => service.token_budget(),
        };
        // The groups of attention share one step's budget.
        if service.model.experts().is_some() { (usual / replica.dp).max(256) } else { usual }
    }

    fn rates(&self) -> Rates {
        Rates::fitted("sglang")
    }

    fn command(&self, launch: &Launch<'_>, checkpoint: &Checkpoint) -> Command {
        let Pricer { service, replica, role, memory, token_budget, .. } = launch.pricer;
        let mut command = Command::new("python3 -m sglang.launch_server --model-path", checkpoint);
        // With experts, one scheduler's settings are those of all groups together.
        let groups = if service.model.experts().is_some() { replica.dp } else { 1 };
        command.set("tp-size", groups * replica.tp);
        command.degree("pp-size", replica.pp);
        command.degree("dp-size", replica.dp / groups);
        command.degree("attn-dp-size", groups);
        command.degree("ep-size", replica.ep);
        if groups > 1 {
            command.raw("--enable-dp-lm-head");
        }
        if groups > 1 && replica.tp == 1 {
            command.set("moe-dense-tp-size", 1);
        }
        if launch.pricer.uses_deep_ep() {
            command.set("moe-a2a-backend", "deepep");
            let tokens = launch.batch.div_ceil(replica.dp).next_power_of_two().clamp(128, MOST_DEEP_EP_SEQUENCES);
            command.variable("SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK", tokens);
        }
        command.set("max-running-requests", groups * launch.batch.div_ceil(replica.dp));
        command.set("chunked-prefill-size", groups * token_budget);
        command.set("context-length", launch.context_len());
        command.set("mem-fraction-static", launch.share_of_memory(memory.weights + memory.cache()));
        command.set("dtype", if service.dtype == DType::F16 { "float16" } else { "bfloat16" });
        if checkpoint.is_rounded_to_fp8 {
            command.set("quantization", "fp8");
        }
        if service.stored.has_fp8_cache {
            command.set("kv-cache-dtype", "fp8_e4m3");
        }
        match role {
            Role::Both => command.raw("--enable-mixed-chunk"),
            Role::Prefill => command.set("disaggregation-mode", "prefill"),
            Role::Decode => command.set("disaggregation-mode", "decode"),
        }
        if launch.nodes() > 1 {
            command.set("nnodes", launch.nodes());
            command.raw(r#"--node-rank "${NODE_RANK:?}" --dist-init-addr "${HEAD:?}:20000""#);
        }
        command
    }

    fn router(&self) -> &'static str {
        "The two need Mooncake, and sglang-router in front."
    }
}
