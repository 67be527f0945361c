//! Plans for a language model that generates or trains.

use std::borrow::Cow;

use shardwright_base::{Error, ensure};
use shardwright_ir::MAX_ELEMENTS;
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
        let request = &*with_the_batch_whole_if_needed(model, request, whole.batch)?;
        let train = request.train.as_ref().unwrap_or(train);
        let counts = train.micro_batch_counts(whole.batch, request.cluster.devices())?;
        // With a given size of micro-batch each count has meshes of its own, which must not be dropped in silence.
        let may_skip = train.micro_batch.is_none();
        let counts = if may_skip { within_the_limit_of_a_tensor(&counts, model, whole) } else { &counts };
        rounds::plan(request, counts, |count| {
            let sizes = TrainingSizes { micro_batches: count, ..whole };
            let task = Task::new(model.name(), Workload::Train(sizes), micro_batches(count), request);
            Ok(Round::of_model(sizes.decoder(model, checkpoint)?, task))
        })
    })
}

/// The numbers of micro-batches from the first whose logits a graph can hold. If none can, building the last says why.
fn within_the_limit_of_a_tensor<'c>(counts: &'c [usize], model: &Model, whole: TrainingSizes) -> &'c [usize] {
    let logits = |count: usize| (whole.batch / count).saturating_mul(whole.seq).saturating_mul(model.vocabulary());
    let too_few = counts.partition_point(|&count| logits(count) > MAX_ELEMENTS);
    &counts[too_few.min(counts.len().saturating_sub(1))..]
}

pub(crate) const BALANCE_LOSS_NEEDS_ONE_MICRO_BATCH: &str =
    "`output_router_logits` turns on a balance loss over the whole batch, which micro-batches would change";
pub(crate) const WITHOUT_MICRO_BATCHES: &str =
    "drop --accumulate and --micro-batch, or set `output_router_logits` to false in the config";

/// The experts' balance loss is that of a whole step's tokens, and no sum over its parts.
fn with_the_batch_whole_if_needed<'r>(
    model: &Model,
    request: &'r Request,
    batch: usize,
) -> Result<Cow<'r, Request>, Error> {
    let mut request = Cow::Borrowed(request);
    if !model.balances_experts() {
        return Ok(request);
    }
    let ranks = request.cluster.devices();
    request.to_mut().has_balance_loss = true;
    if let Some(train) = &mut request.to_mut().train {
        ensure!(
            train.micro_batch_counts(batch, ranks)?.contains(&1),
            "{BALANCE_LOSS_NEEDS_ONE_MICRO_BATCH}"; "{WITHOUT_MICRO_BATCHES}"
        );
        train.accumulate = Some(1);
    }
    Ok(request)
}
