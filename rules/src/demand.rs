//! The layouts of a lone value, and which of them meet a pin's demand.

use hashbrown::HashSet;
use shardwright_ir::{Axis, Layout, Mesh, Op, Split, TensorType};

use crate::choice::{Choice, Cut, choices, leading};
use crate::strategy::{Strategy, combine};

/// The layouts in which an axis splits the leading factor of a dim, and spreads it as far as it can.
pub(crate) fn spread(ty: &TensorType, mesh: &Mesh, axis: Axis, dim: usize) -> HashSet<Layout> {
    let widest = leading(&Op::Parameter.signature(&[], ty), &[ty], dim, axis).swap_remove(0);
    // An op that sums over the dim cannot split it by half an axis, and must leave the spare ranks empty.
    let summed = match &widest {
        Choice::Split(cuts) if cuts.len() == 1 && cuts[0].axis != axis => Some(vec![Cut { axis, ..cuts[0] }]),
        _ => None,
    };
    let choices = [widest].into_iter().chain(summed.map(Choice::Split));
    choices.flat_map(|choice| layouts(ty, mesh, Some((axis, &choice)))).collect()
}

/// The layouts in which an axis splits the middle of a dim that is viewed as `[outer, _, unit]`.
pub(crate) fn strided(
    ty: &TensorType,
    mesh: &Mesh,
    axis: Axis,
    dim: usize,
    outer: usize,
    unit: usize,
) -> HashSet<Layout> {
    let choice = Choice::Split(vec![Cut::new(dim, axis, outer, unit)]);
    layouts(ty, mesh, Some((axis, &choice))).into_iter().collect()
}

/// The layouts with nothing pending, nested in mesh order and in its reverse. With `forced`, only those in which that
/// axis makes that choice.
pub(crate) fn layouts(ty: &TensorType, mesh: &Mesh, forced: Option<(Axis, &Choice)>) -> Vec<Layout> {
    let (signature, types) = (Op::Parameter.signature(&[], ty), [ty]);
    let options = |axis| match forced {
        Some((forced, choice)) if forced == axis => (axis, vec![choice.clone()]),
        _ => (axis, choices(&signature, &types, axis)),
    };
    let mut axes: Vec<_> = mesh.axes().map(options).collect();
    let mut all = combine(&signature, &types, &axes);
    axes.reverse();
    all.extend(combine(&signature, &types, &axes));
    let nested = all.iter().map(Strategy::result);
    let chunked = nested.clone().flat_map(|layout| chunkings(layout, ty, mesh));
    let mut seen = HashSet::new();
    nested.cloned().chain(chunked).filter(|layout| seen.insert(layout.clone())).collect()
}

/// The layout with one of its split dims cut once more, into plain chunks along an axis that it leaves free.
///
/// Combining choices misses these where an axis spans two factors, since the chunks would nest between its halves.
fn chunkings(layout: &Layout, ty: &TensorType, mesh: &Mesh) -> Vec<Layout> {
    let dims = layout.splits().iter().filter(|split| split.outer == 1).map(|split| split.dim);
    let splits = dims.flat_map(|dim| mesh.axes().map(move |axis| Split::new(dim, axis)));
    let shrinks = |finer: &Layout| finer.local_bytes(ty, &[]) < layout.local_bytes(ty, &[]);
    splits.filter_map(|split| layout.with_split(ty, split)).filter(shrinks).collect()
}

/// Whether `axis` makes the last, plain split of `dim`.
pub(crate) fn is_chunked(layout: &Layout, axis: Axis, dim: usize) -> bool {
    let last = layout.splits().iter().rfind(|split| split.dim == dim);
    last.is_some_and(|split| split.axis == axis && (split.outer, split.unit) == (1, 1))
}
