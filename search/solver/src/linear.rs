//! The simplex method, for small dense linear programs at whose origin every constraint holds.

/// Smaller entries are rounding errors.
const ZERO: f64 = 1e-11;
/// After so many pivots for each row and column, the method is taken to be cycling.
const PIVOTS_PER_LINE: usize = 20;

/// Maximises a linear objective over variables that are not negative. Its numbers should be scaled to about 1.
#[derive(Clone, Debug)]
pub struct LinearProgram {
    variables: usize,
    /// The objective's negative and then each constraint, row by row, with the right-hand side last.
    tableau: Vec<f64>,
}

/// The optimum of a [`LinearProgram`]. If rounding stops the method short of it, the values still meet the constraints.
#[derive(Clone, Debug)]
pub struct LinearSolution {
    /// The objective's value.
    pub objective: f64,
    /// The value of each variable.
    pub values: Vec<f64>,
    /// The Lagrange multiplier of each constraint.
    pub duals: Vec<f64>,
}

/// What a row or a column of the tableau stands for.
#[derive(Clone, Copy)]
enum Line {
    Variable(usize),
    Slack(usize),
}

impl LinearProgram {
    /// A program with this coefficient of each variable in its objective.
    pub fn maximising(objective: &[f64]) -> Self {
        let tableau = objective.iter().map(|coefficient| -coefficient).chain([0.0]).collect();
        Self { variables: objective.len(), tableau }
    }

    /// Holds the sum of each variable times its coefficient to `most`, which must not be negative.
    pub fn constrain(&mut self, coefficients: impl IntoIterator<Item = f64>, most: f64) {
        self.tableau.extend(coefficients.into_iter().chain([most]));
        debug_assert!(most >= 0.0 && self.tableau.len().is_multiple_of(self.variables + 1));
    }

    /// The optimum. The constraints must bound the objective.
    pub fn solve(mut self) -> LinearSolution {
        let width = self.variables + 1;
        let constraints = self.tableau.len() / width - 1;
        let mut columns: Vec<Line> = (0..self.variables).map(Line::Variable).collect();
        let mut rows: Vec<Line> = (0..constraints).map(Line::Slack).collect();
        for _ in 0..PIVOTS_PER_LINE * (constraints + self.variables) {
            let Some(column) = self.entering_column() else { break };
            let Some(row) = self.leaving_row(column) else { break };
            self.pivot(row, column);
            std::mem::swap(&mut rows[row - 1], &mut columns[column]);
        }
        let mut solution = LinearSolution {
            objective: self.tableau[self.variables],
            values: vec![0.0; self.variables],
            duals: vec![0.0; constraints],
        };
        for (line, row) in rows.iter().zip(self.tableau.chunks_exact(width).skip(1)) {
            if let Line::Variable(variable) = *line {
                solution.values[variable] = row[self.variables].max(0.0);
            }
        }
        for (line, dual) in columns.iter().zip(&self.tableau) {
            if let Line::Slack(constraint) = *line {
                solution.duals[constraint] = dual.max(0.0);
            }
        }
        solution
    }

    /// The column that raises the objective fastest, if any does.
    fn entering_column(&self) -> Option<usize> {
        let improving = (0..self.variables).filter(|&column| self.tableau[column] < -ZERO);
        improving.min_by(|&a, &b| self.tableau[a].total_cmp(&self.tableau[b]))
    }

    /// The row that stops a column's variable first. Of equals, that with the largest pivot, which rounds the least.
    fn leaving_row(&self, column: usize) -> Option<usize> {
        let rows = self.tableau.chunks_exact(self.variables + 1).enumerate().skip(1);
        let limiting = rows.filter(|(_, row)| row[column] > 100.0 * ZERO);
        let limits = limiting.map(|(index, row)| (row[self.variables].max(0.0) / row[column], row[column], index));
        limits.min_by(|a, b| a.0.total_cmp(&b.0).then(b.1.total_cmp(&a.1))).map(|limit| limit.2)
    }

    fn pivot(&mut self, row: usize, column: usize) {
        let width = self.variables + 1;
        let mut pivot_row = self.tableau[row * width..][..width].to_vec();
        let pivot = std::mem::replace(&mut pivot_row[column], 1.0);
        for entry in &mut pivot_row {
            *entry /= pivot;
        }
        for other in self.tableau.chunks_exact_mut(width) {
            let factor = std::mem::take(&mut other[column]);
            for (entry, pivot_entry) in other.iter_mut().zip(&pivot_row) {
                *entry -= factor * pivot_entry;
            }
        }
        self.tableau[row * width..][..width].copy_from_slice(&pivot_row);
    }
}

#[cfg(test)]
mod tests {
    use super::LinearProgram;

    #[test]
    fn it_finds_the_optimum_and_the_multipliers() {
        let mut program = LinearProgram::maximising(&[3.0, 5.0]);
        program.constrain([1.0, 0.0], 4.0);
        program.constrain([0.0, 2.0], 12.0);
        program.constrain([3.0, 2.0], 18.0);
        let solution = program.solve();
        let found = [&[solution.objective][..], &solution.values, &solution.duals].concat();
        for (found, right) in found.into_iter().zip([36.0, 2.0, 6.0, 0.0, 1.5, 1.0]) {
            assert!((found - right).abs() < 1e-12, "{solution:?}");
        }
    }
}
