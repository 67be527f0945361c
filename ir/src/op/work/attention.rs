//! How many keys attention's queries see.

use std::ops::Range;

use super::LocalTensor;
use crate::Axis;

/// The keys that a query sees on average under a causal mask, on the rank with the last queries, which sees the most.
pub(super) fn mean_causal_keys(queries: usize, keys: usize) -> f64 {
    keys as f64 - (queries.min(keys) as f64 - 1.0) / 2.0
}

/// The same where the queries are split in zigzag. Under a window, the position with the middle of the sequence sees the most.
pub(super) fn mean_zigzag_keys(queries: &LocalTensor<'_>, keys: usize, window: Option<usize>) -> f64 {
    let held = queries.layout.held_ranges(1, queries.whole.sizes()[1].bound(), |axis: Axis| axis.size() - 1);
    let count: usize = held.iter().map(Range::len).sum();
    let all_keys = 0..keys;
    visible_pairs(&held, &[all_keys], true, window) / count.max(1) as f64
}

/// The pairs of one of these queries and one of these keys that the mask lets through.
pub(in crate::op) fn visible_pairs(
    queries: &[Range<usize>],
    keys: &[Range<usize>],
    causal: bool,
    window: Option<usize>,
) -> f64 {
    let mut pairs = 0.0;
    for queries in queries {
        for keys in keys {
            pairs += if causal {
                pairs_apart(queries, keys, 0) - window.map_or(0.0, |window| pairs_apart(queries, keys, window))
            } else {
                queries.len() as f64 * keys.len() as f64
            };
        }
    }
    pairs
}

/// The pairs whose key lies at least this far before their query.
fn pairs_apart(queries: &Range<usize>, keys: &Range<usize>, distance: usize) -> f64 {
    // Each query has one such key more than the query before it, until it has them all.
    let of_queries_below = |end: usize| {
        let count = end.saturating_sub(distance).saturating_sub(keys.start) as f64;
        let rising = count.min(keys.len() as f64);
        rising * (rising + 1.0) / 2.0 + (count - rising) * keys.len() as f64
    };
    of_queries_below(queries.end) - of_queries_below(queries.start)
}

#[cfg(test)]
mod tests {
    use super::visible_pairs;

    #[test]
    fn visible_pairs_are_those_that_counting_finds() {
        let ranges = || (0..7).flat_map(|start| (start..8).map(move |end| start..end));
        for (queries, keys) in ranges().flat_map(|queries| ranges().map(move |keys| ([queries.clone()], [keys]))) {
            for window in [None, Some(1), Some(3), Some(usize::MAX)] {
                let sees = |query: usize, key: usize| key <= query && query - key < window.unwrap_or(usize::MAX);
                let seen_by = |query: usize| keys[0].clone().filter(|&key| sees(query, key)).count();
                let counted: usize = queries[0].clone().map(seen_by).sum();
                assert_eq!(visible_pairs(&queries, &keys, true, window), counted as f64);
            }
        }
    }
}
