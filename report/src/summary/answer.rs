//! The lines that the report and the page open with: the plan in the usual terms, and what it costs.

use std::collections::BTreeMap;

use shardwright_comm::{Cluster, format_bytes, format_seconds};
use shardwright_ir::ContextComm;
use shardwright_planner::{Campaign, Planned, memory_breakdown};
use shardwright_search::{AttentionSplit, Parallelism};

use super::stages::{schedule_text, stages_text};
use super::storage::{experts_text, storage_text};
use super::text::count;
use super::training::zero_text;
use super::{Degrees, PhaseReport, Report, TargetReport, throughput};

/// A label, and what stands beside it.
pub(crate) type Line = (&'static str, String);

/// The tokens whose cost is given where a run's are not.
const BILLION: u64 = 1_000_000_000;
/// Beside the commonest ZeRO stage, so many are named.
const MOST_OTHER_STAGES: usize = 2;

pub(crate) fn answer(planned: &Planned, report: &Report, parallelism: &Parallelism) -> Vec<Line> {
    let cluster = &planned.task.cluster;
    let mut lines = vec![("degrees", degrees(report))];
    if let Some(pipelining) = &planned.plan.pipelining {
        lines.push(("stages", stages_text(report)));
        lines.extend(schedule_text(pipelining.schedule, report).map(|text| ("schedule", text)));
    }
    if report.degrees.cp > 1 {
        lines.extend(attention(parallelism).map(|text| ("attention", text)));
    }
    lines.extend(experts_text(planned, &parallelism.expert_ways).map(|text| ("experts", text)));
    lines.extend(storage_text(planned).map(|text| ("storage", text)));
    if let Some(training) = &report.training {
        lines.extend(trained(planned).map(|text| ("trained", text)));
        lines.push(("ZeRO", zero(planned)));
        lines.extend(micro_batches(planned, report, training.accumulation).map(|text| ("batch", text)));
        lines.push(("recompute", training.recompute_text()));
    }
    lines.push(("predicted", step(planned, report)));
    lines.extend(rates(cluster, report).map(|rates| ("rate", rates)));
    lines.extend(whole_run(cluster, planned.campaign, report).map(|run| ("run", run)));
    let used = memory_breakdown(&planned.memory());
    let fullest = planned.program.stages().map(|stages| format!(", on stage {}", stages.fullest())).unwrap_or_default();
    lines.push(("per rank", format!("{used} (of {}){fullest}", format_bytes(report.budget_bytes))));
    lines.push(("headroom", headroom(cluster, report)));
    lines.push(("search", quality(planned, report)));
    lines.extend(report.target.as_ref().map(|target| ("target", target_cost(target, report))));
    lines.extend(report.warnings.iter().map(|warning| ("warning", warning.clone())));
    lines
}

pub(crate) fn degrees(report: &Report) -> String {
    let Degrees { dp, cp, tp, ep, pp, .. } = report.degrees;
    let stages = if pp > 1 { format!(" x pp {pp}") } else { String::new() };
    let experts = if ep > 1 { format!(", with ep {ep}") } else { String::new() };
    let irregular = if report.regular { "" } else { "; not regular: layers or weights differ" };
    format!("dp {dp} x cp {cp} x tp {tp}{stages}{experts}{irregular}")
}

pub(crate) fn context_text(comm: ContextComm) -> &'static str {
    match comm {
        ContextComm::Ring => "ring: keys and values go from rank to rank",
        ContextComm::AllGather => "all-gather of keys and values",
        _ => "all-to-all: each rank attends with some of the heads",
    }
}

/// How attention sees the whole sequence, which context parallelism has split.
fn attention(parallelism: &Parallelism) -> Option<String> {
    let in_words = |way: &AttentionSplit| {
        let how = context_text(way.comm);
        format!("{how}{}", if way.is_zigzag { ", with the tokens split in zigzag" } else { "" })
    };
    let ways: Vec<String> = parallelism.attention.iter().map(in_words).collect();
    (!ways.is_empty()).then(|| ways.join("; in other layers "))
}

/// There is no text if all weights are.
fn trained(Planned { graph, .. }: &Planned) -> Option<String> {
    let trained = graph.parameters().filter(|&weight| !graph.node(weight).is_frozen());
    let elements: usize = trained.map(|weight| graph.ty(weight).elements()).sum();
    graph.has_frozen_weights().then(|| format!("{} parameters; the others are frozen", count(elements as u64)))
}

/// The stages of the most weights, each with the axes that carry it.
fn zero(Planned { graph, plan, program, .. }: &Planned) -> String {
    let mut elements: BTreeMap<String, f64> = BTreeMap::new();
    for weight in graph.parameters() {
        let node = plan.node(weight);
        if node.gradient.is_some() {
            *elements.entry(zero_text(node, program.mesh())).or_default() += graph.ty(weight).elements() as f64;
        }
    }
    let total: f64 = elements.values().sum();
    let mut percents: Vec<(String, f64)> =
        elements.into_iter().map(|(stage, count)| (stage, (100.0 * count / total).round())).collect();
    percents.sort_by(|a, b| b.1.total_cmp(&a.1));
    let Some(((stage, most), others)) = percents.split_first() else { return "none".to_owned() };
    if *most >= 100.0 {
        return format!("stage {stage}");
    }
    let others = others.iter().filter(|(_, percent)| *percent >= 1.0).take(MOST_OTHER_STAGES);
    let others: String = others.map(|(stage, percent)| format!("; stage {stage} for {percent}%")).collect();
    format!("stage {stage} for {most}% of the parameters{others}")
}

fn micro_batches(planned: &Planned, report: &Report, count: usize) -> Option<String> {
    let size = report.micro_batch?;
    let samples = planned.view().batch?;
    let plural = if count == 1 { "" } else { "es" };
    Some(if size * report.degrees.dp == samples {
        format!("{count} micro-batch{plural} of {size} on each replica")
    } else {
        format!("{count} micro-batch{plural} of {samples} in all, with at most {size} on a replica")
    })
}

fn step(planned: &Planned, report: &Report) -> String {
    if let Some(sizes) = planned.task.workload.training() {
        return training_step(sizes.batch as f64 * sizes.seq as f64, report);
    }
    let step = format!("{} a step", format_seconds(report.step_seconds));
    let phase = |phase: &PhaseReport| match phase.repeats {
        1 => format!("{} {}", phase.name, format_seconds(phase.seconds)),
        repeats => format!("{} {repeats} x {}", phase.name, format_seconds(phase.seconds)),
    };
    let phases: Vec<String> = report.phases.iter().map(phase).collect();
    if phases.len() > 1 { format!("{step}: {}", phases.join(", ")) } else { step }
}

pub(crate) fn training_step(tokens: f64, report: &Report) -> String {
    let rate = count((tokens / report.step_seconds).round() as u64);
    let waiting = 100.0 * report.phases[0].collective_seconds / report.phases[0].seconds;
    format!(
        "{} a step: {rate} tokens a second, {waiting:.0}% of it in collectives",
        format_seconds(report.step_seconds)
    )
}

pub(crate) fn rates(cluster: &Cluster, report: &Report) -> Option<String> {
    let mfu = format!("MFU {:.1}%", 100.0 * report.mfu?);
    let Some(tokens) = report.tokens_per_second_per_gpu else { return Some(mfu) };
    Some(format!("{} tokens/s/{}, {mfu}", amount(tokens), device(cluster)))
}

pub(crate) fn whole_run(cluster: &Cluster, campaign: Campaign, report: &Report) -> Option<String> {
    let tokens = campaign.tokens.unwrap_or(BILLION);
    let time = report.days.map(|days| match days {
        1.0.. => format!("take {days:.1} days"),
        _ => format!("take {} hours", amount(24.0 * days)),
    });
    let cost = throughput::cost(Campaign { tokens: Some(tokens), ..campaign }, report.tokens_per_second_per_gpu?)
        .zip(campaign.price);
    let cost = cost.map(|(cost, price)| format!("cost {} at {price} a {}-hour", amount(cost), device(cluster)));
    let parts: Vec<String> = time.into_iter().chain(cost).collect();
    (!parts.is_empty()).then(|| format!("{} tokens {}", count(tokens), parts.join(", and ")))
}

pub(crate) fn headroom(cluster: &Cluster, report: &Report) -> String {
    let in_budget = format!("{} of the budget", format_bytes(report.budget_bytes.saturating_sub(report.peak_bytes)));
    let capacity = format_bytes(cluster.memory());
    match cluster.memory().checked_sub(report.peak_bytes) {
        _ if cluster.is_cpu() || cluster.memory() == report.budget_bytes => in_budget,
        Some(left) => format!("{in_budget}, and {} of the GPU's {capacity}", format_bytes(left)),
        None => format!("{in_budget}, but the GPU has only {capacity}"),
    }
}

pub(crate) fn gap(report: &Report) -> String {
    let gap = 100.0 * (report.objective / report.lower_bound - 1.0);
    match gap {
        f64::INFINITY => "no bound is known".to_owned(),
        50.0.. => format!("at most {:.1}x the optimum", (10.0 + gap / 10.0).ceil() / 10.0),
        gap if gap > 0.0 => format!("within {:.2}% of optimal", (gap * 100.0).ceil() / 100.0),
        _ => "optimal".to_owned(),
    }
}

fn quality(planned: &Planned, report: &Report) -> String {
    let quality = gap(report);
    let under = match (&planned.result.recipe, report.hints.is_empty()) {
        (Some(recipe), true) => format!(" under the recipe {recipe}"),
        (Some(recipe), false) => format!(" under the recipe {recipe} and the hints"),
        (None, false) => " under the hints".to_owned(),
        (None, true) => String::new(),
    };
    let stopped = if report.timed_out { "; stopped at the time limit" } else { "" };
    let among = if report.degrees.pp > 1 && report.training.is_some() {
        ", among pipelines that treat equal layers alike"
    } else if report.bound_for_one_ep {
        ", among plans with the same ep in all layers"
    } else {
        ""
    };
    format!("{quality}{under}{among}{stopped}")
}

fn target_cost(target: &TargetReport, report: &Report) -> String {
    let cost = match target.native_step_seconds.map(|native| (native, report.step_seconds / native)) {
        Some((_, ..1.005)) => ", whose limits cost nothing here".to_owned(),
        Some((native, ratio)) => {
            format!(", whose limits cost {ratio:.2}x: without them, its kernels would take {}", format_seconds(native))
        }
        None => String::new(),
    };
    format!("{}{cost}", target.name)
}

fn device(cluster: &Cluster) -> &'static str {
    if cluster.is_cpu() { "rank" } else { "GPU" }
}

fn amount(amount: f64) -> String {
    if amount < 100.0 { format!("{amount:.2}") } else { count(amount.round() as u64) }
}
