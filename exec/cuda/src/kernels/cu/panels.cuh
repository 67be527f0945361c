// The two products that all of attention is made of, a warp at a time: `dots` multiplies the own lines with a tile's, and
// `gather` adds a tile's up by weights.
//
// A head that is wider than WIDTH takes its dot products a panel at a time, and has a block for each slab of its result.

// `first` has keys or queries, and `second` values or the result's gradients.
struct Room {
    Tile first, second;
    Query queries[TILE];
    Mean means[TILE];
    TurnTotals totals;
};

// All that was fetched has come, and every warp is done with what it read before.
#define AWAIT_TILES() (end_copies(), __syncthreads())

DEVICE void add_step(Scores& scores, const Fragment& own, Tile& tile, int step) {
    EACH_OF(pair, TILE / 16) {
        const Fragment others = load_matrices(tile.chunk(16 * pair + lane() % 8 + lane() / 16 * 8, 2 * step + lane() / 8 % 2));
        multiply_add(scores.quads[2 * pair], own, others.at[0], others.at[1]);
        multiply_add(scores.quads[2 * pair + 1], own, others.at[2], others.at[3]);
    }
}

// The tile has the first panel of the rows, and is left with the last.
DEVICE Scores dots(const Own& own, const Lines& lines, Tile& tile, const Rows& rows) {
    Scores scores = {};
    EACH_OF(step, WIDTH / 16) add_step(scores, lines.steps[step], tile, step);
    _Pragma("unroll 1") for (int panel = WIDTH; panel < own.width; panel += WIDTH) {
        __syncthreads();
        fetch(tile, rows, panel);
        AWAIT_TILES();
        _Pragma("unroll 1") for (int step = 0; step < WIDTH / 16; step++) {
            add_step(scores, load_step(own, panel + 16 * step), tile, step);
        }
    }
    return scores;
}

DEVICE void gather(Slab& slab, const Weights& weights, Tile& tile) {
    EACH_OF(step, TILE / 16) EACH_OF(pair, WIDTH / 16) {
        const Fragment others = load_transposed(tile.chunk(16 * step + lane() % 16, 2 * pair + lane() / 16));
        multiply_add(slab.quads[2 * pair], weights.steps[step], others.at[0], others.at[1]);
        multiply_add(slab.quads[2 * pair + 1], weights.steps[step], others.at[2], others.at[3]);
    }
}

// Bends dot products so that their scores stay within any cap.
DEVICE void cap(const Attention& a, Scores& dots) {
    if (a.cap <= 0.0f) return;
    EACH_OF(quad, TILE / 8) EACH(i) dots.quads[quad][i] = score_of(a, dots.quads[quad][i]) * (1.0f / a.scale);
}
