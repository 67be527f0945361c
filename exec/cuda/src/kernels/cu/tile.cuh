// A block's TILE x TILE part of a matrix product, in f32. Each thread has four rows of four columns of it.
//
// Both sides pass through shared memory, DEPTH terms of the sums at a time, and each thread fetches one quad of each. A
// side that is `deep` has those terms next to each other in memory. Any other has its lines so, which are the tile's
// rows for the left side and its columns for the right.

constexpr int DEPTH = 16;
static_assert(TILE * TILE == 16 * THREADS && TILE * DEPTH == 4 * THREADS, "a thread has 16 sums, and fetches a quad");

// One term of every line. The quad to spare spreads a deep side's writes over the banks.
typedef Quad Layer[TILE / 4 + 1];

struct Panels {
    Layer left[DEPTH], right[DEPTH];
};

struct Sums {
    Quad at[4];
    DEVICE Quad& operator[](int i) { return at[i]; }
};

// The first of this thread's rows, and of its columns. The 16 threads of a row are neighbours in one warp.
DEVICE int own_row() { return threadIdx.x / 16 * 4; }
DEVICE int own_column() { return threadIdx.x % 16 * 4; }

// Where the quad that this thread fetches starts.
DEVICE int fetched_line(bool deep) { return deep ? threadIdx.x / 4 : threadIdx.x % 16 * 4; }
DEVICE int fetched_term(bool deep) { return deep ? threadIdx.x % 4 * 4 : threadIdx.x / 16; }

DEVICE void deposit(Layer* panel, bool deep, Quad quad) {
    const int line = fetched_line(deep), term = fetched_term(deep);
    if (deep) {
        EACH(i) panel[term + i][line / 4][line % 4] = quad[i];
    } else {
        panel[term][line / 4] = quad;
    }
}

// Adds DEPTH terms, once every thread has deposited its part. The panels are free again afterwards.
DEVICE void multiply(Sums& sums, const Layer* left, const Layer* right) {
    __syncthreads();
    UNROLL for (int term = 0; term < DEPTH; term++) {
        const Quad x = left[term][own_row() / 4], y = right[term][own_column() / 4];
        EACH(i) EACH(j) sums[i][j] += x[i] * y[j];
    }
    __syncthreads();
}
