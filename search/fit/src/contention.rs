//! What collectives of the two streams cost each other where they use the same links.
//!
//! On each fabric that is `main x background / step`, in seconds, and so no sum. But among plans with at least some seconds in
//! the background, it is at least a price on the main stream's. So the search branches on the background's seconds.

use std::ops::Range;

use super::constraints::Load;
use shardwright_passes::FABRICS;
use shardwright_space::Usage;

/// What a branch knows of the seconds of collectives in the background.
#[derive(Clone, Debug)]
pub(super) struct Contention {
    /// For each fabric, the range that they lie in.
    pub(super) background: [Range<f64>; FABRICS],
    /// About the seconds of a step without contention. Any number gives a true bound, and a close one a close bound.
    reference: f64,
}

/// The seconds that contention adds to a step that would otherwise take so many.
pub(super) fn added_seconds(total: &Usage, uncontended: f64) -> f64 {
    let product = |fabric: usize| total.main_traffic[fabric] * total.background_traffic[fabric];
    (0..FABRICS).map(product).sum::<f64>() / uncontended.max(f64::MIN_POSITIVE)
}

/// The price of a second of traffic, for plans near one with this load.
pub(super) fn prices_near(load: &Load, uncontended: f64) -> Usage {
    let total = load.total();
    let share = |seconds: f64| seconds / uncontended.max(f64::MIN_POSITIVE);
    Usage {
        main_traffic: total.background_traffic.map(share),
        background_traffic: total.main_traffic.map(share),
        ..Usage::default()
    }
}

impl Contention {
    pub(super) fn unknown() -> Self {
        Self { background: [const { 0.0..f64::INFINITY }; FABRICS], reference: f64::INFINITY }
    }

    /// The least that a second of the main stream's collectives adds.
    pub(super) fn prices(&self) -> Usage {
        Usage {
            main_traffic: self.background.clone().map(|seconds| seconds.start / self.reference),
            ..Usage::default()
        }
    }

    /// A bound on the step, from one on its seconds at [`prices`](Self::prices). A plan that is slower than the reference has
    /// a little less contention than those charge it.
    pub(super) fn bound(&self, priced: f64) -> f64 {
        if priced <= self.reference { priced } else { 2.0 * (priced * self.reference).sqrt() - self.reference }
    }

    /// The two halves in which a load's contention is priced more closely, unless less than `tolerance` seconds of it is unpriced.
    pub(super) fn split(&self, load: &Load, uncontended: f64, tolerance: f64) -> Option<[Self; 2]> {
        let total = load.total();
        let unknown = |fabric: usize| {
            total.background_traffic[fabric].min(self.background[fabric].end) - self.background[fabric].start
        };
        let unpriced = |fabric: usize| unknown(fabric) * total.main_traffic[fabric] / uncontended;
        let fabric = (0..FABRICS)
            .max_by(|&a, &b| unpriced(a).total_cmp(&unpriced(b)))
            .filter(|&worst| unpriced(worst) > tolerance)?;
        // The upper half leaves little of this load's unpriced, and the lower one rules it out by a margin that costs something.
        let left_unpriced = (0.5 * tolerance / unpriced(fabric)).max(0.2);
        let Range { start, end } = self.background[fabric];
        let cut = start + unknown(fabric) * (1.0 - left_unpriced);
        Some([start..cut, cut..end].map(|seconds| {
            let mut half = Self { reference: uncontended, ..self.clone() };
            half.background[fabric] = seconds;
            half
        }))
    }
}
