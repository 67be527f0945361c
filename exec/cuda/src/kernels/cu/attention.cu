// Attention. Each query keeps the largest score so far and the sum of its weights, and rescales what it has gathered
// whenever the largest grows. A hop of ring attention starts from what the hop before has gathered.

// Takes over one query's result so far.
DEVICE void resume_row(Slab& slab, int i, const Attention& a, i64 at, int column, float& top, float& sum) {
    if (at < 0) return;
    take_totals(a.log_sum_exp_before, at, top, sum);
    EACH_TILE(t) {
        const int own = column + t * TILE + own_column();
        slab.tiles[t][i] = load4(a.out_before, at * a.value_width + own, 1, a.value_width - own);
    }
}

DEVICE void attention(const Attention& a) {
    __shared__ Room room;
    const i64 tiles = parts_of(a.rows, TILE), slabs = parts_of(a.value_width, SLAB);
    BLOCK_LOOP(block, a.pairs * tiles * slabs) {
        // Under a causal mask the last queries take longest, so they start first.
        const i64 pair = block / slabs % a.pairs, tile = tiles - 1 - block / slabs / a.pairs;
        const int column = (int)(block % slabs) * SLAB;
        const Span seen = take_queries(room, a, pair, tile * TILE);
        Slab slab = {};
        Quad top, sum = {};
        EACH(i) top[i] = -infinity();
        EACH(i) take_sink(a, room.queries[own_row() + i].at, own_column() == 0, top[i], sum[i]);
        if (a.log_sum_exp_before) {
            EACH(i) resume_row(slab, i, a, room.queries[own_row() + i].at, column, top[i], sum[i]);
        }
        for (int first = seen.start; first < seen.end;) {
            const Keys keys = keys_from(a, pair, first, least(first + TILE, seen.end));
            Sums weights = dot_products(room, a, a.q, key_tensor(a, keys), a.width, keys);
            EACH(i) {
                const Query query = room.queries[own_row() + i];
                const float shrink = weigh(a, weights[i], seen_among(query.seen, keys), first, top[i], sum[i]);
                EACH_TILE(t) EACH(j) slab.tiles[t][i][j] *= shrink;
                if (!a.draw.drops) continue;
                EACH(j) weights[i][j] *= kept_weight(a, query, first + own_column() + j);
            }
            gather_keys(slab, room, a, weights, value_tensor(a, keys), a.value_width, keys, column);
            first = keys.end;
        }
        EACH(i) {
            const i64 at = room.queries[own_row() + i].at;
            const float total = fold_row(Fold::Sum, sum[i]);
            store_row(slab, i, a.out, at, a.value_width, column, share_of(total));
            const bool writes_sum = a.log_sum_exp && at >= 0 && column + own_column() == 0;
            if (writes_sum) ((float*)a.log_sum_exp)[at] = top[i] + logf(total);
        }
    }
}
