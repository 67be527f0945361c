//! Where a setup's time and memory go.

use shardwright_comm::format_bytes;
use shardwright_frameworks::{Estimate, Kind};
use shardwright_planner::FrameworkPlan;

use crate::explain::holdings::{KINDS, Kind as Held};
use crate::summary::columns;
use crate::{Explanation, KindMemory, KindTime};

pub(crate) const STAGE_HEADER: [&str; 5] = ["stage", "layers in its chunks", "state", "kept activations", "per rank"];

/// The time is that of the slowest stage, and the memory that of the fullest.
pub fn explain(plan: &FrameworkPlan) -> Explanation {
    let priced = &plan.priced;
    let Estimate { forward, recompute, backward, update, hidden, .. } = &priced.estimate;
    let all = priced.estimate.by_kind();
    let time = |&kind: &Kind| KindTime {
        kind: kind.to_string(),
        collective: kind.communicates(),
        seconds: all[kind],
        hidden_seconds: hidden[kind],
        phase_seconds: vec![all[kind]],
        part_seconds: [forward, recompute, backward, update].map(|part| part[kind]).into(),
    };
    let mut time_by_kind: Vec<KindTime> = Kind::ALL.iter().map(time).filter(|time| time.seconds > 0.0).collect();
    time_by_kind.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    let memory = priced.stages[priced.fullest()];
    let held = [
        (Held::Weights, memory.weights),
        (Held::Gradients, memory.gradients),
        (Held::Optimizer, memory.optimizer),
        (Held::Saved, memory.saved),
        (Held::Activations, memory.working),
    ];
    Explanation {
        plan: super::report(plan),
        parts: vec!["forward", "recompute", "backward", "update"],
        time_by_kind,
        memory_by_kind: held.map(|(kind, bytes)| KindMemory { kind: KINDS[kind as usize], bytes }).into(),
        modules: Vec::new(),
        collectives: Vec::new(),
        heading: format!("{} on {}", plan.name, setting_of(plan)),
        stages: (priced.setup.pp > 1).then(|| columns(&STAGE_HEADER, stage_rows(plan))),
    }
}

/// The devices, the mesh and the workload, on one line.
pub(crate) fn setting_of(plan: &FrameworkPlan) -> String {
    format!(
        "{}, mesh {}; {}; under {}",
        plan.job.cluster,
        plan.priced.setup.mesh_text(),
        plan.sizes(),
        plan.engine.name()
    )
}

pub(crate) fn stage_rows(plan: &FrameworkPlan) -> Vec<Vec<String>> {
    let setup = &plan.priced.setup;
    let row = |stage: usize| {
        let memory = plan.priced.stages[stage];
        let chunks: Vec<String> = setup.chunks.iter().skip(stage).step_by(setup.pp).map(ToString::to_string).collect();
        let bytes =
            [memory.weights + memory.gradients + memory.optimizer, memory.saved, memory.peak()].map(format_bytes);
        [stage.to_string(), chunks.join(" + ")].into_iter().chain(bytes).collect()
    };
    (0..setup.pp).map(row).collect()
}
