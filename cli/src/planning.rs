//! The flags that every command that plans takes.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use shardwright::ir::{DType, Mesh};
use shardwright::{Options, PlanFile, Recipe, open_cluster, parse_bytes};

use crate::Failure;
use crate::hints::HintFlags;

#[derive(Args)]
#[command(next_help_heading = "Planning")]
pub(crate) struct Planning {
    /// A Hugging Face name, a model folder, a config.json, or a preset such as llama-3.1-8b
    #[arg(help_heading = None)]
    pub(crate) model: String,
    /// Ranks on this machine [default: one a core]
    #[arg(long, value_name = "N", value_parser = positive)]
    ranks: Option<usize>,
    /// The kind of device that those ranks use
    #[arg(long, value_name = "cpu", value_parser = device, conflicts_with = "cluster")]
    device: Option<()>,
    /// Plan for a preset such as h100:64, or for a TOML file
    #[arg(long, value_name = "CLUSTER")]
    cluster: Option<String>,
    /// Fix the mesh, as in dp=8,tp=8, and with it the rank count [default: searched]
    #[arg(long)]
    mesh: Option<Mesh>,
    /// Sequences in a batch [default: 1, or the number of prompts]
    #[arg(long, value_name = "N", value_parser = positive)]
    batch: Option<usize>,
    /// Tokens in a prompt [default: 2048, the model's limit, or the longest prompt]
    #[arg(long, value_name = "N", value_parser = positive)]
    seq: Option<usize>,
    /// Decode steps [default: 64]
    #[arg(long, value_name = "N")]
    max_new_tokens: Option<usize>,
    /// The compute type: f32, bf16 or f16 [default: f32 on a CPU, bf16 on a GPU]
    #[arg(long)]
    dtype: Option<DType>,
    /// Budget per rank for everything. GB is 10^9; GiB and g are 2^30 [default: the device's]
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes, allow_hyphen_values = true)]
    memory: Option<u64>,
    /// Budget per rank for the weights alone
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes, allow_hyphen_values = true)]
    param_memory: Option<u64>,
    /// Follow a hand-written plan: ddp, fsdp, tp or fsdp+tp
    #[arg(long)]
    recipe: Option<Recipe>,
    #[command(flatten)]
    hints: HintFlags,
    /// Settle for the best plan so far after this long
    #[arg(long, value_name = "SECONDS", value_parser = seconds, allow_negative_numbers = true)]
    time_limit: Option<Duration>,
    /// Use a saved plan in place of the other planning flags
    #[arg(long, value_name = "FILE")]
    plan: Option<PathBuf>,
}

impl Planning {
    pub(crate) fn options(&self) -> Result<Options, Failure> {
        let mut options = Options::default();
        options.cluster = self.cluster.as_deref().map(open_cluster).transpose()?;
        if let (Some(spec), Some(cluster), Some(mesh)) = (&self.cluster, &options.cluster, &self.mesh)
            && !std::path::Path::new(spec).is_file()
        {
            // A preset with no count takes the mesh's. One with a count must agree with it.
            if spec.contains(':') && cluster.devices() != mesh.ranks() {
                let (ranks, name) = (mesh.ranks(), spec.split(':').next().unwrap_or_default());
                return Err(Failure::bad_input(format!(
                    "the mesh {mesh} has {ranks} ranks, but the cluster is {cluster}\n  help: use --cluster {name}:{ranks}, or another mesh"
                )));
            }
            options.cluster = Some(cluster.with_devices(mesh.ranks()).map_err(shardwright::Error::from)?);
        }
        options.plan = self.plan.as_deref().map(PlanFile::open).transpose()?;
        options.hints = self.hints.hints()?;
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

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().trim_end_matches('s').parse().ok();
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).ok_or("it must be 0 or more seconds")
}

pub(crate) fn device(text: &str) -> Result<(), &'static str> {
    match text {
        "cpu" => Ok(()),
        "cuda" => Err("this release has no CUDA back end; it can plan for GPUs with --cluster, and run on `cpu`"),
        _ => Err("the only device is `cpu`"),
    }
}
