//! Keeps score as the meshes are tried.

use crate::Found;
use crate::budget::Outcome;

/// What one attempt on one mesh gave.
pub(crate) struct Lap {
    pub(crate) outcome: Outcome,
    /// With tied axes, the solver's bound holds only among the options that are left, and this one holds for all.
    pub(crate) untied: Option<f64>,
    /// It was skipped for lack of time.
    pub(crate) late: bool,
}

/// The best plan so far, and the best bound known for each job.
pub(crate) struct Race {
    best: Option<Found>,
    bounds: Vec<f64>,
    timed_out: bool,
}

impl Race {
    pub(crate) fn new(jobs: usize) -> Self {
        Self { best: None, bounds: vec![f64::INFINITY; jobs], timed_out: false }
    }

    /// The best plan, with the bound that holds over all the jobs.
    pub(crate) fn winner(self) -> Option<Found> {
        let (best, bound) = (self.best?, self.bounds.into_iter().fold(f64::INFINITY, f64::min));
        let lower_bound = if bound >= best.objective * (1.0 - 1e-9) { best.objective } else { bound };
        Some(Found { lower_bound, timed_out: self.timed_out, ..best })
    }

    pub(crate) fn cutoff(&self) -> Option<f64> {
        self.best.as_ref().map(|best| best.objective)
    }

    pub(crate) fn record(&mut self, job: usize, Lap { outcome, untied, late }: Lap) {
        self.timed_out |= late;
        let bound = match outcome {
            Outcome::TooLarge => f64::INFINITY,
            Outcome::Bound(bound) => bound,
            Outcome::Found(found) => {
                let bound = found.lower_bound;
                self.timed_out |= found.timed_out;
                // Rounding must not decide between two spellings of one plan.
                self.best =
                    self.best.take().filter(|best| best.objective <= found.objective * (1.0 + 1e-9)).or(Some(*found));
                bound
            }
        };
        let (known, bound) = (self.bounds[job], untied.unwrap_or(bound));
        self.bounds[job] = if known.is_finite() { known.max(bound) } else { bound };
    }
}
