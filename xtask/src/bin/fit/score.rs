//! The errors on the rows that were held out, and the targets that they must meet.

use anyhow::{Result, ensure};

use crate::constants::Constants;
use crate::rows::{Class, Row};

/// A held-out row and its predicted seconds.
pub(crate) struct Point {
    pub(crate) row: Row,
    pub(crate) predicted: f64,
}

/// Errors are percentages of the measured time.
pub(crate) struct Score {
    pub(crate) class: Class,
    pub(crate) rows: usize,
    pub(crate) median: f64,
    pub(crate) ninetieth: f64,
    worst: f64,
}

impl Score {
    /// The most that the median and the 90th percentile may be.
    fn targets(&self) -> [Option<f64>; 2] {
        match self.class {
            Class::NvSwitch => [Some(10.0), Some(30.0)],
            Class::AcrossNodes => [Some(20.0), Some(50.0)],
            Class::Pcie => [None, None],
            Class::Matmul => [Some(10.0), None],
        }
    }

    pub(crate) fn is_met(&self) -> bool {
        let errors = [self.median, self.ninetieth];
        errors.into_iter().zip(self.targets()).all(|(error, target)| target.is_none_or(|target| error <= target))
    }
}

pub(crate) fn predict(rows: &[Row], constants: &Constants) -> Result<Vec<Point>> {
    let held_out: Vec<Row> = rows.iter().copied().filter(|row| row.held_out).collect();
    let times = constants.predict(&held_out)?;
    Ok(held_out.into_iter().zip(times).map(|(row, predicted)| Point { row, predicted }).collect())
}

pub(crate) fn score(points: &[Point]) -> Result<Vec<Score>> {
    let score = |class: Class| {
        let members = points.iter().filter(|point| point.row.class == class);
        let mut errors: Vec<f64> =
            members.map(|point| 100.0 * (point.predicted / point.row.seconds - 1.0).abs()).collect();
        ensure!(!errors.is_empty(), "the measurements have no rows for: {}", class.name());
        let [median, ninetieth, worst] = [50, 90, 100].map(|percent| percentile(&mut errors, percent));
        Ok(Score { class, rows: errors.len(), median, ninetieth, worst })
    };
    Class::ALL.into_iter().map(score).collect()
}

/// By nearest rank: the smallest value that this share of them do not exceed. Of none, it is not a number.
pub(crate) fn percentile(values: &mut [f64], percent: usize) -> f64 {
    values.sort_by(f64::total_cmp);
    (values.len() * percent).div_ceil(100).checked_sub(1).map_or(f64::NAN, |rank| values[rank])
}

/// The scores as a Markdown table.
pub(crate) fn table(scores: &[Score]) -> String {
    let mut text = String::from("| Held-out rows | Count | Median error | 90th percentile | Worst | Target |\n");
    text += "|---|---|---|---|---|---|\n";
    for score in scores {
        let Score { class, rows, median, ninetieth, worst } = score;
        let targets: Vec<_> = score.targets().into_iter().flatten().map(|target| format!("{target}%")).collect();
        let result = match (targets.is_empty(), score.is_met()) {
            (true, _) => "none".into(),
            (false, true) => format!("{}: met", targets.join(", ")),
            (false, false) => format!("{}: MISSED", targets.join(", ")),
        };
        text += &format!("| {} | {rows} | {median:.1}% | {ninetieth:.1}% | {worst:.0}% | {result} |\n", class.name());
    }
    text
}

pub(crate) const TRAINING_HEADER: &str = "| Runs | Count | Median error | 90th percentile | Worst | Median of predicted / measured |\n|---|---|---|---|---|---|\n";

/// Adds a row for some ratios of predicted to measured, and returns the median and the 90th percentile of their errors.
pub(crate) fn training_row(table: &mut String, name: &str, mut ratios: Vec<f64>) -> [f64; 2] {
    let mut errors: Vec<f64> = ratios.iter().map(|ratio| 100.0 * (ratio - 1.0).abs()).collect();
    let [median, ninetieth, worst] = [50, 90, 100].map(|percent| percentile(&mut errors, percent));
    let bias = percentile(&mut ratios, 50);
    *table += &format!("| {name} | {} | {median:.1}% | {ninetieth:.1}% | {worst:.0}% | {bias:.2} |\n", errors.len());
    [median, ninetieth]
}
