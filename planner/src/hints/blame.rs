//! Which hints stand in the way of a plan.
//!
//! More pins never make a plan easier to find, so bisection finds the first hint at which the list stops working.

use super::BoundHints;

/// Each culprit costs a few searches, so no more than this are looked for.
const MOST_CULPRITS: usize = 4;

/// A hint that rules out every plan, by its place.
pub(crate) struct Culprit {
    hint: usize,
    /// If it does not do so alone, the last earlier hint that it needs for that.
    accomplice: Option<usize>,
}

/// The culprits among `count` hints that together fail. `works` tries those that its argument accepts.
///
/// There are none if it fails with no hints too.
pub(crate) fn culprits(count: usize, works: impl Fn(&dyn Fn(usize) -> bool) -> bool) -> Vec<Culprit> {
    let mut found: Vec<Culprit> = Vec::new();
    if count == 0 || !works(&|_| false) {
        return found;
    }
    let places: Vec<usize> = (0..count).collect();
    while found.len() < MOST_CULPRITS {
        let cleared = |place: usize| found.iter().all(|culprit| culprit.hint != place);
        let start = found.last().map_or(0, |culprit| culprit.hint + 1);
        let hint = start + places[start..].partition_point(|&last| works(&|place| place <= last && cleared(place)));
        if hint == count {
            break;
        }
        let beside = |end: usize| works(&|place| place == hint || (place < end && cleared(place)));
        let accomplice = beside(0).then(|| places[..hint].partition_point(|&last| beside(last + 1)));
        found.push(Culprit { hint, accomplice });
    }
    found
}

impl BoundHints<'_> {
    /// A line that says of a culprit that it, say, `does not fit`.
    pub(crate) fn blame(&self, culprit: &Culprit, fault: &str) -> String {
        let label = |place: usize| self.hints[place].0.label();
        let beside = culprit.accomplice.map(|other| format!(" together with {}", label(other)));
        format!("{} {fault}{}", label(culprit.hint), beside.unwrap_or_default())
    }
}
