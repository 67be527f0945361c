//! When a run has gone wrong for good.
//!
//! In f16 a step may overflow, and is then skipped while the loss scale halves. But the scale only shrinks gradients: it
//! cannot mend a loss that is not finite, and below 1 it has nothing left to undo.

use super::TrainStep;
use crate::Error;

/// One batch may overflow the forward pass. So many in a row show that the weights are to blame.
const MOST_LOST_STEPS: usize = 4;

/// Fails if `step`, which follows the `earlier` ones, is not to be saved.
pub(super) fn check(
    earlier: &[TrainStep],
    step: &TrainStep,
    loss_scale: Option<f32>,
    is_last: bool,
) -> Result<(), Error> {
    let TrainStep { loss, grad_norm, .. } = *step;
    let has_diverged = match (step.skipped, loss.is_finite()) {
        (false, is_finite) => !(is_finite && grad_norm.is_finite()),
        (true, true) => loss_scale.is_some_and(|scale| scale < 1.0),
        (true, false) => {
            let lost = 1 + earlier.iter().rev().take_while(|step| !step.loss.is_finite()).count();
            is_last || lost >= MOST_LOST_STEPS
        }
    };
    if !has_diverged {
        return Ok(());
    }
    let cause =
        format!("training diverged at step {}: the loss is {loss}, and the gradients' norm {grad_norm}", step.step);
    let is_untrained = step.step == earlier.len() as u64 + 1 && earlier.iter().all(|step| step.skipped);
    let remedy = match (step.skipped, is_untrained) {
        (true, true) => "the model overflows f16 before any update, so use --dtype bf16",
        (true, false) => "lower --lr, or use --dtype bf16",
        (false, _) => "lower --lr, or add --clip 1",
    };
    Err(Error::failed(cause).help(format!("{remedy}; nothing of this step was saved")))
}
