//! NCCL's types, and its arithmetic.

use bytemuck::Pod;
use half::{bf16, f16};

/// The bytes of each `ncclDataType_t`.
pub(super) const WIDTHS: [usize; 10] = [1, 1, 4, 4, 8, 8, 2, 4, 8, 2];
/// `ncclSum`, `ncclProd`, `ncclMax` and `ncclMin`.
pub(super) const REDUCTIONS: usize = 4;

/// Reduces as a ring does: from the rank after the one that ends up with the result, rounding after each term.
pub(super) fn around_ring(terms: &[&[u8]], last: usize, dtype: usize, reduction: usize) -> Vec<u8> {
    macro_rules! integers {
        ($type:ty) => {
            fold(terms, last, [<$type>::wrapping_add, <$type>::wrapping_mul, <$type>::max, <$type>::min][reduction])
        };
    }
    macro_rules! floats {
        ($type:ty) => {{
            let ways: [fn($type, $type) -> $type; REDUCTIONS] =
                [|a, b| a + b, |a, b| a * b, <$type>::max, <$type>::min];
            fold(terms, last, ways[reduction])
        }};
    }
    match dtype {
        0 => integers!(i8),
        1 => integers!(u8),
        2 => integers!(i32),
        3 => integers!(u32),
        4 => integers!(i64),
        5 => integers!(u64),
        6 => floats!(f16),
        7 => floats!(f32),
        8 => floats!(f64),
        _ => floats!(bf16),
    }
}

fn fold<T: Pod>(terms: &[&[u8]], last: usize, combine: fn(T, T) -> T) -> Vec<u8> {
    let mut ring = terms.iter().cycle().skip(last + 1).take(terms.len());
    let mut result = ring.next().map_or_else(Vec::new, |first| first.to_vec());
    for term in ring {
        for (sum, term) in result.chunks_exact_mut(size_of::<T>()).zip(term.chunks_exact(size_of::<T>())) {
            let value = combine(bytemuck::pod_read_unaligned(sum), bytemuck::pod_read_unaligned(term));
            sum.copy_from_slice(bytemuck::bytes_of(&value));
        }
    }
    result
}
