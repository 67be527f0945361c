// The two products of attention on Hopper, where a block's four warps start one together and do other work while it runs.
//
// One instruction multiplies 64 x 16 by 16 x 64. Each warp has 16 rows of it, in the registers that mma.cuh describes. The right
// side is read from shared memory, and the left side may be. The emulator has its own version of each instruction.

static_assert(THREADS == 128 && TILE == 64, "a block is one warpgroup, and a tile is one instruction's side");

#ifdef __CUDA_ARCH__
// The launch gives a block SHARED_BYTES, which is more than a variable may have.
template <class T> DEVICE T& shared_room() {
    static_assert(sizeof(T) <= SHARED_BYTES, "the launch must give the room");
    extern __shared__ __align__(1024) char room[];
    return *(T*)room;
}

#define WGMMA "wgmma.mma_async.sync.aligned.m64n64k16.f32." HALF "." HALF \
    " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15," \
    " %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
#define QUAD(quad) "+f"(quad.at[0]), "+f"(quad.at[1]), "+f"(quad.at[2]), "+f"(quad.at[3])
#define SUMS(sums) QUAD(sums[0]), QUAD(sums[1]), QUAD(sums[2]), QUAD(sums[3]), QUAD(sums[4]), QUAD(sums[5]), QUAD(sums[6]), QUAD(sums[7])

// The 8 quads of sums are replaced, unless it `adds`.
DEVICE void begin_product(Quad* sums, u64 left, u64 right, bool adds) {
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %34, 0; " WGMMA "%32, %33, adds, 1, 1, 0, 0; }"
                 : SUMS(sums)
                 : "l"(left), "l"(right), "r"((int)adds));
}

// The right side's rows in memory are its columns, unless it is TRANSPOSED.
template <int TRANSPOSED> DEVICE void begin_product(Quad* sums, const Fragment& left, u64 right, bool adds) {
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %37, 0; " WGMMA "{%32, %33, %34, %35}, %36, adds, 1, 1, %38; }"
                 : SUMS(sums)
                 : "r"(left.at[0]), "r"(left.at[1]), "r"(left.at[2]), "r"(left.at[3]), "l"(right), "r"((int)adds), "n"(TRANSPOSED));
}

// A group of products stands between these two.
DEVICE void open_group() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int LATER> DEVICE void wait_group() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATER) : "memory"); }

// The compiler may not move the work on these registers past this point.
DEVICE void pin(Quad& quad) { asm volatile("" : QUAD(quad)::"memory"); }
DEVICE void pin(Fragment& left) { asm volatile("" : "+r"(left.at[0]), "+r"(left.at[1]), "+r"(left.at[2]), "+r"(left.at[3])::"memory"); }

// Lets the tensor cores see what this thread has put in shared memory.
DEVICE void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
#else
alignas(1024) static char emulated_room[SHARED_BYTES];

template <class T> DEVICE T& shared_room() {
    static_assert(sizeof(T) <= SHARED_BYTES, "the launch must give the room");
    return *(T*)emulated_room;
}

DEVICE u32 shared_address(const void* pointer) { return (u32)((const char*)pointer - emulated_room); }

DEVICE void begin_product(Quad* sums, u64 left, u64 right, bool adds) {
    emulated_wgmma_m64n64k16(sums->at, emulated_room, nullptr, left, right, adds, false, IS_BF16 ? from_bf16 : from_f16);
}

template <int TRANSPOSED> DEVICE void begin_product(Quad* sums, const Fragment& left, u64 right, bool adds) {
    emulated_wgmma_m64n64k16(sums->at, emulated_room, left.at, 0, right, adds, TRANSPOSED, IS_BF16 ? from_bf16 : from_f16);
}

DEVICE void open_group() {}
DEVICE void commit_group() { emulated_wgmma_commit_group(); }
template <int LATER> DEVICE void wait_group() { emulated_wgmma_wait_group(LATER); }
DEVICE void pin(Quad&) {}
DEVICE void pin(Fragment&) {}
DEVICE void publish() {}
#endif

// All that was fetched has come. A warp must first have awaited all its products, and the tiles that those read are then free.
#define AWAIT_TILES() (end_copies(), publish(), __syncthreads())

// Names to the tensor cores the part of a tile that starts at a row and a column. Its start and its stride count in 16 bytes.
//
// The stride is from 8 rows to the next 8. The field of the leading offset gets the same, and is unused: an instruction stays
// within one strip.
DEVICE u64 descriptor(Tile& tile, int row, int column) {
    constexpr u32 STRIDE = 8 * 128 / 16;
    constexpr u32 LEADING_OFFSET = STRIDE << 16;
    constexpr u32 SWIZZLED_BY_128 = 1 << 30;
    const u32 within = (column / 64 * TILE * 64 + row * 64 + column % 64) / 8;
    const u32 start = shared_address(&tile) / 16 % (1 << 14) + within;
    return (u64)(SWIZZLED_BY_128 | STRIDE) << 32 | (start + LEADING_OFFSET);
}

template <class Sums> DEVICE void pin_all(Sums& sums) { EACH_OF(quad, sizeof sums / sizeof(Quad)) pin(sums.quads[quad]); }

// Waits for all groups but so many of the latest, and so for these sums.
template <int LATER, class Sums> DEVICE void await(Sums& sums) {
    wait_group<LATER>();
    pin_all(sums);
}

// Each of these three starts a group. The first two multiply the own lines with a tile's.
DEVICE void begin_dots(Scores& dots, Tile& own, Tile& others) {
    open_group();
    EACH_OF(step, WIDTH / 16) begin_product(dots.quads, descriptor(own, 0, 16 * step), descriptor(others, 0, 16 * step), step > 0);
    commit_group();
}

DEVICE void begin_dots(Scores& dots, const Lines& own, Tile& others) {
    open_group();
    EACH_OF(step, WIDTH / 16) begin_product<0>(dots.quads, own.steps[step], descriptor(others, 0, 16 * step), step > 0);
    commit_group();
}

// Adds a tile's lines by these weights.
DEVICE void begin_gather(Slab& slab, Weights weights, Tile& tile) {
    pin_all(slab);
    EACH_OF(step, TILE / 16) pin(weights.steps[step]);
    open_group();
    EACH_OF(step, TILE / 16) EACH_OF(strip, WIDTH / 64) {
        begin_product<1>(slab.quads + 8 * strip, weights.steps[step], descriptor(tile, 16 * step, 64 * strip), true);
    }
    commit_group();
}

// A tile of keys with their values, or of queries with their results' gradients. One stage fills while the other is read.
struct Stage {
    Tile first, second;
};

// Starts to fetch those of some keys that come `after` so many.
DEVICE void fetch_keys(Stage& stage, const Attention& a, Keys keys, int after) {
    const Keys rest = {keys.start + after, keys.end, key_at(a, keys, after), keys.in_ring};
    fetch(stage.first, rows_of(a, rest, key_tensor(a, rest), a.width));
    fetch(stage.second, rows_of(a, rest, value_tensor(a, rest), a.value_width));
}
