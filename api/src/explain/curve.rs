//! Searching again on a plan's own mesh, and the curve of step time against memory that comes of it.

use shardwright_base::parallel;
use shardwright_ir::Pin;
use shardwright_search::{Candidate, Found, Limits, Search, SearchError};

use crate::{Error, Planned};

/// How many budgets are tried, from the smallest plan's up to the fastest plan's.
const BUDGETS: usize = 10;
/// A search for a training step takes about ten times as long.
const BUDGETS_IN_TRAINING: usize = 4;

/// A plan that was found: the budget that it needs, and its predicted step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Point {
    pub(super) bytes: u64,
    pub(super) seconds: f64,
}

impl Point {
    pub(super) fn of(found: &Found) -> Self {
        Self { bytes: found.program.memory().peak, seconds: found.step_seconds }
    }
}

impl Planned {
    pub(super) fn search(&self) -> Result<Search<'_>, Error> {
        self.subject.search(&self.graph, &self.subject.cluster)
    }

    /// The plan's mesh, under its pins and some more.
    pub(super) fn candidate(&self, more: &[Pin]) -> Result<[Candidate; 1], Error> {
        let mut candidate =
            self.subject.candidate(self.program.mesh(), self.pins.iter().chain(more).cloned().collect())?;
        if self.subject.target == crate::Target::Torch && self.plan.training.is_some() {
            let stage = crate::torch::Applied::new(self)?.units.stage;
            candidate.zero.get_or_insert(shardwright_search::ZeroPin::new(stage, None));
        }
        Ok([candidate])
    }

    /// The plan's budget for weights, with this one for everything.
    pub(super) fn limits(&self, memory: u64) -> Limits<'static> {
        let mut limits = Limits::default();
        (limits.memory, limits.param_memory) = (Some(memory), self.subject.param_memory);
        limits
    }

    pub(super) fn point(&self) -> Point {
        Point { bytes: self.program.memory().peak, seconds: self.verdict.step_seconds }
    }

    /// The plans that no other beats in both time and memory, smallest first. There is at least one.
    pub(super) fn curve(&self) -> Result<Vec<Point>, Error> {
        let (search, candidate) = (self.search()?, self.candidate(&[])?);
        let within = |memory| match search.best(&candidate, &self.limits(memory)) {
            Err(SearchError::NoFit) => Ok(None),
            other => other.map(|found| Some(Point::of(&found))),
        };
        let fastest = within(u64::MAX)?.unwrap_or(self.point());
        let least = search.smallest(&candidate, &self.limits(u64::MAX)).map_or(fastest.bytes, |memory| memory.peak);
        let (mut points, mut reached) = (vec![self.point(), fastest], fastest.bytes);
        // Budgets crowd towards the smallest plan, where the curve is steepest.
        let ratio = fastest.bytes as f64 / least.max(1) as f64;
        let budget = |step: usize, steps: usize| {
            least.max((least as f64 * ratio.powf((step as f64 / steps as f64).powf(1.5))) as u64)
        };
        if self.plan.training.is_some() {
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
}
