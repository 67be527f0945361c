//! The small Llama with a process for each rank, against one CPU rank. All that the ranks exchange goes through NCCL.
//!
//! NCCL lets two processes share a GPU only if it takes them to be on different hosts. Where GPUs are too few, each rank is given
//! a host id of its own, and NCCL then sends through sockets on loopback.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use shardwright::ir::{ContextComm, DType, Schedule};
use shardwright::{Backend, Device, Generator, Job, Launch, Model, Options, PipelineDegree, SeededWeights};
use shardwright_cuda::Gpu;

use crate::checks::{Checks, compare};
use crate::llama;

const AS_HOSTS: &str = r#"NCCL_HOSTID=rank$RANK NCCL_SOCKET_IFNAME=lo NCCL_NET=Socket NCCL_MNNVL_ENABLE=0 exec "$@""#;
const DECODE_STEPS: u32 = 6;

struct Case {
    name: &'static str,
    ranks: usize,
    options: Options,
    /// Whether its decode steps must be launched as graphs.
    has_graphs: bool,
}

fn cases() -> Result<Vec<Case>> {
    let case = |name, ranks, options| Case { name, ranks, options, has_graphs: false };
    let on = |mesh, zero| llama::options(Device::Cuda, mesh, DType::F32, zero);
    let mut two_stages = on("tp=1", None)?;
    two_stages.mesh = None;
    two_stages.recipe = None;
    two_stages.pp = Some(PipelineDegree::Exactly(2));
    Ok(vec![
        Case { has_graphs: true, ..case("decoding on tp=2", 2, on("tp=2", None)?) },
        case("decoding on two stages", 2, two_stages),
        case("training on dp=2,tp=2, ZeRO 3", 4, on("dp=2,tp=2", Some(3))?),
        case("training on cp=3 by ring", 3, llama::with_context_split(3, ContextComm::Ring, DType::F32)),
        case("training on two stages under 1f1b", 2, llama::with_stages(Schedule::OneForwardOneBackward, DType::F32)),
        case("training on two stages under zero-bubble", 2, llama::with_stages(Schedule::ZeroBubble, DType::F32)),
    ])
}

/// The logits of the prompts and of some decode steps; or the losses of some training steps and the weights afterwards.
fn results(model: &Model, options: &Options) -> Result<Vec<Vec<f32>>> {
    if options.train.is_some() {
        return Ok(llama::losses_and_weights(model, options)?.into());
    }
    let planned = shardwright::plan(model, options)?;
    let mut generator = Generator::new(&planned, &SeededWeights::new(planned.graph(), 0))?;
    let prompts = [vec![3, 1, 4, 1, 5], vec![9, 2], vec![6], vec![5, 3, 5]];
    let mut logits = vec![generator.prefill(&prompts)?.to_vec()];
    for step in 0..DECODE_STEPS {
        logits.push(generator.decode(&[step, 7 * step, 100 + step, 1])?.to_vec());
    }
    Ok(logits)
}

/// What each process of a job does. The first leaves the results in a file.
pub(crate) fn run_rank(name: &str, file: &Path) -> Result<()> {
    let job = Job::current()?.context("this process is in no job")?;
    let case = cases()?.into_iter().find(|case| case.name == name).context("there is no such case")?;
    let (model, _folder) = llama::open(&llama::config(true))?;
    let results = results(&model, &case.options)?;
    ensure!(!case.has_graphs || Gpu::all()?.iter().any(|gpu| gpu.replays() > 0), "no step was launched as a graph");
    if job.rank() == 0 {
        std::fs::write(file, serde_json::to_vec(&results)?)?;
    }
    Ok(())
}

fn on_processes(case: &Case, gpus: usize) -> Result<Vec<Vec<f32>>> {
    let this = OsString::from(std::env::current_exe()?);
    let file = tempfile::NamedTempFile::new()?;
    let shell = ["sh", "-c", AS_HOSTS, "sh"].map(OsString::from).into_iter().filter(|_| case.ranks > gpus);
    let rank = [this.clone(), "--rank-of".into(), case.name.into(), "--output".into(), file.path().into()];
    let mut launch = Launch::new(case.ranks, shell.chain(rank));
    launch.backend = Backend::Nccl;
    launch.relay = vec![this, "--relay".into()];
    let status = shardwright::launch(&launch)?;
    ensure!(status == 0, "the job ended with status {status}");
    serde_json::from_reader(file).context("its results are not all finite")
}

fn on_one_cpu_rank(model: &Model, case: &Case) -> Result<Vec<Vec<f32>>> {
    let mut options = llama::options(Device::Cpu, "tp=1", DType::F32, case.options.train.as_ref().map(|_| 0))?;
    options.batch = case.options.batch;
    results(model, &options)
}

pub(crate) fn check(gpus: usize, checks: &mut Checks) -> Result<()> {
    let (model, _folder) = llama::open(&llama::config(true))?;
    for case in cases()? {
        checks.run(&format!("processes {}", case.name), || {
            let (ours, expected) = (on_processes(&case, gpus)?, on_one_cpu_rank(&model, &case)?);
            ensure!(
                ours.len() == expected.len(),
                "the job gives {} results, and the CPU {}",
                ours.len(),
                expected.len()
            );
            let mut worst = 0.0f32;
            for (gpu, cpu) in ours.iter().zip(&expected) {
                worst = worst.max(compare(gpu, cpu, 1e-4)?);
            }
            let links = if case.ranks > gpus { "shared GPUs and sockets" } else { "a GPU each" };
            Ok(format!("f32 {worst:.0e}, with {links}"))
        });
    }
    Ok(())
}
