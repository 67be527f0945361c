//! Why a framework has no setup for a request, and what would give one. Each piece of advice has been tried.

use shardwright_base::{Error, ErrorKind};
use shardwright_comm::format_bytes;
use shardwright_frameworks::{Choices, Engine, Job, Pricer, smallest};
use shardwright_ir::DType;

use super::choices::counts;
use crate::Request;
use crate::advice::flag_value;

/// Clusters of up to 2 to this power times the devices are tried.
const MOST_DOUBLINGS: u32 = 10;

/// The choices with each one that is given left open in turn, by its flag.
fn loosened(choices: &Choices) -> Vec<(&'static str, Choices)> {
    let all = [
        ("--recompute", Choices { recompute: None, ..*choices }),
        ("--micro-batch", Choices { micro_batch: None, ..*choices }),
        ("--accumulate", Choices { accumulation: None, ..*choices }),
        ("--virtual-stages", Choices { virtual_stages: None, ..*choices }),
        ("--schedule", Choices { schedule: None, ..*choices }),
        ("--sequence-parallel", Choices { sequence_parallel: None, ..*choices }),
        ("--cp-comm", Choices { cp_comm: None, ..*choices }),
        ("--zero", Choices { zero: None, ..*choices }),
        ("--ep", Choices { ep: None, ..*choices }),
        ("--dp", Choices { dp: None, ..*choices }),
        ("--cp", Choices { cp: None, ..*choices }),
        ("--tp", Choices { tp: None, ..*choices }),
        ("--pp", Choices { pp: None, ..*choices }),
        ("the flags that fix the plan", Choices::default()),
    ];
    all.into_iter().filter(|(_, looser)| looser != choices).collect()
}

fn least_peak(engine: &dyn Engine, job: &Job, choices: &Choices) -> Option<u64> {
    smallest(&Pricer::new(engine, job), choices).map(|priced| priced.peak())
}

pub(super) fn refusal(engine: &dyn Engine, job: &Job, choices: &Choices, rule: &str) -> Error {
    let given: Vec<String> =
        counts(choices).iter().filter_map(|(flag, count)| Some(format!("--{flag} {}", (*count)?))).collect();
    let with = if given.is_empty() { String::new() } else { format!(" with {}", given.join(" ")) };
    let cause = format!(
        "{} cannot train on {} x {} tokens on {}{with}: {rule}",
        engine.name(),
        job.batch,
        job.seq,
        job.cluster
    );
    let runs = |job: &Job, choices: &Choices| least_peak(engine, job, choices).is_some();
    let dropped = loosened(choices).into_iter().find(|(_, looser)| runs(job, looser));
    let larger_batch = || {
        let batch = job.batch.checked_next_multiple_of(job.cluster.devices())?;
        runs(&Job { batch, ..job.clone() }, choices).then(|| format!("use --batch {batch}"))
    };
    let help = dropped.map(|(flag, _)| format!("drop {flag}")).or_else(larger_batch);
    Error::bad(cause).help(help.unwrap_or_else(|| "change what the rule names, or use the target native".to_owned()))
}

pub(super) fn no_fit(engine: &dyn Engine, job: &Job, choices: &Choices, budget: u64, request: &Request) -> Error {
    let mut cause =
        format!("no plan for {} fits in {} per rank on {}", engine.name(), format_bytes(budget), job.cluster);
    let fits = |job: &Job, choices: &Choices| least_peak(engine, job, choices).is_some_and(|peak| peak <= budget);
    let mut ways = Vec::new();
    ways.extend(
        loosened(choices).into_iter().find(|(_, looser)| fits(job, looser)).map(|(flag, _)| format!("drop {flag}")),
    );
    let larger = |doublings: u32| {
        let cluster = job.cluster.with_devices(job.cluster.devices() << doublings).ok()?;
        fits(&Job { cluster: cluster.clone(), ..job.clone() }, choices)
            .then(|| format!("use {} ranks", cluster.devices()))
    };
    ways.extend((1..=MOST_DOUBLINGS).find_map(larger));
    if !job.has_narrow_state
        && job.dtype == DType::Bf16
        && fits(&Job { has_narrow_state: true, ..job.clone() }, choices)
    {
        ways.push("keep gradients and moments in 16 bits, with --state-dtype bf16".to_owned());
    }
    if let Some(least) = smallest(&Pricer::new(engine, job), choices) {
        cause += &format!("\n  the smallest needs {}", least.stages[least.fullest()]);
        if least.peak() <= request.usable_memory(&job.cluster) {
            ways.push(format!("use --memory {}", flag_value(least.peak())));
        }
    }
    let help =
        if ways.is_empty() { "use larger devices, or a shorter sequence".to_owned() } else { ways.join("; or ") };
    Error::new(ErrorKind::NoFit, cause).help(help)
}
