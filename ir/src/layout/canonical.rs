//! The one spelling of a list of splits.
//!
//! Splits are taken major first, and each is rewritten knowing only those before it. So every prefix of a canonical
//! list is canonical, which is what lets a route reach any layout by adding one split at a time.

use smallvec::{SmallVec, smallvec};

use super::{Split, Splits};
use crate::{Error, TensorType, gcd};

/// Why a list of splits is no layout. It is cheap to make, since callers try many lists that fail.
pub(super) enum Flaw {
    NoSuchDim(usize),
    AxisTwice,
    NoSuchFactor(Split),
    NoZigzag(usize),
    CutsABlock { dim: usize, block: usize },
}

impl Flaw {
    pub(super) fn explain(self, ty: &TensorType) -> Error {
        match self {
            Self::NoSuchDim(dim) => Error::new(format!("cannot split dim {dim} of {ty}, which has {}", ty.dims())),
            Self::AxisTwice => Error::new("a layout uses a mesh axis twice"),
            Self::NoSuchFactor(Split { dim, outer, unit, .. }) => {
                Error::new(format!("cannot view dim {dim} of {ty} as {outer} x _ x {unit} to split its middle"))
                    .with_help("the factors must divide the dim, and whatever its earlier splits leave of it")
            }
            Self::CutsABlock { dim, block } => {
                Error::new(format!("a shard of dim {dim} of {ty} would cut a quantised block of {block}"))
                    .with_help("split the dim into fewer parts, or split another")
            }
            Self::NoZigzag(dim) => Error::new(format!("cannot split dim {dim} of {ty} in zigzag"))
                .with_help("one whole axis can do that, to a dim with a run-time size, such as the tokens"),
        }
    }
}

pub(super) fn splits(ty: &TensorType, splits: impl IntoIterator<Item = Split>) -> Result<Splits, Flaw> {
    let mut given: SmallVec<[Split; 8]> = SmallVec::new();
    for split in splits {
        if split.dim >= ty.dims() {
            return Err(Flaw::NoSuchDim(split.dim));
        }
        if given.iter().any(|other| other.axis.overlaps(split.axis)) {
            return Err(Flaw::AxisTwice);
        }
        given.push(split);
    }
    given.retain(|split| split.axis.size() > 1);
    given.sort_by_key(|split| (split.dim, split.outer));
    let mut canonical = SmallVec::new();
    for same_dim in given.chunk_by(|a, b| a.dim == b.dim) {
        one_dim(ty, same_dim, &mut canonical)?;
    }
    Ok(canonical)
}

fn one_dim(ty: &TensorType, given: &[Split], out: &mut Splits) -> Result<(), Flaw> {
    let size = ty.sizes()[given[0].dim];
    let mut zigzags = given.iter().filter(|split| split.is_zigzag);
    let may_zigzag = |split: &Split| size.symbol().is_some() && split.axis.is_whole() && split.unit == 1;
    if !zigzags.next().is_none_or(may_zigzag) || zigzags.next().is_some() {
        return Err(Flaw::NoZigzag(given[0].dim));
    }
    let block = ty.quantization().map_or(1, |quantization| quantization.block_along(given[0].dim, ty.dims()));
    let (mut given_outer, mut outer) = (1, 1);
    // The distinct non-zero lengths that ranks hold of the factor being cut, largest first.
    let mut lengths: SmallVec<[usize; 4]> = smallvec![size.bound()];
    lengths.retain(|length| *length > 0);
    let mut last_was_even = false;
    for &split in given {
        let flaw = Flaw::NoSuchFactor(split);
        if split.outer == 0 || split.unit == 0 || !size.bound().is_multiple_of(split.outer) {
            return Err(flaw);
        }
        if split.outer != given_outer {
            let period = size.bound() / split.outer;
            // A run-time size is cut short at its end, which would tear the last block of a factor.
            let aligned = split.outer.is_multiple_of(given_outer) && lengths.iter().all(|n| n.is_multiple_of(period));
            if size.symbol().is_some() || period == 0 || !aligned {
                return Err(flaw);
            }
            // With at most one block left to a rank, cutting inside each block is the same as nesting.
            if lengths[0] != period {
                (outer, last_was_even) = (split.outer, false);
            }
            (given_outer, lengths) = (split.outer, smallvec![period]);
        }
        if !lengths.iter().all(|length| length.is_multiple_of(split.unit)) {
            return Err(flaw);
        }
        let cuts_a_block = |&length: &usize| split.chunk(length) < length && !split.chunk(length).is_multiple_of(block);
        if block > 1 && lengths.iter().any(cuts_a_block) {
            return Err(Flaw::CutsABlock { dim: split.dim, block });
        }
        let plain = Split { outer, unit: 1, ..split };
        let unit = if lengths.iter().all(|&length| plain.chunk(length) == split.chunk(length)) {
            1
        } else {
            lengths.iter().fold(0, |unit, &length| gcd(gcd(unit, length), split.chunk(length)))
        };
        let even = lengths.iter().all(|&length| split.chunk(length) * split.axis.size() == length);
        // A chunk of one element has no back half.
        let is_zigzag = split.is_zigzag && lengths.first().is_some_and(|&length| split.chunk(length) > 1);
        match out.last_mut() {
            Some(major)
                if even && last_was_even && major.axis.is_major() && major.axis.index() == split.axis.index() =>
            {
                major.axis = major.axis.whole();
            }
            _ => out.push(Split { outer, unit, is_zigzag, ..split }),
        }
        last_was_even = even;
        lengths = lengths.iter().flat_map(|&length| [split.chunk(length), length % split.chunk(length)]).collect();
        lengths.retain(|length| *length > 0);
        lengths.sort_unstable_by(|a, b| b.cmp(a));
        lengths.dedup();
    }
    Ok(())
}
