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
pub(crate) const PREFILL: usize = 128;
pub(crate) const DECODE: usize = 32;
/// Generations in a round, as in PyTorch's driver.
pub(crate) const REPEATS: usize = 3;
pub(crate) const ROUNDS: usize = 3;

/// Milliseconds for the prefill, and for one decode step.
type Times = [f64; 2];

pub(crate) struct Ours {
    pub(crate) times: Times,
    pub(crate) tokens: Vec<u32>,
    pub(crate) report: Report,
    /// What the process grew by, where the system says.
    resident: Option<f64>,
}

/// Each contender's best times over the rounds.
#[derive(Default)]
pub(crate) struct Table(Vec<(String, Times)>);

impl Table {
    pub(crate) fn add(&mut self, name: &str, times: Times) {
        match self.0.iter_mut().find(|row| row.0 == name) {
            Some(row) => row.1 = least(row.1, times),
            None => self.0.push((name.to_owned(), times)),
        }
    }

    /// Adds the modes in a driver's result, each under the name that `name` gives it.
    pub(crate) fn add_modes(&mut self, modes: &Value, name: impl Fn(&str) -> String) -> Result<()> {
        for (mode, result) in modes.as_object().into_iter().flatten() {
            let time = |key| result[key].as_f64().with_context(|| format!("{} gave no {key}", name(mode)));
            self.add(&name(mode), [time("prefill_ms")?, time("decode_ms_per_token")?]);
        }
        Ok(())
    }

    pub(crate) fn print(&self) {
        for (name, [prefill, decode]) in &self.0 {
            println!("{name:36} {prefill:8.1} {decode:8.2}");
        }
    }

    /// The best time in each phase among the rows that start so.
    pub(crate) fn best(&self, prefix: &str) -> Option<Times> {
        self.0.iter().filter(|row| row.0.starts_with(prefix)).map(|row| row.1).reduce(least)
    }
}

fn least(a: Times, b: Times) -> Times {
    [a[0].min(b[0]), a[1].min(b[1])]
}

pub(crate) fn bench(targets: &mut Targets, peers: bool) -> Result<()> {
    let model = Model::open(MODEL, Progress::default())?;
    let drivers = if peers { shared("PyTorch and llama.cpp").map(|folder| folder.join("peers")) } else { None };
    let packages = ["torch", "transformers", "accelerate", "numpy", "pyyaml", "gguf"];
    let python = drivers.as_ref().map(|_| python(&packages)).transpose()?;
    let llama_bench = drivers.as_ref().map(|_| llama_bench()).transpose()?.flatten();
    println!("{MODEL}: {PREFILL} prompt tokens, {DECODE} decode steps, f32 arithmetic");
    println!("{:36} {:>8} {:>8}", format!("ms, best of {ROUNDS} rounds' medians"), "prefill", "a token");

    // The machine's speed drifts, so the contenders take turns.
    let (mut table, mut reading, mut resident_error) = (Table::default(), f64::INFINITY, None);
    for _ in 0..ROUNDS {
        for ranks in [1, 2] {
            let calibrated =
                measure(&model, ranks, Some(shardwright::calibrate(Some(ranks), shardwright::Device::Cpu)?))?;
            table.add(&format!("calibrated plan on {ranks}"), calibrated.times);
            table.add(
                &format!("  predicted on {ranks}"),
                [0, 1].map(|phase| 1e3 * calibrated.report.phases[phase].seconds),
            );
            let error =
                calibrated.resident.map(|resident| (calibrated.report.peak_bytes as f64 / resident - 1.0).abs());
            resident_error = resident_error.or(error);
        }
        let ours = measure(&model, 2, None)?;
        table.add("Shardwright, 2 ranks", ours.times);
        reading = reading.min(1e3 * read_once(2 * ours.report.parameters as usize)?);
        let Some((drivers, python)) = drivers.as_ref().zip(python.as_ref()) else { continue };
        let modes = ["--modes", "single2", "tp2_mlp", "tp2_full", "tp2_hf"];
        let torch = json(Command::new(python).arg(drivers.join("bench_torch_llama.py")).args(modes))?;
        ensure!(torch["tokens"] == serde_json::json!(ours.tokens), "PyTorch generated other tokens than we did");
        table.add_modes(&torch["modes"], |mode| {
            if mode == "single2" { "PyTorch, 2 threads".into() } else { format!("DTensor, {mode}") }
        })?;
        if let Some(program) = &llama_bench {
            let results = json(Command::new(python).arg(drivers.join("bench_llama_cpp.py")).arg(program))?;
            table.add_modes(&results, |kind| format!("llama.cpp, 2 threads, {kind}"))?;
        }
    }
    table.print();
    println!("{:36} {:8} {reading:8.2}", "reading the weights, 2 threads", "");

    let ours = table.best("Shardwright").context("there was no round")?;
    targets.at_most("decode over reading the weights once", ours[1] / reading, 1.5);
    resident_error
        .into_iter()
        .for_each(|error| targets.at_most("peak_bytes against the process's growth: error", error, 0.05));
    for (phase, name) in ["prefill", "decode"].into_iter().enumerate() {
        for ranks in [1, 2] {
            let [real, predicted] =
                ["calibrated plan", "  predicted"].map(|row| table.best(&format!("{row} on {ranks}")));
            let error = real.zip(predicted).map_or(f64::NAN, |(real, predicted)| predicted[phase] / real[phase] - 1.0);
            targets.at_most(&format!("{name} on {ranks}: error of the prediction"), error.abs(), 0.25);
        }
        for (peer, wanted) in [("DTensor", [2.5, 6.0]), ("PyTorch", [1.0; 2]), ("llama.cpp", [1.0; 2])] {
            let Some(times) = table.best(peer) else { continue };
            targets.at_least(
                &format!("{name}: times faster than {peer} at its best"),
                times[phase] / ours[phase],
                wanted[phase],
            );
        }
    }
    Ok(())
}

/// Greedy generation from the prompt that PyTorch's driver uses, with the choice of each token timed too.
pub(crate) fn measure(model: &Model, ranks: usize, cluster: Option<Cluster>) -> Result<Ours> {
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
pub(crate) fn read_once(bytes: usize) -> Result<f64> {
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

pub(crate) fn json(command: &mut Command) -> Result<Value> {
    let output = command.stdin(Stdio::null()).output()?;
    ensure!(output.status.success(), "a peer's driver failed:\n{}", String::from_utf8_lossy(&output.stderr));
    Ok(serde_json::from_str(String::from_utf8_lossy(&output.stdout).lines().last().unwrap_or_default())?)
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
    let Some(micromamba) = find("micromamba") else {
        println!("skipped llama.cpp: neither llama-bench nor micromamba is on the PATH");
        return Ok(None);
    };
    run(Command::new(micromamba)
        .args(["create", "-q", "-y", "-c", "conda-forge", "llama.cpp=*=cpu*", "-p"])
        .arg(prefix))?;
    Ok(Some(installed))
}
