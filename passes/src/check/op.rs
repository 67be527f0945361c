//! Whether each rank can run an op on the shards that it holds, and gets the shard that the plan says.

use std::ops::Range;

use shardwright_ir::{Axis, Error, Layout, Mesh, Reduction, Role, Signature, TensorType};

use super::require;

type Indices = Vec<Range<usize>>;

/// `types` and `layouts` are the operands' and then the result's.
pub(super) fn check(
    signature: &Signature,
    types: &[&TensorType],
    layouts: &[&Layout],
    mesh: &Mesh,
    ranks: &[usize],
) -> Result<(), Error> {
    let result = layouts[layouts.len() - 1];
    let reducing = reducing_axes(signature, layouts, mesh)?;
    for (tensor, layout) in layouts.iter().enumerate() {
        for split in layout.splits() {
            let factors = signature.dim(tensor, split.dim);
            require(!factors.is_empty(), || format!("dim {} is broadcast, and cannot be split", split.dim))?;
            // A factor that is summed over must be split by the axes that the result is pending on, and by no others.
            let reduced = factors.iter().any(|&f| matches!(signature.factors()[f].role, Role::Reduced(_)));
            let fault =
                || format!("the split over {} does not match what the result has pending", mesh.name(split.axis));
            require(reduced == reducing.contains(&split.axis.whole()), fault)?;
        }
    }
    for &axis in &reducing {
        let spread = |layout: &&Layout| {
            let parts = layout.splits().iter().filter(|split| split.axis.overlaps(axis));
            parts.map(|split| split.axis.size()).product::<usize>() == axis.size()
        };
        require(layouts.iter().any(spread), || format!("the positions on {} would repeat a term", mesh.name(axis)))?;
    }
    let kinds =
        signature.factors().iter().filter_map(|f| if let Role::Reduced(kind) = f.role { Some(kind) } else { None });
    let right_kind = reducing.is_empty() || kinds.into_iter().all(|kind| Some(kind) == result.reduction());
    require(right_kind, || "the result is pending under another reduction than the op's".to_owned())?;
    ranks.iter().try_for_each(|&rank| {
        factors_agree(signature, types, layouts, mesh, rank).map_err(|error| error.within(format!("on rank {rank}")))
    })
}

/// The axes over which the op itself makes its result pending. Along the others, a pending sum may only pass through.
fn reducing_axes(signature: &Signature, layouts: &[&Layout], mesh: &Mesh) -> Result<Vec<Axis>, Error> {
    let (result, operands) = (layouts[layouts.len() - 1], &layouts[..layouts.len() - 1]);
    let mut reducing = Vec::new();
    for axis in mesh.axes() {
        let pending: Vec<usize> = (0..operands.len()).filter(|&index| operands[index].is_pending_on(axis)).collect();
        let sums = pending.iter().all(|&index| operands[index].reduction() == Some(Reduction::Sum))
            && (pending.is_empty() || result.reduction() == Some(Reduction::Sum));
        let name = mesh.name(axis);
        if !result.is_pending_on(axis) {
            require(pending.is_empty(), || format!("an operand is pending over {name}, and the result is not"))?;
        } else if sums && pending.iter().copied().eq(signature.addend()) {
            reducing.push(axis);
        } else {
            let linear = sums && signature.linear().contains(&pending);
            require(linear, || format!("the op is not linear in the operands that are pending over {name}"))?;
        }
    }
    Ok(reducing)
}

/// Every dim that has a factor must hold the same indices of it.
fn factors_agree(
    signature: &Signature,
    types: &[&TensorType],
    layouts: &[&Layout],
    mesh: &Mesh,
    rank: usize,
) -> Result<(), Error> {
    let shards: Vec<_> = layouts.iter().zip(types).map(|(layout, ty)| layout.shard(ty, mesh, rank)).collect();
    if shards[shards.len() - 1].elements() == 0 {
        return Ok(());
    }
    let mut counts = Vec::new();
    for (index, factor) in signature.factors().iter().enumerate() {
        let size = factor.size.bound();
        let mut held =
            signature.uses(index).map(|(tensor, dim, _, inner)| project(shards[tensor].ranges(dim), inner, size));
        let first = held.next().unwrap_or_default();
        require(held.all(|other| other == first), || "its tensors hold different parts of one index".to_owned())?;
        let count: usize = first.iter().map(Range::len).sum();
        require(factor.role != Role::Whole || count == size, || "an index that must be whole is split".to_owned())?;
        let most_ranges = if factor.follows_zigzag { 2 } else { 1 };
        require(!factor.positional || first.len() <= most_ranges, || {
            "a position is split into several ranges".to_owned()
        })?;
        counts.push(count);
    }
    for (tensor, shard) in shards.iter().enumerate() {
        for (dim, length) in shard.shape().into_iter().enumerate() {
            let product: usize = signature.dim(tensor, dim).iter().map(|&factor| counts[factor]).product();
            require(product == length, || format!("the split of dim {dim} cuts across the op's factors"))?;
        }
    }
    Ok(())
}

/// The values that `index / inner % size` takes.
fn project(ranges: &[Range<usize>], inner: usize, size: usize) -> Indices {
    let mut parts = Vec::new();
    for range in ranges {
        let (first, count) = (range.start / inner, range.end.div_ceil(inner) - range.start / inner);
        let (start, end) = (first % size, first % size + count.min(size));
        parts.extend([start..end.min(size), 0..end.saturating_sub(size)].into_iter().filter(|part| !part.is_empty()));
    }
    parts.sort_unstable_by_key(|part| part.start);
    parts.dedup_by(|next, merged| {
        let touches = next.start <= merged.end;
        if touches {
            merged.end = merged.end.max(next.end);
        }
        touches
    });
    parts
}
