// Dropout masks, as a hash of the element's global index. They are the CPU's, bit for bit.

// The index in the whole tensor of a local one.
DEVICE i64 global_index(const Held& held, i64 local) {
    return held.start + local + (local < held.first_length ? 0 : held.gap);
}

// The hash with one more number, by SplitMix64's output function.
DEVICE u64 hashed(u64 key, i64 number) {
    u64 x = key + ((u64)number + 1) * 0x9e3779b97f4a7c15ull;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ x >> 27) * 0x94d049bb133111ebull;
    return x ^ x >> 31;
}

// What the element at this index of the row with this key is multiplied by.
DEVICE float kept(const Draw& draw, u64 row, i64 index) {
    u32 x = ((u32)index ^ (u32)row) * 0x9e3779b1u;
    x = ((x ^ x >> 16) + (u32)(row >> 32)) * 0x7feb352du;
    x = (x ^ x >> 15) * 0x846ca68bu;
    return (x ^ x >> 16) >= draw.threshold ? draw.scale : 0.0f;
}
