//! What a reader should know before acting on a plan's figures.

use shardwright_comm::format_bytes;
use shardwright_ir::Op;
use shardwright_passes::Memory;
use shardwright_passes::stages::Timeline;
use shardwright_planner::Planned;
use shardwright_search::{AxisRole, Parallelism, role_of};

/// The most GPUs in any published training run that the cost model is scored on.
const LARGEST_MEASURED_RUN: usize = 2304;
/// The most GPUs in any measured collective.
const LARGEST_MEASURED_GROUP: usize = 80;
/// With no more useful work than this share, half of the cluster is idle.
const HALF: f64 = 0.5;

/// Our attention is worth a warning once it adds this share to a step.
const SLOW_ATTENTION: f64 = 0.25;

/// From this share of a training step on, the bubble is worth a warning.
pub(crate) const LARGE_BUBBLE: f64 = 0.25;
pub(crate) const BUBBLE_WARNING: &str = "the bubble is large: use more micro-batches, or fewer stages";

/// `timeline` is that of a pipeline that trains.
pub(super) fn warnings(
    planned: &Planned,
    parallelism: &Parallelism,
    memory: &Memory,
    timeline: Option<&Timeline>,
) -> Vec<String> {
    let mut warnings = Vec::from_iter(over_budget(memory.peak, planned.task.memory));
    warnings.extend(idle(planned, parallelism));
    if timeline.is_some_and(|timeline| timeline.bubble_seconds() >= LARGE_BUBBLE * timeline.seconds()) {
        warnings.push(BUBBLE_WARNING.to_owned());
    }
    if let Some(pipeline) = planned.result.faster_pipeline {
        let gain = 100.0 * (planned.result.step_seconds / pipeline.step_seconds - 1.0);
        warnings.push(format!("--pp auto finds a plan with {} stages that is {gain:.0}% faster", pipeline.stages));
    }
    warnings.extend(misleading_axes(planned, parallelism));
    warnings.extend(super::storage::warnings(planned));
    if !planned.task.cluster.is_cpu() {
        warnings.extend(beyond_measurements(planned, parallelism));
        warnings.extend(slow_attention(planned));
        warnings.extend(wide_dispatch(planned, parallelism));
    }
    warnings
}

/// A saved plan may have been made under an earlier accounting.
pub(crate) fn over_budget(peak: u64, budget: u64) -> Option<String> {
    (peak > budget).then(|| {
        format!(
            "the plan needs {}, which is over its budget of {}; plan again",
            format_bytes(peak),
            format_bytes(budget)
        )
    })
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

fn slow_attention(planned: &Planned) -> Option<String> {
    let Planned { task, program, result, .. } = planned;
    let tuned = Some(task.cluster.with_tuned_attention()).filter(|tuned| *tuned != task.cluster)?;
    let loss = result.step_seconds / program.step_seconds(&tuned, &task.phases).ok()? - 1.0;
    (loss >= SLOW_ATTENTION).then(|| {
        format!(
            "our own attention kernels make the step {:.0}% longer than tuned ones would on this same plan",
            100.0 * loss
        )
    })
}

/// Along `tp`, the experts' ranks have the same tokens anyway.
fn wide_dispatch(Planned { graph, .. }: &Planned, parallelism: &Parallelism) -> Option<String> {
    let group = parallelism.experts?.parts / parallelism.parts(AxisRole::Tensor);
    let chosen = graph.values().find_map(|value| match graph.node(value).op() {
        Op::Experts(experts) => Some(experts.top),
        _ => None,
    })?;
    (group >= 2 * chosen).then(|| {
        format!(
            "tokens reach the experts by all-gather, which moves about {}x the bytes of a framework's all-to-all",
            group / chosen
        )
    })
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
    warnings.extend(beyond_the_largest_run(program.ranks()));
    let features = [
        (parallelism.parts(AxisRole::Context) > 1, "context parallelism"),
        (planned.plan.pipelining.is_some(), "stages"),
        (parallelism.experts.is_some(), "experts"),
    ];
    let features: Vec<&str> = features.into_iter().filter(|feature| feature.0).map(|feature| feature.1).collect();
    if !features.is_empty() {
        warnings.push(format!(
            "the time is extrapolated: runs with {} are scored only under the targets megatron and torchtitan",
            features.join(" or ")
        ));
    }
    warnings
}

pub(crate) fn beyond_the_largest_run(ranks: usize) -> Option<String> {
    (ranks > LARGEST_MEASURED_RUN).then(|| {
        format!("the time is extrapolated: no measured run has over {LARGEST_MEASURED_RUN} GPUs, and stragglers are not modelled")
    })
}
