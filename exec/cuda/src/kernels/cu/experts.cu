// A mixture of experts, for the experts in hand.
//
// Each token has a slot for each choice that it could make among them, and each expert gets a list of its slots. Grids are
// sized for the most that a list could hold, and a block that finds nothing to do moves on. So the host never learns the routing.

DEVICE int* list_of(const Slots& s, i64 expert) { return (int*)s.lists + expert * s.tokens; }
DEVICE int count_of(const Slots& s, i64 expert) { return ((const int*)s.counts)[expert]; }
// It is negative for a slot that is not in use.
DEVICE int expert_of(const Slots& s, i64 slot) { return ((const int*)s.slot_experts)[slot]; }
DEVICE i64 gate_at(const Slots& s, i64 token, int expert) { return token * s.all_experts + s.first_expert + expert; }

// Four elements of a slot's row from a column on, which are zero past its end. Rows with no data have a single 1.
DEVICE Quad load_row(const Slots& s, const SlotRows& rows, i64 slot, i64 column) {
    if (!rows.data.bytes) return {{column == 0 ? 1.0f : 0.0f, 0.0f, 0.0f, 0.0f}};
    const i64 row = rows.are_by_token ? slot / s.per_token : slot;
    return load4(rows.data, row * rows.width + column, 1, rows.width - column);
}

DEVICE void assign_slots(const Slots& s) {
    THREAD_LOOP(token, s.tokens) {
        int* slots = (int*)s.slot_experts + token * s.per_token;
        int used = 0;
        for (int expert = 0; expert < s.experts && used < s.per_token; expert++) {
            if (load(s.gates, gate_at(s, token, expert)) != 0.0f) slots[used++] = expert;
        }
        while (used < s.per_token) slots[used++] = -1;
    }
}

// A block to an expert, and a run of slots to a thread, so that a list is in order.
DEVICE void list_slots(const Slots& s) {
    __shared__ int counts[THREADS];
    const i64 slots = s.tokens * s.per_token;
    const i64 start = least(threadIdx.x * parts_of(slots, THREADS), slots);
    const i64 end = least(start + parts_of(slots, THREADS), slots);
    BLOCK_LOOP(expert, s.experts) {
        int count = 0;
        for (i64 slot = start; slot < end; slot++) count += expert_of(s, slot) == expert;
        counts[threadIdx.x] = count;
        __syncthreads();
        int place = 0;
        for (int other = 0; other < (int)threadIdx.x; other++) place += counts[other];
        __syncthreads();
        for (i64 slot = start; slot < end; slot++) {
            if (expert_of(s, slot) == expert) list_of(s, expert)[place++] = (int)slot;
        }
        if (threadIdx.x == THREADS - 1) ((int*)s.counts)[expert] = place;
    }
}

// Each slot's row times its expert's matrix.
DEVICE void grouped_product(const GroupedProduct& a) {
    __shared__ Panels panels;
    const Slots& s = a.slots;
    const i64 terms = a.x.width, down = parts_of(s.tokens, TILE), across = parts_of(a.columns, TILE);
    BLOCK_LOOP(block, s.experts * down * across) {
        const i64 left = block % across * TILE, expert = block / across % s.experts, top = block / across / s.experts * TILE;
        const int count = count_of(s, expert);
        if (top >= count) continue;
        const i64 matrix = (s.first_expert + expert) * terms * a.columns;
        const i64 row = top + fetched_line(true), column = left + fetched_line(a.is_deep);
        Sums sums = {};
        for (i64 first = 0; first < terms; first += DEPTH) {
            const Quad x = row < count ? load_row(s, a.x, list_of(s, expert)[row], first + fetched_term(true)) : Quad{};
            deposit(panels.left, true, x);
            const i64 term = first + fetched_term(a.is_deep);
            const i64 at = matrix + (a.is_deep ? column * terms + term : term * a.columns + column);
            const i64 length = column >= a.columns || term >= terms ? 0 : a.is_deep ? terms - term : a.columns - column;
            deposit(panels.right, a.is_deep, load4(a.weights, at, 1, length));
            multiply(sums, panels.left, panels.right);
        }
        EACH(i) {
            if (top + own_row() + i >= count) continue;
            const i64 slot = list_of(s, expert)[top + own_row() + i], own = left + own_column();
            store4(a.out, slot * a.columns + own, 1, a.columns - own, sums[i]);
        }
    }
}

// Each expert's sum, over its slots, of the left row as a column times the right row.
DEVICE void grouped_gradient(const GroupedGradient& a) {
    __shared__ Panels panels;
    const Slots& s = a.slots;
    const i64 rows = a.left.width, columns = a.right.width, down = parts_of(rows, TILE), across = parts_of(columns, TILE);
    BLOCK_LOOP(block, s.experts * down * across) {
        const i64 left = block % across * TILE, top = block / across % down * TILE, expert = block / across / down;
        const int count = count_of(s, expert);
        Sums sums = {};
        for (int first = 0; first < count; first += DEPTH) {
            const int term = first + fetched_term(false);
            const i64 slot = term < count ? list_of(s, expert)[term] : -1;
            deposit(panels.left, false, slot < 0 ? Quad{} : load_row(s, a.left, slot, top + fetched_line(false)));
            deposit(panels.right, false, slot < 0 ? Quad{} : load_row(s, a.right, slot, left + fetched_line(false)));
            multiply(sums, panels.left, panels.right);
        }
        EACH(i) {
            const i64 row = top + own_row() + i, column = left + own_column();
            const i64 at = ((s.first_expert + expert) * rows + row) * columns + column;
            store4(a.out, at, 1, row < rows ? columns - column : 0, sums[i]);
        }
    }
}

// A block to a slot. It writes the activations times the slot's gate. Given their slopes, it also replaces the projections by
// their gradients, and writes that of the gate.
DEVICE void activate(const Activate& a) {
    const Slots& s = a.slots;
    const Teams everyone = {1, THREADS, 1};
    BLOCK_LOOP(slot, s.tokens * s.per_token) {
        const int expert = expert_of(s, slot);
        if (expert < 0) continue;
        const i64 gate_place = gate_at(s, slot / s.per_token, expert);
        const float weight = load(s.gates, gate_place);
        const i64 row = slot * 2 * a.inner, bias_row = (s.first_expert + expert) * 2 * a.inner;
        float weight_slope = 0.0f;
        for (i64 column = threadIdx.x; column < a.inner; column += THREADS) {
            const i64 of_gate = a.is_interleaved ? 2 * column : column;
            const i64 of_up = of_gate + (a.is_interleaved ? 1 : a.inner);
            const float raw_gate = load(a.projections, row + of_gate) + (a.bias.bytes ? load(a.bias, bias_row + of_gate) : 0.0f);
            const float raw_up = load(a.projections, row + of_up) + (a.bias.bytes ? load(a.bias, bias_row + of_up) : 0.0f);
            const float gate = smaller(raw_gate, a.limit);
            const float up = larger(smaller(raw_up, a.limit), -a.limit) + a.added;
            const float sigmoid = 1.0f / (1.0f + expf(-a.alpha * gate));
            store(a.activations, slot * a.inner + column, gate * sigmoid * up * weight);
            if (!a.slopes.bytes) continue;
            const float slope = load(a.slopes, slot * a.inner + column);
            weight_slope += gate * sigmoid * up * slope;
            const float by_gate = up * sigmoid * (1.0f + a.alpha * gate * (1.0f - sigmoid));
            store(a.projections, row + of_gate, raw_gate <= a.limit ? by_gate * slope * weight : 0.0f);
            store(a.projections, row + of_up, fabsf(raw_up) <= a.limit ? gate * sigmoid * slope * weight : 0.0f);
        }
        if (!a.gate_gradients.bytes) continue;
        weight_slope = fold_team(everyone, Fold::Sum, weight_slope);
        if (threadIdx.x == 0) store(a.gate_gradients, gate_place, weight_slope);
    }
}

// Adds each token's slots to its row, which holds the terms of the experts before these.
DEVICE void add_slots(const AddSlots& a) {
    const Slots& s = a.slots;
    THREAD_LOOP(item, s.tokens * a.width) {
        const i64 first = item / a.width * s.per_token, column = item % a.width;
        float sum = s.first_expert > 0 ? load(a.out, item) : 0.0f;
        for (i64 slot = first; slot < first + s.per_token && expert_of(s, slot) >= 0; slot++) {
            sum += load(a.rows, slot * a.width + column);
        }
        store(a.out, item, sum);
    }
}
