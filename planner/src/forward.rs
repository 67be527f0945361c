//! Plans for one forward pass.

use std::collections::BTreeMap;

use shardwright_base::Error;
use shardwright_ir::{Demand, Graph, Pin};
use shardwright_models::{Checkpoint, ForwardShape, Model};
use shardwright_search::{StageSettings, matching_cuts};
use shardwright_targets::Target;

use crate::inputs::Tensors;
use crate::round::Round;
use crate::workload::{Workload, micro_batches, one_run};
use crate::{Dims, Effort, Hints, PipelineDegree, Planned, Request, Sizes, StageRequest, Task, rounds, targeted};

/// Fails on what does not apply to a forward pass of this model, whether its plan is searched or loaded.
pub fn check_forward(model: &Model, sizes: &Sizes, trains: bool) -> Result<(), Error> {
    if trains && !model.is_traced() {
        model.check_language_model()?;
    }
    if sizes.max_new_tokens.is_some() {
        let cause = format!("--max-new-tokens does not apply to one forward pass of {}", model.name());
        return Err(Error::bad(cause).help("drop it"));
    }
    Ok(())
}

/// Plans a forward pass of any model, or a training step of a traced one. Any inputs give its dims.
pub fn plan_forward(
    model: &Model,
    request: &Request,
    inputs: Option<&Tensors>,
    checkpoint: Option<&Checkpoint>,
) -> Result<Planned, Error> {
    targeted::plan(model, request, |model, request| {
        check_forward(model, &request.sizes, request.train.is_some())?;
        let (shape, decoder) = Dims::bind(model, &request.sizes, inputs)?.build(request.dtype, checkpoint)?;
        let Some(train) = &request.train else {
            let task = Task::new(model.name(), Workload::Forward(shape), one_run(), request);
            return rounds::plan(request, &[1], |_| Ok(Round::of_model(decoder.clone(), task.clone())));
        };
        let batch = shape.dims.get("batch").copied().unwrap_or(1);
        rounds::plan(request, &train.micro_batch_counts(batch, request.cluster.devices())?, |count| {
            let mut shape = shape.clone();
            for batch in shape.dims.values_mut() {
                *batch /= count;
            }
            let decoder = model.forward(&shape, None)?;
            Ok(Round::of_model(
                decoder,
                Task::new(model.name(), Workload::Forward(shape), micro_batches(count), request),
            ))
        })
    })
}

/// Plans a language model's forward pass over so many tokens, on the mesh and within the budgets of a plan that
/// generates, with every weight stored as it is there.
pub fn plan_beside(
    generating: &Planned,
    model: &Model,
    tokens: usize,
    target: Target,
    effort: &Effort,
    checkpoint: Option<&Checkpoint>,
) -> Result<Planned, Error> {
    let Planned { graph: theirs, task, plan, program, .. } = generating;
    let sizes = task.workload.generation().ok_or_else(|| Error::bad("the plan is not for a language model"))?;
    let dims = BTreeMap::from([("batch".to_owned(), sizes.batch), ("tokens".to_owned(), tokens)]);
    let shape = ForwardShape::new(dims, sizes.dtype);
    let graph = model.forward(&shape, checkpoint)?.into_graph();
    // Both graphs come from one description, so their weights are in one order.
    let stored = theirs.parameters().map(|weight| plan.node(weight).stored().clone());
    let pin = |(weight, layout)| Pin::new(weight, Demand::Layout(layout));
    let pins: Vec<Pin> = graph.parameters().zip(stored).map(pin).collect();
    let request = Request {
        cluster: task.cluster.clone(),
        mesh: Some(program.mesh().clone()),
        degrees: Default::default(),
        stages: stages_like(generating, &graph)?,
        is_local: false,
        sizes: Sizes::default(),
        dtype: sizes.dtype,
        assumptions: task.assumptions,
        has_balance_loss: false,
        memory: Some(task.memory),
        param_memory: task.param_memory,
        train: None,
        recipe: None,
        hints: Hints::default(),
        target,
        overlaps: true,
        state_dtype: None,
        effort: effort.clone(),
    };
    let task = Task {
        workload: Workload::Forward(shape),
        phases: one_run(),
        target,
        inputs: Default::default(),
        ..task.clone()
    };
    rounds::plan(&request, &[1], |_| Ok(Round::of_graph(graph.clone(), pins.clone(), task.clone())))
}

/// The stages in which another graph of the same model has each weight where a plan has it.
fn stages_like(planned: &Planned, graph: &Graph) -> Result<StageRequest, Error> {
    let cuts = planned.plan.pipelining.as_ref().map_or(&[][..], |pipelining| &pipelining.cuts);
    let cuts = matching_cuts(&planned.graph, cuts, graph).ok_or_else(|| {
        Error::bad("a forward pass cannot be cut into the stages of this plan").help("plan again, with --pp 1")
    })?;
    let degree = Some(PipelineDegree::Exactly(planned.plan.pipeline_stages()));
    Ok(StageRequest { degree, settings: StageSettings { cuts: Some(cuts), ..StageSettings::default() } })
}
