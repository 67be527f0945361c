//! Published training runs, each planned as it was run.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::json;
use shardwright::ir::{Mesh, Op, Phase, Recompute};
use shardwright::{Cluster, Model, Options, Program, Progress, Recipe, Style, TrainOptions, ZeroStage};

use crate::on_all_cores;

/// A row of `training_runs.csv`. A blank is unknown.
#[derive(Clone, Deserialize)]
pub(super) struct Run {
    pub(super) suite: String,
    pub(super) model: String,
    gpu: String,
    #[serde(rename = "inter_GBps_per_node")]
    network: Option<f64>,
    seq_len: usize,
    grad_accum: Option<usize>,
    global_batch: Option<usize>,
    gpus: usize,
    zero_stage: Option<u8>,
    tp: Option<usize>,
    pp: Option<usize>,
    cp: Option<usize>,
    sequence_parallel: Option<u8>,
    recompute: String,
    precision: String,
    status: String,
    pub(super) step_time_s: Option<f64>,
    pub(super) peak_mem_gib: Option<f64>,
}

/// A row of `models.csv`.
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
}

/// A run, and our program for it.
pub(super) struct Planned {
    pub(super) run: Run,
    /// Absent if only its memory is scored.
    program: Option<Program>,
    pub(super) peak_bytes: u64,
    pub(super) device_bytes: u64,
}

impl Shape {
    /// A model with a gated MLP is a Llama, and any other a GPT-2 with `positions` learned positions.
    fn config(&self, positions: usize) -> serde_json::Value {
        let Self { layers, hidden, heads, kv_heads, head_dim, ffn, vocab, .. } = self;
        let tied = self.tied_embeddings == 1;
        if self.gated_mlp == 1 {
            return json!({"model_type": "llama", "num_hidden_layers": layers, "hidden_size": hidden,
                "num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim, "intermediate_size": ffn,
                "vocab_size": vocab, "tie_word_embeddings": tied, "max_position_embeddings": positions});
        }
        json!({"model_type": "gpt2", "n_layer": layers, "n_embd": hidden, "n_head": heads, "n_inner": ffn, "vocab_size": vocab,
            "tie_word_embeddings": tied, "n_positions": positions, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0})
    }
}

impl Run {
    /// The name of the fitted constants that its GPU uses, its preset, and the lines that set it apart from that.
    fn hardware(&self) -> Result<(&'static str, &'static str, &'static str)> {
        Ok(match self.gpu.as_str() {
            "A100-SXM-40GB" => ("a100", "a100-40g", ""),
            "A100-SXM-80GB" => ("a100", "a100-80g", ""),
            "H100-SXM" => ("h100", "h100", ""),
            "H200-SXM" => ("h100", "h200", ""),
            "H100-96GB-HBM2e-500W" => ("h100", "h100", "memory = \"96 GiB\"\nmemory_bandwidth = \"2400 GB/s\"\n"),
            other => bail!("there is no preset for the GPU `{other}`"),
        })
    }

    pub(super) fn device(&self) -> &'static str {
        self.hardware().map_or("", |hardware| hardware.0)
    }

    /// Nanotron's runs reach a median utilisation of 7%, which says more of their setup than of the hardware.
    pub(super) fn is_timed(&self) -> bool {
        self.suite != "nanotron" && self.step_time_s.is_some()
    }

    /// `constants` are more lines for the device.
    fn cluster(&self, constants: &str) -> Result<Cluster> {
        let ((_, preset, lines), gpus) = (self.hardware()?, self.gpus);
        let network =
            self.network.map(|rate| format!("[network]\nbandwidth_per_node = \"{rate} GB/s\"\n")).unwrap_or_default();
        Ok(Cluster::from_toml(&format!("preset = \"{preset}:{gpus}\"\n[device]\n{lines}{constants}{network}"))?
            .with_tuned_attention())
    }

    fn plan(&self, config: &Path, constants: &str) -> Result<Planned> {
        let (tp, stage) = (self.tp.unwrap_or(1), self.zero_stage.context("no ZeRO stage")?);
        let (mut options, mut train, cluster) = (Options::default(), TrainOptions::default(), self.cluster(constants)?);
        train.recompute = Some(match self.recompute.as_str() {
            "selective_op" => Recompute::Selective,
            other => other.parse()?,
        });
        (train.zero, train.accumulate) = (Some(ZeroStage::new(stage)), self.grad_accum.or(Some(1)));
        options.recipe = Some(match (stage, tp) {
            (3, 1) => Recipe::Fsdp,
            (3, _) => Recipe::FsdpTp,
            (_, 1) => Recipe::Ddp,
            _ => Recipe::Tp,
        });
        if tp > 1 && self.sequence_parallel == Some(1) {
            options.hints.parallelize_module("model.layers.*.*_layernorm", Style::sequence_parallel(1));
        }
        options.mesh = Some(Mesh::new([("dp", self.gpus / tp), ("tp", tp)])?);
        (options.batch, options.seq, options.threads) = (self.global_batch, Some(self.seq_len), Some(1));
        // With no budget, so that a prediction that is too high shows.
        let device_bytes = cluster.memory();
        (options.train, options.cluster, options.memory) = (Some(train), Some(cluster), Some(u64::MAX));
        let planned = shardwright::plan(&Model::open(&config.to_string_lossy(), Progress::default())?, &options)?;
        let mut plan = planned.plan().clone();
        // Nanotron gathers a norm's output again in the backward pass, as Megatron does. With no budget, we would not.
        for (value, node) in
            planned.graph().values().zip(&mut plan.stages[0].nodes).filter(|_| self.suite == "nanotron")
        {
            if matches!(planned.graph().node(value).op(), Op::Norm { .. }) {
                Arc::make_mut(node).gradient.iter_mut().for_each(|gradient| gradient.regathers = true);
            }
        }
        let program = Program::new(planned.graph(), &plan, &self.cluster(constants)?)?;
        let (peak_bytes, program) = (program.memory().peak, self.is_timed().then_some(program));
        Ok(Planned { run: self.clone(), program, peak_bytes, device_bytes })
    }
}

impl std::fmt::Display for Run {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { model, gpus, gpu, seq_len, recompute, .. } = self;
        let [batch, count, tp] = [self.global_batch, self.grad_accum, self.tp].map(|figure| figure.unwrap_or(1));
        write!(
            f,
            "{model} on {gpus} x {gpu}, {batch} x {seq_len} tokens in {count} parts, tp={tp}, recompute {recompute}"
        )
    }
}

impl Planned {
    /// The predicted step, with these lines for the device.
    pub(super) fn seconds(&self, constants: &str) -> Result<f64> {
        let phases = [Phase::new("micro-batch", Vec::new(), self.run.grad_accum.unwrap_or(1))];
        Ok(self
            .program
            .as_ref()
            .context("the run is not timed")?
            .step_seconds(&self.run.cluster(constants)?, &phases)?)
    }
}

fn read<T: serde::de::DeserializeOwned>(path: &Path) -> Result<Vec<T>> {
    let rows = csv::Reader::from_path(path).and_then(|mut file| file.deserialize().collect());
    rows.with_context(|| format!("cannot read {}", path.display()))
}

/// Plans every bf16 run that finished, and that has no pipeline or context parallelism.
pub(super) fn load(folder: &Path, constants: &str) -> Result<Vec<Planned>> {
    let (mut runs, shapes): (Vec<Run>, Vec<Shape>) =
        (read(&folder.join("training_runs.csv"))?, read(&folder.join("models.csv"))?);
    runs.retain(|run| run.precision == "bf16" && run.status == "ok" && run.pp.unwrap_or(1) * run.cp.unwrap_or(1) == 1);
    let configs = tempfile::tempdir()?;
    let plan = |(index, run): (usize, &Run)| {
        let shape = shapes.iter().find(|shape| shape.model == run.model).context("models.csv lacks it")?;
        let path = configs.path().join(format!("{index}.json"));
        std::fs::write(&path, shape.config(run.seq_len).to_string())?;
        run.plan(&path, constants)
    };
    let numbered: Vec<(usize, &Run)> = runs.iter().enumerate().collect();
    on_all_cores(&numbered, |&(index, run)| plan((index, run)).with_context(|| format!("cannot plan {run}")))
}
