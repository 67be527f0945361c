// The two products that all of attention is made of, on tensor cores.
//
// A block owns TILE lines, which are queries or keys, and each warp keeps 16 of them in registers. The lines of the other kind
// pass through shared memory, a tile at a time. `dots` multiplies the own lines with those, and `gather` adds those up by weights.
//
// Both hold WIDTH columns of a head. A narrower head is padded with zeros. A wider one takes its dot products a panel at a
// time, and has a block for each slab of its result.

#define EACH_OF(i, count) UNROLL for (int i = 0; i < (count); i++)

static_assert(THREADS / 32 * 16 == TILE, "each warp owns 16 lines");

// A row is cut into chunks of 16 bytes. Their order differs from row to row, so that 8 rows of a column lie in different banks.
struct alignas(16) Tile {
    u16 elements[TILE * WIDTH];
    DEVICE u16* chunk(int row, int index) { return elements + row * WIDTH + (index ^ row % 8) * 8; }
};

// A tensor, and the places among its heads of this thread's two lines. A place is negative past the last line.
struct Own {
    Data tensor;
    int width;
    i64 at[2];
};

// The first panel of a warp's lines.
struct Lines {
    Fragment steps[WIDTH / 16];
};

// For each of this thread's two lines: two of each 8 lines of a tile, or of each 8 columns of a slab.
struct Scores {
    Quad quads[TILE / 8];
};

struct Slab {
    Quad quads[WIDTH / 8];
};

DEVICE int lane() { return threadIdx.x % 32; }
// The line of the block that holds the elements `2 * side` and `2 * side + 1` of a quad.
DEVICE int own_line(int side) { return threadIdx.x / 32 * 16 + lane() / 4 + 8 * side; }
// The column of an element of a quad.
DEVICE int column_of(int quad, int element) { return 8 * quad + lane() % 4 * 2 + element % 2; }

// Folds over the 4 threads that share a line.
DEVICE float fold_line(Fold how, float value) {
    EACH_OF(bit, 2) value = fold(how, value, __shfl_xor_sync(0xffffffffu, value, 1 << bit));
    return value;
}

DEVICE Fragment load_step(const Own& own, int column) {
    Fragment step;
    EACH(i) {
        const int first = column + column_of(i / 2, 0);
        const bool is_inside = own.at[i % 2] >= 0 && first < own.width;
        step.at[i] = is_inside ? *(const u32*)((const u16*)own.tensor.bytes + own.at[i % 2] * own.width + first) : 0;
    }
    return step;
}

DEVICE Lines load_lines(const Own& own) {
    Lines lines;
    EACH_OF(step, WIDTH / 16) lines.steps[step] = load_step(own, 16 * step);
    return lines;
}

// Starts to fetch `count` lines of `x`, whose places `line_at` gives, from a column on.
template <class F> DEVICE void fetch(Tile& tile, Data x, int width, int column, int count, F line_at) {
    constexpr int CHUNKS = WIDTH / 8;
    const int index = threadIdx.x % CHUNKS;
    const int first = column + 8 * index;
    _Pragma("unroll 2") for (int row = threadIdx.x / CHUNKS; row < TILE; row += THREADS / CHUNKS) {
        const bool is_inside = row < count && first < width;
        const i64 offset = is_inside ? line_at(row) * width + first : 0;
        begin_copy(tile.chunk(row, index), (const u16*)x.bytes + offset, is_inside ? 16 : 0);
    }
}

// All that was fetched has come, and every warp is done with what it read before.
#define AWAIT_TILES() (end_copies(), __syncthreads())

DEVICE void add_step(Scores& scores, const Fragment& own, Tile& tile, int step) {
    EACH_OF(pair, TILE / 16) {
        const Fragment others = load_matrices(tile.chunk(16 * pair + lane() % 8 + lane() / 16 * 8, 2 * step + lane() / 8 % 2));
        multiply_add(scores.quads[2 * pair], own, others.at[0], others.at[1]);
        multiply_add(scores.quads[2 * pair + 1], own, others.at[2], others.at[3]);
    }
}

// The dot products of the own lines with `count` lines of `x`. The tile has the first panel of those, and is left with the last.
template <class F> DEVICE Scores dots(const Own& own, const Lines& lines, Tile& tile, Data x, int count, F line_at) {
    Scores scores = {};
    EACH_OF(step, WIDTH / 16) add_step(scores, lines.steps[step], tile, step);
    _Pragma("unroll 1") for (int panel = WIDTH; panel < own.width; panel += WIDTH) {
        __syncthreads();
        fetch(tile, x, own.width, panel, count, line_at);
        AWAIT_TILES();
        _Pragma("unroll 1") for (int step = 0; step < WIDTH / 16; step++) {
            add_step(scores, load_step(own, panel + 16 * step), tile, step);
        }
    }
    return scores;
}

// Adds the tile's lines by these weights, which are rounded to 16 bits. Two quads of a result lie as a left side does.
DEVICE void gather(Slab& slab, const Scores& weights, Tile& tile) {
    EACH_OF(step, TILE / 16) {
        Fragment left;
        EACH(i) {
            const Quad& quad = weights.quads[2 * step + i / 2];
            left.at[i] = pack(quad[i % 2 * 2], quad[i % 2 * 2 + 1]);
        }
        EACH_OF(pair, WIDTH / 16) {
            const Fragment others = load_transposed(tile.chunk(16 * step + lane() % 16, 2 * pair + lane() / 16));
            multiply_add(slab.quads[2 * pair], left, others.at[0], others.at[1]);
            multiply_add(slab.quads[2 * pair + 1], left, others.at[2], others.at[3]);
        }
    }
}

// Writes one of this thread's two lines of a slab that begins at `column`. The tensor has the 16-bit type, or f32.
DEVICE void store_line(const Slab& slab, int side, const Own& out, int column, float factor) {
    EACH_OF(quad, WIDTH / 8) {
        const int first = column + column_of(quad, 0);
        if (out.at[side] < 0 || first >= out.width) continue;
        const i64 at = out.at[side] * out.width + first;
        const float low = factor * slab.quads[quad][2 * side];
        const float high = factor * slab.quads[quad][2 * side + 1];
        if (out.tensor.type == Type::F32) {
            ((float*)out.tensor.bytes)[at] = low;
            ((float*)out.tensor.bytes)[at + 1] = high;
        } else {
            *(u32*)((u16*)out.tensor.bytes + at) = pack(low, high);
        }
    }
}

// What a block keeps in shared memory. `first` has keys or queries, and `second` values or the result's gradients.
struct Room {
    Tile first, second;
    Query queries[TILE];
    Totals totals[TILE];
};

// Takes the queries from `first` on, and returns the keys that any of them sees.
DEVICE Span take_queries(Room& room, const Attention& a, i64 pair, i64 first) {
    __syncthreads();
    if (threadIdx.x < TILE) room.queries[threadIdx.x] = query_of(a, pair, first + threadIdx.x);
    __syncthreads();
    Span seen = covering(room.queries[lane()].seen, room.queries[32 + lane()].seen);
    EACH_OF(bit, 5) {
        const int start = __shfl_xor_sync(0xffffffffu, seen.start, 1 << bit);
        const int end = __shfl_xor_sync(0xffffffffu, seen.end, 1 << bit);
        seen = covering(seen, {start, end});
    }
    return seen;
}

DEVICE Own own_queries(const Room& room, Data tensor, int width) {
    return {tensor, width, {room.queries[own_line(0)].at, room.queries[own_line(1)].at}};
}

DEVICE float exponential(float x) { return exp2f(1.44269504f * x); }

// Turns one query's dot products into weights, relative to its largest score so far, and counts them into this thread's
// part of their sum. Returns what all that was gathered before must be multiplied by.
DEVICE float weigh(const Attention& a, Scores& scores, int side, Span seen, int first, float& top, float& sum) {
    if (a.cap > 0.0f) {
        EACH_OF(quad, TILE / 8) EACH_OF(i, 2) scores.quads[quad][2 * side + i] = score_of(a, scores.quads[quad][2 * side + i]);
    }
    const float scale = a.cap > 0.0f ? 1.0f : a.scale;
    float largest = top;
    EACH_OF(quad, TILE / 8) EACH_OF(i, 2) {
        float& score = scores.quads[quad][2 * side + i];
        score = has(seen, first + column_of(quad, i)) ? scale * score : -infinity();
        largest = fmaxf(largest, score);
    }
    largest = fold_line(Fold::Max, largest);
    const float shrink = exponential(top - level(largest));
    top = largest;
    sum *= shrink;
    EACH_OF(quad, TILE / 8) EACH_OF(i, 2) {
        float& score = scores.quads[quad][2 * side + i];
        score = exponential(score - level(top));
        sum += score;
    }
    return shrink;
}

// Starts a query's largest score and this thread's part of its weights' sum: from a log-sum-exp, or else with any sink.
DEVICE void start_line(const Attention& a, const char* log_sum_exp, i64 at, float& top, float& sum) {
    top = -infinity();
    sum = 0.0f;
    take_sink(a, at, lane() % 4 == 0, top, sum);
    if (!log_sum_exp || at < 0) return;
    top = ((const float*)log_sum_exp)[at];
    sum = lane() % 4 == 0 && top != -infinity() ? 1.0f : 0.0f;
}
