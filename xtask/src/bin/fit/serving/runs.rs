//! Published runs of inference servers, each as the service and the replica that `size` would price.

use std::path::Path;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use shardwright_comm::Cluster;
use shardwright_ir::{DType, Precision};
use shardwright_models::{Model, Progress};
use shardwright_planner::{Deployment, SizeOptions};
use shardwright_serving::{Batch, Pricer, Rates, Replica, Role, Server, Service, Sglang, Vllm};

use crate::rows::{read, system};

/// The engines, by their names in the rows and in the file of constants.
pub(super) const ENGINES: [(&str, &str); 3] = [("vLLM", "vllm"), ("SGLang", "sglang"), ("TensorRT-LLM", "trtllm")];
/// InferenceMAX gives vLLM this share of a GPU.
const STATED_UTILIZATION: f64 = 0.9;
/// TensorRT-LLM's cache has this share of what is free once it has loaded the model.
const SHARE_OF_FREE_MEMORY: f64 = 0.9;

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Kind {
    Static,
    ClosedLoop,
    MaxThroughput,
}

#[derive(Deserialize)]
pub(super) struct Record {
    pub(super) suite: String,
    model: String,
    gpu: String,
    gpus: usize,
    tp: usize,
    attn_dp: usize,
    pp: usize,
    ep: usize,
    weight_dtype: String,
    kv_dtype: String,
    engine: String,
    input_len: f64,
    output_len: f64,
    min_len_ratio: Option<f64>,
    batch: Option<usize>,
    pub(super) kind: Kind,
    token_budget: Option<usize>,
    ttft_ms: Option<f64>,
    tpot_ms: Option<f64>,
    e2e_s: Option<f64>,
    tokens_per_s: Option<f64>,
    tokens_per_s_per_gpu: Option<f64>,
    #[serde(rename = "use")]
    purpose: String,
}

pub(super) struct Run {
    pub(super) record: Record,
    /// Models of nearly the same sizes are left out of a fit together.
    pub(super) family: &'static str,
    /// Its position in [`ENGINES`].
    pub(super) engine: usize,
    pub(super) service: Service,
}

/// The seconds to the first token and for each later one, and the seconds of a GPU for each output token.
#[derive(Clone, Copy, Default)]
pub(super) struct Figures {
    pub(super) ttft: Option<f64>,
    pub(super) tpot: Option<f64>,
    pub(super) gpu_seconds: Option<f64>,
}

/// The preset with a model's sizes, and its family.
fn preset_of(model: &str) -> Result<(&str, &'static str)> {
    Ok(match model {
        "llama-2-7b" | "mistral-7b" => (model, "7b"),
        "llama-3-8b" | "llama-3.1-8b" => ("llama-3.1-8b", "7b"),
        "llama-2-70b" => (model, "70b"),
        "llama-3-70b" | "llama-3.1-70b" | "llama-3.3-70b" => ("llama-3.1-70b", "70b"),
        "llama-3.1-405b" => (model, "405b"),
        "mixtral-8x7b" => (model, "mixtral"),
        "deepseek-r1" => ("deepseek-v3", "deepseek"),
        "gpt-oss-120b" => (model, "gpt-oss"),
        "qwen3-235b-a22b" | "qwen3-30b-a3b" => (model, "qwen3"),
        _ => bail!("no preset has the sizes of `{model}`; name one in the fit's serving/runs.rs"),
    })
}

/// The rows of servers that were bound by their GPUs.
pub(super) fn load(folder: &Path) -> Result<Vec<Run>> {
    let run = |record: Record| {
        let engine = ENGINES.iter().position(|engine| engine.0 == record.engine);
        let Some(engine) = engine.filter(|_| matches!(record.purpose.as_str(), "ok" | "tpot_only")) else {
            return Ok(None);
        };
        let (preset, family) = preset_of(&record.model)?;
        let service = Deployment::service(&Model::open(preset, Progress::default())?, &record.options()?)?;
        Ok(Some(Run { record, family, engine, service }))
    };
    Ok(read(&folder.join("serving_runs.csv"), run)?.into_iter().flatten().collect())
}

impl Record {
    fn options(&self) -> Result<SizeOptions> {
        let preset = if self.gpu == "A100-SXM-40GB" { "a100-40g" } else { system(&self.gpu)?.preset };
        let mean = f64::midpoint(self.min_len_ratio.unwrap_or(1.0), 1.0);
        let [input, output] = [self.input_len, self.output_len].map(|len| (mean * len).round() as usize);
        let mut options = SizeOptions::new(Cluster::preset(preset)?, input, output);
        let weights = match self.weight_dtype.as_str() {
            "fp16" => Precision::Bf16,
            "fp8_block" => Precision::Fp8,
            other => other.parse()?,
        };
        options.weight_dtype = Some(weights);
        options.dtype = Some(DType::Bf16);
        // NVIDIA's quantised checkpoints have an FP8 cache, and its tables do not say so.
        let has_fp8_cache = self.kv_dtype == "fp8"
            || (self.kv_dtype.is_empty() && self.suite == "trtllm-offline" && weights != Precision::Bf16);
        options.kv_dtype = Some(if has_fp8_cache { Precision::Fp8 } else { Precision::Bf16 });
        if self.engine == "vLLM" {
            options.memory = Some((STATED_UTILIZATION * options.cluster.reported_memory() as f64) as u64);
        }
        Ok(options)
    }
}

impl Run {
    /// TensorRT-LLM is priced as vLLM, with its own rule for the cache.
    pub(super) fn pricer(&self) -> Pricer<'_> {
        let Record { tp, attn_dp, pp, ep, .. } = self.record;
        let server: &dyn Server = if self.record.engine == "SGLang" { &Sglang } else { &Vllm };
        let mut pricer = Pricer::new(server, &self.service, Replica { dp: attn_dp, tp, pp, ep }, Role::Both);
        pricer.token_budget = self.record.token_budget.unwrap_or(pricer.token_budget);
        if self.record.engine == "TensorRT-LLM" {
            let memory = &mut pricer.memory;
            let taken = memory.weights + memory.reserve;
            let free = self.service.cluster.reported_memory().saturating_sub(taken);
            memory.budget = taken + (SHARE_OF_FREE_MEMORY * free as f64) as u64;
        }
        pricer
    }

    pub(super) fn measured(&self) -> Figures {
        let record = &self.record;
        let ttft = record.ttft_ms.filter(|_| record.purpose == "ok").map(|ms| ms / 1e3);
        let tpot = record.tpot_ms.map(|ms| ms / 1e3);
        if record.kind == Kind::ClosedLoop {
            return Figures { ttft, tpot, gpu_seconds: None };
        }
        let tokens = record.batch.unwrap_or(1) as f64 * record.output_len;
        let rate = record.tokens_per_s.or(record.e2e_s.map(|seconds| tokens / seconds));
        let rate_of_a_gpu = record.tokens_per_s_per_gpu.or(rate.map(|rate| rate / record.gpus as f64));
        Figures { ttft, tpot: None, gpu_seconds: rate_of_a_gpu.map(f64::recip) }
    }

    pub(super) fn predicted_at(&self, pricer: &mut Pricer<'_>, rates: Rates) -> Result<Figures> {
        pricer.rates = rates;
        let record = &self.record;
        let output = self.service.output_len as f64;
        let gpu_seconds = |requests_a_second: f64| Some(record.gpus as f64 / (requests_a_second * output));
        if record.kind == Kind::Static {
            let batch = record.batch.context("a static run states its batch")? as f64;
            let [prefill, decode] = self.static_steps(pricer, batch);
            let gpu_seconds = gpu_seconds(batch / (prefill + (output - 1.0) * decode));
            return Ok(Figures { ttft: Some(prefill), tpot: Some(decode), gpu_seconds });
        }
        let room = pricer.most_running();
        if room == 0 {
            bail!("{self} is predicted to have no room for a request");
        }
        let point = pricer.closed_loop(record.batch.unwrap_or(room));
        Ok(Figures { ttft: Some(point.ttft), tpot: Some(point.tpot), gpu_seconds: gpu_seconds(point.rate) })
    }

    /// The prefill of a whole batch, and one of its decode steps.
    fn static_steps(&self, pricer: &Pricer<'_>, batch: f64) -> [f64; 2] {
        let [input, output] = [self.service.input_len, self.service.output_len].map(|len| len as f64);
        let prefill = Batch { prompt_tokens: batch * input, ..Batch::default() };
        let decode = Batch { decodes: batch, context: input + output / 2.0, ..Batch::default() };
        [prefill, decode].map(|batch| pricer.step_seconds(&batch))
    }
}

impl std::fmt::Display for Run {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Record { model, gpus, gpu, engine, weight_dtype, input_len, output_len, batch, .. } = &self.record;
        write!(f, "{model} in {weight_dtype} on {gpus} x {gpu} under {engine}, {input_len} in and {output_len} out")?;
        batch.iter().try_for_each(|batch| write!(f, ", batch {batch}"))
    }
}
