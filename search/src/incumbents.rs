//! The state of the branch and bound over meshes: the best plans so far, and the bounds of what is still open.

use crate::budget::Outcome;
use crate::{Candidate, Found};

/// What one attempt on one mesh gave.
pub(crate) struct JobResult {
    pub(crate) outcome: Outcome,
    /// With tied axes, the solver's bound holds only among the options that are left, and this one holds for all.
    pub(crate) untied: Option<f64>,
    /// It was skipped for lack of time.
    pub(crate) late: bool,
}

/// The candidates of one search once each has had its relaxation solved.
#[derive(Debug)]
pub(crate) struct OpenJobs {
    pub(crate) candidates: Vec<Candidate>,
    /// For each candidate, a bound that holds for any larger number of micro-batches too.
    pub(crate) floors: Vec<f64>,
    /// The jobs that are not settled, with their bounds, lowest first; and how many of them have been fitted.
    pub(crate) open: Vec<(f64, usize)>,
    pub(crate) fitted: usize,
    /// The number of its first job among all that the incumbents know.
    pub(crate) first_job: usize,
    /// A job is not worth fitting for less than this share of the best objective, or a few times that.
    pub(crate) margin: f64,
}

impl OpenJobs {
    /// Each candidate with a bound that holds for any larger number of micro-batches too.
    pub(crate) fn floors(&self) -> impl Iterator<Item = (&Candidate, f64)> {
        self.candidates.iter().zip(self.floors.iter().copied())
    }

    /// The least bound of the jobs that are still worth fitting, if any is.
    pub(crate) fn bound(&self, incumbents: &Incumbents) -> Option<f64> {
        self.unpruned(incumbents).first().map(|job| job.0)
    }

    pub(crate) fn unpruned(&self, incumbents: &Incumbents) -> &[(f64, usize)] {
        let (left, best) = (&self.open[self.fitted..], incumbents.objective().unwrap_or(f64::INFINITY));
        // In training, the gap that the best plan has on its own mesh is much the same on any other.
        let gaps = incumbents.finalists.iter().map(|found| found.objective / found.lower_bound - 1.0);
        let margin = gaps.reduce(f64::min).map_or(0.0, |gap| 0.75 * gap).clamp(self.margin, 5.0 * self.margin);
        &left[..left.partition_point(|job| job.0 * (1.0 + margin) < best)]
    }
}

/// In training, a plan whose objective is within this share of the best may still have the shortest step.
const FINALIST_MARGIN: f64 = 5e-3;

/// The best plans so far of one or more [searches](crate::Search::relax), and what is known of all others.
#[derive(Debug, Default)]
pub(crate) struct Incumbents {
    finalists: Vec<Found>,
    /// The best bound known for each job.
    bounds: Vec<f64>,
    timed_out: bool,
}

impl Incumbents {
    /// The finalist with the shortest step, with the bound that holds over all that ran.
    pub(crate) fn into_best(self) -> Option<Found> {
        // Rounding must not decide between two spellings of one plan.
        let shorter =
            |best: Found, next: Found| if next.step_seconds * (1.0 + 1e-9) < best.step_seconds { next } else { best };
        let (best, bound) =
            (self.finalists.into_iter().reduce(shorter)?, self.bounds.into_iter().fold(f64::INFINITY, f64::min));
        let lower_bound = if bound >= best.objective * (1.0 - 1e-9) { best.objective } else { bound };
        Some(Found { lower_bound, timed_out: self.timed_out, ..best })
    }

    /// The least objective so far.
    pub(crate) fn objective(&self) -> Option<f64> {
        self.finalists.iter().map(|found| found.objective).reduce(f64::min)
    }

    /// The objective that a plan must beat to matter.
    pub(crate) fn cutoff(&self) -> Option<f64> {
        let overlaps =
            self.finalists.iter().any(|found| (found.step_seconds - found.objective).abs() > 1e-9 * found.objective);
        self.objective().map(|least| if overlaps { least * (1.0 + FINALIST_MARGIN) } else { least })
    }

    /// Makes room for so many more jobs, and returns the first one's number.
    pub(crate) fn open(&mut self, jobs: usize) -> usize {
        self.bounds.resize(self.bounds.len() + jobs, f64::INFINITY);
        self.bounds.len() - jobs
    }

    pub(crate) fn record(&mut self, job: usize, JobResult { outcome, untied, late }: JobResult) {
        self.timed_out |= late;
        let (known, bound) = (self.bounds[job], untied.unwrap_or(outcome.bound()));
        self.bounds[job] = if known.is_finite() { known.max(bound) } else { bound };
        if let Outcome::Found(found) = outcome {
            self.timed_out |= found.timed_out;
            self.finalists.push(*found);
            let cutoff = self.cutoff().unwrap_or(f64::INFINITY);
            self.finalists.retain(|found| found.objective <= cutoff * (1.0 + 1e-9));
        }
    }
}
