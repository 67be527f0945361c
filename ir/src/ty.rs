//! Tensor types: sizes that are fixed or bounded, and the factors of each dim.

use std::fmt;

use smallvec::SmallVec;

use crate::error::ensure;
use crate::shared::Shared;
use crate::{DType, Error, Quantization};

/// The most dims that a tensor may have.
pub const MAX_DIMS: usize = 8;
/// The most elements that a tensor may have. Sums of byte counts over a whole graph then fit in 64 bits.
pub const MAX_ELEMENTS: usize = 1 << 44;

/// A length for each dim.
pub type Shape = SmallVec<[usize; MAX_DIMS]>;

/// The length of a dim: a constant, or a run-time size with a bound, made by [`Builder::size`](crate::Builder::size).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Size {
    bound: usize,
    symbol: Option<u8>,
}

impl Size {
    pub(crate) fn bounded(symbol: u8, bound: usize) -> Self {
        Self { bound, symbol: Some(symbol) }
    }

    /// The constant, or the largest value allowed. Shard boundaries and buffers follow this.
    pub fn bound(self) -> usize {
        self.bound
    }

    /// For a run-time size, its index in [`Graph::sizes`](crate::Graph::sizes).
    pub fn symbol(self) -> Option<usize> {
        self.symbol.map(usize::from)
    }

    /// The length when the run-time sizes have these values. A size with no value is at its bound.
    pub fn at(self, sizes: &[usize]) -> usize {
        self.symbol().and_then(|symbol| sizes.get(symbol)).map_or(self.bound, |&size| size.min(self.bound))
    }
}

impl From<usize> for Size {
    fn from(bound: usize) -> Self {
        Self { bound, symbol: None }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.symbol.is_some() { "<=" } else { "" }, self.bound)
    }
}

/// An element type and a size for each dim. It prints as `f32[4, <=128, 3x3x64]`.
///
/// A dim may be known to be a product of factors, such as KV groups, heads and a head's width. Finishing a graph finds
/// them, and they tell the rules where a split keeps whole heads together.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TensorType {
    dtype: DType,
    dims: Shared<Dims>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Dims {
    sizes: SmallVec<[Size; 4]>,
    /// Factor boundaries as (dim, product of the factors after the boundary), ascending. Within a dim, each divides
    /// the next.
    cuts: SmallVec<[(usize, usize); 2]>,
    quantization: Option<Quantization>,
}

impl TensorType {
    /// A type with no known factors. Fails past [`MAX_DIMS`] or [`MAX_ELEMENTS`].
    pub fn new(dtype: DType, sizes: impl IntoIterator<Item = impl Into<Size>>) -> Result<Self, Error> {
        let ty = Self {
            dtype,
            dims: Shared::new(Dims {
                sizes: sizes.into_iter().map(Into::into).collect(),
                cuts: SmallVec::new(),
                quantization: None,
            }),
        };
        ensure!(
            ty.dims.sizes.len() <= MAX_DIMS,
            "a tensor has {} dims, and the limit is {MAX_DIMS}",
            ty.dims.sizes.len()
        );
        let elements = ty.dims.sizes.iter().try_fold(1usize, |product, size| product.checked_mul(size.bound.max(1)));
        ensure!(elements.is_some_and(|n| n <= MAX_ELEMENTS), "{ty} has more than the limit of 2^44 elements");
        Ok(ty)
    }

    /// The element type.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The same shape and factors with another element type.
    #[must_use]
    pub fn with_dtype(&self, dtype: DType) -> Self {
        Self { dtype, ..self.clone() }
    }

    /// How it is stored, unless that is in its element type.
    #[doc(hidden)]
    #[inline]
    pub fn quantization(&self) -> Option<Quantization> {
        self.dims.quantization
    }

    #[doc(hidden)]
    pub fn quantized(self, quantization: Option<Quantization>) -> Self {
        if quantization == self.quantization() {
            return self;
        }
        Self { dims: Shared::new(Dims { quantization, ..Dims::clone(&self.dims) }), ..self }
    }

    /// The size of each dim.
    #[inline]
    pub fn sizes(&self) -> &[Size] {
        &self.dims.sizes
    }

    /// The number of dims.
    #[inline]
    pub fn dims(&self) -> usize {
        self.dims.sizes.len()
    }

    /// The shape when the run-time sizes have these values; `&[]` gives the bounds.
    pub fn shape(&self, sizes: &[usize]) -> Shape {
        let dims = self.sizes();
        Shape::from_buf_and_len(std::array::from_fn(|dim| dims.get(dim).map_or(0, |size| size.at(sizes))), dims.len())
    }

    /// The number of elements at the bounds.
    pub fn elements(&self) -> usize {
        self.dims.sizes.iter().map(|size| size.bound).product()
    }

    /// The factors of a dim, major first. A dim with no known structure is its own only factor.
    pub fn factors(&self, dim: usize) -> Shape {
        factors_between(self.dims.sizes[dim].bound, self.cuts(dim))
    }

    pub(crate) fn cuts(&self, dim: usize) -> impl DoubleEndedIterator<Item = usize> {
        self.dims.cuts.iter().filter(move |cut| cut.0 == dim).map(|cut| cut.1)
    }

    /// Records a factor boundary, unless it is known or contradicts a known one.
    pub(crate) fn add_cut(&mut self, dim: usize, cut: usize) {
        let size = self.dims.sizes[dim];
        let inside = size.symbol.is_none() && 1 < cut && cut < size.bound && size.bound.is_multiple_of(cut);
        let new = inside && self.cuts(dim).all(|known| known != cut && (known % cut == 0 || cut.is_multiple_of(known)));
        if new {
            let mut dims = Dims::clone(&self.dims);
            dims.cuts.push((dim, cut));
            dims.cuts.sort_unstable();
            self.dims = Shared::new(dims);
        }
    }
}

/// The factors of `size`, major first, given its ascending boundaries.
pub(crate) fn factors_between(size: usize, cuts: impl DoubleEndedIterator<Item = usize>) -> Shape {
    let mut rest = size;
    cuts.rev().chain([1]).map(|cut| std::mem::replace(&mut rest, cut) / cut).collect()
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dim = |(dim, size): (usize, &Size)| match size.symbol {
            Some(_) => size.to_string(),
            None => crate::joined(self.factors(dim), "x"),
        };
        write!(f, "{}[{}]", self.dtype, crate::joined(self.dims.sizes.iter().enumerate().map(dim), ", "))
    }
}
