// Copies between strided tensors. A walk's first tensor is the target, and its second the source.

DEVICE void copy(const Strided& a) {
    THREAD_LOOP(item, a.walk.items) {
        const Place<2> p = place<2>(a.walk, item);
        move_unit(a.to, p.at[0], a.from, p.at[1], a.unit);
    }
}

DEVICE void zero(const Zero& a) {
    THREAD_LOOP(item, a.units) move_unit(a.to, item, a.to, -1, a.unit);
}

// A square at a time through shared memory, so that reads and writes both run along neighbouring elements.
DEVICE void transpose(const Transpose& a) {
    __shared__ u64 square[SQUARE][SQUARE + 1];
    const i64 down = parts_of(a.rows, SQUARE), across = parts_of(a.columns, SQUARE);
    const int lane = threadIdx.x % SQUARE;
    BLOCK_LOOP(block, a.others.items * down * across) {
        const i64 column = block % across * SQUARE, row = block / across % down * SQUARE;
        const Place<2> p = place<2>(a.others, block / across / down);
        for (int i = threadIdx.x / SQUARE; i < SQUARE; i += THREADS / SQUARE) {
            if (row + lane >= a.rows || column + i >= a.columns) continue;
            square[i][lane] = load_bits(a.from, p.at[1] + (column + i) * a.from_stride + row + lane, a.unit);
        }
        __syncthreads();
        for (int i = threadIdx.x / SQUARE; i < SQUARE; i += THREADS / SQUARE) {
            if (row + i >= a.rows || column + lane >= a.columns) continue;
            store_bits(a.to, p.at[0] + (row + i) * a.to_stride + column + lane, a.unit, square[lane][i]);
        }
        __syncthreads();
    }
}

DEVICE void choose(const Choose& a) {
    THREAD_LOOP(item, a.walk.items) {
        const Place<3> p = place<3>(a.walk, item);
        const bool first = a.condition[p.at[0]] != 0;
        move_unit(a.to, item, first ? a.sides[0] : a.sides[1], first ? p.at[1] : p.at[2], a.unit);
    }
}
