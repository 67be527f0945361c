//! Plans for a language model that generates or trains.

use shardwright_base::Error;
use shardwright_models::{Checkpoint, Model};

use crate::inputs::Tensors;
use crate::round::Round;
use crate::workload::{GenerationSizes, TrainingSizes, Workload, micro_batches};
use crate::{Planned, Request, Task, rounds, targeted};

/// Plans one prefill and its decode steps, or a training step. Any `inputs` give the batch and the length, and a
/// checkpoint gives the weights' types.
pub fn plan_language(
    model: &Model,
    request: &Request,
    inputs: Option<&Tensors>,
    checkpoint: Option<&Checkpoint>,
) -> Result<Planned, Error> {
    targeted::plan(model, request, |model, request| {
        let Some(train) = &request.train else {
            let sizes = GenerationSizes::new(model, request, inputs)?;
            return rounds::plan(request, &[1], |_| {
                let task = Task::new(model.name(), Workload::Generate(sizes), sizes.phases(), request);
                Ok(Round::of_model(sizes.decoder(model, checkpoint)?, task))
            });
        };
        let whole = TrainingSizes::new(model, request, inputs)?;
        rounds::plan(request, &train.micro_batch_counts(whole.batch, request.cluster.devices())?, |count| {
            let sizes = TrainingSizes { micro_batches: count, ..whole };
            let task = Task::new(model.name(), Workload::Train(sizes), micro_batches(count), request);
            Ok(Round::of_model(sizes.decoder(model, checkpoint)?, task))
        })
    })
}
