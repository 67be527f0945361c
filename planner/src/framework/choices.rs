//! What a request fixes of a framework's setup.

use std::fmt::Display;

use shardwright_base::{Error, ensure};
use shardwright_frameworks::{Choices, Engine, Job};
use shardwright_ir::{Mesh, Schedule};

use super::recipes;
use crate::{PipelineDegree, Request};

pub(super) fn of_request(engine: &dyn Engine, job: &Job, request: &Request) -> Result<Choices, Error> {
    let name = engine.name();
    ensure!(request.hints.is_empty(), "{name} splits every layer in its own way, and takes no hints"; "drop --style, --mark and --hints");
    ensure!(request.param_memory.is_none(), "--param-memory does not apply to {name}"; "use --memory, or --zero");
    ensure!(request.zero().is_none_or(|zero| zero.axis().is_none()), "{name} chooses the axes that carry ZeRO"; "give --zero a stage alone");
    let train = request.train.clone().unwrap_or_default();
    let settings = request.degrees.settings;
    let mut choices = Choices {
        dp: request.degrees.dp,
        cp: request.degrees.cp,
        tp: request.degrees.tp,
        ep: settings.ep,
        pp: if let Some(PipelineDegree::Exactly(stages)) = request.stages.degree { Some(stages) } else { None },
        virtual_stages: request.stages.settings.virtual_stages,
        schedule: request.stages.settings.schedule,
        micro_batch: train.micro_batch,
        accumulation: train.accumulate,
        zero: request.zero().map(|zero| zero.stage()),
        copies: None,
        sequence_parallel: settings.sequence_parallel,
        cp_comm: settings.cp_comm,
        recompute: train.recompute,
    };
    if let Some(mesh) = &request.mesh {
        take_mesh(&mut choices, mesh)?;
    }
    if let Some(recipe) = request.recipe {
        choices = recipes::beneath(choices, recipes::of_name(engine, job, &recipe.to_string()));
    }
    if choices.schedule == Some(Schedule::Interleaved) && choices.virtual_stages == Some(1) {
        choices.schedule = Some(Schedule::OneForwardOneBackward);
    }
    check(engine, &choices)?;
    Ok(choices)
}

fn take_mesh(choices: &mut Choices, mesh: &Mesh) -> Result<(), Error> {
    let mut degrees =
        [("dp", &mut choices.dp), ("cp", &mut choices.cp), ("tp", &mut choices.tp), ("pp", &mut choices.pp)];
    let is_a_degree = |name: &str| degrees.iter().any(|degree| degree.0 == name);
    ensure!(
        !mesh.has_device_order() && mesh.axes().all(|axis| is_a_degree(&mesh.name(axis))),
        "the mesh {mesh} says more than a framework's degrees can";
        "name its axes dp, cp, tp and pp, and give --ep apart"
    );
    for (name, degree) in &mut degrees {
        let size = mesh.axis(name).map_or(1, |axis| axis.size());
        ensure!(degree.is_none_or(|given| given == size), "the mesh {mesh} conflicts with --{name}"; "drop one of them");
        **degree = Some(size);
    }
    Ok(())
}

fn check(engine: &dyn Engine, choices: &Choices) -> Result<(), Error> {
    for (flag, count) in counts(choices) {
        ensure!(count != Some(0), "--{flag} is 0, and must be at least 1");
    }
    let offers = engine.offers();
    offered(engine, "zero", choices.zero, offers.zero_stages)?;
    offered(engine, "cp-comm", choices.cp_comm, offers.cp_comms)?;
    // A schedule has no effect on one stage.
    offered(engine, "schedule", choices.schedule.filter(|_| choices.pp != Some(1)), offers.schedules)
}

fn offered<T: PartialEq + Display>(
    engine: &dyn Engine,
    flag: &str,
    given: Option<T>,
    offered: &[T],
) -> Result<(), Error> {
    let Some(given) = given.filter(|given| !offered.contains(given)) else { return Ok(()) };
    let names: Vec<String> = offered.iter().map(ToString::to_string).collect();
    Err(Error::bad(format!("{} does not have --{flag} {given}", engine.name()))
        .help(format!("use one of {}", names.join(", "))))
}

/// The counts that can be given, by their flags.
pub(super) fn counts(choices: &Choices) -> [(&'static str, Option<usize>); 8] {
    [
        ("dp", choices.dp),
        ("cp", choices.cp),
        ("tp", choices.tp),
        ("ep", choices.ep),
        ("pp", choices.pp),
        ("virtual-stages", choices.virtual_stages),
        ("micro-batch", choices.micro_batch),
        ("accumulate", choices.accumulation),
    ]
}
