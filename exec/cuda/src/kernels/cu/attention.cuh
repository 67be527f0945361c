// A tile of queries against a tile of keys, so that the score matrix is never stored.
//
// A block gathers SLAB columns of a result in registers. A wider head takes several blocks, which each find the scores.

static_assert(SLAB % TILE == 0, "a slab is whole tiles");

struct Room {
    Panels panels;
    // The left side of a product whose terms are a tile's keys, or its queries.
    Layer weights[TILE];
    Query queries[TILE];
};

struct Slab {
    Sums tiles[SLAB / TILE];
};

#define EACH_TILE(t) UNROLL for (int t = 0; t < SLAB / TILE; t++)

// Takes the queries from `first` on, and returns the keys that any of them sees.
DEVICE Span take_queries(Room& room, const Attention& a, i64 pair, i64 first) {
    __syncthreads();
    if (threadIdx.x < TILE) room.queries[threadIdx.x] = query_of(a, pair, first + threadIdx.x);
    __syncthreads();
    Span seen = {0, 0};
    _Pragma("unroll 4") for (int row = 0; row < TILE; row++) seen = covering(seen, room.queries[row].seen);
    return seen;
}

// The dot products of the tile's rows of `x`, which lies as the queries do, with some rows of the keys or values `y`.
DEVICE Sums dot_products(Room& room, const Attention& a, Data x, Data y, int width, Keys keys) {
    const int line = fetched_line(true), key = keys.start + line;
    const i64 left = room.queries[line].at * width, right = key_at(a, keys, line) * width;
    Sums sums = {};
    for (int first = 0; first < width; first += DEPTH) {
        const int term = first + fetched_term(true);
        deposit(room.panels.left, true, load4(x, left + term, 1, left >= 0 ? width - term : 0));
        deposit(room.panels.right, true, load4(y, right + term, 1, key < keys.end ? width - term : 0));
        multiply(sums, room.panels.left, room.panels.right);
    }
    return sums;
}

// Adds the room's weights times `count` rows of `x`, whose places `row_at` gives, from a column on.
template <class F> DEVICE void gather_rows(Slab& slab, Room& room, Data x, int width, int column, int count, F row_at) {
    for (int first = 0; first < count; first += DEPTH) {
        const int row = first + fetched_term(false);
        const i64 at = row_at(row) * width;
        EACH_TILE(t) {
            if (column + t * TILE >= width) continue;
            const int own = column + t * TILE + fetched_line(false);
            deposit(room.panels.right, false, load4(x, at + own, 1, row < count ? width - own : 0));
            multiply(slab.tiles[t], room.weights + first, room.panels.right);
        }
    }
}

// Adds, for each query, its weights times some rows of the keys or values `x`.
DEVICE void gather_keys(Slab& slab, Room& room, const Attention& a, Sums& weights, Data x, int width, Keys keys, int column) {
    EACH(j) room.weights[own_column() + j][own_row() / 4] = {{weights[0][j], weights[1][j], weights[2][j], weights[3][j]}};
    gather_rows(slab, room, x, width, column, keys.end - keys.start, [&](int row) { return key_at(a, keys, row); });
}

// Writes one of this thread's rows of a slab, unless `at` is negative.
DEVICE void store_row(Slab& slab, int i, Data out, i64 at, int width, int column, float factor) {
    EACH_TILE(t) {
        const int own = column + t * TILE + own_column();
        EACH(j) slab.tiles[t][i][j] *= factor;
        store4(out, at * width + own, 1, at >= 0 ? width - own : 0, slab.tiles[t][i]);
    }
}

// Folds over the 16 threads that share a row of the tile.
DEVICE float fold_row(Fold how, float value) {
    EACH(bit) value = fold(how, value, __shfl_xor_sync(0xffffffffu, value, 1 << bit));
    return value;
}

// Turns one query's dot products into weights, relative to its largest score so far, and counts them into this thread's
// part of their sum. Returns what all that was gathered before must be multiplied by.
DEVICE float weigh(const Attention& a, Quad& scores, Span seen, int first, float& top, float& sum) {
    float largest = top;
    EACH(j) {
        scores[j] = has(seen, first + own_column() + j) ? score_of(a, scores[j]) : -infinity();
        largest = larger(largest, scores[j]);
    }
    largest = fold_row(Fold::Max, largest);
    const float shrink = expf(top - level(largest));
    top = largest;
    sum *= shrink;
    EACH(j) sum += scores[j] = expf(scores[j] - level(top));
    return shrink;
}

// Takes a query's largest score, and this thread's part of its weights' sum, from their log-sum-exp.
DEVICE void take_totals(const char* log_sum_exp, i64 query, float& top, float& sum) {
    top = ((const float*)log_sum_exp)[query];
    sum = own_column() == 0 && top != -infinity() ? 1.0f : 0.0f;
}
