// Attention. Each query keeps the largest score so far and the sum of its weights, and rescales what it has gathered
// whenever the largest grows.

DEVICE void attention(const Attention& a) {
    __shared__ Room room;
    const i64 tiles = parts_of(a.rows, TILE), slabs = parts_of(a.width, SLAB);
    BLOCK_LOOP(block, a.pairs * tiles * slabs) {
        // Under a causal mask the last queries take longest, so they start first.
        const i64 pair = block / slabs % a.pairs, tile = tiles - 1 - block / slabs / a.pairs;
        const int column = (int)(block % slabs) * SLAB;
        const Span seen = take_queries(room, a, pair, tile * TILE);
        Slab slab = {};
        Quad top, sum = {};
        EACH(i) top[i] = -infinity();
        for (int first = seen.start; first < seen.end;) {
            const Keys keys = keys_from(a, pair, first, least(first + TILE, seen.end));
            Sums weights = dot_products(room, a, a.q, key_tensor(a, keys), keys);
            EACH(i) {
                const Query query = room.queries[own_row() + i];
                const float shrink = weigh(weights[i], seen_among(query.seen, keys), first, a.scale, top[i], sum[i]);
                EACH_TILE(t) EACH(j) slab.tiles[t][i][j] *= shrink;
                if (!a.draw.drops) continue;
                EACH(j) weights[i][j] *= kept(a.draw, query.key, first + own_column() + j);
            }
            gather_keys(slab, room, a, weights, value_tensor(a, keys), keys, column);
            first = keys.end;
        }
        EACH(i) {
            const float share = share_of(fold_row(Fold::Sum, sum[i]));
            store_row(slab, i, a.out, room.queries[own_row() + i].at, a.width, column, share);
        }
    }
}
