// Kernels that read or write rows by an index. A rank answers for the rows that it holds.

DEVICE void gather(const Gather& a) {
    THREAD_LOOP(item, a.items) {
        i64 outer = item;
        const i64 column = take(outer, a.row), at = take(outer, a.count), local = locate(a.indices, at);
        const i64 source = local < 0 ? -1 : ((a.paired ? at : outer) * a.indices.held + local) * a.row.value + column;
        if (a.from.type == a.to.type) move_unit(a.to.bytes, item, a.from.bytes, source, a.unit);
        else store(a.to, item, source < 0 ? 0.0f : load(a.from, source));
    }
}

DEVICE void gather_nd(const GatherNd& a) {
    THREAD_LOOP(item, a.items) {
        i64 at = item;
        const i64 column = take(at, a.row);
        i64 row = at;
        take(row, a.in_batch);
        Indices indices = a.indices;
        for (int coordinate = 0; coordinate < a.depth && row >= 0; coordinate++) {
            indices.whole = indices.held = a.lengths[coordinate];
            const i64 index = locate(indices, at * a.depth + coordinate);
            row = index < 0 ? -1 : row * indices.whole + index;
        }
        move_unit(a.to, item, a.from, row < 0 ? -1 : row * a.row.value + column, a.unit);
    }
}

// Whether any thread of the block says so.
DEVICE bool anyone(bool says) {
    __shared__ int said;
    if (threadIdx.x == 0) said = 0;
    __syncthreads();
    if (says) atomicExch(&said, 1);
    __syncthreads();
    const bool any = said != 0;
    __syncthreads();
    return any;
}

// Whether an index from `first` to `end` equals the one at `own`.
DEVICE bool is_repeated(Data indices, i64 own, i64 first, i64 end) {
    const i64 index = load_integer(indices, own);
    bool found = false;
    for (i64 other = first + threadIdx.x; other < end; other += THREADS) found |= load_integer(indices, other) == index;
    return first < end && anyone(found);
}

// A block to a token. No two that are written share a slot, since they are at most a window of consecutive positions.
DEVICE void write_ring(const WriteRing& a) {
    const int* positions = (const int*)a.positions;
    BLOCK_LOOP(token, a.sequences * a.tokens) {
        const i64 sequence = token / a.tokens, own = token % a.tokens, last = locate(a.last, sequence);
        const i64 position = most(positions[token - own], 0) + own;
        if (positions[token] != position) report(a.last.alarm, Cause::OutOfTurn, positions[token], position);
        if (own > last || own <= last - a.window) continue;
        const i64 target = (sequence * a.window + position % a.window) * a.row;
        for (i64 column = threadIdx.x; column < a.row; column += THREADS) {
            move_unit(a.to, target + column, a.from, token * a.row + column, a.unit);
        }
    }
}

// A block to a token. Of a sequence's tokens with one position, the last is written.
DEVICE void write_rows(const WriteRows& a) {
    BLOCK_LOOP(token, a.sequences * a.tokens) {
        const i64 sequence = token / a.tokens, local = locate(a.indices, token);
        if (local < 0 || is_repeated(a.indices.data, token, token + 1, (sequence + 1) * a.tokens)) continue;
        for (i64 column = threadIdx.x; column < a.row; column += THREADS) {
            const i64 target = (sequence * a.indices.held + local) * a.row + column;
            move_unit(a.to, target, a.from, token * a.row + column, a.unit);
        }
    }
}

DEVICE void write_rows_twice(const RowWrites& both) { write_rows(both.each[blockIdx.y]); }

// The first token with an id adds up the rows of all that have it, in their order. So no two blocks write one element,
// and the sum needs no atomics. Rows that no token has are left as they are.
DEVICE void add_rows(const AddRows& a) {
    __shared__ bool matches[THREADS];
    const i64 slabs = parts_of(a.row, 4 * THREADS);
    BLOCK_LOOP(block, a.tokens * slabs) {
        const i64 token = block / slabs, column = (block % slabs * THREADS + threadIdx.x) * 4;
        const i64 local = locate(a.indices, token), id = load_integer(a.indices.data, token);
        if (local < 0 || id == a.padding_row || is_repeated(a.indices.data, token, 0, token)) continue;
        Quad sum = load4(a.from, token * a.row + column, 1, a.row - column);
        const bool has_more = is_repeated(a.indices.data, token, token + 1, a.tokens);
        for (i64 first = token + 1; has_more && first < a.tokens; first += THREADS) {
            const bool match = first + threadIdx.x < a.tokens && load_integer(a.indices.data, first + threadIdx.x) == id;
            matches[threadIdx.x] = match;
            if (!anyone(match)) continue;
            for (int other = 0; other < THREADS; other++) {
                if (!matches[other]) continue;
                const Quad term = load4(a.from, (first + other) * a.row + column, 1, a.row - column);
                EACH(i) sum[i] += term[i];
            }
            __syncthreads();
        }
        store4(a.to, local * a.row + column, 1, a.row - column, sum);
    }
}
