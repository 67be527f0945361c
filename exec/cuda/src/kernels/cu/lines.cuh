// How attention's operands lie in registers and in shared memory, for tensor cores.
//
// A block owns TILE lines, which are queries or keys, and each warp has 16 of them. The lines of the other kind pass through
// shared memory, a tile at a time. Both hold WIDTH columns of a head, and a narrower head is padded with zeros.

#define EACH_OF(i, count) UNROLL for (int i = 0; i < (count); i++)

static_assert(THREADS / 32 * 16 == TILE, "each warp owns 16 lines");

// Strips of 64 columns, whose rows are cut into chunks of 16 bytes. The chunks' order differs from row to row, so that 8 rows of
// a column lie in different banks. It is what the PTX manual calls the 128-byte swizzle.
struct alignas(1024) Tile {
    u16 strips[WIDTH / 64][TILE][64];
    DEVICE u16* chunk(int row, int index) { return &strips[index / 8][row][(index % 8 ^ row % 8) * 8]; }
};

// A tensor, and the places among its heads of this thread's two lines. A place is negative past the last line.
struct Own {
    Data tensor;
    int width;
    i64 at[2];
};

// WIDTH columns of a warp's lines, as the left sides of products.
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

// Scores that are rounded to 16 bits, as the left sides of products.
struct Weights {
    Fragment steps[TILE / 16];
};

DEVICE int lane() { return threadIdx.x % 32; }
// The line of the block that holds the elements `2 * side` and `2 * side + 1` of a quad.
DEVICE int own_line(int side) { return threadIdx.x / 32 * 16 + lane() / 4 + 8 * side; }
// The column of an element of a quad.
DEVICE int column_of(int quad, int element) { return 8 * quad + lane() % 4 * 2 + element % 2; }

DEVICE Own own_queries(const Query* queries, Data tensor, int width) {
    return {tensor, width, {queries[own_line(0)].at, queries[own_line(1)].at}};
}

DEVICE Own own_keys(const Attention& a, Keys keys, Data tensor, int width) {
    Own own = {tensor, width};
    EACH_OF(side, 2) own.at[side] = keys.start + own_line(side) < keys.end ? key_at(a, keys, own_line(side)) : -1;
    return own;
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

DEVICE Lines load_lines(const Own& own, int column = 0) {
    Lines lines;
    EACH_OF(step, WIDTH / 16) lines.steps[step] = load_step(own, column + 16 * step);
    return lines;
}

// Two quads of a result lie as a left side does.
DEVICE Weights rounded(const Scores& scores) {
    Weights weights;
    EACH_OF(step, TILE / 16) EACH(i) {
        const Quad& quad = scores.quads[2 * step + i / 2];
        weights.steps[step].at[i] = pack(quad[i % 2 * 2], quad[i % 2 * 2 + 1]);
    }
    return weights;
}

// So many lines of a tensor that lie evenly spaced. The stride is in elements.
struct Rows {
    const u16* first;
    i64 stride;
    int width, count;
};

// Some keys, or their values.
DEVICE Rows rows_of(const Attention& a, Keys keys, Data tensor, int width) {
    return {(const u16*)tensor.bytes + keys.at * width, a.kv_heads.value * width, width, keys.end - keys.start};
}

// The chunks of a tile's row, and the rows that a block fetches at once.
constexpr int CHUNKS = WIDTH / 8;
constexpr int FETCHED_ROWS = THREADS / CHUNKS;

// Starts to fill a tile with the first of these rows, from a column on.
DEVICE void fetch(Tile& tile, const Rows& rows, int column = 0) {
    const int row = threadIdx.x / CHUNKS;
    const int index = threadIdx.x % CHUNKS;
    const int rows_left = column + 8 * index < rows.width ? rows.count - row : 0;
    const u16* from = rows.first + row * rows.stride + column + 8 * index;
    u16* to = tile.chunk(row, index);
    EACH_OF(pass, TILE / FETCHED_ROWS) {
        begin_copy(to + pass * FETCHED_ROWS * 64, from, pass * FETCHED_ROWS < rows_left ? 16 : 0);
        from += FETCHED_ROWS * rows.stride;
    }
}

// Writes one of this thread's two lines of a slab that begins at `column`. The tensor has the 16-bit type, or f32.
DEVICE void store_line(const Slab& slab, int side, const Own& out, int column, float factor) {
    if (out.at[side] < 0 || !out.tensor.bytes) return;
    EACH_OF(quad, WIDTH / 8) {
        const int first = column + column_of(quad, 0);
        if (first >= out.width) continue;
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
