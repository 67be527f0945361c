//! Plans for a target, beside the plan without its limits.

use std::time::Instant;

use shardwright_models::Model;

use crate::torch::{self, Applied};
use crate::{Error, ErrorKind, Options, Planned, Target};

/// Runs `search` for the target of the options, and then once more to learn what that costs.
pub(super) fn plan(
    model: &Model,
    options: &Options,
    search: impl Fn(&Model, &Options) -> Result<Planned, Error>,
) -> Result<Planned, Error> {
    let described = |mut planned: Planned| {
        planned.subject.description = model.description();
        planned
    };
    if options.target == Target::Native || options.plan.is_some() {
        return search(model, options).map(described);
    }
    torch::check_model(model)?;
    torch::check_options(options)?;
    // PyTorch computes in the type that the weights are held in.
    let (start, model) = (Instant::now(), model.stored_as(options.dtype_on(&options.devices()?))?);
    // The model's own code, and the caller's, take the logits to be whole.
    let hints =
        if model.is_language_model() { options.hints.with_whole_output("lm_head") } else { options.hints.clone() };
    let mut planned = described(search(&model, &Options { hints, ..options.clone() })?);
    Applied::new(&planned)?;
    let time_limit = options.time_limit.map(|limit| limit.saturating_sub(start.elapsed()));
    planned.verdict.native_step_seconds =
        match search(&model, &Options { target: Target::Native, time_limit, ..options.clone() }) {
            Ok(native) => Some(native.verdict.step_seconds.min(planned.verdict.step_seconds)),
            Err(error) if error.kind() == ErrorKind::Failed => return Err(error),
            Err(_) => None,
        };
    Ok(planned)
}
