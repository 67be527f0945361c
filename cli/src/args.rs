//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use shardwright::ir::{Collective, DType, Mesh};
use shardwright::{Options, PlanFile, Recipe, open_cluster, parse_bytes};

use crate::Failure;

/// Finds the fastest way to split a model across devices within their memory, and runs it.
#[derive(Parser)]
#[command(
    name = "shardwright",
    version,
    after_help = "Exit status: 0 done; 1 failed, nothing fits, or `verify` differs; 2 bad input."
)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    /// Print one JSON object on stdout
    #[arg(long, global = true)]
    pub(crate) json: bool,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Find the fastest plan, and say how close to optimal it is. Reads no weights
    Plan {
        /// Save the plan, for use with --plan
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
        #[command(flatten)]
        planning: Planning,
    },
    /// Run a plan and one rank on the same tokens, and compare their logits
    Verify {
        /// The largest difference allowed [default: 0.001 in f32, 0.125 in f16, 1 in bf16]
        #[arg(long, value_name = "X", allow_negative_numbers = true)]
        tolerance: Option<f32>,
        #[command(flatten)]
        planning: Planning,
    },
    /// Generate text on ranks of this machine
    Generate {
        /// A prompt. Several run as one batch
        #[arg(long, value_name = "TEXT", required = true, num_args = 1..)]
        prompt: Vec<String>,
        /// Go on past the model's end tokens
        #[arg(long)]
        ignore_eos: bool,
        /// Put each prompt in the model's chat template
        #[arg(long)]
        chat: bool,
        /// Sample at this temperature; 0 takes the likeliest token
        #[arg(long, value_name = "X", default_value_t = 0.0, allow_negative_numbers = true)]
        temperature: f32,
        /// The seed for sampling
        #[arg(long, value_name = "N", default_value_t = 0)]
        seed: u64,
        #[command(flatten)]
        planning: Planning,
    },
    /// Predict the time of one collective over a whole cluster
    Cost {
        /// all-reduce, all-gather, reduce-scatter, all-to-all or permute
        collective: Collective,
        /// The whole buffer, as in nccl-tests
        #[arg(long, value_name = "SIZE", value_parser = parse_bytes, allow_hyphen_values = true)]
        bytes: u64,
        /// A preset such as h100:16, or a TOML file
        #[arg(long, value_name = "CLUSTER")]
        cluster: String,
    },
    /// Measure this machine, and write its cluster file
    Calibrate {
        /// Save the file here, rather than print it
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
        /// The number of ranks to measure with [default: one a core]
        #[arg(long, value_name = "N", value_parser = positive)]
        ranks: Option<usize>,
        /// The kind of device
        #[arg(long, value_name = "cpu", value_parser = device)]
        device: Option<()>,
    },
}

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
        options.mesh.clone_from(&self.mesh);
        (options.ranks, options.batch, options.seq) = (self.ranks, self.batch, self.seq);
        (options.max_new_tokens, options.dtype, options.recipe) = (self.max_new_tokens, self.dtype, self.recipe);
        (options.memory, options.param_memory, options.time_limit) = (self.memory, self.param_memory, self.time_limit);
        Ok(options)
    }
}

fn positive(text: &str) -> Result<usize, &'static str> {
    text.trim().parse().ok().filter(|&count| count > 0).ok_or("it must be a whole number above 0")
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().trim_end_matches('s').parse().ok();
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).ok_or("it must be 0 or more seconds")
}

fn device(text: &str) -> Result<(), &'static str> {
    match text {
        "cpu" => Ok(()),
        "cuda" => Err("this release has no CUDA back end; it can plan for GPUs with --cluster, and run on `cpu`"),
        _ => Err("the only device is `cpu`"),
    }
}
