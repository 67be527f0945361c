//! Whether the blocks of a ring bring every rank all that its op needs whole.

use shardwright_ir::{Error, Layout, Signature, TensorType};

use super::require;

/// The layouts that an op's tensors amount to once the blocks have gone round, or none if the op runs as no ring.
pub(super) fn after_a_lap(
    signature: &Signature,
    types: &[&TensorType],
    layouts: &[&Layout],
) -> Result<Option<Vec<Layout>>, Error> {
    let Some(ring) = signature.ring() else { return Ok(None) };
    let splits_of = |factor: usize| signature.uses(factor).map(|(tensor, dim, ..)| layouts[tensor].splits_of(dim));
    let Some(&split) = splits_of(ring.keys).flatten().next() else { return Ok(None) };
    // Each position then starts with one block, and the blocks of a lap are all there is.
    let is_one_cut = split.axis.is_whole() && split.outer == 1 && splits_of(ring.keys).all(|splits| splits == [split]);
    require(is_one_cut, || "a ring needs its keys and values cut alike, once, along a whole axis".to_owned())?;
    // Ranks with the same queries would each add the same term to a block's gradient.
    let splits_queries = splits_of(ring.queries).all(|splits| splits.iter().any(|own| own.axis == split.axis));
    require(splits_queries, || "the axis of a ring must split its queries too".to_owned())?;
    let pending = || "a ring cannot take a pending reduction".to_owned();
    require(layouts.iter().all(|layout| layout.reduction().is_none()), pending)?;

    let mut amounts: Vec<Layout> = layouts.iter().copied().cloned().collect();
    for (tensor, ..) in signature.uses(ring.keys) {
        let others = layouts[tensor].splits().iter().copied().filter(|&other| other != split);
        amounts[tensor] = Layout::new(types[tensor], others)?;
    }
    Ok(Some(amounts))
}
