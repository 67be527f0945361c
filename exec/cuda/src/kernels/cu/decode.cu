// Attention for a few queries, where reading the cache sets the pace.
//
// A block takes four rows of a pair, and one part of the keys that they see. Unless that is the only part, it leaves
// what it gathered in the workspace, then its largest score and its sum, and a second kernel merges the parts.

static_assert(DECODED_WIDTH == THREADS, "each thread fetches one quad of the four queries");

DEVICE float* part_at(const Decode& d, i64 row, i64 part) {
    return (float*)d.partials + (row * d.parts + part) * (d.attention.width + 2);
}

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
    BLOCK_LOOP(block, a.pairs * bands * d.parts) {
        const i64 first_row = block % bands * 4, part = block / bands % d.parts, pair = block / bands / d.parts;
        if (own < 4) rows[own] = query_of(a, pair, first_row + own);
        __syncthreads();
        const i64 query = rows[4 * own / DECODED_WIDTH].at * a.width, within = 4 * own % DECODED_WIDTH;
        queries[own] = load4(a.q, query + within, 1, query >= 0 ? a.width - within : 0);
        Span seen = {0, 0};
        EACH(i) seen = covering(seen, rows[i].seen);
        const int length = (int)parts_of(most(seen.end - seen.start, 0), d.parts);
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
            if (d.parts == 1) {
                EACH(j) all[j] *= share_of(total);
                store4(a.out, rows[i].at * a.width + column, 1, a.width - column, all);
                continue;
            }
            float* out = part_at(d, pair * a.rows + first_row + i, part);
            EACH(j) if (column + j < a.width) out[column + j] = all[j];
            if (own == 0) out[a.width] = top[i], out[a.width + 1] = total;
        }
        __syncthreads();
    }
}

// A block to a query, and a thread to a column.
DEVICE void decode_merge(const Decode& d) {
    const Attention& a = d.attention;
    if ((int)threadIdx.x >= a.width) return;
    BLOCK_LOOP(row, a.pairs * a.rows) {
        float top = -infinity(), sum = 0.0f, all = 0.0f;
        for (int part = 0; part < d.parts; part++) top = larger(top, part_at(d, row, part)[a.width]);
        for (int part = 0; part < d.parts; part++) {
            const float* own = part_at(d, row, part);
            const float shrink = expf(own[a.width] - level(top));
            sum += shrink * own[a.width + 1];
            all += shrink * own[threadIdx.x];
        }
        store(a.out, query_of(a, row / a.rows, row % a.rows).at * a.width + threadIdx.x, all * share_of(sum));
    }
}
