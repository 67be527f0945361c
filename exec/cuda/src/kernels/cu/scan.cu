// Kernels that walk one dim in order: running sums, products, and where an extreme is.
//
// Each member of a team takes one stretch of the line, and the stretches are then joined in order. Floating-point
// numbers are computed as doubles, so that long sums round once.

DEVICE void fetch(Data x, i64 at, double& value) { value = load(x, at); }
DEVICE void fetch(Data x, i64 at, i64& value) { value = load_integer(x, at); }
DEVICE void put(Data x, i64 at, double value) { store(x, at, (float)value); }
DEVICE void put(Data x, i64 at, i64 value) { store_integer(x, at, value); }
DEVICE double plus(double a, double b) { return a + b; }
DEVICE i64 plus(i64 a, i64 b) { return (i64)((u64)a + (u64)b); }
DEVICE double times(double a, double b) { return a * b; }
DEVICE i64 times(i64 a, i64 b) { return (i64)((u64)a * (u64)b); }
DEVICE bool is_nan(double a) { return a != a; }
DEVICE bool is_nan(i64) { return false; }

// As in NumPy and PyTorch, NaN beats every number.
template <class N> DEVICE bool beats(const Scan& a, N x, N y) {
    return (is_nan(x) && !is_nan(y)) || (a.kind == Scanned::Largest ? x > y : x < y);
}

// What a stretch comes to. The index is that of its extreme, and is negative while it has no element.
template <class N> struct Stretch {
    N value;
    i64 index;
};

template <class N> DEVICE Stretch<N> joined(const Scan& a, Stretch<N> before, Stretch<N> next) {
    if (before.index < 0) return next;
    if (next.index < 0) return before;
    if (a.kind == Scanned::Sums) return {plus(before.value, next.value), 0};
    if (a.kind == Scanned::Product) return {times(before.value, next.value), 0};
    return (a.last ? !beats(a, before.value, next.value) : beats(a, next.value, before.value)) ? next : before;
}

template <class N> DEVICE void scan_as(const Scan& a) {
    __shared__ Stretch<N> stretches[THREADS];
    const int own = member(a.teams), leader = threadIdx.x - own * a.teams.stride;
    const i64 size = parts_of(a.length, a.teams.size), first = own * size;
    LINE_LOOP(line, a.teams) {
        const i64 start = line_start(line, a.length, a.inner);
        const i64 end = line < a.teams.lines ? least(a.length, first + size) : 0;
        Stretch<N> all = {0, -1}, one;
        for (one.index = first; one.index < end; one.index++) {
            fetch(a.x, start + one.index * a.inner.value, one.value);
            all = joined(a, all, one);
        }
        stretches[threadIdx.x] = all;
        __syncthreads();
        if (a.kind == Scanned::Sums) {
            N sum = 0;
            for (int other = 0; other < own; other++) sum = plus(sum, stretches[leader + other * a.teams.stride].value);
            for (i64 index = first; index < end; index++) {
                fetch(a.x, start + index * a.inner.value, one.value);
                sum = plus(sum, one.value);
                put(a.out, start + index * a.inner.value, sum);
            }
        } else if (own == 0 && line < a.teams.lines) {
            for (int other = 1; other < a.teams.size; other++) {
                all = joined(a, all, stretches[leader + other * a.teams.stride]);
            }
            if (a.kind == Scanned::Product) put(a.out, line, all.index < 0 ? (N)1 : all.value);
            else put(a.out, line, most<i64>(all.index, 0));
        }
        __syncthreads();
    }
}

DEVICE void scan(const Scan& a) {
    if (is_float(a.x)) scan_as<double>(a);
    else scan_as<i64>(a);
}
