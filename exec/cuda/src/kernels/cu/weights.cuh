// Masks and the softmax of attention on tensor cores. Scores are in base 2 here, so that a weight is a power of two.

constexpr float LOG2_E = 1.44269504f;
constexpr int NO_END = 0x7fffffff;

// The lines of the other kind that any of a block's own lines meets, and those that all of them do.
struct Sight {
    Span any, all;
};

// Whether a tile of lines from `first` on needs a mask, if they stop at `end`.
DEVICE bool is_at_edge(const Sight& sight, int first, int end) {
    return first < sight.all.start || first + TILE > least(sight.all.end, end);
}

// Takes so many queries from the row `first` on. Every warp must be done with what the block did before.
template <int COUNT> DEVICE Sight take_queries(Query (&queries)[COUNT], const Attention& a, i64 pair, i64 first) {
    __syncthreads();
    if (threadIdx.x < COUNT) queries[threadIdx.x] = query_of(a, pair, first + threadIdx.x);
    __syncthreads();
    Span any = {NO_END, 0}, all = {0, NO_END};
    EACH_OF(part, COUNT / 32) {
        const Query& query = queries[32 * part + lane()];
        const Span seen = query.seen;
        if (seen.start < seen.end) any = {least(any.start, seen.start), most(any.end, seen.end)};
        if (query.at >= 0) all = {most(all.start, seen.start), least(all.end, seen.end)};
    }
    any = {__reduce_min_sync(0xffffffffu, any.start), __reduce_max_sync(0xffffffffu, any.end)};
    all = {__reduce_max_sync(0xffffffffu, all.start), __reduce_min_sync(0xffffffffu, all.end)};
    return {{least(any.start, any.end), any.end}, all};
}

// What is left to one of the attention's parts. Each has whole tiles.
DEVICE Sight part_of(const Sight& sight, const Attention& a, int part) {
    const int tiles = (sight.any.end - sight.any.start + TILE - 1) / TILE;
    const int length = (tiles + (int)a.parts - 1) / (int)a.parts * TILE;
    const int start = least(sight.any.start + part * length, sight.any.end);
    return {{start, start + least(length, sight.any.end - start)}, sight.all};
}

// Hides from one of this thread's lines all of a tile that it does not meet. The tile's lines count from `first`.
DEVICE void mask(Scores& dots, int side, Span met, int first) {
    const int own_first = first + column_of(0, 0);
    const Span own = {met.start - own_first, met.end - own_first};
    EACH_OF(quad, TILE / 8) EACH_OF(i, 2) {
        if (!has(own, 8 * quad + i)) dots.quads[quad][2 * side + i] = -infinity();
    }
}

DEVICE void mask_keys(Scores& dots, const Query* queries, const Sight& sight, int first, int end) {
    if (!is_at_edge(sight, first, end)) return;
    EACH_OF(side, 2) {
        const Span seen = queries[own_line(side)].seen;
        mask(dots, side, {seen.start, least(seen.end, end)}, first);
    }
}

// Folds over the 4 threads that share a line.
DEVICE float sum_of_line(float value) {
    EACH_OF(bit, 2) value += __shfl_xor_sync(0xffffffffu, value, 1 << bit);
    return value;
}

DEVICE float largest_of_line(float value) {
    EACH_OF(bit, 2) value = fmaxf(value, __shfl_xor_sync(0xffffffffu, value, 1 << bit));
    return value;
}

// For this thread's two queries: the largest score so far, and its part of the sum of the weights relative to that.
struct Running {
    float top[2], sum[2];
};

// Starts from a log-sum-exp if there is one. Otherwise the first part starts with any sink.
DEVICE Running start_running(const Attention& a, const Query* queries, const char* log_sum_exp, int part = 0) {
    Running running;
    EACH_OF(side, 2) {
        const i64 at = queries[own_line(side)].at;
        float top = -infinity(), sum = 0.0f;
        if (part == 0) take_sink(a, at, lane() % 4 == 0, top, sum);
        if (log_sum_exp && at >= 0) {
            top = ((const float*)log_sum_exp)[at];
            sum = lane() % 4 == 0 && top != -infinity() ? 1.0f : 0.0f;
        }
        running.top[side] = LOG2_E * top;
        running.sum[side] = sum;
    }
    return running;
}

// Turns dot products into weights relative to each query's largest score so far, and shrinks the slab to match. The scale must
// be positive.
DEVICE void weigh(Scores& dots, float scale, Running& running, Slab& slab) {
    const float factor = LOG2_E * scale;
    EACH_OF(side, 2) {
        float largest[2] = {-infinity(), -infinity()};
        EACH_OF(quad, TILE / 8) EACH_OF(i, 2) largest[i] = fmaxf(largest[i], dots.quads[quad][2 * side + i]);
        const float top = fmaxf(running.top[side], factor * largest_of_line(fmaxf(largest[0], largest[1])));
        const float shrink = power_of_two(running.top[side] - level(top));
        float sum = shrink * running.sum[side];
        EACH_OF(quad, TILE / 8) EACH_OF(i, 2) {
            float& weight = dots.quads[quad][2 * side + i];
            weight = power_of_two(fmaf(weight, factor, -level(top)));
            sum += weight;
        }
        running.top[side] = top;
        running.sum[side] = sum;
        EACH_OF(quad, WIDTH / 8) EACH_OF(i, 2) slab.quads[quad][2 * side + i] *= shrink;
    }
}

// The slab that the hop before has left, or zeros.
DEVICE Slab resume(const Attention& a, const Query* queries, int column) {
    Slab slab = {};
    if (!a.log_sum_exp_before) return slab;
    EACH_OF(side, 2) {
        const i64 at = queries[own_line(side)].at;
        EACH_OF(quad, WIDTH / 8) EACH_OF(i, 2) {
            const int own = column + column_of(quad, i);
            if (at >= 0 && own < a.value_width) slab.quads[quad][2 * side + i] = load(a.out_before, at * a.value_width + own);
        }
    }
    return slab;
}

// Writes a slab of the result, and with the first any log-sum-exp.
DEVICE void store_result(const Attention& a, const Query* queries, const Running& running, const Slab& slab, int column) {
    const Own out = own_queries(queries, a.out, a.value_width);
    EACH_OF(side, 2) {
        const float total = sum_of_line(running.sum[side]);
        store_line(slab, side, out, column, share_of(total));
        const bool writes_sum = a.log_sum_exp && out.at[side] >= 0 && column == 0 && lane() % 4 == 0;
        if (writes_sum) ((float*)a.log_sum_exp)[out.at[side]] = running.top[side] / LOG2_E + logf(total);
    }
}

// Leaves a slab of one part's result in the workspace.
DEVICE void store_part(const Attention& a, const Query* queries, const Running& running, const Slab& slab, int column, int part) {
    Own out = own_queries(queries, {a.partials, Type::F32}, a.value_width);
    EACH_OF(side, 2) {
        const float sum = sum_of_line(running.sum[side]);
        if (out.at[side] < 0) continue;
        out.at[side] = out.at[side] * a.parts + part;
        store_line(slab, side, out, column, 1.0f);
        if (column == 0 && lane() % 4 == 0) part_totals(a)[out.at[side]] = {running.top[side] / LOG2_E, sum};
    }
}
