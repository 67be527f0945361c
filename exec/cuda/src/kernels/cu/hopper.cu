// Attention on Hopper's tensor cores, for heads of up to WIDTH with no cap.
//
// A block owns two tiles of queries. That halves what it reads of keys and values, and one tile's softmax runs beside the
// other's products.

struct Room {
    Tile own[2];
    Stage stages[2];
    Query queries[2 * TILE];
};

DEVICE void fetch_queries(Tile& tile, const Attention& a, const Query* queries) {
    const int index = threadIdx.x % CHUNKS;
    for (int row = threadIdx.x / CHUNKS; row < TILE; row += FETCHED_ROWS) {
        const bool is_inside = queries[row].at >= 0 && 8 * index < a.width;
        begin_copy(tile.chunk(row, index), (const u16*)a.q.bytes + queries[row].at * a.width + 8 * index, is_inside ? 16 : 0);
    }
}

DEVICE void hopper_attention(const Attention& a) {
    Room& room = shared_room<Room>();
    const i64 tiles = parts_of(a.rows, 2 * TILE);
    BLOCK_LOOP(block, a.pairs * tiles) {
        // Under a causal mask the last queries take longest, so they start first.
        const i64 pair = block % a.pairs;
        const i64 first_row = (tiles - 1 - block / a.pairs) * 2 * TILE;
        const Sight sight = take_queries(room.queries, a, pair, first_row);
        Running running[2];
        Slab slabs[2];
        EACH_OF(half, 2) {
            const Query* queries = room.queries + half * TILE;
            fetch_queries(room.own[half], a, queries);
            running[half] = start_running(a, queries, a.log_sum_exp_before);
            slabs[half] = resume(a, queries, 0);
        }
        int turn = 0;
        for (int start = sight.any.start; start < sight.any.end;) {
            const Keys keys = keys_from(a, pair, start, sight.any.end);
            fetch_keys(room.stages[turn], a, keys, 0);
            for (int first = start; first < keys.end; first += TILE) {
                Stage& stage = room.stages[turn];
                turn = 1 - turn;
                AWAIT_TILES();
                Scores scores[2];
                EACH_OF(half, 2) begin_dots(scores[half], room.own[half], stage.first);
                if (first + TILE < keys.end) fetch_keys(room.stages[turn], a, keys, first + TILE - start);
                EACH_OF(half, 2) {
                    await<1>(scores[half]);
                    mask_keys(scores[half], room.queries + half * TILE, sight, first, keys.end);
                    weigh(scores[half], a.scale, running[half], slabs[half]);
                    begin_gather(slabs[half], rounded(scores[half]), stage.second);
                }
                EACH_OF(half, 2) await<0>(slabs[half]);
            }
            start = keys.end;
        }
        // A block that sees no key has yet to wait for its queries.
        end_copies();
        EACH_OF(half, 2) store_result(a, room.queries + half * TILE, running[half], slabs[half], 0);
    }
}
