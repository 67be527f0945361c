// Attention's gradients on tensor cores. The keys' gradient and the values' have a launch each, since a thread's registers
// hold only one of them.

// Gives a tile the slab from `column` on again, if `dots` has left it with another panel.
DEVICE void fetch_slab(Tile& tile, const Rows& rows, int column) {
    if (rows.width <= WIDTH) return;
    __syncthreads();
    fetch(tile, rows, column);
    AWAIT_TILES();
}

// Takes the gradients of scores back through any cap. The dot products have been capped.
DEVICE void uncap(const Attention& a, Scores& slopes, const Scores& dots) {
    if (a.cap <= 0.0f) return;
    EACH_OF(quad, TILE / 8) EACH(i) {
        const float share = dots.quads[quad][i] * (a.scale / a.cap);
        slopes.quads[quad][i] *= 1.0f - share * share;
    }
}

DEVICE void fused_queries(const AttentionGradients& g) {
    __shared__ Room room;
    const Attention& a = g.attention;
    const i64 tiles = parts_of(a.rows, TILE);
    const i64 slabs = parts_of(a.width, WIDTH);
    BLOCK_LOOP(block, a.pairs * tiles * slabs) {
        const i64 pair = g.first_pair + block / slabs % a.pairs;
        const i64 first_row = (tiles - 1 - block / slabs / a.pairs) * TILE;
        const int column = (int)(block % slabs) * WIDTH;
        const Sight sight = take_queries(room.queries, a, pair, first_row);
        const Means means = means_of(g, room.queries);
        const Lines query_lines = load_lines(own_queries(room.queries, a.q, a.width));
        Running running = start_running(a, room.queries, a.log_sum_exp);
        Slab slab = {};
        for (int first = sight.any.start; first < sight.any.end; first += TILE) {
            const Keys keys = keys_from(a, pair, first, least(first + TILE, sight.any.end));
            const Rows key_rows = rows_of(a, keys, a.k, a.width);
            const Rows value_rows = rows_of(a, keys, a.v, a.value_width);
            __syncthreads();
            fetch(room.first, key_rows);
            fetch(room.second, value_rows);
            // The result's gradients are read anew each time, since registers that kept them too would spill.
            const Own incoming = own_queries(room.queries, g.incoming, a.value_width);
            const Lines incoming_lines = load_lines(incoming);
            AWAIT_TILES();
            Scores slopes = dots(incoming, incoming_lines, room.second, value_rows);
            Scores scores = dots(own_queries(room.queries, a.q, a.width), query_lines, room.first, key_rows);
            EACH_OF(quad, TILE / 8) EACH(i) slopes.quads[quad][i] -= means.of[i / 2];
            cap(a, scores);
            uncap(a, slopes, scores);
            mask_keys(scores, room.queries, sight, keys.start, keys.end);
            weigh(scores, a.scale, running, slab);
            EACH_OF(quad, TILE / 8) EACH(i) slopes.quads[quad][i] *= scores.quads[quad][i];
            fetch_slab(room.first, key_rows, column);
            gather(slab, rounded(slopes), room.first);
        }
        store_queries(g, room.queries, totals_at(g, pair, first_row), running, means, slab, column);
    }
}

// The gradient of the keys, or of the values.
template <bool OF_VALUES> DEVICE void gather_queries(const AttentionGradients& g) {
    __shared__ Room room;
    const Attention& a = g.attention;
    const int width = OF_VALUES ? a.value_width : a.width;
    const i64 slabs = parts_of(width, WIDTH);
    BLOCK_LOOP(block, a.pairs * parts_of(a.keys, TILE) * slabs) {
        const i64 pair = g.first_pair + block / slabs % a.pairs;
        const int first = (int)(block / slabs / a.pairs) * TILE;
        const int column = (int)(block % slabs) * WIDTH;
        const Keys keys = keys_from(a, pair, first, least(first + TILE, a.keys));
        const Sight sight = sight_of(a, keys);
        const i64 queries = first_query(a, pair);
        const Lines key_lines = load_lines(own_keys(a, keys, a.k, a.width));
        Slab slab = {};
        for (Turn turn = first_turn(sight); turn.token >= sight.any.start; turn = turn_after(a, turn)) {
            const Rows query_rows = rows_of(a, queries, turn, a.q, a.width);
            const Rows incoming_rows = rows_of(a, queries, turn, g.incoming, a.value_width);
            __syncthreads();
            fetch(room.first, query_rows);
            fetch(room.second, incoming_rows, OF_VALUES ? column : 0);
            fetch_totals(room.totals, g, pair, turn);
            // The values are read anew each time, since registers that kept them too would spill.
            const Own values = own_keys(a, keys, a.v, a.value_width);
            const Lines value_lines = OF_VALUES ? Lines{} : load_lines(values);
            AWAIT_TILES();
            Scores slopes = OF_VALUES ? Scores{} : dots(values, value_lines, room.second, incoming_rows);
            Scores scores = dots(own_keys(a, keys, a.k, a.width), key_lines, room.first, query_rows);
            EACH_OF(quad, TILE / 8) EACH(i) slopes.quads[quad][i] -= room.totals.mean[column_of(quad, i)];
            cap(a, scores);
            uncap(a, slopes, scores);
            weigh_turn(scores, a, keys, sight, turn, room.totals);
            if (OF_VALUES) {
                gather(slab, rounded(scores), room.second);
            } else {
                EACH_OF(quad, TILE / 8) EACH(i) slopes.quads[quad][i] *= scores.quads[quad][i];
                fetch_slab(room.first, query_rows, column);
                gather(slab, rounded(slopes), room.first);
            }
        }
        const Own out = own_keys(a, keys, g.outs[OF_VALUES ? 2 : 1], width);
        EACH_OF(side, 2) store_line(slab, side, out, column, OF_VALUES ? 1.0f : a.scale);
    }
}

DEVICE void fused_keys(const AttentionGradients& g) { gather_queries<false>(g); }
DEVICE void fused_values(const AttentionGradients& g) { gather_queries<true>(g); }
