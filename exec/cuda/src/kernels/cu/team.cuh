// Teams: the threads of a block that work on one line of a tensor between them.

DEVICE int member(const Teams& teams) { return threadIdx.x / teams.stride % teams.size; }

// Which of its block's teams this thread is in.
DEVICE int team(const Teams& teams) {
    return threadIdx.x % teams.stride + threadIdx.x / (teams.stride * teams.size) * teams.stride;
}

// All threads of a block take each turn, so that they can meet. Past the last line a team must only do that.
#define LINE_LOOP(line, teams)                                                                                  \
    for (i64 line = (i64)blockIdx.x * (THREADS / teams.size) + team(teams); line - team(teams) < teams.lines; \
         line += (i64)gridDim.x * (THREADS / teams.size))

// Folds the members' values in a fixed order, and gives each the result. Every thread of the block must call it.
template <class T> DEVICE T fold_team(const Teams& teams, Fold how, T value) {
    __shared__ T values[THREADS];
    const int span = teams.stride * teams.size, step = most(teams.stride, 32);
    for (int bit = teams.stride; bit < span && bit < 32; bit *= 2) {
        value = fold(how, value, __shfl_xor_sync(0xffffffffu, value, bit));
    }
    if (span <= step) return value;
    const int first = threadIdx.x / span * span + threadIdx.x % step;
    values[threadIdx.x] = value;
    __syncthreads();
    value = values[first];
    for (int other = step; other < span; other += step) value = fold(how, value, values[first + other]);
    __syncthreads();
    return value;
}

// The first element of a line that runs along one dim of a row-major tensor.
DEVICE i64 line_start(i64 line, i64 length, Divisor inner) {
    const i64 column = take(line, inner);
    return line * length * inner.value + column;
}
