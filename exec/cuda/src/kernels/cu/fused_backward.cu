// Attention's gradients on tensor cores, in the passes of attention_backward.cu. The keys' gradient and the values' have a launch
// each, since a thread's registers hold only one of them.

DEVICE void fused_totals(const AttentionGradients& g) {
    __shared__ Room room;
    const Attention& a = g.attention;
    const i64 tiles = parts_of(a.rows, TILE);
    BLOCK_LOOP(block, a.pairs * tiles) {
        const i64 pair = g.first_pair + block % a.pairs;
        const i64 first_row = (tiles - 1 - block / a.pairs) * TILE;
        const Span seen = take_queries(room, a, pair, first_row);
        const Own queries = own_queries(room, a.q, a.width);
        const Lines lines = load_lines(queries);
        float top[2], sum[2];
        EACH_OF(side, 2) start_line(a, a.log_sum_exp, queries.at[side], top[side], sum[side]);
        for (int first = seen.start; first < seen.end && !a.log_sum_exp; first += TILE) {
            const Keys keys = keys_from(a, pair, first, least(first + TILE, seen.end));
            const auto line_at = [&](int row) { return key_at(a, keys, row); };
            __syncthreads();
            fetch(room.first, a.k, a.width, 0, keys.end - first, line_at);
            AWAIT_TILES();
            Scores scores = dots(queries, lines, room.first, a.k, keys.end - first, line_at);
            EACH_OF(side, 2) weigh(a, scores, side, room.queries[own_line(side)].seen, first, top[side], sum[side]);
        }
        EACH_OF(side, 2) {
            const i64 at = queries.at[side];
            float mean = 0.0f;
            for (int column = lane() % 4 * 4; at >= 0 && column < a.value_width; column += 16) {
                const Quad y = load4(a.out, at * a.value_width + column, 1, 4);
                const Quad dy = load4(g.incoming, at * a.value_width + column, 1, 4);
                EACH(j) mean += y[j] * dy[j];
            }
            const float share = share_of(fold_line(Fold::Sum, sum[side]));
            const Totals totals = {level(top[side]), share, fold_line(Fold::Sum, mean)};
            if (at >= 0 && lane() % 4 == 0) *totals_at(g, pair, first_row + own_line(side)) = totals;
        }
    }
}

// Reads the totals of the room's queries. They can be used once the next tiles have come.
DEVICE void take_totals(Room& room, const AttentionGradients& g, i64 pair, i64 first_row) {
    const i64 row = first_row + threadIdx.x;
    if (threadIdx.x < TILE) room.totals[threadIdx.x] = row < g.attention.rows ? *totals_at(g, pair, row) : Totals{};
}

// The gradient of a query's score for a key, or else the weight itself. `value_dot` is the weight's own gradient.
DEVICE float slope_of(const Attention& a, const Room& room, int query, int key, float dot, float value_dot, bool is_weight) {
    const Totals totals = room.totals[query];
    const float score = score_of(a, dot);
    const float weight = exponential(score - totals.top) * totals.share;
    const float slope = is_weight ? weight : weight * (value_dot - totals.mean) * through_cap(a, score);
    return has(room.queries[query].seen, key) ? slope : 0.0f;
}

// Gives a tile the slab from `column` on again, if `dots` has left it with another panel.
template <class F> DEVICE void fetch_slab(Tile& tile, Data x, int width, int column, int count, F line_at) {
    if (width <= WIDTH) return;
    __syncthreads();
    fetch(tile, x, width, column, count, line_at);
    AWAIT_TILES();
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
        const Span seen = take_queries(room, a, pair, first_row);
        take_totals(room, g, pair, first_row);
        const Lines query_lines = load_lines(own_queries(room, a.q, a.width));
        Slab slab = {};
        for (int first = seen.start; first < seen.end; first += TILE) {
            const Keys keys = keys_from(a, pair, first, least(first + TILE, seen.end));
            const int count = keys.end - first;
            const auto line_at = [&](int row) { return key_at(a, keys, row); };
            __syncthreads();
            fetch(room.first, a.k, a.width, 0, count, line_at);
            fetch(room.second, a.v, a.value_width, 0, count, line_at);
            AWAIT_TILES();
            // The result's gradients are read anew each time, since registers that kept them too would spill.
            const Own incoming = own_queries(room, g.incoming, a.value_width);
            const Scores value_dots = dots(incoming, load_lines(incoming), room.second, a.v, count, line_at);
            Scores slopes = dots(own_queries(room, a.q, a.width), query_lines, room.first, a.k, count, line_at);
            EACH_OF(quad, TILE / 8) EACH(i) {
                float& slope = slopes.quads[quad][i];
                slope = slope_of(a, room, own_line(i / 2), first + column_of(quad, i), slope, value_dots.quads[quad][i], false);
            }
            fetch_slab(room.first, a.k, a.width, column, count, line_at);
            gather(slab, slopes, room.first);
        }
        EACH_OF(side, 2) store_line(slab, side, own_queries(room, g.outs[0], a.width), column, a.scale);
    }
}

DEVICE Own own_keys(const Attention& a, Keys keys, Data tensor, int width) {
    Own own = {tensor, width};
    EACH_OF(side, 2) own.at[side] = keys.start + own_line(side) < keys.end ? key_at(a, keys, own_line(side)) : -1;
    return own;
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
        const Lines kept = OF_VALUES ? load_lines(own_keys(a, keys, a.k, a.width)) : Lines{};
        Slab slab = {};
        for (i64 first_row = 0; first_row < a.rows; first_row += TILE) {
            const Span seen = take_queries(room, a, pair, first_row);
            if (seen.start >= seen.end || seen.end <= keys.start || seen.start >= keys.end) continue;
            const int count = (int)least<i64>(TILE, a.rows - first_row);
            const auto line_at = [&](int row) { return room.queries[row].at; };
            fetch(room.first, a.q, a.width, 0, count, line_at);
            fetch(room.second, g.incoming, a.value_width, OF_VALUES ? column : 0, count, line_at);
            take_totals(room, g, pair, first_row);
            AWAIT_TILES();
            Scores value_dots = {};
            if (!OF_VALUES) {
                // The values, and here the keys too, are read anew each time, since registers that kept them would spill.
                const Own values = own_keys(a, keys, a.v, a.value_width);
                value_dots = dots(values, load_lines(values), room.second, g.incoming, count, line_at);
            }
            const Own own = own_keys(a, keys, a.k, a.width);
            Scores slopes = dots(own, OF_VALUES ? kept : load_lines(own), room.first, a.q, count, line_at);
            EACH_OF(quad, TILE / 8) EACH(i) {
                float& slope = slopes.quads[quad][i];
                slope = slope_of(a, room, column_of(quad, i), first + own_line(i / 2), slope, value_dots.quads[quad][i], OF_VALUES);
            }
            if (!OF_VALUES) fetch_slab(room.first, a.q, a.width, column, count, line_at);
            gather(slab, slopes, OF_VALUES ? room.second : room.first);
        }
        const Own out = own_keys(a, keys, g.outs[OF_VALUES ? 2 : 1], width);
        EACH_OF(side, 2) store_line(slab, side, out, column, OF_VALUES ? 1.0f : a.scale);
    }
}

DEVICE void fused_keys(const AttentionGradients& g) { gather_queries<false>(g); }
DEVICE void fused_values(const AttentionGradients& g) { gather_queries<true>(g); }
