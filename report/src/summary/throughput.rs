//! A training step's time as rates, and as the days and the cost of a whole run.

use shardwright_planner::{Campaign, Planned};
use shardwright_search::Parallelism;

/// The backward pass has twice the FLOPs of the forward pass. What is computed again does not count.
const STEP_FLOPS_PER_FORWARD_FLOP: f64 = 3.0;
const SECONDS_IN_AN_HOUR: f64 = 3600.0;
const SECONDS_IN_A_DAY: f64 = 24.0 * SECONDS_IN_AN_HOUR;

/// The FLOPs that the model needs for a step, as a share of what the devices could do in that time.
pub(super) fn mfu(planned: &Planned, parallelism: &Parallelism) -> Option<f64> {
    let micro_batches = planned.plan.training?.accumulation as f64;
    let peak = planned.task.cluster.peak_flops(planned.task.workload.dtype()?);
    let needed = STEP_FLOPS_PER_FORWARD_FLOP * micro_batches * parallelism.forward_flops;
    Some(needed / (planned.result.step_seconds * peak * ranks(planned)))
}

pub(super) fn tokens_per_second_per_gpu(planned: &Planned) -> Option<f64> {
    let sizes = planned.task.workload.training()?;
    Some(sizes.batch as f64 * sizes.seq as f64 / planned.result.step_seconds / ranks(planned))
}

/// The days that a campaign takes, if each of so many devices gets through so many tokens in a second.
pub(crate) fn days(campaign: Campaign, rate: f64, ranks: usize) -> Option<f64> {
    Some(campaign.tokens? as f64 / rate / ranks as f64 / SECONDS_IN_A_DAY)
}

/// Its cost at that rate.
pub(crate) fn cost(campaign: Campaign, rate: f64) -> Option<f64> {
    Some(campaign.tokens? as f64 / rate / SECONDS_IN_AN_HOUR * campaign.price?)
}

fn ranks(planned: &Planned) -> f64 {
    planned.program.ranks() as f64
}
