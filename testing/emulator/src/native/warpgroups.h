// Hopper's products of a whole warpgroup, as the PTX manual has them under "Asynchronous Warpgroup Level Matrix Multiply-Accumulate
// Instructions". A product is carried out only when its thread waits for it, so code that reads its sums or overwrites its
// shared memory any sooner fails.

struct emulated_product {
    float *sums;
    const char *shared;
    // The left side's two rows that this thread needs, if those came in registers.
    float left[2][16];
    unsigned long long descriptors[2];
    bool is_in_registers, adds, is_transposed;
    float (*widen)(unsigned short);
    unsigned group;
};

enum { EMULATED_WARPGROUP = 128, EMULATED_MOST_PRODUCTS = 32 };

// It is not all zero, so that it does not lie among the shared memory.
static struct {
    int is_data;
    struct {
        unsigned groups, begun, ended;
        emulated_product products[EMULATED_MOST_PRODUCTS];
    } threads[EMULATED_WARPGROUP];
} emulated_warpgroup = {1};

// An element of a matrix in shared memory. `line` is a row of the left side or a column of the right, and `k` the term of the sum.
static inline float emulated_element(const emulated_product &product, int side, int line, int k) {
    const unsigned long long descriptor = product.descriptors[side];
    if (descriptor >> 62 != 1) emulated.trap(EMULATED_LAUNCH_FAILED, "only the 128-byte swizzle is emulated", 0);
    const unsigned start = (descriptor & 0x3fff) * 16, stride = (descriptor >> 32 & 0x3fff) * 16;
    const bool is_transposed = side == 1 && product.is_transposed;
    const int row = is_transposed ? k : line, column = is_transposed ? line : k;
    const unsigned address = start + row / 8 * stride + row % 8 * 128 + column * 2;
#ifdef EMULATED_MISREADING
    const unsigned swizzled = address;
#else
    const unsigned swizzled = address ^ (address >> 7 & 7) << 4;
#endif
    return product.widen(*(const unsigned short *)(product.shared + swizzled));
}

// The left side is in the registers `a`, as in mma.m16n8k16 for each warp, or else where its descriptor says.
static __attribute__((noinline)) void emulated_wgmma_m64n64k16(float d[32], const char *shared, const unsigned *a,
                                                               unsigned long long left, unsigned long long right, bool adds,
                                                               bool is_transposed, float (*widen)(unsigned short)) {
    auto &own = emulated_warpgroup.threads[threadIdx.x];
    if (own.begun - own.ended == EMULATED_MOST_PRODUCTS) emulated.trap(EMULATED_LAUNCH_FAILED, "too many products are under way", 0);
    emulated_product &product = own.products[own.begun++ % EMULATED_MOST_PRODUCTS];
    product = {d, shared, {}, {left, right}, a != nullptr, adds, is_transposed, widen, own.groups};
    if (!a) return;
    emulated_operands operands;
    for (int i = 0; i < 8; i++) operands.left[i] = widen(a[i / 2] >> i % 2 * 16);
    const emulated_operands *group = emulated_meet(operands, __LINE__) + threadIdx.x % 32 / 4 * 4;
    for (int is_low = 0; is_low < 2; is_low++)
        for (int k = 0; k < 16; k++) product.left[is_low][k] = group[k % 8 / 2].left[k % 2 + 2 * is_low + 4 * (k >= 8)];
}

static inline void emulated_wgmma_commit_group() { emulated_warpgroup.threads[threadIdx.x].groups++; }

// Of each 8 columns, a thread has two in each of the rows `row` and `row + 8`.
static __attribute__((noinline)) void emulated_wgmma_wait_group(unsigned later) {
    auto &own = emulated_warpgroup.threads[threadIdx.x];
    const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    for (; own.ended != own.begun; own.ended++) {
        emulated_product &product = own.products[own.ended % EMULATED_MOST_PRODUCTS];
        if (product.group + later >= own.groups) return;
        for (int i = 0; i < 32 && !product.is_in_registers; i++)
            product.left[i / 16][i % 16] = emulated_element(product, 0, row + i / 16 * 8, i % 16);
        for (int held = 0; held < 16; held++) {
            const int column = held / 2 * 8 + threadIdx.x % 4 * 2 + held % 2;
            float *upper = product.sums + held / 2 * 4 + held % 2, *lower = upper + 2;
            if (!product.adds) *upper = *lower = 0;
            for (int k = 0; k < 16; k++) {
                const float right = emulated_element(product, 1, column, k);
                *upper += product.left[0][k] * right;
                *lower += product.left[1][k] * right;
            }
        }
    }
}
