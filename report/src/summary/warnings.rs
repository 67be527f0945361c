//! What a reader should know before acting on a plan's figures.

use shardwright_passes::stages::Timeline;
use shardwright_planner::Planned;
use shardwright_search::{AxisRole, Parallelism, role_of};

/// The most GPUs in any published training run that the cost model is scored on.
const LARGEST_MEASURED_RUN: usize = 512;
/// The most GPUs in any measured collective.
const LARGEST_MEASURED_GROUP: usize = 80;
/// From this share of the FLOPs on, the rate of attention decides much of a training step.
const LARGE_ATTENTION_SHARE: f64 = 0.25;
/// With no more useful work than this share, half of the cluster is idle.
const HALF: f64 = 0.5;

/// From this share of a training step on, the bubble is worth a warning.
const LARGE_BUBBLE: f64 = 0.25;

/// `timeline` is that of a pipeline that trains.
pub(super) fn warnings(planned: &Planned, parallelism: &Parallelism, timeline: Option<&Timeline>) -> Vec<String> {
    let mut warnings = Vec::from_iter(idle(planned, parallelism));
    if timeline.is_some_and(|timeline| timeline.bubble_seconds() >= LARGE_BUBBLE * timeline.seconds()) {
        warnings.push("the bubble is large: use more micro-batches, or fewer stages".to_owned());
    }
    if let Some(pipeline) = planned.result.faster_pipeline {
        let gain = 100.0 * (planned.result.step_seconds / pipeline.step_seconds - 1.0);
        warnings.push(format!("--pp auto finds a plan with {} stages that is {gain:.0}% faster", pipeline.stages));
    }
    warnings.extend(misleading_axes(planned, parallelism));
    warnings.extend(super::storage::warnings(planned));
    if !planned.task.cluster.is_cpu() {
        warnings.extend(beyond_measurements(planned, parallelism));
    }
    warnings
}

fn idle(planned: &Planned, parallelism: &Parallelism) -> Option<String> {
    let ranks = planned.program.mesh().ranks();
    let busy = (parallelism.busy_share * ranks as f64).round().max(1.0);
    let part = match parallelism.busy_share {
        share if share < HALF * (1.0 - 1e-9) => "most",
        share if share <= HALF * (1.0 + 1e-9) => "half",
        _ => return None,
    };
    Some(format!(
        "{part} of the cluster is idle: {ranks} ranks do the matmuls of about {busy}; raise --batch, or use fewer ranks"
    ))
}

fn misleading_axes(planned: &Planned, parallelism: &Parallelism) -> Vec<String> {
    let mesh = planned.program.mesh();
    let names_give_roles = mesh.axes().len() > 2 && !planned.task.inputs.batch.is_empty();
    let mut warnings = Vec::new();
    for axis in mesh.axes().filter(|axis| axis.size() > 1) {
        let name = mesh.name(axis);
        let named_role = role_of(&name);
        if name == "pp" {
            warnings.push(
                "the axis `pp` is no pipeline, since a hint or a pin names it: every rank runs every layer".to_owned(),
            );
        } else if names_give_roles && named_role != AxisRole::Free && parallelism.role(axis) != Some(named_role) {
            warnings.push(format!("the axis `{name}` does not do what its name says; go by the degrees"));
        }
    }
    warnings
}

fn beyond_measurements(planned: &Planned, parallelism: &Parallelism) -> Vec<String> {
    let program = &planned.program;
    let mut warnings = Vec::new();
    if program.training().is_none() {
        let collectives = program.instructions().iter().filter(|instruction| instruction.collective().is_some());
        let groups = collectives.filter_map(|instruction| program.hop(instruction));
        let widest = groups.map(|hop| hop.axes.iter().map(|axis| axis.size()).product::<usize>()).max();
        if let Some(widest) = widest.filter(|&widest| widest > LARGEST_MEASURED_GROUP) {
            warnings.push(format!(
                "a collective over {widest} GPUs is extrapolated: none was measured on over {LARGEST_MEASURED_GROUP}"
            ));
        }
        return warnings;
    }
    if program.ranks() > LARGEST_MEASURED_RUN {
        warnings.push(format!(
            "the time is extrapolated: no measured run has over {LARGEST_MEASURED_RUN} GPUs, and stragglers are not modelled"
        ));
    }
    if parallelism.parts(AxisRole::Context) > 1 {
        warnings.push("the time is extrapolated: no measured run has context parallelism".to_owned());
    }
    if planned.plan.pipelining.is_some() {
        warnings.push("the time is extrapolated: the cost model has not been scored on runs with stages".to_owned());
    }
    if parallelism.experts.is_some() {
        warnings.push(
            "the time is extrapolated: the cost model has not been scored on training runs with experts".to_owned(),
        );
    }
    let attention_share = parallelism.attention_flops / parallelism.forward_flops;
    if attention_share >= LARGE_ATTENTION_SHARE {
        warnings.push(format!(
            "attention is {:.0}% of the FLOPs, and its rate is fitted to kernels of 2023; today's can be twice as fast",
            100.0 * attention_share
        ));
    }
    warnings
}
