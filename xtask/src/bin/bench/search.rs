//! The search: whole commands, growth with depth, gaps under tight budgets, and the solver against HiGHS.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use shardwright::ir::{DType, Phase};
use shardwright::{Cluster, Model, Options, Progress};
use shardwright_models::DecoderShape;
use shardwright_search::{Candidate, Search};

use crate::command::{RELEASE, Timing, build_the_release, time_plan};
use crate::shell::{python, run, shared, target, tool};
use crate::targets::Targets;

const MIB: f64 = (1u64 << 20) as f64;
const GIB: f64 = 1024.0 * MIB;

/// A Llama's hidden size, MLP size, heads, KV heads, vocabulary, and whether its embedding is tied.
type Shape = (usize, usize, usize, usize, usize, bool);
const SMALL: Shape = (576, 1536, 9, 3, 49152, true);
const MEDIUM: Shape = (4096, 14336, 32, 8, 128_256, false);
const LARGE: Shape = (8192, 28672, 64, 8, 128_256, false);

pub(crate) fn bench(targets: &mut Targets, peers: bool) -> Result<()> {
    let folder = target().join("bench");
    fs::create_dir_all(folder.join("problems"))?;
    let release = peers.then(build_the_release).transpose()?;
    inference(targets, &folder, release.as_deref())?;
    gaps(targets)?;
    training(targets, release.as_deref())?;

    let Some(shared) = (if peers { shared("HiGHS") } else { None }) else { return Ok(()) };
    crate::published::bench(targets, &shared)?;
    largest(targets, &shared)?;
    println!("\nThe solver beside HiGHS, on the reference problems");
    run(&mut against_highs(&shared, &shared.join("problems"))?)?;
    println!("\nThe solver beside HiGHS, on our own problems");
    write_problems(&folder)?;
    run(against_highs(&shared, &folder.join("problems"))?.args(["--budgets", "5"]))
}

/// Times a plan, which may take at most this share of the release's time.
fn beside_the_release(
    targets: &mut Targets,
    model: &str,
    flags: &str,
    release: Option<&Path>,
    most: f64,
) -> Result<Timing> {
    let timing = time_plan(model, flags, release)?;
    if let Some(share) = timing.over_the_release {
        targets.at_most(&format!("{model} {flags}: seconds over {RELEASE}'s"), share, most);
    }
    Ok(timing)
}

fn inference(targets: &mut Targets, folder: &Path, release: Option<&Path>) -> Result<()> {
    let on_64 = "--cluster h100:64 --mesh dp=8,tp=8";
    let cases = [
        ("llama-3.1-8b", on_64),
        ("llama-3.1-405b", "--cluster h100:4096"),
        ("llama-3.1-405b", "--cluster h100:4096 --batch 512 --seq 8192"),
        ("llama-3.1-70b", "--cluster h100:64 --mesh a=2,b=4,c=8 --batch 16"),
        ("llama-3.1-70b", "--cluster h100:64 --mesh a=2,b=2,c=4,d=4 --batch 16"),
    ];
    for (model, flags) in cases {
        let timing = beside_the_release(targets, model, flags, release, 1.0)?;
        targets.at_most(&format!("{model} {flags}: memory over 1 GiB"), timing.bytes / GIB, 1.0);
    }
    let with_layers = |layers: usize| time_plan(&config(folder, MEDIUM, layers)?.to_string_lossy(), on_64, None);
    let shallow = with_layers(32)?;
    let deep = with_layers(320)?;
    targets.at_most("ten times the layers: times the seconds", deep.seconds / shallow.seconds, 3.0);
    targets.at_most("ten times the layers: times the memory", deep.bytes / shallow.bytes, 10.0);
    Ok(())
}

/// Training steps: two with further targets, and some whose budget makes the search weigh micro-batches too.
fn training(targets: &mut Targets, release: Option<&Path>) -> Result<()> {
    let cases = [
        ("llama-3.1-8b", "--cluster h100:64 --mesh dp=8,tp=8 --batch 16", 1.0, Some(1024.0)),
        ("llama-3.1-405b", "--cluster h100:4096 --batch 512", 0.2, Some(256.0)),
        ("llama-3.1-8b", "--cluster h100:8 --batch 512", 1.0, None),
        ("llama-3.1-70b", "--cluster h100:64 --batch 128", 1.0, None),
        ("llama-3.1-405b", "--cluster h100:512 --batch 1024", 1.0, None),
        ("llama-3.1-70b", "--cluster h100:64 --batch 128 --pp 4", 1.0, None),
    ];
    for (model, flags, most, mebibytes) in cases {
        let flags = format!("--train {flags} --seq 8192");
        // The release has no stages.
        let timing = beside_the_release(targets, model, &flags, release.filter(|_| !flags.contains("--pp")), most)?;
        let gap = training_gap(model, &flags)?.context("nothing fits")?;
        println!("{:>21}  gap {gap:.2}%", "");
        if let Some(mebibytes) = mebibytes {
            targets.at_most(
                &format!("training {model}: memory over {mebibytes} MiB"),
                timing.bytes / MIB / mebibytes,
                1.0,
            );
            targets.at_most(&format!("training {model}: gap in %"), gap, 1.0);
        }
    }
    let limit = 0.2;
    let flags = format!("--train --cluster h100:512 --batch 1024 --seq 8192 --time-limit {limit}");
    let seconds = time_plan("llama-3.1-405b", &flags, None)?.seconds;
    targets.at_most("seconds past --time-limit over 0.5", (seconds - limit) / 0.5, 1.0);
    for flags in ["--cluster h100:8 --mesh dp=8", "--cluster h100:64 --mesh dp=8,tp=8"] {
        print!("gap by --memory, training llama-3.1-8b {flags} --batch 16 --seq 8192:");
        for gib in [80, 56, 40, 28, 20, 14, 10, 7, 5, 3] {
            let gap =
                training_gap("llama-3.1-8b", &format!("--train {flags} --batch 16 --seq 8192 --memory {gib}GiB"))?;
            gap.into_iter().for_each(|gap| print!(" {gib} GiB {gap:.1}%,"));
        }
        println!();
    }
    Ok(())
}

/// The largest searches, beside the time that HiGHS takes for a 7B model on 4 ranks.
fn largest(targets: &mut Targets, shared: &Path) -> Result<()> {
    let mut highs = Command::new(python(&["highspy", "numpy"])?);
    highs.args(["peers/solve_highs.py", "problems/llama7b-4ranks.json"].map(|file| shared.join(file)));
    let highs = crate::run::json(&mut highs)?["seconds"].as_f64().context("HiGHS printed no `seconds`")?;
    println!("{highs:7.3} s {:9}  HiGHS on llama7b-4ranks", "");
    let cases = [
        ("llama-3.1-405b", "--train --cluster h100:16384 --batch 2048 --seq 8192 --pp auto", 0.2, Some(512.0)),
        ("deepseek-v3", "--train --cluster h100:2048 --batch 8192 --seq 4096 --pp auto", 0.3, None),
        ("deepseek-v3", "--cluster h200:16", 0.03, None),
    ];
    for (model, flags, most, mebibytes) in cases {
        let name = if flags.contains("--train") { format!("training {model} with stages") } else { model.to_owned() };
        let Timing { seconds, bytes, .. } = time_plan(model, flags, None)?;
        targets.at_most(&format!("{name}: seconds over HiGHS's"), seconds / highs, most);
        if let Some(mebibytes) = mebibytes {
            targets.at_most(&format!("{name}: memory over {mebibytes} MiB"), bytes / MIB / mebibytes, 1.0);
        }
        let gap = training_gap(model, flags)?.context("nothing fits")?;
        targets.at_most(&format!("{name}: gap in %"), gap, 1.0);
    }
    Ok(())
}

/// What `shardwright plan --json` prints, which may be an error.
pub(crate) fn plan_json(model: &str, flags: &str) -> Result<serde_json::Value> {
    let mut command = Command::new(target().join("release/shardwright"));
    Ok(serde_json::from_slice(&command.args(["plan", "--json", model]).args(flags.split(' ')).output()?.stdout)?)
}

/// The reported gap in percent, unless nothing fits.
fn training_gap(model: &str, flags: &str) -> Result<Option<f64>> {
    let plan = plan_json(model, flags)?;
    Ok(plan["objective"]
        .as_f64()
        .zip(plan["lower_bound"].as_f64())
        .map(|(objective, bound)| 100.0 * (objective / bound - 1.0)))
}

/// The reported gap of deep models, from budgets that barely hold a plan to ones that do not bind.
fn gaps(targets: &mut Targets) -> Result<()> {
    let cases = [
        ("llama-3.1-8b", "h100:8", "tp=8", 1),
        ("llama-3.1-8b", "h100:64", "dp=8,tp=8", 64),
        ("qwen3-8b", "a100-80g:6", "dp=2,tp=3", 4),
        ("llama-3.1-70b", "h100:16", "dp=2,tp=8", 16),
    ];
    for (name, cluster, mesh, batch) in cases {
        let model = Model::open(name, Progress::default())?;
        let mut options = Options::default();
        (options.cluster, options.mesh, options.batch) =
            (Some(Cluster::preset(cluster)?), Some(mesh.parse()?), Some(batch));
        let start = Instant::now();
        let loose = shardwright::plan(&model, &options)?.report()?;
        let loose_seconds = start.elapsed().as_secs_f64();
        for (flag, unbound) in [("--memory", loose.peak_bytes), ("--param-memory", loose.parameter_bytes)] {
            let (mut worst, mut slowest, mut budgets) = (0.0, 0.0, 0);
            for step in 0.. {
                let (mut options, budget) = (options.clone(), (unbound as f64 * 0.93f64.powi(step)) as u64);
                *if flag == "--memory" { &mut options.memory } else { &mut options.param_memory } = Some(budget);
                let start = Instant::now();
                let Ok(planned) = shardwright::plan(&model, &options) else { break };
                let report = planned.report()?;
                ensure!(report.lower_bound <= report.objective, "a bound is above its plan");
                (worst, budgets) = (f64::max(worst, report.objective / report.lower_bound - 1.0), budgets + 1);
                slowest = f64::max(slowest, start.elapsed().as_secs_f64());
            }
            println!("{slowest:7.3} s at most over {budgets:2} values of {flag}: {name} on {mesh} at batch {batch}");
            targets.at_most(&format!("{name} on {mesh} under {flag}: worst gap in %"), 100.0 * worst, 1.0);
            targets.at_most(
                &format!("{name} on {mesh} under {flag}: times the loose time"),
                slowest / loose_seconds,
                3.0,
            );
        }
    }
    Ok(())
}

/// Problems small enough for HiGHS, whose linear program has a variable for every pair of options.
fn write_problems(folder: &Path) -> Result<()> {
    let cases = [
        (SMALL, 4, "a100-40g:2", "tp=2", 2),
        (MEDIUM, 4, "h100:8", "tp=8", 8),
        (LARGE, 3, "h100:16", "tp=16", 1),
        (SMALL, 1, "a100-40g:4", "dp=2,tp=2", 1),
        (MEDIUM, 1, "h100:16", "dp=2,tp=8", 4),
    ];
    for (shape, layers, cluster, mesh, batch) in cases {
        let path = config(folder, shape, layers)?;
        let model = Model::open(&path.to_string_lossy(), Progress::default())?;
        let decoder = model.decoder(&DecoderShape::new(batch, 2048, 2056, DType::Bf16), None)?;
        let (cluster, phases) =
            (Cluster::preset(cluster)?, [Phase::new("prefill", vec![], 1), Phase::new("decode", vec![1], 8)]);
        let problem = Search::new(decoder.graph(), &cluster, &phases).problem(&Candidate::new(mesh.parse()?))?;
        let name = format!(
            "{}-{}.json",
            path.file_stem().context("a config has a name")?.display(),
            mesh.replace(['=', ','], "")
        );
        fs::write(folder.join("problems").join(name), problem.to_json(cluster.memory()))?;
    }
    Ok(())
}

fn config(folder: &Path, (hidden, mlp, heads, kv_heads, vocabulary, tied): Shape, layers: usize) -> Result<PathBuf> {
    let config = serde_json::json!({
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "bfloat16",
        "hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers,
        "num_attention_heads": heads, "num_key_value_heads": kv_heads, "vocab_size": vocabulary,
        "tie_word_embeddings": tied, "max_position_embeddings": 8192,
    });
    let path = folder.join(format!("llama-{hidden}x{layers}.json"));
    fs::write(&path, config.to_string())?;
    Ok(path)
}

/// Makes `solve` compare the solver with HiGHS on the problem files in a folder.
fn against_highs(shared: &Path, problems: &Path) -> Result<Command> {
    let mut command = tool("solve");
    let mut files = std::fs::read_dir(problems)?.map(|file| Ok(file?.path())).collect::<Result<Vec<_>>>()?;
    files.sort();
    command.arg("--check").args(files).arg("--python").arg(python(&["highspy", "numpy"])?);
    command.arg("--highs").arg(shared.join("peers/solve_highs.py"));
    Ok(command)
}
