//! The parts that the arguments of many kernels have.

use shardwright_ir::{DType, MAX_DIMS, Reduction, Shape};

use super::abi::{enums, structs};
use super::{Address, Operand, THREADS};

/// The dims of a walk: those of a tensor, and a few for the factors of split ones.
pub(super) const WALK_DIMS: usize = MAX_DIMS + 2;

/// The quads that a block of a dense kernel takes at a time.
pub(super) const BATCH_QUADS: usize = 4 * THREADS;

enums! {
    Type { F32, Bf16, F16, I32, I64, U8, Bool }
    Fold { Sum, Max, Min }
}

structs! {
    /// Elements. The address of those that are absent is zero.
    Data { bytes: Address, r#type: Type }

    /// A number, with what it takes to divide by it through a multiplication.
    Divisor { value: usize, magic: u32, shift: u32 }

    /// An index space with the strides of up to four tensors, minor dim first. An item is `grain` elements of a row.
    Walk { dims: i32, grain: usize, row: usize, items: usize, lengths: [Divisor; WALK_DIMS], strides: [[usize; 4]; WALK_DIMS] }

    /// How a block's threads share lines: `size` of them to a line, `stride` threads apart. Both are powers of two.
    Teams { stride: i32, size: i32, lines: usize }
}

impl Data {
    pub(super) const NONE: Self = Self::floats(0);

    pub(super) const fn floats(bytes: Address) -> Self {
        Self { bytes, r#type: Type::F32 }
    }

    pub(super) fn new(bytes: Address, dtype: DType) -> Self {
        let r#type = match dtype {
            DType::Bf16 => Type::Bf16,
            DType::F16 => Type::F16,
            DType::I32 => Type::I32,
            DType::I64 => Type::I64,
            DType::U8 => Type::U8,
            DType::Bool => Type::Bool,
            _ => Type::F32,
        };
        Self { bytes, r#type }
    }

    /// Whether its quads can move in one access each.
    pub(super) fn is_aligned(self) -> bool {
        self.bytes.is_multiple_of(16)
    }

    pub(super) fn optional(operand: Option<&Operand>) -> Self {
        operand.map_or(Self::NONE, Operand::data)
    }
}

impl From<Reduction> for Fold {
    fn from(reduction: Reduction) -> Self {
        match reduction {
            Reduction::Max => Self::Max,
            Reduction::Min => Self::Min,
            _ => Self::Sum,
        }
    }
}

impl From<usize> for Divisor {
    /// By Granlund and Montgomery's method. Zero counts as one, since nothing is divided where a length is zero.
    fn from(value: usize) -> Self {
        let (value, shift) = (value.max(1), value.max(1).next_power_of_two().ilog2());
        let magic = (((1u128 << shift) - value as u128) << 32) / value as u128 + 1;
        Self { value, magic: magic as u32, shift }
    }
}

/// One dim of an index space: its length, and each tensor's stride along it.
pub(super) type Dim = (usize, [usize; 4]);

/// The strides of a row-major tensor when it is broadcast to `dims` dims: 0 along a dim that it lacks or has one of.
pub(super) fn strides(shape: &[usize], dims: usize) -> Shape {
    let stride = |dim: usize| if shape[dim] == 1 { 0 } else { shape[dim + 1..].iter().product() };
    std::iter::repeat_n(0, dims - shape.len()).chain((0..shape.len()).map(stride)).collect()
}

/// The dims of an index space, major first, for tensors of these shapes that are broadcast to it.
pub(super) fn broadcast(shape: &[usize], tensors: &[&[usize]]) -> Vec<Dim> {
    let all: Vec<Shape> = tensors.iter().map(|tensor| strides(tensor, shape.len())).collect();
    let along = |dim: usize| std::array::from_fn(|tensor| all.get(tensor).map_or(0, |strides| strides[dim]));
    shape.iter().enumerate().map(|(dim, &length)| (length, along(dim))).collect()
}

/// The same space in as few dims as can be, minor first. There is at least one.
pub(super) fn merged(dims: &[Dim]) -> Vec<Dim> {
    if dims.iter().any(|dim| dim.0 == 0) {
        return vec![(0, [0; 4])];
    }
    let mut merged: Vec<Dim> = Vec::with_capacity(dims.len());
    for &(length, steps) in dims.iter().rev().filter(|dim| dim.0 != 1) {
        match merged.last_mut() {
            Some((inner, inner_steps)) if inner_steps.map(|step| step * *inner) == steps => *inner *= length,
            _ => merged.push((length, steps)),
        }
    }
    if merged.is_empty() { vec![(1, [0; 4])] } else { merged }
}

impl Walk {
    /// Over these dims, major first.
    pub(super) fn new(dims: &[Dim], grain: usize) -> Self {
        let dims = merged(dims);
        let length = |dim: usize| dims.get(dim).map_or(1, |own| own.0.div_ceil(if dim == 0 { grain } else { 1 }));
        Self {
            dims: dims.len() as i32,
            grain,
            row: dims[0].0,
            items: (0..dims.len()).map(length).product(),
            lengths: std::array::from_fn(|dim| length(dim).into()),
            strides: std::array::from_fn(|dim| dims.get(dim).map_or([0; 4], |own| own.1)),
        }
    }

    /// Whether it is one row of whole quads, and this tensor has its elements side by side.
    pub(super) fn is_dense_in(&self, tensor: usize) -> bool {
        self.dims == 1 && self.row.is_multiple_of(4) && self.strides[0][tensor] == 1
    }
}

impl Teams {
    /// For lines of so many items, where `neighbours` lines in a row start next to each other in memory.
    pub(super) fn new(lines: usize, items: usize, neighbours: usize) -> Self {
        let stride = neighbours.next_power_of_two().min(32);
        let size = items.div_ceil(2).next_power_of_two().min(THREADS / stride);
        Self { stride: stride as i32, size: size as i32, lines }
    }

    pub(super) fn in_block(self) -> usize {
        THREADS / self.size as usize
    }

    pub(super) fn blocks(self) -> usize {
        self.lines.div_ceil(self.in_block())
    }
}

/// The most bytes, up to 16, that can move at a time if all of these must be multiples of it.
pub(super) fn unit(multiples: impl IntoIterator<Item = u64>) -> usize {
    1 << multiples.into_iter().fold(16, |all, one| all | one).trailing_zeros()
}

#[cfg(test)]
mod tests {
    use super::Divisor;

    #[test]
    fn a_multiplication_divides_every_index_below_two_to_the_31() {
        const LAST: usize = (1 << 31) - 1;
        for value in (1..300).chain([641, 65_535, 65_537, 1 << 30, (1 << 30) + 1, LAST]) {
            let Divisor { magic, shift, .. } = value.into();
            let top = LAST / value * value;
            for index in [0, 1, value - 1, value, top - 1, top, LAST] {
                let high = ((index as u64 * u64::from(magic)) >> 32) as u32;
                assert_eq!(((high + index as u32) >> shift) as usize, index / value, "{index} / {value}");
            }
        }
    }
}
