//! Layouts: which elements of a tensor each rank holds.
//!
//! A split views a dim as `[outer, count, unit]` and cuts `count` into ceil-sized chunks, one for each position on an
//! axis. Splits with the same `outer` nest, each cutting the range that the one before left. Splits with a larger
//! `outer` sit on an inner factor, and cut within every block that the outer ones left.
//!
//! A *zigzag* split gives each position as many elements as a plain one, half of them from the front of the range and half
//! from its back. Under a causal mask, every position then has the same work.
//!
//! Invariant: a [`Layout`] is in canonical form, so that two ways to write the same shards compare equal. (Spellings
//! that differ only in how they leave ranks empty may still differ.)

mod canonical;
mod shard;
mod text;

use smallvec::SmallVec;

pub use self::shard::{HeldIndices, Shard};
use crate::error::ensure;
use crate::shared::Shared;
use crate::ty::MAX_DIMS;
use crate::{Axis, Error, Shape, TensorType};

/// How terms combine into a value.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, strum::Display, strum::EnumMessage, strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Reduction {
    /// Their sum.
    Sum,
    /// The largest.
    Max,
    /// The smallest.
    Min,
}

/// One cut of one dim along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Split {
    /// The tensor dim that is cut.
    pub dim: usize,
    /// The product of the factors before the one that is cut.
    pub outer: usize,
    /// The number of neighbouring elements that stay together, such as a head's width.
    pub unit: usize,
    /// The axis whose positions get the chunks.
    pub axis: Axis,
    /// Whether the first position gets the range's two ends, the second what lies next to those, and so on.
    #[doc(hidden)]
    pub is_zigzag: bool,
}

impl Split {
    /// Cuts a dim into contiguous chunks, as DTensor's `Shard(dim)` does.
    pub fn new(dim: usize, axis: Axis) -> Self {
        Self::on_factor(dim, axis, 1, 1)
    }

    /// Cuts the middle of a dim that is viewed as `[outer, _, unit]`.
    pub fn on_factor(dim: usize, axis: Axis, outer: usize, unit: usize) -> Self {
        Self { dim, outer, unit, axis, is_zigzag: false }
    }

    /// Cuts a dim with a run-time size in zigzag.
    #[doc(hidden)]
    pub fn zigzag(dim: usize, axis: Axis) -> Self {
        Self { is_zigzag: true, ..Self::new(dim, axis) }
    }

    /// The length of a full chunk when the range to cut has this length.
    fn chunk(self, length: usize) -> usize {
        (length / self.unit).div_ceil(self.axis.size()) * self.unit
    }
}

/// What a layout does along one axis, leaving out order and factors: DTensor's view of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Placement {
    /// Every position holds the same elements. Written `R`.
    Replicate,
    /// The positions hold different parts of this dim. Written `S0`, `S1` and so on.
    Split(usize),
    /// The positions hold terms that have yet to be combined. Written `P`, `P(max)` or `P(min)`.
    Pending(Reduction),
    /// The positions hold different heads of each part of a fused dim, like DTensor's `_StridedShard`. Only a
    /// [`Pin`](crate::Pin) tells it from [`Split`](Self::Split). It prints as `S1@3x_x64`.
    Strided {
        /// The dim, which is viewed as `[parts, heads, unit]`.
        dim: usize,
        /// The number of tensors that it joins.
        parts: usize,
        /// The width of a head.
        unit: usize,
    },
}

/// How a tensor lies on a mesh: ordered splits for each dim, and the axes over which it is a pending reduction.
///
/// A layout is made for one [`TensorType`]'s shape, and means nothing for another. The default is replicated.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Layout(Option<Shared<Parts>>);

/// There is room for one on each axis of the largest mesh that is searched.
type Splits = SmallVec<[Split; 4]>;

/// A layout that is not replicated.
#[derive(Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Parts {
    splits: Splits,
    /// Whole axes of more than one position, in mesh order.
    pending: SmallVec<[Axis; 3]>,
    /// Set exactly when `pending` is not empty.
    reduction: Option<Reduction>,
}

impl Layout {
    /// Every rank holds everything.
    pub fn replicated() -> Self {
        Self::default()
    }

    fn from_parts(parts: Parts) -> Self {
        Self((!parts.splits.is_empty() || !parts.pending.is_empty()).then(|| Shared::new(parts)))
    }

    /// A layout with these splits, which are canonical, and with nothing pending.
    fn of_splits(splits: Splits) -> Self {
        Self::from_parts(Parts { splits, pending: SmallVec::new(), reduction: None })
    }

    /// A layout with these splits, which are canonical, and with what this one has pending.
    fn with_splits(&self, splits: Splits) -> Self {
        Self::from_parts(Parts { splits, pending: self.pending().into(), reduction: self.reduction() })
    }

    /// A layout with these splits. Where two cut the same factor, the earlier is major.
    pub fn new(ty: &TensorType, splits: impl IntoIterator<Item = Split>) -> Result<Self, Error> {
        canonical::splits(ty, splits).map(Self::of_splits).map_err(|flaw| flaw.explain(ty))
    }

    /// This layout with one more split, minor to those it has, or `None` if that is no layout.
    pub fn with_split(&self, ty: &TensorType, split: Split) -> Option<Self> {
        if self.is_pending_on(split.axis) {
            return None;
        }
        let splits = canonical::splits(ty, self.splits().iter().copied().chain([split])).ok()?;
        Some(self.with_splits(splits))
    }

    /// This layout's splits, with the value pending over `axes` and no others.
    pub fn with_pending(&self, reduction: Reduction, axes: impl IntoIterator<Item = Axis>) -> Result<Self, Error> {
        let mut pending: SmallVec<[Axis; 3]> = axes.into_iter().filter(|axis| axis.size() > 1).collect();
        pending.sort_unstable();
        ensure!(pending.iter().all(|axis| axis.is_whole()), "a reduction can be pending only over whole axes");
        let twice = pending.windows(2).any(|pair| pair[0].index() == pair[1].index());
        ensure!(!twice && !pending.iter().any(|&axis| self.is_split_on(axis)), "a layout uses a mesh axis twice");
        if pending.is_empty() {
            return Ok(self.resolved());
        }
        Ok(Self::from_parts(Parts { splits: self.splits().into(), pending, reduction: Some(reduction) }))
    }

    /// This layout's splits, with nothing pending.
    #[must_use]
    pub fn resolved(&self) -> Self {
        if self.pending().is_empty() { self.clone() } else { Self::of_splits(self.splits().into()) }
    }

    /// This layout with a plain split in place of each zigzag one. Its shards have the same shapes.
    #[doc(hidden)]
    #[must_use]
    pub fn straightened(&self) -> Self {
        self.with_splits(self.splits().iter().map(|&split| Split { is_zigzag: false, ..split }).collect())
    }

    /// Whether any split is a zigzag one.
    #[doc(hidden)]
    pub fn has_zigzag(&self) -> bool {
        self.splits().iter().any(|split| split.is_zigzag)
    }

    /// The splits of one dim, major first.
    #[doc(hidden)]
    pub fn splits_of(&self, dim: usize) -> &[Split] {
        let start = self.splits().partition_point(|split| split.dim < dim);
        &self.splits()[start..self.splits().partition_point(|split| split.dim <= dim)]
    }

    /// The splits, by dim and then major first.
    #[inline]
    pub fn splits(&self) -> &[Split] {
        self.0.as_ref().map_or(&[], |parts| &parts.splits)
    }

    /// The axes over which the value is a pending reduction, in mesh order.
    #[inline]
    pub fn pending(&self) -> &[Axis] {
        self.0.as_ref().map_or(&[], |parts| &parts.pending)
    }

    /// The reduction that is pending, if any.
    #[inline]
    pub fn reduction(&self) -> Option<Reduction> {
        self.0.as_ref()?.reduction
    }

    /// Whether any split uses any part of this axis.
    pub fn is_split_on(&self, axis: Axis) -> bool {
        self.splits().iter().any(|split| split.axis.overlaps(axis))
    }

    /// Whether a reduction is pending over this axis.
    pub fn is_pending_on(&self, axis: Axis) -> bool {
        self.pending().iter().any(|pending| pending.index() == axis.index())
    }

    /// What the layout does along an axis.
    pub fn placement(&self, axis: Axis) -> Placement {
        match (self.splits().iter().find(|split| split.axis.overlaps(axis)), self.reduction()) {
            (Some(split), _) => Placement::Split(split.dim),
            (None, Some(reduction)) if self.is_pending_on(axis) => Placement::Pending(reduction),
            _ => Placement::Replicate,
        }
    }

    /// Whether this layout was made for the shape of `ty` and for axes of `mesh`.
    pub fn suits(&self, ty: &TensorType, mesh: &crate::Mesh) -> bool {
        self.splits()
            .iter()
            .map(|split| split.axis)
            .chain(self.pending().iter().copied())
            .all(|axis| mesh.contains(axis))
            && canonical::splits(ty, self.splits().iter().copied()).is_ok_and(|splits| splits[..] == *self.splits())
            && (self.pending().is_empty() || ty.dtype().is_float())
    }

    /// The shape of the largest shard when the run-time sizes have these values; `&[]` gives the bounds.
    ///
    /// Chunks are ceil-sized, so rank 0 always holds it.
    pub fn local_shape(&self, ty: &TensorType, sizes: &[usize]) -> Shape {
        Shape::from_buf_and_len(self.local_lengths(ty, sizes), ty.dims())
    }

    /// The local shape, padded with ones. The search asks for millions, and an array is quicker to make.
    fn local_lengths(&self, ty: &TensorType, sizes: &[usize]) -> [usize; MAX_DIMS] {
        let dims = ty.sizes();
        let mut lengths = std::array::from_fn(|dim| dims.get(dim).map_or(1, |size| size.bound()));
        for nested in self.splits().chunk_by(|a, b| (a.dim, a.outer) == (b.dim, b.outer)) {
            let Split { dim, outer, .. } = nested[0];
            let held = |period: usize| nested.iter().fold(period, |length, split| split.chunk(length).min(length));
            lengths[dim] = if outer == 1 {
                held(dims[dim].bound())
            } else {
                let period = dims[dim].bound() / outer;
                lengths[dim] / period.max(1) * held(period)
            };
        }
        for (length, size) in lengths.iter_mut().zip(dims).filter(|_| !sizes.is_empty()) {
            *length = size.at(sizes).min(*length);
        }
        lengths
    }

    /// The bytes of the largest shard when the run-time sizes have these values; `&[]` gives the bounds.
    pub fn local_bytes(&self, ty: &TensorType, sizes: &[usize]) -> u64 {
        let elements: usize = self.local_lengths(ty, sizes).iter().product();
        match ty.quantization() {
            None => (elements * ty.dtype().bytes()) as u64,
            Some(quantization) => (elements as f64 * quantization.bytes_per_element(ty.dtype())).ceil() as u64,
        }
    }
}
