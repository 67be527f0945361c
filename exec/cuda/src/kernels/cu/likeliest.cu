// The largest element of each part of each row, and its place in the row. A NaN beats any number, and of equals the first wins.

struct Candidate {
    float logit;
    u32 index;
};

DEVICE bool beats(Candidate a, Candidate b) {
    if (a.logit != a.logit || b.logit != b.logit) return b.logit == b.logit;
    return a.logit > b.logit || (a.logit == b.logit && a.index < b.index);
}

DEVICE void likeliest(const Likeliest& a) {
    __shared__ Candidate best[THREADS];
    BLOCK_LOOP(row, a.rows) {
        Candidate own = {-infinity(), 0};
        for (i64 index = blockIdx.y * THREADS + threadIdx.x; index < a.length; index += gridDim.y * THREADS) {
            const Candidate next = {load(a.logits, row * a.length + index), (u32)index};
            if (beats(next, own)) own = next;
        }
        __syncthreads();
        best[threadIdx.x] = own;
        for (int half = THREADS / 2; half > 0; half /= 2) {
            __syncthreads();
            if (threadIdx.x < half && beats(best[threadIdx.x + half], best[threadIdx.x])) best[threadIdx.x] = best[threadIdx.x + half];
        }
        if (threadIdx.x == 0) ((Candidate*)a.out)[row * gridDim.y + blockIdx.y] = best[0];
    }
}
