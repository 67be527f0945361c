//! Plans on disk. A file is only ever a claim: loading checks it against the model and against its own budgets.

mod nodes;
mod v1;
mod write;

use std::path::Path;

use serde::Deserialize;
use shardwright_base::Error;
use shardwright_base::files::{read_text, write_whole};
use shardwright_comm::{Cluster, format_bytes};
use shardwright_ir::{AttentionVariant, Graph, Op, Optimizer, Phase, Pipelining, Training};
use shardwright_models::{Assumptions, Checkpoint, ForwardShape, Model};
use shardwright_passes::Program;
use shardwright_planner::{
    Campaign, GenerationSizes, Hints, Planned, RecipeReport, Roles, SearchResult, Task, TrainingSizes, Workload,
};
use shardwright_search::TrainOptions;
use shardwright_targets::Target;

pub(crate) use self::v1::File as Stored;

const FORMAT: &str = "shardwright-plan";
/// The latest version. Version 2 adds the caches that hold only a sliding window, version 3 zigzag splits and rings,
/// version 4 pipeline stages, version 5 experts, variants of ops and quantised storage, and version 6 frozen weights.
const VERSION: u64 = 6;
pub(crate) const MAX_BYTES: u64 = 256 << 20;

/// A saved plan. `shardwright::PlanFile` wraps it.
#[derive(Clone, Debug)]
pub struct PlanFile(v1::File);

impl PlanFile {
    /// Reads a plan file.
    pub fn open(path: &Path) -> Result<Self, Error> {
        Self::from_json(&read_text(path, MAX_BYTES)?).map_err(|error| error.within(path.display()))
    }

    /// Reads the text of a plan file, of this or any earlier version.
    pub fn from_json(text: &str) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Header {
            format: Option<String>,
            version: Option<u64>,
        }
        let remake = "make one with `shardwright plan MODEL -o FILE`";
        let unreadable = |error| Error::bad(format!("not a valid plan file: {error}")).help(remake);
        match serde_json::from_str(text).map_err(unreadable)? {
            Header { format, .. } if format.as_deref() == Some(crate::deployment::FORMAT.name) => {
                Err(Error::bad("the file is a deployment from `size`, and no plan for one batch")
                    .help("give it alone to `shardwright explain` or `export`, or to `Deployment` in Rust or Python"))
            }
            Header { format, .. } if format.as_deref() == Some(crate::framework_plan::FORMAT.name) => {
                Err(Error::bad("the plan is a setup of Megatron or torchtitan, and no program that our ranks run")
                    .help("give it to `shardwright explain` or `export`, or in Rust to `FrameworkPlan::open`"))
            }
            Header { format, .. } if format.as_deref() != Some(FORMAT) => {
                Err(Error::bad("not a plan file").help(remake))
            }
            Header { version: Some(1..=VERSION), .. } => serde_json::from_str(text).map(Self).map_err(unreadable),
            Header { version: Some(newer), .. } if newer > VERSION => {
                let cause = format!("the plan has version {newer}, and this release reads up to {VERSION}");
                Err(Error::bad(cause).help("upgrade Shardwright, or plan again"))
            }
            _ => Err(Error::bad("the plan has no valid `version`").help(remake)),
        }
    }

    /// The text of the file.
    pub fn to_json(&self) -> String {
        // Only maps with keys other than strings fail to serialise, and there are none.
        serde_json::to_string_pretty(&self.0).unwrap_or_default() + "\n"
    }

    /// Writes the file, whole or not at all.
    pub fn save(&self, path: &Path) -> Result<(), Error> {
        write_whole(path, &self.to_json())
    }

    /// The plan as a part of another file.
    pub(crate) fn into_stored(self) -> Stored {
        self.0
    }

    pub(crate) fn from_stored(stored: Stored) -> Result<Self, Error> {
        if stored.format != FORMAT || !(1..=VERSION).contains(&stored.version) {
            let Stored { format, version, .. } = stored;
            return Err(Error::bad(format!(
                "its plan is version {version} of `{format}`, not 1 to {VERSION} of `{FORMAT}`"
            )));
        }
        Ok(Self(stored))
    }

    /// The name of the model that it was made for.
    pub fn model(&self) -> &str {
        &self.0.model
    }

    /// That model's config or trace, if it cannot be opened by its name.
    pub fn description(&self) -> Option<&str> {
        self.0.description.as_deref()
    }

    fn target(&self) -> Result<Target, Error> {
        let target: Target = self.0.search.target.as_deref().map_or(Ok(Target::Native), str::parse)?;
        shardwright_base::ensure!(target.engine().is_none(), "a plan for {target} has another format"; "plan again");
        Ok(target)
    }

    /// What it supposes of the model's storage and routing.
    pub fn assumptions(&self) -> Result<Assumptions, Error> {
        let Some(stored) = &self.0.assumptions else { return Ok(Assumptions::default()) };
        let precision = |text: &Option<String>| text.as_deref().map(str::parse).transpose();
        Ok(Assumptions {
            weights: precision(&stored.weight_dtype)?,
            cache: precision(&stored.kv_dtype)?,
            matmul: precision(&stored.matmul_dtype)?,
            imbalance: stored.expert_imbalance,
            lora_rank: stored.lora_rank,
        })
    }

    /// The work that it is for.
    pub fn workload(&self) -> Result<Workload, Error> {
        match (&self.0.workload, &self.0.forward) {
            (None, None) => Ok(Workload::Graph),
            (Some(stored), None) => self.language_workload(stored),
            (None, Some(stored)) if self.0.training.is_none() || self.0.description.is_some() => {
                forward_workload(stored)
            }
            (_, Some(_)) => {
                Err(Error::bad("the plan has `forward` beside `workload` or `training`").help("plan again"))
            }
        }
    }

    fn language_workload(&self, stored: &v1::Workload) -> Result<Workload, Error> {
        let v1::Workload { batch, seq, max_new_tokens: new_tokens, .. } = *stored;
        let dtype = stored.dtype.parse()?;
        let Some(v1::Training { accumulation: micro_batches, .. }) = self.0.training else {
            return Ok(Workload::Generate(GenerationSizes { batch, seq, new_tokens, dtype }));
        };
        if micro_batches == 0 || !batch.is_multiple_of(micro_batches) {
            let cause = format!("the plan's {micro_batches} micro-batches do not divide its batch of {batch}");
            return Err(Error::bad(cause));
        }
        Ok(Workload::Train(TrainingSizes { batch, seq, dtype, micro_batches }))
    }

    /// The refusal of a plan that is neither for generating nor for training a language model.
    pub fn not_for_a_language_model(&self) -> Error {
        let made_for = if self.0.forward.is_some() { "one forward pass" } else { "a graph" };
        Error::bad(format!("the plan was made for {made_for}, not for a language model"))
    }

    /// Set if the plan trains.
    pub fn optimizer(&self) -> Result<Option<Optimizer>, Error> {
        Ok(self.0.training.as_ref().map(|training| training.optimizer.parse()).transpose()?)
    }

    fn train_options(&self) -> Result<Option<TrainOptions>, Error> {
        let Some(v1::Training { optimizer, accumulation, zero, recompute }) = &self.0.training else { return Ok(None) };
        if !matches!(&self.0.phases[..], [phase] if phase.repeats == *accumulation) {
            return Err(Error::bad(format!(
                "the plan must have one phase, which repeats for its {accumulation} micro-batches"
            )));
        }
        let mut options = TrainOptions::default();
        options.zero = zero.as_deref().map(str::parse).transpose()?;
        options.recompute = recompute.as_deref().map(str::parse).transpose()?;
        options.accumulate = Some(*accumulation);
        options.optimizer = optimizer.parse()?;
        Ok(Some(options))
    }

    /// The devices that it is for.
    pub fn cluster(&self) -> Result<Cluster, Error> {
        Ok(Cluster::from_toml(&self.0.cluster.join("\n")).map_err(|error| error.within("in the plan's cluster"))?)
    }

    /// The plan, checked against a model. A checkpoint gives the weights' types.
    pub fn for_model(&self, model: &Model, checkpoint: Option<&Checkpoint>) -> Result<Planned, Error> {
        let unsuited = |error: Error| {
            error.within(format!("the plan for {} does not suit this model", self.model())).help("plan again for it")
        };
        let workload = self.workload()?;
        let target = self.target()?;
        let model = &model.assuming(self.assumptions()?)?;
        let for_torch = workload.dtype().filter(|_| target == Target::Torch).map(|dtype| model.in_transformers(dtype));
        let for_torch = for_torch.transpose()?;
        let model = for_torch.as_ref().unwrap_or(model);
        let decoder = match &workload {
            Workload::Forward(shape) => model.forward(shape, checkpoint).map_err(|error| unsuited(error.into()))?,
            _ if !model.is_language_model() => return Err(unsuited(Error::bad("it is not for one forward pass"))),
            Workload::Generate(sizes) => {
                // A plan of version 1 was made, and priced, with the whole context in every cache.
                let mut shape = sizes.shape();
                shape.windowed_cache = self.0.version > 1;
                model.decoder(&shape, checkpoint)?
            }
            Workload::Train(sizes) => sizes.decoder(model, checkpoint)?,
            Workload::Graph => return Err(self.not_for_a_language_model()),
        };
        let mut planned = self.unpinned(decoder.graph().clone())?;
        let recipe = self.0.search.recipe.as_deref().map(str::parse).transpose()?;
        planned.task = planned.task.labelled_by(&decoder);
        planned.pin(recipe.map(|recipe| (&decoder, recipe)), target, self.hints())?;
        planned.task.name = model.name().to_owned();
        planned.task.description = model.description();
        Ok(planned)
    }

    /// The plan, checked against a graph of the user's own.
    pub fn for_graph(&self, graph: Graph) -> Result<Planned, Error> {
        let mut planned = self.unpinned(graph)?;
        planned.task.workload = Workload::Graph;
        planned.pin(None, Target::Native, self.hints())?;
        Ok(planned)
    }

    fn hints(&self) -> Hints {
        let mut hints = Hints::default();
        for hint in &self.0.search.hints {
            match hint {
                v1::Hint::Style { pattern, style } => hints.parallelize_module(pattern, style),
                v1::Hint::Mark { pattern, mark } => hints.mark_sharding(pattern, mark),
            };
        }
        hints
    }

    /// The plan for a graph, checked against it and against its budgets, but not against its hints.
    pub(crate) fn unpinned(&self, graph: Graph) -> Result<Planned, Error> {
        let v1::File { model, phases, memory, param_memory, search, stages, .. } = &self.0;
        let mut plan = nodes::read(stages, &graph).map_err(|error| {
            error.within(format!("the plan for {model} does not suit this model")).help("plan again for this model")
        })?;
        let cluster = self.target()?.running_on(&self.cluster()?);
        let train = self.train_options()?;
        plan.training = train.as_ref().map(|train| Training::new(train.optimizer, train.accumulate.unwrap_or(1)));
        if let Some(v1::Pipeline { stages, schedule, cuts }) = &self.0.pipeline {
            plan.pipelining = Some(Pipelining::new(*stages, cuts.clone(), schedule.parse()?));
        }
        let program = Program::new(&graph, &plan, &cluster)?;
        let phases: Vec<Phase> = phases.iter().map(|p| Phase::new(&p.name, p.sizes.clone(), p.repeats)).collect();
        // What the search proved holds only while the plan still costs what it did then.
        let priced = program.objective(&cluster, &phases)?;
        let same = (priced - search.objective).abs() <= 1e-9 * priced;
        let recipe = |stored: &v1::Recipe| {
            let v1::Recipe { name, mesh, fits, objective, step_seconds, peak_bytes } = stored.clone();
            RecipeReport::new(name, mesh, fits, objective, step_seconds, peak_bytes)
        };
        let objective = if same { search.objective } else { priced };
        let result = SearchResult {
            objective,
            step_seconds: if train.is_some() { program.step_seconds(&cluster, &phases)? } else { objective },
            lower_bound: if same { search.lower_bound.min(search.objective).max(0.0) } else { 0.0 },
            is_bound_for_one_ep: search.bound_for_one_ep && same,
            timed_out: search.timed_out,
            native_step_seconds: search.native_step_seconds.filter(|_| same),
            faster_pipeline: None,
            recipe: search.recipe.clone(),
            recipes: search.recipes.iter().filter(|_| same).map(recipe).collect(),
            hints: Hints::default(),
            outcomes: Vec::new(),
        };
        let task = Task {
            name: model.clone(),
            description: self.description().map(Into::into),
            workload: self.workload()?,
            assumptions: self.assumptions()?,
            phases,
            cluster,
            memory: *memory,
            param_memory: *param_memory,
            train,
            target: self.target()?,
            inputs: Default::default(),
        };
        let planned = Planned {
            graph,
            task,
            pins: Vec::new(),
            roles: Roles::default(),
            plan,
            program,
            result,
            campaign: Campaign::default(),
        };
        check_budgets(&planned)?;
        Ok(planned)
    }
}

/// A plan for PyTorch was once held to the memory of our own program. It still opens, and its report warns of any excess.
fn check_budgets(planned: &Planned) -> Result<(), Error> {
    let Planned { task, program, .. } = planned;
    let peak = program.memory().peak;
    let weights = program.most_parameter_bytes();
    let fits = peak <= task.memory || planned.memory().peak <= task.memory;
    if fits && task.param_memory.is_none_or(|budget| weights <= budget) {
        return Ok(());
    }
    let [peak, weights] = [planned.memory().peak, weights].map(format_bytes);
    let cause = format!("the plan needs {peak} per rank with {weights} of weights, which is over its own budget");
    Err(Error::bad(cause).help("plan again; the weights may be stored in a wider type than it assumed"))
}

/// Whether a graph has an op that version 1 lacks, both of plans and of a partition's program.
pub(crate) fn has_windowed_cache(graph: &Graph) -> bool {
    graph.values().any(|value| matches!(graph.node(value).op(), Op::WindowAttention { .. } | Op::RingWrite))
}

/// Whether a graph has experts, or a variant of an op, which plans have from version 5 on and programs from version 4 on.
pub(crate) fn has_newer_decoder_ops(graph: &Graph) -> bool {
    graph.values().any(|value| match graph.node(value).op() {
        Op::Route(_) | Op::Experts(_) | Op::Norm { adds_one: true, .. } | Op::Rotary { part: Some(_), .. } => true,
        op => op.attention_variant() != AttentionVariant::default(),
    })
}

fn forward_workload(v1::Forward { dims, dtype, static_inputs }: &v1::Forward) -> Result<Workload, Error> {
    let mut shape = ForwardShape::new(dims.clone(), dtype.parse()?);
    for (name, stored) in static_inputs {
        let tensor = stored.decode().map_err(|error| error.within(format!("the plan's static input `{name}`")))?;
        shape.values.insert(name.clone(), tensor);
    }
    Ok(Workload::Forward(shape))
}
