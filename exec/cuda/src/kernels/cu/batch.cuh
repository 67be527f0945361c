// Tensors that are whole, aligned quads. A thread asks for four of them before it looks at any, since memory reaches its
// bandwidth only with that many bytes on their way.
//
// A batch is the quads `first`, `first + THREADS` and so on, as far as they come before `end`.

static_assert(BATCH_QUADS == 4 * THREADS, "a block takes a batch for each thread");

struct alignas(16) Words {
    u32 at[4];
};

struct alignas(8) HalfWords {
    u32 at[2];
};

// A batch as it lies in memory. A 16-bit type fills half of it.
struct Fetched {
    Words quads[4];
};

struct Batch {
    Quad quads[4];
};

DEVICE Fetched fetch_batch(Data x, i64 first, i64 end) {
    Fetched fetched = {};
    const int left = (int)least<i64>(end - first, BATCH_QUADS);
    if (x.type == Type::F32) {
        EACH(k) if (k * THREADS < left) fetched.quads[k] = ((const Words*)x.bytes + first)[k * THREADS];
        return fetched;
    }
    EACH(k) if (k * THREADS < left) {
        const HalfWords half = ((const HalfWords*)x.bytes + first)[k * THREADS];
        fetched.quads[k] = {{half.at[0], half.at[1]}};
    }
    return fetched;
}

DEVICE Batch widened(const Fetched& fetched, Type type) {
    Batch batch;
    const auto bits = [&](int k, int i) { return (u16)(fetched.quads[k].at[i / 2] >> i % 2 * 16); };
    if (type == Type::F32) {
        EACH(k) EACH(i) batch.quads[k][i] = __uint_as_float(fetched.quads[k].at[i]);
    } else if (type == Type::Bf16) {
        EACH(k) EACH(i) batch.quads[k][i] = from_bf16(bits(k, i));
    } else {
        EACH(k) EACH(i) batch.quads[k][i] = from_f16(bits(k, i));
    }
    return batch;
}

template <u16 (*NARROWED)(float)> DEVICE void store_narrow(HalfWords* to, int left, const Batch& batch) {
    EACH(k) if (k * THREADS < left) {
        const Quad& x = batch.quads[k];
        to[k * THREADS] = {{NARROWED(x[0]) | (u32)NARROWED(x[1]) << 16, NARROWED(x[2]) | (u32)NARROWED(x[3]) << 16}};
    }
}

DEVICE void store_batch(Data out, i64 first, i64 end, const Batch& batch) {
    const int left = (int)least<i64>(end - first, BATCH_QUADS);
    if (out.type == Type::F32) {
        EACH(k) if (k * THREADS < left) ((Quad*)out.bytes + first)[k * THREADS] = batch.quads[k];
    } else if (out.type == Type::Bf16) {
        store_narrow<to_bf16>((HalfWords*)out.bytes + first, left, batch);
    } else {
        store_narrow<to_f16>((HalfWords*)out.bytes + first, left, batch);
    }
}
