//! What a plan that trains adds to its report.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use shardwright_comm::format_bytes;
use shardwright_ir::{Graph, Mesh, NodePlan, Op, Recompute, layer_of};
use shardwright_passes::{Lane, Memory, Part, Program, When};
use shardwright_planner::Planned;
use shardwright_planner::fold::ranges;

/// What the search chose for a training step, beside the layouts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TrainingReport {
    /// `adamw` or `sgd`.
    pub optimizer: String,
    /// The number of micro-batches in a step.
    pub accumulation: usize,
    /// The fullest rank's gradients.
    pub gradient_bytes: u64,
    /// Its moments and f32 master weights.
    pub optimizer_bytes: u64,
    /// The ZeRO stage of each weight that is trained or frozen. One that is split no further than ops read it has 0.
    pub zero: BTreeMap<String, u8>,
    /// For each layer: `none`, `selective` or `full`.
    pub recompute: BTreeMap<String, String>,
}

impl TrainingReport {
    pub(super) fn new(Planned { graph, plan, .. }: &Planned, memory: &Memory) -> Option<Self> {
        let training = plan.training?;
        let (mut zero, mut layers) = (BTreeMap::new(), BTreeMap::new());
        for (node, own) in graph.values().map(|value| graph.node(value)).zip(&plan.stages[0].nodes) {
            if let Some(gradient) = own.gradient.as_ref().filter(|_| *node.op() == Op::Parameter) {
                zero.insert(node.path().to_owned(), gradient.zero.as_ref().map_or(0, |zero| zero.stage));
            } else if let Some((prefix, number, _)) = layer_of(node.path()).filter(|_| !node.op().is_source()) {
                layers.insert((prefix, number), own.recompute);
            }
        }
        Some(Self {
            optimizer: training.optimizer.to_string(),
            accumulation: training.accumulation,
            gradient_bytes: memory.gradients,
            optimizer_bytes: memory.optimizer,
            zero,
            recompute: layers
                .into_iter()
                .map(|((prefix, number), mode)| (format!("{prefix}{number}"), mode.to_string()))
                .collect(),
        })
    }

    /// `none`, or the layers of each other mode: `full in layers 0-3; selective in layer 4`.
    pub(super) fn recompute_text(&self) -> String {
        let of_mode = |mode: &Recompute| {
            let layers = self.recompute.iter().filter(|layer| *layer.1 == mode.to_string());
            let numbers: BTreeSet<usize> = layers.clone().filter_map(|layer| Some(layer_of(layer.0)?.1)).collect();
            match layers.count() {
                0 => None,
                all if all == self.recompute.len() => Some(format!("{mode} in every layer")),
                1 => Some(format!("{mode} in layer {}", ranges(&numbers))),
                _ => Some(format!("{mode} in layers {}", ranges(&numbers))),
            }
        };
        let parts: Vec<String> = Recompute::ALL[1..].iter().rev().filter_map(of_mode).collect();
        if parts.is_empty() { Recompute::None.to_string() } else { parts.join("; ") }
    }
}

/// A weight's stage, and the axes that carry it: `2 over dp`.
pub(super) fn zero_text(plan: &NodePlan, mesh: &Mesh) -> String {
    let Some(gradient) = &plan.gradient else { return "not trained".to_owned() };
    gradient.zero.as_ref().map_or("0".to_owned(), |zero| {
        let carriers =
            mesh.axes().filter(|&axis| zero.gather.from.is_split_on(axis) && !zero.gather.to().is_split_on(axis));
        format!("{} over {}", zero.stage, carriers.map(|axis| mesh.name(axis)).collect::<Vec<_>>().join(", "))
    })
}

/// A step has too many collectives to list by module, so they are counted by what they carry.
pub(super) fn collective_rows(graph: &Graph, program: &Program) -> Vec<Vec<String>> {
    let micro_batches = program.training().map_or(1, |step| step.training.accumulation);
    let mut rows = BTreeMap::new();
    for instruction in program.instructions() {
        let Some((kind, hop)) = instruction.collective().zip(program.hop(instruction)) else { continue };
        let reduces = hop.from.reduction().is_some();
        let (place, what) = match (*graph.node(instruction.value).op() == Op::Parameter, instruction.part) {
            (_, Part::Backward) if instruction.lane() == Lane::Ring => {
                (2, "keys, values and their gradients, in a ring")
            }
            _ if instruction.lane() == Lane::Ring => (0, "keys and values, in a ring"),
            (true, _) if instruction.part == Part::Update || instruction.when == When::First => (5, "updated weights"),
            (true, Part::Backward) if reduces => (4, "weights' gradients"),
            (true, _) => (3, "weights"),
            (false, Part::Update) => (6, "the gradients' norm"),
            (false, Part::Backward) => (2, "activations, backward"),
            (false, Part::Recompute) => (1, "activations, recomputed"),
            (false, _) => (0, "activations, forward"),
        };
        let axes: Vec<String> = hop.axes.iter().map(|&axis| program.mesh().name(axis)).collect();
        let (count, bytes) = rows.entry((place, what, kind, axes.join(", "))).or_insert((0, 0));
        (*count, *bytes) = (*count + instruction.when.times(micro_batches), hop.bytes(&[]).max(*bytes));
    }
    let row = |((_, what, kind, axes), (count, bytes)): ((_, &str, _, _), _)| {
        vec![format!("{count} x {kind}"), axes, what.to_owned(), format_bytes(bytes)]
    };
    rows.into_iter().map(row).collect()
}
