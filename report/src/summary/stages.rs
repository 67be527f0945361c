//! A plan's pipeline stages, in figures and in words.

use serde::Serialize;
use shardwright_base::Error;
use shardwright_comm::format_seconds;
use shardwright_ir::{Pipelining, Schedule};
use shardwright_passes::blocks;
use shardwright_passes::stages::Timeline;
use shardwright_planner::Planned;

use super::Report;

/// One pipeline stage. A plan without a pipeline has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct StageReport {
    /// The number of its layers, over all its chunks. The embedding and the head do not count.
    pub layers: usize,
    /// All that its fullest rank allocates.
    pub peak_bytes: u64,
}

pub(crate) fn stages(planned: &Planned) -> Vec<StageReport> {
    let Planned { graph, plan, program, .. } = planned;
    let memory_of = |stage: usize| if plan.pipelining.is_some() { program.memory_of(stage) } else { planned.memory() };
    let empty = |stage: usize| StageReport { layers: 0, peak_bytes: memory_of(stage).peak };
    let mut stages: Vec<StageReport> = (0..plan.pipeline_stages()).map(empty).collect();
    for layer in blocks(graph).iter().filter(|block| block.is_layer) {
        let stage_of = |pipelining: &Pipelining| {
            pipelining.stage_of_chunk(pipelining.cuts.partition_point(|&cut| cut <= layer.values.start))
        };
        stages[plan.pipelining.as_ref().map_or(0, stage_of)].layers += 1;
    }
    stages
}

/// The simulated training step of a pipeline, or one run of its first phase.
pub(crate) fn timeline(Planned { task, program, .. }: &Planned) -> Result<Option<Timeline>, Error> {
    Ok(program.timeline(&task.cluster, task.phases.first().map_or(&[], |phase| &phase.sizes))?)
}

/// As in `4, with 9, 8, 8 and 7 layers`. Of many stages, each run of equal ones is given once.
pub(crate) fn stages_text(report: &Report) -> String {
    /// More stages than this are listed in runs.
    const FEW: usize = 8;
    let count = report.stages.len();
    if report.stages.iter().all(|stage| stage.layers == 0) {
        return count.to_string();
    }
    let run = |run: &[StageReport]| match run {
        [only] => only.layers.to_string(),
        _ => format!("{} x {}", run.len(), run[0].layers),
    };
    let runs: Vec<String> = report.stages.chunk_by(|a, b| count > FEW && a.layers == b.layers).map(run).collect();
    format!("{count}, with {} layers", runs.join(" + "))
}

pub(crate) fn schedule_text(schedule: Schedule, report: &Report) -> Option<String> {
    let bubble = report.bubble_seconds?;
    let name = match schedule {
        Schedule::Interleaved if report.virtual_stages? > 1 => {
            format!("interleaved, with {} virtual stages", report.virtual_stages?)
        }
        other => other.to_string(),
    };
    let share = 100.0 * bubble / report.step_seconds;
    Some(format!("{name}; the bubble is {}, or {share:.0}% of the step", format_seconds(bubble)))
}
