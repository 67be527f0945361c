// Attention's gradients on Hopper's tensor cores, for heads of up to WIDTH with no cap.

struct QueriesRoom {
    Stage stages[2];
    Query queries[TILE];
};

DEVICE void hopper_queries(const AttentionGradients& g) {
    QueriesRoom& room = shared_room<QueriesRoom>();
    const Attention& a = g.attention;
    const i64 tiles = parts_of(a.rows, TILE);
    BLOCK_LOOP(block, a.pairs * tiles) {
        const i64 pair = g.first_pair + block % a.pairs;
        const i64 first_row = (tiles - 1 - block / a.pairs) * TILE;
        const Sight sight = take_queries(room.queries, a, pair, first_row);
        const Keys keys = keys_from(a, pair, sight.any.start, sight.any.end);
        if (keys.start < keys.end) fetch_keys(room.stages[0], a, keys, 0);
        const Means means = means_of(g, room.queries);
        const Lines queries = load_lines(own_queries(room.queries, a.q, a.width));
        const Lines incoming = load_lines(own_queries(room.queries, g.incoming, a.value_width));
        Running running = start_running(a, room.queries, a.log_sum_exp);
        Slab slab = {};
        for (int first = keys.start, turn = 0; first < keys.end; first += TILE, turn = 1 - turn) {
            Stage& stage = room.stages[turn];
            AWAIT_TILES();
            Scores scores, slopes;
            begin_dots(scores, queries, stage.first);
            begin_dots(slopes, incoming, stage.second);
            if (first + TILE < keys.end) fetch_keys(room.stages[1 - turn], a, keys, first + TILE - keys.start);
            await<1>(scores);
            mask_keys(scores, room.queries, sight, first, keys.end);
            weigh(scores, a.scale, running, slab);
            await<0>(slopes);
            EACH_OF(quad, TILE / 8) EACH(i) scores.quads[quad][i] *= excess(slopes.quads[quad][i], means.of[i / 2]);
            begin_gather(slab, rounded(scores), stage.first);
            await<0>(slab);
        }
        store_queries(g, room.queries, totals_at(g, pair, first_row), running, means, slab, 0);
    }
}

struct KeysRoom {
    Stage own;
    Stage stages[2];
    TurnTotals totals[2];
};

// The gradients of both the keys and the values.
DEVICE void hopper_keys(const AttentionGradients& g) {
    KeysRoom& room = shared_room<KeysRoom>();
    const Attention& a = g.attention;
    BLOCK_LOOP(block, a.pairs * parts_of(a.keys, TILE)) {
        const i64 pair = g.first_pair + block % a.pairs;
        const int first = (int)(block / a.pairs) * TILE;
        const Keys keys = keys_from(a, pair, first, least(first + TILE, a.keys));
        const Sight sight = sight_of(a, keys);
        const i64 queries = first_query(a, pair);
        const auto fetch_turn = [&](int stage, Turn turn) {
            if (turn.token < sight.any.start) return;
            fetch(room.stages[stage].first, rows_of(a, queries, turn, a.q, a.width));
            fetch(room.stages[stage].second, rows_of(a, queries, turn, g.incoming, a.value_width));
            fetch_totals(room.totals[stage], g, pair, turn);
        };
        Turn turn = first_turn(sight);
        __syncthreads();
        if (turn.token >= sight.any.start) fetch_keys(room.own, a, keys, 0);
        fetch_turn(0, turn);
        Slab of_keys = {}, of_values = {};
        for (int stage = 0; turn.token >= sight.any.start; stage = 1 - stage) {
            const TurnTotals& totals = room.totals[stage];
            AWAIT_TILES();
            Scores scores, slopes;
            begin_dots(scores, room.own.first, room.stages[stage].first);
            begin_dots(slopes, room.own.second, room.stages[stage].second);
            const Turn next = turn_after(a, turn);
            fetch_turn(1 - stage, next);
            await<1>(scores);
            weigh_turn(scores, a, keys, sight, turn, totals);
            begin_gather(of_values, rounded(scores), room.stages[stage].second);
            await<1>(slopes);
            EACH_OF(quad, TILE / 8) EACH(i) scores.quads[quad][i] *= slopes.quads[quad][i] - totals.mean[column_of(quad, i)];
            begin_gather(of_keys, rounded(scores), room.stages[stage].first);
            await<0>(of_values);
            await<0>(of_keys);
            turn = next;
        }
        EACH_OF(side, 2) {
            store_line(of_keys, side, own_keys(a, keys, g.outs[1], a.width), 0, a.scale);
            store_line(of_values, side, own_keys(a, keys, g.outs[2], a.value_width), 0, 1.0f);
        }
    }
}
