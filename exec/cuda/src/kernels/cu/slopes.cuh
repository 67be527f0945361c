// What the backward passes on tensor cores share.
//
// The first pass owns queries. It runs the forward's softmax again as it gathers their gradients, and leaves each query's totals.
// The second owns keys, and takes its weights from those totals.

// The mean of a query's weights' gradients, which is its result times the result's gradient.
//
// The first pass rounds slopes before it knows their weights' sum, and those could overflow f16. So in that type it multiplies
// them by `shrink`, which is one over the sum of the gradient's magnitudes, and undoes that at the end.
struct Mean {
    float value, shrink;
};

// Those of this thread's two queries.
struct Means {
    Mean of[2];
};

// What a weight is multiplied by to give its score's slope, from its own gradient.
DEVICE float excess(float gradient, Mean mean) { return IS_BF16 ? gradient - mean.value : (gradient - mean.value) * mean.shrink; }

DEVICE float widened(u32 both, int element) {
    const u16 bits = (u16)(both >> 16 * element);
    return IS_BF16 ? from_bf16(bits) : from_f16(bits);
}

DEVICE Means means_of(const AttentionGradients& g, const Query* queries) {
    const Attention& a = g.attention;
    float products[2] = {}, magnitudes[2] = {};
    _Pragma("unroll 1") for (int column = 0; column < a.value_width; column += WIDTH) {
        const Lines y = load_lines(own_queries(queries, a.out, a.value_width), column);
        const Lines dy = load_lines(own_queries(queries, g.incoming, a.value_width), column);
        EACH_OF(step, WIDTH / 16) EACH(i) EACH_OF(element, 2) {
            const float gradient = widened(dy.steps[step].at[i], element);
            products[i % 2] += widened(y.steps[step].at[i], element) * gradient;
            magnitudes[i % 2] += fabsf(gradient);
        }
    }
    Means means;
    EACH_OF(side, 2) means.of[side] = {sum_of_line(products[side]), IS_BF16 ? 1.0f : share_of(sum_of_line(magnitudes[side]))};
    return means;
}

// Writes a slab of the queries' gradient, and with the first their totals. `top` is there the log-sum-exp.
DEVICE void store_queries(const AttentionGradients& g, const Query* queries, Totals* totals, const Running& running,
                          const Means& means, const Slab& slab, int column) {
    const Attention& a = g.attention;
    const Own out = own_queries(queries, g.outs[0], a.width);
    EACH_OF(side, 2) {
        float total = sum_of_line(running.sum[side]);
        if (out.at[side] < 0) continue;
        const float top = level(running.top[side]);
        // A hop of a ring has met only some of the keys.
        if (a.log_sum_exp) total = exp2f(LOG2_E * ((const float*)a.log_sum_exp)[out.at[side]] - top);
        const Mean mean = means.of[side];
        store_line(slab, side, out, column, a.scale * share_of(total) * (IS_BF16 ? 1.0f : share_of(mean.shrink)));
        if (column == 0 && lane() % 4 == 0) totals[own_line(side)] = {level(top / LOG2_E + logf(total)), 1.0f, mean.value};
    }
}

// The tokens that see a key. A token's position is its index here.
DEVICE Span seeing(const Attention& a, int key) {
    if (!a.causal) return {0, (int)a.tokens};
    const i64 position = global_index(a.key_indices, key);
    return {held_below(a.query_indices, a.tokens, position), held_below(a.query_indices, a.tokens, position + a.window)};
}

DEVICE Sight sight_of(const Attention& a, Keys keys) {
    const Span first = seeing(a, keys.start), last = seeing(a, keys.end - 1);
    return {{first.start, last.end}, {last.start, first.end}};
}

// The queries of one head of the group, for a tile of tokens from `token` on.
struct Turn {
    int token, head;
};

// The last tokens come first. All blocks then read the same queries at about the same time, and find them in the cache.
DEVICE Turn first_turn(const Sight& sight) {
    const int tiles = (int)parts_of(sight.any.end - sight.any.start, TILE);
    return {sight.any.start + (tiles - 1) * TILE, 0};
}

DEVICE Turn turn_after(const Attention& a, Turn turn) {
    return turn.head + 1 < (int)a.group.value ? Turn{turn.token, turn.head + 1} : Turn{turn.token - TILE, 0};
}

// The place among the heads of all tokens of a pair's first query.
DEVICE i64 first_query(const Attention& a, i64 pair) {
    const i64 kv_head = take(pair, a.kv_heads);
    return (pair * a.tokens * a.kv_heads.value + kv_head) * a.group.value;
}

// A turn's queries, or the gradients of their results.
DEVICE Rows rows_of(const Attention& a, i64 first, Turn turn, Data tensor, int width) {
    const i64 heads = a.kv_heads.value * a.group.value;
    const i64 at = first + turn.token * heads + turn.head;
    return {(const u16*)tensor.bytes + at * width, heads * width, width, (int)a.tokens - turn.token};
}

// The totals of a turn's queries.
struct alignas(16) TurnTotals {
    float log_sum_exp[TILE], mean[TILE];
};

static_assert(THREADS == 2 * TILE, "each thread fetches one of a turn's totals");

DEVICE void fetch_totals(TurnTotals& totals, const AttentionGradients& g, i64 pair, Turn turn) {
    const int line = threadIdx.x % TILE;
    const int token = turn.token + line;
    const Totals* from = totals_at(g, pair, token * g.attention.group.value + turn.head);
    const bool is_mean = threadIdx.x >= TILE;
    float* to = is_mean ? totals.mean : totals.log_sum_exp;
    begin_copy(to + line, is_mean ? &from->mean : &from->top, token < g.attention.tokens ? 4 : 0);
}

// Turns the own keys' dot products with a turn's queries into their weights.
DEVICE void weigh_turn(Scores& dots, const Attention& a, Keys keys, const Sight& sight, Turn turn, const TurnTotals& totals) {
    if (is_at_edge(sight, turn.token, NO_END)) {
        EACH_OF(side, 2) mask(dots, side, seeing(a, keys.start + own_line(side)), turn.token);
    }
    const float factor = LOG2_E * a.scale;
    EACH_OF(quad, TILE / 8) EACH(i) {
        float& weight = dots.quads[quad][i];
        weight = power_of_two(fmaf(weight, factor, -LOG2_E * totals.log_sum_exp[column_of(quad, i)]));
    }
}
