// The choice of each token's experts, with a thread to a token. It is the CPU's.

struct Pick {
    int index;
    float rank;
};

// NaN comes before all.
DEVICE float rank_of(float score) { return score != score ? infinity() : score; }

// Of equal scores the lower index comes first.
DEVICE bool comes_before(Pick a, Pick b) { return a.rank > b.rank || (a.rank == b.rank && a.index < b.index); }

// The best of so many that comes after `last`, which has the index -1 at the start.
template <class F> DEVICE Pick next_best(int count, Pick last, F pick_at) {
    Pick best = {-1, 0.0f};
    for (int index = 0; index < count; index++) {
        const Pick own = pick_at(index);
        const bool is_left = own.index >= 0 && (last.index < 0 || comes_before(last, own));
        if (is_left && (best.index < 0 || comes_before(own, best))) best = own;
    }
    return best;
}

DEVICE float group_score(const Route& a, i64 first) {
    Pick pick = {-1, 0.0f};
    float sum = 0.0f;
    for (int term = 0; term < a.group_terms; term++) {
        pick = next_best(a.members, pick, [&](int index) { return Pick{index, rank_of(load(a.scores, first + index))}; });
        sum += load(a.scores, first + pick.index);
    }
    return sum;
}

// A bit for each of a token's best groups.
DEVICE u64 open_groups(const Route& a, i64 first) {
    if (a.top_groups == a.groups) return ~0ull;
    u64 open = 0;
    Pick pick = {-1, 0.0f};
    for (int taken = 0; taken < a.top_groups; taken++) {
        pick = next_best(a.groups, pick, [&](int group) {
            return Pick{group, rank_of(group_score(a, first + group * a.members))};
        });
        open |= 1ull << pick.index;
    }
    return open;
}

DEVICE void route(const Route& a) {
    const int experts = a.groups * a.members;
    THREAD_LOOP(token, a.tokens) {
        const i64 first = token * experts;
        const u64 open = open_groups(a, first);
        for (int expert = 0; expert < experts; expert++) store(a.out, first + expert, 0.0f);
        Pick pick = {-1, 0.0f};
        for (int taken = 0; taken < a.top; taken++) {
            pick = next_best(experts, pick, [&](int expert) {
                const bool is_open = open >> expert / a.members & 1;
                return Pick{is_open ? expert : -1, rank_of(load(a.scores, first + expert))};
            });
            store(a.out, first + pick.index, 1.0f);
        }
    }
}
