//! The `plan` workflow: a search by the planner, or else a saved plan.

use shardwright_exec::{Job, together};
use shardwright_ir::{Graph, Phase, Pin};
use shardwright_models::{Checkpoint, Model};
use shardwright_planner::{self as planner, Dims};
use shardwright_store::PlanFile;
use shardwright_targets::torch;

use crate::inputs::conform;
use crate::{Error, Options, Planned, Target, Tensors};

/// Finds the fastest plan for one prefill and its decode steps, or for a training step if `options.train` is set; or
/// loads `options.plan`. A model that is no language model is planned for one forward pass. It reads no weights.
///
/// A plan for Megatron or torchtitan comes from [`plan_for_framework`](crate::plan_for_framework).
pub fn plan(model: &Model, options: &Options) -> Result<Planned, Error> {
    plan_stored(model, options, None).map(Planned)
}

/// As [`plan`], with the weights' types taken from a checkpoint rather than from the config.
pub(crate) fn plan_stored(
    model: &Model,
    options: &Options,
    checkpoint: Option<&Checkpoint>,
) -> Result<planner::Planned, Error> {
    let inputs = options.inputs.as_ref();
    let trains =
        options.train.is_some() || options.plan.as_ref().is_some_and(|file| matches!(file.0.optimizer(), Ok(Some(_))));
    let campaign = options.campaign(trains && model.is_language_model())?;
    let lora_rank = options.plan.as_ref().map_or(Ok(options.assumptions()), |file| file.0.assumptions())?.lora_rank;
    if checkpoint.is_some() && lora_rank.is_some() {
        return Err(Error::bad("Shardwright's ranks train no adapters")
            .help("plan with --target torch, and train a peft model under that plan"));
    }
    if !model.is_language_model() {
        return plan_forward(model, options, inputs, checkpoint);
    }
    let planned = match &options.plan {
        Some(file) => options.check_beside(&file.0).and_then(|()| file.0.for_model(model, checkpoint)),
        None => planner::plan_language(model, &options.request()?, inputs, checkpoint),
    };
    let planned = planned?;
    if checkpoint.is_some() {
        shardwright_exec::check_not_quantized(&planned.program)?;
    }
    Ok(planner::Planned { campaign, ..planned })
}

/// Plans a forward pass of any model, or loads `options.plan`. Any inputs give its dims, or must suit the saved plan.
pub(crate) fn plan_forward(
    model: &Model,
    options: &Options,
    inputs: Option<&Tensors>,
    checkpoint: Option<&Checkpoint>,
) -> Result<planner::Planned, Error> {
    let Some(file) = &options.plan else {
        return planner::plan_forward(model, &options.request()?, inputs, checkpoint);
    };
    planner::check_forward(model, &options.sizes(), options.train.is_some())?;
    options.check_beside(&file.0)?;
    let mut planned = file.0.for_model(model, checkpoint)?;
    if let Some(sizes) = planned.task.workload.generation() {
        let given = Dims::bind(model, &options.sizes(), inputs)?.get("tokens");
        let tokens = given.unwrap_or(sizes.seq).min(sizes.context());
        planned = planner::plan_beside(&planned, model, tokens, options.target, &options.effort(), checkpoint)?;
    }
    if let Some(inputs) = inputs {
        conform(&planned, inputs)?;
    }
    Ok(planned)
}

/// Finds the fastest plan for a graph of your own, or loads `options.plan`.
///
/// A step is `phases`, or one run at the bounds if there are none. Pins name axes, so they need `options.mesh`.
/// They hold beside `options.hints`, which cannot override them.
///
/// With `options.train`, the graph is one micro-batch, its first output is that one's summed loss, and there must be no
/// `phases`. There is one micro-batch unless `accumulate` says otherwise.
pub fn plan_graph(graph: Graph, phases: &[Phase], pins: &[Pin], options: &Options) -> Result<Planned, Error> {
    let Options { batch, seq, max_new_tokens, dtype, recipe, .. } = options;
    if batch.or(*seq).or(*max_new_tokens).is_some() || dtype.is_some() || recipe.is_some() {
        return Err(Error::bad("batch, seq, max_new_tokens, dtype and recipe apply only to a model")
            .help("a graph has its own sizes and types, and takes pins in place of a recipe"));
    }
    let by_replica = options.train.as_ref().and_then(|train| train.micro_batch);
    if options.degrees().any() || by_replica.is_some() {
        return Err(Error::bad("dp, cp, tp, ep, sequence_parallel, cp_comm and micro_batch apply only to a model")
            .help("a graph does not say which of its dims is the batch, so give it a mesh and pins"));
    }
    options.campaign(false)?;
    if let Some(flag) = options.assumptions().flags().next() {
        return Err(Error::bad(format!("{flag} applies only to a model")).help("a graph has its own types"));
    }
    if !options.dims.is_empty() || options.inputs.is_some() {
        return Err(Error::bad("dims and inputs apply only to a model").help("a graph has its own sizes"));
    }
    if options.target != Target::Native {
        return Err(torch::no_modules("a graph"));
    }
    if !pins.is_empty() && options.mesh.is_none() {
        return Err(Error::bad("pins need the mesh that they were made for").help("set `options.mesh`"));
    }
    if let Some(file) = &options.plan {
        options.check_beside(&file.0)?;
        return file.0.for_graph(graph).map(Planned);
    }
    planner::plan_graph(&graph, phases, pins, &options.request()?).map(Planned)
}

/// The plan that `search` finds, which must be the same on every rank.
///
/// A search always is, unless a time limit cuts it short. Then only the first rank searches.
pub(crate) fn common_plan(
    model: &Model,
    options: &Options,
    checkpoint: Option<&Checkpoint>,
    search: impl FnOnce() -> Result<planner::Planned, Error>,
) -> Result<planner::Planned, Error> {
    if options.time_limit.is_none() || Job::current()?.is_none() {
        return search();
    }
    let text = together::once("search with a time limit", || Ok(PlanFile::new(&search()?).to_json()))?;
    PlanFile::from_json(&text)?.for_model(model, checkpoint)
}
