//! `shardwright size`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use clap::builder::BoolishValueParser;
use serde_json::{Value, json};
use shardwright::ir::{DType, Precision};
use shardwright::{PipelineDegree, SizeOptions, Target, open_cluster, parse_bytes, parse_latency};

use crate::planning::{positive, price};
use crate::{Failure, log, progress};

#[derive(Args)]
pub(crate) struct Size {
    /// A Hugging Face name, a model folder, a config.json, or a preset such as llama-3.1-70b
    model: String,
    /// Save the deployment, for `export` and `explain`
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Write a self-contained page, with the frontier as a plot
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    question: Question,
}

#[derive(Args)]
pub(crate) struct Question {
    /// A preset such as h100, with a count as in h100:16, or a TOML file
    #[arg(long, value_name = "CLUSTER")]
    cluster: String,
    /// The mean tokens of a prompt
    #[arg(long, value_name = "N", value_parser = positive, allow_negative_numbers = true)]
    input_len: usize,
    /// The mean tokens of an answer
    #[arg(long, value_name = "N", value_parser = positive, allow_negative_numbers = true)]
    output_len: usize,
    /// The most that the mean time to the first token may be, as in 2s
    #[arg(long, value_name = "TIME", value_parser = parse_latency, allow_hyphen_values = true)]
    ttft: Option<Duration>,
    /// The same for each later token, as in 30ms
    #[arg(long, value_name = "TIME", value_parser = parse_latency, allow_hyphen_values = true)]
    tpot: Option<Duration>,
    /// Find the fewest GPUs for so many requests a second [default: the most throughput from the cluster]
    #[arg(long, value_name = "REQUESTS_PER_SECOND", value_parser = rate, allow_negative_numbers = true)]
    rate: Option<f64>,
    /// Predict so many clients on the cluster, each with one request at a time
    #[arg(long, value_name = "N", value_parser = positive, allow_negative_numbers = true)]
    concurrency: Option<usize>,
    /// Fix a replica's data parallelism, which with experts is that of attention [default: searched]
    #[arg(long, value_name = "N", value_parser = positive)]
    dp: Option<usize>,
    /// Context parallelism, which can only be 1
    #[arg(long, value_name = "N", value_parser = positive)]
    cp: Option<usize>,
    /// Fix a replica's tensor parallelism [default: searched]
    #[arg(long, value_name = "N", value_parser = positive)]
    tp: Option<usize>,
    /// Fix its expert parallelism, which regroups the ranks of dp x tp [default: searched]
    #[arg(long, value_name = "N", value_parser = positive)]
    ep: Option<usize>,
    /// Fix its pipeline stages [default: searched]
    #[arg(long, value_name = "N|auto")]
    pp: Option<PipelineDegree>,
    /// Whether prefill and decode have pools of their own [default: searched]
    #[arg(long, value_name = "on|off", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    disaggregate: Option<bool>,
    /// The compute type [default: bf16]
    #[arg(long, value_name = "bf16|f16")]
    dtype: Option<DType>,
    /// The storage of the projections' weights [default: the checkpoint's own]
    #[arg(long, value_name = "bf16|fp8|int8|int4|mxfp4|nvfp4")]
    weight_dtype: Option<Precision>,
    /// That of the KV cache [default: the checkpoint's own]
    #[arg(long, value_name = "bf16|fp8")]
    kv_dtype: Option<Precision>,
    /// What the projections multiply in [default: the checkpoint's own, and fp8 under --weight-dtype fp8]
    #[arg(long, value_name = "bf16|fp8")]
    matmul_dtype: Option<Precision>,
    /// Where experts are dealt out, the fullest rank's tokens over the mean [default: 1.2]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    expert_imbalance: Option<f64>,
    /// What the engine may take of each GPU [default: its own]
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes, allow_hyphen_values = true)]
    memory: Option<u64>,
    /// The engine
    #[arg(long, value_name = "vllm|sglang", default_value = "vllm")]
    target: Target,
    /// Also report the cost of a million tokens, at this price for one GPU-hour
    #[arg(long, value_name = "PRICE", value_parser = price, allow_negative_numbers = true)]
    price: Option<f64>,
}

fn rate(text: &str) -> Result<f64, &'static str> {
    text.trim()
        .trim_end_matches("/s")
        .parse()
        .map_err(|_| "it must be a number of requests a second, such as 20 or 0.5")
}

impl Size {
    /// The JSON and the text.
    pub(crate) fn run(&self) -> Result<(Value, String), Failure> {
        let written = || self.output.iter().chain(&self.html);
        let real = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
        let read = [&self.model, &self.question.cluster].map(|name| Path::new(name).canonicalize().ok());
        let places: Vec<_> = written().map(|path| real(path)).collect();
        if places.iter().any(|place| place.is_some() && read.contains(place))
            || (places.len() == 2 && places[0] == places[1])
        {
            return Err(Failure::bad_input(
                "-o and --html each need a file of their own, which is not read\n  help: name a new file",
            ));
        }
        let options = self.question.options()?;
        let deployment = shardwright::size(&progress::open_model(&self.model)?, &options)?;
        self.output.iter().try_for_each(|path| deployment.save(path))?;
        self.html.iter().try_for_each(|path| deployment.save_html(path))?;
        for path in written() {
            log(&format!("wrote {}", path.display()));
        }
        let report = deployment.report();
        let has = options.cluster.devices();
        if report.best.gpus > has && Path::new(&self.question.cluster).is_file() {
            log(&format!("note: the answer needs {} GPUs, and the cluster file has {has}", report.best.gpus));
        }
        Ok((json!(report), report.to_string()))
    }
}

impl Question {
    pub(crate) fn options(&self) -> Result<SizeOptions, Failure> {
        if self.cp.is_some_and(|cp| cp > 1) {
            return Err(Failure::bad_input("`size` has no context parallelism\n  help: drop --cp"));
        }
        let pp = if let Some(PipelineDegree::Exactly(stages)) = self.pp { Some(stages) } else { None };
        let mut options = SizeOptions::new(open_cluster(&self.cluster)?, self.input_len, self.output_len);
        if !Path::new(&self.cluster).is_file() {
            let by_degrees = [self.dp, self.tp, pp].into_iter().flatten().fold(1, usize::saturating_mul);
            if self.cluster.contains(':') {
                options.most_gpus = Some(options.cluster.devices());
            } else if by_degrees > options.cluster.devices() {
                // A preset with no count is one node, unless the degrees need more.
                options.cluster = options.cluster.with_devices(by_degrees).map_err(shardwright::Error::from)?;
            }
        }
        options.ttft = self.ttft;
        options.tpot = self.tpot;
        options.rate = self.rate;
        options.concurrency = self.concurrency;
        options.dp = self.dp;
        options.tp = self.tp;
        options.pp = pp;
        options.ep = self.ep;
        options.disaggregate = self.disaggregate;
        options.dtype = self.dtype;
        options.weight_dtype = self.weight_dtype;
        options.kv_dtype = self.kv_dtype;
        options.matmul_dtype = self.matmul_dtype;
        options.expert_imbalance = self.expert_imbalance;
        options.memory = self.memory;
        options.target = self.target;
        options.price = self.price;
        Ok(options)
    }
}
