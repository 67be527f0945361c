//! Hooke and Jeeves' pattern search, within bounds.
//!
//! It needs no gradient, which the `min` and `max` of the cost models would spoil, and no randomness. Its arithmetic
//! is exactly rounded, so it takes the same steps on every machine.

use anyhow::Result;

/// Steps are shares of each variable's range.
const FIRST_STEP: f64 = 1.0 / 16.0;
const LAST_STEP: f64 = 1e-5;

/// A gain under this share of the loss is rounding, and chasing it need never end.
const LEAST_GAIN: f64 = 1e-12;

/// The point within `bounds` at which `loss`, which is never negative, has a local minimum.
pub(crate) fn minimize(
    start: Vec<f64>,
    bounds: &[(f64, f64)],
    loss: impl FnMut(&[f64]) -> Result<f64>,
) -> Result<Vec<f64>> {
    minimize_to(LAST_STEP, start, bounds, loss)
}

/// The same with another last step, for a loss that is slow to compute.
pub(crate) fn minimize_to(
    last_step: f64,
    start: Vec<f64>,
    bounds: &[(f64, f64)],
    mut loss: impl FnMut(&[f64]) -> Result<f64>,
) -> Result<Vec<f64>> {
    let (mut least, mut best) = (loss(&start)?, start);
    let mut step = FIRST_STEP;
    let mut leap: Option<Vec<f64>> = None;
    while step > last_step {
        let (value, point) = explore(leap.as_ref().unwrap_or(&best), bounds, step, &mut loss)?;
        if value < least * (1.0 - LEAST_GAIN) {
            // Repeating a move that paid is what follows a narrow valley quickly.
            let repeat = |((new, old), &(low, high)): ((&f64, &f64), _)| (2.0 * new - old).clamp(low, high);
            leap = Some(point.iter().zip(&best).zip(bounds).map(repeat).collect());
            (least, best) = (value, point);
        } else if leap.take().is_none() {
            step /= 2.0;
        }
    }
    Ok(best)
}

/// Tries one step each way along each variable in turn, and keeps those that help.
fn explore(
    from: &[f64],
    bounds: &[(f64, f64)],
    step: f64,
    loss: &mut impl FnMut(&[f64]) -> Result<f64>,
) -> Result<(f64, Vec<f64>)> {
    let (mut least, mut point) = (loss(from)?, from.to_vec());
    for (index, &(low, high)) in bounds.iter().enumerate() {
        for direction in [1.0, -1.0] {
            point[index] = (from[index] + direction * step * (high - low)).clamp(low, high);
            let value = loss(&point)?;
            if value < least {
                least = value;
                break;
            }
            point[index] = from[index];
        }
    }
    Ok((least, point))
}

#[cfg(test)]
mod tests {
    use super::minimize;

    #[test]
    fn follows_a_curved_valley_and_stops_at_a_bound() {
        let rosenbrock = |x: &[f64]| Ok((1.0 - x[0]).powi(2) + 100.0 * (x[1] - x[0] * x[0]).powi(2));
        let free = minimize(vec![-1.2, 1.0], &[(-2.0, 2.0); 2], rosenbrock).unwrap();
        assert!((free[0] - 1.0).abs() < 0.02 && (free[1] - 1.0).abs() < 0.04, "{free:?}");
        let bounded = minimize(vec![-1.2, 1.0], &[(-2.0, 0.5), (-2.0, 2.0)], rosenbrock).unwrap();
        assert!(bounded[0] == 0.5 && (bounded[1] - 0.25).abs() < 1e-3, "{bounded:?}");
    }
}
