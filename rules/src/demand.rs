//! The layouts of a lone value, and which of them meet a pin's demand.

use hashbrown::HashSet;
use shardwright_ir::{Axis, Layout, Mesh, Op, TensorType};

use crate::choice::{choices, leading};
use crate::strategy::combine;

/// The layouts with nothing pending, nested in mesh order and in its reverse. With `forced`, only those in which that
/// axis splits the leading factor of that dim.
pub(crate) fn layouts(ty: &TensorType, mesh: &Mesh, forced: Option<(Axis, usize)>) -> Vec<Layout> {
    let (signature, types) = (Op::Parameter.signature(&[], ty), [ty]);
    let options = |axis| match forced {
        Some((forced, dim)) if forced == axis => (axis, leading(&signature, &types, dim, axis)[..1].to_vec()),
        _ => (axis, choices(&signature, &types, axis)),
    };
    let mut axes: Vec<_> = mesh.axes().map(options).collect();
    let mut all = combine(&signature, &types, &axes);
    axes.reverse();
    all.extend(combine(&signature, &types, &axes));
    let mut seen = HashSet::new();
    all.iter().map(|strategy| strategy.result().clone()).filter(|layout| seen.insert(layout.clone())).collect()
}

/// Whether `axis` makes the last, plain split of `dim`.
pub(crate) fn is_chunked(layout: &Layout, axis: Axis, dim: usize) -> bool {
    let last = layout.splits().iter().rfind(|split| split.dim == dim);
    last.is_some_and(|split| split.axis == axis && (split.outer, split.unit) == (1, 1))
}
