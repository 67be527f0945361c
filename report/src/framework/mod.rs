//! A setup of Megatron or torchtitan in the figures, and the words, of any other plan.

mod answer;
mod explanation;

use std::collections::BTreeMap;

use shardwright_frameworks::Kind;
use shardwright_ir::Collective;
use shardwright_planner::FrameworkPlan;

pub(crate) use self::answer::answer;
pub use self::explanation::explain;
pub(crate) use self::explanation::{STAGE_HEADER, setting_of, stage_rows};
use crate::summary::text::{count, labelled, recipes};
use crate::summary::{throughput, warnings};
use crate::{AxisReport, Degrees, PhaseReport, Report, StageReport, TargetReport, TrainingReport};

/// The key of the one ZeRO stage that all weights have.
const ALL_WEIGHTS: &str = "*";

/// The plan in figures.
pub fn report(plan: &FrameworkPlan) -> Report {
    let FrameworkPlan { job, priced, .. } = plan;
    let setup = &priced.setup;
    let seconds = priced.estimate.by_kind();
    let step_seconds = plan.step_seconds();
    let ranks = job.cluster.devices();
    let rate = job.batch as f64 * job.seq as f64 / step_seconds / ranks as f64;
    let flops = shardwright_frameworks::Pricer::new(plan.engine, job).model_flops();
    let memory = priced.stages[priced.fullest()];
    let accumulation = setup.accumulation(job);
    let stage = |stage: usize| StageReport { layers: setup.layers_of(stage), peak_bytes: priced.stages[stage].peak() };
    let mut report = Report {
        model: plan.name.clone(),
        cluster: job.cluster.to_string(),
        parameters: plan.parameters,
        mesh: [("dp", setup.dp), ("cp", setup.cp), ("tp", setup.tp)]
            .into_iter()
            .filter(|&(name, size)| size > 1 || (name == "dp" && setup.stage_ranks() == 1))
            .map(|(name, size)| AxisReport { name: name.to_owned(), size })
            .collect(),
        degrees: Degrees { dp: setup.dp, cp: setup.cp, tp: setup.tp, ep: setup.ep, pp: setup.pp },
        regular: true,
        micro_batch: Some(setup.micro_batch),
        stages: (0..setup.pp).map(stage).collect(),
        schedule: Some(setup.schedule.to_string()),
        virtual_stages: Some(setup.virtual_stages()),
        bubble_seconds: Some(seconds[Kind::Bubble]),
        tokens_per_second_per_gpu: Some(rate),
        mfu: Some(flops / (step_seconds * job.cluster.peak_flops(job.dtype) * ranks as f64)),
        days: throughput::days(plan.campaign, rate, ranks),
        cost: throughput::cost(plan.campaign, rate),
        warnings: warnings_of(plan),
        step_seconds,
        objective: step_seconds,
        lower_bound: plan.lower_bound,
        bound_for_one_ep: false,
        timed_out: false,
        target: Some(TargetReport { name: plan.target.to_string(), native_step_seconds: None }),
        phases: vec![PhaseReport {
            name: "micro-batch".to_owned(),
            repeats: accumulation,
            seconds: step_seconds / accumulation as f64,
            collective_seconds: seconds.in_collectives() / accumulation as f64,
        }],
        budget_bytes: plan.budget,
        peak_bytes: memory.peak(),
        parameter_bytes: memory.weights,
        state_bytes: memory.weights + memory.gradients + memory.optimizer,
        training: Some(TrainingReport {
            optimizer: job.optimizer.to_string(),
            accumulation,
            gradient_bytes: memory.gradients,
            optimizer_bytes: memory.optimizer,
            zero: BTreeMap::from([(ALL_WEIGHTS.to_owned(), setup.zero)]),
            recompute: setup
                .modes()
                .enumerate()
                .map(|(layer, mode)| (format!("layers.{layer}"), mode.to_string()))
                .collect(),
        }),
        cache_bytes: 0,
        activation_bytes: memory.saved + memory.working,
        collectives: Collective::ALL.iter().map(|kind| kind.key()).zip(priced.estimate.calls).collect(),
        placements: BTreeMap::new(),
        layouts: BTreeMap::new(),
        recipes: plan.recipes.clone(),
        hints: Vec::new(),
        unsplittable: Vec::new(),
        text: String::new(),
    };
    report.text = screen(plan, &report);
    report
}

fn screen(plan: &FrameworkPlan, report: &Report) -> String {
    let mut text = format!("{}: {} parameters", report.model, count(report.parameters));
    text += &format!(" on {}, mesh {}\n{}\n\n", report.cluster, plan.priced.setup.mesh_text(), plan.sizes());
    text += &labelled(&answer(plan, report));
    if plan.job.cluster.devices() > 1 && !report.recipes.is_empty() {
        text += &format!("\n{}", recipes(report));
    }
    text.trim_end().to_owned()
}

fn warnings_of(plan: &FrameworkPlan) -> Vec<String> {
    let FrameworkPlan { job, priced, .. } = plan;
    let has_large_bubble = priced.estimate.by_kind()[Kind::Bubble] >= warnings::LARGE_BUBBLE * plan.step_seconds();
    let others = [
        (has_large_bubble, warnings::BUBBLE_WARNING),
        (!job.cluster.has_nvlink(), "the time is extrapolated: every measured run has NVLink"),
        (
            job.model.experts().is_some(),
            "published runs with experts differ from such a prediction by 16% at the median",
        ),
        (job.has_narrow_state, "gradients and moments are kept in bf16, which changes the results"),
    ];
    let mut all = Vec::from_iter(warnings::over_budget(priced.peak(), plan.budget));
    all.extend(warnings::beyond_the_largest_run(job.cluster.devices()));
    all.extend(others.into_iter().filter(|warning| warning.0).map(|warning| warning.1.to_owned()));
    if let Err(error) = plan.engine.export(job, &priced.setup, "") {
        all.push(format!("there is no export: {}", error.to_string().lines().next().unwrap_or_default()));
    }
    all
}
