//! The command line.

use std::path::PathBuf;

use clap::{Parser, Subcommand};
use shardwright::ir::Collective;
use shardwright::{Pass, parse_bytes};

use crate::calibrate::Calibrate;
use crate::explain::Explain;
use crate::export::Export;
use crate::launch::Launch;
use crate::partition::Write;
use crate::planning::Planning;
use crate::run::{Run, Sample};
use crate::size::Size;
use crate::train::Train;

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
        /// Print a rank's program after this pass: partition, amp, recompute, zero or gradient-merge
        #[arg(long, value_name = "PASS")]
        print_after: Option<Pass>,
        #[command(flatten)]
        sample: Sample,
        #[command(flatten)]
        planning: Planning,
    },
    /// Find the fewest GPUs that serve a model at a rate and a latency, and the command to start them
    Size(Size),
    /// Say where a saved plan's time and memory go, and why it is as it is
    Explain(Explain),
    /// Write a saved plan for PyTorch, transformers, JAX, Megatron, torchtitan, vLLM or SGLang
    Export(Export),
    /// Run a plan and one rank on the same inputs, and compare their outputs, or with --train their gradients
    Verify {
        /// The largest difference allowed [default: 0.001 in f32; in bf16 1/10 of the largest value, and in f16
        /// 1/80, or 1/10 with --train]
        #[arg(long, value_name = "X", allow_negative_numbers = true)]
        tolerance: Option<f32>,
        #[command(flatten)]
        sample: Sample,
        #[command(flatten)]
        planning: Planning,
    },
    /// Generate text with a model or a partition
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
    /// Run one forward pass of a model or a partition, from a safetensors file to a safetensors file
    Run(Run),
    /// Plan a model and write it to a folder, with a file of weights for each rank, for `run` and `generate`
    Partition(Write),
    /// Train a model on ranks of this machine
    Train(Train),
    /// Start a command of ours, or any program, as several ranks
    Launch(Launch),
    /// Run one rank for `launch`
    #[command(hide = true)]
    Relay { arguments: Vec<std::ffi::OsString> },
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
    /// Write a cluster file: measure this machine, or correct a cluster by nccl-tests or by a measured step
    Calibrate(Calibrate),
}
