// What every module starts with: elements of any type, loops over strided tensors, and the record of a fault.
//
// The structs and enums that are not defined here are generated from the Rust side. So is each kernel's entry point,
// which calls the function of the same name with THREADS threads to a block.

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define EACH(i) UNROLL for (int i = 0; i < 4; i++)
// Items are dealt out to all threads of the grid, or to its blocks, however few those are.
#define THREAD_LOOP(i, count) \
    for (i64 i = (i64)blockIdx.x * THREADS + threadIdx.x; i < (count); i += (i64)gridDim.x * THREADS)
#define BLOCK_LOOP(i, count) for (i64 i = blockIdx.x; i < (count); i += gridDim.x)

template <class T> DEVICE T least(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE T most(T a, T b) { return a > b ? a : b; }
DEVICE i64 parts_of(i64 length, i64 size) { return (length + size - 1) / size; }
DEVICE float infinity() { return __uint_as_float(0x7f800000u); }

// These give NaN if either side is, as in PyTorch.
DEVICE float larger(float a, float b) { return a > b || a != a ? a : b; }
DEVICE float smaller(float a, float b) { return a < b || a != a ? a : b; }

DEVICE float fold(Fold how, float a, float b) {
    return how == Fold::Sum ? a + b : how == Fold::Max ? larger(a, b) : smaller(a, b);
}

DEVICE i64 fold(Fold how, i64 a, i64 b) {
    return how == Fold::Sum ? (i64)((u64)a + (u64)b) : how == Fold::Max ? most(a, b) : least(a, b);
}

DEVICE float identity(Fold how) { return how == Fold::Sum ? 0.0f : how == Fold::Max ? -infinity() : infinity(); }

DEVICE float from_bf16(u16 bits) { return __uint_as_float((u32)bits << 16); }

DEVICE u16 to_bf16(float x) {
#if __CUDA_ARCH__ >= 800
    u16 bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
#else
    const u32 bits = __float_as_uint(x);
    return (u16)(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
#endif
}

DEVICE float from_f16(u16 bits) {
#ifdef __CUDA_ARCH__
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
#else
    const u32 sign = (u32)(bits & 0x8000) << 16, rest = bits & 0x7fff;
    if (rest < 0x400) return __uint_as_float(sign | __float_as_uint((float)rest / 16777216.0f));
    return __uint_as_float(sign | ((rest << 13) + (rest < 0x7c00 ? 0x38000000u : 0x70000000u)));
#endif
}

DEVICE u16 to_f16(float x) {
#ifdef __CUDA_ARCH__
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
#else
    const u32 sign = __float_as_uint(x) >> 16 & 0x8000, rest = __float_as_uint(x) & 0x7fffffff;
    if (x != x) return 0x7fff;
    if (rest >= 0x47800000u) return (u16)(sign | 0x7c00);
    if (rest < 0x38800000u) return (u16)(sign | (u32)rintf(fabsf(x) * 16777216.0f));
    return (u16)(sign | (rest - 0x38000000u + 0xfff + (rest >> 13 & 1)) >> 13);
#endif
}

// An element's type is an argument, and no template parameter: all threads branch alike, memory sets the pace, and
// each kernel is compiled once for every mix of types.
DEVICE bool is_float(Data x) { return x.type == Type::F32 || x.type == Type::Bf16 || x.type == Type::F16; }

DEVICE float load(Data x, i64 at) {
    if (x.type == Type::F32) return ((const float*)x.bytes)[at];
    const u16 bits = ((const u16*)x.bytes)[at];
    return x.type == Type::Bf16 ? from_bf16(bits) : from_f16(bits);
}

DEVICE void store(Data x, i64 at, float value) {
    if (x.type == Type::F32) ((float*)x.bytes)[at] = value;
    else ((u16*)x.bytes)[at] = x.type == Type::Bf16 ? to_bf16(value) : to_f16(value);
}

DEVICE i64 load_integer(Data x, i64 at) {
    if (x.type == Type::I64) return ((const i64*)x.bytes)[at];
    if (x.type == Type::I32) return ((const int*)x.bytes)[at];
    const u8 byte = ((const u8*)x.bytes)[at];
    return x.type == Type::Bool ? byte != 0 : byte;
}

// A value that is too large wraps around.
DEVICE void store_integer(Data x, i64 at, i64 value) {
    if (x.type == Type::I64) ((i64*)x.bytes)[at] = value;
    else if (x.type == Type::I32) ((u32*)x.bytes)[at] = (u32)value;
    else ((u8*)x.bytes)[at] = x.type == Type::Bool ? value != 0 : (u8)value;
}

// Four elements, which move in one access where they are neighbours and aligned.
struct alignas(16) Quad {
    float at[4];
    DEVICE float& operator[](int i) { return at[i]; }
    DEVICE float operator[](int i) const { return at[i]; }
};

// Four elements, `step` apart. Only so many as `count` says are read, and the others are zero.
DEVICE Quad load4(Data x, i64 first, i64 step, i64 count) {
    Quad quad = {};
    const bool whole = step == 1 && count >= 4;
    if (x.type == Type::F32) {
        const float* from = (const float*)x.bytes + first;
        if (whole && (u64)from % 16 == 0) return *(const Quad*)from;
        EACH(i) if (i < count) quad[i] = from[i * step];
        return quad;
    }
    const u16* from = (const u16*)x.bytes + first;
    u64 bits = 0;
    if (whole && (u64)from % 8 == 0) {
        bits = *(const u64*)from;
    } else {
        EACH(i) if (i < count) bits |= (u64)from[i * step] << 16 * i;
    }
    EACH(i) quad[i] = x.type == Type::Bf16 ? from_bf16((u16)(bits >> 16 * i)) : from_f16((u16)(bits >> 16 * i));
    return quad;
}

DEVICE void store4(Data x, i64 first, i64 step, i64 count, Quad quad) {
    const bool whole = step == 1 && count >= 4;
    if (x.type == Type::F32) {
        float* to = (float*)x.bytes + first;
        if (whole && (u64)to % 16 == 0) {
            *(Quad*)to = quad;
        } else {
            EACH(i) if (i < count) to[i * step] = quad[i];
        }
        return;
    }
    u16* to = (u16*)x.bytes + first;
    u64 bits = 0;
    EACH(i) bits |= (u64)(x.type == Type::Bf16 ? to_bf16(quad[i]) : to_f16(quad[i])) << 16 * i;
    if (whole && (u64)to % 8 == 0) {
        *(u64*)to = bits;
    } else {
        EACH(i) if (i < count) to[i * step] = (u16)(bits >> 16 * i);
    }
}

// Divides `index`, and returns the remainder. Below 2^31 that takes only a multiplication.
DEVICE i64 take(i64& index, Divisor by) {
    const i64 whole = index;
    if ((whole | by.value) >> 31 == 0) index = (__umulhi((u32)whole, by.magic) + (u32)whole) >> by.shift;
    else index = (i64)((u64)whole / (u64)by.value);
    return whole - index * by.value;
}

// Where an item of a walk starts in each of N tensors, and the elements from there to the end of its row.
template <int N> struct Place {
    i64 at[N];
    i64 left;
};

template <int N> DEVICE Place<N> place(const Walk& walk, i64 item) {
    Place<N> found;
    const i64 column = (walk.dims > 1 ? take(item, walk.lengths[0]) : item) * walk.grain;
    found.left = walk.row - column;
    UNROLL for (int n = 0; n < N; n++) found.at[n] = column * walk.strides[0][n];
    _Pragma("unroll 1") for (int dim = 1; dim < walk.dims; dim++) {
        const i64 index = dim + 1 < walk.dims ? take(item, walk.lengths[dim]) : item;
        UNROLL for (int n = 0; n < N; n++) found.at[n] += index * walk.strides[dim][n];
    }
    return found;
}

// Records bad input, unless some is on record already. The kernel goes on, and stays within its tensors.
DEVICE void report(Alarm alarm, Cause cause, i64 value, i64 bound) {
    Fault* fault = (Fault*)alarm.record;
    if (atomicCAS(&fault->instruction, 0, alarm.instruction) != 0) return;
    fault->cause = cause;
    fault->value = value;
    fault->bound = bound;
}
