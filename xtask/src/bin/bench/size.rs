//! Six questions of sizing, beside NVIDIA's aiconfigurator.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::run::json;
use crate::shell::{run, shared, target};
use crate::targets::{Targets, median};

const PEER: &str = "aiconfigurator==0.12.0";

/// A question, in our words and in the peer's.
struct Question {
    model: &'static str,
    cluster: &'static str,
    peers_model: &'static str,
    /// The lengths in and out, and the limits in milliseconds.
    load: [u32; 4],
}

const USUAL: [u32; 4] = [4000, 1000, 2000, 30];
const LLAMA: Question =
    Question { model: "llama-3.1-70b", cluster: "h100:8", peers_model: "meta-llama/Meta-Llama-3.1-70B", load: USUAL };
/// A cluster with no count is sized for this many requests a second.
const RATE: &str = "20";
const QUESTIONS: [Question; 6] = [
    LLAMA,
    Question { cluster: "h200:32", ..LLAMA },
    Question { model: "qwen3-32b", cluster: "h100:8", peers_model: "Qwen/Qwen3-32B", load: [2000, 500, 1000, 20] },
    Question {
        model: "deepseek-v3",
        cluster: "h200:32",
        peers_model: "deepseek-ai/DeepSeek-V3",
        load: [4000, 1000, 2000, 40],
    },
    Question { model: "qwen3-235b-a22b-fp8", cluster: "h100:32", peers_model: "Qwen/Qwen3-235B-A22B-FP8", load: USUAL },
    Question { cluster: "h100", ..LLAMA },
];

pub(crate) fn bench(targets: &mut Targets, peers: bool) -> Result<()> {
    let driver = shared("aiconfigurator").filter(|_| peers).map(|folder| folder.join("peers/bench_aiconfigurator.py"));
    let peer = driver.map(|driver| peers_python().map(|python| (python, driver))).transpose()?;
    for question in &QUESTIONS {
        let name = format!("{} on {}", question.model, question.cluster);
        let (seconds, best) = question.ask_us()?;
        let ours = [
            "gpus",
            "replicas",
            "degrees",
            "prefill",
            "concurrency",
            "tokens_per_second_per_gpu",
            "ttft_seconds",
            "tpot_seconds",
        ];
        println!(
            "{name}\n  {seconds:8.3} s      ours: {}",
            json!(ours.map(|key| format!("{key}={}", best[key]).replace('"', "")))
        );
        let Some((python, driver)) = &peer else { continue };
        let theirs = question.ask_the_peer(python, driver)?;
        let cpu_seconds = theirs["cpu_seconds"].as_f64().context("the peer printed no `cpu_seconds`")?;
        println!("  {cpu_seconds:8.3} s    theirs: {}", theirs["best"]);
        targets.at_least(&format!("{name}: aiconfigurator's CPU time over ours"), cpu_seconds / seconds, 100.0);
    }
    Ok(())
}

/// The peer pins its own packages.
fn peers_python() -> Result<PathBuf> {
    let folder = target().join("aiconfigurator");
    let python = folder.join("bin/python");
    if !python.exists() {
        run(Command::new("python3").args(["-m", "venv"]).arg(&folder))?;
    }
    run(Command::new(&python).args(["-m", "pip", "install", "--quiet", PEER]))?;
    Ok(python)
}

impl Question {
    /// The median seconds of the whole command, and its answer. It has one thread, so those are at least its CPU time.
    fn ask_us(&self) -> Result<(f64, Value)> {
        let [input, output, ttft, tpot] = self.load;
        let flags = format!("--input-len {input} --output-len {output} --ttft {ttft}ms --tpot {tpot}ms --json");
        let mut command = Command::new(target().join("release/shardwright"));
        command.args(["size", self.model, "--cluster", self.cluster]).args(flags.split(' '));
        if !self.cluster.contains(':') {
            command.args(["--rate", RATE]);
        }
        let mut times = Vec::new();
        let mut answer = Value::Null;
        for _ in 0..5 {
            let start = Instant::now();
            answer = json(&mut command)?;
            times.push(start.elapsed().as_secs_f64());
        }
        Ok((median(times), answer["best"].take()))
    }

    fn ask_the_peer(&self, python: &Path, driver: &Path) -> Result<Value> {
        let [input, output, ttft, tpot] = self.load;
        let (gpu, demand) = match self.cluster.split_once(':') {
            Some((gpu, count)) => (gpu, ["--gpus", count]),
            None => (self.cluster, ["--rate", RATE]),
        };
        let flags = format!("--system {gpu}_sxm --isl {input} --osl {output} --ttft {ttft} --tpot {tpot}");
        let mut command = Command::new(python);
        json(command.arg(driver).arg(self.peers_model).args(flags.split(' ')).args(demand).env("HF_HUB_OFFLINE", "1"))
    }
}
