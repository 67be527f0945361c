//! Plans on disk. A file is only ever a claim: loading checks it against the model and against its own budgets.

mod nodes;
mod v1;

use std::path::Path;

use serde::Deserialize;
use shardwright_base::files::{read_text, write_whole};
use shardwright_comm::{Cluster, format_bytes};
use shardwright_ir::{Graph, Optimizer, Phase, Pin, Training};
use shardwright_models::{Checkpoint, ForwardShape, Model};
use shardwright_passes::Program;

pub(crate) use self::v1::File as Stored;
use crate::hints::{Bound, Hint};
use crate::planned::{Subject, Verdict};
use crate::planning::base_pins;
use crate::tensors::Encoded;
use crate::workload::Workload;
use crate::{Error, Hints, Planned, RecipeReport, Target, TrainOptions};

const FORMAT: &str = "shardwright-plan";
const VERSION: u64 = 1;
const MAX_BYTES: u64 = 256 << 20;

/// A saved plan. Set it as [`Options::plan`](crate::Options::plan) to use it.
#[derive(Clone, Debug)]
pub struct PlanFile(v1::File);

impl PlanFile {
    /// Reads a plan file.
    pub fn open(path: &Path) -> Result<Self, Error> {
        if crate::Partition::is_at(path) {
            let cause = format!("{} is a partition, and not a plan file", path.display());
            return Err(Error::bad(cause).help("make one with `shardwright plan MODEL -o FILE`"));
        }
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
            Header { format, .. } if format.as_deref() != Some(FORMAT) => {
                Err(Error::bad("not a plan file").help(remake))
            }
            Header { version: Some(VERSION), .. } => serde_json::from_str(text).map(Self).map_err(unreadable),
            Header { version: Some(newer @ 2..), .. } => {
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
        if stored.format != FORMAT || stored.version != VERSION {
            let Stored { format, version, .. } = stored;
            return Err(Error::bad(format!(
                "its plan is version {version} of `{format}`, not {VERSION} of `{FORMAT}`"
            )));
        }
        Ok(Self(stored))
    }

    pub(crate) fn model(&self) -> &str {
        &self.0.model
    }

    pub(crate) fn description(&self) -> Option<&str> {
        self.0.description.as_deref()
    }

    fn target(&self) -> Result<Target, Error> {
        self.0.search.target.as_deref().map_or(Ok(Target::Native), str::parse)
    }

    pub(crate) fn workload(&self) -> Result<Workload, Error> {
        let stored = self.0.workload.as_ref();
        let made_for = if self.0.forward.is_some() { "one forward pass" } else { "a graph" };
        let stored =
            stored.ok_or_else(|| Error::bad(format!("the plan was made for {made_for}, not for a language model")))?;
        let v1::Workload { batch, seq, max_new_tokens: new_tokens, ref dtype } = *stored;
        let micro_batches = self.0.training.as_ref().map(|training| training.accumulation);
        if let Some(count) = micro_batches.filter(|&count| count == 0 || !batch.is_multiple_of(count)) {
            return Err(Error::bad(format!("the plan's {count} micro-batches do not divide its batch of {batch}")));
        }
        Ok(Workload { batch, seq, new_tokens, dtype: dtype.parse()?, micro_batches })
    }

    /// Set if the plan is for one forward pass of a model.
    pub(crate) fn forward(&self) -> Result<Option<ForwardShape>, Error> {
        let Some(v1::Forward { dims, dtype, static_inputs }) = &self.0.forward else { return Ok(None) };
        if self.0.workload.is_some() || (self.0.training.is_some() && self.0.description.is_none()) {
            return Err(Error::bad("the plan has `forward` beside `workload` or `training`").help("plan again"));
        }
        let mut shape = ForwardShape::new(dims.clone(), dtype.parse()?);
        for (name, stored) in static_inputs {
            let tensor = stored.decode().map_err(|error| error.within(format!("the plan's static input `{name}`")))?;
            shape.values.insert(name.clone(), tensor);
        }
        Ok(Some(shape))
    }

    /// Set if the plan trains.
    pub(crate) fn optimizer(&self) -> Result<Option<Optimizer>, Error> {
        Ok(self.0.training.as_ref().map(|training| training.optimizer.parse()).transpose()?)
    }

    fn train_options(&self) -> Result<Option<TrainOptions>, Error> {
        let Some(v1::Training { optimizer, accumulation, zero, recompute }) = &self.0.training else { return Ok(None) };
        if !matches!(&self.0.phases[..], [phase] if phase.repeats == *accumulation) {
            return Err(Error::bad(format!(
                "the plan must have one phase, which repeats for its {accumulation} micro-batches"
            )));
        }
        let (zero, recompute) =
            (zero.as_deref().map(str::parse).transpose()?, recompute.as_deref().map(str::parse).transpose()?);
        Ok(Some(TrainOptions { zero, recompute, accumulate: Some(*accumulation), optimizer: optimizer.parse()? }))
    }

    pub(crate) fn cluster(&self) -> Result<Cluster, Error> {
        Ok(Cluster::from_toml(&self.0.cluster.join("\n")).map_err(|error| error.within("in the plan's cluster"))?)
    }

    pub(crate) fn for_model(&self, model: &Model, checkpoint: Option<&Checkpoint>) -> Result<Planned, Error> {
        let unsuited = |error: Error| {
            error.within(format!("the plan for {} does not suit this model", self.model())).help("plan again for it")
        };
        let dtype = self.forward()?.map(|shape| shape.dtype).or(self.workload().ok().map(|workload| workload.dtype));
        let for_torch = dtype.filter(|_| self.target() == Ok(Target::Torch)).map(|dtype| model.stored_as(dtype));
        let for_torch = for_torch.transpose()?;
        let model = for_torch.as_ref().unwrap_or(model);
        let decoder = match self.forward()? {
            Some(shape) => model.forward(&shape, checkpoint).map_err(|error| unsuited(error.into()))?,
            None if model.is_language_model() => self.workload()?.decoder(model, checkpoint)?,
            None => return Err(unsuited(Error::bad("it is not for one forward pass"))),
        };
        let mut planned = self.unpinned(decoder.graph().clone())?;
        let recipe = self.0.search.recipe.as_deref().map(str::parse).transpose()?.map(|recipe| (&decoder, recipe));
        let base = base_pins(decoder.graph(), recipe, planned.subject.zero(), planned.program.mesh(), self.target()?)?;
        self.pin(&mut planned, base)?;
        (planned.subject.name, planned.subject.description) = (model.name().to_owned(), model.description());
        Ok(planned)
    }

    pub(crate) fn for_graph(&self, graph: Graph) -> Result<Planned, Error> {
        let mut planned = self.unpinned(graph)?;
        (planned.subject.workload, planned.subject.forward) = (None, None);
        let base = base_pins(&planned.graph, None, planned.subject.zero(), planned.program.mesh(), Target::Native)?;
        self.pin(&mut planned, base)?;
        Ok(planned)
    }

    /// Applies the stored hints over the recipe's pins, and fails unless the plan meets them.
    fn pin(&self, planned: &mut Planned, of_recipe: Vec<Pin>) -> Result<(), Error> {
        let mut hints = Hints::default();
        for hint in &self.0.search.hints {
            match hint {
                v1::Hint::Style { pattern, style } => hints.parallelize_module(pattern, style),
                v1::Hint::Mark { pattern, mark } => hints.mark_sharding(pattern, mark),
            };
        }
        let within = |error: Error| error.within("in the plan file");
        let bound = Bound::new(&hints, &planned.graph).map_err(within)?;
        let resolved = bound.resolve(planned.program.mesh(), of_recipe).map_err(within)?;
        resolved.check(&planned.plan)?;
        (planned.pins, planned.verdict.outcomes) = (resolved.pins(|_| true), resolved.outcomes());
        planned.verdict.hints = hints;
        Ok(())
    }

    /// The plan for a graph, checked against it and against its budgets, but not against its hints.
    pub(crate) fn unpinned(&self, graph: Graph) -> Result<Planned, Error> {
        let v1::File { model, phases, memory, param_memory, search, stages, .. } = &self.0;
        let mut plan = nodes::read(stages, &graph).map_err(|error| {
            error.within(format!("the plan for {model} does not suit this model")).help("plan again for this model")
        })?;
        let (cluster, train) = (self.cluster()?, self.train_options()?);
        plan.training = train.as_ref().map(|train| Training::new(train.optimizer, train.accumulate.unwrap_or(1)));
        let program = Program::new(&graph, &plan, &cluster)?;
        let used = program.memory();
        if used.peak > *memory || param_memory.is_some_and(|budget| used.parameters > budget) {
            let (peak, weights) = (format_bytes(used.peak), format_bytes(used.parameters));
            let cause =
                format!("the plan needs {peak} per rank with {weights} of weights, which is over its own budget");
            return Err(Error::bad(cause).help("plan again; the weights may be stored in a wider type than it assumed"));
        }
        let phases: Vec<Phase> = phases.iter().map(|p| Phase::new(&p.name, p.sizes.clone(), p.repeats)).collect();
        // What the search proved holds only while the plan still costs what it did then.
        let priced = program.objective(&cluster, &phases)?;
        let same = (priced - search.objective).abs() <= 1e-9 * priced;
        let recipe = |stored: &v1::Recipe| {
            let v1::Recipe { name, mesh, fits, objective, step_seconds, peak_bytes } = stored.clone();
            RecipeReport { name, mesh, fits, objective, step_seconds, peak_bytes }
        };
        let objective = if same { search.objective } else { priced };
        let verdict = Verdict {
            objective,
            step_seconds: if train.is_some() { program.step_seconds(&cluster, &phases)? } else { objective },
            lower_bound: if same { search.lower_bound.min(search.objective).max(0.0) } else { 0.0 },
            timed_out: search.timed_out,
            native_step_seconds: search.native_step_seconds.filter(|_| same),
            recipe: search.recipe.clone(),
            recipes: search.recipes.iter().filter(|_| same).map(recipe).collect(),
            hints: Hints::default(),
            outcomes: Vec::new(),
        };
        let (name, memory, param_memory) = (model.clone(), *memory, *param_memory);
        let (workload, forward) = (self.0.workload.as_ref().map(|_| self.workload()).transpose()?, self.forward()?);
        let (target, description) = (self.target()?, self.description().map(Into::into));
        let subject =
            Subject { name, workload, forward, cluster, phases, memory, param_memory, train, target, description };
        Ok(Planned { graph, subject, pins: Vec::new(), plan, program, verdict })
    }
}

impl Planned {
    /// The plan as a file, with repeated layers folded.
    pub fn to_file(&self) -> PlanFile {
        let Self { graph, subject, plan, verdict, .. } = self;
        let workload = |Workload { batch, seq, new_tokens, dtype, .. }| v1::Workload {
            batch,
            seq,
            max_new_tokens: new_tokens,
            dtype: dtype.to_string(),
        };
        let phase = |p: &Phase| v1::Phase { name: p.name.clone(), sizes: p.sizes.clone(), repeats: p.repeats };
        let recipe = |report: &RecipeReport| {
            let RecipeReport { name, mesh, fits, objective, step_seconds, peak_bytes } = report.clone();
            v1::Recipe { name, mesh, fits, objective, step_seconds, peak_bytes }
        };
        let Verdict { objective, lower_bound, timed_out, native_step_seconds, .. } = *verdict;
        let target = (subject.target != Target::Native).then(|| subject.target.to_string());
        let recipes = verdict.recipes.iter().map(recipe).collect();
        let hint = |Hint { pattern, is_mark, text, .. }: &Hint| match (pattern.clone(), text.clone()) {
            (pattern, mark) if *is_mark => v1::Hint::Mark { pattern, mark },
            (pattern, style) => v1::Hint::Style { pattern, style },
        };
        let hints = verdict.hints.list().iter().map(hint).collect();
        PlanFile(v1::File {
            format: FORMAT.to_owned(),
            version: VERSION,
            model: subject.name.clone(),
            description: subject.description.as_deref().map(str::to_owned),
            workload: subject.workload.map(workload),
            forward: subject.forward.as_ref().map(|shape| v1::Forward {
                dims: shape.dims.clone(),
                dtype: shape.dtype.to_string(),
                static_inputs: shape.values.iter().map(|(name, tensor)| (name.clone(), Encoded::new(tensor))).collect(),
            }),
            training: plan.training.zip(subject.train.as_ref()).map(|(training, asked)| v1::Training {
                optimizer: training.optimizer.to_string(),
                accumulation: training.accumulation,
                zero: asked.zero.as_ref().map(ToString::to_string),
                recompute: asked.recompute.map(|mode| mode.to_string()),
            }),
            phases: subject.phases.iter().map(phase).collect(),
            cluster: subject.cluster.to_toml().lines().map(str::to_owned).collect(),
            memory: subject.memory,
            param_memory: subject.param_memory,
            search: v1::Search {
                objective,
                lower_bound,
                timed_out,
                target,
                native_step_seconds,
                recipe: verdict.recipe.clone(),
                hints,
                recipes,
            },
            stages: plan.stages.iter().map(|stage| nodes::write(stage, graph)).collect(),
        })
    }
}
