// Attention on Hopper's tensor cores, for heads of up to WIDTH with no cap.
//
// A block owns two tiles of queries. That halves what it reads of keys and values, and one tile's softmax runs beside the
// other's products. In decoding it owns one tile, and one part of the keys.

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

template <int TILES> DEVICE void attend(const Attention& a) {
    Room& room = shared_room<Room>();
    const i64 bands = parts_of(a.rows, TILES * TILE);
    const int part = TILES == 1 ? blockIdx.y : 0;
    BLOCK_LOOP(block, a.pairs * bands) {
        // Under a causal mask the last queries take longest, so they start first.
        const i64 pair = block % a.pairs;
        const i64 first_row = (bands - 1 - block / a.pairs) * TILES * TILE;
        Sight sight = take_queries(room.queries, a, pair, first_row);
        if (TILES == 1) sight = part_of(sight, a, part);
        Running running[TILES];
        Slab slabs[TILES];
        EACH_OF(tile, TILES) {
            const Query* queries = room.queries + tile * TILE;
            fetch_queries(room.own[tile], a, queries);
            running[tile] = start_running(a, queries, a.log_sum_exp_before, part);
            slabs[tile] = resume(a, queries, 0);
        }
        int turn = 0;
        for (int start = sight.any.start; start < sight.any.end;) {
            const Keys keys = keys_from(a, pair, start, sight.any.end);
            fetch_keys(room.stages[turn], a, keys, 0);
            for (int first = start; first < keys.end; first += TILE) {
                Stage& stage = room.stages[turn];
                turn = 1 - turn;
                AWAIT_TILES();
                Scores scores[TILES];
                EACH_OF(tile, TILES) begin_dots(scores[tile], room.own[tile], stage.first);
                if (first + TILE < keys.end) fetch_keys(room.stages[turn], a, keys, first + TILE - start);
                EACH_OF(tile, TILES) {
                    // What stays under way is the second tile's dots, and then the first tile's gather.
                    await<TILES - 1>(scores[tile]);
                    mask_keys(scores[tile], room.queries + tile * TILE, sight, first, keys.end);
                    weigh(scores[tile], a.scale, running[tile], slabs[tile]);
                    begin_gather(slabs[tile], rounded(scores[tile]), stage.second);
                }
                EACH_OF(tile, TILES) await<0>(slabs[tile]);
            }
            start = keys.end;
        }
        // A block that sees no key has yet to wait for its queries.
        end_copies();
        if (TILES == 1 && a.parts > 1) {
            store_part(a, room.queries, running[0], slabs[0], 0, part);
            continue;
        }
        EACH_OF(tile, TILES) store_result(a, room.queries + tile * TILE, running[tile], slabs[tile], 0);
    }
}

DEVICE void hopper_attention(const Attention& a) { attend<2>(a); }
DEVICE void hopper_decode(const Attention& a) { attend<1>(a); }
