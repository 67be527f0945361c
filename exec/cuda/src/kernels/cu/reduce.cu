// Reductions over any dims, a team to each element of the result.
//
// Where those are too few to fill a GPU, the grid's second dim cuts each into parts, which a second launch folds.

// The first of the reduced items that this thread takes, and how far it goes to the next.
DEVICE i64 first_item(const Reduce& a) { return (i64)blockIdx.y * a.teams.size + member(a.teams); }
DEVICE i64 item_step(const Reduce& a) { return (i64)gridDim.y * a.teams.size; }

// Folds the members' totals, and writes the result.
DEVICE void end_line(const Reduce& a, i64 line, const Place<4>& base, float total) {
    total = fold_team(a.teams, a.how, total) / a.ending.divisor;
    if (line >= a.teams.lines || member(a.teams) != 0) return;
    if (a.ending.beta != 0.0f) total += a.ending.beta * load(a.ending.addend, base.at[3]);
    store(a.out, line * gridDim.y + blockIdx.y, total);
}

DEVICE void reduce(const Reduce& a) {
    LINE_LOOP(line, a.teams) {
        const i64 items = line < a.teams.lines ? a.reduced.items : 0;
        const Place<4> base = place<4>(a.kept, line);
        float total = identity(a.how);
        for (i64 item = first_item(a); item < items; item += item_step(a)) {
            const Place<3> p = place<3>(a.reduced, item);
            Quad x[3] = {};
            UNROLL for (int n = 0; n < 3; n++) {
                if (n < a.term.inputs) x[n] = load4(a.inputs[n], base.at[n] + p.at[n], a.reduced.strides[0][n], p.left);
            }
            EACH(i) if (i < p.left) total = fold(a.how, total, term_of(a.term, x[0][i], x[1][i], x[2][i]));
        }
        end_line(a, line, base, total);
    }
}

template <Fold HOW, Function FUNCTION> DEVICE void reduce_batches(const Reduce& a) {
    const Term term = {FUNCTION, a.term.scalar, a.term.inputs};
    BLOCK_LOOP(line, a.teams.lines) {
        const Place<4> base = place<4>(a.kept, line);
        const i64 start = base.at[0] / 4, end = start + a.reduced.items;
        const float y = term.inputs > 1 ? load(a.inputs[1], base.at[1]) : 0.0f;
        float total = identity(HOW);
        for (i64 first = start + blockIdx.y * BATCH_QUADS + threadIdx.x; first < end; first += gridDim.y * BATCH_QUADS) {
            const Batch x = widened(fetch_batch(a.inputs[0], first, end), a.inputs[0].type);
            EACH(k) if (first + k * THREADS < end) {
                EACH(i) total = fold(HOW, total, term_of(term, x.quads[k][i], y, 0.0f));
            }
        }
        end_line(a, line, base, total);
    }
}

// The reductions of a loss and of the gradients' norm: a block to each long line, with at most one more number for a line.
DEVICE void reduce_dense(const Reduce& a) {
    if (a.how == Fold::Max) return reduce_batches<Fold::Max, Function::Scale>(a);
    switch (a.term.function) {
    case Function::Square: return reduce_batches<Fold::Sum, Function::Square>(a);
    case Function::ExpOfDifference: return reduce_batches<Fold::Sum, Function::ExpOfDifference>(a);
    case Function::Scale: return reduce_batches<Fold::Sum, Function::Scale>(a);
    default: __trap();
    }
}

// What a reduction of no integers gives.
DEVICE i64 identity(Fold how, Type type) {
    const bool is_signed = type == Type::I64 || type == Type::I32;
    const i64 high = type == Type::I64 ? 0x7fffffffffffffffll : is_signed ? 0x7fffffff : type == Type::U8 ? 255 : 1;
    return how == Fold::Min ? high : how == Fold::Max && is_signed ? -high - 1 : 0;
}

DEVICE void reduce_exact(const Reduce& a) {
    LINE_LOOP(line, a.teams) {
        const i64 items = line < a.teams.lines ? a.reduced.items : 0, base = place<1>(a.kept, line).at[0];
        i64 total = identity(a.how, a.out.type);
        for (i64 item = first_item(a); item < items; item += item_step(a)) {
            const Place<1> p = place<1>(a.reduced, item);
            EACH(i) {
                if (i >= p.left) continue;
                total = fold(a.how, total, load_integer(a.inputs[0], base + p.at[0] + i * a.reduced.strides[0][0]));
            }
        }
        total = fold_team(a.teams, a.how, total);
        if (line < a.teams.lines && member(a.teams) == 0) store_integer(a.out, line * gridDim.y + blockIdx.y, total);
    }
}

// From the operand, the result and its gradient. The elements that equal the extreme share its gradient evenly, as in
// PyTorch's `amax`. A NaN wins the reduction, and equals nothing.
DEVICE void extreme_backward(const Reduce& a) {
    const i64 step = a.reduced.strides[0][0];
    LINE_LOOP(line, a.teams) {
        const i64 items = line < a.teams.lines ? a.reduced.items : 0, base = place<1>(a.kept, line).at[0];
        const float extreme = items > 0 ? load(a.inputs[1], line) : 0.0f;
        i64 winners = 0;
        for (i64 item = member(a.teams); item < items; item += a.teams.size) {
            const Place<1> p = place<1>(a.reduced, item);
            const Quad x = load4(a.inputs[0], base + p.at[0], step, p.left);
            EACH(i) winners += i < p.left && (x[i] == extreme || x[i] != x[i]);
        }
        winners = fold_team(a.teams, Fold::Sum, winners);
        for (i64 item = member(a.teams); item < items; item += a.teams.size) {
            const Place<1> p = place<1>(a.reduced, item);
            const float each = load(a.inputs[2], line) / (float)winners;
            Quad x = load4(a.inputs[0], base + p.at[0], step, p.left);
            EACH(i) x[i] = x[i] == extreme || x[i] != x[i] ? each : 0.0f;
            store4(a.out, base + p.at[0], step, p.left, x);
        }
    }
}
