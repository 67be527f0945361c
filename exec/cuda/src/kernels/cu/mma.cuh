// The tensor cores' instructions, from Ampere on, for the 16-bit type that HALF names. The emulator has its own version of each.
//
// A warp multiplies a 16 x 16 left side by a 16 x 8 right side. Lane l has the rows l / 4 and l / 4 + 8 of the left side and of
// the result, and of each 8 columns the two from 2 (l % 4) on.

// Four registers with two elements each: a left side, or two right sides.
struct Fragment {
    u32 at[4];
};

#ifdef __CUDA_ARCH__
DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

DEVICE u32 pack(float low, float high) {
    u32 both;
    asm("cvt.rn." HALF "x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
}

// One instruction, where exp2f takes four to get results below 2^-126 right.
DEVICE float power_of_two(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

DEVICE void multiply_add(Quad& sums, const Fragment& left, u32 upper, u32 lower) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sums.at[0]), "+f"(sums.at[1]), "+f"(sums.at[2]), "+f"(sums.at[3])
                 : "r"(left.at[0]), "r"(left.at[1]), "r"(left.at[2]), "r"(left.at[3]), "r"(upper), "r"(lower));
}

// Four matrices of 8 x 8 from shared memory. Each 8 lanes give the rows of one.
DEVICE Fragment load_matrices(const u16* row) {
    Fragment four;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(four.at[0]), "=r"(four.at[1]), "=r"(four.at[2]), "=r"(four.at[3])
                 : "r"(shared_address(row))
                 : "memory");
    return four;
}

DEVICE Fragment load_transposed(const u16* row) {
    Fragment four;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(four.at[0]), "=r"(four.at[1]), "=r"(four.at[2]), "=r"(four.at[3])
                 : "r"(shared_address(row))
                 : "memory");
    return four;
}

// Starts to fill 16 bytes of shared memory. Only so many `bytes` are read, and the rest are zeros.
DEVICE void begin_copy(u16* to, const u16* from, int bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(bytes) : "memory");
}

// The same for 4 bytes.
DEVICE void begin_copy(float* to, const float* from, int bytes) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from), "r"(bytes) : "memory");
}

// Waits for this thread's copies.
DEVICE void end_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#else
DEVICE u32 pack(float low, float high) {
    return IS_BF16 ? to_bf16(low) | (u32)to_bf16(high) << 16 : to_f16(low) | (u32)to_f16(high) << 16;
}

DEVICE float power_of_two(float x) { return exp2f(x); }

DEVICE void multiply_add(Quad& sums, const Fragment& left, u32 upper, u32 lower) {
    emulated_mma_m16n8k16(sums.at, left.at, upper, lower, IS_BF16 ? from_bf16 : from_f16);
}

DEVICE Fragment load_matrices(const u16* row) {
    Fragment four;
    emulated_ldmatrix_x4(four.at, row, false);
    return four;
}

DEVICE Fragment load_transposed(const u16* row) {
    Fragment four;
    emulated_ldmatrix_x4(four.at, row, true);
    return four;
}

DEVICE void begin_copy(u16* to, const u16* from, int bytes) { emulated_cp_async(to, from, 16, bytes); }
DEVICE void begin_copy(float* to, const float* from, int bytes) { emulated_cp_async(to, from, 4, bytes); }
DEVICE void end_copies() { emulated_cp_async_wait_all(); }
#endif
