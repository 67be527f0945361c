//! Rules for reshapes, transposes and slices, which keep heads and the batch as dims of their own.

use shardwright_ir::{Op, Shape, ValueId};

use super::{Pass, Replaced};

/// Joins two reshapes; and moves a transpose between two of them to before the first, if that only merges dims.
pub(super) fn reshape(p: &mut Pass<'_>, value: ValueId) -> Replaced {
    let (x, shape) = (p.operand_of(&Op::Reshape, value)?, p.shape(value));
    if p.shape(x) == shape {
        return Some(Ok(p.copy.of(x)));
    }
    if let Some(first) = p.operand_of(&Op::Reshape, x) {
        let first = p.copy.of(first);
        return Some(p.copy.beside(value).reshape(first, shape));
    }
    let Op::Transpose { order, .. } = p.node(x).op() else { return None };
    let merged = p.node(x).operands()[0];
    let source = p.operand_of(&Op::Reshape, merged).filter(|_| p.is_private(x))?;
    let groups = merges(&p.shape(source), &p.shape(merged))?;
    let order: Shape = order.iter().flat_map(|&dim| groups[dim].clone()).collect();
    let source = p.copy.of(source);
    Some(p.copy.beside(x).transpose(source, &order).and_then(|moved| p.copy.beside(value).reshape(moved, shape)))
}

/// For each dim of `to`, the neighbouring dims of `from` that it joins.
fn merges(from: &[usize], to: &[usize]) -> Option<Vec<std::ops::Range<usize>>> {
    let (mut groups, mut end) = (Vec::new(), 0);
    for &length in to {
        let (start, mut product) = (end, 1);
        while product < length {
            (product, end) = (product * from.get(end)?, end + 1);
        }
        groups.push((product == length).then_some(start..end)?);
    }
    // What is left are dims of one element.
    groups.last_mut()?.end = from.len();
    Some(groups)
}

/// Joins two transposes, and drops one that moves nothing.
pub(super) fn transpose(p: &mut Pass<'_>, value: ValueId) -> Replaced {
    let Op::Transpose { order, .. } = p.node(value).op() else { return None };
    let x = p.node(value).operands()[0];
    if order.is_sorted() {
        return Some(Ok(p.copy.of(x)));
    }
    let Op::Transpose { order: first, .. } = p.node(x).op() else { return None };
    let (order, source): (Shape, _) = (order.iter().map(|&dim| first[dim]).collect(), p.node(x).operands()[0]);
    let source = p.copy.of(source);
    Some(p.copy.beside(value).transpose(source, &order))
}

/// Gives the equal parts of a fused projection, such as queries, keys and values, a dim of their own. A slice needs its
/// dim whole, and this leaves the heads within each part free to split.
pub(super) fn fused_parts(p: &mut Pass<'_>, value: ValueId) -> Replaced {
    let Op::Slice { dim, start, end, .. } = *p.node(value).op() else { return None };
    let x = p.node(value).operands()[0];
    let (mut shape, length) = (p.shape(x), end - start);
    let is_product = matches!(p.node(x).op(), Op::MatMul { .. }) && dim + 1 == shape.len();
    let is_part = |(user, _)| {
        matches!(*p.node(user).op(), Op::Slice { dim: other, start, end, .. }
            if other == dim && end - start == length && start.is_multiple_of(length))
    };
    let divides = length > 1 && shape[dim].is_multiple_of(length) && shape.len() < shardwright_ir::MAX_DIMS;
    if !(is_product && divides && (p.parted.contains_key(&x) || p.copy.old.users(x).all(is_part))) {
        return None;
    }
    let (parts, whole, part) = (shape[dim] / length, p.copy.of(x), start / length);
    shape[dim] = parts;
    shape.push(length);
    let mut replace = || {
        let view = p.parted.get(&x).copied().map_or_else(|| p.copy.beside(value).reshape(whole, shape.clone()), Ok)?;
        p.parted.insert(x, view);
        let (taken, own) = (p.copy.beside(value).slice(view, dim, part..part + 1)?, p.shape(value));
        p.copy.beside(value).reshape(taken, own)
    };
    Some(replace())
}
