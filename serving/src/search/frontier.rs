//! What other limits would give, and the tightest that can be met.

use super::{Answer, Demand, Limits, Space};

/// The frontier tries limits on the time per token that are this many times apart, and goes so many steps each way.
const RATIO: f64 = 1.25;
const TIGHTER_STEPS: usize = 12;
const LOOSER_STEPS: usize = 6;
/// A slower deployment is listed only if each GPU then serves this many times as much.
const LEAST_GAIN: f64 = 1.01;

impl Space<'_> {
    /// The best deployments at other times per token, from the quickest on. `best` is among them, and none beats another in both
    /// that time and the throughput of a GPU.
    pub fn frontier(&self, demand: Demand, limits: Limits, best: Answer) -> Vec<Answer> {
        let demand = if let Demand::Clients { gpus, .. } = demand { Demand::Gpus(gpus) } else { demand };
        let beats = |slower: &Answer, quicker: &Answer| {
            let saves_gpus = !matches!(demand, Demand::Rate(_)) || slower.gpus() < quicker.gpus();
            saves_gpus && slower.tpot > quicker.tpot && slower.rate_per_gpu() > LEAST_GAIN * quicker.rate_per_gpu()
        };
        let at = |tpot: f64| self.best(demand, Limits { tpot: Some(tpot), ..limits });
        let mut frontier = vec![best];
        let mut tpot = best.tpot;
        for _ in 0..TIGHTER_STEPS {
            tpot /= RATIO;
            frontier.extend(at(tpot).filter(|answer| frontier.last().is_some_and(|last| beats(last, answer))));
        }
        frontier.reverse();
        tpot = best.tpot;
        for _ in 0..LOOSER_STEPS {
            tpot *= RATIO;
            frontier.extend(at(tpot).filter(|answer| frontier.last().is_some_and(|last| beats(answer, last))));
        }
        frontier
    }

    /// The deployment that needs the least of one limit, which `with_limit` sets. It is within a thousandth of the least
    /// that `most_gpus` can meet.
    pub fn tightest(&self, demand: Demand, most_gpus: usize, with_limit: impl Fn(f64) -> Limits) -> Option<Answer> {
        let at = |limit: f64| self.best(demand, with_limit(limit)).filter(|answer| answer.gpus() <= most_gpus);
        let mut too_tight: f64 = 1e-9;
        let mut enough = 1e12;
        let mut answer = at(enough)?;
        while enough > 1.001 * too_tight {
            let middle = (too_tight * enough).sqrt();
            match at(middle) {
                Some(found) => {
                    answer = found;
                    enough = middle;
                }
                None => too_tight = middle,
            }
        }
        Some(answer)
    }
}
