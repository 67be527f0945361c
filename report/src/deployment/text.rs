//! A deployment in words: the answer, the frontier, and last the command.

use shardwright_comm::{format_bytes, format_seconds};
use shardwright_ir::{Precision, Stored};
use shardwright_planner::Deployment;
use shardwright_search::ExpertSplit;
use shardwright_serving::{Answer, Demand, Pool, Role};

use super::{DeploymentReport, Sizing};
use crate::summary::answer::Line;
use crate::summary::storage::split_text;
use crate::summary::text::{columns, count, labelled};

pub(super) fn screen(deployment: &Deployment, report: &DeploymentReport) -> String {
    let (header, rows) = frontier_table(deployment, report);
    format!(
        "{}: {}\n\n{}\n{}\n{}",
        report.model,
        setting(deployment),
        labelled(&answer(deployment, report)),
        columns(&header, rows),
        report.command.trim_end()
    )
}

/// Three digits, or the whole number if that has more.
pub(crate) fn figure(value: f64) -> String {
    // What rounds up to a power of ten has a digit more.
    let decimals = (2.0 - (1.0005 * value).log10().floor()).clamp(0.0, 9.0) as usize;
    format!("{value:.decimals$}")
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// What was asked, in two lines.
pub(crate) fn setting(Deployment { options, service, server, .. }: &Deployment) -> String {
    let mut asked = match options.demand() {
        Demand::Rate(rate) => format!("the fewest GPUs for {rate} requests a second"),
        Demand::Gpus(_) => format!("the most throughput from {}", options.cluster),
        Demand::Clients { clients, .. } => format!("{} on {}", counted(clients, "client"), options.cluster),
    };
    let limits = [(options.ttft, "to the first token"), (options.tpot, "a token")];
    let limits =
        limits.iter().filter_map(|(limit, what)| Some(format!("{} {what}", format_seconds((*limit)?.as_secs_f64()))));
    if let Some(limits) = limits.reduce(|first, second| format!("{first} and {second}")) {
        asked += &format!(", within {limits}");
    }
    let parameters = count(service.stored.parameters);
    format!(
        "{parameters} parameters under {}, {} tokens in and {} out\n{asked}",
        server.name(),
        options.input_len,
        options.output_len
    )
}

pub(crate) fn answer(deployment: &Deployment, report: &DeploymentReport) -> Vec<Line> {
    let Deployment { best, service, options, .. } = deployment;
    let sizing = &report.best;
    let gpus = service.cluster.with_devices(1).map_or_else(|_| String::new(), |one| one.to_string());
    let gpus = format!("{}{}", sizing.gpus, gpus.trim_start_matches('1'));
    let replicas = |pool: &Pool| format!("{} of {}", counted(pool.replicas, "replica"), pool.replica);
    let mut lines = match &best.prefill {
        None => vec![("answer", format!("{gpus}, as {}", replicas(&best.pool)))],
        Some(prefill) => vec![
            ("answer", format!("{gpus}, in two pools")),
            ("prefill", format!("{}, busy {:.0}% of the time", replicas(prefill), 100.0 * prefill.point.busy)),
            ("decode", replicas(&best.pool)),
        ],
    };
    if let Some(mixture) = service.model.experts() {
        let replica = best.pool.replica;
        let split = ExpertSplit { count: mixture.experts, parts: replica.ep, inner_parts: replica.expert_tp() };
        lines.push(("experts", split_text(service.imbalance, split)));
    }
    lines.extend(storage(deployment).map(|text| ("storage", text)));
    let [ttft_low, ttft_high] = sizing.ttft_range_seconds.map(format_seconds);
    let [ttft, tpot] = [sizing.ttft_seconds, sizing.tpot_seconds].map(format_seconds);
    lines.push(("predicted", format!("{tpot} a token; the first after {ttft_low} to {ttft_high}, most likely {ttft}")));
    let rate = format!(
        "{} requests a second, {} output tokens/s/GPU",
        figure(best.rate),
        figure(sizing.tokens_per_second_per_gpu)
    );
    lines.push(("rate", rate));
    let batch = best.pool.batch.min(deployment.pricer(&best.pool).most_running());
    lines.push((
        "batch",
        format!("{} under way; a replica runs at most {batch}", counted(sizing.concurrency, "request")),
    ));
    if let Some((cost, price)) = sizing.cost_per_million_tokens.zip(options.price) {
        let cost = if cost > 0.0 { figure(cost) } else { "0".to_owned() };
        lines.push(("cost", format!("{cost} for a million output tokens, at {price} a GPU-hour")));
    }
    lines.extend(best.prefill.iter().chain([&best.pool]).map(|pool| ("per GPU", memory(deployment, pool))));
    lines.extend(report.warnings.iter().map(|warning| ("warning", warning.clone())));
    lines
}

fn memory(deployment: &Deployment, pool: &Pool) -> String {
    let memory = deployment.pricer(pool).memory;
    let [weights, reserve, cache] = [memory.weights, memory.reserve, memory.cache()].map(format_bytes);
    let of_a_group = if pool.replica.dp > 1 { " for each dp group" } else { "" };
    let room = counted(memory.sequences(), "request") + of_a_group;
    let place = match pool.role {
        Role::Both => "",
        Role::Prefill => "in prefill, ",
        Role::Decode => "in decode, ",
    };
    format!("{place}weights {weights}, reserve {reserve}, KV cache {cache}, which holds {room}")
}

/// There is no text if all is stored in 16 bits.
fn storage(Deployment { service, .. }: &Deployment) -> Option<String> {
    let stored = &service.stored;
    let narrow = |part: Stored| part.quantization.filter(|format| format.precision != Precision::Bf16);
    let weights = narrow(stored.attention).or(narrow(stored.mlp)).map(|format| ("weights", format));
    let mut parts = Vec::new();
    if let Some((what, format)) = weights.or(narrow(stored.experts).map(|format| ("experts", format))) {
        let arithmetic = match format.precision {
            _ if format.multiplies_in_fp8 && service.cluster.has_fp8() => "fp8".to_owned(),
            Precision::Nvfp4 if service.cluster.has_fp4() => "nvfp4".to_owned(),
            _ => service.dtype.to_string(),
        };
        parts.push(format!("{what} in {format}; matmuls in {arithmetic}"));
    }
    parts.extend(stored.has_fp8_cache.then(|| "KV cache in fp8".to_owned()));
    (!parts.is_empty()).then(|| parts.join("; "))
}

pub(crate) fn layout(answer: &Answer) -> String {
    let of = |pool: &Pool| format!("{} x ({})", pool.replicas, pool.replica);
    answer
        .prefill
        .map_or_else(|| of(&answer.pool), |prefill| format!("prefill {}, decode {}", of(&prefill), of(&answer.pool)))
}

/// The header, and a row for each answer.
pub(crate) fn frontier_table(
    deployment: &Deployment,
    report: &DeploymentReport,
) -> (Vec<&'static str>, Vec<Vec<String>>) {
    let mut header = vec!["a token", "first token", "tokens/s/GPU", "GPUs", "requests"];
    header.extend(deployment.options.price.map(|_| "cost"));
    header.extend(["replicas", ""]);
    let row = |(answer, sizing): (&Answer, &Sizing)| {
        let mut cells = vec![
            format_seconds(sizing.tpot_seconds),
            format_seconds(sizing.ttft_seconds),
            figure(sizing.tokens_per_second_per_gpu),
            sizing.gpus.to_string(),
            sizing.concurrency.to_string(),
        ];
        cells.extend(sizing.cost_per_million_tokens.map(|cost| format!("{cost:.3}")));
        let remark = match sizing.meets_targets {
            _ if *answer == deployment.best => "the answer",
            true => "",
            false => "too slow",
        };
        cells.extend([layout(answer), remark.to_owned()]);
        cells
    };
    (header, deployment.frontier.iter().zip(&report.frontier).map(row).collect())
}
