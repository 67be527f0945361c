// CUDA C for the host's compiler: the subset that the kernels keep to, and no header that NVRTC would lack.

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __constant__ const
// One block runs at a time.
#define __shared__ static

// Not all zero, so that it does not lie among the shared memory.
static emulated_thread emulated = {{1, 1, 1}};
#define threadIdx (static_cast<const emulated_dim3 &>(emulated.thread))
#define blockIdx (static_cast<const emulated_dim3 &>(emulated.block))
#define blockDim (static_cast<const emulated_dim3 &>(emulated.threads))
#define gridDim (static_cast<const emulated_dim3 &>(emulated.blocks))
static const int warpSize = 32;
typedef __SIZE_TYPE__ size_t;

#define __syncthreads() emulated.barrier(__LINE__)
#define __trap() emulated.trap(EMULATED_LAUNCH_FAILED, "the kernel has trapped", __LINE__)
#define __shfl_xor_sync(mask, value, lanes) emulated_shuffle(mask, value, lanes, __LINE__)
template <class T> static inline T emulated_shuffle(unsigned mask, T value, int lanes, int line) {
    static_assert(sizeof(T) == 4 || sizeof(T) == 8, "a shuffle moves 32 or 64 bits");
    if (mask != 0xffffffffu) emulated.trap(EMULATED_LAUNCH_FAILED, "only shuffles with a full mask are emulated", line);
    unsigned long long bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    bits = emulated.shuffle(bits, lanes, line);
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

#define EMULATED_REDUCE(name, is_better)                                                  \
    static inline int name(unsigned mask, int value) {                                    \
        for (int lanes = 1; lanes < warpSize; lanes *= 2) {                               \
            const int other = __shfl_xor_sync(mask, value, lanes);                        \
            if (other is_better value) value = other;                                     \
        }                                                                                 \
        return value;                                                                     \
    }
EMULATED_REDUCE(__reduce_min_sync, <)
EMULATED_REDUCE(__reduce_max_sync, >)

// Threads take turns only at barriers and shuffles, so plain code is atomic.
#define EMULATED_INTEGER(T)                                                                                    \
    static inline T min(T a, T b) { return a < b ? a : b; }                                                    \
    static inline T max(T a, T b) { return a < b ? b : a; }
#define EMULATED_ATOMICS(T)                                                                                    \
    static inline T atomicExch(T *at, T value) { T old = *at; *at = value; return old; }                       \
    static inline T atomicCAS(T *at, T expected, T value) { return atomicExch(at, *at == expected ? value : *at); } \
    static inline T atomicAdd(T *at, T value) { return atomicExch(at, *at + value); }                          \
    static inline T atomicMax(T *at, T value) { return atomicExch(at, max(*at, value)); }                      \
    static inline T atomicMin(T *at, T value) { return atomicExch(at, min(*at, value)); }
EMULATED_INTEGER(int)
EMULATED_INTEGER(unsigned)
EMULATED_INTEGER(long long)
EMULATED_INTEGER(unsigned long long)
EMULATED_ATOMICS(int)
EMULATED_ATOMICS(unsigned)
EMULATED_ATOMICS(unsigned long long)

#define EMULATED_BITS(name, To, From) \
    static inline To name(From from) { To to; __builtin_memcpy(&to, &from, sizeof to); return to; }
EMULATED_BITS(__float_as_uint, unsigned, float)
EMULATED_BITS(__float_as_int, int, float)
EMULATED_BITS(__uint_as_float, float, unsigned)
EMULATED_BITS(__int_as_float, float, int)
EMULATED_BITS(__double_as_longlong, long long, double)
EMULATED_BITS(__longlong_as_double, double, long long)

static inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
static inline int abs(int x) { return __builtin_abs(x); }
static inline long long llabs(long long x) { return __builtin_llabs(x); }

#define EMULATED_UNARY(name)                                                       \
    extern "C" double name(double) noexcept;                                       \
    extern "C" float name##f(float) noexcept;                                      \
    static inline float name(float x) { return name##f(x); }
#define EMULATED_BINARY(name)                                                      \
    extern "C" double name(double, double) noexcept;                               \
    extern "C" float name##f(float, float) noexcept;                               \
    static inline float name(float a, float b) { return name##f(a, b); }
EMULATED_UNARY(acos) EMULATED_UNARY(acosh) EMULATED_UNARY(asin) EMULATED_UNARY(asinh) EMULATED_UNARY(atan)
EMULATED_UNARY(atanh) EMULATED_UNARY(cbrt) EMULATED_UNARY(ceil) EMULATED_UNARY(cos) EMULATED_UNARY(cosh)
EMULATED_UNARY(erf) EMULATED_UNARY(erfc) EMULATED_UNARY(exp) EMULATED_UNARY(exp2) EMULATED_UNARY(expm1)
EMULATED_UNARY(fabs) EMULATED_UNARY(floor) EMULATED_UNARY(log) EMULATED_UNARY(log10) EMULATED_UNARY(log1p)
EMULATED_UNARY(log2) EMULATED_UNARY(nearbyint) EMULATED_UNARY(rint) EMULATED_UNARY(round) EMULATED_UNARY(sin)
EMULATED_UNARY(sinh) EMULATED_UNARY(sqrt) EMULATED_UNARY(tan) EMULATED_UNARY(tanh) EMULATED_UNARY(trunc)
EMULATED_BINARY(atan2) EMULATED_BINARY(copysign) EMULATED_BINARY(fmax) EMULATED_BINARY(fmin) EMULATED_BINARY(fmod)
EMULATED_BINARY(pow)
extern "C" double fma(double, double, double) noexcept;
extern "C" float fmaf(float, float, float) noexcept;
extern "C" void sincos(double, double *, double *) noexcept;
extern "C" void sincosf(float, float *, float *) noexcept;
static inline float rsqrtf(float x) { return 1 / sqrtf(x); }
static inline double rsqrt(double x) { return 1 / sqrt(x); }
#define EMULATED_FLOAT(T)                                                          \
    static inline T min(T a, T b) { return fmin(a, b); }                           \
    static inline T max(T a, T b) { return fmax(a, b); }                           \
    static inline bool isnan(T x) { return __builtin_isnan(x); }                   \
    static inline bool isinf(T x) { return __builtin_isinf(x); }                   \
    static inline bool isfinite(T x) { return __builtin_isfinite(x); }             \
    static inline bool signbit(T x) { return __builtin_signbit(x); }
EMULATED_FLOAT(float)
EMULATED_FLOAT(double)

// The compiler's checks of alignment and of an array's index call these, with the place in the source first.
struct emulated_place {
    const char *file;
    unsigned line;
};
#pragma GCC visibility push(hidden)
extern "C" __attribute__((no_sanitize("undefined"))) void __ubsan_handle_type_mismatch_v1_abort(void *place, void *) {
    emulated.trap(EMULATED_MISALIGNED_ADDRESS, "a misaligned address", ((emulated_place *)place)->line);
    __builtin_trap();
}
extern "C" __attribute__((no_sanitize("undefined"))) void __ubsan_handle_out_of_bounds_abort(void *place, void *) {
    emulated.trap(EMULATED_ILLEGAL_ADDRESS, "an index beyond its array", ((emulated_place *)place)->line);
    __builtin_trap();
}
extern "C" char __bss_start[], _end[];
#pragma GCC visibility pop

template <class Argument> Argument emulated_argument(void (*)(Argument));
constexpr unsigned emulated_bound(unsigned threads = 1024, unsigned = 0) { return threads; }
template <auto kernel> static void emulated_run(const void *argument) {
    kernel(*static_cast<const decltype(emulated_argument(kernel)) *>(argument));
}
#define EMULATED_KERNEL(name, ...) \
    {#name, emulated_run<name>, &emulated, sizeof emulated_argument(name), emulated_bound(__VA_ARGS__), __bss_start, _end},
