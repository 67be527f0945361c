//! What `size` is asked.

use std::time::Duration;

use shardwright_base::{Error, ensure};
use shardwright_comm::{Cluster, format_bytes};
use shardwright_ir::{DType, Precision};
use shardwright_serving::{Choices, Demand, Limits};
use shardwright_targets::Target;

/// The most tokens of a prompt or an answer, the most clients, and the highest rate.
const MOST: usize = 1 << 24;

/// A load to size a deployment for. The fields are the flags of `shardwright size`.
///
/// With a `rate`, the answer has the fewest GPUs that take it. Otherwise it has the most throughput from the cluster's.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SizeOptions {
    /// The GPUs. With a `rate`, only their kind counts.
    pub cluster: Cluster,
    /// The mean tokens of a prompt.
    pub input_len: usize,
    /// The mean tokens of an answer.
    pub output_len: usize,
    /// The most that the mean time to the first token may be.
    pub ttft: Option<Duration>,
    /// The same for each later token.
    pub tpot: Option<Duration>,
    /// The requests that arrive in a second.
    pub rate: Option<f64>,
    /// With a `rate`, the most GPUs that the answer may have.
    pub most_gpus: Option<usize>,
    /// In place of a rate, so many clients that each send a request when their last is answered.
    pub concurrency: Option<usize>,
    /// Fixes a replica's groups that have their own sequences. With experts, that is data-parallel attention.
    pub dp: Option<usize>,
    /// Fixes a replica's tensor parallelism.
    pub tp: Option<usize>,
    /// Fixes its pipeline stages.
    pub pp: Option<usize>,
    /// Fixes the parts that its experts are dealt into.
    pub ep: Option<usize>,
    /// Fixes whether prefill and decode have pools of their own.
    pub disaggregate: Option<bool>,
    /// The compute type: bf16 by default, or f16.
    pub dtype: Option<DType>,
    /// The storage of the projections' weights, in place of the checkpoint's own. FP8 also multiplies in FP8 on a GPU that can.
    pub weight_dtype: Option<Precision>,
    /// That of the KV cache.
    pub kv_dtype: Option<Precision>,
    /// What the projections multiply in.
    pub matmul_dtype: Option<Precision>,
    /// Where experts are dealt out, the fullest rank's tokens over the mean.
    pub expert_imbalance: Option<f64>,
    /// The bytes of each GPU that the engine may take, in place of its own default.
    pub memory: Option<u64>,
    /// [`Target::Vllm`] by default, or [`Target::Sglang`].
    pub target: Target,
    /// The price of a GPU-hour, for the cost of a million tokens.
    pub price: Option<f64>,
}

impl SizeOptions {
    /// The most throughput from a cluster under vLLM, with no limit on latency.
    pub fn new(cluster: Cluster, input_len: usize, output_len: usize) -> Self {
        Self {
            cluster,
            input_len,
            output_len,
            ttft: None,
            tpot: None,
            rate: None,
            most_gpus: None,
            concurrency: None,
            dp: None,
            tp: None,
            pp: None,
            ep: None,
            disaggregate: None,
            dtype: None,
            weight_dtype: None,
            kv_dtype: None,
            matmul_dtype: None,
            expert_imbalance: None,
            memory: None,
            target: Target::Vllm,
            price: None,
        }
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        ensure!(!self.cluster.is_cpu(), "`size` needs GPUs, and the cluster is {}", self.cluster; "give a --cluster such as h100");
        let lengths = [("input-len", Some(self.input_len)), ("output-len", Some(self.output_len))];
        for (flag, count) in lengths.into_iter().chain([("concurrency", self.concurrency)]).chain(self.degrees()) {
            ensure!(count.is_none_or(|count| (1..=MOST).contains(&count)), "--{flag} must be from 1 to {MOST}");
        }
        ensure!(
            self.rate.is_none_or(|rate| rate > 0.0 && rate <= MOST as f64),
            "--rate must be above 0 and at most {MOST}";
            "give the requests of a second, such as 20 or 0.5"
        );
        for (flag, limit) in [("--ttft", self.ttft), ("--tpot", self.tpot)] {
            ensure!(limit != Some(Duration::ZERO), "{flag} must be above 0"; "give a time such as 30ms or 2s");
        }
        ensure!(self.rate.is_none() || self.concurrency.is_none(), "--rate conflicts with --concurrency"; "drop one of them");
        if self.disaggregate == Some(true) {
            let cause = "--disaggregate on conflicts with";
            ensure!(self.concurrency.is_none(), "{cause} --concurrency, which is predicted for one pool"; "use --rate, or drop one of them");
            ensure!(self.output_len > 1, "{cause} --output-len 1, which leaves nothing to decode"; "drop --disaggregate");
        }
        ensure!(
            self.price.is_none_or(|price| price.is_finite() && price >= 0.0),
            "the price must be a number that is not negative";
            "give one such as --price 2.5"
        );
        ensure!(
            matches!(self.dtype, None | Some(DType::Bf16 | DType::F16)),
            "a server is priced only in 16 bits";
            "use --dtype bf16, and --weight-dtype for narrower weights"
        );
        ensure!(
            self.memory.is_none_or(|bytes| bytes <= self.cluster.memory()),
            "--memory is more than the GPU's {}", format_bytes(self.cluster.memory());
            "lower it, or drop it"
        );
        Ok(())
    }

    /// The degrees that can be given, by their flags.
    pub(super) fn degrees(&self) -> [(&'static str, Option<usize>); 4] {
        [("dp", self.dp), ("tp", self.tp), ("pp", self.pp), ("ep", self.ep)]
    }

    /// The most GPUs of an answer. No cluster has over 2^20.
    pub(super) fn gpu_limit(&self) -> usize {
        self.most_gpus.filter(|_| self.rate.is_some()).unwrap_or(usize::MAX).min(1 << 20)
    }

    pub(super) fn choices(&self) -> Choices {
        let disaggregated = if self.concurrency.is_some() { Some(false) } else { self.disaggregate };
        Choices { dp: self.dp, tp: self.tp, pp: self.pp, ep: self.ep, disaggregated }
    }

    #[doc(hidden)]
    pub fn limits(&self) -> Limits {
        Limits { ttft: self.ttft.map(|time| time.as_secs_f64()), tpot: self.tpot.map(|time| time.as_secs_f64()) }
    }

    #[doc(hidden)]
    pub fn demand(&self) -> Demand {
        let gpus = self.cluster.devices();
        match (self.rate, self.concurrency) {
            (Some(rate), _) => Demand::Rate(rate),
            (None, Some(clients)) => Demand::Clients { clients, gpus },
            (None, None) => Demand::Gpus(gpus),
        }
    }
}
