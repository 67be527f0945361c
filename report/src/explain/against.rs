//! Two plans side by side.

use std::collections::HashMap;

use serde::Serialize;
use shardwright_base::Error;
use shardwright_comm::format_bytes;
use shardwright_ir::{Op, ValueId};
use shardwright_planner::Planned;

use super::holdings::KINDS;
use super::names::{group, storage_text};
use super::{Explanation, explain};
use crate::TrainingReport;
use crate::summary::answer::answer;

/// How another plan differs from this one. It prints as text. Times are predictions for one step.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// Each plan's model, devices, mesh, workload and budget.
    pub settings: Change<String>,
    /// Whether the two do the same work, without which their times say little about the plans.
    pub same_work: bool,
    /// If both train: their micro-batches, their optimizers, how many weights each has at each ZeRO stage, and the
    /// layers that they recompute differently.
    pub training: Vec<Change<String>>,
    /// The whole step, and then each phase with all its repeats, or each part of a training step.
    pub seconds: Vec<Change<f64>>,
    /// The time for which collectives run behind compute.
    pub hidden_seconds: Change<f64>,
    /// The time of each kind of work, with the largest difference first.
    pub time_by_kind: Vec<Change<f64>>,
    /// The time of each module, with the largest difference first.
    pub time_by_module: Vec<Change<f64>>,
    /// The peak of the fullest rank, and then each kind of its content.
    pub bytes: Vec<Change<u64>>,
    /// The weights and caches of both that they store differently, or at different ZeRO stages.
    pub layouts: Vec<Change<String>>,
}

/// One figure or layout in both plans.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Change<T> {
    /// What it is of.
    pub name: String,
    /// In this plan.
    pub this: T,
    /// In the other.
    pub other: T,
}

/// Compares this plan with another, which may be for another mesh, cluster or workload.
pub fn against(planned: &Planned, other: &Planned) -> Result<Comparison, Error> {
    let both = [explain(planned)?, explain(other)?];
    let by_difference = |mut changes: Vec<Change<f64>>| {
        changes.sort_by(|a, b| (b.other - b.this).abs().total_cmp(&(a.other - a.this).abs()));
        changes
    };
    let seconds = pair(&both, |one| {
        let phases = one.plan.phases.iter().map(|phase| (&*phase.name, phase.repeats as f64 * phase.seconds));
        let parts = one.parts.iter().enumerate().map(|(index, &part)| (part, one.part_seconds(index)));
        [("step", one.plan.step_seconds)].into_iter().chain(phases.filter(|_| !one.trains())).chain(parts).collect()
    });
    let kinds = pair(&both, |one| one.time_by_kind.iter().map(|kind| (&*kind.kind, kind.seconds)).collect());
    let modules = pair(&both, |one| one.modules.iter().map(|module| (&*module.path, module.seconds())).collect());
    let mut bytes = pair(&both, |one| {
        let kinds = one.memory_by_kind.iter().map(|kind| (kind.kind, kind.bytes));
        [("peak", one.plan.peak_bytes)].into_iter().chain(kinds).collect()
    });
    bytes[1..].sort_by_key(|change| KINDS.iter().position(|&kind| kind == change.name).unwrap_or(KINDS.len()));
    let setting = |planned: &Planned, explanation: &Explanation| {
        let recipe = planned.result.recipe.as_ref().map(|recipe| format!(", recipe {recipe}")).unwrap_or_default();
        format!("{}; budget {}{recipe}", explanation.heading, format_bytes(planned.task.memory))
    };
    Ok(Comparison {
        settings: Change { name: "plan".to_owned(), this: setting(planned, &both[0]), other: setting(other, &both[1]) },
        same_work: does_the_work_of(planned, other),
        training: match (&both[0].plan.training, &both[1].plan.training) {
            (Some(ours), Some(theirs)) => {
                let mut changes = choices_against([planned, other], &both);
                changes.extend(training_against(planned, ours, theirs));
                changes
            }
            _ => Vec::new(),
        },
        seconds,
        hidden_seconds: Change {
            name: "hidden collectives".to_owned(),
            this: both[0].hidden_seconds(),
            other: both[1].hidden_seconds(),
        },
        time_by_kind: by_difference(kinds),
        time_by_module: by_difference(modules),
        bytes,
        layouts: layouts_against(planned, other),
    })
}

fn does_the_work_of(planned: &Planned, other: &Planned) -> bool {
    let trained =
        |planned: &Planned| planned.task.workload.training().map(|sizes| (sizes.batch, sizes.seq, sizes.dtype));
    match trained(planned).zip(trained(other)) {
        // A graph is one micro-batch, and the same batch may be cut into any number of them.
        Some((ours, theirs)) => ours == theirs && weight_types(planned).eq(weight_types(other)),
        None => planned.task.phases == other.task.phases && node_types(planned).eq(node_types(other)),
    }
}

/// The stages, the schedule and the way of attention, where two plans' reports differ in them.
fn choices_against(plans: [&Planned; 2], both: &[Explanation; 2]) -> Vec<Change<String>> {
    let lines = [0, 1].map(|side| answer(plans[side], &both[side].plan, &plans[side].parallelism()));
    let change = |name: &str| {
        let [this, other] = lines.each_ref().map(|lines| {
            lines.iter().find(|(label, _)| *label == name).map_or_else(|| "-".to_owned(), |(_, line)| line.clone())
        });
        (this != other).then(|| Change { name: name.to_owned(), this, other })
    };
    ["stages", "schedule", "attention"].into_iter().filter_map(change).collect()
}

fn training_against(planned: &Planned, ours: &TrainingReport, theirs: &TrainingReport) -> Vec<Change<String>> {
    let change = |name: String, figure: &dyn Fn(&TrainingReport) -> String| Change {
        name,
        this: figure(ours),
        other: figure(theirs),
    };
    let mut changes = vec![
        change("micro-batches".to_owned(), &|one| one.accumulation.to_string()),
        change("optimizer".to_owned(), &|one| one.optimizer.clone()),
    ];
    for stage in 0..=3 {
        let count = |one: &TrainingReport| one.zero.values().filter(|&&own| own == stage).count();
        if count(ours) + count(theirs) > 0 {
            changes.push(change(format!("weights at ZeRO {stage}"), &|one| count(one).to_string()));
        }
    }
    let differing = ours.recompute.iter().filter_map(|(layer, ours)| {
        Some((&**layer, (ours, theirs.recompute.get(layer).filter(|&theirs| theirs != ours)?), ()))
    });
    changes.extend(group(&planned.graph, differing).into_iter().map(|group| Change {
        name: format!("recompute in {}", group.path),
        this: group.key.0.clone(),
        other: group.key.1.clone(),
    }));
    changes
}

fn weight_types(planned: &Planned) -> impl Iterator<Item = impl PartialEq> {
    planned.graph.parameters().map(|value| planned.graph.ty(value))
}

fn node_types(planned: &Planned) -> impl Iterator<Item = impl PartialEq> {
    planned.graph.values().map(|value| (planned.graph.node(value).op(), planned.graph.ty(value)))
}

fn stored_layouts(planned: &Planned) -> impl Iterator<Item = (&str, String)> {
    let is_stored = |&value: &ValueId| matches!(planned.graph.node(value).op(), Op::Parameter | Op::State);
    planned.graph.values().filter(is_stored).map(|value| {
        let (node, plan) = (planned.graph.node(value), planned.plan.node(value));
        (node.path(), storage_text(plan, node.ty(), planned.program.mesh()))
    })
}

fn layouts_against(planned: &Planned, other: &Planned) -> Vec<Change<String>> {
    let theirs: HashMap<&str, String> = stored_layouts(other).collect();
    let differing = stored_layouts(planned).filter_map(|(path, ours)| {
        let theirs = theirs.get(path).filter(|theirs| **theirs != ours)?;
        Some((path, (ours, theirs.clone()), ()))
    });
    let groups = group(&planned.graph, differing).into_iter();
    groups.map(|group| Change { name: group.path, this: group.key.0, other: group.key.1 }).collect()
}

/// Lines up the figures of two plans by name. One that a plan lacks is zero there.
fn pair<T: Default>(both: &[Explanation; 2], figures: impl Fn(&Explanation) -> Vec<(&str, T)>) -> Vec<Change<T>> {
    let (mut changes, mut places) = (Vec::new(), HashMap::new());
    for (name, this) in figures(&both[0]) {
        places.entry(name).or_insert_with(Vec::new).insert(0, changes.len());
        changes.push(Change { name: name.to_owned(), this, other: T::default() });
    }
    for (name, other) in figures(&both[1]) {
        // Names may repeat, as when a graph's only phase is called `step`.
        match places.get_mut(name).and_then(Vec::pop) {
            Some(place) => changes[place].other = other,
            None => changes.push(Change { name: name.to_owned(), this: T::default(), other }),
        }
    }
    changes
}
