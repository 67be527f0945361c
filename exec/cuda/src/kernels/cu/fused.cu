// Attention on tensor cores, for 16-bit types. It is the method of attention.cu, with the values fetched while the scores are
// found, and the next keys while the values are gathered.

DEVICE void fused_attention(const Attention& a) {
    __shared__ Room room;
    const i64 tiles = parts_of(a.rows, TILE);
    const i64 slabs = parts_of(a.value_width, WIDTH);
    BLOCK_LOOP(block, a.pairs * tiles * slabs) {
        // Under a causal mask the last queries take longest, so they start first.
        const i64 pair = block / slabs % a.pairs;
        const i64 first_row = (tiles - 1 - block / slabs / a.pairs) * TILE;
        const int column = (int)(block % slabs) * WIDTH;
        const int part = blockIdx.y;
        const Sight sight = part_of(take_queries(room.queries, a, pair, first_row), a, part);
        const auto keys_at = [&](int first) { return keys_from(a, pair, first, least(first + TILE, sight.any.end)); };
        const auto key_rows = [&](Keys keys) { return rows_of(a, keys, key_tensor(a, keys), a.width); };
        const Own queries = own_queries(room.queries, a.q, a.width);
        const Lines lines = load_lines(queries);
        Running running = start_running(a, room.queries, a.log_sum_exp_before, part);
        Slab slab = resume(a, room.queries, column);
        Keys keys = keys_at(sight.any.start);
        if (keys.start < sight.any.end) fetch(room.first, key_rows(keys));
        while (keys.start < sight.any.end) {
            AWAIT_TILES();
            fetch(room.second, rows_of(a, keys, value_tensor(a, keys), a.value_width), column);
            Scores scores = dots(queries, lines, room.first, key_rows(keys));
            AWAIT_TILES();
            const Keys next = keys_at(keys.end);
            if (next.start < sight.any.end) fetch(room.first, key_rows(next));
            cap(a, scores);
            mask_keys(scores, room.queries, sight, keys.start, keys.end);
            weigh(scores, a.scale, running, slab);
            gather(slab, rounded(scores), room.second);
            keys = next;
        }
        if (a.parts > 1) store_part(a, room.queries, running, slab, column, part);
        else store_result(a, room.queries, running, slab, column);
    }
}
