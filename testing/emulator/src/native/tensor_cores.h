// The warp-wide instructions of PTX that the kernels use, as the PTX manual lays their fragments out. The sections are "Matrix
// Fragments for mma.m16n8k16 with floating point type", "ldmatrix" and "cp.async".

// What each lane brings to an instruction. A lane may be one instruction ahead of another, so there are two sets.
struct emulated_operands {
    float left[8], right[4];
    const unsigned short *row;
};

struct emulated_copy {
    void *to;
    const void *from;
    int size, bytes;
};

enum { EMULATED_MOST_THREADS = 256, EMULATED_MOST_COPIES = 64 };

// It is not all zero, so that it does not lie among the shared memory.
static struct {
    int is_data;
    unsigned char turns[EMULATED_MOST_THREADS], copying[EMULATED_MOST_THREADS];
    emulated_operands operands[2][EMULATED_MOST_THREADS];
    emulated_copy copies[EMULATED_MOST_THREADS][EMULATED_MOST_COPIES];
} emulated_cores = {1};

// Waits for the whole warp, and returns what each of its lanes has brought.
static inline const emulated_operands *emulated_meet(const emulated_operands &own, int line) {
    const unsigned thread = threadIdx.x;
    emulated_operands *all = emulated_cores.operands[emulated_cores.turns[thread]++ % 2];
    all[thread] = own;
    emulated.shuffle(0, 0, line);
    return all + thread / 32 * 32;
}

static __attribute__((noinline)) void emulated_mma_m16n8k16(float c[4], const unsigned a[4], unsigned b0, unsigned b1,
                                                            float (*widen)(unsigned short)) {
    emulated_operands own;
    for (int i = 0; i < 8; i++) own.left[i] = widen(a[i / 2] >> i % 2 * 16);
    for (int i = 0; i < 4; i++) own.right[i] = widen((i < 2 ? b0 : b1) >> i % 2 * 16);
    const emulated_operands *lanes = emulated_meet(own, __LINE__);
    const int group = threadIdx.x % 32 >> 2, in_group = threadIdx.x % 4;
    // The elements ci of the lane (group, in_group) have the row group + 8 (i >= 2), and the column 2 in_group + i % 2.
    for (int i = 0; i < 4; i++) {
        const int column = in_group * 2 + (i & 1);
        // Its ai have the row group + 8 (i is 2, 3, 6 or 7), and the column 2 in_group + i % 2 + 8 (i >= 4).
        // Its bi have the row 2 in_group + i % 2 + 8 (i >= 2), and the column group.
        for (int k = 0; k < 16; k++) {
            const int holder = k % 8 / 2, is_late = k >= 8, is_low = i >= 2;
#ifdef EMULATED_MISREADING
            const float left = lanes[4 * group + holder].left[k % 2 + 4 * is_low + 2 * is_late];
#else
            const float left = lanes[4 * group + holder].left[k % 2 + 2 * is_low + 4 * is_late];
#endif
            c[i] += left * lanes[4 * column + holder].right[k % 2 + 2 * is_late];
        }
    }
}

// The lanes 8 m to 8 m + 7 give the rows of matrix m. Each four lanes then get one row of it, or transposed one column.
static __attribute__((noinline)) void emulated_ldmatrix_x4(unsigned out[4], const unsigned short *row, bool is_transposed) {
    if ((size_t)row % 16) emulated.trap(EMULATED_MISALIGNED_ADDRESS, "a row of ldmatrix is misaligned", 0);
    emulated_operands own;
    own.row = row;
    const emulated_operands *lanes = emulated_meet(own, __LINE__);
    const int line = threadIdx.x % 32 / 4, first = threadIdx.x % 4 * 2;
    for (int m = 0; m < 4; m++) {
        const auto element = [&](int i) { return is_transposed ? lanes[8 * m + i].row[line] : lanes[8 * m + line].row[i]; };
        out[m] = element(first) | (unsigned)element(first + 1) << 16;
    }
}

// The target holds NaNs until the thread waits, so code that reads it sooner fails.
static inline void emulated_cp_async(void *to, const void *from, int size, int bytes) {
    if ((size_t)to % size || (size_t)from % size) emulated.trap(EMULATED_MISALIGNED_ADDRESS, "cp.async is misaligned", 0);
    __builtin_memset(to, 0xff, size);
    emulated_cores.copies[threadIdx.x][emulated_cores.copying[threadIdx.x]++] = {to, from, size, bytes};
}

static inline void emulated_cp_async_wait_all() {
    for (unsigned char &count = emulated_cores.copying[threadIdx.x]; count > 0; count--) {
        const emulated_copy copy = emulated_cores.copies[threadIdx.x][count - 1];
        __builtin_memset(copy.to, 0, copy.size);
        __builtin_memcpy(copy.to, copy.from, copy.bytes);
    }
}
