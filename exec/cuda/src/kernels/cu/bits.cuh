// Elements that only move, in units of 1, 2, 4, 8 or 16 bytes.

DEVICE u64 load_bits(const char* from, i64 at, int unit) {
    if (unit == 8) return ((const u64*)from)[at];
    if (unit == 4) return ((const u32*)from)[at];
    return unit == 2 ? ((const u16*)from)[at] : ((const u8*)from)[at];
}

DEVICE void store_bits(char* to, i64 at, int unit, u64 bits) {
    if (unit == 8) ((u64*)to)[at] = bits;
    else if (unit == 4) ((u32*)to)[at] = (u32)bits;
    else if (unit == 2) ((u16*)to)[at] = (u16)bits;
    else ((u8*)to)[at] = (u8)bits;
}

struct alignas(16) Sixteen {
    u64 low, high;
};

// Copies a unit, or writes zeros if `source` is negative.
DEVICE void move_unit(char* to, i64 target, const char* from, i64 source, int unit) {
    if (unit < 16) return store_bits(to, target, unit, source < 0 ? 0 : load_bits(from, source, unit));
    Sixteen bits = {};
    if (source >= 0) bits = ((const Sixteen*)from)[source];
    ((Sixteen*)to)[target] = bits;
}
