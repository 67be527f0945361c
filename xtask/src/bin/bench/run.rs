//! SmolLM2 on CPU ranks: against PyTorch, DTensor, llama.cpp, the memory's own speed, and our prediction.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use shardwright::{Cluster, Generator, Model, Options, Progress, Report};

use crate::shell::{python, run, shared, target};
use crate::targets::{Targets, median, status_bytes};

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const PREFILL: usize = 128;
const DECODE: usize = 32;
const REPEATS: usize = 7;

/// Milliseconds for the prefill, and for one decode step.
type Times = [f64; 2];

struct Ours {
    times: Times,
    tokens: Vec<u32>,
    report: Report,
    /// What the process grew by, where the system says.
    resident: Option<f64>,
}

pub(crate) fn bench(targets: &mut Targets, peers: bool) -> Result<()> {
    let model = Model::open(MODEL, Progress::default())?;
    let shared = if peers { shared("PyTorch and llama.cpp") } else { None };
    let packages = ["torch", "transformers", "accelerate", "numpy", "pyyaml", "gguf"];
    let python = shared.as_ref().map(|_| python(&packages)).transpose()?;
    println!("{MODEL}: {PREFILL} prompt tokens, {DECODE} decode steps, f32 arithmetic; medians in ms");
    println!("{:36} {:>8} {:>8}", "", "prefill", "a token");

    for ranks in [1, 2] {
        let calibrated = measure(&model, ranks, Some(shardwright::calibrate(Some(ranks))?))?;
        let predicted = [0, 1].map(|phase| 1e3 * calibrated.report.phases[phase].seconds);
        show(&format!("calibrated plan, {ranks} x CPU"), calibrated.times);
        show("  predicted", predicted);
        for (phase, name) in ["prefill", "decode"].into_iter().enumerate() {
            let error = (predicted[phase] / calibrated.times[phase] - 1.0).abs();
            targets.at_most(&format!("{name} on {ranks} x CPU: error of the prediction"), error, 0.25);
        }
        if let Some(resident) = calibrated.resident.filter(|_| ranks == 1) {
            let error = (calibrated.report.peak_bytes as f64 / resident - 1.0).abs();
            targets.at_most("peak_bytes against the growth of the process: error", error, 0.05);
        }
    }
    let ours = measure(&model, 2, None)?;
    show("Shardwright, 2 ranks", ours.times);
    let stored = 2 * ours.report.parameters as usize;
    let reading = 1e3 * read_once(stored)?;
    println!(
        "{:36} {:8} {reading:8.2}  ({:.1} GB/s)",
        "reading the weights, 2 threads",
        "",
        stored as f64 / reading / 1e6
    );
    targets.at_most("decode over reading the weights once", ours.times[1] / reading, 1.5);

    let Some((shared, python)) = shared.zip(python) else { return Ok(()) };
    let torch = json(Command::new(&python).arg(shared.join("peers/bench_torch_llama.py")))?;
    ensure!(torch["tokens"] == serde_json::json!(ours.tokens), "PyTorch generated other tokens than we did");
    let dtensor = best(&torch["modes"], "DTensor", |mode| mode.starts_with("tp2"))?;
    let mut peers = vec![("DTensor's best 2-rank mode", dtensor, [2.5, 6.0])];
    peers.push(("PyTorch on 2 threads", best(&torch["modes"], "PyTorch", |mode| mode == "single2")?, [1.0; 2]));
    match llama_bench()? {
        Some(program) => {
            let results = json(Command::new(&python).arg(shared.join("peers/bench_llama_cpp.py")).arg(program))?;
            peers.push(("llama.cpp on 2 threads, f32", best(&results, "llama.cpp", |kind| kind == "f32")?, [1.0; 2]));
            peers.push(("llama.cpp on 2 threads, bf16", best(&results, "llama.cpp", |kind| kind == "bf16")?, [1.0; 2]));
        }
        None => println!("skipped llama.cpp: neither llama-bench nor micromamba is on the PATH"),
    }
    for (peer, times, wanted) in peers {
        for (phase, name) in ["prefill", "decode"].into_iter().enumerate() {
            targets.at_least(
                &format!("{name}: times faster than {peer}"),
                times[phase] / ours.times[phase],
                wanted[phase],
            );
        }
    }
    Ok(())
}

fn show(name: &str, [prefill, decode]: Times) {
    println!("{name:36} {prefill:8.1} {decode:8.2}");
}

/// Greedy generation from the prompt that PyTorch's driver uses, with the choice of each token timed too.
fn measure(model: &Model, ranks: usize, cluster: Option<Cluster>) -> Result<Ours> {
    let mut options = Options::default();
    (options.ranks, options.cluster) = (Some(ranks), cluster);
    (options.seq, options.max_new_tokens) = (Some(PREFILL), Some(DECODE));
    let (planned, checkpoint) = (shardwright::plan(model, &options)?, model.checkpoint()?);
    let before = status_bytes("self", "VmRSS:");
    let mut generator = Generator::new(&planned, &checkpoint)?;
    let prompt = [(0..PREFILL as u32).map(|i| (37 * i + 11) % 1000 + 100).collect()];
    let (mut times, mut tokens) = ([Vec::new(), Vec::new()], Vec::new());
    for repeat in 0..=REPEATS {
        tokens.clear();
        for step in 0..=DECODE {
            let start = Instant::now();
            let logits = if step == 0 { generator.prefill(&prompt)? } else { generator.decode(&tokens[step - 1..])? };
            let top = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            tokens.push(logits.iter().position(|&logit| logit == top).context("the logits are not numbers")? as u32);
            // The first repeat warms up.
            times[step.min(1)].extend((repeat > 0).then(|| 1e3 * start.elapsed().as_secs_f64()));
        }
    }
    let resident = status_bytes("self", "VmRSS:").zip(before).map(|(after, before)| after - before);
    Ok(Ours { times: times.map(median), tokens, report: planned.report()?, resident })
}

/// The median seconds for two threads to read so many bytes between them, from huge pages with the widest loads.
fn read_once(bytes: usize) -> Result<f64> {
    let mut memory = memmap2::MmapMut::map_anon(bytes.next_multiple_of(128))?;
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    memory.fill(1);
    let words: &[u64] = bytemuck::cast_slice(&memory);
    let sum = |words: &[u64]| {
        std::hint::black_box(
            pulp::Arch::new().dispatch(|| words.iter().fold(0u64, |sum, &word| sum.wrapping_add(word))),
        )
    };
    let pass = |_| {
        let (start, (ours, theirs)) = (Instant::now(), words.split_at(words.len() / 2));
        // Several passes for each thread, so that starting it counts for nothing.
        let repeat = |half| (0..8).fold(0, |all, _| all ^ sum(std::hint::black_box(half)));
        std::thread::scope(|scope| {
            scope.spawn(|| repeat(theirs));
            repeat(ours)
        });
        start.elapsed().as_secs_f64() / 8.0
    };
    Ok(median((0..15).map(pass).collect()))
}

fn json(command: &mut Command) -> Result<Value> {
    let output = command.stdin(Stdio::null()).output()?;
    ensure!(output.status.success(), "a peer's driver failed:\n{}", String::from_utf8_lossy(&output.stderr));
    Ok(serde_json::from_str(String::from_utf8_lossy(&output.stdout).lines().last().unwrap_or_default())?)
}

/// Prints a peer's chosen modes, and returns the best time of any of them in each phase.
fn best(modes: &Value, peer: &str, chosen: impl Fn(&str) -> bool) -> Result<Times> {
    let mut best = [f64::INFINITY; 2];
    for (name, mode) in modes.as_object().into_iter().flatten().filter(|mode| chosen(mode.0)) {
        let time = |key| mode[key].as_f64().with_context(|| format!("{peer} gave no {key}"));
        let times = [time("prefill_ms")?, time("decode_ms_per_token")?];
        show(&format!("{peer}, {name}"), times);
        best = [best[0].min(times[0]), best[1].min(times[1])];
    }
    ensure!(best[0].is_finite(), "{peer} gave no result");
    Ok(best)
}

/// `llama-bench` from the PATH, or else from conda-forge.
fn llama_bench() -> Result<Option<PathBuf>> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let find = |name: &str| std::env::split_paths(&path).map(|folder| folder.join(name)).find(|file| file.is_file());
    let prefix = target().join("llama.cpp");
    let installed = prefix.join(Path::new("bin/llama-bench"));
    if let Some(found) = find("llama-bench").or(installed.is_file().then(|| installed.clone())) {
        return Ok(Some(found));
    }
    let Some(micromamba) = find("micromamba") else { return Ok(None) };
    run(Command::new(micromamba)
        .args(["create", "-q", "-y", "-c", "conda-forge", "llama.cpp=*=cpu*", "-p"])
        .arg(prefix))?;
    Ok(Some(installed))
}
