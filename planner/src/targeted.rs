//! Plans for a target, beside the plan without its limits.

use std::time::Instant;

use shardwright_base::{Error, ErrorKind};
use shardwright_models::Model;
use shardwright_targets::Target;
use shardwright_targets::torch::{self, Applied};

use crate::{Planned, Request};

/// Runs `search` for the target of the request, and then once more to learn what that costs.
pub(crate) fn plan(
    model: &Model,
    request: &Request,
    search: impl Fn(&Model, &Request) -> Result<Planned, Error>,
) -> Result<Planned, Error> {
    let described = |mut planned: Planned| {
        planned.task.description = model.description();
        planned
    };
    if request.target == Target::Native {
        return search(model, request).map(described);
    }
    if !model.is_language_model() && !model.is_traced() {
        return Err(torch::no_modules(model.name()));
    }
    if let Some((zero, mesh)) = request.zero().zip(request.mesh.as_ref()) {
        torch::check_zero_axis(zero, mesh)?;
    }
    let start = Instant::now();
    // PyTorch computes in the type that the weights are held in.
    let model = model.stored_as(request.dtype)?;
    let mut limited = request.clone();
    if model.is_language_model() {
        // The model's own code, and the caller's, take the logits to be whole.
        limited.hints = request.hints.with_whole_output("lm_head");
    }
    let mut planned = described(search(&model, &limited)?);
    Applied::new(planned.view())?;

    let mut native = request.clone();
    native.target = Target::Native;
    native.effort.time_limit = request.effort.time_limit.map(|limit| limit.saturating_sub(start.elapsed()));
    planned.result.native_step_seconds = match search(&model, &native) {
        Ok(native) => Some(native.result.step_seconds.min(planned.result.step_seconds)),
        Err(error) if error.kind() == ErrorKind::Failed => return Err(error),
        Err(_) => None,
    };
    Ok(planned)
}
