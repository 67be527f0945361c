//! The choice of each token's experts.

use shardwright_ir::{MAX_GROUPS, Routing};

pub(super) fn route(routing: Routing, scores: &[f32], experts: usize, out: &mut [f32]) {
    let members = experts / routing.groups;
    out.fill(0.0);
    for (scores, out) in scores.chunks_exact(experts).zip(out.chunks_exact_mut(experts)) {
        let open_groups = open_groups(routing, scores);
        let is_open = |expert: usize| routing.groups == 1 || open_groups >> (expert / members) & 1 == 1;
        for expert in best_first(scores, is_open).take(routing.top) {
            out[expert] = 1.0;
        }
    }
}

/// A bit for each of the best groups.
fn open_groups(routing: Routing, scores: &[f32]) -> u64 {
    if routing.top_groups == routing.groups {
        return u64::MAX;
    }
    let mut sums = [0.0; MAX_GROUPS];
    for (sum, members) in sums.iter_mut().zip(scores.chunks_exact(scores.len() / routing.groups)) {
        *sum = best_first(members, |_| true).take(routing.group_terms).map(|member| members[member]).sum();
    }
    best_first(&sums[..routing.groups], |_| true).take(routing.top_groups).map(|group| 1 << group).sum()
}

/// The open indices by falling score. Of equal scores the lower index comes first, and NaN comes before all.
fn best_first(scores: &[f32], is_open: impl Fn(usize) -> bool) -> impl Iterator<Item = usize> {
    let rank = |index: usize| if scores[index].is_nan() { f32::INFINITY } else { scores[index] };
    let mut last: Option<usize> = None;
    std::iter::from_fn(move || {
        let comes_later = |index: usize| {
            last.is_none_or(|last| rank(index) < rank(last) || (rank(index) == rank(last) && index > last))
        };
        let left = (0..scores.len()).filter(|&index| comes_later(index) && is_open(index));
        last = Some(left.reduce(|best, index| if rank(index) > rank(best) { index } else { best })?);
        last
    })
}
