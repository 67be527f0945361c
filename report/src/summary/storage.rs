//! The lines on a plan's experts, and on what it stores in fewer bits.

use std::collections::BTreeMap;

use shardwright_ir::{Graph, Op, Precision, Quantization};
use shardwright_planner::Planned;
use shardwright_search::ExpertSplit;

pub(super) fn experts_text(planned: &Planned, ways: &[(ExpertSplit, usize)]) -> Option<String> {
    let imbalance = planned.task.assumptions.expert_imbalance();
    if let [(way, _)] = ways {
        return Some(split_text(imbalance, *way));
    }
    let texts = ways.iter().map(|&(way, layers)| format!("in {layers} of the layers, {}", split_text(imbalance, way)));
    texts.reduce(|before, text| format!("{before}; {text}"))
}

pub(crate) fn split_text(imbalance: f64, ExpertSplit { count, parts, inner_parts }: ExpertSplit) -> String {
    let each = if inner_parts > 1 { format!(", each split {inner_parts} ways") } else { String::new() };
    if parts == 1 {
        return format!("all {count} on every rank{each}");
    }
    // No rank gets more than all the tokens.
    let imbalance = imbalance.min(parts as f64);
    format!(
        "{} of {count} on a rank{each}, with up to {imbalance}x their even share of the tokens",
        count.div_ceil(parts)
    )
}

/// There is no text if all is stored and multiplied in its own type.
pub(super) fn storage_text(planned: &Planned) -> Option<String> {
    let graph = &planned.graph;
    let mut elements: BTreeMap<String, f64> = BTreeMap::new();
    let mut total = 0.0;
    for ty in graph.parameters().map(|weight| graph.ty(weight)) {
        total += ty.elements() as f64;
        if let Some(stored) = ty.quantization().filter(|stored| stored.precision != Precision::Bf16) {
            *elements.entry(stored.to_string()).or_default() += ty.elements() as f64;
        }
    }
    let share =
        |(format, count): (&String, &f64)| format!("{format} for {:.1}% of the parameters", 100.0 * count / total);
    let mut parts: Vec<String> = elements.iter().map(share).collect();
    if multiplies_in_fp8(graph) && planned.task.cluster.has_fp8() {
        parts.push("matmuls in fp8".to_owned());
    } else if !parts.is_empty() {
        parts.push(format!("matmuls in {}", planned.task.workload.dtype()?));
    }
    parts.extend(stored(graph, Op::State).next().map(|stored| format!("KV cache in {stored}")));
    (!parts.is_empty()).then(|| parts.join("; "))
}

pub(super) fn warnings(planned: &Planned) -> Vec<String> {
    let mut warnings = Vec::new();
    if multiplies_in_fp8(&planned.graph) && !planned.task.cluster.has_fp8() {
        warnings
            .push("these devices have no FP8 units, so the weights are priced as widened for each matmul".to_owned());
    }
    if planned.graph.values().any(|value| planned.graph.ty(value).quantization().is_some()) {
        warnings.push("the plan is for another engine: Shardwright's ranks run nothing that is quantised".to_owned());
    }
    warnings
}

fn stored(graph: &Graph, source: Op) -> impl Iterator<Item = Quantization> {
    graph
        .values()
        .filter(move |&value| *graph.node(value).op() == source)
        .filter_map(|value| graph.ty(value).quantization())
}

fn multiplies_in_fp8(graph: &Graph) -> bool {
    stored(graph, Op::Parameter).any(|stored| stored.multiplies_in_fp8)
}
