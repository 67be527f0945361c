// Dropout. It is linear and its own transpose, so this is its backward too.

DEVICE void dropout(const Dropout& a) {
    THREAD_LOOP(item, a.items) {
        i64 row = item;
        const i64 column = 4 * take(row, a.quads), at = row * a.length + column;
        u64 key = a.draw.key;
        for (int dim = 0; dim < a.outer; dim++) {
            i64 index = row;
            row = take(index, a.strides[dim]);
            key = hashed(key, dim == 0 ? a.draw.first + index : global_index(a.held[dim], index));
        }
        Quad x = load4(a.x, at, 1, a.length - column);
        EACH(i) {
            const i64 index = a.outer == 0 ? a.draw.first + column + i : global_index(a.held[a.outer], column + i);
            x[i] *= kept(a.draw, key, index);
        }
        store4(a.out, at, 1, a.length - column, x);
    }
}
