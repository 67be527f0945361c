// Attention on tensor cores, for 16-bit types. It is the method of attention.cu, with the values fetched while the scores are
// found, and the next keys while the values are gathered.

// Takes over one query's result from the hop before.
DEVICE void resume_line(Slab& slab, int side, const Attention& a, i64 at, int column) {
    EACH_OF(quad, WIDTH / 8) EACH_OF(i, 2) {
        const int own = column + column_of(quad, i);
        if (at >= 0 && own < a.value_width) slab.quads[quad][2 * side + i] = load(a.out_before, at * a.value_width + own);
    }
}

DEVICE void fetch_keys(Tile& tile, const Attention& a, Keys keys, Data x, int width, int column) {
    fetch(tile, x, width, column, keys.end - keys.start, [&](int row) { return key_at(a, keys, row); });
}

DEVICE void fused_attention(const Attention& a) {
    __shared__ Room room;
    const i64 tiles = parts_of(a.rows, TILE);
    const i64 slabs = parts_of(a.value_width, WIDTH);
    BLOCK_LOOP(block, a.pairs * tiles * slabs) {
        // Under a causal mask the last queries take longest, so they start first.
        const i64 pair = block / slabs % a.pairs;
        const i64 first_row = (tiles - 1 - block / slabs / a.pairs) * TILE;
        const int column = (int)(block % slabs) * WIDTH;
        const Span seen = take_queries(room, a, pair, first_row);
        const Own queries = own_queries(room, a.q, a.width);
        const Lines lines = load_lines(queries);
        Slab slab = {};
        float top[2], sum[2];
        EACH_OF(side, 2) {
            start_line(a, a.log_sum_exp_before, queries.at[side], top[side], sum[side]);
            if (a.log_sum_exp_before) resume_line(slab, side, a, queries.at[side], column);
        }
        Keys keys = keys_from(a, pair, seen.start, least(seen.start + TILE, seen.end));
        if (keys.start < seen.end) fetch_keys(room.first, a, keys, key_tensor(a, keys), a.width, 0);
        while (keys.start < seen.end) {
            AWAIT_TILES();
            fetch_keys(room.second, a, keys, value_tensor(a, keys), a.value_width, column);
            const auto line_at = [&](int row) { return key_at(a, keys, row); };
            Scores weights = dots(queries, lines, room.first, key_tensor(a, keys), keys.end - keys.start, line_at);
            AWAIT_TILES();
            const Keys next = keys_from(a, pair, keys.end, least(keys.end + TILE, seen.end));
            if (next.start < seen.end) fetch_keys(room.first, a, next, key_tensor(a, next), a.width, 0);
            EACH_OF(side, 2) {
                const Span own_seen = seen_among(room.queries[own_line(side)].seen, keys);
                const float shrink = weigh(a, weights, side, own_seen, keys.start, top[side], sum[side]);
                EACH_OF(quad, WIDTH / 8) EACH_OF(i, 2) slab.quads[quad][2 * side + i] *= shrink;
            }
            gather(slab, weights, room.second);
            keys = next;
        }
        const Own out = own_queries(room, a.out, a.value_width);
        EACH_OF(side, 2) {
            const float total = fold_line(Fold::Sum, sum[side]);
            store_line(slab, side, out, column, share_of(total));
            const bool writes_sum = a.log_sum_exp && out.at[side] >= 0 && column + lane() % 4 == 0;
            if (writes_sum) ((float*)a.log_sum_exp)[out.at[side]] = top[side] + logf(total);
        }
    }
}
