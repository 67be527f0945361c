// Kernels that need a whole row at once: softmax, norms and rotary embedding.

// This member's quads of a line, each by its first element.
#define QUAD_LOOP(at, teams, length) for (i64 at = 4 * member(teams); at < (length); at += 4 * teams.size)

DEVICE void softmax(const Softmax& a) {
    const i64 step = a.inner.value;
    LINE_LOOP(line, a.teams) {
        const i64 start = line_start(line, a.length, a.inner), length = line < a.teams.lines ? a.length : 0;
        float top = -infinity(), sum = 0.0f;
        QUAD_LOOP(at, a.teams, length) {
            const Quad x = load4(a.x, start + at * step, step, length - at);
            EACH(i) if (at + i < length) top = larger(top, x[i]);
        }
        top = fold_team(a.teams, Fold::Max, top);
        QUAD_LOOP(at, a.teams, length) {
            const Quad x = load4(a.x, start + at * step, step, length - at);
            EACH(i) if (at + i < length) sum += expf(x[i] - top);
        }
        const float scale = 1.0f / fold_team(a.teams, Fold::Sum, sum);
        QUAD_LOOP(at, a.teams, length) {
            Quad x = load4(a.x, start + at * step, step, length - at);
            EACH(i) x[i] = expf(x[i] - top) * scale;
            store4(a.out, start + at * step, step, length - at, x);
        }
    }
}

// Here `x` is the forward's result.
DEVICE void softmax_backward(const Softmax& a) {
    const i64 step = a.inner.value;
    LINE_LOOP(line, a.teams) {
        const i64 start = line_start(line, a.length, a.inner), length = line < a.teams.lines ? a.length : 0;
        float mean = 0.0f;
        QUAD_LOOP(at, a.teams, length) {
            const Quad y = load4(a.x, start + at * step, step, length - at);
            const Quad dy = load4(a.incoming, start + at * step, step, length - at);
            EACH(i) mean += y[i] * dy[i];
        }
        mean = fold_team(a.teams, Fold::Sum, mean);
        QUAD_LOOP(at, a.teams, length) {
            const Quad y = load4(a.x, start + at * step, step, length - at);
            Quad dy = load4(a.incoming, start + at * step, step, length - at);
            EACH(i) dy[i] = y[i] * (dy[i] - mean);
            store4(a.out, start + at * step, step, length - at, dy);
        }
    }
}

// What a row is normalised by: (x - mean) * scale.
struct Spread {
    float mean, scale;
};

DEVICE Spread spread_of(const Norm& a, i64 start, i64 length) {
    float mean = 0.0f, squares = 0.0f;
    if (a.centred) {
        QUAD_LOOP(at, a.teams, length) {
            const Quad x = load4(a.x, start + at, 1, length - at);
            EACH(i) mean += x[i];
        }
        mean = fold_team(a.teams, Fold::Sum, mean) / (float)a.width;
    }
    QUAD_LOOP(at, a.teams, length) {
        const Quad x = load4(a.x, start + at, 1, length - at);
        EACH(i) if (at + i < length) squares += (x[i] - mean) * (x[i] - mean);
    }
    return {mean, 1.0f / sqrtf(fold_team(a.teams, Fold::Sum, squares) / (float)a.width + a.epsilon)};
}

DEVICE void normalise_line(const Norm& a, i64 start, i64 length) {
    const Spread spread = spread_of(a, start, length);
    QUAD_LOOP(at, a.teams, length) {
        Quad x = load4(a.x, start + at, 1, length - at);
        const Quad weight = load4(a.weight, at, 1, length - at);
        const Quad bias = load4(a.bias, at, 1, a.bias.bytes ? length - at : 0);
        EACH(i) x[i] = (x[i] - spread.mean) * spread.scale * (weight[i] + a.added) + bias[i];
        store4(a.out, start + at, 1, length - at, x);
    }
}

DEVICE void normalise(const Norm& a) {
    LINE_LOOP(line, a.teams) normalise_line(a, line * a.width, line < a.teams.lines ? a.width : 0);
}

// Each thread reads back only the quads that it has written.
DEVICE void normalise_sum(const NormOfSum& both) {
    const Norm& a = both.norm;
    LINE_LOOP(line, a.teams) {
        const i64 start = line * a.width, length = line < a.teams.lines ? a.width : 0;
        QUAD_LOOP(at, a.teams, length) {
            Quad sum = load4(both.terms[0], start + at, 1, length - at);
            const Quad other = load4(both.terms[1], start + at, 1, length - at);
            EACH(i) sum[i] += other[i];
            store4(a.x, start + at, 1, length - at, sum);
        }
        normalise_line(a, start, length);
    }
}

// Adds to a team's own row of sums, which its first line starts.
DEVICE void tally(Data sums, i64 at, i64 count, bool starts, Quad terms) {
    if (!sums.bytes) return;
    const Quad before = load4(sums, at, 1, starts ? 0 : count);
    EACH(i) terms[i] += before[i];
    store4(sums, at, 1, count, terms);
}

// Each team adds up the weight's and the bias's gradients over its own lines, and a reduction then adds up the teams'.
DEVICE void normalise_backward(const NormGradients& g) {
    const Norm& a = g.norm;
    const i64 own = (i64)blockIdx.x * (THREADS / a.teams.size) + team(a.teams);
    LINE_LOOP(line, a.teams) {
        const i64 start = line * a.width, length = line < a.teams.lines ? a.width : 0;
        const Spread spread = spread_of(a, start, length);
        float along = 0.0f, level = 0.0f;
        QUAD_LOOP(at, a.teams, length) {
            Quad x = load4(a.x, start + at, 1, length - at);
            const Quad dy = load4(g.incoming, start + at, 1, length - at), weight = load4(a.weight, at, 1, length - at);
            EACH(i) {
                x[i] = dy[i] * (x[i] - spread.mean) * spread.scale;
                along += x[i] * (weight[i] + a.added);
                level += dy[i] * (weight[i] + a.added);
            }
            tally(g.weight_sums, own * a.width + at, length - at, line == own, x);
            tally(g.bias_sums, own * a.width + at, length - at, line == own, dy);
        }
        if (!a.out.bytes) continue;
        // The normalised row's gradient, less its parts along that row and, if centred, along the ones.
        along = fold_team(a.teams, Fold::Sum, along) / (float)a.width * spread.scale;
        level = a.centred ? fold_team(a.teams, Fold::Sum, level) / (float)a.width : 0.0f;
        QUAD_LOOP(at, a.teams, length) {
            Quad x = load4(a.x, start + at, 1, length - at);
            const Quad dy = load4(g.incoming, start + at, 1, length - at), weight = load4(a.weight, at, 1, length - at);
            EACH(i) x[i] = spread.scale * (dy[i] * (weight[i] + a.added) - level - (x[i] - spread.mean) * along);
            store4(a.out, start + at, 1, length - at, x);
        }
    }
}

// A thread to a pair of elements. A negative scale for the sines turns the other way.
DEVICE void rotary(const Rotary& a) {
    // Threads read different frequencies, which the memory that holds arguments would serve one at a time.
    __shared__ float frequencies[THREADS];
    if (threadIdx.x < a.pairs.value) frequencies[threadIdx.x] = a.frequencies[threadIdx.x];
    __syncthreads();
    THREAD_LOOP(item, a.items) {
        i64 rest = item;
        const i64 pair = take(rest, a.pairs), at = rest * a.width + a.first + pair * a.step;
        take(rest, a.heads);
        const float angle = (float)((const int*)a.positions)[rest] * frequencies[pair];
        const float sine = sinf(angle) * a.sine_scale, cosine = cosf(angle) * a.cosine_scale;
        const float x = load(a.x, at), y = load(a.x, at + a.apart);
        store(a.out, at, x * cosine - y * sine);
        store(a.out, at + a.apart, y * cosine + x * sine);
    }
}
