//! The lines that a setup's report and its page open with.

use shardwright_comm::format_bytes;
use shardwright_frameworks::{Job, Setup};
use shardwright_ir::Recompute;
use shardwright_planner::FrameworkPlan;
use shardwright_search::ExpertSplit;

use crate::Report;
use crate::summary::answer::{Line, context_text, degrees, gap, headroom, rates, training_step, whole_run};
use crate::summary::stages::{schedule_text, stages_text};
use crate::summary::storage::split_text;

pub(crate) fn answer(plan: &FrameworkPlan, report: &Report) -> Vec<Line> {
    let FrameworkPlan { job, priced, .. } = plan;
    let setup = &priced.setup;
    let sequence_parallel = if setup.sequence_parallel { "; sequence parallel" } else { "" };
    let mut lines = vec![("degrees", degrees(report) + sequence_parallel)];
    if setup.pp > 1 {
        lines.push(("stages", stages_text(report)));
        lines.extend(schedule_text(setup.schedule, report).map(|text| ("schedule", text)));
    }
    lines.extend((setup.cp > 1).then(|| ("attention", context_text(setup.cp_comm).to_owned())));
    lines.extend(experts(job, setup).map(|text| ("experts", text)));
    lines.extend(job.in_fp8.then(|| ("storage", "matmuls in fp8".to_owned())));
    lines.push(("ZeRO", zero(setup)));
    let count = setup.accumulation(job);
    let plural = if count == 1 { "" } else { "es" };
    lines.push(("batch", format!("{count} micro-batch{plural} of {} on each replica", setup.micro_batch)));
    lines.push(("recompute", recompute(setup)));
    lines.push(("predicted", training_step(job.batch as f64 * job.seq as f64, report)));
    lines.extend(rates(&job.cluster, report).map(|rates| ("rate", rates)));
    lines.extend(whole_run(&job.cluster, plan.campaign, report).map(|run| ("run", run)));
    let fullest = priced.fullest();
    let place = if setup.pp > 1 { format!(", on stage {fullest}") } else { String::new() };
    lines.push(("per rank", format!("{} (of {}){place}", priced.stages[fullest], format_bytes(plan.budget))));
    lines.push(("headroom", headroom(&job.cluster, report)));
    lines.push(("search", format!("{} among {}'s setups", gap(report), plan.engine.name())));
    let overlap = if job.overlaps { "on" } else { "off" };
    lines.push(("target", format!("{}, with overlap {overlap}", plan.target)));
    lines.extend(report.warnings.iter().map(|warning| ("warning", warning.clone())));
    lines
}

fn experts(job: &Job, setup: &Setup) -> Option<String> {
    let count = job.model.experts()?.experts;
    let split = ExpertSplit { count, parts: setup.ep, inner_parts: setup.expert_tp };
    let dispatch = if setup.uses_deep_ep(job) { "; dispatched by DeepEP" } else { "" };
    Some(split_text(job.imbalance, split) + dispatch)
}

fn zero(setup: &Setup) -> String {
    match setup.zero {
        0 => "stage 0".to_owned(),
        stage if setup.copies > 1 => format!("stage {stage} over {} ranks, in {} copies", setup.shards(), setup.copies),
        stage => format!("stage {stage} over {}", if setup.cp > 1 { "dp, cp" } else { "dp" }),
    }
}

fn recompute(setup: &Setup) -> String {
    let layers = setup.modes().filter(|&mode| mode != Recompute::None).count();
    match setup.recomputed_layers {
        _ if layers == 0 => Recompute::None.to_string(),
        _ if layers == setup.modes().count() => format!("{} in every layer", setup.recompute),
        first if setup.pp == 1 => format!("full in the first {first} of the layers"),
        first => format!("full in the first {first} of each chunk's layers, or {layers} in all"),
    }
}
