//! What a plan does and costs, as data.

pub(crate) mod answer;
mod layouts;
pub(crate) mod stages;
pub(crate) mod storage;
pub(crate) mod text;
pub(crate) mod throughput;
mod training;
pub(crate) mod warnings;

use std::collections::BTreeMap;

use serde::Serialize;
use shardwright_base::{Error, parallel};
use shardwright_ir::{Collective, Phase, Pipelining, Plan, Role, ValueId};
use shardwright_passes::Instruction;
use shardwright_passes::stages::Timeline;
use shardwright_planner::{HintReport, Planned, RecipeReport};
use shardwright_search::{AxisRole, Parallelism};
use shardwright_targets::Target;
use shardwright_targets::torch::{Applied, Calls};

use self::layouts::WeightLayouts;
pub use self::stages::StageReport;
pub(crate) use self::text::{columns, mesh_text};
pub use self::training::TrainingReport;

/// A plan in figures. It prints as one screen of text, and serialises as the `--json` of `shardwright plan`.
///
/// Times are predictions. Bytes are those of the fullest rank.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The model's name.
    pub model: String,
    /// The devices.
    pub cluster: String,
    /// The number of weights' elements, with tied ones counted once.
    pub parameters: u64,
    /// The mesh's axes, major first. In a pipeline, those of each stage.
    pub mesh: Vec<AxisReport>,
    /// The degrees of parallelism, by what the axes really do.
    pub degrees: Degrees,
    /// Whether equal layers have equal layouts, all weights have one ZeRO stage, and the layers that recompute are a run.
    pub regular: bool,
    /// In training, the sequences or samples in one replica's micro-batch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub micro_batch: Option<usize>,
    /// Each pipeline stage. A plan without a pipeline has one.
    pub stages: Vec<StageReport>,
    /// In training, the schedule as `--schedule` takes it. One stage runs `1f1b`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schedule: Option<String>,
    /// In training, the chunks of layers on each stage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub virtual_stages: Option<usize>,
    /// In training, the seconds of a step in which the busiest stage waits for others.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bubble_seconds: Option<f64>,
    /// In training a language model, the tokens that one device gets through in a second.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens_per_second_per_gpu: Option<f64>,
    /// In training, the model's FLOPs as a share of the devices' peak. What is recomputed does not count.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mfu: Option<f64>,
    /// The days that training on `Options::tokens` takes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub days: Option<f64>,
    /// What those cost at `Options::price`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost: Option<f64>,
    /// What to know before acting on the figures.
    pub warnings: Vec<String>,
    /// The seconds of one step: all its phases, with the collectives that overlap compute simulated.
    pub step_seconds: f64,
    /// What the search minimised, which is `step_seconds`.
    pub objective: f64,
    /// No plan on the meshes tried that fits the budgets and meets the pins has a lower objective.
    pub lower_bound: f64,
    /// Whether that bound holds only for plans that have one `ep` for all layers.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub bound_for_one_ep: bool,
    /// Whether the time limit cut the search short.
    pub timed_out: bool,
    /// Set if the search kept to what another engine can carry out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<TargetReport>,
    /// The phases of a step.
    pub phases: Vec<PhaseReport>,
    /// The most that a rank may allocate.
    pub budget_bytes: u64,
    /// All that a rank allocates. Under a framework, these are its live tensors.
    pub peak_bytes: u64,
    /// Its weights.
    pub parameter_bytes: u64,
    /// Its weights, gradients and optimizer state. In inference these are the weights alone.
    pub state_bytes: u64,
    /// In training, the rest of the step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub training: Option<TrainingReport>,
    /// Its KV cache.
    pub cache_bytes: u64,
    /// Its arena of activations and other transients.
    pub activation_bytes: u64,
    /// How many collectives of each kind one run of the graph makes: the prefill, one decode step, or one
    /// micro-batch with all that happens once a step. Under [`Target::Torch`] they are the calls that PyTorch makes.
    pub collectives: BTreeMap<&'static str, usize>,
    /// For each weight, a placement for each mesh axis: `R`, `S0`, `S1`. Megatron and torchtitan place their own, and list none.
    pub placements: BTreeMap<String, Vec<String>>,
    /// For each weight, its layout in full, with the order of nested splits and their factors.
    pub layouts: BTreeMap<String, String>,
    /// The usual hand-written plans, priced the same way.
    pub recipes: Vec<RecipeReport>,
    /// The hints, in the order that they were applied.
    pub hints: Vec<HintReport>,
    /// The ops that have no way to split, and so run whole on every rank. A built-in language model lists none.
    pub unsplittable: Vec<String>,
    #[serde(skip)]
    pub(crate) text: String,
}

/// How the matmuls with weights are split. The degrees multiply to the number of ranks, `ep` apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Degrees {
    /// Data parallelism: replicas that split the batch, or repeat each other's work.
    pub dp: usize,
    /// Context parallelism, which splits the sequence.
    pub cp: usize,
    /// Tensor parallelism, which splits the weights as ops read them.
    pub tp: usize,
    /// Expert parallelism, which deals the experts out to ranks of `dp` x `cp` x `tp`.
    pub ep: usize,
    /// Pipeline stages.
    pub pp: usize,
}

impl Degrees {
    fn new(parallelism: &Parallelism, plan: &Plan) -> Self {
        let cp = parallelism.parts(AxisRole::Context);
        let tp = parallelism.parts(AxisRole::Tensor);
        Self {
            dp: parallelism.replicas(plan.mesh()),
            cp,
            tp,
            ep: parallelism.experts.map_or(1, |experts| experts.parts),
            pp: plan.pipeline_stages(),
        }
    }
}

/// What a target's limits cost.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct TargetReport {
    /// Its name, as `--target` takes it.
    pub name: String,
    /// The step of the plan that the same search finds without them.
    pub native_step_seconds: Option<f64>,
}

/// One axis of the mesh.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct AxisReport {
    /// Its name.
    pub name: String,
    /// Its size.
    pub size: usize,
}

/// One phase of a step.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct PhaseReport {
    /// Its name: `prefill` or `decode` for a language model, and `micro-batch` in training.
    pub name: String,
    /// How many times the graph runs.
    pub repeats: usize,
    /// The seconds of one run. In training, an even share of the step.
    pub seconds: f64,
    /// The part of them that is spent in collectives, or in waiting for those in the background.
    pub collective_seconds: f64,
}

/// The plan in figures.
pub fn report(planned: &Planned) -> Result<Report, Error> {
    let is_for_torch = planned.task.target == Target::Torch;
    let calls = is_for_torch.then(|| Applied::new(planned.view()).map(|one| Calls::new(&one))).transpose()?;
    // Each half walks the whole graph several times, which is a tenth of the time that a deep model takes to plan.
    let (figures, (weights, tables)) = parallel::join(
        || figures(planned, calls.as_ref()),
        || (WeightLayouts::of(planned), text::tables(planned, calls.as_ref())),
    );
    let (mut report, parallelism) = figures?;
    report.placements = weights.placements;
    report.layouts = weights.layouts;
    report.text = text::screen(planned, &report, &parallelism, &tables);
    Ok(report)
}

/// A report with no text and no layouts yet, and what its plan's axes do.
fn figures(planned: &Planned, calls: Option<&Calls>) -> Result<(Report, Parallelism), Error> {
    let Planned { graph, task, plan, program, result, .. } = planned;
    let mesh = program.mesh();
    let memory = planned.memory();
    let timeline = stages::timeline(planned)?.filter(|_| plan.training.is_some());
    let phases = task.phases.iter().map(|phase| phase_report(planned, phase, timeline.as_ref()));
    let phases = phases.collect::<Result<_, _>>()?;
    let count = |kind| calls.map_or_else(|| program.count(kind), |calls| calls.count(kind));
    let target = TargetReport { name: task.target.to_string(), native_step_seconds: result.native_step_seconds };
    let parallelism = planned.parallelism();
    let samples_in_a_run = planned.view().batch.filter(|_| plan.training.is_some());
    let rate = throughput::tokens_per_second_per_gpu(planned);
    let report = Report {
        model: task.name.clone(),
        cluster: task.cluster.to_string(),
        parameters: graph.parameters().map(|value| graph.ty(value).elements() as u64).sum(),
        mesh: mesh.axes().map(|axis| AxisReport { name: mesh.name(axis), size: axis.size() }).collect(),
        degrees: Degrees::new(&parallelism, plan),
        regular: planned.search()?.is_regular(plan),
        micro_batch: samples_in_a_run.map(|samples| parallelism.samples_on_a_replica(samples)),
        stages: stages::stages(planned),
        schedule: plan
            .training
            .map(|_| plan.pipelining.as_ref().map(|one| one.schedule).unwrap_or_default().to_string()),
        virtual_stages: plan.training.map(|_| plan.pipelining.as_ref().map_or(1, Pipelining::virtual_stages)),
        bubble_seconds: plan.training.map(|_| timeline.as_ref().map_or(0.0, Timeline::bubble_seconds)),
        tokens_per_second_per_gpu: rate,
        mfu: throughput::mfu(planned, &parallelism),
        days: rate.and_then(|rate| throughput::days(planned.campaign, rate, program.ranks())),
        cost: rate.and_then(|rate| throughput::cost(planned.campaign, rate)),
        warnings: warnings::warnings(planned, &parallelism, &memory, timeline.as_ref()),
        step_seconds: result.step_seconds,
        objective: result.objective,
        lower_bound: result.lower_bound,
        bound_for_one_ep: result.is_bound_for_one_ep,
        timed_out: result.timed_out,
        target: (task.target != Target::Native).then_some(target),
        phases,
        budget_bytes: task.memory,
        peak_bytes: memory.peak,
        parameter_bytes: memory.parameters,
        state_bytes: memory.parameters + memory.gradients + memory.optimizer,
        training: TrainingReport::new(planned, &memory),
        cache_bytes: memory.cache,
        activation_bytes: memory.arena,
        collectives: Collective::ALL.iter().map(|&kind| (kind.key(), count(kind))).collect(),
        placements: BTreeMap::new(),
        layouts: BTreeMap::new(),
        recipes: result.recipes.clone(),
        hints: result.outcomes.clone(),
        unsplittable: unsplittable(planned),
        text: String::new(),
    };
    Ok((report, parallelism))
}

/// In a pipeline that trains, the figures are those of the average stage, whose waiting does not count as collectives.
fn phase_report(planned: &Planned, phase: &Phase, timeline: Option<&Timeline>) -> Result<PhaseReport, Error> {
    let Planned { task, plan, program, result, .. } = planned;
    let seconds = program.seconds(&task.cluster, &phase.sizes)?;
    let name = phase.name.clone();
    let repeats = phase.repeats;
    let runs = (repeats.max(1) * program.concurrent_stages()) as f64;
    let sum = |keep: &dyn Fn(&Instruction) -> bool| {
        let kept = seconds.iter().zip(program.instructions()).filter(|pair| keep(pair.1));
        kept.fold(0.0, |sum, (seconds, one)| sum + seconds * (one.when.times(repeats.max(1)) as f64 / runs))
    };
    let is_hidden = |one: &Instruction| one.background && !task.cluster.is_cpu();
    if plan.training.is_none() && !program.instructions().iter().any(is_hidden) {
        return Ok(PhaseReport {
            name,
            repeats,
            seconds: sum(&|_| true),
            collective_seconds: sum(&Instruction::communicates),
        });
    }
    let share = match plan.training {
        Some(_) => result.step_seconds / repeats as f64,
        None => program.step_seconds(&task.cluster, &[Phase::new(&name, phase.sizes.clone(), 1)])?,
    };
    let idle =
        |timeline: &Timeline| (0..timeline.stages.len()).map(|stage| timeline.idle_seconds(stage)).sum::<f64>() / runs;
    let rest = share - sum(&|one| !one.communicates() && !is_hidden(one)) - timeline.map_or(0.0, idle);
    Ok(PhaseReport { name, repeats, seconds: share, collective_seconds: if rest > share * 1e-9 { rest } else { 0.0 } })
}

fn unsplittable(planned: &Planned) -> Vec<String> {
    let graph = &planned.graph;
    let is_stuck = |value: &ValueId| {
        let (op, signature) = (graph.node(*value).op(), graph.shared_signature(*value));
        let mut long = signature.factors().iter().filter(|factor| factor.size.bound() > 1).peekable();
        !op.reuses_operand() && long.peek().is_some() && long.all(|factor| factor.role == Role::Whole)
    };
    let name = |value| match graph.node(value) {
        node if node.path().is_empty() => node.op().to_string(),
        node => format!("{} ({})", node.path(), node.op()),
    };
    let is_listed = !planned.task.workload.generates_or_trains() && planned.program.mesh().ranks() > 1;
    graph.values().filter(|value| is_listed && is_stuck(value)).map(name).collect()
}

impl std::fmt::Display for Report {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.text)
    }
}
