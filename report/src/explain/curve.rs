//! Searching again on a plan's own mesh, and the curve of step time against memory that comes of it.

use shardwright_base::{Error, parallel};
use shardwright_planner::Planned;
use shardwright_search::{Found, Limits, SearchError};

/// How many budgets are tried, from the smallest plan's up to the fastest plan's.
const BUDGETS: usize = 10;
/// A search for a training step takes about ten times as long.
const BUDGETS_IN_TRAINING: usize = 4;

/// A plan that was found: the budget that it needs, and its predicted step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Point {
    pub(crate) bytes: u64,
    pub(crate) seconds: f64,
}

impl Point {
    pub(crate) fn of(found: &Found) -> Self {
        Self { bytes: found.memory.peak, seconds: found.step_seconds }
    }
}

/// The plan's budget for weights, with this one for everything.
pub(crate) fn limits_with(planned: &Planned, memory: u64) -> Limits<'static> {
    let mut limits = planned.task.limits();
    limits.memory = Some(memory);
    limits
}

pub(crate) fn point_of(planned: &Planned) -> Point {
    Point { bytes: planned.memory().peak, seconds: planned.result.step_seconds }
}

/// The plans that no other beats in both time and memory, smallest first. There is at least one.
pub(crate) fn time_memory_curve(planned: &Planned) -> Result<Vec<Point>, Error> {
    let (search, candidate) = (planned.search()?, planned.candidate(&[])?);
    let within = |memory| match search.best(&candidate, &limits_with(planned, memory)) {
        Err(SearchError::NoFit) => Ok(None),
        other => other.map(|found| Some(Point::of(&found))),
    };
    let fastest = within(u64::MAX)?.unwrap_or(point_of(planned));
    let least =
        search.smallest(&candidate, &limits_with(planned, u64::MAX)).map_or(fastest.bytes, |memory| memory.peak);
    let (mut points, mut reached) = (vec![point_of(planned), fastest], fastest.bytes);
    // Budgets crowd towards the smallest plan, where the curve is steepest.
    let ratio = fastest.bytes as f64 / least.max(1) as f64;
    let budget = |step: usize, steps: usize| {
        least.max((least as f64 * ratio.powf((step as f64 / steps as f64).powf(1.5))) as u64)
    };
    if planned.plan.training.is_some() {
        // These lie too far apart for one's plan to settle the next, so they run at once.
        let mut budgets = Vec::from_iter((0..BUDGETS_IN_TRAINING).map(|step| budget(step, BUDGETS_IN_TRAINING)));
        budgets.retain(|&budget| budget < reached);
        for point in parallel::map(&budgets, None, |&budget| within(budget)) {
            points.extend(point?);
        }
    } else {
        for budget in (0..BUDGETS).rev().map(|step| budget(step, BUDGETS)) {
            // The best plan of a larger budget is also the best of any budget that it fits.
            if budget < reached
                && let Some(point) = within(budget)?
            {
                reached = point.bytes;
                points.push(point);
            }
        }
    }
    points.sort_by(|a, b| a.bytes.cmp(&b.bytes).then(a.seconds.total_cmp(&b.seconds)));
    points.dedup_by(|larger, kept| larger.seconds >= kept.seconds * (1.0 - 1e-9));
    Ok(points)
}
