//! Plans for one forward pass.

use std::collections::BTreeMap;

use shardwright_ir::{Demand, Phase, Pin};
use shardwright_models::{Checkpoint, ForwardShape, Model};

use super::{Built, Round, contest, one_run, subject, targeted};
use crate::forward::{Dims, conform};
use crate::planned::Subject;
use crate::workload::MICRO_BATCH;
use crate::{Error, Options, Planned, Tensors};

/// Plans a forward pass of any model, or loads `options.plan`. Any inputs give its dims, or must suit the saved plan.
pub(crate) fn plan_forward(
    model: &Model,
    options: &Options,
    inputs: Option<&Tensors>,
    checkpoint: Option<&Checkpoint>,
) -> Result<Planned, Error> {
    targeted::plan(model, options, |model, options| search(model, options, inputs, checkpoint))
}

fn search(
    model: &Model,
    options: &Options,
    inputs: Option<&Tensors>,
    checkpoint: Option<&Checkpoint>,
) -> Result<Planned, Error> {
    if options.train.is_some() && !model.is_traced() {
        model.check_language_model()?;
    }
    if options.max_new_tokens.is_some() {
        let cause = format!("--max-new-tokens does not apply to one forward pass of {}", model.name());
        return Err(Error::bad(cause).help("drop it"));
    }
    if let Some(file) = &options.plan {
        options.check_beside(file)?;
        let mut planned = file.for_model(model, checkpoint)?;
        if let Some(workload) = planned.subject.workload {
            let tokens = Dims::bind(model, options, inputs)?.get("tokens").unwrap_or(workload.seq);
            planned = plan_beside(&planned, model, tokens.min(workload.context()), options, checkpoint)?;
        }
        inputs.map(|inputs| conform(&planned, inputs)).transpose()?;
        return Ok(planned);
    }
    let cluster = options.devices()?;
    let (shape, decoder) = Dims::bind(model, options, inputs)?.build(options.dtype_on(&cluster), checkpoint)?;
    if let Some(train) = &options.train {
        let batch = shape.dims.get("batch").copied().unwrap_or(1);
        return contest::run(options, &train.counts(batch, cluster.devices())?, |count| {
            let mut shape = shape.clone();
            shape.dims.values_mut().for_each(|batch| *batch /= count);
            let (built, phases) =
                (Built::Model(model.forward(&shape, None)?), vec![Phase::new(MICRO_BATCH, Vec::new(), count)]);
            let subject =
                Subject { forward: Some(shape), ..subject(model.name(), None, cluster.clone(), phases, options) };
            Ok(Round { built, subject })
        });
    }
    let subject = Subject { forward: Some(shape), ..subject(model.name(), None, cluster, one_run(), options) };
    contest::run(options, &[1], |_| Ok(Round { built: Built::Model(decoder.clone()), subject: subject.clone() }))
}

/// Plans a language model's forward pass over so many tokens, on the mesh and within the budgets of a plan that
/// generates, with every weight stored as it is there.
pub(crate) fn plan_beside(
    generating: &Planned,
    model: &Model,
    tokens: usize,
    options: &Options,
    checkpoint: Option<&Checkpoint>,
) -> Result<Planned, Error> {
    let Planned { graph: theirs, subject, plan, program, .. } = generating;
    let workload = subject.workload.ok_or_else(|| Error::bad("the plan is not for a language model"))?;
    let dims = BTreeMap::from([("batch".to_owned(), workload.batch), ("tokens".to_owned(), tokens)]);
    let shape = ForwardShape::new(dims, workload.dtype);
    let graph = model.forward(&shape, checkpoint)?.into_graph();
    // Both graphs come from one description, so their weights are in one order.
    let stored = theirs.parameters().map(|weight| plan.stages[0].nodes[weight.index()].stored().clone());
    let pins: Vec<Pin> =
        graph.parameters().zip(stored).map(|(weight, l)| Pin::new(weight, Demand::Layout(l))).collect();
    let Options { time_limit, threads, .. } = *options;
    let (mesh, progress) = (Some(program.mesh().clone()), options.progress.clone());
    let options = Options { mesh, time_limit, threads, progress, ..Options::default() };
    let subject =
        Subject { workload: None, forward: Some(shape), phases: one_run(), target: options.target, ..subject.clone() };
    contest::run(&options, &[1], |_| {
        Ok(Round { built: Built::Own(graph.clone(), pins.clone()), subject: subject.clone() })
    })
}
