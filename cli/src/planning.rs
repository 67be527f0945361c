//! The flags that every command that plans takes.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use clap::Args;
use clap::builder::BoolishValueParser;
use shardwright::ir::{ContextComm, DType, Mesh, Optimizer, Precision, Recompute, Schedule};
use shardwright::{
    AnyPlan, Device, Options, PipelineDegree, PlanFile, Recipe, Target, TrainOptions, ZeroStage, open_cluster,
    parse_bytes,
};

use crate::Failure;
use crate::hints::HintFlags;

#[derive(Args)]
#[command(next_help_heading = "Planning")]
pub(crate) struct Planning {
    /// A Hugging Face name, a model folder, a config.json, an .onnx file, or a preset such as llama-3.1-8b; for `run`
    /// and `generate`, also a folder that `partition` wrote
    #[arg(help_heading = None)]
    pub(crate) model: String,
    /// Ranks on this machine [default: one a core or GPU]
    #[arg(long, value_name = "N", value_parser = positive)]
    ranks: Option<usize>,
    /// The kind of device that those ranks use [default: cpu]
    #[arg(long, value_name = "cpu|cuda")]
    device: Option<Device>,
    /// Plan for a preset such as h100:64, or for a TOML file
    #[arg(long, value_name = "CLUSTER")]
    cluster: Option<String>,
    /// Fix the mesh, as in dp=8,tp=8, and with it the rank count [default: searched]
    #[arg(long)]
    mesh: Option<Mesh>,
    /// Fix the degree of data parallelism; dp x cp x tp x pp is the rank count [default: searched]
    #[arg(long, value_name = "N", value_parser = positive)]
    dp: Option<usize>,
    /// Fix the degree of context parallelism, which splits the sequence [default: searched in training]
    #[arg(long, value_name = "N", value_parser = positive)]
    cp: Option<usize>,
    /// Fix the degree of tensor parallelism [default: searched]
    #[arg(long, value_name = "N", value_parser = positive)]
    tp: Option<usize>,
    /// Fix the degree of expert parallelism, which regroups ranks of dp x cp x tp [default: searched]
    #[arg(long, value_name = "N", value_parser = positive)]
    ep: Option<usize>,
    /// The number of pipeline stages, each of dp x cp x tp ranks [default: searched for megatron and torchtitan; else 1,
    /// unless only a pipeline fits]
    #[arg(long, value_name = "N|auto")]
    pp: Option<PipelineDegree>,
    /// The order in which the stages take a training step's micro-batches [default: searched]
    #[arg(long, value_name = "gpipe|1f1b|interleaved|zero-bubble")]
    schedule: Option<Schedule>,
    /// Chunks of layers on each stage; above 1 the schedule is interleaved [default: searched]
    #[arg(long, value_name = "V", value_parser = positive)]
    virtual_stages: Option<usize>,
    /// Whether tensor parallelism splits the sequence between the projections [default: searched]
    #[arg(long, value_name = "on|off", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    sequence_parallel: Option<bool>,
    /// How attention gets at the sequence that context parallelism splits, in training [default: searched]
    #[arg(long, value_name = "ring|all-gather|all-to-all")]
    cp_comm: Option<ContextComm>,
    /// Sequences or samples in a batch [default: 1, or the number of prompts]
    #[arg(long, value_name = "N", value_parser = positive)]
    batch: Option<usize>,
    /// Tokens in a prompt or a training sequence [default: 2048, the model's limit, or the longest prompt]
    #[arg(long, value_name = "N", value_parser = positive)]
    seq: Option<usize>,
    /// Decode steps [default: 64]
    #[arg(long, value_name = "N")]
    max_new_tokens: Option<usize>,
    /// The length of any other dynamic dim of a network's inputs, as in height=224
    #[arg(long, value_name = "NAME=N", value_parser = dim)]
    dim: Vec<(String, usize)>,
    /// The compute type: f32, bf16 or f16 [default: f32 on a CPU, bf16 on a GPU]
    #[arg(long)]
    dtype: Option<DType>,
    /// Price the projections' weights as stored so [default: the checkpoint's own]
    #[arg(long, value_name = "bf16|fp8|int8|int4|mxfp4|nvfp4")]
    weight_dtype: Option<Precision>,
    /// Price the KV cache as stored so [default: the checkpoint's own]
    #[arg(long, value_name = "bf16|fp8")]
    kv_dtype: Option<Precision>,
    /// Price the projections as multiplied so [default: the checkpoint's own, and bf16 in training]
    #[arg(long, value_name = "bf16|fp8")]
    matmul_dtype: Option<Precision>,
    /// Where experts are dealt out, the fullest rank's tokens over the mean [default: 1.2]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    expert_imbalance: Option<f64>,
    /// Budget per rank for everything. GB is 10^9; GiB and g are 2^30 [default: what a process can use of the device's]
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes, allow_hyphen_values = true)]
    memory: Option<u64>,
    /// Budget per rank for the weights alone
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes, allow_hyphen_values = true)]
    param_memory: Option<u64>,
    /// Plan a training step. --batch is then the whole step's
    #[arg(long)]
    train: bool,
    /// The ZeRO stage of every weight, along `dp` or as in 3@fsdp [default: auto, for each weight]
    #[arg(long, value_name = "0..3|auto", allow_negative_numbers = true)]
    zero: Option<Auto<ZeroStage>>,
    /// What layers compute again in the backward pass [default: auto, for each layer]
    #[arg(long, value_name = "none|selective|full|auto")]
    recompute: Option<Auto<Recompute>>,
    /// Micro-batches in a training step; it must divide the batch [default: searched]
    #[arg(long, value_name = "K", value_parser = positive)]
    accumulate: Option<usize>,
    /// Sequences in one replica's micro-batch, in place of --accumulate [default: searched]
    #[arg(long, value_name = "N", value_parser = positive)]
    micro_batch: Option<usize>,
    /// The optimizer to train with [default: adamw]
    #[arg(long, value_name = "adamw|sgd")]
    pub(crate) optimizer: Option<Optimizer>,
    /// Train a LoRA adapter of this rank on every projection, with all other weights frozen
    #[arg(long, value_name = "R", value_parser = positive)]
    lora_rank: Option<usize>,
    /// Whether Megatron or torchtitan hides its collectives behind compute, where it has a switch for that [default: on]
    #[arg(long, value_name = "on|off", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    overlap: Option<bool>,
    /// The type in which Megatron or torchtitan keeps gradients and the optimizer's moments [default: f32]
    #[arg(long, value_name = "f32|bf16")]
    state_dtype: Option<DType>,
    /// Follow a hand-written plan: ddp, fsdp, tp or fsdp+tp
    #[arg(long)]
    recipe: Option<Recipe>,
    #[command(flatten)]
    hints: HintFlags,
    /// Settle for the best plan so far after this long
    #[arg(long, value_name = "SECONDS", value_parser = seconds, allow_negative_numbers = true)]
    time_limit: Option<Duration>,
    /// Keep to plans that this engine can carry out, and price them as it runs them [default: native]
    #[arg(long, value_name = "native|torch|megatron|torchtitan")]
    target: Option<Target>,
    /// Also report the days to train on so many tokens, as in 15T or 300B
    #[arg(long, value_name = "N", value_parser = token_count, allow_negative_numbers = true)]
    tokens: Option<u64>,
    /// Also report the cost, at this price for one GPU-hour
    #[arg(long, value_name = "PRICE", value_parser = price, allow_negative_numbers = true)]
    price: Option<f64>,
    /// Use a saved plan in place of the other planning flags
    #[arg(long, value_name = "FILE")]
    plan: Option<PathBuf>,
}

/// A value, or `auto`.
#[derive(Clone)]
struct Auto<T>(Option<T>);

impl<T: FromStr> FromStr for Auto<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        Ok(Self(if text.trim().eq_ignore_ascii_case("auto") { None } else { Some(text.parse()?) }))
    }
}

impl Planning {
    /// Takes `--plan` away, if it names a setup of Megatron or torchtitan.
    pub(crate) fn take_setup(&mut self) -> Option<PathBuf> {
        self.plan.take_if(|path| AnyPlan::is_a_setup(path))
    }

    pub(crate) fn options(&self) -> Result<Options, Failure> {
        self.to_options(self.train)
    }

    /// The options with `--train` implied.
    pub(crate) fn training_options(&self) -> Result<Options, Failure> {
        self.to_options(true)
    }

    fn train_options(&self, train: bool) -> Result<Option<TrainOptions>, Failure> {
        let given = [
            ("--zero", self.zero.is_some()),
            ("--recompute", self.recompute.is_some()),
            ("--accumulate", self.accumulate.is_some()),
            ("--micro-batch", self.micro_batch.is_some()),
            ("--optimizer", self.optimizer.is_some()),
        ];
        if let Some((flag, _)) = given.iter().find(|flag| flag.1 && !train) {
            return Err(Failure::bad_input(format!("{flag} applies only to training\n  help: add --train")));
        }
        let mut options = TrainOptions::default();
        options.zero = self.zero.clone().and_then(|zero| zero.0);
        options.recompute = self.recompute.clone().and_then(|recompute| recompute.0);
        (options.accumulate, options.optimizer) = (self.accumulate, self.optimizer.unwrap_or_default());
        options.micro_batch = self.micro_batch;
        Ok(train.then_some(options))
    }

    fn to_options(&self, train: bool) -> Result<Options, Failure> {
        let mut options = Options::default();
        options.train = self.train_options(train)?;
        options.cluster = self.cluster.as_deref().map(open_cluster).transpose()?;
        if let (Some(spec), Some(cluster), Some(mesh)) = (&self.cluster, &options.cluster, &self.mesh)
            && !std::path::Path::new(spec).is_file()
        {
            if let Some(PipelineDegree::Exactly(stages @ 2..)) = self.pp.filter(|_| mesh.axis("pp").is_err()) {
                return Err(Failure::bad_input(format!(
                    "the mesh {mesh} conflicts with --pp {stages}\n  help: a mesh has all the ranks, so use --mesh pp={stages},{mesh}"
                )));
            }
            // A preset with no count takes the mesh's. One with a count must agree with it.
            if spec.contains(':') && cluster.devices() != mesh.ranks() {
                let (ranks, name) = (mesh.ranks(), spec.split(':').next().unwrap_or_default());
                return Err(Failure::bad_input(format!(
                    "the mesh {mesh} has {ranks} ranks, but the cluster is {cluster}\n  help: use --cluster {name}:{ranks}, or another mesh"
                )));
            }
            options.cluster = Some(cluster.with_devices(mesh.ranks()).map_err(shardwright::Error::from)?);
        }
        // A preset with no count is one node, unless the degrees need more.
        let stages = if let Some(PipelineDegree::Exactly(stages)) = self.pp { Some(stages) } else { None };
        let is_complete =
            [self.dp, self.cp, self.tp].iter().all(Option::is_some) && self.pp != Some(PipelineDegree::Auto);
        let by_degrees = [self.dp, self.cp, self.tp, stages].into_iter().flatten().fold(1, usize::saturating_mul);
        if let (Some(spec), Some(cluster), None) = (&self.cluster, &options.cluster, &self.mesh)
            && !std::path::Path::new(spec).is_file()
            && !spec.contains(':')
            && (!cluster.devices().is_multiple_of(by_degrees) || is_complete)
        {
            options.cluster = Some(cluster.with_devices(by_degrees).map_err(shardwright::Error::from)?);
        }
        options.dp = self.dp;
        options.cp = self.cp;
        options.tp = self.tp;
        options.ep = self.ep;
        options.pp = self.pp;
        options.schedule = self.schedule;
        options.virtual_stages = self.virtual_stages;
        options.sequence_parallel = self.sequence_parallel;
        options.cp_comm = self.cp_comm;
        options.weight_dtype = self.weight_dtype;
        options.kv_dtype = self.kv_dtype;
        options.matmul_dtype = self.matmul_dtype;
        options.expert_imbalance = self.expert_imbalance;
        options.lora_rank = self.lora_rank;
        options.overlap = self.overlap;
        options.state_dtype = self.state_dtype;
        options.tokens = self.tokens;
        options.price = self.price;
        options.plan = self.plan.as_deref().map(PlanFile::open).transpose()?;
        options.hints = self.hints.hints()?;
        options.target = self.target.unwrap_or_default();
        for (name, length) in &self.dim {
            if let Some(other) = options.dims.insert(name.clone(), *length).filter(|other| other != length) {
                return Err(Failure::bad_input(format!(
                    "--dim gives `{name}` as both {other} and {length}\n  help: drop one"
                )));
            }
        }
        options.device = self.device;
        options.mesh.clone_from(&self.mesh);
        (options.ranks, options.batch, options.seq) = (self.ranks, self.batch, self.seq);
        (options.max_new_tokens, options.dtype, options.recipe) = (self.max_new_tokens, self.dtype, self.recipe);
        (options.memory, options.param_memory, options.time_limit) = (self.memory, self.param_memory, self.time_limit);
        Ok(options)
    }
}

pub(crate) fn positive(text: &str) -> Result<usize, &'static str> {
    text.trim().parse().ok().filter(|&count| count > 0).ok_or("it must be a whole number above 0")
}

fn dim(text: &str) -> Result<(String, usize), &'static str> {
    let pair =
        text.rsplit_once('=').and_then(|(name, length)| Some((name.trim().to_owned(), length.trim().parse().ok()?)));
    pair.ok_or("it needs a name, `=` and a whole number, as in --dim height=224")
}

pub(crate) fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().trim_end_matches('s').parse().ok();
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).ok_or("it must be 0 or more seconds")
}

fn token_count(text: &str) -> Result<u64, &'static str> {
    let text = text.trim().replace('_', "").to_ascii_uppercase();
    let suffixes = [("K", 1e3), ("M", 1e6), ("B", 1e9), ("G", 1e9), ("T", 1e12), ("", 1.0)];
    let scaled = |(suffix, scale): (&str, f64)| Some(text.strip_suffix(suffix)?.trim().parse::<f64>().ok()? * scale);
    let count = suffixes.into_iter().find_map(scaled).filter(|count| (1.0..=1e18).contains(count));
    count.map(|count| count.round() as u64).ok_or("it must be a count from 1 to 1e18, such as 15T, 300B or 2e9")
}

pub(crate) fn price(text: &str) -> Result<f64, &'static str> {
    let price = text.trim().trim_start_matches('$').parse().ok();
    price.filter(|price: &f64| price.is_finite() && *price >= 0.0).ok_or("it must be a number such as 2.5")
}
