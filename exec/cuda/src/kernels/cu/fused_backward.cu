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
        // The means wait in shared memory, for want of registers.
        const Means found = means_of(g, room.queries);
        EACH_OF(side, 2) if (lane() % 4 == 0) room.means[own_line(side)] = found.of[side];
        const Lines kept = WIDTH == 64 ? load_lines(own_queries(room.queries, a.q, a.width)) : Lines{};
        Running running = start_running(a, room.queries, a.log_sum_exp);
        Slab slab = {};
        for (int first = sight.any.start; first < sight.any.end; first += TILE) {
            const Keys keys = keys_from(a, pair, first, least(first + TILE, sight.any.end));
            const Rows key_rows = rows_of(a, keys, a.k, a.width);
            const Rows value_rows = rows_of(a, keys, a.v, a.value_width);
            __syncthreads();
            fetch(room.first, key_rows);
            fetch(room.second, value_rows);
            // The result's gradients, and wide queries, are read anew each time, since registers that kept them would spill.
            const Own incoming = own_queries(room.queries, g.incoming, a.value_width);
            AWAIT_TILES();
            Scores slopes = dots(incoming, load_lines(incoming), room.second, value_rows);
            const Own queries = own_queries(room.queries, a.q, a.width);
            Scores scores = dots(queries, WIDTH == 64 ? kept : load_lines(queries), room.first, key_rows);
            EACH_OF(quad, TILE / 8) EACH(i) slopes.quads[quad][i] = excess(slopes.quads[quad][i], room.means[own_line(i / 2)]);
            cap(a, scores);
            uncap(a, slopes, scores);
            mask_keys(scores, room.queries, sight, keys.start, keys.end);
            weigh(scores, a.scale, running, slab);
            EACH_OF(quad, TILE / 8) EACH(i) slopes.quads[quad][i] *= scores.quads[quad][i];
            fetch_slab(room.first, key_rows, column);
            gather(slab, rounded(slopes), room.first);
        }
        __syncthreads();
        const Means means = {{room.means[own_line(0)], room.means[own_line(1)]}};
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
        constexpr bool KEEPS_KEYS = OF_VALUES || WIDTH == 64;
        const Lines kept = KEEPS_KEYS ? load_lines(own_keys(a, keys, a.k, a.width)) : Lines{};
        Slab slab = {};
        for (Turn turn = first_turn(sight); turn.token >= sight.any.start; turn = turn_after(a, turn)) {
            const Rows query_rows = rows_of(a, queries, turn, a.q, a.width);
            const Rows incoming_rows = rows_of(a, queries, turn, g.incoming, a.value_width);
            __syncthreads();
            fetch(room.first, query_rows);
            fetch(room.second, incoming_rows, OF_VALUES ? column : 0);
            fetch_totals(room.totals, g, pair, turn);
            AWAIT_TILES();
            // The values, and beside them wide keys, are read anew each time, since registers that kept them would spill.
            const Own values = own_keys(a, keys, a.v, a.value_width);
            Scores slopes = OF_VALUES ? Scores{} : dots(values, load_lines(values), room.second, incoming_rows);
            const Own own = own_keys(a, keys, a.k, a.width);
            Scores scores = dots(own, KEEPS_KEYS ? kept : load_lines(own), room.first, query_rows);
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
