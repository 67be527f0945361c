//! Ops that another framework runs. They can be planned and priced, and no back end has a kernel for them.

use crate::error::ensure;
use crate::{Error, TensorType, gcd};

/// All that planning needs to know of an op. Its tensors are its operands, and then its result.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Foreign {
    /// Its name in that framework.
    pub name: String,
    /// Each way to split it: for each tensor, the dim that is cut, if any. A result that is not cut is a pending sum.
    pub splits: Vec<Vec<Option<usize>>>,
    /// Whether the first of `splits` is by the samples of a batch.
    pub is_batched: bool,
    /// The operations of its matrix products.
    pub flops: u64,
    /// The tensors that its backward reads, ascending.
    pub saved: Vec<usize>,
    /// Whether the result is the first operand's bytes, seen anew.
    pub is_view: bool,
    /// Whether pending sums in all its operands give one in its result.
    pub is_linear: bool,
    /// Whether gradients pass through it.
    pub has_gradient: bool,
    /// The modules whose outputs it writes into.
    pub overwrites: Vec<String>,
}

impl Foreign {
    pub(super) fn check(&self, operands: &[&TensorType], result: &TensorType) -> Result<(), Error> {
        let types: Vec<&TensorType> = operands.iter().copied().chain([result]).collect();
        let mut cut = Vec::new();
        for split in &self.splits {
            ensure!(split.len() == types.len(), "a split needs an entry for each tensor");
            for (tensor, dim) in split.iter().enumerate().filter_map(|(tensor, dim)| Some((tensor, (*dim)?))) {
                ensure!(dim < types[tensor].dims() && !cut.contains(&(tensor, dim)), "dim {dim} cannot be split");
                cut.push((tensor, dim));
            }
            ensure!(Self::extent(split, &types) > 0, "a split cuts nothing");
        }
        ensure!(!self.is_batched || !self.splits.is_empty(), "it has no split for its batch");
        let ascends = self.saved.windows(2).all(|pair| pair[0] < pair[1]);
        ensure!(ascends && self.saved.iter().all(|&tensor| tensor < types.len()), "it saves a tensor that it lacks");
        let same = (operands[0].elements(), operands[0].dtype()) == (result.elements(), result.dtype());
        ensure!(same || !self.is_view, "a view must have its operand's elements");
        let is_fixed = |ty: &&TensorType| ty.elements() > 0 && ty.sizes().iter().all(|size| size.symbol().is_none());
        ensure!(types.iter().all(is_fixed), "its tensors must have fixed sizes, and not be empty");
        Ok(())
    }

    /// The most parts that a split can make.
    pub(super) fn extent(split: &[Option<usize>], types: &[&TensorType]) -> usize {
        split.iter().zip(types).filter_map(|(dim, ty)| Some(ty.sizes()[(*dim)?].bound())).fold(0, gcd)
    }
}
