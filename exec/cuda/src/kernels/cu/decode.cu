// Plain attention for a few queries, where reading the cache sets the pace. A block takes four rows of a pair, and one part of
// the keys that they see.

static_assert(DECODED_WIDTH == THREADS, "each thread fetches one quad of the four queries");

// Writes the four queries' dot products with each of some keys. Four threads share a key.
DEVICE void score(Quad* scores, const Quad* queries, const Attention& a, Keys keys) {
    const int count = keys.end - keys.start;
    for (int key = threadIdx.x / 4; key - (int)threadIdx.x / 4 < count; key += THREADS / 4) {
        const i64 at = key_at(a, keys, key) * a.width;
        Quad dots = {};
        for (int column = threadIdx.x % 4 * 4; key < count && column < a.width; column += 16) {
            const Quad k = load4(key_tensor(a, keys), at + column, 1, a.width - column);
            EACH(i) {
                const Quad q = queries[(i * DECODED_WIDTH + column) / 4];
                EACH(j) dots[i] += q[j] * k[j];
            }
        }
        EACH(i) {
            dots[i] += __shfl_xor_sync(0xffffffffu, dots[i], 1);
            dots[i] += __shfl_xor_sync(0xffffffffu, dots[i], 2);
        }
        if (threadIdx.x % 4 == 0) scores[key] = dots;
    }
}

DEVICE void decode(const Decode& d) {
    __shared__ Quad queries[THREADS], shared[THREADS];
    __shared__ Query rows[4];
    const Attention& a = d.attention;
    const Teams everyone = {1, THREADS, 1};
    const i64 bands = parts_of(a.rows, 4);
    // In gathering values, `lanes` threads share a key, and so several strands of keys run side by side.
    const int own = threadIdx.x, column = own % d.lanes * 4, strands = THREADS / d.lanes;
    BLOCK_LOOP(block, a.pairs * bands * a.parts) {
        const i64 first_row = block % bands * 4, part = block / bands % a.parts, pair = block / bands / a.parts;
        if (own < 4) rows[own] = query_of(a, pair, first_row + own);
        __syncthreads();
        const i64 query = rows[4 * own / DECODED_WIDTH].at * a.width, within = 4 * own % DECODED_WIDTH;
        queries[own] = load4(a.q, query + within, 1, query >= 0 ? a.width - within : 0);
        Span seen = {0, 0};
        EACH(i) seen = covering(seen, rows[i].seen);
        const int length = (int)parts_of(most(seen.end - seen.start, 0), a.parts);
        const int start = seen.start + (int)part * length, end = least(start + length, seen.end);
        Quad top, sum = {}, gathered[4] = {};
        EACH(i) top[i] = -infinity();
        EACH(i) if (part == 0) take_sink(a, rows[i].at, own == 0, top[i], sum[i]);
        for (int first = start; first < end;) {
            const Keys keys = keys_from(a, pair, first, least(first + THREADS, end));
            const int count = keys.end - first;
            __syncthreads();
            score(shared, queries, a, keys);
            __syncthreads();
            Quad weights = {};
            if (own < count) weights = shared[own];
            EACH(i) {
                const float scaled = own < count && has(rows[i].seen, first + own) ? score_of(a, weights[i]) : -infinity();
                const float largest = larger(top[i], fold_team(everyone, Fold::Max, scaled));
                const float shrink = expf(top[i] - level(largest));
                top[i] = largest;
                weights[i] = expf(scaled - level(largest));
                sum[i] = sum[i] * shrink + weights[i];
                EACH(j) gathered[i][j] *= shrink;
            }
            shared[own] = weights;
            __syncthreads();
            for (int key = own / d.lanes; key < count; key += strands) {
                const Quad v = load4(value_tensor(a, keys), key_at(a, keys, key) * a.width + column, 1, a.width - column);
                weights = shared[key];
                EACH(i) EACH(j) gathered[i][j] += weights[i] * v[j];
            }
            first = keys.end;
        }
        EACH(i) {
            if (first_row + i >= a.rows) continue;
            // The threads meet in here, so all are done with `shared`.
            const float total = fold_team(everyone, Fold::Sum, sum[i]);
            shared[own] = gathered[i];
            __syncthreads();
            if (own >= d.lanes) continue;
            Quad all = {};
            for (int strand = 0; strand < strands; strand++) EACH(j) all[j] += shared[strand * d.lanes + own][j];
            if (a.parts == 1) {
                EACH(j) all[j] *= share_of(total);
                store4(a.out, rows[i].at * a.width + column, 1, a.width - column, all);
                continue;
            }
            const i64 place = rows[i].at * a.parts + part;
            EACH(j) if (column + j < a.width) gathered_parts(a)[place * a.width + column + j] = all[j];
            if (own == 0) part_totals(a)[place] = {top[i], total};
        }
        __syncthreads();
    }
}

// A block to a query. It takes a thread to each part, and then to each column.
DEVICE void merge_parts(const Attention& a) {
    __shared__ float shares[THREADS];
    const Teams everyone = {1, THREADS, 1};
    BLOCK_LOOP(query, a.pairs * a.rows) {
        const Part part = threadIdx.x < a.parts ? part_totals(a)[query * a.parts + threadIdx.x] : Part{-infinity(), 0.0f};
        const float shrink = expf(part.top - level(fold_team(everyone, Fold::Max, part.top)));
        shares[threadIdx.x] = shrink * share_of(fold_team(everyone, Fold::Sum, shrink * part.sum));
        __syncthreads();
        for (int column = threadIdx.x; column < a.value_width; column += THREADS) {
            const float* gathered = gathered_parts(a) + query * a.parts * a.value_width + column;
            float all = 0.0f;
            _Pragma("unroll 16") for (int other = 0; other < a.parts; other++) all += shares[other] * gathered[other * a.value_width];
            store(a.out, query * a.value_width + column, all);
        }
    }
}
