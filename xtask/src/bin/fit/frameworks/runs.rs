//! Published runs of Megatron and torchtitan, as jobs with what each row states of its setup.

use std::path::Path;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use shardwright_comm::Cluster;
use shardwright_frameworks::{Choices, Engine, Job, Megatron, Torchtitan};
use shardwright_ir::{
    Architecture, ContextComm, DType, LatentSizes, LayerKind, MixtureSizes, Optimizer, Recompute, Schedule,
};

use crate::rows::read;

/// The vocabulary of a GPT-3-like model whose row gives none.
const GPT_VOCABULARY: usize = 51200;

/// A row of `parallel_runs.csv` or `training_runs.csv`. A blank is unknown.
#[derive(Clone, Deserialize)]
pub(super) struct Record {
    pub(super) suite: String,
    pub(super) sweep: String,
    pub(super) model: String,
    gpu: String,
    gpus: usize,
    #[serde(rename = "inter_GBps_per_node")]
    network: Option<f64>,
    seq_len: usize,
    micro_batch: Option<usize>,
    local_batch: Option<usize>,
    global_batch: Option<usize>,
    dp_replicate: Option<usize>,
    dp_shard: Option<usize>,
    zero_stage: Option<u8>,
    tp: Option<usize>,
    pp: Option<usize>,
    cp: Option<usize>,
    ep: Option<usize>,
    virtual_stages: Option<usize>,
    sequence_parallel: Option<u8>,
    async_tp: Option<u8>,
    recompute: String,
    compile: Option<u8>,
    attention: String,
    precision: String,
    schedule: Option<String>,
    pub(super) step_time_s: Option<f64>,
    pub(super) peak_mem_gib: Option<f64>,
    note: String,
}

/// A row of `models.csv` or `parallel_models.csv`.
#[derive(Deserialize)]
struct Shape {
    model: String,
    layers: usize,
    hidden: usize,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    ffn: usize,
    vocab: usize,
    gated_mlp: u8,
    tied_embeddings: u8,
    note: String,
    experts: Option<usize>,
    top_k: Option<usize>,
    expert_ffn: Option<usize>,
    shared_ffn: Option<usize>,
    dense_layers: Option<usize>,
}

pub(super) struct Run {
    pub(super) record: Record,
    pub(super) job: Job,
    pub(super) choices: Choices,
    /// The name of the fitted constants that its GPU uses.
    pub(super) gpu: &'static str,
}

impl Shape {
    /// The notes give what the columns lack: the sizes of latent attention, and the windows.
    fn architecture(&self) -> Architecture {
        let latent =
            LatentSizes { query_rank: Some(1536), rank: 512, plain_width: 128, rotary_width: 64, value_width: 128 };
        let layer = |index: usize| LayerKind {
            window: (self.note.contains("128-token window") && index.is_multiple_of(2)).then_some(128),
            is_routed: self.experts.is_some() && index >= self.dense_layers.unwrap_or(0),
        };
        Architecture {
            vocabulary: if self.vocab == 0 { GPT_VOCABULARY } else { self.vocab },
            hidden: self.hidden,
            layers: (0..self.layers).map(layer).collect(),
            heads: self.heads,
            kv_heads: self.kv_heads,
            head_width: self.head_dim,
            latent: self.note.contains("MLA").then_some(latent),
            inner: self.ffn,
            is_gated: self.gated_mlp == 1,
            mixture: self.experts.map(|experts| {
                let [groups, top_groups] = if self.model.starts_with("deepseek-v3") { [8, 4] } else { [1, 1] };
                MixtureSizes {
                    experts,
                    top: self.top_k.unwrap_or(1),
                    inner: self.expert_ffn.unwrap_or(self.ffn),
                    shared_inner: self.shared_ffn.unwrap_or(0),
                    groups,
                    top_groups,
                }
            }),
            has_head_norms: self.model.starts_with("qwen3"),
            is_tied: self.tied_embeddings == 1,
            ..Architecture::default()
        }
    }
}

impl Record {
    pub(super) fn is_torchtitan(&self) -> bool {
        ["torchtitan", "automodel"].contains(&self.suite.as_str())
    }

    pub(super) fn engine(&self) -> &'static dyn Engine {
        if self.is_torchtitan() { &Torchtitan } else { &Megatron }
    }

    /// Whether its time was worked out from a rate of FLOPs.
    pub(super) fn is_derived(&self) -> bool {
        self.note.starts_with("DERIVED")
    }

    /// Whether its GPU is torchtitan's own, with a lower limit on its power.
    pub(super) fn is_power_capped(&self) -> bool {
        self.gpu.ends_with("500W")
    }

    /// Whether it says what it recomputes. `selective_modules` does so only beside a note that names them.
    pub(super) fn states_its_recompute(&self) -> bool {
        !self.recompute.is_empty() && (self.recompute != "selective_modules" || self.note.contains("recompute"))
    }

    /// Whether its elementwise ops were not fused.
    pub(super) fn is_eager(&self) -> bool {
        self.is_torchtitan() && self.compile == Some(0)
    }

    /// The models that are left out of a fit together: one at any depth, or the GPTs of one paper.
    pub(super) fn family(&self) -> &str {
        let name = self.model.as_str();
        match name.split_once('-') {
            Some((paper @ ("sc21" | "mcore" | "zb"), _)) => paper,
            _ => name
                .rsplit_once("-l")
                .filter(|(_, depth)| depth.parse::<usize>().is_ok())
                .map_or(name, |(whole, _)| whole),
        }
    }

    /// Whether the targets describe it. They have no NVFP4, no FP8 scaled by rows, and no zero-bubble schedule.
    /// One row's `ep` is more than a stage's ranks.
    fn is_in_scope(&self) -> bool {
        !["foundry", "nanotron"].contains(&self.suite.as_str())
            && (self.gpus / self.pp.unwrap_or(1)).is_multiple_of(self.ep.unwrap_or(1))
            && !self.gpu.starts_with("GB300")
            && !["nvfp4", "fp8_rowwise"].contains(&self.precision.as_str())
            && !self.schedule.as_ref().is_some_and(|schedule| schedule.starts_with("zb"))
    }

    /// The name of its GPU's constants, and its cluster.
    fn cluster(&self) -> Result<(&'static str, Cluster)> {
        let (constants, preset, lines) = match self.gpu.as_str() {
            "A100-SXM-80GB" => ("a100", "a100-80g", ""),
            "H100-SXM" => ("h100", "h100", ""),
            "H200-SXM" => ("h100", "h200", ""),
            "H100-96GB-HBM2e-500W" => ("h100", "h100", "memory = \"96 GiB\"\nmemory_bandwidth = \"2400 GB/s\"\n"),
            "B200-SXM" => ("b200", "b200", ""),
            "B300-SXM" => ("b200", "b300", ""),
            "GB200-NVL72" => ("b200", "gb200", ""),
            other => bail!("there is no preset for the GPU `{other}`"),
        };
        let network = self.network.map(|rate| format!("[network]\nbandwidth_per_node = \"{rate} GB/s\"\n"));
        let text = format!("preset = \"{preset}:{}\"\n[device]\n{lines}{}", self.gpus, network.unwrap_or_default());
        Ok((constants, Cluster::from_toml(&text)?))
    }

    fn choices(&self) -> Choices {
        let is_sharded = self.dp_shard > Some(1);
        let schedule = self.schedule.as_deref().unwrap_or(&self.note);
        // Where they are silent, torchtitan's runs have its defaults of the time: as many micro-batches as stages, and two chunks.
        let has_defaults = self.is_torchtitan() && self.micro_batch.is_none();
        let default_micro_batch = self.local_batch.zip(self.pp).map(|(sequences, stages)| sequences / stages);
        let default_chunks = schedule.starts_with("interleaved").then_some(2);
        Choices {
            cp: self.cp,
            tp: self.tp,
            ep: self.ep,
            pp: self.pp,
            virtual_stages: if has_defaults { default_chunks } else { self.virtual_stages },
            schedule: match schedule {
                "1f1b" => Some(Schedule::OneForwardOneBackward),
                _ => schedule.starts_with("interleaved").then_some(Schedule::Interleaved),
            },
            micro_batch: if has_defaults { default_micro_batch } else { self.micro_batch },
            zero: self.zero_stage.or(Some(if is_sharded { 3 } else { 1 })),
            copies: self.dp_replicate.filter(|_| is_sharded),
            sequence_parallel: self.sequence_parallel.map(|is_on| is_on == 1),
            cp_comm: self.note.contains("Ulysses").then_some(ContextComm::AllToAll),
            recompute: match self.recompute.as_str() {
                "" if self.is_torchtitan() => None,
                "" | "none" => Some(Recompute::None),
                "full" => Some(Recompute::Full),
                _ => Some(Recompute::Selective),
            },
            ..Choices::default()
        }
    }

    fn into_run(self, shapes: &[Shape]) -> Result<Run> {
        let shape = shapes.iter().find(|shape| shape.model == self.model).context("no file has its model")?;
        let (gpu, cluster) = self.cluster()?;
        // The papers of 2021 to 2024 ran before Megatron could hide its collectives.
        let is_old = self.attention == "unfused" || self.suite == "zerobubble";
        let overlaps = if self.is_torchtitan() { self.async_tp != Some(0) } else { !is_old && self.suite != "simumax" };
        let job = Job {
            model: shape.architecture(),
            cluster,
            batch: self.global_batch.context("it has no batch")?,
            seq: self.seq_len,
            dtype: if self.precision == "fp16" { DType::F16 } else { DType::Bf16 },
            in_fp8: self.precision.contains("fp8"),
            overlaps,
            // Every run with experts forces an even routing, or pads to a capacity of 1.
            imbalance: 1.0,
            optimizer: Optimizer::AdamW,
            has_narrow_state: false,
        };
        Ok(Run { choices: self.choices(), record: self, job, gpu })
    }
}

impl std::fmt::Display for Record {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [tp, pp, cp, ep] = [self.tp, self.pp, self.cp, self.ep].map(|degree| degree.unwrap_or(1));
        write!(f, "{} with tp {tp}, pp {pp}, cp {cp}, ep {ep}", self.sweep)
    }
}

pub(super) fn load(folder: &Path) -> Result<Vec<Run>> {
    let mut shapes: Vec<Shape> = read(&folder.join("models.csv"), Ok)?;
    shapes.extend(read(&folder.join("parallel_models.csv"), Ok)?);
    let mut records: Vec<Record> = read(&folder.join("parallel_runs.csv"), Ok)?;
    records.extend(read(&folder.join("training_runs.csv"), Ok)?);
    let run = |record: Record| {
        let name = record.to_string();
        record.into_run(&shapes).with_context(|| format!("cannot read {name}"))
    };
    records.into_iter().filter(Record::is_in_scope).map(run).collect()
}
