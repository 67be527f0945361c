//! From a plan to its file.

use shardwright_ir::{Graph, Layout, NodePlan, Phase, Plan, Precision, Route, ValueId};
use shardwright_planner::{GenerationSizes, Hint, Planned, RecipeReport, SearchResult, TrainingSizes, Workload};
use shardwright_targets::Target;

use super::{FORMAT, PlanFile, has_newer_decoder_ops, has_windowed_cache, nodes, v1};
use crate::tensors::Encoded;

impl PlanFile {
    /// A plan as a file, with repeated layers folded.
    pub fn new(planned: &Planned) -> Self {
        let Planned { graph, task, plan, result, .. } = planned;
        let phase = |p: &Phase| v1::Phase { name: p.name.clone(), sizes: p.sizes.clone(), repeats: p.repeats };
        let recipe = |report: &RecipeReport| {
            let RecipeReport { name, mesh, fits, objective, step_seconds, peak_bytes, .. } = report.clone();
            v1::Recipe { name, mesh, fits, objective, step_seconds, peak_bytes }
        };
        let SearchResult { objective, lower_bound, timed_out, native_step_seconds, .. } = *result;
        let target = (task.target != Target::Native).then(|| task.target.to_string());
        let recipes = result.recipes.iter().map(recipe).collect();
        let hint = |Hint { pattern, is_mark, text, .. }: &Hint| match (pattern.clone(), text.clone()) {
            (pattern, mark) if *is_mark => v1::Hint::Mark { pattern, mark },
            (pattern, style) => v1::Hint::Style { pattern, style },
        };
        let hints = result.hints.list().iter().map(hint).collect();
        let text = |precision: Option<Precision>| precision.map(|precision| precision.to_string());
        let assumptions = task.assumptions.flags().next().map(|_| v1::Assumptions {
            weight_dtype: text(task.assumptions.weights),
            kv_dtype: text(task.assumptions.cache),
            matmul_dtype: text(task.assumptions.matmul),
            expert_imbalance: task.assumptions.imbalance,
            lora_rank: task.assumptions.lora_rank,
        });
        Self(v1::File {
            format: FORMAT.to_owned(),
            version: oldest_version(graph, plan).max(if assumptions.is_some() { 5 } else { 1 }),
            model: task.name.clone(),
            description: task.description.as_deref().map(str::to_owned),
            workload: language_workload(&task.workload),
            forward: task.workload.forward().map(|shape| v1::Forward {
                dims: shape.dims.clone(),
                dtype: shape.dtype.to_string(),
                static_inputs: shape.values.iter().map(|(name, tensor)| (name.clone(), Encoded::new(tensor))).collect(),
            }),
            training: plan.training.zip(task.train.as_ref()).map(|(training, asked)| v1::Training {
                optimizer: training.optimizer.to_string(),
                accumulation: training.accumulation,
                zero: asked.zero.as_ref().map(ToString::to_string),
                recompute: asked.recompute.map(|mode| mode.to_string()),
            }),
            assumptions,
            phases: task.phases.iter().map(phase).collect(),
            cluster: task.cluster.to_toml().lines().map(str::to_owned).collect(),
            memory: task.memory,
            param_memory: task.param_memory,
            search: v1::Search {
                objective,
                lower_bound,
                bound_for_one_ep: result.is_bound_for_one_ep,
                timed_out,
                target,
                native_step_seconds,
                recipe: result.recipe.clone(),
                hints,
                recipes,
            },
            pipeline: plan.pipelining.as_ref().map(|pipelining| v1::Pipeline {
                stages: pipelining.stages,
                schedule: pipelining.schedule.to_string(),
                cuts: pipelining.cuts.clone(),
            }),
            stages: plan.stages.iter().map(|stage| nodes::write(stage, graph)).collect(),
        })
    }
}

/// The oldest version that can hold a plan, so that as many releases as possible read it.
fn oldest_version(graph: &Graph, plan: &Plan) -> u64 {
    let is_ring = |value: ValueId, node: &NodePlan| {
        graph.node(value).op().ring_axis(node.operands.iter().map(Route::to)).is_some()
    };
    let zigzags = |route: &Route| route.steps.iter().map(|step| &step.to).chain([&route.from]).any(Layout::has_zigzag);
    let needs_version_3 = |value: ValueId, node: &NodePlan| {
        let gradients =
            node.gradient.iter().flat_map(|gradient| gradient.operands.iter().flatten().chain([&gradient.result]));
        is_ring(value, node) || node.operands.iter().chain([&node.result]).chain(gradients).any(zigzags)
    };
    let of_stage = |stage: &shardwright_ir::Stage| {
        graph.values().zip(&stage.nodes).any(|(value, node)| needs_version_3(value, node))
            || stage.outputs.iter().any(zigzags)
    };
    if graph.has_frozen_weights() {
        6
    } else if has_newer_decoder_ops(graph) || graph.values().any(|value| graph.ty(value).quantization().is_some()) {
        5
    } else if plan.pipelining.is_some() {
        4
    } else if plan.stages.iter().any(of_stage) {
        3
    } else if has_windowed_cache(graph) {
        2
    } else {
        1
    }
}

fn language_workload(workload: &Workload) -> Option<v1::Workload> {
    match *workload {
        Workload::Generate(GenerationSizes { batch, seq, new_tokens, dtype }) => {
            Some(v1::Workload { batch, seq, max_new_tokens: new_tokens, dtype: dtype.to_string() })
        }
        Workload::Train(TrainingSizes { batch, seq, dtype, .. }) => {
            Some(v1::Workload { batch, seq, max_new_tokens: 0, dtype: dtype.to_string() })
        }
        Workload::Forward(_) | Workload::Graph => None,
    }
}
