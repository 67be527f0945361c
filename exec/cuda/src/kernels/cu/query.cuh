// What all attention kernels know of a query.
//
// A pair is one KV head of one sequence. Its rows are the queries that read that head: for each token, the heads of its
// group. So a block reads keys and values once for a whole group, and sums their gradients over it.

// Some keys. It is empty if it does not start before it ends.
struct Span {
    int start, end;
};

DEVICE bool has(Span span, int key) { return span.start <= key && key < span.end; }

DEVICE Span covering(Span a, Span b) {
    if (a.start >= a.end) return b;
    return b.start >= b.end ? a : Span{least(a.start, b.start), most(a.end, b.end)};
}

struct Query {
    // Its first element. It is negative past the last row.
    i64 at;
    // What its dropout is drawn from.
    u64 key;
    Span seen;
};

DEVICE Query query_of(const Attention& a, i64 pair, i64 row) {
    if (row >= a.rows) return {-1, 0, {0, 0}};
    i64 sequence = pair, token = row;
    const i64 kv_head = take(sequence, a.kv_heads), head = kv_head * a.group.value + take(token, a.group);
    i64 position = a.first_token + token;
    if (a.positions) {
        position = ((const int*)a.positions)[sequence * a.tokens + token];
        if (position < 0 || position >= a.keys) report(a.alarm, Cause::Attended, position, a.keys);
    }
    Query query;
    query.at = ((sequence * a.tokens + token) * a.kv_heads.value * a.group.value + head) * a.width;
    query.key = hashed(hashed(hashed(a.draw.key, a.draw.first + sequence), a.first_token + token), a.first_head + head);
    query.seen.start = a.causal ? (int)least<i64>(most<i64>(position + 1 - a.window, 0), a.keys) : 0;
    query.seen.end = a.causal ? (int)least<i64>(position + 1, a.keys) : a.keys;
    return query;
}

// The first element of a pair's key, or of its value.
DEVICE i64 key_at(const Attention& a, i64 pair, int key) {
    const i64 kv_head = take(pair, a.kv_heads);
    return ((pair * a.keys + key) * a.kv_heads.value + kv_head) * a.width;
}

// What scores are taken relative to, given the largest so far.
DEVICE float level(float top) { return top == -infinity() ? 0.0f : top; }

// What a query's weights are multiplied by, given their sum. One that sees no key gives zeros.
DEVICE float share_of(float sum) { return sum == 0.0f ? 0.0f : 1.0f / sum; }
