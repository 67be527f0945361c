// Attention's gradients, in three passes that each find the scores again: the forward saves nothing of its softmax. Only a
// ring does, and its first pass reads that in place of the scores.
//
// A block owns the rows that it writes, so the queries' gradient and the keys' and values' have a pass each.

DEVICE void attention_totals(const AttentionGradients& g) {
    __shared__ Room room;
    const Attention& a = g.attention;
    const i64 tiles = parts_of(a.rows, TILE);
    BLOCK_LOOP(block, a.pairs * tiles) {
        const i64 pair = g.first_pair + block % a.pairs, first_row = (tiles - 1 - block / a.pairs) * TILE;
        const Span seen = take_queries(room, a, pair, first_row);
        Quad top, sum = {};
        EACH(i) top[i] = -infinity();
        EACH(i) take_sink(a, room.queries[own_row() + i].at, own_column() == 0, top[i], sum[i]);
        for (int first = seen.start; first < seen.end && !a.log_sum_exp; first += TILE) {
            const Keys keys = keys_from(a, pair, first, least(first + TILE, seen.end));
            Sums scores = dot_products(room, a, a.q, a.k, a.width, keys);
            EACH(i) weigh(a, scores[i], room.queries[own_row() + i].seen, first, top[i], sum[i]);
        }
        EACH(i) {
            const i64 at = room.queries[own_row() + i].at;
            if (a.log_sum_exp && at >= 0) take_totals(a.log_sum_exp, at, top[i], sum[i]);
            float mean = 0.0f;
            for (int column = own_column(); at >= 0 && column < a.value_width; column += TILE) {
                const Quad y = load4(a.out, at * a.value_width + column, 1, a.value_width - column);
                const Quad dy = load4(g.incoming, at * a.value_width + column, 1, a.value_width - column);
                EACH(j) mean += y[j] * dy[j];
            }
            const Totals totals = {level(top[i]), share_of(fold_row(Fold::Sum, sum[i])), fold_row(Fold::Sum, mean)};
            if (at >= 0 && own_column() == 0) *totals_at(g, pair, first_row + own_row() + i) = totals;
        }
    }
}

// A tile's weights as the forward used them, and the gradients of its scores.
struct Slopes {
    Sums weights, slopes;
};

DEVICE Slopes slopes_of(Room& room, const AttentionGradients& g, i64 pair, i64 first_row, Keys keys) {
    const Attention& a = g.attention;
    Slopes tile;
    tile.weights = dot_products(room, a, a.q, a.k, a.width, keys);
    tile.slopes = dot_products(room, a, g.incoming, a.v, a.value_width, keys);
    EACH(i) {
        const Query query = room.queries[own_row() + i];
        Totals totals = {};
        if (query.at >= 0) totals = *totals_at(g, pair, first_row + own_row() + i);
        EACH(j) {
            const int key = keys.start + own_column() + j;
            const bool seen = has(query.seen, key);
            const float score = score_of(a, tile.weights[i][j]);
            const float weight = expf(score - totals.top) * totals.share;
            const float factor = a.draw.drops ? kept_weight(a, query, key) : 1.0f;
            tile.slopes[i][j] = seen ? weight * (tile.slopes[i][j] * factor - totals.mean) * through_cap(a, score) : 0.0f;
            tile.weights[i][j] = seen ? weight * factor : 0.0f;
        }
    }
    return tile;
}

DEVICE void attention_queries(const AttentionGradients& g) {
    __shared__ Room room;
    const Attention& a = g.attention;
    const i64 tiles = parts_of(a.rows, TILE), slabs = parts_of(a.width, SLAB);
    BLOCK_LOOP(block, a.pairs * tiles * slabs) {
        const i64 pair = g.first_pair + block / slabs % a.pairs, first_row = (tiles - 1 - block / slabs / a.pairs) * TILE;
        const int column = (int)(block % slabs) * SLAB;
        const Span seen = take_queries(room, a, pair, first_row);
        Slab slab = {};
        for (int first = seen.start; first < seen.end; first += TILE) {
            const Keys keys = keys_from(a, pair, first, least(first + TILE, seen.end));
            Slopes tile = slopes_of(room, g, pair, first_row, keys);
            gather_keys(slab, room, a, tile.slopes, a.k, a.width, keys, column);
        }
        EACH(i) store_row(slab, i, g.outs[0], room.queries[own_row() + i].at, a.width, column, a.scale);
    }
}

// Adds, for each key, its weights times the tile's rows of `x`, which lies as the queries do.
DEVICE void gather_queries(Slab& slab, Room& room, Sums& weights, Data x, int width, int column, int count) {
    EACH(i) room.weights[own_row() + i][own_column() / 4] = weights[i];
    gather_rows(slab, room, x, width, column, count, [&](int row) { return room.queries[row].at; });
}

DEVICE void attention_keys(const AttentionGradients& g) {
    __shared__ Room room;
    const Attention& a = g.attention;
    const i64 slabs = parts_of(most(a.width, a.value_width), SLAB);
    BLOCK_LOOP(block, a.pairs * parts_of(a.keys, TILE) * slabs) {
        const i64 pair = g.first_pair + block / slabs % a.pairs;
        const int column = (int)(block % slabs) * SLAB, first = (int)(block / slabs / a.pairs) * TILE;
        const Keys keys = keys_from(a, pair, first, least(first + TILE, a.keys));
        Slab dk = {}, dv = {};
        for (i64 first_row = 0; first_row < a.rows; first_row += TILE) {
            const Span seen = take_queries(room, a, pair, first_row);
            if (seen.end <= keys.start || seen.start >= keys.end) continue;
            Slopes tile = slopes_of(room, g, pair, first_row, keys);
            const int count = (int)least<i64>(TILE, a.rows - first_row);
            if (g.outs[1].bytes) gather_queries(dk, room, tile.slopes, a.q, a.width, column, count);
            if (g.outs[2].bytes) gather_queries(dv, room, tile.weights, g.incoming, a.value_width, column, count);
        }
        EACH(i) {
            const int key = first + own_row() + i;
            const i64 at = key < keys.end ? key_at(a, keys, key - first) : -1;
            if (g.outs[1].bytes) store_row(dk, i, g.outs[1], at, a.width, column, a.scale);
            if (g.outs[2].bytes) store_row(dv, i, g.outs[2], at, a.value_width, column, 1.0f);
        }
    }
}

// A block to a head. A sink has no value, so its score's gradient is only what its weight takes from the others.
DEVICE void attention_sinks(const AttentionGradients& g) {
    const Attention& a = g.attention;
    const Teams everyone = {1, THREADS, 1};
    BLOCK_LOOP(head, a.kv_heads.value * a.group.value) {
        const float sink = load(a.sinks, head);
        float sum = 0.0f;
        for (i64 pair = g.first_pair; pair < g.first_pair + a.pairs; pair++) {
            if (pair % a.kv_heads.value != head / a.group.value) continue;
            for (i64 token = threadIdx.x; token < a.tokens; token += THREADS) {
                const Totals totals = *totals_at(g, pair, token * a.group.value + head % a.group.value);
                sum -= expf(sink - totals.top) * totals.share * totals.mean;
            }
        }
        sum = fold_team(everyone, Fold::Sum, sum);
        if (threadIdx.x == 0) store(g.sinks, head, g.first_pair > 0 ? load(g.sinks, head) + sum : sum);
    }
}
