// What all attention kernels know of a query.
//
// A pair is one KV head of one sequence. Its rows are the queries that read that head: for each token, the heads of its
// group. So a block reads keys and values once for a whole group, and sums their gradients over it.

// Some keys or tokens, by their local index. It is empty if it does not start before it ends.
struct Span {
    int start, end;
};

DEVICE bool has(Span span, int key) { return span.start <= key && key < span.end; }

DEVICE Span covering(Span a, Span b) {
    if (a.start >= a.end) return b;
    return b.start >= b.end ? a : Span{least(a.start, b.start), most(a.end, b.end)};
}

struct Query {
    // Its place among the heads of all tokens. It is negative past the last row.
    i64 at;
    // What its dropout is drawn from.
    u64 key;
    Span seen;
};

// With rings, the position of a sequence's first token of this run. The keys before it are in the rings.
DEVICE i64 run_start(const Attention& a, i64 sequence) {
    return most<i64>(((const int*)a.positions)[sequence * a.tokens] - a.query_indices.start, 0);
}

// How many of the rank's `count` indices lie before a position.
DEVICE int held_below(const Held& held, i64 count, i64 position) {
    const i64 past_start = most<i64>(position - held.start, 0);
    return (int)least(most(least(past_start, held.first_length), past_start - held.gap), count);
}

DEVICE int keys_below(const Attention& a, i64 position) { return held_below(a.key_indices, a.keys, position); }

// What dropout multiplies a query's weight for one of the rank's keys by.
DEVICE float kept_weight(const Attention& a, Query query, int key) {
    return kept(a.draw, query.key, global_index(a.key_indices, key));
}

DEVICE Query query_of(const Attention& a, i64 pair, i64 row) {
    if (row >= a.rows) return {-1, 0, {0, 0}};
    i64 sequence = pair, token = row;
    const i64 kv_head = take(sequence, a.kv_heads), head = kv_head * a.group.value + take(token, a.group);
    const i64 global_token = global_index(a.query_indices, token);
    i64 position = global_token;
    if (a.positions) {
        position = ((const int*)a.positions)[sequence * a.tokens + token];
        if (position < 0 || position >= a.keys) report(a.alarm, Cause::Attended, position, a.keys);
    }
    if (a.key_ring.bytes) {
        // Any other position could lead past the run's own keys.
        const i64 due = run_start(a, sequence) + global_token;
        if (position != due) report(a.alarm, Cause::OutOfTurn, position, due);
        position = due;
    }
    Query query;
    query.at = (sequence * a.tokens + token) * a.kv_heads.value * a.group.value + head;
    query.key = hashed(hashed(hashed(a.draw.key, a.draw.first + sequence), global_token), a.first_head + head);
    query.seen.start = a.causal ? keys_below(a, position + 1 - a.window) : 0;
    query.seen.end = a.causal ? keys_below(a, position + 1) : a.keys;
    return query;
}

// A query's score for a key, from their dot product.
DEVICE float score_of(const Attention& a, float dot) { return a.cap > 0.0f ? a.cap * tanhf(dot * a.scale / a.cap) : dot * a.scale; }

// Starts a query's largest score and its weights' sum with its head's sink, if it has one. One thread `counts` that.
DEVICE void take_sink(const Attention& a, i64 at, bool counts, float& top, float& sum) {
    if (!a.sinks.bytes || at < 0) return;
    top = load(a.sinks, at % (a.kv_heads.value * a.group.value));
    sum = counts ? 1.0f : 0.0f;
}

// Some keys of a pair that lie evenly spaced in one tensor. Their values lie likewise in another.
struct Keys {
    int start, end;
    // The place of the first among the heads of all tokens.
    i64 at;
    bool in_ring;
};

// A pair's keys from `start` to `end`, or as many of them as lie together: a ring wraps, and ends where the run starts.
DEVICE Keys keys_from(const Attention& a, i64 pair, int start, int end) {
    const i64 kv_head = take(pair, a.kv_heads), cached = a.key_ring.bytes ? run_start(a, pair) : 0;
    const bool in_ring = start < cached;
    i64 row = pair * a.length + start - cached;
    if (in_ring) {
        const i64 slot = start % a.window;
        row = pair * a.window + slot;
        end = (int)least<i64>(end, least(cached, start + a.window - slot));
    }
    return {start, end, row * a.kv_heads.value + kv_head, in_ring};
}

// The same for the one so many after the first.
DEVICE i64 key_at(const Attention& a, Keys keys, int after) { return keys.at + after * a.kv_heads.value; }

DEVICE Data key_tensor(const Attention& a, Keys keys) { return keys.in_ring ? a.key_ring : a.k; }
DEVICE Data value_tensor(const Attention& a, Keys keys) { return keys.in_ring ? a.value_ring : a.v; }

// Those of the keys that a query sees.
DEVICE Span seen_among(Span seen, Keys keys) { return {seen.start, least(seen.end, keys.end)}; }

// What scores are taken relative to, given the largest so far.
DEVICE float level(float top) { return top == -infinity() ? 0.0f : top; }

// What a query's weights are multiplied by, given their sum. One that sees no key gives zeros.
DEVICE float share_of(float sum) { return sum == 0.0f ? 0.0f : 1.0f / sum; }
